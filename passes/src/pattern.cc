#include "solder/passes/pattern.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "solder/ir/op.h"

namespace solder {

struct Pat::Tree {
  enum class Kind : uint8_t { literal, value, maybe_value, scalar, op, either };

  Kind kind;
  std::string label;  // The name that it binds, if any.
  double literal = 0;
  std::string op;
  std::vector<Pat> parts;
  Attributes required;
  std::vector<std::string> free;
  bool all_are_free = false;
  size_t slot = 0;
};

namespace {

using Tree = Pat::Tree;
using Kind = Tree::Kind;

/// The one way in which a near miss does not fit.
struct Flaw {
  const Tree* tree = nullptr;
  const Value* value = nullptr;  // Where a number was wanted.
  const Node* node = nullptr;    // Or where an attribute was.
  const std::string* attribute = nullptr;

  explicit operator bool() const { return tree != nullptr; }
  /// Of the number, relative to the one that was wanted.
  double distance() const {
    const std::optional<double> found = value ? value->scalar() : std::nullopt;
    return found ? std::abs(*found / tree->literal - 1) : HUGE_VAL;
  }
};

const Attribute* wanted_attribute(const Tree& tree, const Node& node, const std::string& name) {
  const Attribute* required = tree.required.find(name);
  return required ? required : node.def()->defaults.find(name);
}

std::string explain(const Flaw& flaw) {
  if (flaw.node) {
    const Attribute* wanted = wanted_attribute(*flaw.tree, *flaw.node, *flaw.attribute);
    return str("wanted {}, found {} = {} in {}",
               wanted ? str("{} = {}", *flaw.attribute, *wanted) : "no " + *flaw.attribute,
               *flaw.attribute, *flaw.node->attributes().find(*flaw.attribute), *flaw.node);
  }
  const std::optional<double> found = flaw.value->scalar();
  if (!found && flaw.value->constant())
    return str("wanted the one number {:g}, found {}", flaw.tree->literal, flaw.value->type());
  if (!found) {
    return str("wanted {}, found {}, which is an input and so may change",
               flaw.tree->kind == Kind::literal ? str("{:g}", flaw.tree->literal) : "a constant",
               *flaw.value);
  }
  const double wanted = flaw.tree->literal;
  int digits = 6;
  while (digits < 17 && str("{:.{}g}", wanted, digits) == str("{:.{}g}", *found, digits)) ++digits;
  return str("wanted {:.{}g}, found {:.{}g}", wanted, digits, *found, digits);
}

/// Finds every match by backtracking: `then` is the rest of the search.
class Matcher {
 public:
  using Then = std::function<void()>;

  /// `found` gets each match, and with `forgives` also each that has one flaw.
  void run(const Pat& pattern, Value* root, bool forgives,
           const std::function<void(const Binding&, const Flaw&)>& found) && {
    forgives_ = forgives;
    match(pattern.tree(), root, [&] {
      if (!current_.nodes.empty()) found(current_, flaw_);
    });
  }

 private:
  void despite(const Flaw& flaw, const Then& then) {
    if (!forgives_ || flaw_) return;
    flaw_ = flaw;
    then();
    flaw_ = {};
  }

  void match(const Tree& tree, Value* value, const Then& then) {
    if (tree.label.empty()) return match_unnamed(tree, value, then);
    auto& values = current_.values;
    const auto bound =
        std::ranges::find(values, tree.label, &std::pair<std::string, Value*>::first);
    if (bound != values.end()) {
      if (bound->second == value) match_unnamed(tree, value, then);
      return;
    }
    values.emplace_back(tree.label, value);
    match_unnamed(tree, value, then);
    values.pop_back();
  }

  void match_unnamed(const Tree& tree, Value* value, const Then& then) {
    if (tree.kind == Kind::either) {
      for (const Pat& choice : tree.parts) match(choice.tree(), value, then);
    } else if (tree.kind == Kind::op) {
      if (value && value->producer() && value->slot() == tree.slot)
        match_node(tree, *value->producer(), then);
    } else if (accepts(tree, value)) {
      then();
    } else if (value &&
               (value->scalar() || is_scalar_input(*value) || repeats_literal(tree, *value))) {
      despite({&tree, value}, then);
    }
  }

