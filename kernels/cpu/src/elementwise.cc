// Kernels that make one pass over their operands: arithmetic and optimizers.
#include <array>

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

/// A step of a chain, as the vector functions name it.
struct Link {
  Unary unary{};
  Binary binary{};
  bool is_unary = false, is_binary = false;
  size_t operand;
  bool operand_is_left;

  explicit Link(std::optional<Scalar> scalar, size_t operand = SIZE_MAX,
                bool operand_is_left = false)
      : operand(operand), operand_is_left(operand_is_left) {
    for (const auto& [function, code] : kUnary) {
      if (function == scalar) std::tie(unary, is_unary) = std::pair(code, true);
    }
    for (const auto& [function, code] : kBinary) {
      if (function == scalar) std::tie(binary, is_binary) = std::pair(code, true);
    }
  }
};

/// Takes a piece that fits the L1 cache through all the steps, and then the next piece.
Kernel chain(const Machine& machine, KernelContext& context, const std::vector<Link>& links) {
  const auto is_known = [](const Link& link) { return link.is_unary || link.is_binary; };
  if (links.empty() || !std::ranges::all_of(links, is_known) ||
      context.node().inputs().size() > Run::kMostOperands)
    return {};
  Loops loops{context.output_sizes()};
  std::vector<In> x;
  for (size_t k = 0; k < context.node().inputs().size(); ++k) {
    const bool is_read = k == 0 || std::ranges::count(links, k, &Link::operand) > 0;
    MapOperand operand =
        is_read ? map_operand(context, k, 1, false) : MapOperand{{}, Ints(loops.sizes.size())};
    x.push_back(operand.buffer);
    loops.strides.push_back(std::move(operand.strides));
  }
  return strided(
      machine, loops,
      [links, x, &vector = *machine.vector, y = context.output<float>()](const Run& run) {
        constexpr int64_t kPiece = 1024;
        for (int64_t done = 0; done < run.count; done += kPiece) {
          const int64_t count = std::min(kPiece, run.count - done);
          const auto operand = [&](size_t k) {
            return x[k].get() + run.offsets[k] + done * run.steps[k];
          };
          float* const out = y.get() + run.first + done;
          const float* so_far = operand(0);
          if (run.steps[0] == 0) so_far = std::fill_n(out, count, *so_far) - count;
          for (auto next = links.begin(); next != links.end();) {
            std::array<WithScalar, ChainStep::kMostSteps> scalars;
            size_t taken = 0;
            for (; next != links.end() && taken < scalars.size() && next->is_binary &&
                   !next->operand_is_left && run.steps[next->operand] == 0;
                 ++next)
              scalars[taken++] = {next->binary, *operand(next->operand)};
            if (taken > 0) {
              vector.with_scalars(std::span(scalars).first(taken), so_far, count, out);
            } else if (const Link& link = *next++; link.is_unary) {
              vector.unary(link.unary, so_far, count, out);
            } else if (link.operand_is_left) {
              vector.binary(link.binary, operand(link.operand), run.steps[link.operand], so_far, 1,
                            count, out);
            } else {
              vector.binary(link.binary, so_far, 1, operand(link.operand), run.steps[link.operand],
                            count, out);
            }
            so_far = out;
          }
        }
      });
}

/// One op. Several inputs are combined from left to right.
Kernel single(const Machine& machine, KernelContext& context) {
  const Node& node = context.node();
  const Link link(node.def()->scalar);
  std::vector<Link> links(link.is_unary ? 1 : 0, link);
  for (size_t k = 1; k < node.inputs().size(); ++k) links.emplace_back(node.def()->scalar, k);
  return chain(machine, context, links);
}

Kernel clip(const Machine& machine, KernelContext& context) {
  std::vector<Link> links;
  if (context.node().input(1)) links.emplace_back(Scalar::max, 1);
  if (context.node().input(2)) links.emplace_back(Scalar::min, 2);
  return chain(machine, context, links);
}

Kernel fused_chain(const Machine& machine, KernelContext& context) {
  std::vector<Link> links;
  for (const ChainStep& step : chain_steps(context.attributes()))
    links.emplace_back(step.def().scalar, step.operand, step.operand_is_left);
  return chain(machine, context, links);
}

/// Squares and cubes, as exporters write them in norms and in GELU.
Kernel small_power(const Machine& machine, KernelContext& context) {
  const double power = context.node().input(1)->scalar().value_or(0);
  if ((power != 2 && power != 3) || context.input_type(0).dtype != DType::float32) return {};
  return chain(machine, context, std::vector(power == 2 ? 1 : 2, Link(Scalar::mul, 0)));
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

void add_elementwise_kernels(const Kernels& kernels) {
  kernels.add_maps(single);
  kernels.add("Relu", single);
  kernels.add("Clip", clip);
  kernels.add("Pow", small_power);
  kernels.add("FusedElementwise", fused_chain);
  kernels.add("SwishGrad", activation_grad);
  kernels.add("ReluGrad", activation_grad);
  kernels.add("GeluGrad", activation_grad);
  kernels.add("SGD", sgd);
  kernels.add("AdamW", adamw);
}

}  // namespace solder::cpu
