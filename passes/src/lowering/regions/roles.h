// What each node of a flat graph is to its regions.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "solder/kernels/tape.h"
#include "solder/passes/folding.h"
#include "solder/passes/lowering.h"

namespace solder::passes {

enum class Role : uint8_t {
  member,    ///< A region may take it.
  outsider,  ///< It keeps a kernel of its own.
  view,      ///< It runs nothing. Each region that reads through it gets a copy.
  sizes,     ///< Constants and sizes decide it, so each plan computes it beforehand.
};

/// A value that a node depends on, by way of any views and sizes.
struct Need {
  Value* value;
  bool elements;  ///< If not, only its sizes.

  bool operator==(const Need&) const = default;
};

class Roles {
 public:
  Roles(const Graph& graph, const LoweringTarget& target);

  const std::vector<Node*>& nodes() const { return nodes_; }
  Role of(const Node& node) const { return facts_.at(&node).role; }
  size_t position_of(const Node& node) const { return facts_.at(&node).position; }
  const std::vector<Need>& needs_of(const Node& node) const { return facts_.at(&node).needs; }
  /// Those of the graph's outputs.
  const std::vector<Need>& results() const { return results_; }
  /// Whether a node reads the elements of that input, and not only its sizes or its numbers while
  /// planning.
  static bool reads_elements(const Node& node, size_t slot);
  /// A value as it is for the first sizes.
  const Value* sized(const Value* value) const { return sample_ ? sample_->copy_of(value) : value; }

 private:
  struct Facts {
    Role role = Role::outsider;
    size_t position = 0;
    bool is_decided = false;  // By constants and sizes.
    std::vector<Need> needs;
  };

  Role choose(const Node& node, bool is_decided) const;
  bool keeps_rows(const Node& transpose) const;
  void add_needs(Value* value, bool elements, std::vector<Need>& needs) const;
  void dismiss_unread();

  const LoweringTarget& target_;
  std::vector<Node*> nodes_;
  mutable std::optional<Specialization> sample_;
  std::unordered_map<const Node*, Facts> facts_;
  std::vector<Need> results_;
};

/// Whether a lone node of that op has no kernel but a generated one.
bool is_only_generated(const Node& node);

}  // namespace solder::passes
