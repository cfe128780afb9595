// Reductions that are in no region, and running sums.
#include "gpu.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::cuda {
namespace {

Kernel sum(const Gpu& gpu, KernelContext& context, AxisSplit s) {
  const auto divisor = static_cast<float>(context.node().is("ReduceMean") ? s.length : 1);
  const int64_t needed = Sum::scratch_for(gpu.stream(), s.outer, s.length, s.inner);
  return gpu.kernel([=, x = context.narrowest_input(0), y = context.output<float>(),
                     scratch = context.scratch<float>(needed)] {
    return Sum{typed(x), typed(y), scratch.get(), s.outer, s.length, s.inner, divisor};
  });
}

Kernel reduce(const Gpu& gpu, KernelContext& context, Scalar op) {
  const std::optional<AxisSplit> split = reduction_split(context);
  if (split && op == Scalar::add && context.fits_float32()) return sum(gpu, context, *split);

  const std::optional<Slots> is_reduced = reduced_axes(signature_of(context.node()));
  if (!is_reduced || !has_common_numbers(context.node())) return {};
  const Ints sizes = context.input_sizes(0);
  const auto walk = [&](bool reduced) {
    Loops loops{sizes, {dense_strides(sizes)}};
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if ((*is_reduced)[axis] != reduced) loops.sizes[axis] = 1;
    }
    return walk_of<1>(loops.merged());
  };
  const auto kept = walk(false);
  const auto reduced = walk(true);
  if (!kept || !reduced ||
      (reduced->count == 0 && !context.node().is("ReduceSum") && op != Scalar::mul))
    return {};
  const In x = context.input<float>(0);
  const Out y = context.output<float>();
  const int64_t divisor = context.node().is("ReduceMean") ? reduced->count : 1;
  const int64_t parts = AnyReduce::parts_for(gpu.stream(), kept->count, reduced->count);
  const auto stage = [&](In from, Out to, const AnyReduce& args) {
    return gpu.kernel([=] {
      AnyReduce bound = args;
      bound.x = typed(from);
      bound.y = typed(to);
      return bound;
    });
  };
  if (parts == 1)
    return stage(x, y, {.op = op, .kept = *kept, .reduced = *reduced, .divisor = divisor});
  const Out totals =
      context.scratch(is_integral(x.dtype()) ? DType::int64 : DType::float64, kept->count * parts);
  return in_sequence(
      {stage(x, totals, {.op = op, .kept = *kept, .reduced = *reduced, .parts = parts}),
       stage(totals, y,
             {.op = op,
              .kept = *walk_of<1>({{kept->count}, {{parts}}}),
              .reduced = *walk_of<1>({{parts}, {{1}}}),
              .divisor = divisor})});
}

Kernel scan(const Gpu& gpu, KernelContext& context) {
  if (!has_common_numbers(context.node())) return {};
  return gpu.kernel([s = running_split(context), x = context.input(0), y = context.output(),
                     dtype = context.input_type(0).dtype,
                     op = context.node().is("CumSum") ? Scalar::add : Scalar::mul,
                     exclusive = context.attributes().as<attr::Running>().exclusive,
                     reverse = context.attributes().as<attr::Running>().reverse] {
    return AnyScan{op,      {x.get(), dtype}, {y.get(), dtype}, exclusive,
                   reverse, s.outer,          s.length,         s.inner};
  });
}

}  // namespace

void add_reduction_kernels(const Kernels& kernels) {
  for (const auto& [name, op] : {std::pair("ReduceSum", Scalar::add),
                                 {"ReduceMean", Scalar::add},
                                 {"ReduceProd", Scalar::mul},
                                 {"ReduceMin", Scalar::min},
                                 {"ReduceMax", Scalar::max}}) {
    kernels.add(name, [op](Gpu& gpu, KernelContext& context) { return reduce(gpu, context, op); });
  }
  kernels.add("CumSum", scan);
  kernels.add("CumProd", scan);
}

}  // namespace solder::cuda
