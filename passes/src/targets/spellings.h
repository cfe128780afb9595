#pragma once

#include "builtin.h"

namespace solder::passes {

/// A FusedAttention as the standard's Attention, or as ONNX Runtime's MultiHeadAttention. Absent
/// where that op would not compute the same.
Expr as_standard_attention(Builder& builder, const Node& node);
Expr as_multi_head_attention(Builder& builder, const Node& node);

/// Fuses what is left of the blocks into ONNX Runtime's ops.
Pass onnxruntime_fusions();

}  // namespace solder::passes
