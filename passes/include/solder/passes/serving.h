// What a predictor does to its own copy of a graph. The results cannot be saved.
#pragma once

#include "solder/ir/graph.h"

namespace solder {

/// Replaces each large weight that only linear layers and embeddings read by its panels, which the
/// `cpu` device would otherwise keep beside it. An embedding shares those of a layer that equals
/// it.
void store_weights_as_panels(Graph& graph, int64_t width);

/// An output that is an input of the next run.
struct CarriedPair {
  std::string output, input;
};

/// An attention's cache that lies in a store with room for more.
struct GrowingCache {
  static constexpr int64_t kAxis = 2;  ///< Of [batch, heads, length, size].

  std::string input;  ///< The graph reads only its sizes.
  std::string store;  ///< A new input. All have one length, and zeros in their room.
};

/// Gives a store to each cache that is only appended to and attended to, in place of its output.
/// The masks hide the room. `graph` is flat, and each run adds `growth` to caches of that `length`.
std::vector<GrowingCache> grow_in_place(Graph& graph, const std::vector<CarriedPair>& carried,
                                        const Dim& length, int64_t growth,
                                        const std::vector<std::string>& skipped_passes);

/// Such a graph as two, so that the sizes of the second change only with the stores'.
struct GrowingStep {
  std::vector<GrowingCache> caches;
  /// What depends on the caches' length, such as masks and positions.
  Graph prologue;
  /// It takes the prologue's outputs by name, and has the stores as its state.
  Graph main;

  /// Empty if a value that the prologue computes would decide a size in the rest.
  static std::optional<GrowingStep> of(Graph graph, std::vector<GrowingCache> caches);
};

}  // namespace solder
