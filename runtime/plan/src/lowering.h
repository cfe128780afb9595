// The first two stages of a plan: legalizing, and the device's passes.
#pragma once

#include <unordered_map>

#include "solder/passes/lowering.h"
#include "solder/runtime/recomputing.h"

namespace solder {

/// What is known of an input: its type and, if that decides the plan, its value.
struct Argument {
  Type type;
  std::optional<Tensor> value;

  bool operator==(const Argument& other) const {
    return provably_same(type, other.type) && value == other.value;
  }
};
using Arguments = std::vector<Argument>;

/// Thrown if the values of these inputs decide a shape, an axis, a branch or a dropout's mode.
struct InputsNeeded {
  std::vector<size_t> indices;
  const Node* waiting = nullptr;  ///< The source's node that needs them. Null if a pass does.
  bool is_simple = true;          ///< It takes them as they are, or after arithmetic on integers.
  std::string
      unknowable;  ///< What it needs, if that depends on more than inputs: on a random draw.
};
/// Throws if no plan can be made for the inputs' values either.
void refuse_unless_inputs_decide(const InputsNeeded& needed);

/// The device that a graph is planned for, and how.
struct PlanTarget {
  Device& device;
  const Registry& registry;
  int64_t most_trips = 0;
  int processes = 0;     ///< That run the graph together, or 0 if this one is on its own.
  Link* link = nullptr;  ///< To those. Null on paper.
  std::vector<std::string> skipped;
  std::vector<std::optional<size_t>> next_outputs;  ///< For each input, if it is carried state.
  Recomputing recomputing;
  bool saves_memory = false;  ///< See `LoweringTarget`.

  /// The user's own kernel, or the device's. Empty if there is none.
  Kernel kernel_for(KernelContext& context) const;
  /// Whether that would give one. It allocates nothing.
  bool has_kernel(const Node& node) const;
};

/// The node of the user's graph that another stands for. It has none if the plan added it.
struct NodeOrigin {
  const Node* node = nullptr;
  std::string within;  ///< Which of its inner nodes, if it is a call, a branch or a loop.
  std::vector<const Node*> others;  ///< That a Fusion or an epilogue stands for too.
};
std::string to_string(const NodeOrigin& origin);
using Origins = std::unordered_map<const Node*, NodeOrigin>;

/// A flat graph with the source's inputs and outputs, in which whatever constants decide has been
/// computed. After `run_passes`, each node has a kernel if it can be given one.
struct Lowering {
  /// Sizes in `assumed` may be symbols. `source` must outlive this.
  Lowering(const Graph& source, Arguments assumed, const PlanTarget& target);

  /// `arguments` fit what is assumed.
  void run_passes(const Arguments& arguments, const PlanTarget& target);
  bool has_symbols() const;

  Arguments assumed;
  Graph graph;
  Origins origins;
};

/// Without `origins`, which must outlive the passes, each node counts as a source of its own.
std::vector<Pass> passes_for(const Arguments& arguments, const PlanTarget& target,
                             const Origins* origins = nullptr);
std::vector<Type> types_of(const Arguments& arguments);
/// For each input that is state, the output that is its next value.
std::vector<std::optional<size_t>> next_outputs(const Graph& graph);
/// What a lowering for these assumes. Each dynamic axis becomes a symbol, which axes of one name
/// and size share, unless it is 0 or 1.
Arguments assumptions_for(const Graph& source, const Arguments& arguments);

}  // namespace solder
