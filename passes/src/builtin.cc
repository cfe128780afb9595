// The built-in passes, and the registry that holds them.
#include "builtin.h"

#include <ranges>

#include "solder/passes/precision.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

Registry& pass_registry() {
  static Registry& registry = []() -> Registry& {
    using namespace passes;
    for (const auto make : {dead_code,
                            inline_functions,
                            fold_constants,
                            inline_branches,
                            unpack_sequences,
                            identities,
                            inference_dropout,
                            resolve_shapes,
                            merge_layouts,
                            merge_pairs,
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
                            fused_rotary,
                            fold_batch_norm,
                            fold_into_convolution,
                            fold_into_linear,
                            fused_convolution,
                            fused_linear_residual_norm,
                            fused_linear_activation,
                            fused_linear_residual,
                            fused_integer_linear,
                            fused_elementwise}) {
      default_registry().add(make());
    }
    default_registry().add(with_options({{"type", "float16"}}, [](const Attributes& options) {
      const std::string& type = options.text("type");
      if (type != "float16" && type != "bfloat16")
        fail("its type is float16 or bfloat16, not '{}'", type);
      return mixed_precision(type == "float16" ? DType::float16 : DType::bfloat16);
    }));
    default_registry().add(with_options(
        {{"window", ScalingRecipe().window},
         {"margin", 0},
         {"power_of_two", 0},
         {"exclude", ""},
         {"float16_master", 0}},
        [](const Attributes& options) {
          Fp8Options fp8{
              {options.integer("window"), options.integer("margin"), options.flag("power_of_two")},
              {},
              options.flag("float16_master")};
          for (const auto glob : std::views::split(options.text("exclude"), ','))
            fp8.excluded.emplace_back(glob.begin(), glob.end());
          return fp8_linear(fp8);
        }));
    default_registry().add(
        with_options({{"loss", ""}, {"bucket_bytes", 25 << 20}}, [](const Attributes& options) {
          return data_parallel(options.text("loss"), options.integer("bucket_bytes"));
        }));
    return default_registry();
  }();
  return registry;
}

}  // namespace

Pass new_pass(std::string_view name, const Attributes& options) {
  const Pass& pass = pass_registry().at<Pass>(name);
  return options == Attributes() ? pass : passes::configured(pass, options);
}

void register_pass(Pass pass) {
  if (pass.name.empty() || !pass.run) fail("a pass needs a name and something to run");
  pass_registry().add(std::move(pass));
}

std::vector<std::string> pass_names() { return pass_registry().names(Pass::kKind); }

std::vector<Pass> default_passes(const std::vector<Pass>& own) {
  std::vector<Pass> list;
  for (const char* name : {"dead_code",
                           "fold_constants",
                           "inline_branches",
                           "unpack_sequences",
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
                           "fused_rotary",
                           "fold_batch_norm",
                           "fold_into_convolution",
                           "fused_convolution",
                           "fused_linear_residual_norm",
                           "fused_linear_activation",
                           "fused_linear_residual",
                           "fused_integer_linear",
                           "fold_into_linear",
                           "merge_pairs",
                           "resolve_shapes",
                           "common_subexpressions",
                           "fold_constants",
                           "fused_elementwise"}) {
    if (name == std::string_view("raise_linear")) list.insert(list.end(), own.begin(), own.end());
    list.emplace_back(new_pass(name)).repeats = true;
  }
  return list;
}

}  // namespace solder
