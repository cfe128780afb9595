// Kernels that make one pass over their operands: arithmetic and optimizers.
#include <array>

#include "maps.h"
#include "solder/ir/op.h"
#include "walks.h"

namespace solder::cpu {
namespace {

constexpr std::pair<Scalar, Unary> kUnary[] = {
    {Scalar::neg, Unary::neg},   {Scalar::abs, Unary::abs},
    {Scalar::sqrt, Unary::sqrt}, {Scalar::reciprocal, Unary::reciprocal},
    {Scalar::relu, Unary::relu}, {Scalar::floor, Unary::floor},
    {Scalar::ceil, Unary::ceil}, {Scalar::round, Unary::round},
    {Scalar::exp, Unary::exp},   {Scalar::log, Unary::log},
    {Scalar::tanh, Unary::tanh}, {Scalar::sigmoid, Unary::sigmoid},
    {Scalar::erf, Unary::erf},   {Scalar::sin, Unary::sin},
    {Scalar::cos, Unary::cos},   {Scalar::sinh, Unary::sinh},
    {Scalar::cosh, Unary::cosh}, {Scalar::asin, Unary::asin},
    {Scalar::acos, Unary::acos}, {Scalar::atan, Unary::atan}};
constexpr std::pair<Scalar, Binary> kBinary[] = {
    {Scalar::add, Binary::add}, {Scalar::sub, Binary::sub}, {Scalar::mul, Binary::mul},
    {Scalar::div, Binary::div}, {Scalar::min, Binary::min}, {Scalar::max, Binary::max}};

/// A map that is in no region. Several inputs are combined from left to right.
Kernel lone_map(const Machine& machine, KernelContext& context) {
  const Node& node = context.node();
  // Exporters write squares and cubes in norms and in GELU.
  const double power = node.is("Pow") && node.input(0)->dtype() == DType::float32
                           ? node.input(1)->scalar().value_or(0)
                           : 0;
  const bool is_product = power == 2 || power == 3;
  const std::optional<Unary> unary = unary_for(node.def()->scalar);
  const std::optional<Binary> binary = is_product ? Binary::mul : binary_for(node.def()->scalar);
  const size_t count = is_product ? static_cast<size_t>(power) : node.inputs().size();
  if (!unary && (!binary || count < 2)) return {};
  Loops loops{context.output_sizes()};
  std::vector<In> x;
  for (size_t k = 0; k < count; ++k) {
    MapOperand operand = map_operand(context, is_product ? 0 : k, 1, false);
    x.push_back(operand.buffer);
    loops.strides.push_back(std::move(operand.strides));
  }
  return strided(machine, loops,
                 [=, &vector = *machine.vector, y = context.output<float>()](const Run& run) {
                   constexpr int64_t kPiece = 1024;
                   for (int64_t done = 0; done < run.count; done += kPiece) {
                     const int64_t some = std::min(kPiece, run.count - done);
                     const auto operand = [&](size_t k) {
                       return x[k].get() + run.offsets[k] + done * run.steps[k];
                     };
                     float* const out = y.get() + run.first + done;
                     const float* so_far = operand(0);
                     if (run.steps[0] == 0) so_far = std::fill_n(out, some, *so_far) - some;
                     if (unary) vector.unary(*unary, so_far, some, out);
                     for (size_t k = 1; binary && k < x.size(); ++k, so_far = out)
                       vector.binary(*binary, so_far, 1, operand(k), run.steps[k], some, out);
                   }
                 });
}

Kernel activation_grad(const Machine& machine, KernelContext& context) {
  return flat(
      machine, context.output_sizes(),
      [=, kind = activation_of(context.node()), x = activation_operand(context),
       dy = context.input<float>(0), dx = context.output<float>()](int64_t i, int64_t count) {
        machine.vector->activation_grad(kind, dy.get() + i, x.get() + i, count, dx.get() + i);
      });
}

void keep(const float* state, int64_t count, float* next) {
  if (next != state) std::copy_n(state, count, next);
}

Kernel sgd(const Machine& machine, KernelContext& context) {
  context.allow_in_place(0, 0);
  return flat(machine, context.output_sizes(),
              [=, w = context.input<float>(0), g = context.input<float>(1),
               rate = context.input<float>(2), applies = context.optional_input<uint8_t>(3),
               next = context.output<float>()](int64_t i, int64_t count) {
                if (applies && !*applies.get()) return keep(w.get() + i, count, next.get() + i);
                machine.vector->sgd(w.get() + i, g.get() + i, *rate.get(), count, next.get() + i);
              });
}

Kernel adamw(const Machine& machine, KernelContext& context) {
  const std::optional<AdamWBuffers> found = adamw_buffers(context, context.input<float>(1));
  if (!found) return {};
  return flat(machine, context.output_sizes(), [machine, x = *found](int64_t i, int64_t count) {
    const std::array from = {x.state[0].get() + i, x.state[1].get() + i, x.state[2].get() + i};
    const std::array to = {x.next[0].get() + i, x.next[1].get() + i, x.next[2].get() + i};
    if (x.applies && !*x.applies.get()) {
      for (size_t k = 0; k < from.size(); ++k) keep(from[k], count, to[k]);
      return;
    }
    machine.vector->adamw(x.settings.at(*x.rate.get(), *x.step.get()), x.g.get() + i, from.data(),
                          count, to.data());
  });
}

}  // namespace

std::optional<Unary> unary_for(std::optional<Scalar> scalar) {
  for (const auto& [function, code] : kUnary) {
    if (function == scalar) return code;
  }
  return std::nullopt;
}

std::optional<Binary> binary_for(std::optional<Scalar> scalar) {
  for (const auto& [function, code] : kBinary) {
    if (function == scalar) return code;
  }
  return std::nullopt;
}

void add_elementwise_kernels(const Kernels& kernels) {
  kernels.add_maps(lone_map);
  kernels.add("Relu", lone_map);
  kernels.add("SwishGrad", activation_grad);
  kernels.add("ReluGrad", activation_grad);
  kernels.add("GeluGrad", activation_grad);
  kernels.add("SGD", sgd);
  kernels.add("AdamW", adamw);
}

}  // namespace solder::cpu
