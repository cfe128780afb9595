// Ops that move, pick and scatter elements.
#include <algorithm>
#include <numeric>

#include "gpu.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::cuda {
namespace {

int64_t element_bytes(const KernelContext& context) {
  return bits(context.input_type(0).dtype) / 8;
}

/// How many elements a thread can move at once, if `common` divides every offset and run.
int64_t elements_per_unit(int64_t bytes, int64_t common) { return std::gcd(16 / bytes, common); }

Kernel clear_output(const Gpu& gpu, KernelContext& context) {
  return [&gpu, y = context.output(),
          bytes = byte_size(context.output_type().dtype, context.output_sizes())] {
    gpu.zero(y.get(), bytes);
  };
}

/// The slice, run backwards into zeros.
Kernel slice_grad(const Gpu& gpu, KernelContext& context) {
  Signature slice = signature_of(context.node());
  slice.inputs = slice.inputs.subspan(GradLayout::of(context.node()).x());
  Move move = slice_move(slice);
  std::swap(move.from, move.to);
  std::swap(move.loops.strides[0], move.loops.strides[1]);
  return in_sequence(
      {clear_output(gpu, context), move_elements(gpu, move, element_bytes(context),
                                                 context.input<char>(0), context.output<char>())});
}

/// An input that holds indices, for kernels that check them.
class IndexOperand {
 public:
  IndexOperand(Gpu& gpu, KernelContext& context, size_t slot)
      : buffer_(context.input(slot)),
        dtype_(context.input_type(slot).dtype),
        site_(gpu.fault_site(context.node())) {
    if (dtype_ != DType::int64 && dtype_ != DType::int32) fail("its indices are {}", dtype_);
  }
  Indices get() const { return {buffer_.get(), dtype_ == DType::int64, site_}; }

 private:
  Buffer<const void> buffer_;
  DType dtype_;
  FaultSite site_;
};

/// A kernel replaces a bad index by 0, so an axis that is indexed cannot be empty.
void require_elements(int64_t size, int64_t picks) {
  if (size == 0 && picks > 0) fail("every index is out of range for size 0");
}

/// `loops` walks the result, with strides in the data and in the indices. Each place has one index
/// for each of the `indexed` axes, whose strides it holds. Strides in the data count `run`
/// elements.
Kernel pick(Gpu& gpu, KernelContext& context, const Loops& loops, const Loops& indexed,
            int64_t run) {
  const std::optional<Walk<2>> walk = walk_of<2>(loops.merged());
  if (!walk || indexed.sizes.size() > Walk<2>::kMaxRank) return {};
  require_elements(element_count(indexed.sizes), walk->count);
  Gather gather{.unit = static_cast<int>(run * element_bytes(context)),
                .walk = *walk,
                .depth = static_cast<int>(indexed.sizes.size())};
  std::ranges::copy(indexed.sizes, gather.sizes);
  std::ranges::copy(indexed.strides[0], gather.strides);
  return gpu.kernel([gather, x = context.input(0), y = context.output(),
                     indices = IndexOperand(gpu, context, 1)] {
    Gather args = gather;
    args.x = x.get();
    args.y = y.get();
    args.indices = indices.get();
    return args;
  });
}

/// Gather and GatherND pick whole rows of [outer, indexed..., inner].
Kernel gather_rows(Gpu& gpu, KernelContext& context) {
  const Ints sizes = context.input_sizes(0);
  const Ints index_sizes = context.input_sizes(1);
  const bool is_nd = context.node().is("GatherND");
  const int64_t first =
      is_nd ? context.attributes().as<attr::GatherNd>().batch_dims
            : wrap_axis(context.attributes().as<attr::Axis>().axis, std::ssize(sizes));
  const int64_t depth = is_nd ? index_sizes.back() : 1;
  const int64_t picks = is_nd
                            ? AxisSplit::of(index_sizes, first, std::ssize(index_sizes) - 1).length
                            : element_count(index_sizes);
  const AxisSplit x = AxisSplit::of(sizes, first, first + depth);
  const int64_t run = elements_per_unit(element_bytes(context), x.inner);
  const int64_t units = x.inner / run;

  Loops indexed{Ints(sizes.begin() + first, sizes.begin() + first + depth)};
  for (int64_t& stride : indexed.strides.emplace_back(dense_strides(indexed.sizes)))
    stride *= units;
  const Loops loops{{x.outer, picks, units},
                    {{x.length * units, 0, 1}, {is_nd ? picks * depth : 0, depth, 0}}};
  return pick(gpu, context, loops, indexed, run);
}

/// GatherElements and ScatterElements index one axis, and walk the others in step with the indices.
struct ElementIndexing {
  Loops loops;  ///< Over the indices, with strides in the data and in the indices.
  int64_t axis, size, stride;

