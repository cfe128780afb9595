// Takes the fused ops apart again, as far as the target needs.
#include <algorithm>

#include "solder/ir/bodies.h"
#include "solder/ir/gradient.h"
#include "solder/ir/io.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/recurrence.h"
#include "solder/passes/targets.h"
#include "targets/spellings.h"

namespace solder {
namespace {

using namespace passes;

constexpr int kLayerNormOpset = 17;

/// Offers each node to `hook`, and so in turn whatever replaces it.
void expand(Graph& graph, const Builder::Hook& hook) {
  for (Node* node : graph.nodes()) {
    Builder builder(graph, hook);
    // The loops of a recurrent op's gradient become Scans only as its function is saved and
    // inlined.
    const bool is_offered = node->def() && !is_recurrent(node->def()->going_forward());
    const std::optional<Exprs> results = is_offered ? hook(builder, *node) : std::nullopt;
    for (Node* added : builder.added()) graph.place_at(added, *node);
    if (!results) continue;
    for (Value* old : node->outputs()) {
      if (!old) continue;
      Value* value = (*results)[old->slot()].value();
      if (std::ranges::count(builder.added(), value->producer()) > 0 && value->name().empty()) {
        graph.rename(value, old->name());
        graph.set_type(value, old->type());
      }
      graph.replace_all_uses(old, value);
    }
    graph.erase(node);
  }
  remove_dead_code(graph);
  edit_bodies(graph, [&](Graph& body, const std::string&) { expand(body, hook); });
}

bool is_block(const Node& node) { return node.op().starts_with("Fused") || is_grad(node); }

std::optional<Exprs> open_block(Builder& builder, const Node& node, Target target) {
  if (!is_block(node)) return std::nullopt;
  Expr own;
  if (node.is("FusedRotaryEmbedding") && target == Target::ort)
    own = as_runtime_rotary(builder, node);
  if (node.is("FusedAttention") && target == Target::ort) {
    own = as_group_query_attention(builder, node);
    if (!own) own = as_multi_head_attention(builder, node);
  }
  if (node.is("FusedAttention") && !own &&
      builder.graph()
          .registry()
          .at<OpDef>("Attention")
          .is_standard_in(builder.graph().header().opset))
    own = as_standard_attention(builder, node);
  return own ? Exprs{own} : decompose(builder, node);
}

std::optional<Exprs> standardize(Builder& builder, const Node& node, Target target) {
  const OpDef& def = *node.def();
  if (def.is_standard_in(builder.graph().header().opset) ||
      (target == Target::ort && !def.domain.empty()))
    return std::nullopt;
  if (node.is("Linear") && node.input(2) && node.input(0)->type().shape &&
      node.input(0)->type().rank() == 2)
    return Exprs{emit("Gemm", builder(node.inputs()),
                      {{"transB", node.attributes().as<attr::Linear>().transposed}})};
  return decompose(builder, node);
}

void check_foreign_nodes(const Graph& graph, Target target) {
  for (const Node* node : all_nodes(graph)) {
    const std::string& domain = node->foreign().domain;
    if (domain.empty() || domain.starts_with("ai.onnx") ||
        (target == Target::ort && domain == "com.microsoft"))
      continue;
    if (!function_body(graph, *node, std::vector<Type>(node->inputs().size())))
      fail("{} is not an op of that target, and the model has no function for it", *node);
  }
}

}  // namespace

Target target_named(std::string_view name) {
  if (name == "solder") return Target::solder;
  if (name == "onnx") return Target::onnx;
  if (name == "ort") return Target::ort;
  fail("unknown target '{}'; choose from solder, onnx, ort", name);
}

void retarget(Graph& graph, Target target, int opset) {
  Graph::Header& header = graph.header();
  if (opset != 0 && (opset < header.opset || opset > newest_opset()))
    fail("the opset can be from the model's {} up to {}, not {}", header.opset, newest_opset(),
         opset);
  if (target != Target::solder) check_foreign_nodes(graph, target);
  header.opset =
      opset != 0 ? opset : std::max(header.opset, target == Target::ort ? kLayerNormOpset : 0);
  if (target == Target::solder) return;

  expand(graph,
         [&](Builder& builder, const Node& node) { return open_block(builder, node, target); });
  if (target == Target::ort) PassManager({onnxruntime_fusions()}).apply(graph);
  expand(graph,
         [&](Builder& builder, const Node& node) { return standardize(builder, node, target); });
  if (target == Target::ort) PassManager({new_pass("resolve_shapes")}).apply(graph);
  PassManager({new_pass("common_subexpressions"), new_pass("merge_layouts"),
               new_pass("common_subexpressions")})
      .apply(graph);
  header.inlines_functions = true;
}

}  // namespace solder
