// A product of bytes with a constant matrix. oneDNN multiplies unsigned rows by signed weights, one
// tile on each thread. The zero points and all that follows are applied while the tile is in cache:
//
//     Σ (a - za)(b - zb) = Σ ab - za · Σ (b - zb) - zb · Σ a
#include <cstring>

#include "onednn.h"
#include "solder/ir/integer_ops.h"

namespace solder::cpu {
namespace {

using Operand = FusedIntegerLinear;
using Element = dnnl::memory::data_type;

/// Without these instructions, two products are added in 16 bits, which saturates.
bool sums_bytes_in_32_bits() {
  const auto has = [](dnnl::cpu_isa wanted) {
    const auto bits = static_cast<unsigned>(wanted);
    return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
  };
  return has(dnnl::cpu_isa::avx512_core_vnni) || has(dnnl::cpu_isa::avx2_vnni);
}

/// A byte's value, once its type's range is moved to start at `lowest`.
int32_t recentred(uint8_t byte, DType dtype, int32_t lowest) {
  return (dtype == DType::int8 ? byte ^ 0x80 : byte) + lowest;
}

/// The weights as signed bytes, and what the zero points need of them.
struct ByteWeights {
  ByteWeights(const Tensor& b, const Tensor* zero) : depth(b.sizes()[0]), columns(b.sizes()[1]) {
    const auto signed_at = [](const Tensor& x, int64_t i) {
      return recentred(static_cast<const uint8_t*>(x.data())[i], x.dtype(), INT8_MIN);
    };
    for (int64_t j = 0; j < columns; ++j) {
      zeros.push_back(zero ? signed_at(*zero, j % zero->size())
                           : recentred(0, b.dtype(), INT8_MIN));
      sums.push_back(static_cast<uint32_t>(-depth * zeros.back()));
    }
    values.resize(b.size());
    for (int64_t i = 0; i < b.size(); i += columns) {
      for (int64_t j = 0; j < columns; ++j)
        sums[j] += values[i + j] = static_cast<int8_t>(signed_at(b, i + j));
    }
    if (std::ranges::count(zeros, 0) == columns) zeros.clear();
    constexpr int kSafe = INT16_MAX / (2 * UINT8_MAX);
    if (!sums_bytes_in_32_bits() &&
        std::ranges::any_of(values, [](int x) { return std::abs(x) > kSafe; }))
      halve();
  }

  /// Each weight becomes two of half its size, the second in a matrix below the first.
  void halve() {
    const size_t count = values.size();
    values.resize(2 * count);
    for (size_t i = 0; i < count; ++i) {
      values[count + i] = static_cast<int8_t>(values[i] / 2);
      values[i] = static_cast<int8_t>(values[i] - values[count + i]);
    }
    repeats = 2;
  }

  int64_t depth, columns;
  int64_t repeats = 1;         ///< Of each row of the left operand.
  std::vector<int8_t> values;  ///< Only until they are packed.
  std::vector<int32_t> zeros;  ///< Empty if all are 0.
  std::vector<uint32_t> sums;  ///< Of each column, less its zero point.
};

/// Blocks of columns, each packed as oneDNN wants it.
struct PackedBytes {
  struct Block {
    int64_t first, width;
    onednn::Layout layout;
    Memory memory;
  };

  PackedBytes(const Tensor& b, const Tensor* zero) : weights(b, zero) {
    constexpr int64_t kWidest = 384;
    constexpr int64_t kPanel = 64;
    const int64_t columns = weights.columns;
    const int64_t width = ceiling(ceiling(columns, ceiling(columns, kWidest)), kPanel) * kPanel;
    for (int64_t first = 0; first < columns; first += width)
      pack(first, std::min(width, columns - first));
    weights.values = std::vector<int8_t>();
  }

  static int64_t ceiling(int64_t a, int64_t b) { return (a + b - 1) / b; }
  int64_t depth() const { return weights.depth * weights.repeats; }

