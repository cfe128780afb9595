#include "body_types.h"

#include <algorithm>

#include "body_copies.h"
#include "size_proofs.h"

namespace solder {
namespace {

bool say_the_same(const Type& a, const Type& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.contents == b.contents;
}

std::vector<Type> operand_types(const Node& node) {
  std::vector<Type> types;
  for (size_t i = 0; i + node.foreign().captures.size() < node.inputs().size(); ++i)
    types.push_back(node.input(i) ? node.input(i)->type() : Type());
  return types;
}

bool is_up_to_date(const Node& node, const Body& body) {
  const auto is_as_told = [&](const auto& entry) {
    const Value& outer = *node.captured(entry.first);
    const auto& [type, tensor] = entry.second;
    return say_the_same(type, outer.type()) &&
           tensor.has_value() == (outer.constant() != nullptr) &&
           (!tensor || tensor->data() == outer.constant()->data());
  };
  return body.operands && std::ranges::equal(*body.operands, operand_types(node), say_the_same) &&
         std::ranges::all_of(body.captures, is_as_told);
}

/// Where the values that a Loop or a Scan passes from trip to trip are. The node's inputs and the
/// body's have them in the same places, and the node's outputs have them first.
struct LoopState {
  size_t first_input = 0, first_output = 0, count = 0;

