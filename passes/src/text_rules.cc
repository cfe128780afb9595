// Rules from pairs of ONNX functions: the first becomes a pattern, and the second is copied in.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "builtin.h"
#include "solder/ir/bodies.h"
#include "solder/ir/op.h"

namespace solder {
namespace {

/// A function's constants have one type, and `CastLike` is how ONNX gives them the right one.
const Value* without_cast_like(const Value* value) {
  const Node* node = value ? value->producer() : nullptr;
  return node && node->is("CastLike") && node->input(0)->constant() ? node->input(0) : value;
}

bool is_real_number(const Value* value) {
  return value && value->scalar() && is_float(value->dtype());
}

/// Whether that operand need not have the type of the node's other floats.
bool has_own_type(const Node& node, size_t slot) {
  return !node.def() || node.is("CastLike") ||
         (slot == 1 && (node.is("Pow") || node.is("Dropout")));
}

Expr number_like(Expr model, double number) {
  const double rounded = round_to(model->dtype(), number);
  if (std::isinf(rounded) != std::isinf(number) || (rounded == 0) != (number == 0))
    fail("{} does not fit {}", number, model->dtype());
  return model.scalar(number);
}

class TextRule {
 public:
  TextRule(Graph source, Graph replacement)
      : source_(std::move(source)), replacement_(std::move(replacement)) {
    if (source_.outputs().size() != 1 || replacement_.outputs().size() != 1)
      fail("both functions must have one output");
    if (source_.inputs().size() != replacement_.inputs().size())
      fail("it has {} inputs, and its replacement {}", source_.inputs().size(),
           replacement_.inputs().size());
    const Value* root = source_.outputs()[0].value;
    if (!root->producer() || root->slot() != 0)
      fail("its output must be the first output of a node");
    pattern_ = pattern_of(root);
    remove_dead_code(replacement_);
    for (size_t i = 0; i < source_.inputs().size(); ++i) {
      if (!patterns_.contains(source_.inputs()[i]) && !replacement_.inputs()[i]->uses().empty())
        fail("its replacement reads {}, which it does not read itself", *source_.inputs()[i]);
    }
    for (const Node* node : replacement_.nodes()) {
      const int opset = replacement_.header().opset;
      if (!node->def() && node->foreign().domain.empty() && !is_same_op(node->op(), opset, opset))
        fail("opset {} has no op {}", opset, node->op());
      if (!node->def() && (node->outputs() != Values{replacement_.outputs()[0].value} ||
                           !node->foreign().captures.empty()))
        fail("Solder has no definition of {}, so that can only be the last op of a replacement",
             node->op());
    }
  }

  const Pat& pattern() const { return *pattern_; }
  std::vector<std::string> needs() const { return {needs_.begin(), needs_.end()}; }

  Rewrite rewrite(const Match& m) const {
    for (const auto& [label, wanted] : constants_) {
      const Tensor* found = m[label] ? m[label]->constant() : nullptr;
      if (!is_real_number(wanted)) {
        if (wanted ? !found || *found != *wanted->constant() : static_cast<bool>(m[label]))
          return {};
      } else if (!is_float(found->dtype()) || found->sizes() != wanted->constant()->sizes()) {
        return decline("wanted a constant like {}, found {}", wanted->type(), m[label].type());
      }
    }
    for (const auto& [label, count] : output_counts_) {
      if (m.node(label).outputs().size() != count) return {};
    }
    std::map<const Value*, Expr> values = {{nullptr, {}}};
    for (size_t i = 0; i < source_.inputs().size(); ++i)
      values[replacement_.inputs()[i]] = m[source_.inputs()[i]->name()];
    Builder& builder = m[source_.outputs()[0].value->name()].builder();
    for (const Value* source : replacement_.sources()) {
      if (source->constant())
        values[source] = builder(builder.graph().add_literal(*source->constant()));
    }
    for (const Node* node : replacement_.nodes()) {
      const Exprs results = copy(*node, builder, values, m.root().output()->type());
      for (const Value* output : node->outputs()) {
        if (output) values[output] = results[output->slot()];
      }
    }
    return values.at(replacement_.outputs()[0].value);
  }