  dnnl::matmul::primitive_desc product(int64_t rows, const onednn::Layout& b) const {
    const onednn::ThreadCount alone(1);
    return {onednn::engine(),
            {{rows, depth()}, Element::u8, onednn::Tag::ab},
            b,
            {{rows, b.get_dims()[1]}, Element::s32, onednn::Tag::ab},
            onednn::own_scratch()};
  }

  void pack(int64_t first, int64_t width) {
    const onednn::Layout layout =
        product(kTileRows, {{depth(), width}, Element::s8, onednn::Tag::any}).weights_desc();
    const Block& block =
        blocks.emplace_back(first, width, layout, allocate_on_host(layout.get_size()));
    dnnl::memory source({{depth(), width}, Element::s8, Ints{weights.columns, 1}}, onednn::engine(),
                        &weights.values[first]);
    dnnl::memory target(layout, onednn::engine(), block.memory.get());
    dnnl::reorder(source, target).execute(dnnl::stream(onednn::engine()), source, target);
  }

  static constexpr int64_t kTileRows = 64;
  ByteWeights weights;
  std::vector<Block> blocks;
};

/// oneDNN's product of one size of tile, for one thread.
class TileProduct {
 public:
  explicit TileProduct(const dnnl::matmul::primitive_desc& chosen)
      : primitive_(chosen), stream_(onednn::engine()) {
    for (const onednn::Layout& layout :
         {chosen.src_desc(), chosen.weights_desc(), chosen.dst_desc(), chosen.scratchpad_desc()})
      operands_.emplace_back(layout, onednn::engine(), nullptr);
  }

  bool operator()(const void* a, const void* b, void* sums, void* scratch) const {
    const std::array<const void*, 4> addresses = {a, b, sums, scratch};
    std::array<dnnl_exec_arg_t, 4> arguments = {
        {{DNNL_ARG_SRC}, {DNNL_ARG_WEIGHTS}, {DNNL_ARG_DST}, {DNNL_ARG_SCRATCHPAD}}};
    for (size_t i = 0; i < arguments.size(); ++i)
      dnnl_memory_set_data_handle(arguments[i].memory = operands_[i].get(),
                                  const_cast<void*>(addresses[i]));
    const onednn::ThreadCount alone(1);
    return dnnl_primitive_execute(primitive_.get(), stream_.get(), arguments.size(),
                                  arguments.data()) == dnnl_success;
  }

 private:
  dnnl::primitive primitive_;
  dnnl::stream stream_;
  std::vector<dnnl::memory> operands_;
};

class IntegerProduct {
 public:
  IntegerProduct(const Machine& machine, KernelContext& context,
                 std::shared_ptr<const PackedBytes> b)
      : machine_(machine),
        b_(std::move(b)),
        columns_(b_->weights.columns),
        rows_(element_count(context.output_sizes()) / columns_),
        a_(context.input<uint8_t>(Operand::a)),
        a_zero_(context.optional_input<uint8_t>(Operand::a_zero)),
        offset_(context.optional_input<int32_t>(Operand::offset)),
        scale_(context.optional_input<float>(Operand::scale)),
        bias_(context.optional_input<float>(Operand::bias)),
        residual_(context.optional_input<float>(Operand::residual)),
        y_(context.output<float>()),
        offsets_(context.scratch<int32_t>(columns_)),
        scales_(context.scratch<float>(columns_)) {
    if (scale_) {
      has_one_scale_ = element_count(context.input_sizes(Operand::scale)) == 1;
      activation_ = activation_in(context.attributes());
    }
    if (a_.dtype() == DType::int8 || b_->weights.repeats > 1)
      rewritten_ = context.scratch<uint8_t>(rows_ * b_->depth());
    if (!b_->weights.zeros.empty()) row_sums_ = context.scratch<int32_t>(rows_);
    prepare_tiles(context);
  }

