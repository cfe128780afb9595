// Arithmetic, comparisons and casts that are in no region.
#include <algorithm>

#include "gpu.h"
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

}  // namespace

void add_elementwise_kernels(const Kernels& kernels) {
  kernels.add_maps([](Gpu& gpu, KernelContext& context) {
    return map(gpu, context, context.node().def()->scalar.value_or(Scalar::copy));
  });
  kernels.add("Mod", [](Gpu& gpu, KernelContext& context) {
    return map(gpu, context,
               context.attributes().as<attr::Mod>().fmod ? Scalar::fmod : Scalar::mod);
  });
}

}  // namespace solder::cuda
