#include "training/weights.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>

#include "solder/ir/recurrence.h"
#include "training/records.h"

namespace solder::passes {
namespace {

/// `query.weight`, if the product is added to `query.bias`.
std::string named_after_bias(const Value& weight) {
  const Node* product = reader_of(weight, "MatMul");
  const Value* bias = product ? bias_after(*product) : nullptr;
  if (!bias || !bias->name().ends_with("bias")) return "";
  return bias->name().substr(0, bias->name().size() - std::strlen("bias")) + "weight";
}

/// The parameters behind an operand of a recurrent op. The node `LSTM_1` is the second layer.
std::vector<std::string> recurrent_parameters(const Use& use) {
  const std::string& name = use.node->name();
  const size_t mark = name.find_last_of("/_");
  const std::string layer = "_l" + (name[mark] == '_' ? name.substr(mark + 1) : "0");
  std::vector<std::string> names = {"bias_ih" + layer, "bias_hh" + layer};
  if (use.index == RecurrentInput::w) names = {"weight_ih" + layer};
  if (use.index == RecurrentInput::r) names = {"weight_hh" + layer};
  if (use.node->attributes().as<attr::Recurrent>().directions() == 1) return names;
  for (size_t i = 0, forward = names.size(); i < forward; ++i)
    names.push_back(names[i] + "_reverse");
  return names;
}

/// `/body/body.0/query/MatMul` is in `body.0.query`: a container's children repeat its name.
std::vector<std::string> named_after_reader(const Value& weight) {
  const auto use = std::ranges::find_if(
      weight.uses(), [](const Use& x) { return x.node && x.node->name().starts_with('/'); });
  if (use == weight.uses().end()) return {};
  std::string_view path = use->node->name();
  path.remove_prefix(1);
  std::string alias;
  for (size_t end = path.find('/'); end != std::string_view::npos; end = path.find('/')) {
    const std::string scope = std::string(path.substr(0, end)) + '.';
    path.remove_prefix(end + 1);
    if (!path.starts_with(scope)) alias += scope;
  }
  if (!is_recurrent(*use->node))
    return {alias + (use->index == 2 || use->node->is("Add") ? "bias" : "weight")};
  std::vector<std::string> names = recurrent_parameters(*use);
  for (std::string& name : names) name.insert(0, alias);
  return names;
}

/// An input, perhaps scaled or with its axes in another order.
bool is_raw_data(const Value& value) {
  const Node* node = value.producer();
  if (!node) return !value.stored();
  return std::ranges::any_of(std::array{"Cast", "Div", "Mul", "Sub", "Transpose"},
                             [&](const char* op) { return node->is(op); }) &&
         is_raw_data(*node->input(0));
}

}  // namespace

bool may_be_weight(const Value& value) {
  return value.stored() && is_float(value.dtype()) && value.origin() != Origin::literal;
}

bool is_anonymous(const Value& weight) {
  const std::string& name = weight.name();
  return name.starts_with("onnx::") || name.starts_with("val_") || stem_of(name) == "constant" ||
         name.find_first_not_of("0123456789") == std::string::npos;
}

std::vector<std::string> aliases_of(const Value& weight) {
  if (!weight.stored()) return {};
  std::vector<std::string> sources = folded_from(weight);
  std::erase_if(sources, [](const std::string& name) {
    return name.starts_with("val_") || name.starts_with("onnx::");
  });
  if (!sources.empty() || !is_anonymous(weight)) return sources;
  if (std::vector<std::string> names = named_after_reader(weight); !names.empty()) return names;
  if (std::string alias = named_after_bias(weight); !alias.empty()) return {std::move(alias)};
  return {};
}

Value* behind_copies(Value* value) {
  while (value->producer() && value->producer()->is("Identity"))
    value = value->producer()->input(0);
  return value;
}

const Node* reader_of(const Value& value, std::string_view op) {
  for (const Use& use : value.uses()) {
    if (use.node && use.node->is(op)) return use.node;
  }
  return nullptr;
}

const Value* bias_after(const Node& product) {
  const Node* sum = reader_of(*product.output(), "Add");
  for (const Value* term : sum ? sum->inputs() : Values()) {
    const Node* copy = term->producer();
    if (term->stored() || (copy && copy->is("Identity") && copy->input(0)->stored())) return term;
  }
  return nullptr;
}

bool is_read_as_statistic(const Value& value) {
  return std::ranges::any_of(value.uses(), [&](const Use& use) {
    const Node* node = use.node;
    if (!node) return false;
    if (node->is("Identity")) return is_read_as_statistic(*node->output());
    if (node->is("BatchNormalization")) return use.index >= 3;
    if (node->is("SoftmaxCrossEntropyLoss")) return use.index == 2;
    if (node->is("DequantizeLinear") || node->is("DequantizeBlocks")) return use.index >= 1;
    if (node->is("MatMulNBits")) return use.index == 2 || use.index == 3;
    const bool normalizes = (node->is("Sub") && value.name().ends_with("mean")) ||
                            (node->is("Div") && value.name().ends_with("std"));
    return normalizes && is_raw_data(*node->input(0));
  });
}

bool hides_scores(const Value& value) {
  if (!reader_of(value, "Add") && !reader_of(value, "Where")) return false;
  constexpr double kHidden = -1e4;
  const Tensor& tensor = *value.stored();
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    if (tensor.at(i) <= kHidden) return true;
  }
  return false;
}

size_t variety_of(const Tensor& tensor, size_t most) {
  std::set<double> seen;
  for (int64_t i = 0, count = tensor.size(); i < count && seen.size() < most; ++i)
    seen.insert(tensor.at(i));
  return seen.size();
}

bool is_transpose_of(const Tensor& copy, const Tensor& matrix) {
  if (matrix.sizes().size() != 2) return false;
  const int64_t rows = matrix.sizes()[0];
  const int64_t columns = matrix.sizes()[1];
  if (copy.dtype() != matrix.dtype() || copy.sizes() != Ints{columns, rows}) return false;
  for (int64_t i = 0; i < rows * columns; ++i) {
    if (matrix.at(i) != copy.at(i % columns * rows + i / columns)) return false;
  }
  return true;
}

}  // namespace solder::passes
