// g(f(x)) -> h(x), where one standard op does the work of both.
#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "builtin.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

Pat slice_of(const Pat& x, const std::string& n) {
  return op("Slice",
            {x, var("starts" + n), var("ends" + n), maybe_var("axes" + n), maybe_var("steps" + n)});
}

/// Only on different axes, where neither moves the other's places.
Rewrite merge_slices(const Match& m) {
  const Expr x = m["x"];
  if (!x.type().shape) return {};
  Ints starts, ends, axes, steps;
  for (const std::string n : {"1", "2"}) {
    const auto append = [&](Ints& all, const std::string& name) {
      const std::optional<Ints> given = m[name + n].type().ints();
      if (given) all.insert(all.end(), given->begin(), given->end());
      return given.has_value();
    };
    const size_t first = starts.size();
    if (!append(starts, "starts") || !append(ends, "ends") ||
        (m["axes" + n] && !append(axes, "axes")) || (m["steps" + n] && !append(steps, "steps")))
      return {};
    while (axes.size() < starts.size()) axes.push_back(static_cast<int64_t>(axes.size() - first));
    steps.resize(starts.size(), 1);
  }
  std::set<int64_t> distinct;
  for (const int64_t axis : axes) distinct.insert(wrap_axis(axis, x.rank()));
  if (distinct.size() < axes.size()) return {};
  return typed_as_root(
      m, emit("Slice", {x, x.ints(starts), x.ints(ends), x.ints(axes), x.ints(steps)}));
}

/// For each axis of an Unsqueeze's result, whether it is new. Empty if that is not known.
std::optional<Slots> new_axes(const Node& node) {
  const Type& y = node.output()->type();
  const std::optional<Ints> axes = node.input(1)->type().ints();
  if (!axes || !y.shape) return std::nullopt;
  Slots is_new(y.dims().size());
  for (const int64_t axis : *axes) is_new[wrap_axis(axis, y.rank())] = true;
  return is_new;
}

Rewrite merge_unsqueezes(const Match& m) {
  const std::optional<Slots> inner = new_axes(m.node("inner"));
  const std::optional<Slots> outer = new_axes(m.root());
  if (!inner || !outer) return {};
  Ints axes;
  auto next = inner->begin();
  for (int64_t axis = 0; axis < std::ssize(*outer); ++axis) {
    if ((*outer)[axis] || *next++) axes.push_back(axis);
  }
  return unsqueeze(m["x"], axes);
}

Rewrite keep_reduced_axes(const Match& m) {
  const Node& reduction = m.node("inner");
  const std::optional<Slots> axes = new_axes(m.root());
  if (!axes || axes != reduced_axes(signature_of(reduction))) return {};
  Attributes attributes = reduction.attributes();
  attributes.set("keepdims", 1);
  return emit(reduction.op(), {m["x"], m["reduced"]}, attributes);
}

Pat bounded(const Pat& x, const std::string& n) {
  const Pat low = scalar("low" + n);
  const Pat high = scalar("high" + n);
  return Relu(x) || op("Max", {x, low}) || op("Max", {low, x}) || op("Min", {x, high}) ||
         op("Min", {high, x}) || op("Clip", {x, maybe_var("low" + n), maybe_var("high" + n)});
}

Rewrite merge_bounds(const Match& m) {
  const Expr x = m["x"];
  if (!is_float(x->dtype())) return {};
  std::array range{-HUGE_VAL, HUGE_VAL};
  bool clips = false;
  for (const auto& [node, n] : {std::pair(&m.node("inner"), "1"), std::pair(&m.root(), "2")}) {
    const auto bound = [&, suffix = n](const std::string& name, double none) {
      return m[name + suffix] ? m[name + suffix]->scalar().value_or(NAN) : none;
    };
    const double low = bound("low", node->is("Relu") ? 0 : -HUGE_VAL);
    const double high = bound("high", HUGE_VAL);
    if (std::isnan(low) || std::isnan(high)) return {};
    for (double& end : range) end = std::min(std::max(end, low), high);
    clips |= node->is("Clip");
  }
  const auto [low, high] = range;
  if (!provably_same(x.type(), m.root().output()->type())) return {};
  // A runtime's Clip makes an infinity finite, even on the side that has no bound.
  if (!clips && high == HUGE_VAL)
    return low == 0 ? emit("Relu", {x}) : emit("Max", {x, x.scalar(low)});
  if (!clips && low == -HUGE_VAL) return emit("Min", {x, x.scalar(high)});
  return emit("Clip", {x, low == -HUGE_VAL ? Expr() : x.scalar(low),
                       high == HUGE_VAL ? Expr() : x.scalar(high)});
}

