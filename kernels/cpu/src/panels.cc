#include "panels.h"

#include <cstring>

#include "solder/ir/fusion.h"
#include "solder/kernels/layout.h"

namespace solder::cpu {
namespace {

/// Reads the weight that a FromPanels node gives.
class PanelReader {
 public:
  PanelReader(KernelContext& context, const Node& node)
      : panels_(context.view_input<char>(*node.input(0))),
        depth_(node.input(0)->type().dim(1).value()),
        width_(node.input(0)->type().dim(2).value()),
        bytes_(bits(node.input(0)->dtype()) / 8),
        sizes_(node.output()->type().sizes()),
        is_transposed_(node.attributes().as<FromPanels>().transposed) {}

  int64_t rows() const { return sizes_[0]; }
  /// Into row `to` of `y`.
  void copy_row(int64_t row, char* y, int64_t to) const {
    for (int64_t i = 0; i < sizes_[1]; ++i) {
      const auto [k, column] = is_transposed_ ? std::pair(i, row) : std::pair(row, i);
      const int64_t at = (column / width_ * depth_ + k) * width_ + column % width_;
      std::memcpy(y + (to * sizes_[1] + i) * bytes_, panels_.get() + at * bytes_, bytes_);
    }
  }

 private:
  Buffer<const char> panels_;
  int64_t depth_, width_, bytes_;
  Ints sizes_;
  bool is_transposed_;
};

Kernel from_panels(const Machine& /*machine*/, KernelContext& context) {
  return [x = PanelReader(context, context.node()), y = context.output<char>()] {
    for (int64_t row = 0; row < x.rows(); ++row) x.copy_row(row, y.get(), row);
  };
}

/// An embedding that is tied to a linear layer reads that layer's panels.
Kernel gather(const Machine& /*machine*/, KernelContext& context) {
  const Node* packed = context.node().input(0)->producer();
  if (!packed || !packed->is("FromPanels") || context.attributes().integer("axis") != 0) return {};
  return [x = PanelReader(context, *packed), y = context.output<char>(), indices = context.input(1),
          dtype = context.input_type(1).dtype, picks = element_count(context.input_sizes(1))] {
    for (int64_t i = 0; i < picks; ++i)
      x.copy_row(checked_index(read_element<int64_t>(indices.get(), dtype, i), x.rows()), y.get(),
                 i);
  };
}

}  // namespace

void pack_whole(const Machine& machine, const Product& p, DType dtype, const void* b,
                float* panels) {
  const int64_t width = machine.vector->panel_width, stride = p.b_row_stride();
  machine.for_ranges((p.n + width - 1) / width, width * p.k,
                     [&](int64_t begin, int64_t end, int64_t) {
                       const int64_t left = begin * width;
                       machine.vector->pack(dtype, b, p.b_transposed ? left * stride : left, stride,
                                            p.b_transposed, p.k, std::min(end * width, p.n) - left,
                                            panels + left * p.k);
                     });
}

std::optional<ConstantPanels> ConstantPanels::of(const Machine& machine,
                                                 const KernelContext& context, const Product& p,
                                                 In b) {
  if (p.b_in_panels) return ConstantPanels(b, nullptr);
  const Tensor* weight = context.constant_in(b);
  if (!weight || is_half(b.dtype()) || p.a_transposed || element_count(p.batch.sizes) != 1)
    return std::nullopt;
  const auto pack = [&] {
    const int64_t width = machine.vector->panel_width;
    Memory memory = allocate_on_host((p.n + width - 1) / width * width * p.k * sizeof(float));
    pack_whole(machine, p, b.dtype(), weight->data(), static_cast<float*>(memory.get()));
    return memory;
  };
  return ConstantPanels(
      b, machine.prepared(*weight, str("panels {} {} {}", p.k, p.n, p.b_transposed), pack));
}

void add_panel_kernels(const Kernels& kernels) {
  kernels.add_for_any_type("FromPanels", from_panels);
  kernels.add_for_any_type("Gather", gather);
}

}  // namespace solder::cpu
