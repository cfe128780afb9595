// What exporters do to a model's weights.
#include "training/exports.h"

#include <algorithm>
#include <cstring>

#include "solder/ir/io.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

// What PyTorch's dynamo exporter records. The last two are Python lists of names.
constexpr const char* kExportedAs = "pkg.torch.export.graph_signature.InputSpec.kind";
constexpr const char* kFoldedFrom = "pkg.onnxscript.optimizer.folded_from";
constexpr const char* kScopes = "pkg.torch.onnx.name_scopes";

bool is_anonymous(const Value& weight) {
  const std::string& name = weight.name();
  return name.starts_with("onnx::") || name.starts_with("val_") ||
         name.find_first_not_of("0123456789") == std::string::npos;
}

bool is_matrix(const Value& value) {
  return is_float(value.dtype()) && value.origin() != Origin::literal && value.stored() &&
         value.stored()->sizes().size() == 2;
}

const Node* reader_of(const Value& value, std::string_view op) {
  for (const Use& use : value.uses()) {
    if (use.node && use.node->is(op)) return use.node;
  }
  return nullptr;
}

/// `query.weight`, if the product is added to `query.bias`.
std::string named_after_bias(const Value& weight) {
  const Node* product = reader_of(weight, "MatMul");
  const Node* sum = product ? reader_of(*product->output(), "Add") : nullptr;
  for (const Value* term : sum ? sum->inputs() : Values()) {
    const std::string& name = term->name();
    if (term->stored() && name.ends_with("bias"))
      return name.substr(0, name.size() - std::strlen("bias")) + "weight";
  }
  return "";
}

/// `/body/body.0/query/MatMul` is in `body.0.query`: a container's children repeat its name.
std::string named_after_reader(const Value& weight) {
  if (weight.uses().empty() || !weight.uses()[0].node) return "";
  const auto [node, slot] = weight.uses()[0];
  std::string_view path = node->name();
  if (!path.starts_with('/')) return "";
  path.remove_prefix(1);
  std::string alias;
  for (size_t end = path.find('/'); end != std::string_view::npos; end = path.find('/')) {
    const std::string scope = std::string(path.substr(0, end)) + '.';
    path.remove_prefix(end + 1);
    if (!path.starts_with(scope)) alias += scope;
  }
  return alias + (slot == 2 ? "bias" : "weight");
}

bool is_read_as_statistic(const Value& value) {
  return std::ranges::any_of(value.uses(), [&](const Use& use) {
    if (!use.node) return false;
    if (use.node->is("Sub")) return use.index == 1 && value.name().ends_with("mean");
    if (use.node->is("Div")) return use.index == 1 && value.name().ends_with("std");
    if (use.node->is("Identity")) return is_read_as_statistic(*use.node->output());
    return use.node->is("BatchNormalization")
               ? use.index >= 3
               : use.node->is("SoftmaxCrossEntropyLoss") && use.index == 2;
  });
}

bool is_mask(const Value& value) {
  if (!reader_of(value, "Add") && !reader_of(value, "Where")) return false;
  constexpr double kHidden = -1e4;
  const Tensor& tensor = *value.stored();
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    if (tensor.at(i) <= kHidden) return true;
  }
  return false;
}

bool is_exported_as_constant(const Value& value) {
  if (const std::string kind = metadata_of(value, kExportedAs); !kind.empty())
    return kind == "BUFFER" || kind == "CONSTANT_TENSOR";
  // A module's weight has a dot in its name, and a transposed one has no other source.
  const std::string sources = metadata_of(value, kFoldedFrom);
  return sources.find(',') != std::string::npos && sources.find('.') == std::string::npos;
}

bool is_transpose_of(const Tensor& copy, const Tensor& matrix) {
  const int64_t rows = matrix.sizes()[0];
  const int64_t columns = matrix.sizes()[1];
  // Equal bytes would be chance, as between matrices of zeros.
  if (copy.dtype() != matrix.dtype() || copy.sizes() != Ints{columns, rows} ||
      copy.bytes() == matrix.bytes())
    return false;
  for (int64_t i = 0; i < rows * columns; ++i) {
    if (matrix.at(i) != copy.at(i % columns * rows + i / columns)) return false;
  }
  return true;
}

/// One exporter leaves an Identity for each further layer, and the other no trace but the sharing.
bool is_merged(const Value& weight) {
  if (reader_of(weight, "Identity")) return true;
  const Tensor* tensor = weight.stored();
  if (!tensor || weight.uses().size() < 2) return false;
  for (int64_t i = 1, count = tensor->size(); i < count; ++i) {
    if (tensor->at(i) != tensor->at(0)) return false;
  }
  return tensor->size() > 1;
}

