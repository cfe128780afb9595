// Losses: adding one, and measuring a model by it.
#include "training/loss.h"

#include <algorithm>
#include <numeric>

#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"
#include "solder/passes/training.h"

namespace solder {
namespace {

const Graph::Output& predicted_output(const Graph& graph, const std::string& name) {
  std::vector<std::string> names;
  for (const Graph::Output& output : graph.outputs()) {
    if (name.empty() ? graph.outputs().size() == 1 || output.name == "logits" : output.name == name)
      return output;
    names.push_back(output.name);
  }
  if (name.empty()) fail("name the output that the loss is on: it could be any of {}", join(names));
  fail("the model has no output '{}'; it gives {}", name, join(names));
}

using passes::counted_labels;
using passes::float_total;

/// The last axis, as of a language model, or the second, as of a convolution.
int64_t likeliest_class_axis(const Graph::Output& output, const std::string& labels_name,
                             const Tensor* labels) {
  const Type& type = output.value->type();
  const int64_t last = type.rank() - 1;
  if (last < 2) return last;
  const auto places_without = [&](int64_t axis) {
    Shape places = type.dims();
    places.erase(places.begin() + axis);
    return places;
  };
  // The number of classes is fixed.
  const auto fits = [&](int64_t axis) {
    if (!type.dim(axis).is_static()) return false;
    if (!labels || std::ssize(labels->sizes()) != last) return true;
    const Shape places = places_without(axis);
    return std::ranges::equal(std::span(places).subspan(1), std::span(labels->sizes()).subspan(1),
                              [](const Dim& a, int64_t b) { return !contradict(a, b); });
  };
  if (fits(1) != fits(last)) return fits(1) ? 1 : last;
  const auto may_be_same = [](const Dim& a, const Dim& b) { return !contradict(a, b); };
  if (fits(1) && std::ranges::equal(places_without(1), places_without(last), may_be_same))
    fail("output '{}' is {}, so '{}' fits classes on axis 1 and on axis {}; give --class-axis",
         output.name, type, labels_name, last);
  return last >= 3 ? 1 : last;
}

bool reduces_rows(const Node& node) {
  if (!node.is("ReduceSum") && !node.is("ReduceMean")) return false;
  const std::optional<Slots> axes = reduced_axes(signature_of(node));
  return axes && !axes->empty() && axes->front();
}

/// The node that does away with the batch, behind any casts, constant factors and later reductions.
const Node* reduction_behind(const Value* loss) {
  const Node* node = loss->producer();
  if (!node || !node->def()) return node;
  const bool scales = node->is("Mul") || node->is("Div");
  if (node->def()->is_view || node->is("Identity") || node->is("Cast") || node->is("Neg") ||
      (scales && node->input(1)->constant()))
    return reduction_behind(node->input(0));
  if (scales && node->input(0)->constant()) return reduction_behind(node->input(1));
  const Node* earlier = reduces_rows(*node) ? reduction_behind(node->input(0)) : nullptr;
  return earlier && reduces_rows(*earlier) ? earlier : node;
}

/// The cross-entropy that `loss` is, or is the mean of as `add_loss` spells that.
const Node* cross_entropy_behind(const Value* loss) {
  const Node* node = reduction_behind(loss);
  if (node && node->is("Div")) node = node->input(0)->producer();
  const bool is_one =
      node && node->foreign().domain.empty() &&
      (node->op() == "SoftmaxCrossEntropyLoss" || node->op() == "NegativeLogLikelihoodLoss");
  return is_one ? node : nullptr;
}

}  // namespace

Expr passes::counted_labels(Builder& builder, const Node& cross_entropy) {
  const Expr labels = builder(cross_entropy.input(1));
  const int64_t ignored =
      cross_entropy.attributes().as<attr::CrossEntropy>().ignore_index.value_or(INT32_MIN);
  return emit("Not", {emit("Equal", {labels, labels.scalar(static_cast<double>(ignored))})});
}

Expr passes::float_total(Expr x) {
  return emit("ReduceSum", {cast(x, DType::float32)}, {{"keepdims", 0}});
}

Expr passes::weight_of_labels(Builder& builder, const Node& cross_entropy) {
  const Expr labels = builder(cross_entropy.input(1));
  const Expr counts = counted_labels(builder, cross_entropy);
  const Expr classes = builder(cross_entropy.input(2));
  if (!classes) return float_total(counts);
  const Expr safe = where(counts, labels, labels.scalar(0));
  return float_total(where(counts, emit("Gather", {classes, safe}), classes.scalar(0)));
}

std::optional<AppendedLoss::Kind> loss_kind_named(std::string_view name) {
  if (name == "cross-entropy" || name == "cross_entropy") return AppendedLoss::Kind::cross_entropy;
  if (name == "mse") return AppendedLoss::Kind::mean_squared_error;
  return std::nullopt;
}

std::string add_loss(Graph& graph, const AppendedLoss& loss, const Tensor* given_labels) {
  const Graph::Output output = predicted_output(graph, loss.output);
  const Type type = output.value->type();
  if (!is_float(type.dtype) || !type.shape || type.rank() == 0)
    fail("a loss needs floats with axes, and output '{}' is {}", output.name, type);
  if (graph.find(loss.labels))
    fail("the model has a value '{}' already; give the labels another name", loss.labels);
  std::string name = "loss";
  while (graph.find(name)) name += "_";
  Builder builder(graph);
  const Expr y = builder(output.value);
  if (loss.kind == AppendedLoss::Kind::mean_squared_error) {
    const Expr labels = builder(graph.add_input(loss.labels, type.without_contents()));
    const Expr error = cast(y, DType::float32) - cast(labels, DType::float32);
    graph.add_output(name, emit("ReduceMean", {error * error}, {{"keepdims", 0}}).value());
    return name;
  }
  const int64_t axis =
      loss.class_axis ? *loss.class_axis : likeliest_class_axis(output, loss.labels, given_labels);
  if (axis < -type.rank() || axis >= type.rank())
    fail("output '{}' is {}, so its classes cannot be axis {}", output.name, type, axis);
  Ints order(type.rank());
  std::iota(order.begin(), order.end(), 0);
  const auto classes = order.begin() + wrap_axis(axis, type.rank());
  std::rotate(classes, classes + 1, order.end());
  const Expr by_place = transpose(cast(y, DType::float32), order);
  const Shape places(by_place.type().dims().begin(), by_place.type().dims().end() - 1);
  const Expr labels = builder(graph.add_input(loss.labels, {DType::int64, places}));
  const Expr scores = emit("Flatten", {by_place}, {{"axis", -1}});
  const Expr sum = emit("SoftmaxCrossEntropyLoss", {scores, reshape(labels, {-1})},
                        {{"reduction", "sum"}, {"ignore_index", loss.ignore_index}});
  const Expr count = float_total(counted_labels(builder, *sum->producer()));
  // A batch with no label that counts teaches nothing, where a plain mean would be NaN.
  graph.add_output(name, (sum / emit("Max", {count, count.scalar(1)})).value());
  graph.add_output(name + ".divisor", count.value());
  return name;
}

bool add_accuracy(Graph& graph, const std::string& loss) {
  const Node* node = cross_entropy_behind(graph.find(loss));
  if (!node) return false;
  Builder builder(graph);
  const Expr labels = builder(node->input(1));
  const Expr counted = counted_labels(builder, *node);
  const Expr guess = emit("ArgMax", {builder(node->input(0))}, {{"axis", 1}, {"keepdims", 0}});
  const Expr is_right = emit("Equal", {cast(guess, labels->dtype()), labels});
  graph.add_output(loss + ".correct", float_total(emit("And", {is_right, counted})).value());
  graph.add_output(loss + ".counted", float_total(counted).value());
  return true;
}

std::optional<Labels> labels_of(const Graph& graph, const std::string& loss) {
  const Node* node = cross_entropy_behind(graph.find(loss));
  const Type* scores = node ? &node->input(0)->type() : nullptr;
  if (!scores || !scores->shape || scores->rank() < 2 || !scores->dim(1).is_static())
    return std::nullopt;
  const Value* labels = node->input(1);
  for (const Node* by = labels->producer(); by; by = labels->producer()) {
    if (!by->def() || !(by->def()->is_view || by->is("Identity") || by->is("Cast")))
      return std::nullopt;
    labels = by->input(0);
  }
  Labels result{labels->name(), scores->dim(1).value()};
  result.ignored = node->attributes().as<attr::CrossEntropy>().ignore_index;
  return result;
}

}  // namespace solder
