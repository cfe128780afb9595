#pragma once

#include <map>
#include <set>

#include "solder/ir/graph.h"

namespace solder {

/// What the ops and the tables of state of two graphs say of their outputs. A name says nothing.
struct Roles {
  static constexpr const char* kGradient = "a gradient";

  std::set<std::string> backward;  ///< Computed from gradients.
  /// What a gradient or a state has in common with its like.
  std::map<std::string, std::string> kinds;
  std::map<std::string, std::string> first_moments;  ///< Of each weight that AdamW updates.
  std::set<std::string> state;                       ///< Of the second graph, which may have more.
  const Graph* with_scaled_weights = nullptr;        ///< The second graph, if it has any.

  /// The graphs must outlive it.
  static Roles of(const Graph& original, const Graph& changed);
  /// Any output that is not in `kinds` is a kind of its own.
  std::string kind_of(const std::string& output) const;
};

/// Whether `changed` has a 16-bit or FP8 type that `original` lacks.
bool gains_a_narrow_type(const Graph& original, const Graph& changed);
/// Those that a 16-bit or FP8 value may have a part in.
std::set<std::string> outputs_from_narrow_types(const Graph& graph);

}  // namespace solder
