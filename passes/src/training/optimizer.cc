#include <algorithm>
#include <cmath>

#include "precision/loss_scaling.h"
#include "solder/ir/builder.h"
#include "solder/ir/scaling.h"
#include "solder/passes/training.h"
#include "training/data_parallel.h"
#include "training/state.h"

namespace solder {
namespace {

void check(const Optimizer& optimizer) {
  for (const auto& [name, number] : {std::pair("learning rate", optimizer.learning_rate),
                                     {"momentum", optimizer.momentum},
                                     {"weight decay", optimizer.weight_decay},
                                     {"clipping norm", optimizer.clip_norm}}) {
    if (!std::isfinite(number) || number < 0)
      fail("{} {} is not a number of at least 0", name, number);
  }
  if (optimizer.momentum != 0 && optimizer.kind != Optimizer::Kind::sgd)
    fail("momentum is for SGD; AdamW has its own");
}

Expr zeros_for(Builder& builder, const Value& parameter, StateRole role, DType dtype) {
  return passes::new_state(builder, role, Tensor(dtype, parameter.stored()->sizes()),
                           parameter.name());
}

/// A 16-bit weight would lose small updates. It becomes float32, and its readers get it rounded.
void keep_in_float32(Builder& builder, Value* parameter) {
  Graph& graph = builder.graph();
  const DType half = parameter->dtype();
  const std::vector<Use> readers(parameter->uses().begin(), parameter->uses().end());
  const Tensor master = parameter->stored()->as(DType::float32);
  graph.set_type(parameter, Type::of(master));
  graph.store(parameter, master);
  graph.set_carried(parameter, {});
  const Expr rounded = cast(builder(parameter), half);
  for (const Use& use : readers) std::ignore = graph.redirect(use, rounded.value());
}

/// Makes each gradient that of all steps since the last that ended. Returns whether this one does.
/// Each process adds up its own, so only that last step has to reduce them.
Expr accumulate(Builder& builder, const std::string& loss, const Values& parameters,
                Exprs& gradients) {
  using namespace passes;
  const Expr ends = new_state(builder, StateRole::ends_step, Tensor::scalar(DType::boolean, 1));
  const auto add_up = [&](Expr state, Expr term) {
    const Expr sum = state + term;
    add_next(state, where(ends, sum.scalar(0), sum));
    return sum;
  };
  const std::optional<Reductions> reductions = Reductions::undo(gradients);
  const Expr weight =
      reductions ? reductions->weight : builder(add_loss_divisor(builder.graph(), loss));
  const Expr counts = weight ? emit("Greater", {weight, weight.scalar(0)}) : Expr();
  Expr all, share;
  if (reductions ? reductions->is_mean : static_cast<bool>(weight)) {
    all = add_up(new_state(builder, StateRole::accumulated_weight, Tensor(DType::float32, {})),
                 weight);
    share = where(emit("Greater", {all, all.scalar(0)}), 1 / all, all.scalar(0));
  }
  for (size_t i = 0; i < gradients.size(); ++i) {
    Expr& g = gradients[i];
    if (weight) g = where(counts, g * cast(weight, g->dtype()), g.scalar(0));
    g = add_up(zeros_for(builder, *parameters[i], StateRole::accumulator, g->dtype()), g);
    if (share) g = g * cast(share, g->dtype());
  }
  if (reductions) reductions->redo(gradients, all ? all : weight.scalar(1));
  return ends;
}

void clip(Exprs& gradients, double most) {
  Exprs squares;
  for (const Expr& g : gradients) {
    const Expr wide = cast(g, DType::float32);
    squares.push_back(emit("ReduceSum", {wide * wide}, {{"keepdims", 0}}));
  }
  const Expr ratio = most / (emit("Sqrt", {emit("Sum", squares)}) + 1e-6);
  const Expr factor = emit("Min", {ratio, ratio.scalar(1)});
  for (Expr& g : gradients) g = g * cast(factor, g->dtype());
}

}  // namespace

void add_optimizer(Graph& graph, const Optimizer& optimizer) {
  const Values parameters = differentiated_inputs(graph);
  if (parameters.empty())
    fail("the graph has no gradient of a stored parameter for an optimizer to apply");
  check(optimizer);
  using namespace passes;
  Builder builder(graph);
  Exprs gradients;
  for (const StateRow& row : state_rows(graph)) {
    if (!row.gradient || !row.input->stored()) continue;
    if (is_half(unscaled(row.input)->dtype())) keep_in_float32(builder, row.input);
    gradients.push_back(
        cast(builder(graph.outputs()[*row.gradient].value), unscaled(row.input)->dtype()));
  }
  const Expr applies = optimizer.accumulated_loss.empty()
                           ? Expr()
                           : accumulate(builder, optimizer.accumulated_loss, parameters, gradients);
  if (optimizer.clip_norm > 0) clip(gradients, optimizer.clip_norm);
  const Expr given_rate = optimizer.takes_rate
                              ? new_state(builder, StateRole::learning_rate,
                                          Tensor::scalar(DType::float32, optimizer.learning_rate))
                              : Expr();
  Expr step;
  if (optimizer.kind == Optimizer::Kind::adamw) {
    const Expr steps_done = new_state(builder, StateRole::step_count, Tensor(DType::int64, {}));
    step = steps_done + 1;
    add_next(steps_done, applies ? where(applies, step, steps_done) : step);
  }
  for (size_t i = 0; i < parameters.size(); ++i) {
    Value* parameter = parameters[i];
    const Expr w = builder(unscaled(parameter));
    Expr g = gradients[i];
    const Expr rate = given_rate ? cast(given_rate, w->dtype()) : w.scalar(optimizer.learning_rate);
    if (optimizer.momentum != 0) {
      // μ·v + g, spelled as an update so that a step which is skipped leaves it alone too.
      const Expr v = zeros_for(builder, *parameter, StateRole::momentum, w->dtype());
      add_next(v, g = emit("SGD", {v, (1 - optimizer.momentum) * v - g, w.scalar(1), applies}));
    }
    if (step) {
      const Expr m = zeros_for(builder, *parameter, StateRole::first_moment, w->dtype());
      const Expr v = zeros_for(builder, *parameter, StateRole::second_moment, w->dtype());
      const Attributes settings = {{"beta1", optimizer.beta1},
                                   {"beta2", optimizer.beta2},
                                   {"epsilon", optimizer.epsilon},
                                   {"weight_decay", optimizer.weight_decay}};
      const Exprs next =
          emit("AdamW", {w, g, m, v, rate, step, applies}, settings, {true, true, true});
      add_next(builder(parameter), next[0]);
      add_next(m, next[1]);
      add_next(v, next[2]);
    } else {
      add_next(builder(parameter), emit("SGD", {w, g, rate, applies}));
    }
  }
  remove_gradients(graph);
  watch_whole_gradients(graph);
  skip_overflowing_steps(graph);
  graph.verify();
}

}  // namespace solder
