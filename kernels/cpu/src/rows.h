#pragma once

#include "machine.h"

namespace solder::cpu {

/// A layer norm over the rows of a matrix.
struct Norm {
  Buffer<const float> scale;
  float epsilon = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  NormRow row(const float* x, int64_t index) const {
    return {x + index * columns, scale.get(), columns, epsilon};
  }
  /// `y` may be `x`.
  void forward(const Machine& machine, const float* x, const float* shift, float* y) const;
};

/// Its backward pass, a row at a time, so that more can be done to each row while it is in cache.
class NormBackward {
 public:
  NormBackward(const Machine& machine, KernelContext& context, const Norm& norm,
               Buffer<float> dscale, Buffer<float> dshift);

  /// dx = gradient + addend, where `addend` may be null and `dx` may be `dy`.
  /// Then calls `then(row, part)`.
  template <class Then>
  void operator()(const float* x, const float* dy, const float* addend, float* dx,
                  const Then& then) const {
    dscale_.begin();
    dshift_.begin();
    machine_.for_ranges(norm_.rows, norm_.columns, [&](int64_t begin, int64_t end, int64_t part) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t at = row * norm_.columns;
        machine_.vector->layer_norm_grad(norm_.row(x, row), dy + at, addend ? addend + at : nullptr,
                                         dx + at, dscale_.row(part), dshift_.row(part));
        then(row, part);
      }
    });
    dscale_.end(machine_);
    dshift_.end(machine_);
  }
  void operator()(const float* x, const float* dy, const float* addend, float* dx) const {
    (*this)(x, dy, addend, dx, [](int64_t, int64_t) {});
  }

 private:
  Machine machine_;
  Norm norm_;
  ColumnSums dscale_;
  ColumnSums dshift_;
};

}  // namespace solder::cpu
