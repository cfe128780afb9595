// The built-in passes, and the registry that holds them.
#include "builtin.h"

#include <algorithm>

namespace solder {
namespace {

Registry& pass_registry() {
  static Registry& registry = []() -> Registry& {
    using namespace passes;
    for (const auto make :
         {dead_code, fold_constants, identities, inference_dropout, common_subexpressions,
          raise_linear, raise_gelu, raise_layer_norm, fused_feedforward, fused_linear_residual_norm,
          fused_linear_activation}) {
      default_registry().add(make());
    }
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
  for (const char* name :
       {"dead_code", "fold_constants", "identities", "inference_dropout", "common_subexpressions",
        "raise_linear", "raise_gelu", "raise_layer_norm", "fused_feedforward",
        "fused_linear_residual_norm", "fused_linear_activation", "fold_constants"}) {
    list.push_back(new_pass(name));
  }
  return list;
}

Expr passes::with_trailing_shape(Expr x, const Shape& trailing) {
  if (!x.type().shape || x.rank() < std::ssize(trailing)) return {};
  const Shape& shape = x.type().dims();
  if (shape == trailing) return x;
  const auto split = shape.end() - std::ssize(trailing);
  const bool fits = std::all_of(shape.begin(), split, [](const Dim& dim) { return dim == 1; }) &&
                    std::equal(split, shape.end(), trailing.begin());
  const std::optional<Ints> sizes = to_ints(trailing);
  return fits && sizes && element_count(*sizes) > 0 ? emit("Reshape", {x, x.ints(*sizes)}) : Expr();
}

}  // namespace solder