  void operator()() const {
    prepare_columns();
    if (rewritten_ || row_sums_) {
      machine_.for_ranges(rows_, b_->depth(), [&](int64_t begin, int64_t end, int64_t /*part*/) {
        for (int64_t row = begin; row < end; ++row) prepare_row(row);
      });
    }
    const int64_t bands = PackedBytes::ceiling(rows_, kRows);
    std::atomic<bool> has_failed = false;
    machine_.for_tasks_in_order(bands * std::ssize(b_->blocks), [&](int64_t tile, int thread) {
      if (!compute(tile / std::ssize(b_->blocks) * kRows, b_->blocks[tile % b_->blocks.size()],
                   thread))
        has_failed = true;
    });
    if (has_failed) fail("oneDNN failed");
  }

 private:
  static constexpr int64_t kRows = PackedBytes::kTileRows;

  void prepare_tiles(KernelContext& context) {
    for (const int64_t height : {std::min(rows_, kRows), (rows_ - 1) % kRows + 1}) {
      for (const PackedBytes::Block* block : {&b_->blocks.front(), &b_->blocks.back()}) {
        std::vector<TileProduct>& each = products_[{height, block->width}];
        const dnnl::matmul::primitive_desc chosen = b_->product(height, block->layout);
        while (std::ssize(each) < machine_.threads) each.emplace_back(chosen);
        room_ = std::max(room_, static_cast<int64_t>(chosen.scratchpad_desc().get_size()));
      }
    }
    constexpr auto kLine = static_cast<int64_t>(Device::kAlignment);
    tile_words_ = PackedBytes::ceiling(kRows * b_->blocks.front().width, kLine) * kLine;
    room_ = PackedBytes::ceiling(room_, kLine) * kLine;
    tiles_ = context.scratch<int32_t>(machine_.threads * tile_words_);
    scratch_ = context.scratch<char>(machine_.threads * room_);
  }

  // Unsigned, so that sums wrap as the op says.
  void prepare_columns() const {
    const uint32_t zero = recentred(a_zero_ ? *a_zero_.get() : 0, a_.dtype(), 0);
    for (int64_t j = 0; j < columns_; ++j) {
      offsets_.get()[j] =
          static_cast<int32_t>((offset_ ? offset_.get()[j] : 0) - zero * b_->weights.sums[j]);
      if (scale_) scales_.get()[j] = scale_.get()[has_one_scale_ ? 0 : j];
    }
  }

  void prepare_row(int64_t row) const {
    const int64_t depth = b_->weights.depth;
    const uint8_t* from = a_.get() + row * depth;
    const uint8_t flip = a_.dtype() == DType::int8 ? 0x80 : 0;
    for (int64_t copy = 0; rewritten_ && copy < b_->weights.repeats; ++copy) {
      uint8_t* to = rewritten_.get() + row * b_->depth() + copy * depth;
#pragma omp simd
      for (int64_t k = 0; k < depth; ++k) to[k] = from[k] ^ flip;
    }
    if (!row_sums_) return;
    uint32_t sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t k = 0; k < depth; ++k) sum += from[k] ^ flip;
    row_sums_.get()[row] = static_cast<int32_t>(sum);
  }

  bool compute(int64_t first_row, const PackedBytes::Block& block, int thread) const {
    const int64_t height = std::min(kRows, rows_ - first_row);
    int32_t* tile = tiles_.get() + thread * tile_words_;
    const uint8_t* a = (rewritten_ ? rewritten_.get() : a_.get()) + first_row * b_->depth();
    if (!products_.at({height, block.width})[thread](a, block.memory.get(), tile,
                                                     scratch_.get() + thread * room_))
      return false;
    const Epilogue rest{.bias = bias_.get(), .activation = activation_, .addend = residual_.get()};
    for (int64_t row = first_row; row < first_row + height; ++row, tile += block.width) {
      machine_.vector->settle_sums({.offsets = offsets_.get() + block.first,
                                    .zeros = row_sums_ ? &b_->weights.zeros[block.first] : nullptr,
                                    .row_sum = row_sums_ ? row_sums_.get()[row] : 0,
                                    .scales = scale_ ? scales_.get() + block.first : nullptr},
                                   block.width, tile);
      const Segment place{row * columns_ + block.first, block.first, block.width};
      if (rest.is_empty()) {
        std::memcpy(y_.get() + place.index, tile, block.width * sizeof(int32_t));
      } else {
        machine_.vector->finish(rest, place, reinterpret_cast<const float*>(tile),
                                y_.get() + place.index);
      }
    }
    return true;
  }

