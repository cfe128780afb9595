#pragma once

#include "gpu.h"

namespace solder::cuda {

/// A product of row-major matrices on cuBLASLt, with its descriptors and its algorithm.
///
/// cuBLASLt's epilogues need column-major results. A row-major matrix is its own transpose in
/// column-major order, so the library is asked for yᵀ = bᵀ·aᵀ.
class Gemm {
 public:
  /// What the library does with the result. The bias is added before the GELU, which is tanh's.
  enum class Ending : uint8_t { none, bias, gelu, bias_gelu, sum_a_rows, sum_b_rows };

  /// Sums are in float32. In float8, b must be transposed and a must not, and n and k be multiples
  /// of 16.
  struct Types {
    DType a, b, y;
  };

  /// Empty if the library has no algorithm for it, as on paper it always has. No size may be 0.
  static std::optional<Gemm> plan(const Gpu& gpu, const Product& product, Types types,
                                  Ending ending);
  /// With no ending. Throws if there is no algorithm.
  static Gemm plain(const Gpu& gpu, const Product& product, Types types);

  /// How many calls of the library a batch takes.
  static int64_t calls_for(const Product& product);

  /// y = ending(a·b + addend), where `addend` may be null. `vector` is the bias, or receives the
  /// sum along the depth of the product.
  void operator()(const void* a, const void* b, const void* addend, void* y,
                  const void* vector) const;
  /// For float8 operands, before each call: where the factors are that they are multiplied by.
  void set_scales(const float* of_a, const float* of_b) const;

 private:
  Gemm(const Gpu& gpu, const Product& product, Types types, Ending ending);
  void describe();
  bool choose_algorithm();
  size_t fastest(const std::vector<cublasLtMatmulAlgo_t>& candidates) const;
  Launch cost(bool has_addend) const;

  const Gpu* gpu_;
  Product product_;
  Types types_;
  Ending ending_;
  Loops calls_;    // The part of a batch that one strided call cannot take, in bytes of a, b and y.
  int32_t batch_;  // The part that it can, with these strides in elements.
  int64_t batch_strides_[3] = {};
  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> a_, b_, y_;
  cublasLtMatmulAlgo_t algorithm_{};
};

}  // namespace solder::cuda
