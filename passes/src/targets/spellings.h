#pragma once

#include "builtin.h"

namespace solder::passes {

/// A FusedAttention as the standard's Attention, or as ONNX Runtime's MultiHeadAttention. Absent
/// where that op would not compute the same.
Expr as_standard_attention(Builder& builder, const Node& node);
Expr as_multi_head_attention(Builder& builder, const Node& node);
/// That op is always causal, and refuses several queries in each row of a batch with a cache. So it
/// is written for one query, where it also appends to the cache, or for a mask that is causal.
Expr as_group_query_attention(Builder& builder, const Node& node);
/// A FusedRotaryEmbedding as ONNX Runtime's, whose tables have one number for each pair.
Expr as_runtime_rotary(Builder& builder, const Node& node);

/// Fuses what is left of the blocks into ONNX Runtime's ops.
Pass onnxruntime_fusions();

}  // namespace solder::passes
