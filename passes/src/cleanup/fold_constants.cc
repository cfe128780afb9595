// f(constants) -> constant, where that does not make the file larger.
#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "builtin.h"
#include "solder/ir/gradient.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/small_types.h"
#include "solder/kernels/reference.h"
#include "solder/kernels/widening.h"
#include "solder/passes/folding.h"
#include "training/records.h"

namespace solder {

std::optional<Exprs> fold_node(Builder& builder, const Node& node) {
  std::optional<std::vector<Tensor>> tensors;
  const Value* only = node.outputs().size() == 1 ? node.output() : nullptr;
  if (const std::optional<Ints> known = only ? only->type().ints() : std::nullopt) {
    Tensor& tensor = tensors.emplace().emplace_back(only->dtype(), only->type().sizes());
    for (int64_t i = 0; i < std::ssize(*known); ++i)
      write_element(tensor.mutable_data(), tensor.dtype(), i, (*known)[i]);
  } else {
    tensors = evaluate(node);
  }
  if (!tensors) return std::nullopt;
  Exprs constants(tensors->size());
  for (size_t slot = 0; slot < constants.size(); ++slot) {
    if (node.output(slot)) constants[slot] = builder(builder.graph().add_literal((*tensors)[slot]));
  }
  return constants;
}

namespace passes {
namespace {

bool has_known_result(const Node& node) {
  if (node.outputs().size() == 1 && node.output() && node.output()->type().ints()) return true;
  for (size_t i = 0; i < node.inputs().size(); ++i) {
    const bool is_read = node.input(i) && std::ranges::count(node.def()->type_inputs, i) == 0;
    if (is_read && !node.input(i)->constant()) return false;
  }
  return twins_of(node).empty();
}

constexpr size_t kNodeBytes = 64;  // About what a node itself takes.

std::optional<size_t> result_bytes(const Node& node) {
  size_t bytes = 0;
  for (const Value* output : node.outputs()) {
    if (!output) continue;
    if (!output->type().is_static()) return std::nullopt;
    bytes += byte_size(output->dtype(), output->type().sizes());
  }
  return bytes;
}

/// Whether its readers only take known parts of it, which together are no larger.
bool is_dealt_out(const Value& constant) {
  constexpr size_t kMostReaders = 64;
  if (constant.uses().size() > kMostReaders) return false;
  size_t dealt = 0;
  for (const auto& [node, slot] : constant.uses()) {
    const bool folds = node && node->def() && node->def()->moves_data && slot == 0 &&
                       !node->is_kept() && has_known_result(*node);
    const std::optional<size_t> bytes = folds ? result_bytes(*node) : std::nullopt;
    if (!bytes) return false;
    dealt += *bytes;
  }
  return dealt <= constant.constant()->byte_size();
}

bool keeps_file_small(const Graph& graph, const Node& node) {
  size_t freed = kNodeBytes;
  for (const Value* input : std::set(node.inputs().begin(), node.inputs().end())) {
    const auto is_here = [&](const Use& use) { return use.node == &node; };
    if (input && input->constant() &&
        (std::ranges::all_of(input->uses(), is_here) || is_dealt_out(*input)) &&
        !graph.header().shared_tensors.contains(input->constant()->data()))
      freed += input->constant()->byte_size();
  }
  const std::optional<size_t> stored = result_bytes(node);
  return stored && *stored <= freed;
}

/// Works in a graph of its own, since a composite op folds by way of its decomposition.
std::optional<std::vector<Tensor>> compute(const Node& node, const Registry& registry) {
  Graph scratch(registry);
  Builder builder(scratch, [](Builder& b, const Node& inner) -> std::optional<Exprs> {
    if (std::optional<Exprs> folded = fold_node(b, inner)) return folded;
    if (!inner.def()->decompose) return std::nullopt;
    return should_widen(inner) ? in_float32(b, inner) : decompose(b, inner);
  });
  NodeSpec spec = node.spec();
  for (Value*& input : spec.inputs) {
    if (input)
      input = input->constant() ? scratch.add_literal(*input->constant())
                                : scratch.add_input("", input->type());
  }
  std::vector<Tensor> tensors;
  for (const Expr& result : builder.add(std::move(spec))) {
    if (result && !result->constant()) return std::nullopt;
    tensors.push_back(result ? *result->constant() : Tensor());
  }
  return tensors;
}

bool has_infinite_half(const Tensor& tensor) {
  for (int64_t i = 0; tensor.dtype() == DType::float16 && i < tensor.size(); ++i) {
    if (std::isinf(tensor.at(i))) return true;
  }
  return false;
}

/// The forms whose results depend on the runtime, or on its version.
bool is_disputed(const Node& node) {
  const Attributes& a = node.attributes();
  if (node.is("AveragePool")) return a.as<attr::AveragePool>().count_include_pad;
  if (node.is("Resize")) {
    return a.as<attr::Resize>().mode == "nearest" || !is_float(node.input(0)->dtype()) ||
           a.as<attr::Resize>().coordinate_transformation_mode == "tf_crop_and_resize";
  }
  if (node.is("DFT")) return a.flag("inverse") && a.flag("onesided");
  if (node.is("Cast") || node.is("CastLike"))
    return is_small(node.output()->dtype()) && !is_float8(node.output()->dtype());
  return node.is("Attention") || (node.is("MaxUnpool") && node.input(2));
}

/// Throws if a runtime may give other results than these.
void check_runtimes_agree(const Node& node, const std::vector<Tensor>& results) {
  if (is_disputed(node)) fail("runtimes differ on that form of it");
  const auto was_infinite = [](const Value* x) {
    return x && x->constant() && has_infinite_half(*x->constant());
  };
  if (should_widen(node) && std::ranges::any_of(results, has_infinite_half) &&
      std::ranges::none_of(node.inputs(), was_infinite))
    fail("it overflows float16, but not in a runtime that keeps such values in float32");
}

bool fold(Graph& graph, Node& node) {
  if (node.is_kept() || !is_pure(node) || !node.def()->folds || !has_known_result(node) ||
      !keeps_file_small(graph, node))
    return false;
  const std::optional<std::vector<Tensor>> tensors = compute(node, graph.registry());
  if (!tensors) return false;
  check_runtimes_agree(node, *tensors);
  const bool from_weight = std::ranges::any_of(node.inputs(), [](const Value* input) {
    return input && input->origin() == Origin::initializer && is_float(input->dtype()) &&
           input->type().rank() > 0;
  });
  std::vector<std::pair<Value*, Value*>> replaced;
  for (Value* output : node.outputs()) {
    if (!output) continue;
    const Tensor& tensor = (*tensors)[output->slot()];
    Value* constant = from_weight ? graph.add_initializer("", tensor) : graph.add_literal(tensor);
    graph.rename(constant, output->name());
    if (from_weight && is_float(tensor.dtype())) record_fold(graph, node, constant);
    graph.replace_all_uses(output, constant);
    replaced.emplace_back(output, constant);
  }
  graph.announce({.removed = std::array{&node}, .replaced = replaced});
  graph.erase(&node);
  return true;
}

void fold_all(Graph& graph, PassReport& report) {
  report.rewrites += hoist_from_branches(graph);
  for (bool changed = true; changed;) {
    changed = false;
    report.declined.clear();
    for (Node* node : graph.nodes()) {
      try {
        if (!fold(graph, *node)) continue;
        changed = true;
        ++report.rewrites;
      } catch (const Error& error) {
        report.declined.push_back({"fold_constants", to_string(*node), error.what()});
      }
    }
    if (changed) {
      remove_dead_code(graph);
      infer_types(graph);
    }
  }
}

}  // namespace

Pass fold_constants() {
  return {"fold_constants",
          "Compute what is constant, unless that makes the file larger",
          {"dead_code"},
          fold_all};
}

}  // namespace passes
}  // namespace solder
