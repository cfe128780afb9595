// Kernels that make one pass over their operands: arithmetic, optimizers, moves.
#include <array>

#include "machine.h"

namespace solder::cpu {
namespace {

/// Calls `work(first, count)` on pieces of a flat array.
template <class Work>
Kernel flat(const Machine& machine, const Ints& sizes, const Work& work) {
  return [machine, work, size = element_count(sizes)] {
    machine.for_ranges(size, 1,
                       [&](int64_t begin, int64_t end, int64_t) { work(begin, end - begin); });
  };
}

/// Calls `work(offset, steps, first, count)` on runs of the innermost loop, where `offset(k)` is
/// operand k's, and `first` the run's index in the walk.
template <class Work>
Kernel strided(const Machine& machine, const Loops& unmerged, const Work& work) {
  Loops loops = unmerged.merged();
  Ints steps;
  for (const Ints& strides : loops.strides) steps.push_back(strides.back());
  return flat(machine, loops.sizes, [loops, steps, work](int64_t first, int64_t left) {
    for (int64_t count = 0; left > 0; first += count, left -= count) {
      count = std::min(left, loops.sizes.back() - first % loops.sizes.back());
      work([&](size_t k) { return offset_of(first, loops.sizes, loops.strides[k]); }, steps, first,
           count);
    }
  });
}

auto unary(Unary op) {
  return [op](const Machine& machine, KernelContext& context) {
    return flat(
        machine, context.output_sizes(),
        [=, x = context.input<float>(0), y = context.output<float>()](int64_t i, int64_t count) {
          machine.vector->unary(op, x.get() + i, count, y.get() + i);
        });
  };
}

/// Two or more inputs, combined from left to right.
auto binary(Binary op) {
  return [op](const Machine& machine, KernelContext& context) -> Kernel {
    std::vector<Buffer<const float>> x;
    for (size_t k = 0; k < context.node().inputs().size(); ++k)
      x.push_back(context.input<float>(k));
    if (x.size() < 2) return {};
    return strided(machine, broadcast_loops(context),
                   [=, y = context.output<float>()](auto offset, const Ints& steps, int64_t first,
                                                    int64_t count) {
                     float* out = y.get() + first;
                     for (size_t k = 1; k < x.size(); ++k) {
                       machine.vector->binary(op, k == 1 ? x[0].get() + offset(0) : out,
                                              k == 1 ? steps[0] : 1, x[k].get() + offset(k),
                                              steps[k], count, out);
                     }
                   });
  };
}

/// Squares and cubes, as exporters write them in norms and in GELU.
Kernel small_power(const Machine& machine, KernelContext& context) {
  const double power = context.node().input(1)->scalar().value_or(0);
  if ((power != 1 && power != 2 && power != 3) || context.input_type(0).dtype != DType::float32)
    return {};
  return flat(
      machine, context.output_sizes(),
      [=, x = context.input<float>(0), y = context.output<float>()](int64_t i, int64_t count) {
        if (power == 1) std::copy_n(x.get() + i, count, y.get() + i);
        for (int factors = 1; factors < power; ++factors) {
          machine.vector->binary(Binary::mul, (factors == 1 ? x.get() : y.get()) + i, 1,
                                 x.get() + i, 1, count, y.get() + i);
        }
      });
}

Kernel where(const Machine& machine, KernelContext& context) {
  return strided(machine, broadcast_loops(context),
                 [condition = context.input<uint8_t>(0), a = context.input<float>(1),
                  b = context.input<float>(2), y = context.output<float>()](
                     auto offset, const Ints& steps, int64_t first, int64_t count) {
                   const uint8_t* test = condition.get() + offset(0);
                   const float* yes = a.get() + offset(1);
                   const float* no = b.get() + offset(2);
                   float* out = y.get() + first;
                   for (int64_t i = 0; i < count; ++i)
                     out[i] = test[i * steps[0]] ? yes[i * steps[1]] : no[i * steps[2]];
                 });
}

Kernel move_elements(const Machine& machine, KernelContext& context) {
  std::vector<Kernel> parts;
  for (const Move& move : moves_of(context)) {
    parts.push_back(strided(
        machine, move.loops,
        [move, x = context.input<float>(move.input), y = context.output<float>(move.output)](
            auto offset, const Ints& steps, int64_t, int64_t count) {
          const float* from = x.get() + move.from + offset(0);
          float* to = y.get() + move.to + offset(1);
          if (steps[0] == 1 && steps[1] == 1) {
            std::copy_n(from, count, to);
          } else {
            for (int64_t i = 0; i < count; ++i) to[i * steps[1]] = from[i * steps[0]];
          }
        }));
  }
  return in_sequence(std::move(parts));
}

Kernel activation_grad(const Machine& machine, KernelContext& context) {
  return flat(
      machine, context.output_sizes(),
      [=, kind = activation_of(context.node()), x = activation_operand(context),
       dy = context.input<float>(0), dx = context.output<float>()](int64_t i, int64_t count) {
        machine.vector->activation_grad(kind, dy.get() + i, x.get() + i, count, dx.get() + i);
      });
}

Kernel sgd(const Machine& machine, KernelContext& context) {
  context.allow_in_place(0, 0);
  return flat(
      machine, context.output_sizes(),
      [=, w = context.input<float>(0), g = context.input<float>(1), rate = context.input<float>(2),
       next = context.output<float>()](int64_t i, int64_t count) {
        machine.vector->sgd(w.get() + i, g.get() + i, *rate.get(), count, next.get() + i);
      });
}

Kernel adamw(const Machine& machine, KernelContext& context) {
  const std::optional<AdamWBuffers> found = adamw_buffers(context);
  if (!found) return {};
  return flat(machine, context.output_sizes(), [machine, x = *found](int64_t i, int64_t count) {
    const std::array from = {x.state[0].get() + i, x.state[1].get() + i, x.state[2].get() + i};
    const std::array to = {x.next[0].get() + i, x.next[1].get() + i, x.next[2].get() + i};
    machine.vector->adamw(x.settings.at(*x.rate.get(), *x.step.get()), x.g.get() + i, from.data(),
                          count, to.data());
  });
}

}  // namespace

void add_elementwise_kernels(const Kernels& kernels) {
  kernels.add("Neg", unary(Unary::neg));
  kernels.add("Abs", unary(Unary::abs));
  kernels.add("Sqrt", unary(Unary::sqrt));
  kernels.add("Reciprocal", unary(Unary::reciprocal));
  kernels.add("Exp", unary(Unary::exp));
  kernels.add("Tanh", unary(Unary::tanh));
  kernels.add("Sigmoid", unary(Unary::sigmoid));
  kernels.add("Erf", unary(Unary::erf));
  kernels.add("Add", binary(Binary::add));
  kernels.add("Sum", binary(Binary::add));
  kernels.add("Sub", binary(Binary::sub));
  kernels.add("Mul", binary(Binary::mul));
  kernels.add("Div", binary(Binary::div));
  kernels.add("Pow", small_power);
  kernels.add("Where", where);
  for (const char* op : kMoveOps) kernels.add(op, move_elements);
  kernels.add("ReluGrad", activation_grad);
  kernels.add("GeluGrad", activation_grad);
  kernels.add("SGD", sgd);
  kernels.add("AdamW", adamw);
}

}  // namespace solder::cpu