 private:
  Pat pattern_of(const Value* value) {
    value = without_cast_like(value);
    if (const auto found = patterns_.find(value); found != patterns_.end()) return found->second;
    if (!value || value->constant()) {
      // The leading space keeps it apart from the function's own names.
      const std::string label = str(" {}", constants_.size());
      constants_.emplace_back(label, value);
      return is_real_number(value) ? Pat(*value->scalar()).as(label) : patterns::maybe_var(label);
    }
    if (const Node* node = value->producer();
        node && node->def() && node->def()->variadic_outputs())
      output_counts_.emplace_back(value->name(), node->outputs().size());
    const Pat pattern = value->producer()
                            ? pattern_of(*value->producer()).output(value->slot()).as(value->name())
                            : patterns::var(value->name());
    return patterns_.emplace(value, pattern).first->second;
  }

  Pat pattern_of(const Node& node) {
    static const std::map<std::string, std::string> kMadeBy = {
        {"Linear", "raise_linear"},
        {"Gelu", "raise_gelu"},
        {"Swish", "raise_swish"},
        {"LayerNormalization", "raise_layer_norm"},
        {"RMSNormalization", "raise_rms_norm"},
        {"FusedFeedForward", "fused_feedforward"},
        {"FusedAttention", "fused_attention"}};
    if (!node.def()) fail("Solder has no definition of {}, so no rule can match it", node.op());
    if (node.outputs().size() > 1 && std::ranges::count_if(node.outputs(), [](const Value* y) {
                                       return y && !y->uses().empty();
                                     }) > 1)
      fail("it reads several outputs of {}, which is not supported", node);
    if (kMadeBy.contains(node.op())) needs_.insert(kMadeBy.at(node.op()));
    std::vector<Pat> inputs;
    for (const Value* input : node.inputs()) inputs.push_back(pattern_of(input));
    Pat pattern = patterns::op(node.op(), inputs);
    for (const auto& [name, value] : node.attributes()) pattern = pattern.with(name, value);
    return pattern;
  }

  Exprs copy(const Node& node, Builder& builder, const std::map<const Value*, Expr>& values,
             const Type& result) const {
    NodeSpec spec = node.spec();
    Exprs inputs;
    for (const Value* input : node.inputs()) inputs.push_back(values.at(input));
    const auto real = std::ranges::find_if(
        inputs, [](Expr x) { return x && is_float(x->dtype()) && !x->scalar(); });
    for (size_t i = 0; real != inputs.end() && i < inputs.size(); ++i) {
      const Value* own = node.input(i);
      if (is_real_number(own) && own->type().rank() == 0 && !has_own_type(node, i))
        inputs[i] = number_like(*real, *own->scalar());
    }
    spec.inputs = values_of(inputs);
    if (node.def()) return builder.add(std::move(spec));
    const int opset = builder.graph().header().opset;
    if (node.foreign().domain.empty() && !is_same_op(node.op(), opset, replacement_.header().opset))
      fail("the model's opset {} lacks the {} of opset {}", opset, node.op(),
           replacement_.header().opset);
    return {builder.add_foreign(std::move(spec), node.foreign(), result)};
  }

  Graph source_, replacement_;
  std::optional<Pat> pattern_;
  std::map<const Value*, Pat> patterns_;
  // Null for an operand that must be absent.
  std::vector<std::pair<std::string, const Value*>> constants_;
  std::vector<std::pair<std::string, size_t>> output_counts_;
  std::set<std::string> needs_;
};

}  // namespace

std::vector<Pass> parse_rules(std::string_view text) {
  std::vector<Graph> functions = parse_functions(text);
  if (functions.empty()) fail("it has no functions");
  if (functions.size() % 2 != 0)
    fail("function {} has no replacement after it", functions.back().header().name);
  std::vector<Pass> list;
  for (size_t i = 0; i < functions.size(); i += 2) {
    const std::string name = functions[i].header().name;
    const std::string summary = str("Replace {} by {}", name, functions[i + 1].header().name);
    try {
      if (std::ranges::count(list, name, &Pass::name) > 0) fail("an earlier rule has that name");
      const auto rule =
          std::make_shared<const TextRule>(std::move(functions[i]), std::move(functions[i + 1]));
      list.push_back(
          rule_pass(name, summary,
                    {{name, rule->pattern(), [rule](const Match& m) { return rule->rewrite(m); }}},
                    rule->needs()));
    } catch (const Error& error) {
      fail("function {}: {}", name, error.what());
    }
  }
  return list;
}

}  // namespace solder
