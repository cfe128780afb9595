#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "solder/ir/graph.h"

// The graphs inside a node that Solder only carries. `owner` is the graph that holds the node, and
// `arguments` gives the element type of each input of the result, or `undefined`.

namespace solder {

/// The subgraph in that attribute. Its inputs are its own, and then all of the node's captures.
Graph subgraph_of(const Graph& owner, const Node& node, std::string_view attribute,
                  const std::vector<Type>& arguments);

/// The body of the model's function, or of the standard op, that the node calls; empty if there is
/// none. It has an input and an output for each that is present. A standard op's body may depend on
/// its inputs' shapes.
std::optional<Graph> function_body(const Graph& owner, const Node& node,
                                   const std::vector<Type>& arguments);

/// The functions that a model defines for itself, apart from those that stand in for a runtime's
/// ops.
class LocalFunctions {
 public:
  explicit LocalFunctions(const Graph& owner);

  /// Whether the node calls one.
  bool has(const Node& node) const;
  /// As `function_body` gives it, but it does not know the functions that it calls in turn.
  Graph body_of(const Node& call) const;

 private:
  struct Table;
  std::shared_ptr<const Table> table_;
};

/// Hears of a node that is left as it was, and why.
using Obstacle = std::function<void(const Node& node, const std::string& reason)>;

/// Calls `edit` on each body of each node of `graph` that is not kept, with words for its place.
/// The body has the outer types and constants, and `graph`'s watcher hears of its changes. It stays
/// as it was if those types do not fit it, or if `edit` throws an `Error` or changes the number of
/// its inputs or outputs.
void edit_bodies(Graph& graph, const std::function<void(Graph&, const std::string& place)>& edit,
                 const Obstacle& on_obstacle = {});
/// Gives a node other bodies, and drops the captures that they do not read. They may capture
/// `more`.
void set_bodies(Graph& graph, Node& node, std::vector<Body> bodies,
                const std::map<std::string, Value*>& more = {});

/// A graph to take a node's place, with an output for each that the node has.
struct Replacement {
  Graph graph;
  Values arguments;
  std::string prefix;  ///< For the names in it.
};
/// Replaces each node for which `choose` gives a graph, and so in turn that graph's nodes. What
/// that makes known of the types is there for each later choice. Returns the number replaced.
size_t inline_nodes(Graph& graph,
                    const std::function<std::optional<Replacement>(const Node&)>& choose,
                    const Obstacle& on_obstacle = {});
/// Empty unless the node calls one of the functions.
std::optional<Replacement> replacement_of(const Node& node, const LocalFunctions& functions);

/// Keeps each node whose name, or an output's, fits one of the globs, in bodies too. A call is
/// inlined if its function has such a node. Throws if a glob fits nothing.
void keep_nodes(Graph& graph, const std::vector<std::string>& globs);

/// Functions in ONNX's text syntax, each as a graph of its name whose inputs have no types. One
/// that imports no opsets takes the newest.
std::vector<Graph> parse_functions(std::string_view text,
                                   const Registry& registry = default_registry());
/// Whether a standard op is in both opsets, in the same version.
bool is_same_op(const std::string& op, int opset, int other_opset);

}  // namespace solder
