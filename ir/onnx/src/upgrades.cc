// Each change in the spelling or the meaning of a standard op, and how an older node keeps its
// meaning. Where the specification is silent, that is ONNX Runtime's. An op that is not listed has
// only gained types, or attributes and inputs whose absence means what it did before.
#include <algorithm>
#include <cmath>

#include "old_node.h"

namespace solder::proto {
namespace upgrades {
namespace {

using Floats = std::vector<float>;

std::string shape_of(OldNode& node, const std::string& x) { return node.add("Shape", {x}); }

std::string joined(OldNode& node, const OldNode::Inputs& parts) {
  return node.add("Concat", parts, {{"axis", 0}});
}

std::string part_of(OldNode& node, const std::string& list, int64_t start, int64_t end) {
  return node.add("Slice", {list, node.ints({start}), node.ints({end})});
}

std::string float_list(OldNode& node, const Floats& values) {
  return node.constant(
      Tensor::of(DType::float32, {std::ssize(values)}, {values.begin(), values.end()}));
}

/// An attribute's value in the type of input 0.
std::string number(OldNode& node, const char* attribute, float absent) {
  return node.like_input({node.take(attribute, absent)});
}

/// An empty list meant what no list means.
void list_to_input(OldNode& node, const char* attribute, int slot) {
  if (const Ints list = node.take(attribute, Ints()); !list.empty())
    node.set_input(slot, node.ints(list));
}

// Before opset 7

/// Gives input 1 trailing axes of size 1, so that it lines up with input 0 from `axis` on.
void align_at(OldNode& node, int64_t axis) {
  const std::string shape = shape_of(node, node.input(1));
  const std::string ones =
      node.add("ConstantOfShape", {shape_of(node, shape_of(node, node.input(0)))},
               {{"value", Tensor::ints({1})}});
  const std::string covered = node.add("Add", {shape_of(node, shape), node.ints({axis})});
  const std::string rest = node.add("Slice", {ones, covered, node.ints({INT64_MAX})});
  node.set_input(1, node.add("Reshape", {node.input(1), joined(node, {shape, rest})}));
}

void broadcast_from_axis(OldNode& node) {
  const bool broadcasts = node.take<int64_t>("broadcast", 0) != 0;
  if (const auto axis = node.take<int64_t>("axis", -1); broadcasts && axis >= 0)
    align_at(node, axis);
}

void slope_for_each_channel(OldNode& node) { align_at(node, 1); }

void test_mode_only(OldNode& node) {
  if (node.take<int64_t>("is_test", 1) == 0) fail("training (is_test = 0) is not supported");
}

void batch_norm_test_mode(OldNode& node) {
  if (node.proto().output_size() == 1) return test_mode_only(node);
  if (node.take<int64_t>("is_test", 0) != 0) node.keep_outputs(1);
}

void selu_defaults(OldNode& node) {
  node.supply("alpha", 1.6732);
  node.supply("gamma", 1.0507);
}

void upsample_height_and_width(OldNode& node) {
  node.supply("scales",
              Floats{1, 1, node.take("height_scale", 1.0f), node.take("width_scale", 1.0f)});
  const auto mode = node.take<std::string>("mode", "nearest");
  node.supply("mode", mode == "bilinear" ? "linear" : mode);
}

// Opsets 7 to 13

/// With spatial = 0, each element of an example has its own statistics.
void batch_norm_spatial(OldNode& node) {
  const onnx::TensorProto* scale = node.constant_input(1);
  if (node.take<int64_t>("spatial", 1) != 0 || (scale && scale->dims_size() == 1)) return;
  if (node.proto().output_size() > 1) fail("training with spatial = 0 is not supported");
  node.reshape_output(shape_of(node, node.input(0)));
  node.set_input(0, node.add("Flatten", {node.input(0)}));
  for (int slot = 1; slot < node.proto().input_size(); ++slot)
    node.set_input(slot, node.add("Reshape", {node.input(slot), node.ints({-1})}));
}

/// Every operand had a batch axis first, which an outer Scan now runs over.
void scan_over_batch(OldNode& node) {
  if (node.has_input(0)) fail("sequence_lens is not supported");
  if (const auto directions = node.take("directions"))
    node.supply("scan_input_directions", *directions);
  onnx::NodeProto& outer = node.proto();
  outer.mutable_input()->DeleteSubrange(0, 1);
  onnx::GraphProto example;
  example.set_name("example");
  onnx::NodeProto& inner = *example.add_node();
  inner.set_op_type("Scan");
  inner.mutable_attribute()->Swap(outer.mutable_attribute());
  for (int slot = 0; slot < outer.input_size(); ++slot) {
    inner.add_input(node.fresh_name("input"));
    example.add_input()->set_name(inner.input(slot));
  }
  for (int slot = 0; slot < outer.output_size(); ++slot) {
    inner.add_output(node.fresh_name("output"));
    example.add_output()->set_name(inner.output(slot));
  }
  node.supply("num_scan_inputs", outer.input_size());
  onnx::AttributeProto& body = *outer.add_attribute();
  body.set_name("body");
  body.set_type(onnx::AttributeProto::GRAPH);
  *body.mutable_g() = std::move(example);
}

void slice_bounds(OldNode& node) {
  node.set_input(1, node.ints(node.take("starts", Ints())));
  node.set_input(2, node.ints(node.take("ends", Ints())));
  list_to_input(node, "axes", 3);
}

/// Output i reads position i / scale.
void upsample_to_resize(OldNode& node) {
  const std::string scales =
      node.has("scales") ? float_list(node, node.take("scales", Floats())) : node.input(1);
  node.become("Resize", {node.input(0), "", scales});
  node.supply("coordinate_transformation_mode", "asymmetric");
  node.supply("nearest_mode", "floor");
}

/// As Upsample, but the nearest position is rounded up on an axis that shrinks.
void resize_asymmetric(OldNode& node) {
  const auto mode = node.take<std::string>("mode", "nearest");
  node.supply("mode", mode);
  bool shrinks = mode == "nearest";
  bool grows = true;
  if (const onnx::TensorProto* stored = node.constant_input(1); stored && shrinks) {
    onnx::TensorProto copy = *stored;
    const Tensor scales = take_tensor(copy);
    shrinks = grows = false;
    for (int64_t axis = 0; axis < scales.size(); ++axis) {
      shrinks = shrinks || scales.at(axis) < 1;
      grows = grows || scales.at(axis) > 1;
    }
  }
  if (shrinks && grows) {
    const std::string one = float_list(node, {1});
    const std::string shrunk =
        node.add("Resize", {node.input(0), "", node.add("Min", {node.input(1), one})},
                 {{"coordinate_transformation_mode", "asymmetric"}, {"nearest_mode", "ceil"}});
    node.become("Resize", {shrunk, node.add("Max", {node.input(1), one})});
  } else if (shrinks) {
    node.supply("nearest_mode", "ceil");
  }
  upsample_to_resize(node);
}

/// An empty tensor stood for an absent input.
void resize_optional_inputs(OldNode& node) {
  for (int slot = 1; slot < node.proto().input_size(); ++slot) {
    const onnx::TensorProto* given = node.constant_input(slot);
    if (given && std::ranges::count(given->dims(), 0) > 0) node.set_input(slot, "");
  }
}

/// The positions of tf_half_pixel_for_nn lie 0.5 past those of half_pixel. Where no other rounding
/// makes up for that, the name stays: ONNX Runtime knows it in every opset.
void resize_tensorflow_nearest(OldNode& node) {
  if (!node.holds("coordinate_transformation_mode", "tf_half_pixel_for_nn") ||
      (node.has("mode") && !node.holds("mode", "nearest")))
    return;
  auto rounding = node.take<std::string>("nearest_mode", "round_prefer_floor");
  if (rounding == "floor" || rounding == "round_prefer_floor") {
    node.take("coordinate_transformation_mode");
    rounding = rounding == "floor" ? "round_prefer_ceil" : "ceil";
  }
  node.supply("nearest_mode", rounding);
}

void clip_bounds(OldNode& node) {
  if (node.has("min")) node.set_input(1, number(node, "min", 0));
  if (node.has("max")) node.set_input(2, number(node, "max", 0));
}

void pad_operands(OldNode& node) {
  node.set_input(1, node.ints(node.take(node.has("paddings") ? "paddings" : "pads", Ints())));
  if (const float value = node.take("value", 0.0f); value != 0 || std::signbit(value))
    node.set_input(2, node.like_input({value}));
}

/// The mask marked what was dropped, so nothing. It had the input's type before opset 10.
void dropout_operands(OldNode& node) {
  constexpr int kBooleanMask = 10;
  if (node.has("ratio"))
    node.set_input(1, node.constant(Tensor::scalar(DType::float32, node.take("ratio", 0.0f))));
  if (node.is_read(1)) {
    const std::string zero =
        node.opset() < kBooleanMask ? node.like_input({0}) : node.constant({DType::boolean, {}});
    node.hand_over_last_output(node.add("Expand", {zero, shape_of(node, node.input(0))}));
  }
  node.keep_outputs(1);
}

/// The op worked on all axes from `axis` on, so those are merged into the first of them. The rank
/// is kept, since Reshape reads a size of 0 as "the input's size at this place".
void merge_trailing_axes(OldNode& node) {
  const auto axis = node.take<int64_t>("axis", 1);
  node.supply("axis", axis);
  if (axis == -1) return;
  if (axis == INT64_MAX) fail("axis {} is out of range", axis);
  const std::string x = node.input(0);
  const std::string shape = shape_of(node, x);
  const std::string before = part_of(node, shape, 0, axis);
  const std::string rows = node.add("Flatten", {x}, {{"axis", axis}});
  const std::string merged = part_of(node, shape_of(node, rows), 1, 2);
  const std::string after = part_of(node, shape, axis + 1, INT64_MAX);
  const std::string ones = node.add("Min", {after, node.ints({1})});
  node.set_input(0, node.add("Reshape", {x, joined(node, {before, merged, ones})}));
  node.reshape_output(shape);
}

// ONNX Runtime's own ops in the standard domain, which it has only in old opsets

void affine(OldNode& node) {
  const std::string scaled = node.add("Mul", {node.input(0), number(node, "alpha", 1)});
  node.become("Add", {scaled, number(node, "beta", 0)});
}

void image_scaler(OldNode& node) {
  const std::string scaled = node.add("Mul", {node.input(0), number(node, "scale", 1)});
  const Floats bias = node.take("bias", Floats{0});
  node.become("Add",
              {scaled, node.like_input({bias.begin(), bias.end()}, {std::ssize(bias), 1, 1})});
}

/// alpha·op(beta·x)
void scale_around(OldNode& node, const char* op) {
  const std::string inner = node.add("Mul", {node.input(0), number(node, "beta", 1)});
  node.become("Mul", {node.add(op, {inner}), number(node, "alpha", 1)});
}

void crop(OldNode& node) {
  const Ints border = node.take("border", Ints());
  const Ints size = node.take("scale", Ints());
  if (border.size() != 4 || (!size.empty() && size.size() != 2) || std::ranges::min(border) < 0)
    fail("it needs four borders, and two sizes or none");
  const int64_t left = border[0], top = border[1], right = border[2], bottom = border[3];
  const auto short_of_end = [](int64_t margin) { return margin == 0 ? INT64_MAX : -margin; };
  const std::string starts = node.ints({top, left});
  const std::string ends = size.empty() ? node.ints({short_of_end(bottom), short_of_end(right)})
                                        : node.add("Add", {starts, node.ints(size)});
  node.become("Slice", {node.input(0), starts, ends, node.ints({2, 3})});
}

void mean_variance_axes(OldNode& node) {
  const Ints axes =
      node.take<int64_t>("across_channels", 0) != 0 ? Ints{0, 1, 2, 3} : Ints{0, 2, 3};
  if (node.take<int64_t>("normalize_variance", 1) != 0) return node.supply("axes", axes);
  node.become("Sub", {node.input(0), node.add("ReduceMean", {node.input(0)}, {{"axes", axes}})});
}

// After opset 13. These meet nodes that are already in the later spelling, and leave them alone.

/// Further outputs were what asked for training.
void batch_norm_training(OldNode& node) {
  constexpr int kSavedMean = 3, kSavedVariance = 4;
  if (node.proto().output_size() == 1) return;
  if (node.is_read(kSavedMean) || node.is_read(kSavedVariance))
    fail("its saved mean and variance are read, and the op has them no longer");
  node.keep_outputs(kSavedMean);
  while (node.proto().output_size() < kSavedMean)
    node.proto().add_output(node.fresh_name("unread"));
  node.supply("training_mode", 1);
}

void split_evenly(OldNode& node) {
  const onnx::TensorProto* sizes = node.constant_input(1);
  if (sizes && std::ranges::count(sizes->dims(), 0) > 0) node.become("Split", {node.input(0)});
  if (!node.has_input(1)) node.supply("num_outputs", node.proto().output_size());
}

void grid_sample_mode(OldNode& node) {
  const auto mode = node.take<std::string>("mode", "linear");
  node.supply("mode", mode.starts_with("bi") ? mode.substr(2) : mode);
}

void dft_axis(OldNode& node) {
  if (node.has_input(2)) return;
  const auto axis = node.take<int64_t>("axis", 1);
  node.set_input(2, node.constant({DType::int64, {}, std::string(Tensor::ints({axis}).bytes())}));
}

/// With a scale and a shift for each group, it is an instance norm of the groups.
void group_norm_by_group(OldNode& node) {
  const std::string groups =
      node.add("Unsqueeze", {node.take_as_constant("num_groups"), node.ints({0})});
  const std::string grouped =
      node.add("Reshape", {node.input(0), joined(node, {node.ints({0}), groups, node.ints({-1})})});
  node.reshape_output(shape_of(node, node.input(0)));
  node.become("InstanceNormalization", {grouped, node.input(1), node.input(2)});
}

struct Change {
  int opset;  ///< The first that has it.
  std::vector<std::string_view> ops;
  void (*respell)(OldNode&);
  int since = 1;  ///< The first opset with the spelling that it replaces.
  /// Whether ONNX has withdrawn that spelling, so that no file may have it in any opset.
  bool is_withdrawn = false;

