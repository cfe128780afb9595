// Graphs and their parts as text for people.
#include <sstream>
#include <unordered_map>

#include "solder/ir/op.h"
#include "solder/ir/text.h"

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
  std::vector<std::string> inputs;
  for (const Value* output : node.outputs()) {
    outputs.push_back(output ? str("{}: {}", label(output), output->type()) : "_");
  }
  for (const Value* input : node.inputs()) inputs.push_back(label(input));
  return str("{} = {}({})", join(outputs), call_text(node), join(inputs));
}

/// A Graphviz string of several lines, in which nothing is markup.
std::string dot_label(const std::vector<std::string>& lines) {
  std::vector<std::string> escaped;
  for (const std::string& text : lines) {
    std::string& result = escaped.emplace_back();
    for (const char c : printable(text)) {
      if (c == '"' || c == '\\') result += '\\';
      result += c == '&' ? "&amp;" : std::string(1, c);
    }
  }
  return '"' + join(escaped, "\\n") + '"';
}

}  // namespace

std::string call_text(const Node& node) {
  std::vector<std::string> attributes;
  for (const auto& [name, value] : node.attributes()) {
    const Attribute* standard = node.def() ? node.def()->defaults.find(name) : nullptr;
    if (!standard || *standard != value) attributes.push_back(str("{}={}", name, value));
  }
  const std::string& domain = node.foreign().domain;
  return str("{}{}{}", domain.empty() ? "" : domain + ".", node.op(),
             attributes.empty() ? "" : "<" + join(attributes) + ">");
}

std::string to_string(const Value& value) {
  if (!value.name().empty()) return "'" + value.name() + "'";
  return value.producer() ? "the output of a " + value.producer()->op() : "a constant";
}

std::string label_of(const Node& node) {
  if (!node.name().empty()) return node.name();
  for (const Value* output : node.outputs()) {
    if (output && !output->name().empty()) return output->name();
  }
  return to_string(node);
}

std::string to_string(const Node& node) {
  const std::string& domain = node.foreign().domain;
  std::string kind = (domain.empty() ? "" : domain + ".") + node.op() + " node";
  if (!node.name().empty()) return str("{} '{}'", kind, node.name());
  for (const Value* output : node.outputs()) {
    if (output && !output->name().empty()) return str("{} '{}'", kind, output->name());
  }
  // Rewrites make nodes with no names, which the user knows by where they lead.
  constexpr int kFarthest = 4;
  const Value* value = node.output();
  for (int distance = 0; value && !value->uses().empty() && distance < kFarthest; ++distance) {
    const Node* reader = value->uses()[0].node;
    value = reader ? reader->output() : nullptr;
    if (value && !value->name().empty()) return str("{} before '{}'", kind, value->name());
  }
  return kind;
}

std::string to_string(const Graph& graph) {
  Labels label;
  std::string text;
  const auto add = [&](const std::string& words) { text += printable(words) + '\n'; };
  for (const Value* source : graph.sources()) {
    if (source->constant() && Labels::is_brief(*source, *source->constant())) continue;
    const char* kind = source->origin() == Origin::input ? "input" : "constant";
    add(str("{} {}: {}", kind, label(source), source->type()));
  }
  const auto indent = [&](const Graph& body) {
    std::istringstream lines(to_string(body));
    for (std::string inner; std::getline(lines, inner);) text += "    " + inner + '\n';
  };
  for (const Node* node : graph.nodes()) {
    add(line(*node, label));
    for (const Body& body : node->foreign().bodies) {
      add(str("  {}:", body.attribute));
      indent(*body.graph);
    }
    for (const auto& [name, attribute] : node->attributes()) {
      if (const auto* body = std::get_if<std::shared_ptr<const Graph>>(&attribute.value))
        indent(**body);
    }
  }
  for (const Graph::Output& output : graph.outputs()) {
    const std::string value = label(output.value);
    add(str("output {}{}", output.name, value == output.name ? "" : " = " + value));
  }
  return text;
}

std::string to_dot(const Graph& graph) {
  Labels label;
  std::string text = "digraph {\n  node [shape=box, fontname=sans];\n  edge [fontname=sans];\n";
  std::unordered_map<const Value*, size_t> origins;
  size_t count = 0;
  const auto add = [&](const std::vector<std::string>& lines, const char* style,
                       const Values& reads, const Values& gives) {
    text += str("  n{} [label={}{}];\n", ++count, dot_label(lines), style);
    for (const Value* value : reads) {
      if (!origins.contains(value)) continue;
      text += str("  n{} -> n{} [label={}];\n", origins[value], count,
                  dot_label({to_string(value->type())}));
    }
    for (const Value* value : gives) {
      if (value) origins[value] = count;
    }
  };
  for (Value* input : graph.inputs()) add({input->name()}, ", shape=ellipse", {}, {input});
  for (const Node* node : graph.nodes()) {
    std::vector<std::string> lines = {call_text(*node)};
    if (node->output()) lines.push_back(label(node->output()));
    for (const Value* input : node->inputs()) {
      if (input && !origins.contains(input))
        lines.push_back(str("{}: {}", label(input), input->type()));
    }
    add(lines, node->op().starts_with("Fused") ? ", style=filled, fillcolor=palegreen" : "",
        node->inputs(), node->outputs());
  }
  for (const Graph::Output& output : graph.outputs())
    add({output.name}, ", shape=ellipse, peripheries=2", {output.value}, {});
  return text + "}\n";
}

}  // namespace solder
