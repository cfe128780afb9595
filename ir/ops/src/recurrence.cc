// A loop over sequences, whose gradient is such a loop the other way.
#include "solder/ir/recurrence.h"

#include <algorithm>

#include "trip.h"

namespace solder::ops {
namespace {

void extend(Exprs& list, const Exprs& more) { list.insert(list.end(), more.begin(), more.end()); }

/// Hands out the parts of a list in their order.
class Dealer {
 public:
  explicit Dealer(Exprs list) : list_(std::move(list)) {}

  Expr one() { return list_.at(next_++); }
  Exprs some(size_t count) {
    Exprs part(count);
    std::ranges::generate(part, [this] { return one(); });
    return part;
  }
  Exprs rest() { return some(list_.size() - next_); }

 private:
  Exprs list_;
  size_t next_ = 0;
};

/// Leaves only the standard ops that a body may have.
std::optional<Exprs> to_body_ops(Builder& builder, const Node& node) {
  Exprs x = builder(node.inputs());
  if (node.is("Identity")) return x;
  if (node.is("Linear")) {
    return Exprs{emit("Gemm", x, {{"transB", node.attributes().as<attr::Linear>().transposed}})};
  }
  if (node.is("Gemm") || !node.def()->decompose) return std::nullopt;
  return decompose(builder, node);
}

Types infer_recurrence(const Signature& call) {
  const auto loop = call.attributes.as<Recurrence>();
  const Type& sequence = call[loop.states];
  Types types;
  for (const Graph::Output& output : loop.body->outputs()) {
    Shape shape = {sequence.dim(1), output.value->type().dim(1)};
    if (std::ssize(types) >= loop.states) shape.insert(shape.begin(), sequence.dim(0));
    types.push_back({output.value->dtype(), shape});
  }
  return types;
}

/// A copy of a body.
struct Inlined {
  Exprs results;
  std::vector<Node*> nodes, products;

  Inlined(const Graph& body, const Trip& arguments) {
    Builder& builder = arguments.states[0].builder();
    const auto before = std::ssize(builder.added());
    results = builder.inline_graph(body, arguments.all());
    nodes.assign(builder.added().begin() + before, builder.added().end());
    std::ranges::copy_if(nodes, std::back_inserter(products),
                         [](const Node* node) { return node->is("Gemm"); });
  }
};

/// The loop runs again to record each trip's states and products. The loop back then needs no
/// product but those with the gradients, and a fixed matrix gets its gradient from one large
/// product after it.
class RecurrenceGradient {
 public:
  explicit RecurrenceGradient(const GradCall& call)
      : call_(call), loop_(call.attributes.as<Recurrence>()), dy_(call.dy) {
    Dealer x(call.x);
    x_ = {x.some(loop_.states), x.some(loop_.sequences), x.rest()};
    dy_.resize(loop_.body->outputs().size());
    const Values& inputs = loop_.body->inputs();
    for (const Node* node : loop_.body->nodes()) {
      if (!node->is("Gemm")) continue;
      const size_t slot = std::ranges::find(inputs, node->input(1)) - inputs.begin();
      products_.push_back({slot, node->attributes().as<attr::Gemm>().trans_b});
    }
  }

  Exprs build() const {
    Dealer recorded(recur(x_, loop_.reverse, [this](const Trip& trip) { return recording(trip); }));
    recorded.some(states());
    Trip back{.sequences = x_.sequences, .fixed = x_.fixed};
    extend(back.sequences, recorded.some(states() + products_.size()));
    for (size_t i = 0; i < dy_.size(); ++i) {
      if (i < states()) back.states.push_back(dy_[i] ? dy_[i] : full_like(x_.states[i], 0));
      if (i >= states() && dy_[i]) back.sequences.push_back(dy_[i]);
    }
    Dealer found(recur(back, !loop_.reverse, [this](const Trip& trip) { return backward(trip); }));

    Exprs dx = found.some(states());
    dx.resize(call_.x.size());
    for (size_t slot = states(); slot < dx.size(); ++slot) {
      if (!is_source(slot)) continue;
      dx[slot] = found.one();
      if (slot >= first_fixed())
        dx[slot] = reshape_like(reduce("ReduceSum", dx[slot], {0, 1}, false), call_.x[slot]);
    }
    const auto rows = [](Expr sequence) { return emit("Flatten", {sequence}, {{"axis", 2}}); };
    for (const auto& [slot, is_transposed] : products_) {
      const Expr left = rows(recorded.one());
      if (!call_.wanted[slot]) continue;
      const Expr dy = rows(found.one());
      const Expr term = is_transposed ? matmul(transposed(dy), left) : matmul(transposed(left), dy);
      dx[slot] = dx[slot] ? dx[slot] + term : term;
    }
    return dx;
  }

 private:
  struct Factor {
    size_t slot;
    bool is_transposed;
  };