  bool applies(std::string_view op, int from, int to) const {
    return since <= from && from < opset && (opset <= to || is_withdrawn) &&
           std::ranges::count(ops, op) > 0;
  }
};

/// A node gets each change of its op, in this order.
const std::vector<Change>& changes() {
  using N = OldNode&;
  static const std::vector<Change> kChanges = {
      {4, {"Concat"}, [](N node) { node.supply("axis", 1); }},
      {5, {"Reshape"}, [](N node) { node.set_input(1, node.ints(node.take("shape", Ints()))); }},
      {6, {"Selu"}, selu_defaults},
      {7,
       {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"},
       broadcast_from_axis},
      {7, {"BatchNormalization"}, batch_norm_test_mode},
      {7, {"Dropout"}, test_mode_only},
      {7, {"Gemm"}, [](N node) { node.take("broadcast"); }},
      {7, {"GRU", "LSTM", "RNN"}, [](N node) { node.take("output_sequence"); }},
      {7, {"PRelu"}, slope_for_each_channel},
      {7, {"Upsample"}, upsample_height_and_width},
      {9, {"BatchNormalization"}, batch_norm_spatial},
      {9, {"MeanVarianceNormalization"}, mean_variance_axes},
      {9, {"Scan"}, scan_over_batch},
      {10, {"Affine"}, affine},
      {10, {"Crop"}, crop},
      {10, {"DynamicSlice"}, [](N node) { node.proto().set_op_type("Slice"); }},
      {10, {"ImageScaler"}, image_scaler},
      {10, {"ParametricSoftplus"}, [](N node) { scale_around(node, "Softplus"); }},
      {10,
       {"Scale"},
       [](N node) { node.become("Mul", {node.input(0), number(node, "scale", 1)}); }},
      {10, {"ScaledTanh"}, [](N node) { scale_around(node, "Tanh"); }},
      {10, {"Slice"}, slice_bounds},
      {10, {"TopK"}, [](N node) { node.set_input(1, node.ints({node.take<int64_t>("k", 0)})); }},
      {10, {"Upsample"}, upsample_to_resize},
      {11, {"Clip"}, clip_bounds},
      {11, {"Pad"}, pad_operands},
      {11, {"Resize"}, resize_asymmetric},
      {11, {"Scatter"}, [](N node) { node.proto().set_op_type("ScatterElements"); }},
      {12, {"Dropout"}, dropout_operands},
      {13, {"Hardmax", "LogSoftmax", "Softmax"}, merge_trailing_axes},
      // ONNX's checker fails on the default.
      {.opset = 13,
       .ops = {"MeanVarianceNormalization"},
       .respell = [](N node) { node.supply("axes", Ints{0, 2, 3}); },
       .since = 9},
      {13, {"ReduceSum", "Squeeze"}, [](N node) { list_to_input(node, "axes", 1); }},
      {13, {"Resize"}, resize_optional_inputs},
      {13, {"Resize"}, resize_tensorflow_nearest},
      {13, {"Split"}, [](N node) { list_to_input(node, "split", 1); }},
      {13, {"Unsqueeze"}, [](N node) { node.set_input(1, node.ints(node.take("axes", Ints()))); }},
      {14, {"BatchNormalization"}, batch_norm_training},
      {16,
       {"RoiAlign"},
       [](N node) { node.supply("coordinate_transformation_mode", "output_half_pixel"); }},
      {18,
       {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
        "ReduceMin", "ReduceProd", "ReduceSumSquare"},
       [](N node) { list_to_input(node, "axes", 1); }},
      {18, {"Split"}, split_evenly},
      {20, {"DFT"}, dft_axis},
      {20, {"GridSample"}, grid_sample_mode},
      {.opset = 21,
       .ops = {"GroupNormalization"},
       .respell = group_norm_by_group,
       .since = 18,
       .is_withdrawn = true},
  };
  return kChanges;
}

}  // namespace
}  // namespace upgrades

bool has_upgrade(const onnx::NodeProto& node, int from, int to) {
  return is_standard_domain(node.domain()) &&
         std::ranges::any_of(upgrades::changes(), [&](const upgrades::Change& change) {
           return change.applies(node.op_type(), from, to);
         });
}

void upgrade(OldNode& node, int to) {
  // A hint about memory, which many ops had.
  if (constexpr int kNoHints = 6; node.opset() < kNoHints) node.take("consumed_inputs");
  const std::string op = node.proto().op_type();
  for (const upgrades::Change& change : upgrades::changes()) {
    if (change.applies(op, node.opset(), to)) change.respell(node);
  }
}

}  // namespace solder::proto
