// Arithmetic, comparisons, casts, activation gradients and optimizers.
#include <algorithm>
#include <array>

#include "gpu.h"
#include "solder/ir/gradient.h"

namespace solder::cuda {
namespace {

struct Operand {
  In buffer;
  Ints strides;

  DType dtype() const { return buffer.dtype(); }
};

/// One launch, on up to three operands.
Kernel map_once(Gpu& gpu, KernelContext& context, Op op, std::vector<Operand> x, Out y) {
  const DType dtype = context.output_type().dtype;
  Loops loops{context.output_sizes()};
  for (const Operand& operand : x) loops.strides.push_back(operand.strides);
  loops = loops.merged();
  const auto fits = [](DType type) { return type == DType::float32 || is_half(type); };
  const bool is_real = fits(dtype) && std::ranges::all_of(x, fits, &Operand::dtype);
  const std::optional<Walk<3>> walk = walk_of<3>(loops);
  if (!walk) return {};

  if (is_real && op <= Op::max && walk->count > 0) {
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
  const bool divides = is_integral(dtype) && (op == Op::div || op == Op::mod || op == Op::fmod);
  return gpu.kernel([=, site = divides ? gpu.fault_site(context.node()) : FaultSite{}] {
    AnyMap args{.op = op, .y = {y.get(), dtype}, .walk = *walk, .site = site};
    for (size_t k = 0; k < x.size(); ++k) args.x[k] = typed(x[k].buffer);
    return args;
  });
}

/// More inputs than one launch takes are combined from left to right, in the result.
Kernel map(Gpu& gpu, KernelContext& context, Op op) {
  if (!has_common_numbers(context.node())) return {};
  const Loops loops = broadcast_loops(context);
  const Out y = context.output<float>();
  const size_t width = op == Op::add || op == Op::where ? 3 : 2;
  if (loops.strides.size() > width && is_half(context.output_type().dtype)) return {};
  std::vector<Kernel> launches;
  std::vector<Operand> x;
  for (size_t k = 0; k < loops.strides.size(); ++k) {
    x.push_back({context.narrowest_input(k), loops.strides[k]});
    if (x.size() < width && k + 1 < loops.strides.size()) continue;
    const bool combines = op == Op::add || op == Op::min || op == Op::max;
    Op chosen = combines && x.size() == 1 ? Op::copy : op;
    if (op == Op::add && x.size() == 3) chosen = Op::add3;
    if (!launches.emplace_back(map_once(gpu, context, chosen, x, y))) return {};
    x = {{y, dense_strides(loops.sizes)}};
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

constexpr std::pair<const char*, Op> kMaps[] = {{"Cast", Op::copy},
                                                {"Neg", Op::neg},
                                                {"Abs", Op::abs},
                                                {"Sign", Op::sign},
                                                {"Floor", Op::floor},
                                                {"Ceil", Op::ceil},
                                                {"Reciprocal", Op::reciprocal},
                                                {"Sqrt", Op::sqrt},
                                                {"Exp", Op::exp},
                                                {"Log", Op::log},
                                                {"Sin", Op::sin},
                                                {"Cos", Op::cos},
                                                {"Tan", Op::tan},
                                                {"Asin", Op::asin},
                                                {"Acos", Op::acos},
                                                {"Atan", Op::atan},
                                                {"Sinh", Op::sinh},
                                                {"Cosh", Op::cosh},
                                                {"Asinh", Op::asinh},
                                                {"Acosh", Op::acosh},
                                                {"Atanh", Op::atanh},
                                                {"Round", Op::round},
                                                {"Tanh", Op::tanh},
                                                {"Sigmoid", Op::sigmoid},
                                                {"Erf", Op::erf},
                                                {"Relu", Op::relu},
                                                {"Add", Op::add},
                                                {"Sum", Op::add},
                                                {"Sub", Op::sub},
                                                {"Mul", Op::mul},
                                                {"Div", Op::div},
                                                {"Pow", Op::pow},
                                                {"Min", Op::min},
                                                {"Max", Op::max},
                                                {"IsNaN", Op::is_nan},
                                                {"Not", Op::logical_not},
                                                {"And", Op::logical_and},
                                                {"Or", Op::logical_or},
                                                {"Xor", Op::unequal},
                                                {"Equal", Op::equal},
                                                {"Less", Op::less},
                                                {"LessOrEqual", Op::less_or_equal},
                                                {"Greater", Op::greater},
                                                {"GreaterOrEqual", Op::greater_or_equal},
                                                {"Where", Op::where}};

Kernel chain(const Gpu& gpu, KernelContext& context) {
  const Loops loops = broadcast_loops(context).merged();
  if (element_count(loops.sizes) == 0) return [] {};
  std::vector<ChainStep> steps = chain_steps(context.attributes());
  steps.insert(steps.begin(), {"Cast", 0, true});
  Chain args{.count = static_cast<int>(steps.size()), .columns = loops.sizes.back()};
  std::vector<In> operands;
  for (const ChainStep& step : steps) {
    Chain::Link& link = args.links[operands.size()];
    link.op = std::ranges::find(kMaps, step.op, &std::pair<const char*, Op>::first)->second;
    operands.push_back(step.is_binary() ? context.narrowest_input(step.operand) : In());
    if (!step.is_binary()) continue;
    const Ints& strides = loops.strides[step.operand];
    const auto rows = walk_of<1>(
        {{loops.sizes.begin(), loops.sizes.end() - 1}, {Ints(strides.begin(), strides.end() - 1)}});
    if (!rows) return {};
    link = {link.op, {}, strides.back() == 0, step.operand_is_left, *rows};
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
  for (const auto& [name, op] : kMaps)
    kernels.add(name, [op](Gpu& gpu, KernelContext& context) { return map(gpu, context, op); });
  kernels.add("Mod", [](Gpu& gpu, KernelContext& context) {
    return map(gpu, context, context.attributes().flag("fmod") ? Op::fmod : Op::mod);
  });
  kernels.add_real("ReluGrad", activation_grad);
  kernels.add_real("GeluGrad", activation_grad);
  kernels.add_real("SGD", sgd, &KernelContext::is_float32);
  kernels.add_real("AdamW", adamw, &KernelContext::is_float32);
}

}  // namespace solder::cuda
