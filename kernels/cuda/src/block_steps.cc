// The steps of a block on the GPU: cuBLASLt does what its epilogues do exactly, and one pass of
// our own does the rest.
#include "gemm.h"

namespace solder::cuda {
namespace {

bool has_work(const Product& p) { return p.m * p.n * p.k * element_count(p.batch.sizes) != 0; }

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

  Kernel product(KernelContext& context, const Product& p, In a, In b,
                 const Outlet& to) const override {
    if (const std::optional<Gemm::Ending> ending = ending_for(to); ending && has_work(p)) {
      if (const std::optional<Gemm> gemm = Gemm::plan(gpu_, p, *ending)) {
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
        has_work(p) && p.k > 1 ? Gemm::plan(gpu_, p, ending) : std::nullopt;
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
          [=] { return Finish{addresses_of(e), x.get(), to.y.get(), rows, columns}; });
    }
    const Out scratch =
        context.shared_scratch<float>(Sum::scratch_for(gpu_.stream(), 1, rows, columns));
    return gpu_.kernel([=] {
      return Sum{.x = x.get(),
                 .y = to.column_sums.get(),
                 .scratch = scratch.get(),
                 .outer = 1,
                 .length = rows,
                 .inner = columns,
                 .scaled = to.y.get(),
                 .factor = e.factor.get(),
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
      if (!total || parts == 1) return total;
      const Out rows = context.scratch<float>(parts * columns);
      steps.push_back(
          gpu_.kernel([=] { return Sum{rows.get(), total.get(), nullptr, 1, parts, columns}; }));
      return rows;
    };
    const Out dscale = parts_of(g.dscale);
    const Out dshift = parts_of(g.dshift);
    const Out dbias = parts_of(g.then.column_sums);
    steps[0] = gpu_.kernel([=] {
      return NormGrad{.x = g.x.get(),
                      .dy = g.dy.get(),
                      .scale = g.norm.scale.get(),
                      .addend = g.addend.get(),
                      .dx = g.dx.get(),
                      .addend_scale = g.addend_scale,
                      .mask = g.then.epilogue.saved_mask.get(),
                      .mask_scale = mask_scale(g.then.epilogue),
                      .dropped = g.then.y.get(),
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
      return Gate{addresses_of(g.epilogue), g.z.get(), g.hidden.get(),
                  g.gate_is_first,          g.rows,    g.columns};
    });
  }

  Kernel gate_gradient(int64_t rows, int64_t columns, In dh, In slope, Out dz) const override {
    return gpu_.kernel(
        [=, walk = *walk_of<3>({{rows, 2}, {{columns, 0}, {2 * columns, columns}}})] {
          return Map{Op::mul, {dh.get(), slope.get()}, {}, dz.get(), walk, columns};
        });
  }

 private:
  Kernel plain_product(KernelContext& context, const Product& p, In a, In b, Out y) const {
    if (!has_work(p)) {
      const size_t bytes = p.m * p.n * element_count(p.batch.sizes) * sizeof(float);
      return [&gpu = gpu_, y, bytes] { gpu.zero(y.get(), bytes); };
    }
    const std::optional<Gemm> gemm = Gemm::plan(gpu_, p, Gemm::Ending::none);
    if (!gemm)
      fail("cuBLASLt has no algorithm for a product of [{0},{2}] and [{2},{1}]", p.m, p.n, p.k);
    context.add_flops(p.flops());
    return [=, gemm = *gemm] { gemm(a.get(), b.get(), nullptr, y.get(), nullptr); };
  }

  Kernel normalize(const RowNorm& norm, In x, const EpilogueBuffers& before, Out sum, Out y) const {
    return gpu_.kernel([=] {
      return Norm{addresses_of(before), x.get(),      norm.scale.get(),
                  norm.shift.get(),     sum.get(),    y.get(),
                  norm.epsilon,         norm.centres, norm.rows,
                  norm.columns};
    });
  }

  const Gpu& gpu_;
};

}  // namespace

std::shared_ptr<BlockSteps> make_block_steps(const Gpu& gpu) {
  return std::make_shared<Steps>(gpu);
}

}  // namespace solder::cuda
