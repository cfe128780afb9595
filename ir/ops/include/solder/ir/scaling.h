#pragma once

#include <optional>
#include <string>
#include <vector>

#include "solder/ir/builder.h"

// Narrow types hold a tensor times a scale that brings its amax, its largest magnitude, up to the
// largest value of the type.

namespace solder {

/// scale = largest value of the type / greatest amax of the last `window` steps / 2^margin.
struct ScalingRecipe {
  int64_t window = 16;
  int64_t margin = 0;
  bool power_of_two = false;  ///< Rounds the scale down to one.

  /// Throws if a number is out of range.
  void check() const;
  /// From and to the attributes of an op. The window is not among them: it is its state's length.
  static ScalingRecipe of(const Attributes& attributes);
  void write(Attributes& attributes) const;
};

/// In a graph this is one float32 vector, in the order of the members.
///
/// A step uses the scale that earlier steps left. Only while the history is empty does it take one
/// from its own amax. An amax that is zero, infinite or NaN changes nothing.
struct Scaling {
  enum Place : uint8_t { kScale, kInverse, kHistory };

  float scale = 1;
  float inverse_scale = 1;
  std::vector<float> history;  ///< The amax of each step, newest first. Zeros fill it up.

  static Scaling of(const Tensor& state);
  Tensor state() const;
};

/// The numbers `data · inverse_scale`.
struct ScaledTensor {
  Tensor data;
  Scaling scaling;

  /// `dtype` is float16 or a float8. The default recipe loses no bit to the scale itself.
  static ScaledTensor of(const Tensor& real, DType dtype,
                         const ScalingRecipe& recipe = {1, 0, true});
  /// In float32.
  Tensor real() const;
};

/// A value in a graph, which is a scaled tensor if it has a `scaling`.
struct Operand {
  Expr data;
  Expr scaling;

  /// Adds the initializers `name` and `name.scaling`.
  static Operand add(Builder& builder, const std::string& name, const ScaledTensor& tensor);
};

/// What an FP8 linear layer keeps from step to step: the scaling of each operand of its products.
struct Fp8State {
  Expr input, weight, gradient;
  ScalingRecipe recipe;

  /// Adds the inputs `name.fp8.input`, `name.fp8.weight` and `name.fp8.gradient`, with empty
  /// histories for defaults, and raises the opset to one that has float8. One layer may use them.
  static Fp8State add(Builder& builder, const std::string& name, const ScalingRecipe& recipe = {});
};

/// x·w + b, where w is [in, out], or [out, in] if transposed, and b may be absent.
///
/// With a state the product is in FP8, and the graph gains the outputs `<state>.next`; that of the
/// gradient comes with differentiating. Only then may the weight be a scaled tensor.
Expr linear(const Operand& x, const Operand& w, Expr b, const std::optional<Fp8State>& state,
            bool transposed = false);

/// The float32 value that a scaled tensor in a graph stands for. Any other value stands for itself.
Value* unscaled(Value* data);
/// In outputs of `graph`, gives the next value of each scaled weight as float32.
void unscale_weights(const Graph& graph, Tensors& outputs);

}  // namespace solder
