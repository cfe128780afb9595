#pragma once

#include <optional>
#include <string>

#include "solder/ir/attributes.h"

// The attributes of the standard ops, with their names in a file and their defaults. Read one with
// `attributes.as<attr::Gemm>()`. Those of the fused ops are in fused_ops.h.

namespace solder::attr {

// Shared by many ops

struct Axis {
  int64_t axis = 0;
  void each(auto field) { field.required("axis", axis); }
};

/// Of any norm.
struct Epsilon {
  float epsilon = 0;
  void each(auto field) { field.required("epsilon", epsilon); }
};

// Element-wise ops

struct Cast {
  int64_t to = 0;
  void each(auto field) { field.required("to", to); }
};

/// Of Cast and CastLike.
struct Rounding {
  bool saturate = true;
  std::string round_mode = "up";
  void each(auto field) {
    field("saturate", saturate);
    field("round_mode", round_mode);
  }
};

struct Mod {
  bool fmod = false;
  void each(auto field) { field("fmod", fmod); }
};

struct BitShift {
  std::string direction;
  void each(auto field) { field.required("direction", direction); }
};

struct Gelu {
  std::string approximate = "none";
  void each(auto field) { field("approximate", approximate); }
};

struct Swish {
  float alpha = 1;
  void each(auto field) { field("alpha", alpha); }
};

struct Dropout {
  int64_t seed = 0;
  void each(auto field) { field.required("seed", seed); }
};

// Products

struct Gemm {
  float alpha = 1;
  float beta = 1;
  bool trans_a = false;
  bool trans_b = false;
  void each(auto field) {
    field("alpha", alpha);
    field("beta", beta);
    field("transA", trans_a);
    field("transB", trans_b);
  }
};

struct Linear {
  bool transposed = false;
  void each(auto field) { field("transposed", transposed); }
};

struct Einsum {
  std::string equation;
  void each(auto field) { field.required("equation", equation); }
};

struct StandardAttention {
  bool is_causal = false;
  int64_t qk_matmul_output_mode = 0;
  float softcap = 0;
  std::optional<float> scale;
  std::optional<int64_t> q_num_heads;
  std::optional<int64_t> kv_num_heads;
  std::optional<int64_t> softmax_precision;
  void each(auto field) {
    field("is_causal", is_causal);
    field("qk_matmul_output_mode", qk_matmul_output_mode);
    field("softcap", softcap);
    field("scale", scale);
    field("q_num_heads", q_num_heads);
    field("kv_num_heads", kv_num_heads);
    field("softmax_precision", softmax_precision);
  }
};

struct MultiHeadAttention {
  int64_t num_heads = 0;
  float scale = 0;
  bool unidirectional = false;
  void each(auto field) {
    field.required("num_heads", num_heads);
    field("scale", scale);
    field("unidirectional", unidirectional);
  }
};

struct RotaryEmbedding {
  bool interleaved = false;
  int64_t num_heads = 0;
  int64_t rotary_embedding_dim = 0;
  void each(auto field) {
    field("interleaved", interleaved);
    field("num_heads", num_heads);
    field("rotary_embedding_dim", rotary_embedding_dim);
  }
};

// Norms, reductions and losses

/// Of an RMS norm too.
struct LayerNorm {
  int64_t axis = -1;
  float epsilon = 1e-5F;
  int64_t stash_type = 1;
  void each(auto field) {
    field("axis", axis);
    field("epsilon", epsilon);
    field("stash_type", stash_type);
  }
};

struct BatchNorm {
  float epsilon = 1e-5F;
  float momentum = 0.9F;
  bool training_mode = false;
  void each(auto field) {
    field("epsilon", epsilon);
    field("momentum", momentum);
    field("training_mode", training_mode);
  }
};

struct GroupNorm {
  int64_t num_groups = 1;
  void each(auto field) { field.required("num_groups", num_groups); }
};

struct LpNorm {
  int64_t axis = -1;
  int64_t p = 2;
  void each(auto field) {
    field("axis", axis);
    field("p", p);
  }
};

struct LocalResponseNorm {
  int64_t size = 0;
  float alpha = 1e-4F;
  float beta = 0.75F;
  float bias = 1;
  void each(auto field) {
    field.required("size", size);
    field("alpha", alpha);
    field("beta", beta);
    field("bias", bias);
  }
};

struct Reduce {
  bool keepdims = true;
  bool noop_with_empty_axes = false;
  void each(auto field) {
    field("keepdims", keepdims);
    field("noop_with_empty_axes", noop_with_empty_axes);
  }
};

/// Of ArgMax and ArgMin.
struct ArgExtremum {
  int64_t axis = 0;
  bool keepdims = true;
  bool select_last_index = false;
  void each(auto field) {
    field("axis", axis);
    field("keepdims", keepdims);
    field("select_last_index", select_last_index);
  }
};

struct TopK {
  int64_t axis = -1;
  bool largest = true;
  bool sorted = true;
  void each(auto field) {
    field("axis", axis);
    field("largest", largest);
    field("sorted", sorted);
  }
};

/// Of CumSum and CumProd.
struct Running {
  bool exclusive = false;
  bool reverse = false;
  void each(auto field) {
    field("exclusive", exclusive);
    field("reverse", reverse);
  }
};

struct CrossEntropy {
  std::string reduction = "mean";
  std::optional<int64_t> ignore_index;
  void each(auto field) {
    field("reduction", reduction);
    field("ignore_index", ignore_index);
  }
};

// Windows, whose sizes are in op_geometry.h

struct Sliding {
  std::string auto_pad = "NOTSET";
  void each(auto field) { field("auto_pad", auto_pad); }
};

struct Convolution {
  int64_t group = 1;
  void each(auto field) { field("group", group); }
};

/// Of FusedConvolution.
struct Bounds {
  std::optional<float> min;
  std::optional<float> max;
  void each(auto field) {
    field("min", min);
    field("max", max);
  }
};

struct Pooling {
  bool ceil_mode = false;
  void each(auto field) { field("ceil_mode", ceil_mode); }
};

struct MaxPool {
  bool storage_order = false;
  void each(auto field) { field("storage_order", storage_order); }
};

struct AveragePool {
  bool count_include_pad = false;
  void each(auto field) { field("count_include_pad", count_include_pad); }
};

struct LpPool {
  int64_t p = 2;
  void each(auto field) { field("p", p); }
};

struct Resize {
  std::string mode = "nearest";
  std::string nearest_mode = "round_prefer_floor";
  std::string coordinate_transformation_mode = "half_pixel";
  std::string keep_aspect_ratio_policy = "stretch";
  bool antialias = false;
  bool exclude_outside = false;
  float cubic_coeff_a = -0.75F;
  float extrapolation_value = 0;
  std::optional<Ints> axes;
  void each(auto field) {
    field("mode", mode);
    field("nearest_mode", nearest_mode);
    field("coordinate_transformation_mode", coordinate_transformation_mode);
    field("keep_aspect_ratio_policy", keep_aspect_ratio_policy);
    field("antialias", antialias);
    field("exclude_outside", exclude_outside);
    field("cubic_coeff_a", cubic_coeff_a);
    field("extrapolation_value", extrapolation_value);
    field("axes", axes);
  }
};

// Shapes and movement

struct Reshape {
  bool allowzero = false;
  void each(auto field) { field("allowzero", allowzero); }
};

struct ShapeOf {
  int64_t start = 0;
  std::optional<int64_t> end;
  void each(auto field) {
    field("start", start);
    field("end", end);
  }
};

struct Transpose {
  std::optional<Ints> perm;
  void each(auto field) { field("perm", perm); }
};

/// Of ConstantOfShape.
struct Fill {
  Tensor value = Tensor(DType::float32, {1});
  void each(auto field) { field("value", value); }
};

struct GatherNd {
  int64_t batch_dims = 0;
  void each(auto field) { field("batch_dims", batch_dims); }
};

struct Scatter {
  std::string reduction = "none";
  void each(auto field) { field("reduction", reduction); }
};

struct Pad {
  std::string mode = "constant";
  void each(auto field) { field("mode", mode); }
};

struct Trilu {
  bool upper = true;
  void each(auto field) { field("upper", upper); }
};

struct EyeLike {
  int64_t k = 0;
  std::optional<int64_t> dtype;
  void each(auto field) {
    field("k", k);
    field("dtype", dtype);
  }
};

/// Of DepthToSpace and SpaceToDepth.
struct Blocks {
  int64_t blocksize = 0;
  std::string mode = "DCR";
  void each(auto field) {
    field.required("blocksize", blocksize);
    field("mode", mode);
  }
};

// Quantizing and training

struct Quantization {
  int64_t axis = 1;
  int64_t block_size = 0;
  int64_t output_dtype = 0;
  void each(auto field) {
    field("axis", axis);
    field("block_size", block_size);
    field("output_dtype", output_dtype);
  }
};

struct QuantizeLinear {
  bool saturate = true;
  int64_t precision = 0;
  void each(auto field) {
    field("saturate", saturate);
    field("precision", precision);
  }
};

struct AdamW {
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0.01F;
  void each(auto field) {
    field("beta1", beta1);
    field("beta2", beta2);
    field("epsilon", epsilon);
    field("weight_decay", weight_decay);
  }
};

struct AllReduce {
  std::string reduction = "mean";
  void each(auto field) { field("reduction", reduction); }
};

}  // namespace solder::attr
