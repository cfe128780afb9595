#pragma once

#include <functional>
#include <string>
#include <vector>

#include "solder/passes/pass.h"
#include "solder/passes/pattern.h"
#include "solder/passes/rewriter.h"

namespace solder {

/// What a rule sees: the values that its pattern named, ready to build on.
class Match {
 public:
  Match(const Binding& binding, Builder& builder) : binding_(&binding), builder_(&builder) {}

  /// Absent if this match does not have the name.
  Expr operator[](std::string_view name) const;
  /// The node that computes a named value. Throws if there is none.
  const Node& node(std::string_view name) const;
  /// The number in a named scalar constant. Throws if it is not one.
  double number(std::string_view name) const;
  const Node& root() const { return *binding_->nodes.front(); }
  /// All that were matched, the root first.
  const std::vector<Node*>& nodes() const { return binding_->nodes; }

 private:
  const Binding* binding_;
  Builder* builder_;
};

/// A pattern and what replaces it. Write it for the forward graph: the driver checks that the
/// rewrite is legal, and rewrites the grad ops to match.
struct Rule {
  std::string name;
  Pat pattern;
  /// Returns the value that replaces the root's, or `decline("why")`.
  std::function<Rewrite(const Match&)> rewrite;
};

/// A pass that applies `rules` until none fires: outputs first, the largest legal match first.
/// It throws, naming the rule, if they never settle.
Pass rule_pass(std::string name, std::string summary, std::vector<Rule> rules,
               std::vector<std::string> needs = {});

/// A pass for each pair of functions in ONNX's text syntax: a source, which names the pass, and
/// then its replacement. Throws, naming the function, if one cannot be a rule.
std::vector<Pass> parse_rules(std::string_view text);

}  // namespace solder
