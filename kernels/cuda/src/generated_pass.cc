#include "generated_pass.h"

#include "solder/ir/op_geometry.h"

namespace solder::cuda {
namespace {

std::optional<Exprs> take_apart(Builder& builder, const Node& node) {
  if (!node.def()->decompose || node.def()->scalar) return std::nullopt;
  Exprs x = builder(node.inputs());
  x.resize(node.def()->inputs.size());
  Attributes attributes = node.attributes();
  attributes.set(kForKernels, 1);
  return node.def()->decompose({x, attributes, {true}});
}

}  // namespace

GeneratedPass::GeneratedPass() : builder_(graph_, take_apart) {}

Expr GeneratedPass::operand(In buffer, const Ints& sizes) {
  Value* value = graph_.add_input("", {buffer.dtype(), to_shape(sizes)});
  buffers_[value] = buffer;
  return cast(builder_(value), DType::float32);
}

Kernel GeneratedPass::kernel(const Gpu& gpu, KernelContext& context, Expr result, Out to) {
  const Value* y = emit("Identity", {cast(result, to.dtype())}).value();
  const std::optional<std::vector<Tape>> tapes = tapes_for({[](const Node&) { return true; }}, {y});
  if (!tapes) fail("no generated kernel can finish it");
  return launch_tapes(gpu, context, *tapes,
                      {.input = [&](const Value& x) { return buffers_.at(&x); },
                       .output = [&](const Value&) { return to; }});
}

}  // namespace solder::cuda
