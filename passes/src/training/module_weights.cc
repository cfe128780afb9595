// A model's weights, under the names and in the layouts of the module that it was exported from.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "training/findings.h"
#include "training/weights.h"

namespace solder {
namespace passes {
namespace {

Tensor transposed_matrix(const Tensor& matrix) {
  const int64_t rows = matrix.sizes()[0];
  const int64_t columns = matrix.sizes()[1];
  const size_t width = byte_size(matrix.dtype(), {});
  Tensor result(matrix.dtype(), {columns, rows});
  for (int64_t i = 0; i < rows * columns; ++i) {
    std::memcpy(
        static_cast<char*>(result.mutable_data()) + (i % columns * rows + i / columns) * width,
        &matrix.bytes()[i * width], width);
  }
  return result;
}

/// A stored value that holds all of a module's tensor.
struct Holder {
  Value* value;
  bool is_transposed = false;

  Ints sizes_in_module() const {
    Ints sizes = value->stored()->sizes();
    if (is_transposed) std::ranges::reverse(sizes);
    return sizes;
  }
  Tensor in_other_layout(const Tensor& tensor) const {
    return is_transposed ? transposed_matrix(tensor) : tensor;
  }
};

/// Exporters store the weight of a linear layer transposed, for its MatMul.
bool is_linear_layers(const Use& use) {
  if (!use.node || !use.node->is("MatMul") || use.index != 1) return false;
  const std::optional<TorchCall> call = TorchCall::of(*use.node);
  return call ? call->op == "linear" : use.node->name().ends_with("/MatMul");
}

class Holders {
 public:
  explicit Holders(const Graph& graph) : module_(graph) {
    Values renamed;
    for (Value* value : graph.sources()) {
      if (!value->stored() || value->origin() == Origin::literal) continue;
      if (module_.named(value->name()) || (!is_anonymous(*value) && folded_from(*value).empty())) {
        by_name_[value->name()].push_back({value});
      } else {
        renamed.push_back(value);
      }
    }
    for (Value* value : renamed) add_renamed(value);
    add_tied_names();
  }

  const std::map<std::string, std::vector<Holder>>& by_name() const { return by_name_; }
  /// Whether the model holds something that was made from it, and cannot be made again.
  bool is_folded(const std::string& name) const { return folded_.contains(name); }
  bool is_of_module(const std::string& name) const { return module_.named(name) != nullptr; }
  /// The parameters that `given` has under none of their names.
  std::vector<std::string> missing_from(const Tensors& given) const {
    std::unordered_set<const Value*> seen;
    for (const auto& [name, held] : by_name_) {
      if (given.contains(name)) seen.insert(held[0].value);
    }
    std::vector<std::string> names;
    for (const auto& [name, held] : by_name_) {
      const ModuleTensor* tensor = module_.named(name);
      if (tensor && tensor->is_parameter && seen.insert(held[0].value).second)
        names.push_back(name);
    }
    return names;
  }

 private:
  void add_renamed(Value* value) {
    std::vector<std::string> names = aliases_of(*value);
    if (module_.is_recorded())
      std::erase_if(names, [&](const std::string& name) { return !module_.named(name); });
    if (names.size() == 1 && is_transpose_named(*value, names[0])) {
      by_name_[names[0]].push_back({value, true});
    } else {
      folded_.insert(names.begin(), names.end());
    }
  }

  /// The export has a tied weight under one name. Each layer that reads it has a name of its own.
  void add_tied_names() {
    std::map<std::string, std::vector<Holder>> tied;
    for (const auto& [name, held] : by_name_) {
      for (const Holder& holder : held) {
        for (const Use& use : holder.value->uses()) {
          const std::string own = use.node ? submodule_of(*use.node) + ".weight" : "";
          if (name.ends_with("weight") && module_.named(own) && !by_name_.contains(own) &&
              !is_folded(own))
            tied[own] = held;
        }
      }
    }
    by_name_.merge(tied);
  }

  bool is_transpose_named(const Value& value, const std::string& name) const {
    if (value.stored()->sizes().size() != 2 || is_folded_by_solder(value) ||
        !std::ranges::all_of(value.uses(), is_linear_layers))
      return false;
    if (!module_.is_recorded()) return is_sure(name);
    // Any other step of the fold would be a call of the module's.
    return value.name().starts_with("val_") &&
           std::ranges::all_of(folded_from(value), [&](const std::string& step) {
             return step == name || step.starts_with("val_");
           });
  }

  /// With no records a name is a guess, which is sound for a layer with no other weight.
  bool is_sure(const std::string& name) const {
    const std::string layer = name.substr(0, name.size() - std::strlen("weight"));
    for (auto next = by_name_.lower_bound(layer);
         next != by_name_.end() && next->first.starts_with(layer); ++next) {
      if (next->first != layer + "bias") return false;
    }
    return true;
  }

