// Linear layers on the GPU. cuBLASLt does what its epilogues do exactly, and any other block is
// taken apart into those and regions.
#include <algorithm>

#include "gemm.h"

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
  Graph graph;
  Builder builder(graph, [](Builder& own, const Node& node) {
    return node.def()->decompose ? std::optional(decompose(own, node)) : std::nullopt;
  });
  std::unordered_map<const Value*, In> buffers;
  const auto operand = [&](In buffer, const Ints& own) {
    Value* value = graph.add_input("", {buffer.dtype(), to_shape(own)});
    buffers[value] = buffer;
    return cast(builder(value), DType::float32);
  };
  const EpilogueBuffers& e = to.epilogue;
  Expr y = operand(x, sizes);
  y = activated(e.bias ? y + operand(e.bias, {sizes[1]}) : y, e.activation);
  y = cast(e.addend ? y + operand(e.addend, sizes) : y, to.y.dtype());
  const TapeSource all{[](const Node&) { return true; }};
  return launch_tapes(gpu, context, tapes_for(all, {y.value()}).value_or(std::vector<Tape>()),
                      {.input = [&](const Value& value) { return buffers.at(&value); },
                       .output = [&](const Value&) { return to.y; }});
}

class Steps final : public BlockSteps {
 public:
  explicit Steps(const Gpu& gpu) : gpu_(gpu) {}

  bool takes_halves() const override { return true; }

  /// ReLU's epilogue would turn NaN into 0, and there is none for the exact GELU.
  bool takes(const Node& node) const override {
    const std::string& op = (node.def()->forward ? *node.def()->forward : *node.def()).name;
    if (op == "MatMul" || op == "Linear" || op == "Fp8Linear") return true;
    if (!node.is("FusedLinearResidual") && !node.is("FusedLinearActivation")) return false;
    const Block block = Block::of(op, node.attributes());
    const Block::Stage& stage = block.expand ? block.expand : block.project;
    return !stage.drops && !node.input(stage.scalings) && !node.output(1) &&
           block.gate == Gate::none && block.branch_scale == 1 && block.residual_scale == 1 &&
           (!block.expand || block.activation.kind == Activation::gelu_tanh);
  }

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

  const Gpu& gpu_;
};

}  // namespace

std::shared_ptr<BlockSteps> make_block_steps(const Gpu& gpu) {
  return std::make_shared<Steps>(gpu);
}

}  // namespace solder::cuda
