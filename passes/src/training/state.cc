#include "training/state.h"

#include "solder/ir/scaling.h"

namespace solder::passes {

Expr add_state(Builder& builder, const std::string& name, Tensor first) {
  Value* state = builder.graph().add_initializer(name, std::move(first));
  builder.graph().make_input(state);
  return builder(state);
}

void add_next(Expr state, Expr next) {
  Builder& builder = state.builder();
  if (const Value* real = unscaled(state.value()); real != state.value()) {
    const Expr scaling = builder(real->producer()->input(1));
    builder.graph().make_input(scaling.value());
    const Exprs scaled = emit("ScaleToFloat16", {next, scaling}, {}, {true, true});
    add_next(scaling, scaled[1]);
    next = scaled[0];
  }
  builder.graph().add_output(state->name() + ".next", next.value());
}

}  // namespace solder::passes
