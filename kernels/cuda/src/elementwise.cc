// Arithmetic, comparisons, casts, activation gradients and optimizers.
#include <algorithm>
#include <array>

#include "gpu.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op.h"
#include "solder/ir/op_attributes.h"

namespace solder::cuda {
namespace {

constexpr int64_t kQuadBytes = 16;

/// Whether the kernel for floating-point numbers has it.
bool is_arithmetic(Scalar op) {
  using enum Scalar;
  constexpr Scalar kOthers[] = {
      mod,     fmod, is_nan,        logical_not, logical_and,      logical_or, equal,
      unequal, less, less_or_equal, greater,     greater_or_equal, where};
  return std::ranges::count(kOthers, op) == 0;
}

/// One launch, on up to three operands.
Kernel map_once(Gpu& gpu, KernelContext& context, Scalar op, std::vector<MapOperand> x, Out y) {
  const DType dtype = context.output_type().dtype;
  Loops loops{context.output_sizes()};
  for (const MapOperand& operand : x) loops.strides.push_back(operand.strides);
  loops = loops.merged();
  const auto fits = [](DType type) { return type == DType::float32 || is_half(type); };
  const bool is_real = fits(dtype) && std::ranges::all_of(x, fits, &MapOperand::dtype);
  const std::optional<Walk<3>> walk = walk_of<3>(loops);
  if (!walk) return {};

  if (is_real && is_arithmetic(op) && walk->count > 0) {
    Map map{.op = op, .rows = *walk, .columns = loops.sizes.back()};
    map.rows.count /= map.columns;
    --map.rows.rank;
    for (size_t k = 0; k < loops.strides.size(); ++k) map.repeats[k] = loops.strides[k].back() == 0;
    return gpu.kernel([=] {
      Map args = map;
      for (size_t k = 0; k < x.size(); ++k) args.x[k] = typed(x[k].buffer);
      args.y = {y.get(), dtype};
      return args;
    });
  }
  const bool divides =
      is_integral(dtype) && (op == Scalar::div || op == Scalar::mod || op == Scalar::fmod);
  return gpu.kernel([=, site = divides ? gpu.fault_site(context.node()) : FaultSite{}] {
    AnyMap args{.op = op, .y = {y.get(), dtype}, .walk = *walk, .site = site};
    for (size_t k = 0; k < x.size(); ++k) args.x[k] = typed(x[k].buffer);
    return args;
  });
}

/// More inputs than one launch takes are combined from left to right, in the result.
Kernel map(Gpu& gpu, KernelContext& context, Scalar op) {
  if (!has_common_numbers(context.node())) return {};
  const size_t count = context.node().inputs().size();
  const Out y = context.output<float>();
  const size_t width = op == Scalar::add || op == Scalar::where ? 3 : 2;
  if (count > width && is_half(context.output_type().dtype)) return {};
  std::vector<Kernel> launches;
  std::vector<MapOperand> x;
  for (size_t k = 0; k < count; ++k) {
    x.push_back(map_operand(context, k, kQuadBytes, true));
    if (x.size() < width && k + 1 < count) continue;
    const bool combines = op == Scalar::add || op == Scalar::min || op == Scalar::max;
    Scalar chosen = combines && x.size() == 1 ? Scalar::copy : op;
    if (op == Scalar::add && x.size() == 3) chosen = Scalar::add3;
    if (!launches.emplace_back(map_once(gpu, context, chosen, x, y))) return {};
    x = {{y, dense_strides(context.output_sizes())}};
  }
  return in_sequence(std::move(launches));
}

Kernel activation_grad(const Gpu& gpu, KernelContext& context) {
  return gpu.kernel([kind = activation_of(context.node()), x = activation_operand(context),
                     dy = context.input<float>(0), dx = context.output<float>(),
                     count = element_count(context.output_sizes())] {
    return ActivationGrad{kind, typed(dy), typed(x), typed(dx), count};
  });
}

Kernel sgd(const Gpu& gpu, KernelContext& context) {
  context.allow_in_place(0, 0);
  return gpu.kernel([w = context.input<float>(0), g = context.narrowest_input(1),
                     rate = context.input<float>(2), next = context.output<float>(),
                     count = element_count(context.output_sizes()), fault = gpu.fault(),
                     applies = context.optional_input<uint8_t>(3)] {
    return Sgd{w.get(), typed(g), rate.get(), next.get(), count, fault, applies.get()};
  });
}

Kernel adamw(const Gpu& gpu, KernelContext& context) {
  const std::optional<AdamWBuffers> found = adamw_buffers(context, context.narrowest_input(1));
  if (!found) return {};
  return gpu.kernel(
      [x = *found, count = element_count(context.output_sizes()), fault = gpu.fault()] {
        return AdamW{x.settings,       x.state[0].get(), typed(x.g),   x.state[1].get(),
                     x.state[2].get(), x.rate.get(),     x.step.get(), x.next[0].get(),
                     x.next[1].get(),  x.next[2].get(),  count,        fault,
                     x.applies.get()};
      });
}

Kernel chain(const Gpu& gpu, KernelContext& context) {
  Loops loops{context.output_sizes()};
  if (element_count(loops.sizes) == 0) return [] {};
  std::vector<ChainStep> steps = chain_steps(context.attributes());
  steps.insert(steps.begin(), {"Cast", 0, true});
  std::vector<In> operands;
  for (const ChainStep& step : steps) {
    MapOperand x = step.is_binary() ? map_operand(context, step.operand, kQuadBytes, true)
                                    : MapOperand{{}, Ints(loops.sizes.size())};
    operands.push_back(x.buffer);
    loops.strides.push_back(std::move(x.strides));
  }
  loops = loops.merged();
  Chain args{.count = static_cast<int>(steps.size()), .columns = loops.sizes.back()};
  for (size_t k = 0; k < steps.size(); ++k) {
    const Ints& strides = loops.strides[k];
    const auto rows = walk_of<1>(
        {{loops.sizes.begin(), loops.sizes.end() - 1}, {Ints(strides.begin(), strides.end() - 1)}});
    const std::optional<Scalar> op = steps[k].def().scalar;
    if (!rows || !op) return {};
    args.links[k] = {.op = *op,
                     .repeats = strides.back() == 0,
                     .is_left = steps[k].operand_is_left,
                     .rows = *rows};
  }
  return gpu.kernel([args, operands, y = context.output<float>()] {
    Chain bound = args;
    for (size_t k = 0; k < operands.size(); ++k) bound.links[k].x = typed(operands[k]);
    bound.y = typed(y);
    return bound;
  });
}

}  // namespace

void add_elementwise_kernels(const Kernels& kernels) {
  kernels.add_real("FusedElementwise", chain);
  kernels.add_real("SwishGrad", activation_grad);
  kernels.add_maps([](Gpu& gpu, KernelContext& context) {
    return map(gpu, context, context.node().def()->scalar.value_or(Scalar::copy));
  });
  kernels.add("Mod", [](Gpu& gpu, KernelContext& context) {
    return map(gpu, context,
               context.attributes().as<attr::Mod>().fmod ? Scalar::fmod : Scalar::mod);
  });
  kernels.add_real("ReluGrad", activation_grad);
  kernels.add_real("GeluGrad", activation_grad);
  kernels.add_real("SGD", sgd, &KernelContext::is_float32);
  kernels.add_real("AdamW", adamw, &KernelContext::is_float32);
}

}  // namespace solder::cuda
