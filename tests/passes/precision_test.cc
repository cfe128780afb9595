#include "solder/passes/precision.h"

#include <cmath>

#include "compare.h"
#include "solder/ir/io.h"
#include "solder/passes/targets.h"
#include "solder/passes/training.h"
#include "support/support.h"

namespace solder::test {
namespace {

/// Each op with the element type of its result.
std::string typed_ops(const Graph& graph) {
  std::vector<std::string> words;
  for (const Node* node : graph.nodes()) {
    if (!node->is("Cast")) words.push_back(str("{}:{}", node->op(), bits(node->output()->dtype())));
  }
  return join(words, " ");
}

TEST(MixedPrecision, NarrowsProductsAndWhatFollowsThem) {
  Graph graph = parse({"float[N,2] x",
                       "p = MatMul(x, w) r = Relu(p) q = MatMul(r, w) e = Exp(q) y = Add(e, q)",
                       "float[2,2] w = {0.1, 0.2, 0.3, 0.4}"});
  run_checked(graph, {"mixed_precision"});
  EXPECT_EQ(typed_ops(graph), "MatMul:16 Relu:16 MatMul:16 Exp:32 Add:32");
  EXPECT_EQ(count(graph, "Cast"), 2);
  EXPECT_EQ(graph.find("w")->dtype(), DType::float16);
  EXPECT_EQ(graph.find("r")->dtype(), DType::float16);
  EXPECT_EQ(to_string(graph.find("y")->type()), "float[N,2]");

  const std::string once = structure(graph);
  run_passes(graph, {"mixed_precision"});
  EXPECT_EQ(structure(graph), once);
}

TEST(MixedPrecision, KeepsConstantsThatDoNotFitInFloat32) {
  const auto converted = [](const char* nodes, const char* constant, const char* reason) {
    Graph graph = parse({"float[2,2] x, bool[2,2] c, int64[2,2] i",
                         str("p = MatMul(x, x) {}", nodes), str("float k = {{{}}}", constant)});
    EXPECT_TRUE(contains(run_checked(graph, {"mixed_precision"}), reason));
    return typed_ops(graph);
  };
  EXPECT_EQ(converted("m = Where(c, p, k) s = Softmax(m) y = MatMul(s, x)", "-3.4e38", ""),
            "MatMul:16 Where:32 Softmax:32 MatMul:16");
  EXPECT_EQ(converted("m = Where(c, p, k) s = Softmax(m) y = MatMul(s, x)", "-inf", ""),
            "MatMul:16 Where:32 Softmax:32 MatMul:16");
  EXPECT_EQ(converted("m = Where(c, p, k) b = Add(m, p) y = Softmax(b)", "-10000", ""),
            "MatMul:16 Where:16 Add:32 Softmax:32");
  EXPECT_EQ(converted("z = Sub(p, p) e = Add(z, k) y = Log(e)", "1e-12", ""),
            "MatMul:16 Sub:16 Add:32 Log:32");
  EXPECT_EQ(converted("m = Mul(p, k) y = MatMul(m, x)", "1e6", "'m' could overflow float16"),
            "MatMul:16 Mul:32 MatMul:32");
  EXPECT_EQ(converted("m = Mul(p, k) y = MatMul(m, x)", "1e-9", "'m' could vanish"),
            "MatMul:16 Mul:32 MatMul:32");
  EXPECT_EQ(converted("f = Cast<to = 1>(i) y = MatMul(p, f)", "0", "'f' holds integers"),
            "MatMul:16 MatMul:32");
  EXPECT_EQ(
      converted("f = Cast<to = 1>(i) g = Mul(f, k) y = MatMul(p, g)", "0.5", "'g' holds integers"),
      "Mul:32 MatMul:16 MatMul:32");
  EXPECT_EQ(
      converted("s = Shape(x) t = ConstantOfShape<value = float[1] {1e-9}>(s) y = MatMul(p, t)",
                "0", "'t' could vanish"),
      "Shape:64 ConstantOfShape:32 MatMul:16 MatMul:32");
  for (const char* factor : {"1e6", "1e-9"}) {
    const std::string nodes =
        str("y = solder.FusedLinearResidual<branch_scale = {}>(p, x, , x)", factor);
    EXPECT_EQ(converted(nodes.c_str(), "0", "a factor that does not fit"),
              "MatMul:16 FusedLinearResidual:32");
  }
  EXPECT_EQ(converted("s = solder.FusedLinearResidual(p, p, , x) y = Softmax(s)", "0",
                      "'x' could overflow"),
            "MatMul:16 FusedLinearResidual:32 Softmax:32");
}

TEST(MixedPrecision, KeepsWhatAFullyMaskedRowGives) {
  for (const DType half : {DType::float16, DType::bfloat16}) {
    const Graph original =
        parse({"float[1,1,2,4] q", "y = solder.FusedAttention(q, q, q, m)",
               "float[2,2] m = {0, -3.4028235e38, -3.4028235e38, -3.4028235e38}"});
    Graph graph = original;
    PassManager({mixed_precision(half)}).apply(graph);
    EXPECT_EQ(typed_ops(graph), "FusedAttention:16");
    EXPECT_EQ(verify(original, graph, make_device("reference")).kind, Verdict::Kind::agree);
  }
}

/// Whether that result is computed in neither 16 bits nor FP8.
bool stays_wide(const Graph& graph, const char* name) {
  const Node* node = graph.find(name)->producer();
  return node->output()->dtype() == DType::float32 && !node->is("Cast") && !node->is("Fp8Linear");
}

const char* const kTwoWeights = "float[2,2] v = {1, 0.75, 0.56, 0.42}, float[2,2] w = {1, 2, 3, 4}";

TEST(Conversions, LeaveAllThatGoesIntoAnAngle) {
  for (const char* precision : {"fp16", "bf16", "fp8", "bf16+fp8"}) {
    for (const char* sine : {"s = Sin(b)", "s = Cos(b)", "s = Tan(b)",
                             R"(s = solder.FusedElementwise<steps = "Mul 1,Sin,Add 2">(x, b, p))",
                             R"(s = If(c) <then_branch = t () => (float[2,2] u) { u = Cos(b) },
                        else_branch = e () => (float[2,2] z) { z = Neg(x) }>)"}) {
      Graph graph = parse({"float[2,2] x, bool c",
                           str("a = MatMul(x, v) r = Relu(a) b = MatMul(r, v) p = MatMul(x, w) {} "
                               "y = MatMul(s, w)",
                               sine),
                           kTwoWeights, "y, p"});
      PassManager(precision_passes(precision)).apply(graph);
      for (const char* name : {"a", "r", "b"})
        EXPECT_TRUE(stays_wide(graph, name)) << precision << ", " << sine << ": " << name;
      for (const char* name : {"p", "y"})
        EXPECT_FALSE(stays_wide(graph, name)) << precision << ", " << sine << ": " << name;
    }
  }
}

TEST(Conversions, FollowNoAngleThroughASize) {
  Graph graph =
      parse({"float[N,2] x", "p = MatMul(x, w) n = Shape(p) f = Cast<to = 1>(n) y = Sin(f)",
             kTwoWeights, "y, p"});
  run_passes(graph, {"mixed_precision"});
  EXPECT_FALSE(stays_wide(graph, "p"));
}

TEST(Conversions, LeaveTheGradientsOfAnAngle) {
  for (const char* precision : {"fp16", "bf16", "fp8"}) {
    Graph original = parse({"float[2,2] x",
                            "a = MatMul(x, v) s = Sin(a) y = MatMul(s, w) loss = "
                            "ReduceSum<keepdims = 0>(y)",
                            kTwoWeights, "loss"});
    differentiate(original);
    PassManager(default_passes()).apply(original);
    Graph graph = original;
    PassManager(precision_passes(precision)).apply(graph);
    EXPECT_TRUE(stays_wide(graph, "a")) << precision;
    const Tensors x = {{"x", Tensor::of(DType::float32, {2, 2}, {999.3, 871.7, 640.1, 933.9})}};
    const auto gradient = [&](const Graph& g) {
      return Tensors{{"v.grad", Executor(g, make_device("cpu")).run(x).at("v.grad")}};
    };
    EXPECT_LT(compare(gradient(original), gradient(graph)).relative_l2, 0.05) << precision;
  }
}

TEST(Conversions, LeaveWhatIsQuantized) {
  for (const char* precision : {"fp16", "bf16", "fp8"}) {
    Graph graph =
        parse({"float[2,2] x",
               "first = MatMul(x, w) q = QuantizeLinear(first, k) d = DequantizeLinear(q, k) "
               "a = MatMul(d, w) r = Relu(a) b = MatMul(r, w) bq = QuantizeLinear(b, k) "
               "bd = DequantizeLinear(bq, k) e = Exp(bd) wd = DequantizeLinear(wq, k) "
               "wt = Transpose(wd) c = MatMul(e, wt) y = MatMul(c, w)",
               "float[2,2] w = {1, 2, 3, 4}, float k = {0.1}, int8[2,2] wq = {1, 2, 3, 4}"});
    PassManager(precision_passes(precision)).apply(graph);
    for (const char* name : {"a", "r", "b", "c"})
      EXPECT_TRUE(stays_wide(graph, name)) << precision << ": " << name;
    for (const char* name : {"first", "y"})
      EXPECT_FALSE(stays_wide(graph, name)) << precision << ": " << name;
  }
}

Graph training_graph(const char* factor) {
  Graph graph =
      parse({"float[3,2] x", "y = MatMul(x, w) s = ReduceSum<keepdims = 0>(y) loss = Mul(s, k)",
             str("float[2,2] w = {{1, 2, 3, 4}}, float k = {{{}}}", factor), "loss"});
  differentiate(graph);
  return graph;
}

TEST(LossScaling, SavesGradientsThatFloat16WouldLose) {
  const Graph original = training_graph("1e-8");
  Graph graph = original;
  run_passes(graph, {"mixed_precision"});
  EXPECT_EQ(graph.find("w")->dtype(), DType::float32);
  const auto error = [&] {
    return verify(original, graph, make_device("cpu"), {.tolerance = Tolerance{2e-2, 0, true}})
        .kind;
  };
  EXPECT_EQ(error(), Verdict::Kind::agree);
  graph.store(graph.find("loss_scale.value"), Tensor::scalar(DType::float32, 1));
  EXPECT_EQ(error(), Verdict::Kind::differ);
}

TEST(LossScaling, DoublesAfter200GoodSteps) {
  Graph graph = training_graph("1e-3");
  run_passes(graph, {"mixed_precision"});
  Executor executor(graph, make_device("cpu"), {.carry_state = true});
  executor.set_inputs(generate_inputs(graph));
  for (int step = 1; step <= 400; ++step) {
    executor.step();
    ASSERT_EQ(executor.output("loss_scale.value.next").at(0), 1024 << step / 200) << step;
  }
}

TEST(LossScaling, RefusesGradientsInStandardOps) {
  Graph graph = training_graph("0.5");
  retarget(graph, Target::onnx);
  EXPECT_TRUE(fails_with("has no grad ops", [&] { run_passes(graph, {"mixed_precision"}); }));
}

TEST(Verification, AScaleDoesNotExcuseAWeight) {
  const auto state = [](double weight) {
    return Tensors{{"w.next", Tensor::scalar(DType::float32, weight)},
                   {"w.fp8.input.next", Tensor::scalar(DType::float32, 448)},
                   {"loss_scale.value.next", Tensor::scalar(DType::float32, 1024)}};
  };
  EXPECT_FALSE(agree(state(1), state(2), {2e-2, 0, true}));
}

TEST(Verification, TellsPrecisionsOfOneToleranceApart) {
  Graph fp16 = training_graph("0.5");
  Graph bf16 = fp16;
  PassManager(precision_passes("fp16")).apply(fp16);
  PassManager(precision_passes("bf16")).apply(bf16);
  EXPECT_EQ(verify(bf16, fp16, make_device("cpu")).kind, Verdict::Kind::agree);
}

TEST(Verification, ReportsRelativeErrors) {
  const Difference difference = compare({{"y", Tensor::of(DType::float32, {2}, {3, -4})}},
                                        {{"y", Tensor::of(DType::float32, {2}, {3, -3})}});
  EXPECT_DOUBLE_EQ(difference.relative_l2, 1 / 5.0);
  EXPECT_DOUBLE_EQ(difference.relative_absolute, 1 / 7.0);
}

TEST(Verification, IgnoresAnAdamWStepOnlyWhereItsGradientIsNoise) {
  const auto state = [](double first, double second) {
    return Tensors{{"w.next", Tensor::of(DType::float32, {2}, {first, second})},
                   {"w.adamw.m.next", Tensor::of(DType::float32, {2}, {1e-9, 0.1})}};
  };
  const Roles roles{.backward = {"w.next", "w.adamw.m.next"},
                    .first_moments = {{"w.next", "w.adamw.m.next"}}};
  EXPECT_TRUE(compare(state(1e-3, 1e-3), state(-1e-3, 1e-3), {}, roles).agrees());
  EXPECT_FALSE(compare(state(1e-3, 1e-3), state(1e-3, -1e-3), {}, roles).agrees());
  EXPECT_FALSE(agree(state(1e-3, 1e-3), state(-1e-3, 1e-3))) << "their names alone count";
}

TEST(ScaledTensor, FillsItsTypeAndGivesItsNumbersBack) {
  const Tensor real = Tensor::of(DType::float32, {3}, {0x1p-40, -0x1.8p-38, 0});
  for (const DType dtype : {DType::float16, DType::float8e4m3, DType::float8e5m2}) {
    const ScaledTensor scaled = ScaledTensor::of(real, dtype);
    EXPECT_GT(-scaled.data.at(1), largest(dtype) / 2);
    EXPECT_EQ(scaled.scaling.history, std::vector{0x1.8p-38F});
    EXPECT_EQ(scaled.real(), real);
  }
  EXPECT_EQ(
      ScaledTensor::of(Tensor::of(DType::float32, {2}, {NAN, 1}), DType::float16).scaling.scale, 1);
}

TEST(Fp8Linear, RefusesEachMistakeInItsOwnWords) {
  Graph graph;
  Builder builder(graph);
  const Tensor ones = Tensor::of(DType::float32, {1, 1}, {1});
  const Operand plain{builder(graph.add_initializer("plain", ones))};
  const Operand scaled = Operand::add(builder, "scaled", ScaledTensor::of(ones, DType::float16));
  const Fp8State state = Fp8State::add(builder, "layer");
  EXPECT_TRUE(fails_with("needs an input", [&] { linear({}, plain, {}, state); }));
  EXPECT_TRUE(fails_with("needs a weight", [&] { linear(plain, {}, {}, state); }));
  EXPECT_TRUE(fails_with("input of a linear layer cannot be a scaled tensor",
                         [&] { linear(scaled, plain, {}, state); }));
  EXPECT_TRUE(fails_with("scaled weight needs a scaling state",
                         [&] { linear(plain, scaled, {}, std::nullopt); }));
  graph.add_output("y", linear(plain, scaled, {}, state).value());
  EXPECT_FLOAT_EQ(Executor(graph, make_device("cpu")).run({}).at("y").at(0), 1);
  EXPECT_TRUE(fails_with("state of another layer", [&] { linear(plain, plain, {}, state); }));
  EXPECT_TRUE(fails_with("window of 0", [] { fp8_linear({{.window = 0}}); }));
}

TEST(Fp8Linear, HasTheGradientsOfLinearWhereNothingIsRounded) {
  for (const int transposed : {0, 1}) {
    // Each amax is 7 times a power of two, like each type's largest value.
    Graph graph = parse({"",
                         str("y = solder.Linear<transposed = {}>(x, w, b) p = Mul(y, dy) loss = "
                             "ReduceSum<keepdims = 0>(p)",
                             transposed),
                         "float[3,2] x = {1, -7, 3, 0.5, 2, 5}, float[2,2] w = {3.5, 1, -2, 0.25}, "
                         "float[2] b = {0.1, 0.2}, float[3,2] dy = {14, -1, 2, 3, 0.5, 6}",
                         "y, loss"});
    differentiate(graph, {.parameters = {"x", "w", "b"}});
    const Graph original = graph;
    run_passes(graph, {"fp8_linear"});
    EXPECT_EQ(count(graph, "Fp8LinearGrad"), 1);
    EXPECT_EQ(
        verify(original, graph, make_device("reference"), {.tolerance = Tolerance{0, 0, true}})
            .kind,
        Verdict::Kind::agree);
  }
}

TEST(Fp8Linear, LeavesExcludedLayersAndProductsOfActivations) {
  const Graph original =
      parse({"float[2,2] x", "p = MatMul(x, first) q = MatMul(p, second) y = MatMul(q, x)",
             "float[2,2] first = {1, 2, 3, 4}, float[2,2] second = {4, 3, 2, 1}"});
  Graph graph = original;
  PassManager({fp8_linear({.excluded = {"sec*"}})}).apply(graph);
  EXPECT_EQ(count(graph, "Fp8Linear"), 1);
  EXPECT_TRUE(graph.find("first.fp8.input"));
  EXPECT_EQ(verify(original, graph, make_device("cpu")).kind, Verdict::Kind::agree);
  EXPECT_TRUE(fails_with("matches 'third'",
                         [&] { PassManager({fp8_linear({.excluded = {"third"}})}).apply(graph); }));
}

TEST(Fp8Linear, LeavesPositionsAndTheTypesOfInputs) {
  Graph graph = parse({"int64[2,2] i, float[2,2] x, float[2,2] w = {1, 2, 3, 4}",
                       "f = Cast<to = 1>(i) y = MatMul(f, w) z = MatMul(x, w)", "", "y, z"});
  PassManager({fp8_linear({.float16_master = true})}).apply(graph);
  EXPECT_EQ(graph.find("y")->producer()->op(), "Linear");
  EXPECT_EQ(graph.find("z")->producer()->op(), "Fp8Linear");
  EXPECT_EQ(graph.find("w")->dtype(), DType::float32);
}

TEST(Fp8Linear, ItsStateIsSavedAndRestored) {
  for (const bool float16_master : {false, true}) {
    Graph graph = training_graph("0.5");
    PassManager({fp8_linear({.float16_master = float16_master})}).apply(graph);
    add_optimizer(graph, {Optimizer::Kind::adamw, 0.1});
    EXPECT_EQ(bits(graph.find("w")->dtype()), float16_master ? 16 : 32);
    const Tensors inputs = generate_inputs(graph);
    Executor unbroken(graph, make_device("cpu"), {.carry_state = true});
    const Tensors first = unbroken.run(inputs);
    for (const auto& [state, next] : state_of(graph))
      graph.store(state, first.at(state->name() + ".next"));
    const Scratch folder;
    save_model(graph, folder / "saved.onnx");
    const Tensors second = unbroken.run(inputs);
    EXPECT_LT(second.at("loss").at(0), first.at("loss").at(0));
    EXPECT_EQ(Executor(load_model(folder / "saved.onnx"), make_device("cpu")).run(inputs), second);
  }
}

}  // namespace
}  // namespace solder::test