  static bool repeats_literal(const Tree& leaf, const Value& value) {
    const Tensor* tensor = value.constant();
    return leaf.kind == Kind::literal && tensor && is_float(tensor->dtype()) &&
           tensor->size() > 0 && tensor->at(0) == round_to(tensor->dtype(), leaf.literal);
  }

  static bool is_scalar_input(const Value& value) {
    return value.origin() == Origin::input && value.type().is_static() &&
           std::ranges::all_of(value.type().dims(), [](const Dim& size) { return size == 1; });
  }

  static bool accepts(const Tree& leaf, const Value* value) {
    if (!value) return leaf.kind == Kind::maybe_value;
    if (leaf.kind == Kind::scalar) return value->scalar().has_value();
    if (leaf.kind != Kind::literal) return true;
    // An integer must match exactly: 0.5 rounds to 0 there.
    const bool rounds = is_float(value->dtype());
    return value->scalar() == (rounds ? round_to(value->dtype(), leaf.literal) : leaf.literal);
  }

  void match_node(const Tree& tree, Node& node, const Then& then) {
    const auto is_present = [&](const Attributes::Entry& entry) {
      return node.attributes().has(entry.first);
    };
    if (!node.is(tree.op) || node.inputs().size() > tree.parts.size() ||
        !std::ranges::all_of(tree.required, is_present))
      return;
    for (const auto& [name, value] : node.attributes()) {
      if ((tree.all_are_free && !tree.required.has(name)) ||
          std::ranges::count(tree.free, name) > 0)
        continue;
      const Attribute* wanted = wanted_attribute(tree, node, name);
      if (!wanted || *wanted != value)
        return despite({&tree, nullptr, &node, &name}, [&] { match_operands(tree, node, then); });
    }
    match_operands(tree, node, then);
  }

  void match_operands(const Tree& tree, Node& node, const Then& then) {
    const bool is_new = std::ranges::count(current_.nodes, &node) == 0;
    if (is_new) current_.nodes.push_back(&node);
    Values inputs = node.inputs();
    inputs.resize(tree.parts.size());
    match_inputs(tree, inputs, 0, then);
    if (node.def()->commutative && inputs[0] != inputs[1]) {
      std::swap(inputs[0], inputs[1]);
      match_inputs(tree, inputs, 0, then);
    }
    if (is_new) current_.nodes.pop_back();
  }

  void match_inputs(const Tree& tree, const Values& inputs, size_t i, const Then& then) {
    if (i == inputs.size()) return then();
    match(tree.parts[i].tree(), inputs[i], [&] { match_inputs(tree, inputs, i + 1, then); });
  }

