// A product's right operand as panels: stretches of `panel_width` columns, each row by row.
#pragma once

#include "machine.h"

namespace solder::cpu {

/// All of a b that is no batch, on all threads.
void pack_whole(const Machine& machine, const Product& p, DType dtype, const void* b,
                float* panels);

/// The panels of a b that is the same on every run.
class ConstantPanels {
 public:
  /// Empty if b has none: it is not constant, or is 16-bit and not in panels already.
  static std::optional<ConstantPanels> of(const Machine& machine, const KernelContext& context,
                                          const Product& p, In b);

  /// Of b's own type.
  const void* get() const { return packed_ ? packed_.get() : b_.get(); }

 private:
  ConstantPanels(In b, Memory packed) : b_(b), packed_(std::move(packed)) {}

  In b_;
  Memory packed_;
};

}  // namespace solder::cpu