bool is_folded(const Value& weight) {
  const Node* conv = reader_of(weight, "Conv");
  return conv && weight.type().rank() > 1 &&
         (is_anonymous(weight) ||
          metadata_of(*conv, kScopes).find("batch_norm") != std::string::npos);
}

std::string which(const Values& all) {
  return all.size() == 1 ? to_string(*all[0]) : str("{} and {} more", *all[0], all.size() - 1);
}

}  // namespace

std::string passes::alias_of(const Value& weight) {
  if (!weight.stored() || !is_anonymous(weight)) return "";
  const std::string sources = metadata_of(weight, kFoldedFrom);
  if (sources.starts_with("['") && sources.ends_with("']") && sources.size() > 4 &&
      sources.find(',') == std::string::npos)
    return sources.substr(2, sources.size() - 4);
  const std::string alias = named_after_reader(weight);
  return alias.empty() ? named_after_bias(weight) : alias;
}

Values passes::non_weights(const Graph& graph) {
  Values values = graph.sources();
  std::erase_if(values, [](const Value* x) {
    return !x->stored() || !is_float(x->dtype()) || x->origin() == Origin::literal ||
           x->stored()->sizes().empty() ||
           !(is_read_as_statistic(*x) || is_exported_as_constant(*x) || is_mask(*x));
  });
  return values;
}

std::vector<TiedWeight> tied_weights(const Graph& graph) {
  Values matrices = graph.sources();
  std::erase_if(matrices, [](const Value* x) { return !is_matrix(*x); });
  std::vector<TiedWeight> ties;
  for (Value* copy : matrices) {
    if (!is_anonymous(*copy) || !copy->constant()) continue;
    const auto weight = std::ranges::find_if(matrices, [&](const Value* x) {
      return !is_anonymous(*x) && is_transpose_of(*copy->stored(), *x->stored());
    });
    if (weight != matrices.end()) ties.push_back({*weight, copy});
  }
  return ties;
}

std::vector<std::string> export_notes(const Graph& graph,
                                      const std::vector<std::string>& parameters) {
  const auto is_trained = [&](const Value* x) {
    return std::ranges::count(parameters, x->name()) > 0;
  };
  Values renamed;
  Values folded;
  Values merged;
  bool any_is_narrow = false;
  for (Value* weight : graph.sources()) {
    if (!is_trained(weight)) {
      // A glob may have been meant for it.
      if (is_matrix(*weight) && is_anonymous(*weight) && passes::alias_of(*weight).empty())
        renamed.push_back(weight);
      continue;
    }
    if (is_folded(*weight)) folded.push_back(weight);
    if (is_anonymous(*weight) && !reader_of(*weight, "Conv")) renamed.push_back(weight);
    if (is_merged(*weight)) merged.push_back(weight);
    any_is_narrow = any_is_narrow || is_half(weight->dtype());
  }
  std::vector<std::string> notes;
  for (const auto& [weight, copy] : tied_weights(graph)) {
    std::erase(renamed, copy);
    if (is_trained(weight))
      notes.push_back(
          str("{} is a transposed copy of {}, so the two train as one", *copy, *weight));
  }
  Values fixed = passes::non_weights(graph);
  std::erase_if(fixed, is_trained);
  std::erase_if(renamed, [&](const Value* x) { return std::ranges::count(fixed, x) > 0; });
  if (!fixed.empty()) {
    notes.push_back(str("statistics, masks and buffers are not trained ({}), unless chosen by name",
                        which(fixed)));
  }
  if (!renamed.empty()) {
    const std::string alias = passes::alias_of(*renamed[0]);
    notes.push_back(str("the exporter renamed weights, and most likely transposed them ({}): {}",
                        which(renamed),
                        alias.empty() ? "only those names choose them"
                                      : str("globs also know them by names like '{}'", alias)));
  }
  if (!folded.empty()) {
    notes.push_back(str(
        "the exporter seems to have folded batch norms into convolutions ({}): each pair trains as "
        "one layer, with fixed statistics",
        which(folded)));
  }
  if (!merged.empty()) {
    notes.push_back(
        str("the exporter merged weights that were equal ({}): each trains as one, tied; make "
            "them differ before exporting to keep them apart",
            which(merged)));
  }
  if (any_is_narrow)
    notes.emplace_back(
        "16-bit parameters lose small updates; train the float32 model with --precision");
  return notes;
}

}  // namespace solder