Rewrite fill_in_type(const Match& m) {
  const Tensor value =
      m.node("inner").attributes().get_or("value", Tensor::of(DType::float32, {1}, {0}));
  const DType to = m.root().output()->dtype();
  constexpr double kLargestExact = 0x1p53;
  const bool is_exact = is_numeric(value.dtype()) && is_numeric(to) && bits(to) >= 8 &&
                        (is_float(value.dtype()) || std::abs(value.at(0)) < kLargestExact) &&
                        round_to(to, value.at(0)) == value.at(0);
  // ConstantOfShape gained the other types in later opsets.
  const bool is_plain = !is_float(to) || bits(to) > 16 || to == DType::float16;
  if (!is_exact || !is_plain) return {};
  return typed_as_root(m, emit("ConstantOfShape", {m["shape"]}, {{"value", value.as(to)}}));
}

/// Concat(a, Concat(b, c), empty) -> Concat(a, b, c). Returns whether it has done so.
bool flatten_concat(Graph& graph, Node& root) {
  if (!root.is("Concat") || !root.output() || !root.output()->type().shape) return false;
  const Type& type = root.output()->type();
  const auto axis_of = [&](const Node& node) {
    return wrap_axis(node.attributes().integer("axis"), type.rank());
  };
  const int64_t axis = axis_of(root);
  std::vector<Node*> matched = {&root};
  Values parts;
  constexpr size_t kMostMerged = 32;  // The driver's checks grow with the square of a match.
  for (Values pending(root.inputs().rbegin(), root.inputs().rend()); !pending.empty();) {
    Value* part = pending.back();
    pending.pop_back();
    Node* inner = part->producer();
    if (inner && inner->is("Concat") && part->uses().size() == 1 && axis_of(*inner) == axis &&
        matched.size() < kMostMerged &&
        parts.size() + pending.size() + inner->inputs().size() <= 8 * kMostMerged) {
      matched.push_back(inner);
      pending.insert(pending.end(), inner->inputs().rbegin(), inner->inputs().rend());
    } else if (!part->type().shape || part->type().dim(axis) != 0) {
      parts.push_back(part);
    }
  }
  if (parts.empty() || parts == root.inputs()) return false;
  const auto propose = [&](Builder& builder) {
    const Expr whole = emit("Concat", builder(parts), root.attributes());
    graph.set_type(whole.value(), type);
    return Rewrite(whole);
  };
  return !try_rewrite(graph, matched, propose, "concats");
}

}  // namespace

Pass merge_pairs() {
  const Pat x = var("x");
  const auto unsqueezed = [](const Pat& p, const char* axes) {
    return op("Unsqueeze", {p, var(axes)});
  };
  const auto reduced = [&](const char* name) {
    return op(name, {x, var("reduced")}).with("keepdims", 0);
  };
  const Pat reduction = reduced("ReduceSum") || reduced("ReduceMean") || reduced("ReduceMax") ||
                        reduced("ReduceMin") || reduced("ReduceProd");
  const Pat filled = op("ConstantOfShape", {var("shape")}).with_any("value");
  Pass pass =
      rule_pass("merge_pairs", "Merge slices, Concats, bounds and other pairs that one op can do",
                {{"slices", slice_of(slice_of(x, "1"), "2"), merge_slices},
                 {"unsqueezes", unsqueezed(unsqueezed(x, "1").as("inner"), "2"), merge_unsqueezes},
                 {"kept_axes", unsqueezed(reduction.as("inner"), "axes"), keep_reduced_axes},
                 {"bounds", bounded(bounded(x, "1").as("inner"), "2"), merge_bounds},
                 {"filled_cast", Cast(filled.as("inner")).with_any("to"), fill_in_type}},
                cleaning_passes());
  pass.run = [rules = pass.run](Graph& graph, PassReport& report) {
    const std::vector<Node*> nodes = graph.nodes();
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node)
      report.rewrites += !(*node)->erased() && flatten_concat(graph, **node);
    if (report.rewrites > 0) infer_types(graph);
    rules(graph, report);
    // A pair whose first result has other readers is no near miss.
    report.declined.clear();
  };
  return pass;
}

}  // namespace solder::passes
