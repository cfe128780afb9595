// Graphs and their parts as text for people.
#include <unordered_map>

#include "solder/ir/op.h"

namespace solder {
namespace {

class Labels {
 public:
  std::string operator()(const Value* value) {
    if (!value) return "_";
    if (const Tensor* tensor = value->constant(); tensor && is_brief(*value, *tensor)) {
      if (tensor->sizes().empty()) return number(*tensor, 0);
      std::vector<std::string> numbers;
      for (int64_t i = 0; i < tensor->size(); ++i) numbers.push_back(number(*tensor, i));
      return "[" + join(numbers, ",") + "]";
    }
    if (!value->name().empty()) return value->name();
    return str("%{}", numbers_.try_emplace(value, numbers_.size()).first->second);
  }

  static bool is_brief(const Value& value, const Tensor& tensor) {
    const bool may_be_weight = value.origin() == Origin::initializer && is_float(tensor.dtype()) &&
                               !tensor.sizes().empty();
    return is_numeric(tensor.dtype()) && tensor.sizes().size() <= 1 && tensor.size() <= 8 &&
           !may_be_weight;
  }

 private:
  static std::string number(const Tensor& tensor, int64_t i) {
    return is_float(tensor.dtype()) ? str("{:g}", tensor.at(i)) : str("{}", tensor.int_at(i));
  }

  std::unordered_map<const Value*, size_t> numbers_;
};

std::string line(const Node& node, Labels& label) {
  std::vector<std::string> outputs;
  std::vector<std::string> attributes;
  std::vector<std::string> inputs;
  for (const Value* output : node.outputs()) {
    outputs.push_back(output ? str("{}: {}", label(output), output->type()) : "_");
  }
  for (const auto& [name, value] : node.attributes()) {
    const Attribute* standard = node.def() ? node.def()->defaults.find(name) : nullptr;
    if (!standard || *standard != value) attributes.push_back(str("{}={}", name, value));
  }
  for (const Value* input : node.inputs()) inputs.push_back(label(input));
  const std::string& domain = node.foreign().domain;
  return str("{} = {}{}{}({})\n", join(outputs), domain.empty() ? "" : domain + ".", node.op(),
             attributes.empty() ? "" : "<" + join(attributes) + ">", join(inputs));
}

}  // namespace

std::string to_string(const Value& value) {
  if (!value.name().empty()) return "'" + value.name() + "'";
  return value.producer() ? "the output of a " + value.producer()->op() : "a constant";
}

std::string to_string(const Node& node) {
  const std::string& domain = node.foreign().domain;
  std::string kind = (domain.empty() ? "" : domain + ".") + node.op() + " node";
  if (!node.name().empty()) return str("{} '{}'", kind, node.name());
  for (const Value* output : node.outputs()) {
    if (output && !output->name().empty()) return str("{} '{}'", kind, output->name());
  }
  return kind;
}

std::string to_string(const Graph& graph) {
  Labels label;
  std::string text;
  for (const Value* source : graph.sources()) {
    if (source->constant() && Labels::is_brief(*source, *source->constant())) continue;
    const char* kind = source->origin() == Origin::input ? "input" : "constant";
    text += str("{} {}: {}\n", kind, label(source), source->type());
  }
  for (const Node* node : graph.nodes()) text += line(*node, label);
  for (const Graph::Output& output : graph.outputs()) {
    const std::string value = label(output.value);
    text += str("output {}{}\n", output.name, value == output.name ? "" : " = " + value);
  }
  return text;
}

}  // namespace solder
