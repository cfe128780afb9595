// Kernels that make one pass over their operands: arithmetic and optimizers.
#include <array>

#include "solder/ir/op.h"
#include "walks.h"

namespace solder::cpu {
namespace {

constexpr std::pair<const char*, Unary> kUnary[] = {
    {"Neg", Unary::neg},   {"Abs", Unary::abs},
    {"Sqrt", Unary::sqrt}, {"Reciprocal", Unary::reciprocal},
    {"Relu", Unary::relu}, {"Floor", Unary::floor},
    {"Ceil", Unary::ceil}, {"Round", Unary::round},
    {"Exp", Unary::exp},   {"Log", Unary::log},
    {"Tanh", Unary::tanh}, {"Sigmoid", Unary::sigmoid},
    {"Erf", Unary::erf},   {"Sin", Unary::sin},
    {"Cos", Unary::cos},   {"Sinh", Unary::sinh},
    {"Cosh", Unary::cosh}, {"Asin", Unary::asin},
    {"Acos", Unary::acos}, {"Atan", Unary::atan}};
constexpr std::pair<const char*, Binary> kBinary[] = {
    {"Add", Binary::add}, {"Sub", Binary::sub}, {"Mul", Binary::mul}, {"Div", Binary::div},
    {"Min", Binary::min}, {"Max", Binary::max}, {"Sum", Binary::add}};

struct Link : ChainStep {
  Unary unary{};
  Binary binary{};

  explicit Link(const ChainStep& step) : ChainStep(step) {
    for (const auto& [name, code] : kUnary) unary = name == op ? code : unary;
    for (const auto& [name, code] : kBinary) binary = name == op ? code : binary;
  }
};

/// Takes a piece that fits the L1 cache through all the steps, and then the next piece.
Kernel chain(const Machine& machine, KernelContext& context, const std::vector<ChainStep>& steps) {
  const std::vector<Link> links(steps.begin(), steps.end());
  Loops loops{context.output_sizes()};
  std::vector<In> x;
  for (size_t k = 0; k < context.node().inputs().size(); ++k) {
    const bool is_read = k == 0 || std::ranges::count(steps, k, &ChainStep::operand) > 0;
    x.push_back(is_read ? context.input<float>(k) : In());
    loops.strides.push_back(
        broadcast_strides(is_read ? context.input_sizes(k) : Ints(), loops.sizes));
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
            for (; next != links.end() && taken < scalars.size() && next->is_binary() &&
                   !next->operand_is_left && run.steps[next->operand] == 0;
                 ++next)
              scalars[taken++] = {next->binary, *operand(next->operand)};
            if (taken > 0) {
              vector.with_scalars(std::span(scalars).first(taken), so_far, count, out);
            } else if (const Link& link = *next++; !link.is_binary()) {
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
  std::vector<ChainStep> steps;
  for (size_t k = 1; k < node.inputs().size(); ++k) {
    if (node.input(k)) steps.push_back({node.is("Clip") ? (k == 1 ? "Max" : "Min") : node.op(), k});
  }
  if (node.def()->inputs == std::vector<std::string>{"x"}) steps = {{node.op()}};
  return steps.empty() ? Kernel() : chain(machine, context, steps);
}

/// Squares and cubes, as exporters write them in norms and in GELU.
Kernel small_power(const Machine& machine, KernelContext& context) {
  const double power = context.node().input(1)->scalar().value_or(0);
  if ((power != 2 && power != 3) || context.input_type(0).dtype != DType::float32) return {};
  return chain(machine, context, std::vector<ChainStep>(power == 2 ? 1 : 2, {"Mul", 0}));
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
  for (const auto& [op, code] : kUnary) kernels.add(op, single);
  for (const auto& [op, code] : kBinary) kernels.add(op, single);
  kernels.add("Clip", single);
  kernels.add("Pow", small_power);
  kernels.add("FusedElementwise", [](const Machine& machine, KernelContext& context) {
    return chain(machine, context, chain_steps(context.attributes()));
  });
  kernels.add("SwishGrad", activation_grad);
  kernels.add("ReluGrad", activation_grad);
  kernels.add("GeluGrad", activation_grad);
  kernels.add("SGD", sgd);
  kernels.add("AdamW", adamw);
}

}  // namespace solder::cpu
