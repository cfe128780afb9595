// FP8 products and their scales.
#include "gemm.h"
#include "generated_pass.h"
#include "solder/ir/quantizing.h"

namespace solder::cuda {
namespace {

/// An operand as the library needs it: the product sums along its rows, which are padded.
struct SummedCodes {
  In codes;
  int64_t lines, depth;  ///< Before padding.
  Kernel prepare = [] {};

  SummedCodes(const Gpu& gpu, KernelContext& context, size_t slot, bool transposes)
      : codes(context.input<float>(slot)) {
    const AxisSplit x = AxisSplit::of(context.input_sizes(slot), -1);
    lines = transposes ? x.length : x.outer;
    depth = transposes ? x.outer : x.length;
    const bool has_whole_lines = slot == 0 || lines % PadCodes::kMultiple == 0;
    if (!transposes && has_whole_lines && depth % PadCodes::kMultiple == 0) return;
    const Out padded =
        context.scratch(codes.dtype(), PadCodes::padded(lines) * PadCodes::padded(depth));
    prepare = gpu.kernel([=, from = std::exchange(codes, padded)] {
      return PadCodes{reinterpret_cast<const uint8_t*>(from.get()),
                      reinterpret_cast<uint8_t*>(padded.get()), x.outer, x.length, transposes};
    });
  }
};

Kernel scaled_product(const Gpu& gpu, KernelContext& context) {
  gpu.require_fp8();
  const auto settings = context.attributes().as<ScaledProduct>();
  const SummedCodes a(gpu, context, 0, settings.transposes_a);
  const SummedCodes b(gpu, context, 1, !settings.transposes_b);
  const Out y = context.output<float>();
  const Product exact{a.lines, b.lines, a.depth};
  if (exact.flops() == 0)
    return [&gpu, y, bytes = byte_size(y.dtype(), context.output_sizes())] {
      gpu.zero(y.get(), bytes);
    };
  context.add_flops(exact.flops());
  const Product p{exact.m, PadCodes::padded(exact.n), PadCodes::padded(exact.k), false, true};
  const Out wide = p.n == exact.n ? y : context.scratch(y.dtype(), p.m * p.n);
  std::vector<Kernel> steps = {
      a.prepare, b.prepare,
      [a = a.codes, b = b.codes, wide, of_a = context.input<float>(2),
       of_b = context.input<float>(3),
       gemm = Gemm::plain(gpu, p, {a.codes.dtype(), b.codes.dtype(), y.dtype()})] {
        gemm.set_scales(of_a.get(), of_b.get());
        gemm(a.get(), b.get(), nullptr, wide.get(), nullptr);
      }};
  if (wide != y) {
    GeneratedPass crop;
    steps.push_back(
        crop.kernel(gpu, context, slice(crop.operand(wide, {p.m, p.n}), 1, 0, exact.n), y));
  }
  return in_sequence(std::move(steps));
}

Kernel quantize(const Gpu& gpu, KernelContext& context) {
  if (element_count(context.input_sizes(0)) > 0) return generated_kernel(gpu, context);
  return [&gpu, amax = context.output(1)] { gpu.zero(amax.get(), sizeof(float)); };
}

Kernel rescale(const Gpu& gpu, KernelContext& context) {
  return gpu.kernel([rule = scale_rule(context.node()), state = context.input<float>(0),
                     amax = context.input<float>(1), inverse = context.output<float>(0),
                     next = context.output<float>(1)] {
    return Rescale{rule, state.get(), amax.get(), inverse.get(), next.get()};
  });
}

}  // namespace

void add_fp8_kernels(const Kernels& kernels) {
  kernels.add("ScaledMatMul", scaled_product);
  kernels.add("Quantize", quantize);
  kernels.add("Rescale", rescale);
}

}  // namespace solder::cuda
