// The steps of a block on the GPU: cuBLASLt does what its epilogues do exactly, and one pass of
// our own does the rest.
#include <algorithm>

#include "gemm.h"

namespace solder::cuda {
namespace {

bool has_work(const Product& p) { return p.m * p.n * p.k * element_count(p.batch.sizes) != 0; }

Finishing finishing(const EpilogueBuffers& e) {
  return {typed(e.bias),  e.activation,    e.random.get(), e.saved_mask.get(),
          e.dropout,      typed(e.factor), e.scale,        typed(e.addend),
          e.addend_scale, typed(e.slope),  e.mask.get()};
}

float mask_scale(const EpilogueBuffers& e) { return static_cast<float>(e.dropout.scale * e.scale); }

/// ReLU's epilogue would turn NaN into 0. A residual enters before the activation.
std::optional<Gemm::Ending> ending_for(const Outlet& to) {
  const EpilogueBuffers& e = to.epilogue;
  if (to.column_sums || e.random || e.saved_mask || e.factor || e.slope || e.scale != 1 ||
      e.addend_scale != 1)
    return std::nullopt;
  if (e.activation.kind == Activation::none)
    return e.bias ? Gemm::Ending::bias : Gemm::Ending::none;
  if (e.activation.kind != Activation::gelu_tanh || e.addend) return std::nullopt;
  return e.bias ? Gemm::Ending::bias_gelu : Gemm::Ending::gelu;
}

class Steps final : public BlockSteps {
 public:
  explicit Steps(const Gpu& gpu) : gpu_(gpu) {}

  bool takes_halves() const override { return true; }

  /// FP8 products sum along the dense axis of both operands.
  Kernel quantize(KernelContext& context, const Quantizing& q, Quantized& result) const override {
    gpu_.require_fp8();
    const int64_t count = Quantize::padded(q.rows) * Quantize::padded(q.columns);
    const Out plain = q.sums_columns ? context.scratch(q.dtype, count) : Out();
    const Out transposed = q.sums_rows ? context.scratch(q.dtype, count) : Out();
    // In a buffer of its own, since the library needs it on a 16-byte boundary.
    const Out inverse = context.scratch<float>(1);
    result = {plain, transposed, inverse};
    const int64_t blocks = Quantize::blocks_for(gpu_.stream(), q.rows, q.columns);
    return gpu_.kernel([=, amax = context.scratch<unsigned>(2 * blocks)] {
      return Quantize{typed(q.x),
                      reinterpret_cast<uint8_t*>(plain.get()),
                      reinterpret_cast<uint8_t*>(transposed.get()),
                      q.dtype,
                      q.rule,
                      q.state.get(),
                      q.next_state.get(),
                      inverse.get(),
                      amax.get(),
                      q.rows,
                      q.columns};
    });
  }

  /// The library's bias would have to be 16-bit, so our own pass does all that follows.
  Kernel quantized_product(KernelContext& context, const Product& p, const Quantized& a,
                           const Quantized& b, const Outlet& to) const override {
    const Kernel rest = pass(context, p.m, p.n, to.y, to);
    if (!has_work(p)) return in_sequence({zeros(p, to.y), rest});
    context.add_flops(p.flops());
    const Product padded{p.m, Quantize::padded(p.n), Quantize::padded(p.k), false, true};
    const In left = p.a_transposed ? a.transposed : a.plain;
    const In right = p.b_transposed ? b.plain : b.transposed;
    const Out y = padded.n == p.n ? to.y : context.scratch(to.y.dtype(), p.m * padded.n);
    const Kernel product = [=, gemm = plan(padded, {left.dtype(), right.dtype(), y.dtype()})] {
      gemm.set_scales(a.inverse_scale.get(), b.inverse_scale.get());
      gemm(left.get(), right.get(), nullptr, y.get(), nullptr);
    };
    if (y == to.y) return in_sequence({product, rest});
    const Kernel crop = gpu_.kernel([=, rows = *walk_of<3>({{p.m}, {{padded.n}}})] {
      return Map{Scalar::copy, {typed(y)}, {}, typed(to.y), rows, p.n};
    });
    return in_sequence({product, crop, rest});
  }

