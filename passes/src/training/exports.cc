// What exporters do to a model's weights.
#include "training/exports.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>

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

/// The named tensors that the exporter computed it from.
std::vector<std::string> sources_of(const Value& value) {
  std::istringstream list(metadata_of(value, kFoldedFrom));
  std::vector<std::string> names;
  for (std::string name; std::getline(list, name, '\'') && std::getline(list, name, '\'');) {
    if (!name.starts_with("val_")) names.push_back(name);
  }
  return names;
}

/// Whether the exporter did more than transpose one tensor to make it.
bool is_computed(const Value& value) {
  const std::string sources = metadata_of(value, kFoldedFrom);
  return !sources.empty() && (sources.find(',') != std::string::npos || sources_of(value).empty());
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

/// An input, perhaps scaled or with its axes in another order.
bool is_raw_data(const Value& value) {
  const Node* node = value.producer();
  if (!node) return !value.stored();
  return std::ranges::any_of(std::array{"Cast", "Div", "Mul", "Sub", "Transpose"},
                             [&](const char* op) { return node->is(op); }) &&
         is_raw_data(*node->input(0));
}

bool is_read_as_statistic(const Value& value) {
  return std::ranges::any_of(value.uses(), [&](const Use& use) {
    const Node* node = use.node;
    if (!node) return false;
    if (node->is("Identity")) return is_read_as_statistic(*node->output());
    if (node->is("BatchNormalization")) return use.index >= 3;
    if (node->is("SoftmaxCrossEntropyLoss")) return use.index == 2;
    const bool normalizes = (node->is("Sub") && value.name().ends_with("mean")) ||
                            (node->is("Div") && value.name().ends_with("std"));
    return normalizes && is_raw_data(*node->input(0)) &&
           metadata_of(value, kExportedAs) != "PARAMETER";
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
  // Nothing says whether its sources were buffers, and a rotary table must not move.
  return is_computed(value) && std::ranges::none_of(sources_of(value), [](const std::string& name) {
           return name.ends_with("weight") || name.ends_with("bias");
         });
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

std::vector<std::string> passes::aliases_of(const Value& weight) {
  if (!weight.stored()) return {};
  if (std::vector<std::string> sources = sources_of(weight); !sources.empty()) return sources;
  if (!is_anonymous(weight)) return {};
  for (const auto name_of : {named_after_reader, named_after_bias}) {
    if (std::string alias = name_of(weight); !alias.empty()) return {std::move(alias)};
  }
  return {};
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
  const std::vector<TiedWeight> ties = tied_weights(graph);
  const Values fixed = passes::non_weights(graph);
  std::vector<std::string> notes;
  for (const auto& [weight, copy] : ties) {
    if (is_trained(weight))
      notes.push_back(
          str("{} is a transposed copy of {}, so the two train as one", *copy, *weight));
  }
  const auto those = [&](const auto& holds) {
    Values values = graph.sources();
    std::erase_if(values, [&](const Value* x) { return !holds(x); });
    return values;
  };
  const auto note = [&](const char* finding, const Values& values, const std::string& meaning) {
    if (!values.empty()) notes.push_back(str("{} ({}): {}", finding, which(values), meaning));
  };
  const auto is_left = [&](const Value* x) {
    return !is_trained(x) && std::ranges::count(fixed, x) > 0;
  };

  note("some initializers seem to be statistics, masks or buffers",
       those([&](const Value* x) { return is_left(x) && !is_computed(*x); }),
       "they are not trained, unless chosen by name");
  note("the exporter computed initializers from what may be no weights",
       those([&](const Value* x) { return is_left(x) && is_computed(*x); }),
       "they are not trained, unless chosen by name");
  note("the exporter computed initializers from weights",
       those([&](const Value* x) { return is_trained(x) && is_computed(*x); }),
       "they train in place of those, to other results; export with optimize=False to avoid that");
  // A glob may have been meant for a matrix that it cannot reach.
  const Values renamed = those([&](const Value* x) {
    return is_anonymous(*x) && !reader_of(*x, "Conv") && !is_computed(*x) &&
           std::ranges::count(ties, x, &TiedWeight::copy) == 0 &&
           (is_trained(x) || (is_matrix(*x) && !is_left(x) && passes::aliases_of(*x).empty()));
  });
  const auto aliases =
      renamed.empty() ? std::vector<std::string>() : passes::aliases_of(*renamed[0]);
  note("the exporter renamed weights, and most likely transposed them", renamed,
       aliases.empty() ? "only those names choose them"
                       : str("globs also know them by names like '{}'", aliases[0]));
  note("the exporter seems to have folded batch norms into convolutions",
       those([&](const Value* x) { return is_trained(x) && is_folded(*x); }),
       "each pair trains as one layer, with fixed statistics");
  note("the exporter may have merged weights that were equal",
       those([&](const Value* x) { return is_trained(x) && is_merged(*x); }),
       "each trains as one, tied; make them differ before exporting to keep them apart");
  note("some parameters have 16 bits",
       those([&](const Value* x) { return is_trained(x) && is_half(x->dtype()); }),
       "they lose small updates; train the float32 model with --precision");
  return notes;
}

}  // namespace solder
