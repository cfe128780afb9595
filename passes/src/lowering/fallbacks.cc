// What becomes of a node that has no kernel: it computes in float32, or it is taken apart.
#include "lowering/sweep.h"
#include "solder/ir/op_geometry.h"
#include "solder/kernels/widening.h"

namespace solder::passes {
namespace {

/// A 16-bit node whose parts are products, or round only once, is better taken apart as it is.
bool needs_float32(const Node& node, bool takes_halves) {
  const OpDef& def = *node.def();
  const bool has_narrow_parts = def.decompose && def.going_forward().precision.decomposes_narrow;
  // A window has kernels only once its channels are last.
  const bool stays_narrow = takes_halves && node.input(0) && is_half(node.input(0)->dtype()) &&
                            (has_narrow_parts || def.going_forward().kind == OpKind::window);
  return should_widen(node) && !stays_narrow;
}

bool has_a_pass_of_its_own(const Node& node) {
  const OpDef& def = *node.def();
  return def.going_forward().kind == OpKind::window || node.is("Gelu") ||
         node.is("SoftmaxCrossEntropyLoss") || node.is("SoftmaxCrossEntropyLossGrad") ||
         def.going_forward().kind == OpKind::attention;
}

}  // namespace

LoweringRule widen(const LoweringTarget& target) {
  return {.name = "widen",
          .summary = "Compute in float32 what has no 16-bit kernel",
          .concerns = [takes_halves = target.takes_halves](
                          const Node& node, bool) { return needs_float32(node, takes_halves); },
          .rewrite = [has_kernel = target.has_kernel](Builder& builder, const Node& node,
                                                      const Node& sized) -> std::optional<Exprs> {
            if (has_kernel(sized)) return std::nullopt;
            return in_float32(builder, node);
          }};
}

LoweringRule decompose_composites(const LoweringTarget& target) {
  return {.name = "decompose",
          .summary = "Replace each op that has no kernel by its decomposition",
          .concerns =
              [takes_halves = target.takes_halves](const Node& node, bool is_new) {
                // These are made only where they can run.
                if (node.is("Formula") || node.is("Ahead")) return false;
                // The other passes have the first say on those.
                if (is_new && (needs_float32(node, takes_halves) || has_a_pass_of_its_own(node)))
                  return false;
                return node.def()->decompose || node.attributes().has(kChannelsLast);
              },
          .rewrite =
              [has_kernel = target.has_kernel, generates = target.regions == Regions::generated](
                  Builder& builder, const Node& node, const Node& sized) -> std::optional<Exprs> {
            if (has_kernel(sized)) return std::nullopt;
            if (node.attributes().has(kChannelsLast)) return with_channels_first(builder, node);
            return generates ? decompose_for_regions(builder, node) : decompose(builder, node);
          }};
}

}  // namespace solder::passes
