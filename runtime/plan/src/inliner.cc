#include "inliner.h"

#include <algorithm>
#include <unordered_map>

#include "lacks.h"
#include "solder/ir/bodies.h"
#include "solder/ir/limits.h"
#include "solder/ir/op.h"
#include "solder/kernels/device.h"

namespace solder {
namespace {

struct Budget {
  int64_t most_trips, most_nodes;
  int64_t trips = 0;
  int64_t nodes = 0;

  void spend(int depth, size_t node_count) {
    if (depth > limits::kCallDepth)
      fail("functions and subgraphs nest more than {} deep", limits::kCallDepth);
    if (depth > 0 && ++trips > most_trips)
      fail("more than {} trips and calls are not supported", most_trips);
    nodes += static_cast<int64_t>(node_count);
    if (nodes > most_nodes) fail("unrolled, it has more than {} nodes", most_nodes);
  }
};

std::vector<Type> types_of(const Items& items) {
  std::vector<Type> types;
  for (const Item& item : items) types.push_back(item.tensor ? item.tensor.type() : Type{});
  return types;
}

Items part(const Items& items, size_t first, size_t last) {
  if (first > last || last > items.size()) fail("its operands do not fit its body");
  return {items.begin() + static_cast<ptrdiff_t>(first),
          items.begin() + static_cast<ptrdiff_t>(last)};
}

Items operator+(Items a, const Items& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

int64_t known_integer(const Item& item) {
  const Tensor& tensor = known_value(item.as_tensor());
  if (tensor.size() != 1) fail("{} is not one number", Type::of(tensor));
  return tensor.int_at(0);
}

/// Inlines one graph, at one place.
class Frame {
 public:
  Frame(Builder& builder, const Graph& graph, Budget& budget, int depth = 0, uint64_t place = 0)
      : builder_(builder), graph_(graph), budget_(budget), depth_(depth), place_(place) {
    budget.spend(depth, graph.node_count());
  }

  Items run(const Items& arguments, const std::function<void(const Node*)>& before_node = {}) && {
    for (size_t i = 0; i < graph_.inputs().size(); ++i)
      items_[graph_.inputs()[i]] = arguments.at(i);
    for (const Node* node : graph_.nodes()) {
      if (before_node) before_node(node);
      Items inputs;
      for (const Value* input : node->inputs()) inputs.push_back(item_for(input));
      const Items results = node->def() ? copy(*node, inputs) : expand(*node, inputs);
      for (const Value* output : node->outputs()) {
        if (output && output->slot() >= results.size()) fail("{} has too many outputs", *node);
        if (output) items_[output] = results[output->slot()];
      }
    }
    Items results;
    for (const auto& output : graph_.outputs()) results.push_back(item_for(output.value));
    return results;
  }

 private:
  Item item_for(const Value* value) {
    const auto [entry, is_new] = items_.try_emplace(value);
    if (!is_new || !value) return entry->second;
    if (!value->constant()) fail("{} is stored in a form that is not supported", *value);
    return entry->second = {builder_(builder_.graph().add_literal(*value->constant()))};
  }

  Items copy(const Node& node, const Items& inputs) const {
    if (node.is("Identity") && inputs[0].sequence) return inputs;
    NodeSpec spec = node.spec();
    for (size_t i = 0; i < inputs.size(); ++i)
      spec.inputs[i] = node.input(i) ? inputs[i].as_tensor().value() : nullptr;
    if (spec.name.empty() && node.output()) spec.name = node.output()->name();
    // Each call and each trip draws its own masks.
    for (const auto& [name, value] : node.attributes()) {
      if (name.starts_with("seed"))
        spec.attributes.set(name, node.attributes().integer(name) ^ static_cast<int64_t>(place_));
    }
    Items results;
    for (const Expr& result : builder_.add(std::move(spec))) results.push_back({result});
    return results;
  }

  Items expand(const Node& node, const Items& inputs) const {
    std::optional<Items> results;
    try {
      results = node.foreign().domain.empty() ? standard(node, inputs) : std::nullopt;
      if (!results) results = call(node, inputs);
    } catch (const DeviceFailure&) {
      throw;
    } catch (const Unsupported& error) {
      if (depth_ > 0) throw;
      throw Unsupported(str("{}: {}", node, error.what()));
    } catch (const Error& error) {
      if (depth_ > 0) throw;
      fail("{}: {}", node, error.what());
    }
    if (!results) throw Unsupported(str("{} is not supported", node));
    return *results;
  }

  Items enter(const Node& node, const Graph& body, const Items& arguments, int64_t trip = 0) const {
    uint64_t place = place_ + trip;
    for (const char letter : node.output() ? node.output()->name() : node.op())
      place = (place + letter) * 0x9e3779b97f4a7c15;
    return Frame(builder_, body, budget_, depth_ + 1, place >> 33).run(arguments);
  }

  std::optional<Items> call(const Node& node, Items inputs) const {
    if (!node.foreign().captures.empty()) return std::nullopt;
    std::erase_if(inputs, [](const Item& item) { return !item.tensor && !item.sequence; });
    const std::optional<Graph> body = function_body(graph_, node, types_of(inputs));
    if (!body) return std::nullopt;
    const Items present = enter(node, *body, inputs);
    Items results;
    size_t next = 0;
    for (const Value* output : node.outputs()) results.push_back(output ? present[next++] : Item());
    return results;
  }

  std::optional<Items> standard(const Node& node, const Items& inputs) const {
    const size_t own = inputs.size() - node.foreign().captures.size();
    const Items captures = part(inputs, own, inputs.size());
    if (node.op() == "Loop") return loop(node, part(inputs, 0, own), captures);
    if (node.op() == "Scan") return scan(node, part(inputs, 0, own), captures);
    if (node.op() != "If") return run_sequence_op(builder_, node, inputs);
    const char* branch = known_integer(inputs[0]) != 0 ? "then_branch" : "else_branch";
    return enter(node, subgraph_of(graph_, node, branch, types_of(captures)), captures);
  }

  Item scalar(DType dtype, int64_t value) const {
    return {
        builder_(builder_.graph().add_literal(Tensor::scalar(dtype, static_cast<double>(value))))};
  }

  /// What each trip gave for one output of a loop's body, along a new axis.
  Item stacked(Exprs trips, int64_t axis, const Graph::Output& declared) const {
    if (trips.empty()) {
      const Type& type = declared.value->type();
      Ints sizes = {0};
      for (const Dim& size : type.shape.value_or(Shape()))
        sizes.push_back(size.is_static() ? size.value() : 0);
      return {builder_(builder_.graph().add_literal(Tensor(type.dtype, sizes)))};
    }
    for (Expr& trip : trips) trip = unsqueeze(trip, {axis});
    return {concat(trips, axis)};
  }

  Items loop(const Node& node, const Items& inputs, const Items& captures) const {
    if (inputs.size() < 2) fail("its operands do not fit its body");
    const int64_t most = inputs[0].tensor ? known_integer(inputs[0]) : INT64_MAX;
    Items state = Items{inputs[1].tensor ? inputs[1] : scalar(DType::boolean, 1)} +
                  part(inputs, 2, inputs.size());
    const Graph body = subgraph_of(graph_, node, "body",
                                   types_of(Items{scalar(DType::int64, 0)} + state + captures));
    if (body.outputs().size() < state.size()) fail("its body has too few outputs");
    std::vector<Exprs> collected(body.outputs().size() - state.size());
    for (int64_t trip = 0; trip < most && known_integer(state[0]) != 0; ++trip) {
      const Items results =
          enter(node, body, Items{scalar(DType::int64, trip)} + state + captures, trip);
      state = part(results, 0, state.size());
      for (size_t i = 0; i < collected.size(); ++i)
        collected[i].push_back(results[state.size() + i].as_tensor());
    }
    Items results = part(state, 1, state.size());
    for (size_t i = 0; i < collected.size(); ++i)
      results.push_back(stacked(collected[i], 0, body.outputs()[state.size() + i]));
    return results;
  }

  Items scan(const Node& node, const Items& inputs, const Items& captures) const {
    const auto setting = [&](const char* name, size_t i) {
      const Ints list = node.attributes().get_or(name, Ints());
      return i < list.size() ? list[i] : 0;
    };
    Items state = part(inputs, 0, inputs.size() - node.attributes().integer("num_scan_inputs"));
    const Items scanned = part(inputs, state.size(), inputs.size());
    const Graph body = subgraph_of(graph_, node, "body", types_of(inputs + captures));
    if (scanned.empty() || body.outputs().size() < state.size())
      fail("its operands do not fit its body");
    const int64_t length = scanned[0].as_tensor().type().dim(setting("scan_input_axes", 0)).value();
    std::vector<Exprs> collected(body.outputs().size() - state.size());
    for (int64_t trip = 0; trip < length; ++trip) {
      Items slices;
      for (size_t i = 0; i < scanned.size(); ++i) {
        const Item at =
            scalar(DType::int64, setting("scan_input_directions", i) ? length - 1 - trip : trip);
        slices.push_back({emit("Gather", {scanned[i].as_tensor(), at.tensor},
                               {{"axis", setting("scan_input_axes", i)}})});
      }
      const Items results = enter(node, body, state + slices + captures, trip);
      state = part(results, 0, state.size());
      for (size_t i = 0; i < collected.size(); ++i)
        collected[i].push_back(results[state.size() + i].as_tensor());
    }
    for (size_t i = 0; i < collected.size(); ++i) {
      if (setting("scan_output_directions", i)) std::ranges::reverse(collected[i]);
      state.push_back(
          stacked(collected[i], setting("scan_output_axes", i), body.outputs()[state.size()]));
    }
    return state;
  }

  Builder& builder_;
  const Graph& graph_;
  Budget& budget_;
  int depth_;
  uint64_t place_;
  std::unordered_map<const Value*, Item> items_;
};

}  // namespace

Items inline_flat(Builder& builder, const Graph& graph, const Items& arguments, int64_t most_trips,
                  const std::function<void(const Node*)>& before_node) {
  Budget budget{most_trips, limits::expanded_nodes(static_cast<int64_t>(graph.node_count()))};
  return Frame(builder, graph, budget).run(arguments, before_node);
}

}  // namespace solder