  Binding current_;
  bool forgives_ = false;
  Flaw flaw_;
};

Tree op_tree(const Pat& pattern) {
  if (pattern.tree().kind != Kind::op) fail("only an op pattern has attributes, not {}", pattern);
  return pattern.tree();
}

}  // namespace

Pat::Pat(Tree tree) : tree_(std::make_shared<const Tree>(std::move(tree))) {}
Pat::Pat(double literal) : Pat(Tree{.kind = Kind::literal, .literal = literal}) {}

Pat Pat::as(std::string name) const {
  Tree named = tree_->label.empty() ? *tree_ : Tree{.kind = Kind::either, .parts = {*this}};
  named.label = std::move(name);
  return Pat(std::move(named));
}

Pat Pat::with(std::string attribute, Attribute value) const {
  Tree tree = op_tree(*this);
  tree.required.set(std::move(attribute), std::move(value));
  return Pat(std::move(tree));
}

Pat Pat::with_any(std::string attribute) const {
  Tree tree = op_tree(*this);
  tree.free.push_back(std::move(attribute));
  return Pat(std::move(tree));
}

Pat Pat::with_any_attributes() const {
  Tree tree = op_tree(*this);
  tree.all_are_free = true;
  return Pat(std::move(tree));
}

Pat Pat::output(size_t slot) const {
  Tree tree = op_tree(*this);
  tree.slot = slot;
  return Pat(std::move(tree));
}

std::vector<std::string> Pat::root_ops() const {
  if (tree_->kind == Kind::op) return {tree_->op};
  std::vector<std::string> ops;
  for (const Pat& choice : tree_->parts) {
    for (std::string& name : choice.root_ops()) {
      if (std::ranges::count(ops, name) == 0) ops.push_back(std::move(name));
    }
  }
  return ops;
}

std::vector<Binding> Pat::match(Node& root) const {
  std::vector<Binding> found;
  Matcher().run(*this, root.output(), false,
                [&](const Binding& binding, const Flaw&) { found.push_back(binding); });
  std::ranges::stable_sort(found, std::greater(), [](const Binding& b) { return b.nodes.size(); });
  return found;
}

std::string Pat::near_miss(Node& root) const {
  // Around fewer nodes, another number is simply another formula.
  constexpr size_t kFewestAroundANumber = 3;
  size_t largest = 0;
  Flaw best;
  Matcher().run(*this, root.output(), true, [&](const Binding& binding, const Flaw& flaw) {
    const size_t size = binding.nodes.size();
    if (flaw.value && size < kFewestAroundANumber) return;
    const bool is_closer = best && (!flaw || flaw.distance() < best.distance());
    if (size < largest || (size == largest && !is_closer)) return;
    largest = size;
    best = flaw;
  });
  return best ? explain(best) : "";
}

std::string to_string(const Pat& pattern) {
  const Tree& tree = pattern.tree();
  std::vector<std::string> parts;
  for (const Pat& part : tree.parts) parts.push_back(to_string(part));
  switch (tree.kind) {
    case Kind::literal: return str("{:g}", tree.literal);
    case Kind::op: return str("{}({})", tree.op, join(parts));
    case Kind::either: return str("({})", join(parts, " || "));
    default: return tree.label + (tree.kind == Kind::maybe_value ? "?" : "");
  }
}

Pat operator+(const Pat& a, const Pat& b) { return patterns::op("Add", {a, b}); }
Pat operator-(const Pat& a, const Pat& b) { return patterns::op("Sub", {a, b}); }
Pat operator*(const Pat& a, const Pat& b) { return patterns::op("Mul", {a, b}); }
Pat operator/(const Pat& a, const Pat& b) { return patterns::op("Div", {a, b}); }
Pat operator||(const Pat& a, const Pat& b) {
  return Pat(Tree{.kind = Kind::either, .parts = {a, b}});
}

namespace patterns {

Pat var(std::string name) { return Pat(Tree{Kind::value, std::move(name)}); }
Pat maybe_var(std::string name) { return Pat(Tree{Kind::maybe_value, std::move(name)}); }
Pat scalar(std::string name) { return Pat(Tree{Kind::scalar, std::move(name)}); }

Pat op(std::string name, std::vector<Pat> inputs) {
  return Pat(Tree{.kind = Kind::op, .op = std::move(name), .parts = std::move(inputs)});
}

Pat product(const std::vector<Pat>& factors) {
  constexpr size_t kMost = 6;
  if (factors.empty() || factors.size() > kMost) fail("a product takes 1 to {} factors", kMost);
  if (factors.size() == 1) return factors[0];
  // Each way to split the factors in two, with the last one on the right.
  Tree splits{Kind::either};
  for (size_t left_set = 1; left_set < size_t{1} << (factors.size() - 1); ++left_set) {
    std::vector<Pat> left;
    std::vector<Pat> right;
    for (size_t i = 0; i < factors.size(); ++i)
      (left_set >> i & 1 ? left : right).push_back(factors[i]);
    splits.parts.push_back(product(left) * product(right));
  }
  return Pat(std::move(splits));
}

}  // namespace patterns
}  // namespace solder
