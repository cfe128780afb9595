// FusedAttention -> TiledAttention, which stores no scores, and whose gradient computes them again.
#include <algorithm>
#include <array>
#include <map>

#include "lowering/sweep.h"
#include "solder/ir/fused_ops.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

/// Whether nothing but its own gradient, which may be null, needs its weights or its mask.
bool hides_its_weights(const Node& node, const Node* twin) {
  const auto is_twins = [&](const Use& use) { return twin && use.node == twin; };
  for (const size_t slot : {Attention::weights, Attention::mask}) {
    if (node.output(slot) && !std::ranges::all_of(node.output(slot)->uses(), is_twins))
      return false;
    if (twin && twin->input(GradLayout::dy(slot))) return false;
  }
  return !twin || mirrors(*twin, node);
}

class Tiler {
 public:
  Tiler(Graph& graph, AttentionTiling tiling) : graph_(graph), tiling_(tiling) {}

  bool rewrite(Node& node) {
    const std::vector<Node*> twins = twins_of(node);
    Node* twin = twins.empty() ? nullptr : twins[0];
    const DType dtype = node.input(0)->dtype();
    if (!node.output() || twins.size() > 1 || !hides_its_weights(node, twin) ||
        (dtype != DType::float32 && !is_half(dtype)))
      return false;

    NodeSpec spec{"TiledAttention",
                  node.inputs(),
                  node.attributes(),
                  {true, twin && tiling_ == AttentionTiling::squares},
                  node.name()};
    const DType scores = infer_call(*node.def(), signature_of(node))[Attention::weights].dtype;
    if (is_half(scores)) spec.attributes.set(kScoreType, static_cast<int64_t>(scores));
    std::vector<Node*> added;
    spec.inputs.resize(Attention::cover);
    if (tiling_ == AttentionTiling::squares) spec.inputs.push_back(cover_for(node, added));
    Node* tiled = added.emplace_back(graph_.add_node(spec));
    if (twin) {
      spec.inputs.insert(spec.inputs.begin(), {twin->input(0), nullptr, tiled->output(),
                                               tiled->output(Attention::statistics)});
      replace(*twin, {graph_.add_node({"TiledAttentionGrad", spec.inputs, spec.attributes,
                                       twin->spec().outputs, twin->name()})});
    }
    replace(node, added);
    return true;
  }

 private:
  /// Layers with the same masks share one. Null if it has none.
  Value* cover_for(const Node& node, std::vector<Node*>& added) {
    const Values masks = {node.input(Attention::bias), node.input(Attention::second_bias),
                          node.input(Attention::keep)};
    if (std::ranges::none_of(masks, std::identity())) return nullptr;
    const Attention a = Attention::of(node.attributes());
    Node*& cover = covers_[{masks, std::bit_cast<uint32_t>(a.fill), a.fills_last}];
    if (!cover)
      cover = added.emplace_back(
          graph_.add_node({"MaskCover", masks, {{"fill", a.fill}, {"fills_last", a.fills_last}}}));
    return cover->output();
  }

  /// By the last of `added`, whose outputs are in the same slots.
  void replace(Node& old, const std::vector<Node*>& added) {
    for (Node* heir : added) graph_.place_at(heir, old);
    std::vector<std::pair<Value*, Value*>> replaced;
    for (Value* y : old.outputs()) {
      if (!y || y->uses().empty()) continue;
      Value* result = replaced.emplace_back(y, added.back()->output(y->slot())).second;
      graph_.rename(result, y->name());
      graph_.replace_all_uses(y, result);
    }
    graph_.announce({"tile_attention", std::array{&old}, added, replaced});
    graph_.erase(&old);
  }

  Graph& graph_;
  AttentionTiling tiling_;
  std::map<std::tuple<Values, uint32_t, bool>, Node*> covers_;
};

}  // namespace

Pass tile_attention(const LoweringTarget& target) {
  return {.name = "tile_attention",
          .summary = "Store no scores of an attention, and compute them again for its gradient",
          .run =
              [tiling = target.attention](Graph& graph, PassReport& report) {
                Tiler tiler(graph, tiling);
                for (Node* node : graph.nodes()) {
                  if (!node->erased() && node->is("FusedAttention") && tiler.rewrite(*node))
                    ++report.rewrites;
                }
                graph.release_unused();
              },
          .repeats = true};
}

}  // namespace solder::passes
