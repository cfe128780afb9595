// Changing the bodies of a node.
#include <algorithm>

#include "body_copies.h"
#include "body_types.h"
#include "solder/ir/bodies.h"

namespace solder {
namespace {

/// Without the captures that nothing in it reads.
Body trimmed(Body body) {
  proto::Names read;
  for (const Value* source : body.graph->sources()) {
    if (!source->uses().empty() && body.is_capture(*source)) read.insert(source->name());
  }
  if (std::erase_if(body.captures, [&](const auto& x) { return !read.contains(x.first); }) == 0)
    return body;
  Graph graph(body.graph->registry());
  graph.header() = body.graph->header();
  Copies copies = own_inputs_in(graph, body);
  for (const Value* input : std::span(body.graph->inputs()).subspan(body.own_inputs)) {
    if (!input->uses().empty()) copies[input] = graph.add_input(input->name(), input->type());
  }
  copy_whole(*body.graph, graph, copies);
  body.graph = std::make_shared<const Graph>(std::move(graph));
  return body;
}

std::set<const void*> tensors_read_elsewhere(const Graph& owner, const Node& node,
                                             const Body& body) {
  std::set<const void*> shared;
  for (const auto& entry : body.captures) {
    const Value& outer = *node.captured(entry.first);
    const auto reads = [&](const Body& other) { return other.captures.contains(entry.first); };
    if (outer.constant() &&
        (outer.uses().size() > 1 || std::ranges::count_if(node.foreign().bodies, reads) > 1 ||
         owner.header().shared_tensors.contains(outer.constant()->data())))
      shared.insert(outer.constant()->data());
  }
  return shared;
}

void check_border(const Body& before, const Graph& after) {
  const auto is_captured = [&](const Value* input) { return before.is_capture(*input); };
  if (after.outputs().size() != before.graph->outputs().size() ||
      after.inputs().size() != before.graph->inputs().size() ||
      !std::ranges::all_of(std::span(after.inputs()).subspan(before.own_inputs), is_captured))
    fail("the pass would change its inputs or outputs");
}

class BodyEditor {
 public:
  using Edit = std::function<void(Graph&, const std::string&)>;

  BodyEditor(Graph& owner, Node& node) : owner_(owner), node_(node) {}

  /// Returns whether it has changed. The node holds the body all along, so that the model is whole
  /// at each change that is announced.
  bool edit(size_t index, const Body& before, const Edit& edit) {
    const auto graph = std::make_shared<Graph>(*before.graph);
    Graph::Header& header = graph->header();
    header.opset = owner_.header().opset;
    header.carried = owner_.header().carried;
    header.shared_tensors = tensors_read_elsewhere(owner_, node_, before);
    graph->watch([&owner = owner_, body = graph.get()](Change change) {
      if (!change.body) change.body = body;
      owner.announce(change);
    });
    Body after = before;
    after.graph = graph;
    hold(index, after);
    const size_t revision = graph->revision();
    try {
      edit(*graph, str("{} of {}", before.attribute, node_));
      check_border(before, *graph);
    } catch (const Error&) {
      hold(index, before);
      throw;
    }
    graph->watch({});
    graph->header().carried.clear();
    return graph->revision() != revision;
  }

 private:
  void hold(size_t index, Body body) {
    Foreign foreign = node_.foreign();
    foreign.bodies[index] = std::move(body);
    const Values captured(node_.inputs().end() - std::ssize(foreign.captures),
                          node_.inputs().end());
    owner_.set_foreign(&node_, std::move(foreign), captured);
  }

  Graph& owner_;
  Node& node_;
};

}  // namespace

void set_bodies(Graph& graph, Node& node, std::vector<Body> bodies,
                const std::map<std::string, Value*>& more) {
  proto::Names names;
  for (Body& body : bodies) {
    body = trimmed(std::move(body));
    for (const auto& entry : body.captures) names.insert(entry.first);
  }
  Values captured;
  for (const std::string& name : names)
    captured.push_back(more.contains(name) ? more.at(name) : node.captured(name));
  graph.set_foreign(&node, {node.foreign().domain, {names.begin(), names.end()}, std::move(bodies)},
                    captured);
}

void edit_bodies(Graph& graph, const std::function<void(Graph&, const std::string&)>& edit,
                 const Obstacle& on_obstacle) {
  TypeRefiner refiner(graph);
  bool has_new_types = false;
  bool has_lost_captures = false;
  for (Node* node : graph.nodes()) {
    if (node->foreign().bodies.empty() || node->is_kept()) continue;
    bool has_changed = false;
    for (size_t i = 0; i < node->foreign().bodies.size(); ++i) {
      try {
        const Body body = refiner.typed(graph, *node, node->foreign().bodies[i]);
        has_changed |= BodyEditor(graph, *node).edit(i, body, edit);
      } catch (const DeviceFailure&) {
        throw;
      } catch (const Error& error) {
        if (on_obstacle)
          on_obstacle(*node,
                      str("in its {}, {}", node->foreign().bodies[i].attribute, error.what()));
      }
    }
    const size_t inputs = node->inputs().size();
    if (has_changed) set_bodies(graph, *node, node->foreign().bodies);
    has_lost_captures |= node->inputs().size() < inputs;
    has_new_types |= take_types_from_bodies(graph, *node, has_changed);
  }
  if (has_lost_captures) remove_dead_code(graph);
  if (has_new_types) infer_types(graph);
}

}  // namespace solder