  Machine machine_;
  std::shared_ptr<const PackedBytes> b_;
  int64_t columns_, rows_;
  Buffer<const uint8_t> a_, a_zero_;
  Buffer<const int32_t> offset_;
  Buffer<const float> scale_, bias_, residual_;
  Buffer<float> y_;  // With no scale, it holds int32.
  bool has_one_scale_ = false;
  Activation activation_;

  Buffer<int32_t> offsets_;
  Buffer<float> scales_;
  Buffer<uint8_t> rewritten_;  // The left operand, where oneDNN cannot take it as it is.
  Buffer<int32_t> row_sums_;
  std::map<std::pair<int64_t, int64_t>, std::vector<TileProduct>>
      products_;                       // By height and width.
  int64_t tile_words_ = 0, room_ = 0;  // For each thread.
  Buffer<int32_t> tiles_;
  Buffer<char> scratch_;
};

bool has_plain_weights(const Node& node) {
  const Tensor* b = node.input(Operand::b)->constant();
  if (!b || b->sizes().size() != 2 || b->size() == 0) return false;
  const Value* a_zero = node.input(Operand::a_zero);
  if (a_zero && (a_zero->type().rank() > 1 || product(a_zero->type().dims()) != 1)) return false;
  const Value* b_zero = node.input(Operand::b_zero);
  return !b_zero ||
         (b_zero->constant() && b_zero->type().rank() <= 1 &&
          (b_zero->constant()->size() == 1 || b_zero->constant()->size() == b->sizes()[1]));
}

bool has_plain_epilogue(const Node& node) {
  Type y = node.input(Operand::a)->type().without_contents();
  y.dtype = DType::float32;
  y.shape->back() = node.input(Operand::b)->type().dim(1);
  return std::ranges::all_of(
      std::array{Operand::offset, Operand::scale, Operand::bias, Operand::residual},
      [&](Operand::Slot slot) {
        return !node.input(slot) || Operand::is_plain(slot, node.input(slot)->type(), y);
      });
}

Kernel integer_product(const Machine& machine, KernelContext& context) {
  const Node& node = context.node();
  if (!has_plain_weights(node) || !has_plain_epilogue(node)) return {};
  const Tensor& b = *node.input(Operand::b)->constant();
  const int64_t count = element_count(context.output_sizes());
  context.add_flops(2 * static_cast<double>(count) * static_cast<double>(b.sizes()[0]));
  const Tensor* zero =
      node.input(Operand::b_zero) ? node.input(Operand::b_zero)->constant() : nullptr;
  const std::string form =
      str("bytes {} {} {}", b.dtype(), list_text(b.sizes()), zero ? zero->bytes() : "");
  const Memory packed =
      machine.prepared(b, form, [&] { return std::make_shared<PackedBytes>(b, zero); });
  if (packed && count > 0)
    return IntegerProduct(machine, context, std::static_pointer_cast<const PackedBytes>(packed));
  for (size_t slot = 0; slot < node.inputs().size(); ++slot) context.optional_input(slot);
  context.output();
  return [] {};  // It is on paper, or has no rows.
}

}  // namespace

void add_integer_kernels(const Kernels& kernels) {
  kernels.add_for_any_type("MatMulInteger", integer_product);
  kernels.add_for_any_type("FusedIntegerLinear", integer_product);
}

}  // namespace solder::cpu
