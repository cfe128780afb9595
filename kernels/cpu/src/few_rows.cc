// A product of a few rows, as in decoding. Each thread streams an equal share of b, once.
#include "panels.h"

namespace solder::cpu {
namespace {

class FewRowProduct {
 public:
  FewRowProduct(const Machine& machine, KernelContext& context, const Product& p, In a, In b,
                const Outlet& to)
      : machine_(machine),
        p_(p),
        a_(a),
        b_(b),
        to_(to),
        panels_(ConstantPanels::of(machine, context, p, b)),
        width_(machine.vector->panel_width),
        groups_((p.n + width_ - 1) / width_),
        depth_parts_(choose_depth_parts()),
        partials_(context.shared_scratch<float>((depth_parts_ - 1) * p.m * p.n)) {
    context.add_flops(p.flops());
  }

  void operator()() const {
    if (depth_parts_ == 1) {
      return machine_.for_ranges(groups_, width_ * p_.k, [&](int64_t begin, int64_t end, int64_t) {
        const int64_t right = std::min(end * width_, p_.n);
        multiply({begin * width_, right}, {0, p_.k}, to_.y.get());
        finish({begin * width_, right});
      });
    }
    const int64_t size = p_.m * p_.n;
    machine_.for_tasks(depth_parts_, [&](int64_t part, int /*thread*/) {
      multiply({0, p_.n}, {p_.k * part / depth_parts_, p_.k * (part + 1) / depth_parts_},
               part == 0 ? to_.y.get() : partials_.get() + (part - 1) * size);
    });
    for (int64_t part = 1; part < depth_parts_; ++part)
      machine_.vector->accumulate(partials_.get() + (part - 1) * size, size, to_.y.get());
    finish({0, p_.n});
  }

 private:
  struct Range {
    int64_t begin, end;
  };

  /// The threads share out the depth where too few panels would not go evenly round.
  int64_t choose_depth_parts() const {
    const int64_t threads = machine_.parts(p_.k / 64, 64 * p_.n);
    return groups_ % threads != 0 && groups_ < 16 * threads ? threads : 1;
  }

  void multiply(Range columns, Range depth, float* c) const {
    const bool is_transposed = !panels_ && p_.b_transposed;
    const int64_t stride = panels_ ? width_ : p_.b_row_stride();
    const int64_t panel_stride = panels_ ? width_ * p_.k : width_;
    const int64_t first = is_transposed
                              ? columns.begin * stride + depth.begin
                              : columns.begin / width_ * panel_stride + depth.begin * stride;
    const auto* b = static_cast<const char*>(panels_ ? panels_->get() : b_.get());
    machine_.vector->multiply_few({.a = a_.get() + depth.begin,
                                   .a_stride = p_.a_row_stride(),
                                   .b = b + first * bits(b_.dtype()) / 8,
                                   .dtype = b_.dtype(),
                                   .is_transposed = is_transposed,
                                   .b_stride = stride,
                                   .panel_stride = panel_stride,
                                   .c = c + columns.begin,
                                   .c_stride = p_.n,
                                   .rows = p_.m,
                                   .columns = columns.end - columns.begin,
                                   .depth = depth.end - depth.begin});
  }

  void finish(Range columns) const {
    const Epilogue epilogue = addresses_of(to_.epilogue);
    for (int64_t row = 0; row < p_.m && !epilogue.is_empty(); ++row) {
      const int64_t index = row * p_.n + columns.begin;
      float* const y = to_.y.get() + index;
      machine_.vector->finish(epilogue, {index, columns.begin, columns.end - columns.begin}, y, y);
    }
  }

  Machine machine_;
  Product p_;
  In a_, b_;
  Outlet to_;
  std::optional<ConstantPanels> panels_;
  int64_t width_, groups_, depth_parts_;
  Out partials_;
};

}  // namespace

Kernel few_row_product(const Machine& machine, KernelContext& context, const Product& p, In a, In b,
                       const Outlet& to) {
  if (p.m > kStripRows || p.a_transposed || element_count(p.batch.sizes) != 1 || to.column_sums)
    return {};
  return FewRowProduct(machine, context, p, a, b, to);
}

}  // namespace solder::cpu
