#pragma once

#include <set>

#include "solder/ir/graph.h"

namespace solder {

/// What the ops of two graphs say of their outputs. A name alone says nothing.
struct Roles {
  std::set<std::string> backward;       ///< Computed from gradients.
  std::set<std::string> first_moments;  ///< Of AdamW.
  std::set<std::string> state;          ///< Of the second graph, which may have more.
  bool has_scaled_weights = false;      ///< In the second graph.

  static Roles of(const Graph& original, const Graph& changed);
  /// What a gradient or a state has in common with its like. Any other is a kind of its own.
  std::string kind_of(const std::string& output) const;
};

/// Whether `changed` has a 16-bit or FP8 type that `original` lacks.
bool gains_a_narrow_type(const Graph& original, const Graph& changed);
/// Those that a 16-bit or FP8 value may have a part in.
std::set<std::string> outputs_from_narrow_types(const Graph& graph);

}  // namespace solder