  /// The library's fast kernels need every row on a 16-byte boundary.
  bool reads_in_place(const Product& p, const Product& dense, DType dtype,
                      std::pair<int64_t, int64_t> offsets) const override {
    const auto suits = [&](int64_t stride, int64_t if_dense) {
      return stride == if_dense ||
             (stride >= 0 && stride <= INT32_MAX && stride * bits(dtype) % 128 == 0);
    };
    const auto batch_suits = [&](size_t operand) {
      return std::ranges::equal(p.batch.strides[operand], dense.batch.strides[operand], suits);
    };
    return has_work(p) && p.m == dense.m &&
           (offsets.first | offsets.second) % Device::kAlignment == 0 &&
           suits(p.a_row_stride(), dense.a_row_stride()) &&
           suits(p.b_row_stride(), dense.b_row_stride()) && batch_suits(0) && batch_suits(1) &&
           Gemm::calls_for(p) <= Gemm::calls_for(dense);
  }

  Kernel product(KernelContext& context, const Product& p, In a, In b,
                 const Outlet& to) const override {
    if (const std::optional<Gemm::Ending> ending = ending_for(to); ending && has_work(p)) {
      if (const std::optional<Gemm> gemm =
              Gemm::plan(gpu_, p, {a.dtype(), b.dtype(), to.y.dtype()}, *ending)) {
        context.add_flops(p.flops());
        return [=, gemm = *gemm] {
          gemm(a.get(), b.get(), to.epilogue.addend.get(), to.y.get(), to.epilogue.bias.get());
        };
      }
    }
    return in_sequence({plain_product(context, p, a, b, to.y), pass(context, p.m, p.n, to.y, to)});
  }

  Kernel product_and_norm(KernelContext& context, const Product& p, In a, In b, const Outlet& to,
                          const RowNorm& norm, Out y) const override {
    const Out sum = to.y == y ? Out() : to.y;
    return in_sequence(
        {plain_product(context, p, a, b, to.y), normalize(norm, to.y, to.epilogue, sum, y)});
  }

  Kernel weight_and_bias_gradient(KernelContext& context, const Product& p, In a, In b, Out dw,
                                  bool dy_is_a, Out db) const override {
    const auto ending = dy_is_a ? Gemm::Ending::sum_a_rows : Gemm::Ending::sum_b_rows;
    // Some of the library's gradient epilogues have been faulty at depth 1.
    const std::optional<Gemm> gemm =
        has_work(p) && p.k > 1 ? Gemm::plan(gpu_, p, {a.dtype(), b.dtype(), dw.dtype()}, ending)
                               : std::nullopt;
    if (!gemm) return BlockSteps::weight_and_bias_gradient(context, p, a, b, dw, dy_is_a, db);
    context.add_flops(p.flops());
    return [=, gemm = *gemm] { gemm(a.get(), b.get(), nullptr, dw.get(), db.get()); };
  }

  Kernel pass(KernelContext& context, int64_t rows, int64_t columns, In x,
              const Outlet& to) const override {
    const EpilogueBuffers& e = to.epilogue;
    if (!to.column_sums) {
      if (x == In(to.y) && e.is_empty()) return [] {};
      return gpu_.kernel(
          [=] { return Finish{finishing(e), typed(x), typed(to.y), rows, columns}; });
    }
    const Out scratch =
        context.shared_scratch<float>(Sum::scratch_for(gpu_.stream(), 1, rows, columns));
    return gpu_.kernel([=] {
      return Sum{.x = typed(x),
                 .y = typed(to.column_sums),
                 .scratch = scratch.get(),
                 .outer = 1,
                 .length = rows,
                 .inner = columns,
                 .scaled = typed(to.y),
                 .factor = typed(e.factor),
                 .mask = e.saved_mask.get(),
                 .mask_scale = mask_scale(e)};
    });
  }

