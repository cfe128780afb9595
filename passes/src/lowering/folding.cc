// Computing, as a graph is built, what its constants and sizes decide.
#include "solder/passes/folding.h"

#include <algorithm>

#include "solder/ir/limits.h"
#include "solder/ir/op_geometry.h"
#include "solder/kernels/widening.h"
#include "solder/passes/sequences.h"

namespace solder {
namespace {

bool has_static_results(const Node& node) {
  return std::ranges::all_of(node.outputs(),
                             [](const Value* y) { return !y || y->type().is_static(); });
}

size_t result_bytes(const Node& node) {
  size_t bytes = 0;
  for (const Value* y : node.outputs()) bytes += y ? byte_size(y->dtype(), y->type().sizes()) : 0;
  return bytes;
}

/// A gradient sums along the axes that were broadcast, which may turn out to be none.
bool sums_nothing(const Node& node) {
  const std::optional<Slots> reduced =
      node.is("ReduceSum") ? reduced_axes(signature_of(node)) : std::nullopt;
  return reduced && std::ranges::count(*reduced, true) == 0;
}

/// f(Expand(c)) -> Expand(f(c)), which stays a view where the first would fold to a large constant.
std::optional<Exprs> before_spreading(Builder& builder, const Node& node) {
  const Node* expand =
      node.def()->scalar && node.inputs().size() == 1 ? node.input(0)->producer() : nullptr;
  if (!expand || !expand->is("Expand") || !expand->input(0)->constant()) return std::nullopt;
  const Expr mapped = emit(node.op(), {builder(expand->input(0))}, node.attributes());
  return Exprs{emit("Expand", {mapped, builder(expand->input(1))})};
}

Graph with_inputs(const Graph& general, const std::vector<Type>& types) {
  Graph graph(general.registry());
  for (size_t i = 0; i < types.size(); ++i) graph.add_input(general.inputs()[i]->name(), types[i]);
  return graph;
}

}  // namespace

FoldingBuilder::FoldingBuilder(Graph& graph, size_t most_bytes)
    : builder_(graph, [this](Builder&, const Node& node) { return simplify(node); }),
      most_bytes_(most_bytes),
      is_sized_(std::ranges::all_of(graph.inputs(), &Type::is_static, &Value::type)) {}

std::optional<Exprs> FoldingBuilder::simplify(const Node& node) {
  const bool is_outermost = outermost_ == nullptr;
  if (is_outermost) outermost_ = &node;
  try {
    std::optional<Exprs> results = is_sized_ ? settle_sizes(node) : std::nullopt;
    if (!results && sums_nothing(node)) results = Exprs{builder_(node.input(0))};
    if (!results) results = before_spreading(builder_, node);
    if (!results && has_static_results(node)) results = fold(node);
    if (is_outermost) outermost_ = nullptr;
    return results;
  } catch (const Error& error) {
    if (!is_outermost || std::string_view(error.what()).starts_with(to_string(node))) throw;
    fail("{}: {}", node, error.what());
  }
}

std::optional<Exprs> FoldingBuilder::settle_sizes(const Node& node) {
  for (const size_t slot : node.def()->static_inputs) {
    if (node.input(slot)) known_value(builder_(node.input(slot)));
  }
  if (has_static_results(node)) return std::nullopt;
  if (node.def()->decompose) return decompose(builder_, node);
  if (node.attributes().has(kSettlesSizes))
    fail("a result of type {} is not supported", node.output()->type());
  NodeSpec settled = node.spec();
  settled.attributes.set(kSettlesSizes, 1);
  return builder_.add(std::move(settled));
}

std::optional<Exprs> FoldingBuilder::fold(const Node& node) {
  // A size may depend on a recurrent op, as the durations in a speech model do.
  if (node.def()->is_for_plans && !node.is("Recurrence")) return std::nullopt;
  constexpr size_t kMostSpreadBytes = 1 << 20;
  if (!has_known_operands(node) || (node.output() && node.output()->type().ints()))
    return fold_node(builder_, node);
  const size_t bytes = result_bytes(node);
  if (bytes > most_bytes_) return std::nullopt;
  // A model may fit the memory only while it is packed.
  if (node.is("DequantizeBlocks") && folded_bytes_ + bytes > limits::memory() / 32)
    return std::nullopt;
  const bool spreads =
      node.is("Expand") || (node.def()->is_view && spread_.contains(node.input(0)));
  if (spreads && bytes > kMostSpreadBytes) {
    spread_.insert(node.output());
    return std::nullopt;
  }
  folded_bytes_ += bytes;
  if (folded_bytes_ > limits::memory() / 2)
    fail("its constants take {} bytes, which is more than half of the memory", folded_bytes_);
  std::optional<Exprs> results = fold_spread(node);
  if (results || !node.def()->decompose || !is_pure(node)) return results;
  return should_widen(node) ? in_float32(builder_, node) : decompose(builder_, node);
}

bool FoldingBuilder::has_known_operands(const Node& node) const {
  for (size_t slot = 0; slot < node.inputs().size(); ++slot) {
    const Value* x = node.input(slot);
    if (x && !x->constant() && !spread_.contains(x) &&
        std::ranges::count(node.def()->type_inputs, slot) == 0)
      return false;
  }
  return true;
}

std::optional<Exprs> FoldingBuilder::fold_spread(const Node& node) {
  const auto is_spread = [&](const Value* x) { return spread_.contains(x); };
  if (std::ranges::none_of(node.inputs(), is_spread)) return fold_node(builder_, node);
  NodeSpec spec = node.spec();
  for (Value*& input : spec.inputs) {
    const std::optional<Exprs> folded =
        is_spread(input) ? fold_spread(*input->producer()) : std::nullopt;
    if (folded) input = folded->front().value();
  }
  Node* on_constants = builder_.graph().add_node(std::move(spec));
  std::optional<Exprs> results = fold_node(builder_, *on_constants);
  builder_.graph().erase(on_constants);
  return results;
}

Specialization::Specialization(const Graph& general, const std::vector<Type>& input_types,
                               size_t most_folded_bytes)
    : graph_(with_inputs(general, input_types)), builder_(graph_, most_folded_bytes) {
  copies_.reserve(input_types.size() + 2 * general.node_count());
  for (size_t i = 0; i < input_types.size(); ++i) copies_[general.inputs()[i]] = graph_.inputs()[i];
}

Value* Specialization::copy_of(const Value* value) {
  if (!value) return nullptr;
  Value*& copy = copies_[value];
  if (!copy && !value->constant()) fail("{} has no sizes yet", *value);
  return copy ? copy : copy = graph_.add_literal(*value->constant());
}

std::span<Node* const> Specialization::copy(const Node& node) {
  const size_t before = builder_->added().size();
  NodeSpec spec = node.spec();
  for (Value*& input : spec.inputs) input = copy_of(input);
  const Exprs results = builder_->add(std::move(spec));
  for (const Value* output : node.outputs()) {
    if (output) copies_[output] = results[output->slot()].value();
  }
  return std::span(builder_->added()).subspan(before);
}

}  // namespace solder
