#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "solder/ir/activation.h"
#include "solder/ir/builder.h"

// What the attributes of the fused ops mean, decoded once for decompositions and kernels alike.

namespace solder {

enum class NormPlace : uint8_t { none, pre, post };

/// Which half of a gated stage's columns multiplies the activation of the other.
enum class Gate : uint8_t { none, first, second };

/// From the attributes `activation` and `alpha`.
Activation activation_in(const Attributes& attributes);
Expr activated(Expr x, Activation activation);

/// The fused ops around linear layers are chains of the same stages, each of them optional:
///
///     norm -> expand: linear, activation, gate, dropout -> project: linear, dropout, residual ->
///     norm
///
/// This says which stages a node has and where their operands are, so that one decomposition and
/// one kernel serve them all.
struct Block {
  /// The slot of an operand that the op does not have.
  static constexpr size_t kNone = SIZE_MAX;

  struct Stage {
    size_t weight = kNone;  ///< Input slots.
    size_t bias = kNone;
    bool transposed = false;  ///< The weight is stored [out, in].
    bool drops = false;
    float ratio = 0;
    int64_t stream = 0;
    /// The first of three input slots, for the scalings of x, w and dy. With those, its products
    /// are in FP8.
    size_t scalings = kNone;
    size_t next_scalings = kNone;  ///< The first of two output slots.

    explicit operator bool() const { return weight != kNone; }
  };

  Stage expand;
  Stage project;
  Activation activation;
  Gate gate = Gate::none;
  NormPlace norm = NormPlace::none;
  bool centres = true;  ///< A layer norm does; an RMS norm does not.
  float epsilon = 0;
  float branch_scale = 1;  ///< The sum is branch_scale·branch + residual_scale·residual.
  float residual_scale = 1;

  /// Input slots. The input `x` is slot 0, and may be the residual too.
  size_t residual = kNone;
  size_t scale = kNone;
  size_t shift = kNone;

  /// Slots of the outputs that are saved for the backward pass. The result `y` is slot 0.
  size_t hidden = kNone;  ///< What `expand` gives to `project`.
  size_t slope = kNone;   ///< The derivative of `hidden` by each column of the linear layer.
  size_t mask = kNone;    ///< Of `project`.
  size_t inner = kNone;   ///< The inner side of the norm: a pre-norm's result, a post-norm's input.

  /// Whether the op is FusedFeedForward, a FusedLinear one, Linear or Fp8Linear.
  static bool describes(std::string_view op);
  static Block of(std::string_view op, const Attributes& attributes);
};

/// y = dropout(guard(softmax(scores))) · v, where the scores are scale·q·kᵀ with their biases
/// added, and set to `fill` wherever `keep` is false.
///
/// Each of q, k and v is [batch, heads, length, size], or else [batch, length, heads·size]. With no
/// k and v, q has all three side by side. Several heads of q may share one of k and v.
///
/// With 16-bit operands, a float32 bias or a fill beyond their range makes scores and weights
/// float32.
struct Attention {
  enum Input : uint8_t { q, k, v, bias, second_bias, keep, cover };
  enum Output : uint8_t { y, weights, mask };  ///< `weights` is the softmax, saved for backward.
  /// In a plan it is a TiledAttention, which may take its masks' `cover`. In place of the weights,
  /// that may give each row's greatest score and the logarithm of its softmax's sum.
  enum TiledOutput : uint8_t { statistics = 1 };

  float scale = 1;
  float fill = 0;
  bool fills_last = false;    ///< After the biases are added, not before.
  bool guards_nan = false;    ///< A weight that is NaN counts as 0.
  bool merges_heads = false;  ///< y is [batch, length, heads·size].
  int64_t heads = 0;          ///< Needed only to take an operand of rank 3 apart.
  int64_t kv_heads = 0;
  float ratio = 0;
  int64_t stream = 0;

  static Attention of(const Attributes& attributes);
};

/// The attributes of MaskCover, which are those of its attention.
struct MaskFill {
  float fill = 0;
  bool fills_last = false;
  void each(auto field) {
    field("fill", fill);
    field("fills_last", fills_last);
  }
};

/// FusedRotaryEmbedding: y = x·cos + turned(x)·sin, where `turned` takes each pair (a, b) of the
/// last axis to (-b, a).
struct Rotary {
  bool interleaved = false;  ///< A pair is two neighbours, and not half of the axis apart.
  int64_t heads = 0;  ///< If not 0, x is [batch, length, heads·size], and y has its heads apart.
  void each(auto field) {
    field("interleaved", interleaved);
    field("heads", heads);
  }
};

/// FusedElementwise starts with its first input, and applies one op after another.
struct ChainStep {
  static constexpr size_t kMostSteps = 8;

  std::string op;
  size_t operand = SIZE_MAX;  ///< The input that a binary op takes.
  bool operand_is_left = false;

  bool is_binary() const { return operand != SIZE_MAX; }
  const OpDef& def() const;
  /// Whether a step can be that op with so many inputs. The file format fixes which can.
  static bool takes(std::string_view op, size_t inputs);
};
/// From and to the attribute `steps`, as in "Mul 1,Tanh,0 Sub".
std::vector<ChainStep> chain_steps(const Attributes& attributes);
std::string to_string(const std::vector<ChainStep>& steps);

}  // namespace solder