  LoopState(const Node& node, const Body& body) {
    const size_t operands = node.inputs().size() - node.foreign().captures.size();
    const bool is_scan = node.op() == "Scan";
    const auto others =
        static_cast<size_t>(is_scan ? node.attributes().integer("num_scan_inputs") : 2);
    first_input = is_scan ? 0 : 2;
    first_output = is_scan ? 0 : 1;
    count = operands - others;
    if (operands != body.own_inputs || operands < others ||
        first_output + count > body.graph->outputs().size())
      fail("its operands do not fit its body");
  }
};

/// What holds of a value that is one of the two.
Type either(const Type& a, const Type& b) {
  Type type{a.dtype == b.dtype ? a.dtype : DType::undefined};
  if (!a.shape || !b.shape || a.rank() != b.rank()) return type;
  Shape& shape = type.shape.emplace();
  for (int64_t axis = 0; axis < a.rank(); ++axis)
    shape.push_back(a.dim(axis) == b.dim(axis) ? a.dim(axis) : Dim::unknown());
  return type;
}

/// Both hold of one value. `is_better` says where a dynamic size of `news` is to be preferred.
Type both(Type known, const Type& news, const std::function<bool(int64_t axis)>& is_better) {
  if (news.dtype != DType::undefined) known.dtype = news.dtype;
  if (!news.shape) return known;
  if (!known.shape || known.rank() != news.rank()) return {known.dtype, news.shape};
  for (int64_t axis = 0; axis < known.rank(); ++axis) {
    Dim& size = (*known.shape)[axis];
    if (news.dim(axis).is_static() || (!size.is_static() && is_better(axis))) size = news.dim(axis);
  }
  return known;
}

/// The types of the inputs of a loop's body on its first trip.
std::vector<Type> first_trip(const Node& node, const Body& body, const LoopState& state) {
  std::vector<Type> types = operand_types(node);
  for (Type& type : types) type.contents.reset();
  if (node.op() == "Loop") {
    // A runtime passes these two as scalars or as vectors, whichever the body declares.
    const auto counter =
        proto::parsed<onnx::ValueInfoProto>(body.graph->inputs()[0]->carried().value_info);
    types[0] = {DType::int64};
    types[1] = {DType::boolean};
    if (proto::read_type(counter.type()).shape == Shape()) types[0].shape = Shape();
    return types;
  }
  const Ints axes = node.attributes().get_or("scan_input_axes", Ints());
  for (size_t i = 0; state.count + i < types.size(); ++i) {
    std::optional<Shape>& shape = types[state.count + i].shape;
    if (shape)
      shape->erase(shape->begin() + wrap_axis(i < axes.size() ? axes[i] : 0, std::ssize(*shape)));
  }
  return types;
}

/// Gives up what `next` does not bear out of `assumed`, and returns whether there was any.
bool give_up(Type& assumed, const Type& first, const Type& next) {
  if (!assumed.shape) return false;
  if (!next.shape || next.rank() != assumed.rank()) {
    assumed.shape.reset();
    return true;
  }
  bool any = false;
  for (int64_t axis = 0; axis < next.rank(); ++axis) {
    Dim& size = (*assumed.shape)[axis];
    if (size != first.dim(axis) || size == next.dim(axis)) continue;
    size = Dim::unknown();
    any = true;
  }
  return any;
}

}  // namespace

void TypeRefiner::refine(Graph& graph) {
  for (Node* node : graph.nodes()) refine(graph, *node);
}

void TypeRefiner::refine(Graph& graph, Node& node) {
  if (node.def()) return infer_types(graph, node);
  if (node.foreign().bodies.empty()) return refine_carried(graph, node);
  Foreign foreign = node.foreign();
  for (Body& body : foreign.bodies) {
    try {
      body = typed(graph, node, body);
    } catch (const Error&) {
      continue;
    }
  }
  const Values captured(node.inputs().end() - std::ssize(foreign.captures), node.inputs().end());
  graph.set_foreign(&node, std::move(foreign), captured);
  take_types_from_bodies(graph, node, true);
}

void TypeRefiner::refine_carried(Graph& graph, const Node& node) {
  if (!node.foreign().domain.empty() || !node.foreign().captures.empty()) return;
  if (!foreign_) {
    auto model = proto::parsed<onnx::ModelProto>(model_.header().carried);
    model.clear_functions();
    model.clear_graph();
    foreign_.emplace(model);
  }
  const onnx::NodeProto call = proto::call_of(node);
  // libonnx would believe the sizes that a subgraph declares.
  if (std::ranges::any_of(call.attribute(), &onnx::AttributeProto::has_g)) return;
  const proto::PlainNumbers numbers;
  const std::vector<Type> types = foreign_->infer(call, node.inputs());
  for (Value* output : node.outputs()) {
    if (output)
      graph.set_type(output,
                     both(output->type(), types[output->slot()], [](auto) { return true; }));
  }
}

Body TypeRefiner::typed(const Graph& owner, const Node& node, const Body& body) {
  if (is_up_to_date(node, body)) return body;
  if (node.op() == "If" && body.own_inputs > 0) fail("its operands do not fit its body");
  Graph graph =
      node.op() == "If" ? typed_graph(owner, node, body, {}) : typed_loop(owner, node, body);
  prove_sizes(graph);
  Body result = body;
  result.graph = std::make_shared<const Graph>(std::move(graph));
  result.operands = operand_types(node);
  for (auto& [name, capture] : result.captures) {
    const Value& outer = *node.captured(name);
    capture = {outer.type(), outer.constant() ? std::optional(*outer.constant()) : std::nullopt};
  }
  return result;
}

Graph TypeRefiner::typed_graph(const Graph& owner, const Node& node, const Body& body,
                               const std::vector<Type>& own_types) {
  Graph graph(owner.registry());
  graph.header().opset = owner.header().opset;
  Copies copies = own_inputs_in(graph, body);
  for (size_t i = 0; i < own_types.size(); ++i) {
    Value* input = graph.inputs()[i];
    const DType dtype = own_types[i].dtype;
    graph.set_type(input, {dtype != DType::undefined ? dtype : input->dtype(), own_types[i].shape});
  }
  for (const Value* source : body.graph->sources()) {
    if (body.is_capture(*source))
      copies[source] = stand_in_for(*node.captured(source->name()), graph, source->name());
  }
  copy_whole(*body.graph, graph, copies);
  refine(graph);
  return graph;
}

// By induction: a size of the first trip is that of all, if a trip that gets it also passes it on.
Graph TypeRefiner::typed_loop(const Graph& owner, const Node& node, const Body& body) {
  constexpr int kMostTrials = 4, kDeepest = 3;  // Each trial also tries the loops within.
  const LoopState state(node, body);
  const std::vector<Type> first = first_trip(node, body, state);
  std::vector<Type> assumed = first;
  const int depth = loop_depth_;
  for (int trial = 0; trial < kMostTrials && depth < kDeepest; ++trial) {
    std::optional<Graph> graph;
    loop_depth_ = depth + 1;
    try {
      graph = typed_graph(owner, node, body, assumed);
    } catch (const Error&) {
      trial = kMostTrials;
    }
    loop_depth_ = depth;
    bool holds = graph.has_value();
    for (size_t i = 0; graph && i < state.count; ++i) {
      const size_t at = state.first_input + i;
      holds &=
          !give_up(assumed[at], first[at], graph->outputs()[state.first_output + i].value->type());
    }
    if (graph && holds) return *std::move(graph);
  }
  for (size_t i = 0; i < state.count; ++i) assumed[state.first_input + i].shape.reset();
  return typed_graph(owner, node, body, assumed);
}

bool take_types_from_bodies(Graph& graph, const Node& node, bool takes_symbols) {
  const std::vector<Body>& bodies = node.foreign().bodies;
  if (!std::ranges::all_of(bodies, [](const Body& body) { return body.operands.has_value(); }))
    return false;
  const auto output_of = [](const Body& body, size_t i) {
    return i < body.graph->outputs().size() ? body.graph->outputs()[i].value->type() : Type();
  };
  std::vector<std::pair<Type, Type>> sides;
  if (node.op() == "If") {
    for (size_t i = 0; i < node.outputs().size(); ++i)
      sides.emplace_back(output_of(bodies.front(), i), output_of(bodies.back(), i));
  } else {
    const LoopState state(node, bodies.front());
    for (size_t i = 0; i < state.count; ++i) {
      const Value* first = node.input(state.first_input + i);
      sides.emplace_back(first ? first->type() : Type(),
                         output_of(bodies.front(), state.first_output + i));
    }
  }
  bool has_gained = false;
  for (size_t i = 0; i < sides.size(); ++i) {
    Value* output = node.output(i);
    if (!output) continue;
    const Type& a = sides[i].first;
    const Type& b = sides[i].second;
    Type type = both(output->type(), either(a, b),
                     [&](int64_t axis) { return takes_symbols && a.dim(axis) == b.dim(axis); });
    if (say_the_same(type, output->type())) continue;
    graph.set_type(output, std::move(type));
    has_gained = true;
  }
  return has_gained;
}

void type_bodies(Graph& graph) {
  try {
    Graph typed = graph;
    TypeRefiner(graph).refine(typed);
    prove_sizes(typed);
    graph = std::move(typed);
  } catch (const Error&) {
    return;  // No sizes fit. Running the model will say where.
  }
}

}  // namespace solder
