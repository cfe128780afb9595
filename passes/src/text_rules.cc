// Rules from pairs of ONNX functions: the first becomes a pattern, and the second is copied in.
#include <algorithm>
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
      if (!node->def() && (node->outputs() != Values{replacement_.outputs()[0].value} ||
                           !node->foreign().captures.empty()))
        fail("Solder has no definition of {}, so that can only be the last op of a replacement",
             node->op());
    }
  }

  const Pat& pattern() const { return *pattern_; }
  std::vector<std::string> needs() const { return {needs_.begin(), needs_.end()}; }

  Rewrite rewrite(const Match& m) const {
    for (const auto& [label, constant] : constants_) {
      const Tensor* found = m[label] ? m[label]->constant() : nullptr;
      if (constant ? !found || *found != *constant : static_cast<bool>(m[label])) return {};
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
    if (!value || (value->constant() && !value->scalar())) {
      // The leading space keeps it apart from the function's own names.
      const std::string label = str(" {}", constants_.size());
      constants_.emplace_back(label, value ? value->constant() : nullptr);
      return patterns::maybe_var(label);
    }
    if (value->scalar()) return *value->scalar();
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
    for (Expr& input : inputs) {
      if (real != inputs.end() && input && input->scalar() && is_float(input->dtype()) &&
          input.rank() == 0)
        input = real->scalar(*input->scalar());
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
  std::vector<std::pair<std::string, const Tensor*>> constants_;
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
