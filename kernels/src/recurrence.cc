#include "solder/kernels/recurrence.h"

#include <algorithm>
#include <array>
#include <deque>

#include "solder/ir/op_attributes.h"
#include "solder/ir/recurrence.h"

namespace solder {

struct Trips::Walk {
  /// Each trip reads one half and writes the other.
  struct State {
    In first;
    Out last;
    std::array<Out, 2> halves;
    size_t bytes = 0;
    void *now = nullptr, *next = nullptr;
  };
  /// It is read or written, and goes through `staged` if it has that.
  struct Sequence {
    In read;
    Out written, staged;
    size_t bytes = 0;
    void* slice = nullptr;

    void* at(int64_t place) const {
      auto* whole = reinterpret_cast<char*>(read ? const_cast<float*>(read.get()) : written.get());
      return whole ? whole + place * bytes : nullptr;
    }
  };

  Graph body;
  Copy copy;
  bool reverse = false;
  std::deque<State> states;
  std::deque<Sequence> sequences;
  std::deque<std::pair<In, void*>> steady;  // What lies in one place for all trips.

  void* const* add_steady(In buffer) { return &steady.emplace_back(buffer, nullptr).second; }

  void run(const Kernel& trip, int64_t count) {
    for (auto& [buffer, address] : steady) address = const_cast<float*>(buffer.get());
    for (State& state : states) {
      state.now = state.halves[0].get();
      state.next = state.halves[1].get();
      copy(state.now, state.first.get(), state.bytes);
    }
    for (int64_t done = 0; done < count; ++done) {
      const int64_t place = reverse ? count - 1 - done : done;
      for (Sequence& x : sequences) {
        x.slice = x.staged ? x.staged.get() : x.at(place);
        if (x.staged && x.read) copy(x.slice, x.at(place), x.bytes);
      }
      trip();
      for (const Sequence& y : sequences) {
        if (y.staged && y.written) copy(y.at(place), y.slice, y.bytes);
      }
      for (State& state : states) std::swap(state.now, state.next);
    }
    for (const State& state : states) {
      if (state.last) copy(state.last.get(), state.now, state.bytes);
    }
  }
};

Trips::Trips(KernelContext& context, int64_t alignment, Copy copy, const Builder::Hook& hook)
    : context_(context) {
  const auto loop = context.attributes().as<Recurrence>();
  const size_t states = loop.states, first_fixed = loop.states + loop.sequences;
  count_ = context.input_sizes(states)[0];
  walk_ = std::make_shared<Walk>(Graph(loop.body->registry()), std::move(copy), loop.reverse);
  Graph& body = walk_->body;
  Builder builder(body, hook);
  Exprs arguments;
  for (const Value* outer : context.node().inputs()) {
    const Type& type = outer->type();
    arguments.push_back(builder(body.add_input(str("x{}", arguments.size()),
                                               {type.dtype, Shape{type.dim(-2), type.dim(-1)}})));
  }
  for (const Expr& result : builder.inline_graph(*loop.body, arguments))
    body.add_output(str("y{}", body.outputs().size()), result.value());

  const auto bytes_in = [](const Value* x) { return byte_size(x->dtype(), x->type().sizes()); };
  const auto room_for = [&](const Value* x) {
    return context.scratch(x->dtype(), element_count(x->type().sizes()));
  };
  const auto add_sequence = [&](const Value* x, In read, Out written) {
    const bool lies_well = (read || written) && bytes_in(x) % alignment == 0;
    Walk::Sequence& sequence =
        walk_->sequences.emplace_back(read, written, lies_well ? Out() : room_for(x), bytes_in(x));
    places_[x] = &sequence.slice;
  };
  for (size_t slot = 0; slot < body.inputs().size(); ++slot) {
    const Value* x = body.inputs()[slot];
    const In outer = context.input<float>(slot);
    if (slot >= first_fixed) {
      places_[x] = walk_->add_steady(fixed_[x] = outer);
    } else if (slot >= states) {
      add_sequence(x, outer, {});
    } else {
      Walk::State& state = walk_->states.emplace_back(
          outer, context.output<float>(slot), std::array{room_for(x), room_for(x)}, bytes_in(x));
      places_[x] = &state.now;
      places_[body.outputs()[slot].value] = &state.next;
    }
  }
  for (size_t slot = states; slot < body.outputs().size(); ++slot)
    add_sequence(body.outputs()[slot].value, {}, context.output<float>(slot));
}

Graph& Trips::body() const { return walk_->body; }

bool Trips::is_state(const Value& value) const {
  return std::ranges::count(std::span(body().inputs()).first(walk_->states.size()), &value) > 0;
}

void* const* Trips::place_of(const Value& value) {
  void* const*& place = places_[&value];
  if (!place)
    place = walk_->add_steady(context_.scratch(value.dtype(), element_count(value.type().sizes())));
  return place;
}

Kernel Trips::loop(Kernel trip) const {
  if (walk_->states[0].bytes == 0) return [] {};
  return [walk = walk_, trip = std::move(trip), count = count_] { walk->run(trip, count); };
}

Kernel recurrence_kernel(KernelContext& context, const RecurrenceSteps& steps) {
  if (!context.is_float32()) return {};
  Trips trips(context, steps.alignment, steps.copy);
  if (element_count(context.input_sizes(0)) == 0) return trips.loop({});
  Graph& body = trips.body();

  // A value's stage is the number of products that must come before it. Each is stored as early as
  // that allows, so that a region computes what its results share only once.
  std::vector<const Node*> products;
  std::unordered_map<const Value*, size_t> stages;
  for (const Node* node : body.nodes()) {
    size_t stage = 0;
    for (const Value* x : node->inputs()) stage = std::max(stage, stages[x]);
    if (node->is("Gemm")) {
      products.push_back(node);
      stage = products.size();
    }
    for (const Value* y : node->outputs()) stages[y] = y && !node->is("Shape") ? stage : 0;
  }
  std::vector<std::vector<const Value*>> stored(products.size() + 1);
  for (const Graph::Output& output : body.outputs())
    stored[stages[output.value]].push_back(output.value);
  // A product reads memory of its own, which is on the boundary that a library may need.
  Values lefts;
  for (const Node* product : products) {
    Value* left = product->input(0);
    lefts.push_back(trips.is_state(*left) ? left : body.add_node({"Identity", {left}})->output());
    if (lefts.back() != left) stored[stages[left]].push_back(lefts.back());
  }

  std::vector<Kernel> before, trip;
  for (size_t stage = 0; stage < stored.size(); ++stage) {
    if (!stored[stage].empty()) {
      const std::optional<std::vector<Tape>> tapes =
          tapes_for({[](const Node& node) { return !node.is("Gemm"); }}, stored[stage]);
      if (!tapes || !trip.emplace_back(steps.maps(*tapes, trips))) return {};
    }
    if (stage == products.size()) break;
    const Node& node = *products[stage];
    const Ints sizes = node.output()->type().sizes();
    const Product p{.m = sizes[0],
                    .n = sizes[1],
                    .k = node.input(0)->type().sizes()[1],
                    .b_transposed = node.attributes().as<attr::Gemm>().trans_b};
    RecurrenceSteps::Multiplying product =
        steps.product(p, trips.buffer<float>(*lefts[stage]), trips.operand(*node.input(1)),
                      trips.buffer<float>(*node.output()));
    context.add_flops(p.flops() * static_cast<double>(trips.count() - 1));
    if (product.prepare) before.push_back(std::move(product.prepare));
    trip.push_back(std::move(product.multiply));
  }
  before.push_back(trips.loop(in_sequence(std::move(trip))));
  return in_sequence(std::move(before));
}

}  // namespace solder
