// Most ops pass an infinity on, as one or as NaN. So a step sums only the 16-bit tensors that go to
// an op which might not, and the total is the alarm. If that is not finite a second graph, the
// locator, computes each op in both widths from the same operands, and counts what only 16 bits
// lose.
#include "solder/runtime/overflow.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "solder/ir/fused_ops.h"
#include "solder/ir/op.h"

namespace solder {
namespace {

using OpNames = std::initializer_list<std::string_view>;
// An operand that is not finite leaves no result finite that depends on it.
const OpNames kTransparent = {"Add",  "Conv", "ConvTranspose", "Dropout",
                              "Gemm", "Mul",  "MatMul",        "LayerNormalization",
                              "Neg",  "Sub",  "Sum",           "RMSNormalization"};
// Their results are finite if their operands are.
const OpNames kNeverOverflow = {"Erf",     "Gelu",    "MaxPool", "Neg",  "Relu",
                                "Sigmoid", "Softmax", "Swish",   "Tanh", "Where"};

bool is_one_of(OpNames names, std::string_view op) { return std::ranges::count(names, op) > 0; }
bool holds_halves(const Value* value) { return value && is_half(value->dtype()); }

bool may_overflow(const Node& node) {
  if (node.is("Cast")) return node.input(0)->dtype() == DType::float32;
  return node.def() && !node.def()->moves_data && !is_one_of(kNeverOverflow, node.op()) &&
         std::ranges::any_of(node.inputs(), holds_halves);
}

bool reads_elements(Use use) {
  return !use.node || !use.node->def() ||
         std::ranges::count(use.node->def()->type_inputs, use.index) == 0;
}

/// Whether the reader could give finite 16-bit numbers for an infinity, or leaves 16 bits.
bool may_hide(Use use) {
  const Node* node = use.node;
  if (!node || !node->def()) return true;
  if (!reads_elements(use)) return false;
  if (node->is("FusedElementwise")) {
    return !std::ranges::all_of(chain_steps(node->attributes()), [](const ChainStep& step) {
      return is_one_of(kTransparent, step.op);
    });
  }
  if (Block::describes(node->op())) {
    const Block block = Block::of(node->op(), node->attributes());
    const bool saturates = node->input(block.project.scalings) != nullptr;
    return use.index != block.residual && (block.expand || saturates);
  }
  return !node->def()->moves_data && !is_one_of(kTransparent, node->op());
}

/// Its name, or if it has none, that of the first tensor that it leads to.
std::string name_ahead(const Graph& graph, const Value* value) {
  while (value->name().empty()) {
    const auto use = std::ranges::find_if(value->uses(), reads_elements);
    if (use == value->uses().end()) break;
    const auto [node, index] = *use;
    if (!node) return graph.outputs()[index].name;
    const auto is_read = [](const Value* y) { return y && !y->uses().empty(); };
    const auto next = std::ranges::find_if(node->outputs(), is_read);
    if (next == node->outputs().end()) break;
    value = *next;
  }
  return value->name();
}

Values converted_results(const Graph& graph, const Node& node, const TensorNames& own) {
  Values results;
  for (Value* y : node.outputs()) {
    if (holds_halves(y) && !own.contains(name_ahead(graph, y))) results.push_back(y);
  }
  return results;
}

/// The tensors in one of which any overflow shows.
Values to_watch(const Graph& graph, const TensorNames& own) {
  Values watched;
  std::unordered_set<const Value*> unwatched;  // They may hold an overflow, and pass it on.
  for (const Node* node : graph.nodes()) {
    const auto is_unwatched = [&](const Value* x) { return unwatched.contains(x); };
    if (!may_overflow(*node) && std::ranges::none_of(node->inputs(), is_unwatched)) continue;
    for (Value* y : converted_results(graph, *node, own)) {
      if (std::ranges::any_of(y->uses(), may_hide)) {
        watched.push_back(y);
      } else {
        unwatched.insert(y);
      }
    }
  }
  return watched;
}

/// Sums `terms(builder)` straight after `anchor`, so that no tensor lives longer for it.
template <class Terms>
Value* total_after(Graph& graph, const Node& anchor, Terms terms) {
  Builder builder(graph);
  const Expr total = emit("ReduceSum", {cast(terms(builder), DType::float32)}, {{"keepdims", 0}});
  for (Node* node : builder.added()) graph.place_at(node, anchor);
  return total.value();
}

/// `y` as its op gives it in float32.
Expr recomputed(Builder& builder, const Value& y) {
  NodeSpec spec = y.producer()->spec();
  if (y.producer()->is("Cast")) return builder(spec.inputs[0]);
  for (Value*& x : spec.inputs) {
    if (holds_halves(x)) x = cast(builder(x), DType::float32).value();
  }
  return builder.add(std::move(spec))[y.slot()];
}

/// 1 for each finite element, and 0 for the others.
Expr finite_ones(Expr x) {
  const Expr size = emit("Abs", {cast(x, DType::float32)});
  return cast(emit("Less", {size, size.scalar(HUGE_VAL)}), DType::float32);
}

/// What the model calls `y`, in either width. Empty if it is new.
std::string name_in_model(const Value& y) {
  if (y.producer()->is("Cast")) return y.producer()->input(0)->name();
  for (const Use& use : y.uses()) {
    if (y.name().empty() && use.node && use.node->is("Cast")) return use.node->output()->name();
  }
  return y.name();
}

std::string complaint_about(const Graph& graph, const Value& y) {
  const std::string name = name_in_model(y);
  return str("{} overflows {}, where float32 does not; use the precision {}", y.dtype(),
             name.empty() ? str("on the way to '{}'", name_ahead(graph, &y)) : str("in '{}'", name),
             y.dtype() == DType::float16 ? "bf16 or fp32" : "fp32");
}

/// Its outputs are named "0", "1" and so on, and each counts the elements behind one complaint.
Graph locator_of(Graph graph, const TensorNames& own, std::vector<std::string>& complaints) {
  complaints.clear();
  Values suspects;
  for (const Node* node : graph.nodes()) {
    for (Value* y : may_overflow(*node) ? converted_results(graph, *node, own) : Values()) {
      suspects.push_back(y);
      complaints.push_back(complaint_about(graph, *y));
    }
  }
  graph.keep_first_outputs(0);
  for (Value* y : suspects) {
    const auto lost = [&](Builder& builder) {
      return emit("Relu", {finite_ones(recomputed(builder, *y)) - finite_ones(builder(y))});
    };
    Value* count = total_after(graph, *y->producer(), lost);
    graph.add_output(std::to_string(graph.outputs().size()), count);
  }
  return graph;
}

bool draws_masks(const Graph& graph) {
  return std::ranges::any_of(graph.nodes(),
                             [](const Node* node) { return node->def() && !is_pure(*node); });
}

}  // namespace

TensorNames half_tensors(const Graph& graph) {
  TensorNames names;
  for (const Node* node : graph.nodes()) {
    for (const Value* y : node->outputs()) {
      if (holds_halves(y)) names.insert(y->name());
    }
  }
  for (const Graph::Output& output : graph.outputs()) {
    if (holds_halves(output.value)) names.insert(output.name);
  }
  return names;
}

OverflowCheck::OverflowCheck(Graph converted, TensorNames own, std::shared_ptr<Device> device,
                             ExecutorOptions options)
    : converted_(std::move(converted)),
      own_(std::move(own)),
      device_(std::move(device)),
      options_(std::move(options)) {
  options_.initial_pool_bytes = 0;
  graph_ = converted_;
  Values totals;
  for (Value* y : to_watch(graph_, own_))
    totals.push_back(total_after(graph_, *y->producer(), [&](Builder& b) { return b(y); }));
  if (totals.empty()) return;
  for (alarm_ = "overflow"; graph_.find(alarm_);) alarm_ += '_';
  graph_.add_output(
      {.name = alarm_, .value = graph_.add_node({"Sum", totals})->output(), .listed = false});
}

void OverflowCheck::after_step(Executor& executor, const Tensors& inputs, const Tensors& lent) {
  const ExecutorOptions of_this_step = options_;
  ++options_.first_step;
  if (alarm_.empty() || std::isfinite(executor.output(alarm_).at(0))) return;
  if (!locator_ || draws_masks(converted_))
    locator_.emplace(locator_of(converted_, own_, complaints_), device_, of_this_step);
  locator_->set_inputs(inputs, lent);
  locator_->step();
  for (size_t i = 0; i < complaints_.size(); ++i) {
    if (locator_->output(std::to_string(i)).at(0) == 0) continue;
    executor.set_inputs(inputs, lent);  // Which withdraws the outputs.
    throw Error(complaints_[i]);
  }
}

}  // namespace solder
