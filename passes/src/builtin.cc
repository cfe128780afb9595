// The built-in passes, and the registry that holds them.
#include "builtin.h"
#include "solder/passes/precision.h"

namespace solder {
namespace {

Registry& pass_registry() {
  static Registry& registry = []() -> Registry& {
    using namespace passes;
    for (const auto make : {dead_code,
                            fold_constants,
                            identities,
                            inference_dropout,
                            resolve_shapes,
                            merge_layouts,
                            common_subexpressions,
                            raise_linear,
                            raise_gelu,
                            raise_swish,
                            raise_layer_norm,
                            raise_rms_norm,
                            hoist_reshapes,
                            fused_feedforward,
                            fused_attention,
                            merge_projections,
                            fold_batch_norm,
                            fused_convolution,
                            fused_linear_residual_norm,
                            fused_linear_activation,
                            fused_linear_residual,
                            fused_elementwise}) {
      default_registry().add(make());
    }
    default_registry().add(mixed_precision());
    default_registry().add(fp8_linear());
    return default_registry();
  }();
  return registry;
}

}  // namespace

Pass new_pass(std::string_view name) { return pass_registry().at<Pass>(name); }

void register_pass(Pass pass) {
  if (pass.name.empty() || !pass.run) fail("a pass needs a name and something to run");
  pass_registry().add(std::move(pass));
}

std::vector<std::string> pass_names() { return pass_registry().names(Pass::kKind); }

std::vector<Pass> default_passes() {
  std::vector<Pass> list;
  for (const char* name : {"dead_code",
                           "fold_constants",
                           "identities",
                           "inference_dropout",
                           "resolve_shapes",
                           "merge_layouts",
                           "common_subexpressions",
                           "raise_linear",
                           "raise_gelu",
                           "raise_swish",
                           "raise_layer_norm",
                           "raise_rms_norm",
                           "hoist_reshapes",
                           "fused_feedforward",
                           "fused_attention",
                           "merge_projections",
                           "fused_attention",
                           "fold_batch_norm",
                           "fused_convolution",
                           "fused_linear_residual_norm",
                           "fused_linear_activation",
                           "fused_linear_residual",
                           "resolve_shapes",
                           "common_subexpressions",
                           "fold_constants",
                           "fused_elementwise"}) {
    list.push_back(new_pass(name));
  }
  return list;
}

}  // namespace solder