  Kernel norm(const RowNorm& norm, In x, Out y) const override {
    return normalize(norm, x, {}, {}, y);
  }

  Kernel norm_gradient(KernelContext& context, const NormGradient& g) const override {
    const int64_t columns = g.norm.columns;
    const int64_t parts = NormGrad::parts_for(gpu_.stream(), g.norm.rows, columns);
    std::vector<Kernel> steps(1);
    const auto parts_of = [&](Out total) {
      if (!total || (parts == 1 && !is_half(total.dtype()))) return total;
      const Out rows = context.scratch<float>(parts * columns);
      steps.push_back(
          gpu_.kernel([=] { return Sum{typed(rows), typed(total), nullptr, 1, parts, columns}; }));
      return rows;
    };
    const Out dscale = parts_of(g.dscale);
    const Out dshift = parts_of(g.dshift);
    const Out dbias = parts_of(g.then.column_sums);
    steps[0] = gpu_.kernel([=] {
      return NormGrad{.x = typed(g.x),
                      .dy = typed(g.dy),
                      .scale = typed(g.norm.scale),
                      .addend = typed(g.addend),
                      .dx = typed(g.dx),
                      .addend_scale = g.addend_scale,
                      .mask = g.then.epilogue.saved_mask.get(),
                      .mask_scale = mask_scale(g.then.epilogue),
                      .dropped = typed(g.then.y),
                      .dscale = dscale.get(),
                      .dshift = dshift.get(),
                      .dbias = dbias.get(),
                      .epsilon = g.norm.epsilon,
                      .centres = g.norm.centres,
                      .rows = g.norm.rows,
                      .columns = columns,
                      .parts = parts};
    });
    return in_sequence(std::move(steps));
  }

  Kernel gate(const Gating& g) const override {
    return gpu_.kernel([g] {
      return Gate{finishing(g.epilogue), typed(g.z), typed(g.hidden),
                  g.gate_is_first,       g.rows,     g.columns};
    });
  }

  Kernel gate_gradient(int64_t rows, int64_t columns, In dh, In slope, Out dz) const override {
    return gpu_.kernel(
        [=, walk = *walk_of<3>({{rows, 2}, {{columns, 0}, {2 * columns, columns}}})] {
          return Map{Scalar::by_slope, {typed(dh), typed(slope)}, {}, typed(dz), walk, columns};
        });
  }

 private:
  Gemm plan(const Product& p, Gemm::Types types) const {
    std::optional<Gemm> gemm = Gemm::plan(gpu_, p, types, Gemm::Ending::none);
    if (!gemm)
      fail("cuBLASLt has no algorithm for a product of {3}[{0},{2}] and {4}[{2},{1}]", p.m, p.n,
           p.k, types.a, types.b);
    return *std::move(gemm);
  }

  Kernel zeros(const Product& p, Out y) const {
    const size_t bytes = byte_size(y.dtype(), Ints{p.m, p.n, element_count(p.batch.sizes)});
    return [&gpu = gpu_, y, bytes] { gpu.zero(y.get(), bytes); };
  }

  Kernel plain_product(KernelContext& context, const Product& p, In a, In b, Out y) const {
    if (!has_work(p)) return zeros(p, y);
    context.add_flops(p.flops());
    return [=, gemm = plan(p, {a.dtype(), b.dtype(), y.dtype()})] {
      gemm(a.get(), b.get(), nullptr, y.get(), nullptr);
    };
  }

  Kernel normalize(const RowNorm& norm, In x, const EpilogueBuffers& before, Out sum, Out y) const {
    return gpu_.kernel([=] {
      return Norm{finishing(before), typed(x),    typed(norm.scale), typed(norm.shift),
                  typed(sum),        typed(y),    norm.epsilon,      norm.centres,
                  norm.rows,         norm.columns};
    });
  }

  const Gpu& gpu_;
};

}  // namespace

std::shared_ptr<BlockSteps> make_block_steps(const Gpu& gpu) {
  return std::make_shared<Steps>(gpu);
}

}  // namespace solder::cuda
