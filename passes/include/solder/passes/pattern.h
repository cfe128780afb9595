#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "solder/ir/graph.h"

namespace solder {

/// One way in which a pattern fits a graph.
struct Binding {
  std::vector<Node*> nodes;  ///< Those that op patterns matched, the root first.
  std::vector<std::pair<std::string, Value*>> values;
};

/// A tree of ops, written like the formula that it matches: `x * (Erf(x / sqrt2) + 1)`.
/// Commutative ops match either way round. A name that occurs twice must be the same value.
class Pat {
 public:
  /// A constant of one element that equals `literal`, once that is rounded to its type.
  Pat(double literal);  // NOLINT(google-explicit-constructor)

  /// Names the value that this matches.
  Pat as(std::string name) const;
  /// An op pattern matches only if each attribute has its default, unless these say otherwise.
  Pat with(std::string attribute, Attribute value) const;
  Pat with_any(std::string attribute) const;
  Pat with_any_attributes() const;
  /// Another output of the same node.
  Pat output(size_t slot) const;

  /// The ops that a match can end in.
  std::vector<std::string> root_ops() const;
  /// Every match that ends in `root`, largest first.
  std::vector<Binding> match(Node& root) const;
  /// If a match larger than any of those fails only for one number or one attribute, why; else
  /// empty.
  std::string near_miss(Node& root) const;

  friend std::string to_string(const Pat& pattern);

  struct Tree;
  explicit Pat(Tree tree);
  const Tree& tree() const { return *tree_; }

 private:
  std::shared_ptr<const Tree> tree_;
};

Pat operator+(const Pat& a, const Pat& b);
Pat operator-(const Pat& a, const Pat& b);
Pat operator*(const Pat& a, const Pat& b);
Pat operator/(const Pat& a, const Pat& b);
/// Either of them.
Pat operator||(const Pat& a, const Pat& b);

namespace patterns {

/// Any value.
Pat var(std::string name);
/// Any value, or an absent operand.
Pat maybe_var(std::string name);
/// Any numeric constant of one element.
Pat scalar(std::string name);
/// The first output of a node with these inputs, and no others.
Pat op(std::string name, std::vector<Pat> inputs);
/// The product of `factors`, in any order and any grouping.
Pat product(const std::vector<Pat>& factors);

/// Spells an op pattern as a call: `constexpr Op Erf{"Erf"};` and then `Erf(x)`.
struct Op {
  const char* name;

  template <class... Inputs>
  Pat operator()(const Inputs&... inputs) const {
    return op(name, {Pat(inputs)...});
  }
};

}  // namespace patterns
}  // namespace solder
