// Linear layers on the GPU. cuBLASLt does what its epilogues do exactly, and any other block is
// taken apart into those and regions.
#include <algorithm>

#include "gemm.h"
#include "generated_pass.h"

namespace solder::cuda {
namespace {

bool has_work(const Product& p) { return p.m * p.n * p.k * element_count(p.batch.sizes) != 0; }

Gemm::Ending ending_for(const EpilogueBuffers& e) {
  if (e.activation.kind == Activation::none)
    return e.bias ? Gemm::Ending::bias : Gemm::Ending::none;
  return e.bias ? Gemm::Ending::bias_gelu : Gemm::Ending::gelu;
}

/// y = activation(x + bias) + addend, for where the library offers no such epilogue.
Kernel generated_epilogue(const Gpu& gpu, KernelContext& context, const Ints& sizes, In x,
                          const Outlet& to) {
  const EpilogueBuffers& e = to.epilogue;
  GeneratedPass pass;
  Expr y = pass.operand(x, sizes);
  y = activated(e.bias ? y + pass.operand(e.bias, {sizes[1]}) : y, e.activation);
  return pass.kernel(gpu, context, e.addend ? y + pass.operand(e.addend, sizes) : y, to.y);
}

class Steps final : public BlockSteps {
 public:
  explicit Steps(const Gpu& gpu) : gpu_(gpu) {}

  bool takes_halves() const override { return true; }

  /// ReLU's epilogue would turn NaN into 0, and there is none for the exact GELU.
  bool takes(const Node& node) const override {
    const std::string& op = node.def()->going_forward().name;
    if (op == "MatMul" || op == "Linear") return true;
    if (!node.is("FusedLinearResidual") && !node.is("FusedLinearActivation")) return false;
    const Block block = Block::of(op, node.attributes());
    const Block::Stage& stage = block.expand ? block.expand : block.project;
    return !stage.drops && !node.input(stage.scalings) && !node.output(1) &&
           block.gate == Gate::none && block.branch_scale == 1 && block.residual_scale == 1 &&
           (!block.expand || block.activation.kind == Activation::gelu_tanh);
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
    if (has_work(p)) {
      if (const std::optional<Gemm> gemm =
              Gemm::plan(gpu_, p, {a.dtype(), b.dtype(), to.y.dtype()}, ending_for(to.epilogue))) {
        context.add_flops(p.flops());
        return [=, gemm = *gemm] {
          gemm(a.get(), b.get(), to.epilogue.addend.get(), to.y.get(), to.epilogue.bias.get());
        };
      }
    }
    return in_sequence({plain_product(context, p, a, b, to.y), pass(context, p.m, p.n, to.y, to)});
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
    if (!to.column_sums) {
      if (x == In(to.y) && to.epilogue.is_empty()) return [] {};
      return generated_epilogue(gpu_, context, {rows, columns}, x, to);
    }
    const Out scratch =
        context.shared_scratch<float>(Sum::scratch_for(gpu_.stream(), 1, rows, columns));
    return gpu_.kernel(
        [=] { return Sum{typed(x), typed(to.column_sums), scratch.get(), 1, rows, columns}; });
  }

 private:
  Kernel zeros(const Product& p, Out y) const {
    const size_t bytes = byte_size(y.dtype(), Ints{p.m, p.n, element_count(p.batch.sizes)});
    return [&gpu = gpu_, y, bytes] { gpu.zero(y.get(), bytes); };
  }

  Kernel plain_product(KernelContext& context, const Product& p, In a, In b, Out y) const {
    if (!has_work(p)) return zeros(p, y);
    context.add_flops(p.flops());
    return [=, gemm = Gemm::plain(gpu_, p, {a.dtype(), b.dtype(), y.dtype()})] {
      gemm(a.get(), b.get(), nullptr, y.get(), nullptr);
    };
  }

  const Gpu& gpu_;
};

}  // namespace

std::shared_ptr<BlockSteps> make_block_steps(const Gpu& gpu) {
  return std::make_shared<Steps>(gpu);
}

}  // namespace solder::cuda