  explicit ElementIndexing(const KernelContext& context) {
    const Ints sizes = context.input_sizes(0);
    loops = {context.input_sizes(1), {dense_strides(sizes), dense_strides(context.input_sizes(1))}};
    axis = wrap_axis(context.attributes().as<attr::Axis>().axis, std::ssize(sizes));
    size = sizes[axis];
    stride = std::exchange(loops.strides[0][axis], 0);
  }
};

Kernel gather_elements(Gpu& gpu, KernelContext& context) {
  const ElementIndexing x(context);
  return pick(gpu, context, x.loops, {{x.size}, {{x.stride}}}, 1);
}

Kernel scatter_elements(Gpu& gpu, KernelContext& context) {
  const std::map<std::string, Scalar> ops = {{"none", Scalar::copy},
                                             {"add", Scalar::add},
                                             {"mul", Scalar::mul},
                                             {"min", Scalar::min},
                                             {"max", Scalar::max}};
  const auto op = ops.find(context.attributes().as<attr::Scatter>().reduction);
  const DType dtype = context.input_type(0).dtype;
  // A 16-bit total would be rounded after each update, so that node is widened instead.
  if (op == ops.end() || !has_common_numbers(context.node()) ||
      (is_half(dtype) && op->second != Scalar::copy))
    return {};
  ElementIndexing at(context);
  require_elements(at.size, element_count(at.loops.sizes));
  const int64_t picks = std::exchange(at.loops.sizes[at.axis], 1);
  const std::optional<Walk<2>> lines = walk_of<2>(at.loops.merged());
  if (!lines) return {};
  context.allow_in_place(0, 0);
  return [=, &gpu, op = op->second, x = context.input(0), updates = context.input(2),
          y = context.output(), indices = IndexOperand(gpu, context, 1),
          bytes = byte_size(dtype, context.input_sizes(0))] {
    if (y.get() != x.get()) gpu.copy(y.get(), x.get(), bytes, cudaMemcpyDeviceToDevice);
    launch(gpu.stream(), AnyScatter{op,
                                    {updates.get(), dtype},
                                    {y.get(), dtype},
                                    indices.get(),
                                    *lines,
                                    picks,
                                    at.loops.strides[1][at.axis],
                                    at.size,
                                    at.stride});
  };
}

Kernel gather_grad(Gpu& gpu, KernelContext& context) {
  const size_t slot = GradLayout::of(context.node()).x(1);
  const AxisSplit x =
      AxisSplit::of(context.output_sizes(), context.attributes().as<attr::Axis>().axis);
  const int64_t picks = element_count(context.input_sizes(slot));
  require_elements(x.length, picks);
  const Kernel sums = gpu.kernel([=, dy = context.input<float>(0), dx = context.output<float>(),
                                  indices = IndexOperand(gpu, context, slot)] {
    return GatherGrad{dy.get(), dx.get(), indices.get(), x.outer, picks, x.length, x.inner};
  });
  return in_sequence({clear_output(gpu, context), sums});
}

/// For more axes than a kernel walks: one move for each place along the first.
Kernel move_slices(const Gpu& gpu, Move move, int64_t width, Buffer<const char> x, Buffer<char> y) {
  std::vector<Kernel> slices(std::exchange(move.loops.sizes[0], 1));
  for (Kernel& slice : slices) {
    slice = move_elements(gpu, move, width, x, y);
    move.from += move.loops.strides[0][0];
    move.to += move.loops.strides[1][0];
  }
  return in_sequence(std::move(slices));
}

}  // namespace

Kernel move_elements(const Gpu& gpu, const Move& move, int64_t width, Buffer<const char> x,
                     Buffer<char> y) {
  Loops loops = move.loops.merged();
  if (element_count(loops.sizes) == 0) return [] {};
  if (loops.sizes.size() > Walk<2>::kMaxRank)
    return move_slices(gpu, {.from = move.from, .to = move.to, .loops = loops, .skew = move.skew},
                       width, x, y);
  int64_t common = 1;
  if (loops.strides[0].back() == 1 && loops.strides[1].back() == 1) {
    common = std::gcd(loops.sizes.back(), std::gcd(std::gcd(move.skew, move.from), move.to));
    for (const Ints& strides : loops.strides) {
      for (size_t axis = 0; axis + 1 < strides.size(); ++axis)
        common = std::gcd(common, strides[axis]);
    }
  }
  const int64_t run = elements_per_unit(width, common);
  loops.sizes.back() /= run;
  for (Ints& strides : loops.strides) {
    for (size_t axis = 0; axis + 1 < strides.size(); ++axis) strides[axis] /= run;
  }
  return gpu.kernel([=, walk = *walk_of<2>(loops), from = move.from * width, to = move.to * width] {
    return Copy{x.get() + from, y.get() + to, static_cast<int>(run * width), walk};
  });
}

void add_movement_kernels(const Kernels& kernels) {
  const auto mover = [&](const char* op, auto make) {
    kernels.add(op, [make](Gpu& gpu, KernelContext& context) {
      return element_bytes(context) > 0 ? make(gpu, context) : Kernel();
    });
  };
  mover("SliceGrad", slice_grad);
  mover("Gather", gather_rows);
  mover("GatherND", gather_rows);
  mover("GatherElements", gather_elements);
  kernels.add("ScatterElements", scatter_elements);
  kernels.add_real("GatherGrad", gather_grad, &KernelContext::is_float32);
}

}  // namespace solder::cuda
