#include <algorithm>

#include "solder/ir/builder.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/op_attributes.h"
#include "solder/kernels/device.h"
#include "solder/passes/serving.h"

namespace solder {
namespace {

bool is_embedding(const Use& use) {
  return use.node && use.node->is("Gather") && use.index == 0 &&
         use.node->attributes().as<attr::Axis>().axis == 0;
}

/// Whether that reader takes its weight as [columns, depth]. Empty if it cannot take panels.
std::optional<bool> reads_transposed(const Use& use, const Registry& registry) {
  const Node* node = use.node;
  if (!node || !node->def() || registry.find<CpuKernel>(node->op())) return std::nullopt;
  if (is_embedding(use)) return true;
  if (!Block::describes(node->op())) return std::nullopt;
  const Block block = Block::of(node->op(), node->attributes());
  for (const Block::Stage& stage : {block.expand, block.project}) {
    if (stage.weight == use.index && !node->input(stage.scalings)) return stage.transposed;
  }
  return std::nullopt;
}

struct Weight {
  Value* value;
  bool is_transposed;
  int64_t depth, columns;
  DType dtype;

  static std::optional<Weight> of(Value* value, const Registry& registry, int64_t width) {
    const Tensor* tensor = value->constant();
    if (!tensor || tensor->sizes().size() != 2 || value->uses().empty() ||
        (tensor->dtype() != DType::float32 && !is_half(tensor->dtype())))
      return std::nullopt;
    const auto reading = [&](const Use& use) { return reads_transposed(use, registry); };
    const std::optional<bool> first = reading(value->uses()[0]);
    const auto agrees = [&](const Use& use) { return reading(use) == first; };
    if (!first || !std::ranges::all_of(value->uses(), agrees)) return std::nullopt;
    const int64_t depth = tensor->sizes()[*first ? 1 : 0],
                  columns = tensor->sizes()[*first ? 0 : 1];
    const bool fills_them = columns % width == 0 || columns > 4 * width;
    if (tensor->size() == 0 || !fills_them) return std::nullopt;
    return Weight{value, *first, depth, columns, tensor->dtype()};
  }

  bool has_product() const { return !std::ranges::all_of(value->uses(), is_embedding); }
  Ints panel_sizes(int64_t width) const { return {(columns + width - 1) / width, depth, width}; }

  /// Of the panel that starts at `left`.
  template <class Bits>
  void pack(int64_t left, int64_t width, Bits* panel) const {
    const auto* x = static_cast<const Bits*>(value->constant()->data());
    const int64_t count = std::min(width, columns - left);
    const auto [down, across] =
        is_transposed ? std::pair(int64_t{1}, depth) : std::pair(columns, int64_t{1});
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < count; ++j) panel[k * width + j] = x[k * down + (left + j) * across];
      std::fill(panel + k * width + count, panel + (k + 1) * width, Bits{});
    }
  }
  void pack_panel(int64_t index, int64_t width, void* panel) const {
    if (is_half(dtype)) return pack(index * width, width, static_cast<uint16_t*>(panel));
    pack(index * width, width, static_cast<uint32_t*>(panel));
  }
};

class Packer {
 public:
  Packer(Graph& graph, int64_t width) : graph_(graph), width_(width) {}

  void run() {
    std::vector<Weight> layers, embeddings;
    size_t bytes = 0;
    for (Value* value : graph_.sources()) {
      const std::optional<Weight> weight = Weight::of(value, graph_.registry(), width_);
      if (!weight) continue;
      (weight->has_product() ? layers : embeddings).push_back(*weight);
      if (weight->has_product()) bytes += byte_size(weight->dtype, weight->panel_sizes(width_));
    }
    block_ = allocate_on_host(bytes);  // One, so that small weights lie in huge pages too.
    for (const Weight& layer : layers) replace(layer, packed_.emplace_back(pack(layer)));
    for (const Weight& embedding : embeddings) {
      const auto tied = std::ranges::find_if(
          packed_, [&](const Value* panels) { return equals(embedding, *panels->constant()); });
      if (tied != packed_.end()) replace(embedding, *tied);
    }
    graph_.release_unused();
  }

 private:
  Value* pack(const Weight& weight) {
    const Ints sizes = weight.panel_sizes(width_);
    const size_t bytes = byte_size(weight.dtype, sizes);
    char* first = static_cast<char*>(block_.get()) + std::exchange(used_, used_ + bytes);
    for (int64_t i = 0; i < sizes[0]; ++i)
      weight.pack_panel(i, width_, first + i * (bytes / sizes[0]));
    return graph_.add_literal({weight.dtype, sizes, std::shared_ptr<char>(block_, first), bytes});
  }

  bool equals(const Weight& weight, const Tensor& panels) const {
    if (panels.dtype() != weight.dtype || panels.sizes() != weight.panel_sizes(width_))
      return false;
    Tensor own(weight.dtype, {weight.depth, width_});
    for (int64_t i = 0; i < panels.sizes()[0]; ++i) {
      weight.pack_panel(i, width_, own.mutable_data());
      if (own.bytes() != panels.bytes().substr(i * own.byte_size(), own.byte_size())) return false;
    }
    return true;
  }

  void replace(const Weight& weight, Value* panels) {
    const Node* whole =
        graph_.add_node({"FromPanels",
                         {panels},
                         {{"columns", weight.columns}, {"transposed", weight.is_transposed}}});
    graph_.replace_all_uses(weight.value, whole->output());
    constexpr size_t kMostHeldTwice = 32 << 20;
    if (used_ < released_ + kMostHeldTwice) return;
    graph_.release_unused();
    released_ = used_;
  }

  Graph& graph_;
  int64_t width_;
  Memory block_;
  size_t used_ = 0, released_ = 0;
  Values packed_;
};

}  // namespace

void store_weights_as_panels(Graph& graph, int64_t width) { Packer(graph, width).run(); }

}  // namespace solder
