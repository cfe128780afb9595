#include <algorithm>
#include <set>

#include "solder/ir/op.h"
#include "solder/passes/training.h"
#include "support/support.h"

namespace solder::test {
namespace {

Tensor nudged(const Tensor& tensor, int64_t index, double by) {
  Tensor copy(tensor.dtype(), tensor.sizes(), std::string(tensor.bytes()));
  copy.set(index, copy.at(index) + by);
  return copy;
}

void expect_finite_differences(const Graph& graph) {
  constexpr double kStep = 1e-6;
  const auto device = make_device("reference");
  const Tensors inputs = generate_inputs(graph);
  Tensors computed = Executor(graph, device).run(inputs);
  computed.erase("y");
  computed.erase("loss");

  Graph forward = graph;
  for (const auto& [name, gradient] : computed) forward.remove_output(name);
  Tensors estimated;
  for (const auto& [name, x] : inputs) {
    if (!is_float(x.dtype())) continue;
    const auto loss = [&](int64_t index, double by) {
      Tensors changed = inputs;
      changed[name] = nudged(x, index, by);
      return Executor(forward, device).run(changed).at("loss").at(0);  // Anew, for the same masks.
    };
    Tensor& slopes = estimated[name + ".grad"] = Tensor(x.dtype(), x.sizes());
    for (int64_t i = 0; i < x.size(); ++i)
      slopes.set(i, (loss(i, kStep) - loss(i, -kStep)) / (2 * kStep));
  }
  EXPECT_TRUE(agree(estimated, computed, {1e-6, 1e-8}));
}

/// Those whose forward op has no kernel on some device, or is of a later opset.
std::vector<Text> rare_op_cases() {
  const std::string zeros = "double[2,4] k = {1, 0, 1, 0, 1, 1, 0, 1}";
  const std::string places = "int64[2,4] i = {1, 0, 0, 1, 1, 0, 0, 0}, " + zeros;
  return {
      {"double[2,4] x", "z = Mul(x, k) y = solder.CumProd(z, a)", "int64 a = {1}, " + zeros},
      {"double[2,4] x", "y = solder.CumProd<exclusive = 1, reverse = 1>(x, a)", "int64 a = {1}"},
      {"double[2,4] x, double[4] m", "h = Hardmax(x) r = Mod<fmod = 1>(x, m) y = Add(h, r)"},
      {"double[2,4] x, double[2,4] u", R"(y = ScatterElements<reduction = "max">(x, i, u))",
       places},
      {"double[2,4] x, double[2,4] u", R"(y = ScatterElements<reduction = "mul">(x, i, u))",
       places},
      {"double[1,2,5,4] x",
       "y = LpPool<kernel_shape = [3, 2], strides = [2, 1], pads = [1, 0, 0, 1], p = 3>(x)"},
      {"double[1,1,4,5] x",
       R"(y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize",
                     extrapolation_value = 3.0>(x, r, "", s))",
       "float[8] r = {0, 0, 0.2, -0.3, 1, 1, 0.9, 1.1}, int64[4] s = {1, 1, 4, 7}"},
      {"double[1,1,4,7] x",
       R"(y = Resize<mode = "cubic", axes = [2, 3], keep_aspect_ratio_policy = "not_larger">
                (x, "", "", s))",
       "int64[2] s = {9, 10}"}};
}

TEST(Gradients, MatchFiniteDifferencesForEveryOp) {
  // Rounding has no slope to measure. That op is held to Linear's gradients instead.
  // The tiled one is held to the gradient of the attention that it replaces.
  // A Recurrence is a part of each recurrent op.
  // The integer layer is float32 alone, so test_integer_ops.py holds it to its formula.
  std::set<std::string> tried = {"FusedIntegerLinearGrad", "Fp8LinearGrad", "TiledAttentionGrad",
                                 "RecurrenceGrad"};
  std::vector<Text> cases = op_cases("double");
  std::ranges::copy(rare_op_cases(), std::back_inserter(cases));
  for (const Text& text : cases) {
    SCOPED_TRACE(text.nodes);
    Graph graph = parse(text);
    if (!add_weighted_loss(graph)) continue;
    for (const Node* node : graph.nodes()) tried.insert(node->op());
    expect_finite_differences(graph);
  }
  for (const std::string& op : default_registry().names(OpDef::kKind)) {
    EXPECT_TRUE(!op.ends_with("Grad") || tried.contains(op)) << op << " has no case";
  }
}

TEST(Gradients, HaveOneGradOpForEachForwardOpAndFlatSums) {
  Graph graph = parse(
      {"float[3] x", "a = Tanh(x) b = Mul(x, a) c = Add(b, x) y = ReduceSum<keepdims = 0>(c)"});
  differentiate(graph, {"y", {"x"}});
  EXPECT_EQ(ops(graph), "Tanh Mul Add ReduceSum ReduceSumGrad AddGrad MulGrad TanhGrad Sum");
  EXPECT_EQ(graph.find("x.grad")->producer()->inputs().size(), 3U);
}

TEST(Gradients, AnOpWithNoneIsAnErrorThatNamesTheNodeAndChangesNothing) {
  Graph graph = parse(
      {"", "[bend] a = Det(w) y = ReduceSum<keepdims = 0>(a)", "float[2,2] w = {1, 2, 3, 4}"});
  const std::string before = to_string(graph);
  EXPECT_TRUE(fails_with("Det node 'bend' has no gradient", [&] { differentiate(graph); }));
  EXPECT_EQ(to_string(graph), before);
}

TEST(Gradients, AnOpWithNoneIsFineOffThePath) {
  Graph graph = parse({"float[2] x", "a = Softsign(x) b = Mul(a, w) y = ReduceSum<keepdims = 0>(b)",
                       "float[2] w = {1, 2}"});
  EXPECT_EQ(differentiate(graph), std::vector<std::string>{"w"});
}

TEST(Parameters, DefaultToTheWeightsThatTheLossDependsOn) {
  const Text text{
      "float[2] x",
      "k = Constant<value = float[2] {1, 2}>() s = Shape(sized) e = Expand(scalar, s) a = Sum(x, "
      "k, e, w) "
      "y = ReduceSum<keepdims = 0>(a) z = Add(x, other)",
      "float[2] w = {1, 2}, float scalar = {3}, float[2] other = {1, 2}, float[2] sized = {0, 0}",
      "y, z"};
  Graph graph = parse(text);
  EXPECT_EQ(differentiate(graph), std::vector<std::string>{"w"});

  graph = parse(text);
  EXPECT_EQ(differentiate(graph, {.parameters = {"o*"}}), std::vector<std::string>{"other"});
  EXPECT_TRUE(Executor(graph, make_device("cpu")).run(generate_inputs(graph)).at("other.grad") ==
              Tensor(DType::float32, {2}));

  graph = parse(text);
  EXPECT_TRUE(fails_with("matches 'nothing*'",
                         [&] { differentiate(graph, {.parameters = {"nothing*"}}); }));
  EXPECT_TRUE(fails_with("not a floating-point scalar", [&] { differentiate(graph, {"z"}); }));
}

}  // namespace
}  // namespace solder::test
