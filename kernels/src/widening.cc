#include "solder/kernels/widening.h"

#include <algorithm>

#include "solder/ir/fused_ops.h"
#include "solder/ir/op_geometry.h"
#include "solder/ir/random_ops.h"

namespace solder {

bool should_widen(const Node& node) {
  return !node.def()->moves_data && !node.is("Cast") && !node.is("CastLike") &&
         !node.is("CastGrad") && !node.is("CastLikeGrad") && !node.is("BitCast") &&
         !draws_numbers(node) && std::ranges::any_of(node.inputs(), [](const Value* x) {
           return x && is_half(x->dtype());
         });
}

Exprs in_float32(Builder& builder, const Node& node) {
  NodeSpec spec = node.spec();
  for (Value*& input : spec.inputs) {
    if (input && is_half(input->dtype())) input = cast(builder(input), DType::float32).value();
  }
  if (node.is("FusedAttention")) {
    const DType scores = infer_call(*node.def(), signature_of(node))[Attention::weights].dtype;
    spec.attributes.set(kScoreType, static_cast<int64_t>(scores));
  }
  Exprs results = builder.add(std::move(spec));
  for (const Value* output : node.outputs()) {
    if (output) results[output->slot()] = cast(results[output->slot()], output->dtype());
  }
  return results;
}

}  // namespace solder