  size_t states() const { return x_.states.size(); }
  size_t first_fixed() const { return states() + x_.sequences.size(); }
  /// Whether each trip back gives a gradient for that operand.
  bool is_source(size_t slot) const {
    return slot < states() ||
           (call_.wanted[slot] && std::ranges::count(products_, slot, &Factor::slot) == 0);
  }

  /// Gives the states before the trip, each product, and each product's left operand.
  Exprs recording(const Trip& trip) const {
    Builder& builder = trip.states[0].builder();
    const Inlined copy(*loop_.body, trip);
    Exprs results = Dealer(copy.results).some(states());
    extend(results, trip.states);
    for (const Node* product : copy.products) results.push_back(builder(product->output()));
    for (const Node* product : copy.products) results.push_back(builder(product->input(0)));
    return results;
  }

  /// Gives the gradient of each source, and then of each product whose matrix needs it.
  Exprs backward(const Trip& trip) const {
    Builder& builder = trip.states[0].builder();
    Dealer slices(trip.sequences);
    Trip forward{.sequences = slices.some(x_.sequences.size()), .fixed = trip.fixed};
    forward.states = slices.some(states());
    const Exprs known_products = slices.some(products_.size());
    for (size_t i = 0; i < forward.fixed.size(); ++i) {
      Expr& row = forward.fixed[i];
      if (is_source(first_fixed() + i))
        row = emit("Expand", {row, concat({sizes_of(trip.states[0], 0, 1), row.ints({1})})});
    }
    const Inlined copy(*loop_.body, forward);

    GradientTerms terms;
    for (size_t i = 0; i < dy_.size(); ++i) {
      if (i < states() || dy_[i])
        terms[copy.results[i].value()].push_back(i < states() ? trip.states[i] : slices.one());
    }
    const Exprs operands = forward.all();
    Values wanted;
    for (size_t slot = 0; slot < operands.size(); ++slot) {
      if (is_source(slot)) wanted.push_back(operands[slot].value());
    }
    backpropagate(builder, copy.nodes, wanted, terms);
    for (size_t k = 0; k < products_.size(); ++k) {
      if (call_.wanted[products_[k].slot]) wanted.push_back(copy.products[k]->output());
    }
    Exprs results;
    for (Value* value : wanted) results.push_back(sum_terms(terms[value], builder(value)));
    for (size_t k = 0; k < products_.size(); ++k)
      builder.graph().replace_all_uses(copy.products[k]->output(), known_products[k].value());
    return results;
  }

  const GradCall& call_;
  Recurrence loop_;
  Trip x_;
  Exprs dy_;
  std::vector<Factor> products_;  // In the body's order.
};

}  // namespace

Exprs Trip::all() const {
  Exprs list = states;
  extend(list, sequences);
  extend(list, fixed);
  return list;
}

Exprs recur(const Trip& operands, bool reverse, const std::function<Exprs(const Trip&)>& step) {
  const Registry& registry = operands.states[0].builder().graph().registry();
  Graph draft(registry);
  Builder drafter(draft);
  const Dim batch = Dim::unknown();
  const auto declare = [&](const Exprs& outer, bool has_batch) {
    Exprs inner;
    for (const Expr& x : outer) {
      const Type type{x->dtype(), Shape{has_batch ? batch : x.type().dim(0), x.type().dim(-1)}};
      inner.push_back(drafter(draft.add_input(str("x{}", draft.inputs().size()), type)));
    }
    return inner;
  };
  for (const Expr& result : step({declare(operands.states, true), declare(operands.sequences, true),
                                  declare(operands.fixed, false)}))
    draft.add_output(str("y{}", draft.outputs().size()), result.value());
  remove_dead_code(draft);

  const auto body = std::make_shared<Graph>(registry);
  Builder builder(*body, to_body_ops);
  Exprs arguments;
  for (const Value* x : draft.inputs())
    arguments.push_back(builder(body->add_input(x->name(), x->type())));
  const size_t states = operands.states.size();
  std::unordered_map<const Value*, size_t> sequences;  // Those that are equal are stored once.
  std::vector<size_t> slots;
  for (const Expr& result : builder.inline_graph(draft, arguments)) {
    const size_t next = body->outputs().size();
    slots.push_back(next < states ? next : sequences.emplace(result.value(), next).first->second);
    if (slots.back() == next)
      body->add_output(str("y{}", next), body->add_node({"Identity", {result.value()}})->output());
  }
  remove_dead_code(*body);

  const Exprs outputs = emit("Recurrence", operands.all(),
                             {{"body", std::shared_ptr<const Graph>(body)},
                              {"states", states},
                              {"sequences", operands.sequences.size()},
                              {"reverse", reverse}},
                             Slots(body->outputs().size(), true));
  Exprs results;
  for (const size_t slot : slots) results.push_back(outputs[slot]);
  return results;
}

void register_recurrence(Registry& registry) {
  register_for_plans(registry,
                     {.name = "Recurrence",
                      .inputs = {"x..."},
                      .outputs = {"y..."},
                      .infer = infer_recurrence,
                      .gradient = [](const GradCall& c) { return RecurrenceGradient(c).build(); }});
}

}  // namespace solder::ops
