#pragma once

#include <memory>

#include "solder/ir/scale_rule.h"
#include "solder/kernels/epilogue.h"
#include "solder/kernels/layout.h"

// The order of a fused block's steps, forward and backward, is the same on every device. A device
// supplies the steps, which compute in float32 whatever their buffers hold, and gets the kernels.

namespace solder {

using In = Buffer<const float>;
using Out = Buffer<float>;
using EpilogueBuffers = BasicEpilogue<Buffer>;

/// For float32 buffers.
Epilogue addresses_of(const EpilogueBuffers& epilogue);

/// Where a matrix goes: y = epilogue(matrix). With `column_sums`, which receives the sum of each
/// column of y, the epilogue has at most a saved mask, a factor and a scale.
struct Outlet {
  Out y;
  EpilogueBuffers epilogue;
  Out column_sums;
};

/// A layer norm or an RMS norm over the rows of a matrix.
struct RowNorm {
  In scale, shift;
  float epsilon = 0;
  int64_t rows = 0, columns = 0;
  bool centres = true;
};

/// dx = the gradient of norm(x) + addend_scale·addend, where `dx` may be `dy`. Then dx goes on to
/// `then`, whose epilogue has at most a saved mask and a scale, and which has a `y` only if so.
struct NormGradient {
  RowNorm norm;
  In x, dy, addend;
  Out dx, dscale, dshift;
  Outlet then;
  float addend_scale = 1;
};

/// hidden = epilogue(one half of z) ⊙ the other half, where z is [rows, 2·columns]. The epilogue
/// has an activation and may draw a mask. Its `slope`, which may be z, is laid out like z.
struct Gating {
  In z;
  Out hidden;
  EpilogueBuffers epilogue;
  bool gate_is_first = false;
  int64_t rows = 0, columns = 0;
};

/// y = x as float8 holds it with the scale in `state`, which is a `Scaling`. Both are float32.
struct Quantizing {
  In x;
  Out y;
  int64_t count = 0;
  DType dtype = DType::float8e4m3;
  ScaleRule rule{};
  In state;
  Out next_state;  ///< May be absent.
};

class BlockSteps {
 public:
  virtual ~BlockSteps() = default;

  /// Whether the device wants a kernel of these steps for the node. One that takes no norm, no gate
  /// and no FP8 layer need not supply those.
  virtual bool takes(const Node& /*node*/) const { return true; }
  /// If not, only the `b` of a product may be 16-bit, and the device supplies `convert`.
  virtual bool takes_halves() const = 0;
  /// From 16 bits to float32, or back.
  virtual Kernel convert(In /*x*/, Out /*y*/, int64_t /*count*/) const { return {}; }

  virtual Kernel quantize(KernelContext& /*context*/, const Quantizing& /*q*/) const { return {}; }

  /// Whether a product does well to read views of that type, which start so many bytes into their
  /// memory, rather than have them copied for `dense`.
  virtual bool reads_in_place(const Product& p, const Product& dense, DType dtype,
                              std::pair<int64_t, int64_t> offsets) const = 0;
  virtual Kernel product(KernelContext& context, const Product& p, In a, In b,
                         const Outlet& to) const = 0;
  /// `to.y` may be `x`, or absent if only the sums are wanted.
  virtual Kernel pass(KernelContext& context, int64_t rows, int64_t columns, In x,
                      const Outlet& to) const = 0;
  /// `y` may be `x`.
  virtual Kernel norm(const RowNorm& /*norm*/, In /*x*/, Out /*y*/) const { return {}; }
  virtual Kernel norm_gradient(KernelContext& /*context*/, const NormGradient& /*g*/) const {
    return {};
  }

  virtual Kernel gate(const Gating& /*g*/) const { return {}; }
  /// dz = [dh, dh] ⊙ slope, where dh is [rows, columns].
  virtual Kernel gate_gradient(int64_t /*rows*/, int64_t /*columns*/, In /*dh*/, In /*slope*/,
                               Out /*dz*/) const {
    return {};
  }

  /// dw = aᵀ·b, and db sums the columns of whichever of them is dy.
  virtual Kernel weight_and_bias_gradient(KernelContext& context, const Product& p, In a, In b,
                                          Out dw, bool dy_is_a, Out db) const;
};

/// Adds the fused ops, and the unfused ops that are one of their steps, forward and backward.
void add_block_kernels(KernelTable& table, const std::shared_ptr<const BlockSteps>& steps);

}  // namespace solder