  ModuleSignature module_;
  std::map<std::string, std::vector<Holder>> by_name_;
  std::unordered_set<std::string> folded_;
};

/// A file has a tied parameter under one name, and an export may have it under another. So one
/// that the model lacks is the one of its sizes that an otherwise whole file lacks.
Tensors with_models_names(Tensors weights, const Holders& holders) {
  const std::vector<std::string> missing = holders.missing_from(weights);
  std::vector<std::string> spare;
  for (const auto& [name, weight] : weights) {
    if (holders.is_of_module(name) && !holders.by_name().contains(name) && !holders.is_folded(name))
      spare.push_back(name);
  }
  Tensors renamed;
  for (const std::string& name : missing) {
    std::vector<std::string> alike = spare;
    std::erase_if(alike, [&](const std::string& other) {
      return weights.at(other).sizes() != holders.by_name().at(name)[0].sizes_in_module();
    });
    if (alike.empty()) continue;
    if (alike.size() > 1 || missing.size() > 1)
      fail("the model has no '{}', which may be tied to '{}'; give that too, or neither", alike[0],
           name);
    renamed[name] = weights.extract(alike[0]).mapped();
  }
  weights.merge(renamed);
  return weights;
}

Tensor fitted_to(const Holder& holder, const std::string& name, const Tensor& given) {
  const Tensor& old = *holder.value->stored();
  const Ints sizes = holder.sizes_in_module();
  const bool converts = is_float(given.dtype()) && is_float(old.dtype());
  if (given.sizes() != sizes || (given.dtype() != old.dtype() && !converts))
    fail("'{}' is {}, but the model's is {}", name, Type::of(given),
         Type{old.dtype(), to_shape(sizes)});
  if (given.dtype() == old.dtype()) return holder.in_other_layout(given);
  const Tensor converted = given.as(old.dtype());
  for (int64_t i = 0, count = given.size(); i < count; ++i) {
    if (std::isfinite(given.at(i)) && !std::isfinite(converted.at(i)))
      fail("'{}' holds {}, which the model's {} cannot", name, given.at(i), old.dtype());
  }
  return holder.in_other_layout(converted);
}

}  // namespace
}  // namespace passes

std::vector<std::string> store_module_weights(Graph& graph, const Tensors& given) {
  using namespace passes;
  Graph result = graph;
  restore_weights(result);
  const Holders holders(result);
  const Tensors weights = with_models_names(given, holders);
  const Findings found = examine_export(result, false);
  const auto is_held = [&](const auto& named) { return holders.by_name().contains(named.first); };
  if (std::ranges::none_of(weights, is_held)) {
    fail("the model has none of its weights{}",
         weights.empty() || holders.by_name().empty()
             ? ""
             : str(": their names are like '{}', and the model's like '{}'", weights.begin()->first,
                   holders.by_name().begin()->first));
  }
  std::vector<std::string> unused;
  std::unordered_set<const Value*> stored;
  for (const auto& [name, weight] : weights) {
    const auto has_lost_it = [&](const auto& x) { return std::ranges::count(x.lost, name) > 0; };
    const auto is_twin = [&](const auto& other) {
      return is_held(other) && other.second == weight;
    };
    const auto held = holders.by_name().find(name);
    if (holders.is_folded(name) || std::ranges::any_of(found.obstacles, has_lost_it))
      fail("the exporter or a pass has folded '{}' into other values; {}", name, kDynamoAdvice);
    if (held != holders.by_name().end()) {
      for (const Holder& holder : held->second) {
        const Tensor fitted = fitted_to(holder, name, weight);
        if (!stored.insert(holder.value).second && *holder.value->stored() != fitted)
          fail("the model ties '{}' to a weight for which the file has other values", name);
        result.store(holder.value, fitted);
      }
    } else if (is_float(weight.dtype()) && std::ranges::none_of(weights, is_twin)) {
      if (!holders.is_of_module(name))
        fail("the model has no place for '{}'; leave it out if it is not used, or {}", name,
             kDynamoAdvice);
      unused.push_back(name);
    }
  }
  // A module's file has a tied weight once.
  for (const auto& [first, second, is_transposed] : found.ties) {
    if (stored.contains(first) && !stored.contains(second))
      store_tied_copy(result, {first, second, is_transposed});
    if (stored.contains(second) && !stored.contains(first))
      store_tied_copy(result, {second, first, is_transposed});
  }
  graph = std::move(result);
  return unused;
}

void store_tied_copy(Graph& graph, const TiedWeight& tie) {
  const Tensor& weight = *tie.weight->stored();
  graph.store(tie.copy, tie.is_transposed ? passes::transposed_matrix(weight)
                                          : Tensor(weight.dtype(), tie.copy->type().sizes(),
                                                   std::string(weight.bytes())));
}

Tensors module_weights(const Graph& graph, const std::vector<std::string>& names) {
  std::unordered_set<std::string> open(names.begin(), names.end());
  const passes::Holders holders(graph);
  Tensors weights;
  for (const auto& [name, held] : holders.by_name()) {
    for (const passes::Holder& holder : held) {
      if (open.erase(holder.value->name()) > 0)
        weights[name] = holder.in_other_layout(*holder.value->stored());
    }
  }
  for (const std::string& name : names) {
    if (open.contains(name))
      fail("nothing tells how the module names '{}' and lays it out; {}, or write ONNX", name,
           passes::kDynamoAdvice);
  }
  return weights;
}

}  // namespace solder
