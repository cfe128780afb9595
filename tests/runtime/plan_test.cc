// The stages of a plan.
#include "blame.h"
#include "solder/ir/op.h"

#include "solder/passes/rule.h"
#include "solder/runtime/optimize.h"
#include "support/devices.h"

namespace solder::test {
namespace {

std::string launched(const StepPlan& plan) {
  std::vector<std::string> names;
  for (const PlannedLaunch& launch : plan.launches) names.push_back(launch.op);
  return join(names);
}

class Views : public OnDevice {
 protected:
  /// The ops that are launched with no regions, once the results are known to be right.
  std::string launches_of(const Text& text) {
    EXPECT_TRUE(matches_reference(text, device));
    EXPECT_TRUE(matches_reference(text, device, unfused()));
    return launched(plan_step(parse(text), *device, {.skipped = {kFuseRegions, "fuse_parts"}}));
  }
};

TEST_P(Views, AreReadInPlaceByProducts) {
  EXPECT_EQ(launches_of({"float[8,12] a, float[16,12] b", "t = Transpose(b) y = MatMul(a, t)"}),
            "MatMul");
  EXPECT_EQ(launches_of({"float[3,8,128] x",
                         "q, k = Split<axis = -1, num_outputs = 2>(x) t = Transpose<perm = "
                         "[0,2,1]>(k) y = MatMul(q, t)"}),
            "MatMul");
}

TEST_P(Views, AreReadInPlaceByMaps) {
  EXPECT_EQ(launches_of({"float[6,4,8] x, float[8] b",
                         "t = Transpose<perm = [1,0,2]>(x) s = Slice(t, one, three) e = Expand(b, "
                         "sizes) y = Add(s, e)",
                         "int64[1] one = {1}, int64[1] three = {3}, int64[3] sizes = {2,6,8}"}),
            "Add");
}

TEST_P(Views, AreCopiedOnceForAllWhoNeedThemDense) {
  EXPECT_EQ(launches_of({"float[5,7] x",
                         "t = Transpose(x) r = Reshape(t, flat) y = Softmax(r) z = Softmax(t)",
                         "int64[1] flat = {35}", "y, z"}),
            "Transpose, Softmax, Softmax");
}

TEST_P(Views, MayBeginAnywhereAndRunBackwards) {
  for (const char* type : {"float", "float16", "int64", "uint8"}) {
    for (const auto& [start, step] : {std::pair(1, 1), {3, 2}, {-1, -1}}) {
      for (const char* reader :
           {"y = Identity(s)", "y = Max(s, s)", "y = Concat<axis = 1>(s, x, s)"}) {
        EXPECT_TRUE(matches_reference(
            {str("{}[9,17] x", type), str("s = Slice(x, start, end, axis, step) {}", reader),
             str("int64[1] start = {{{}}}, int64[1] end = {{{}}}, int64[1] axis = {{1}}, int64[1] "
                 "step = {{{}}}",
                 start, 99 * step, step)},
            device));
      }
    }
  }
}

TEST_P(Views, LetThePartsOfAConcatBeWrittenInPlace) {
  EXPECT_EQ(launches_of({"float[4,64] x",
                         "a = Neg(x) b = Exp(x) c = Concat<axis = 0>(a, b) y = Softmax(c)"}),
            "Neg, Exp, Softmax");
  // An input has its place already, and one result cannot have two.
  EXPECT_EQ(launches_of({"float[4,64] x", "a = Neg(x) y = Concat<axis = 0>(a, x, a)"}),
            "Neg, Concat, Concat");
}

TEST_P(Views, OfAnEmptyResultNeedNoKernel) {
  EXPECT_TRUE(matches_reference(
      {"float[0,2] x", R"(c = solder.FusedElementwise<steps = "Add 0,Mul 0">(x) y = Transpose(c))"},
      device));
}

INSTANTIATE_TEST_SUITE_P(Plan, Views, testing::ValuesIn(fast_devices()),
                         [](const auto& info) { return info.param; });

/// Counts how often the device's passes ask whether it has a kernel.
class CountsQuestions final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;
  Device& on_paper() override {
    ++questions;
    return ForwardingDevice::on_paper();
  }
  int questions = 0;
};

TEST(Plan, RepeatsOnlyTheLastStagesForNewSizes) {
  const Graph graph = parse({"float[N,4] x", "y = Softplus(x)"});
  const auto device = std::make_shared<CountsQuestions>(make_device("cpu"));
  Executor executor(graph, device);
  const auto asks_for = [&](int64_t rows) {
    const Tensors inputs = generate_inputs(graph, {{"x", {rows, 4}}});
    device->questions = 0;
    EXPECT_TRUE(agree(Executor(graph, make_device("reference")).run(inputs), executor.run(inputs)));
    return device->questions > 0;
  };
  EXPECT_TRUE(asks_for(2));
  EXPECT_FALSE(asks_for(3));
  EXPECT_FALSE(asks_for(700));
  EXPECT_TRUE(asks_for(1));  // It broadcasts, which other sizes do not.
}

TEST(Plan, ShowsTheGraphAfterTheDevicesPassesAndCanSkipThem) {
  const Graph graph = parse({"float[N,4] x", "y = Softplus(x)"});
  const auto cpu = make_device("cpu");
  const StepPlan plan = plan_step(graph, *cpu, {.sizes = {{"x", {5, 4}}}});
  EXPECT_EQ(count(plan.lowered, "Softplus"), 0);
  EXPECT_TRUE(contains(to_string(plan.lowered), "float[N,4]"));
  EXPECT_TRUE(fails_with("Softplus", [&] { plan_step(graph, *cpu, {.skipped = {"decompose"}}); }));
}

TEST(Plan, NamesTheNodesThatALaunchStandsFor) {
  Graph graph = parse({"float[8,4] x, float[4,4] w, float[4] b",
                       "p = MatMul(x, w) q = Add(p, b) r = Relu(q) y = Softmax(r)"});
  const StepPlan plan = optimize_and_plan(graph, {}, *make_device("cpu"));
  ASSERT_EQ(plan.launches.size(), 2U);
  EXPECT_EQ(join(plan.launches[0].nodes), "p, q, r");
  EXPECT_EQ(plan.launches[0].launch.kind, Launch::Kind::product);
  EXPECT_EQ(plan.launches[0].launch.flops, 2 * 8 * 4 * 4);
  EXPECT_EQ(plan.launches[0].launch.bytes, 4 * (32 + 16 + 4 + 32));
  EXPECT_EQ(join(plan.launches[1].nodes), "y");
}

TEST(Plan, NamesTheNodeThatWasDecomposedOrInlined) {
  for (const char* node : {"y = Softplus(x)", "y = HardSwish(x)", "y = Flatten(x)"}) {
    const StepPlan plan = plan_step(parse({"float[N,4] x", node}), *make_device("cpu"));
    EXPECT_FALSE(plan.launches.empty());
    for (const PlannedLaunch& launch : plan.launches) EXPECT_EQ(join(launch.nodes), "y");
  }
}

TEST(Plan, LetsAResultTakeThePlaceOfAnInputThatIsDoneWith) {
  const auto arena_for = [](const char* outputs) {
    Graph graph = parse({"float[4,4096] x", "e = Exp(x) y = SoftmaxCrossEntropyLoss(e, t)",
                         "int64[4] t = {1,2,3,4}", outputs});
    add_weighted_loss(graph);
    const Node& gradient = *graph.find("x.grad")->producer()->input(0)->producer();
    graph.add_output("de", gradient.output());
    graph.remove_output("x.grad");
    const Tensors inputs = generate_inputs(graph);
    Executor executor(graph, make_device("cpu"));
    EXPECT_TRUE(agree(Executor(graph, make_device("reference")).run(inputs), executor.run(inputs)));
    return executor.plan_summary().arena_bytes >> 16;
  };
  EXPECT_EQ(arena_for("y"), 1U);
  EXPECT_EQ(arena_for("y, e"), 2U);
}

TEST(Plan, AllocatesNothing) {
  const Graph graph = parse({"float[1000000,1000000] x", "t = Exp(x) y = MatMul(t, t)"});
  EXPECT_GE(plan_step(graph, *make_device("cpu")).peak_bytes(), size_t{12'000'000'000'000});
}

TEST_P(Views, AreReadByAnOpThatIsOnlyDeclared) {
  Registry registry;
  register_builtin_ops(registry);
  register_op(registry, {.name = "Squash",
                         .since = OpDef::kNotStandard,
                         .infer = [](const Signature& call) { return std::vector{call[0]}; },
                         .kind = OpKind::map,
                         .scalar = Scalar::tanh});
  Graph graph(registry);
  Builder builder(graph);
  const Expr x = builder(graph.add_input("x", {DType::float32, Shape{3, 4, 8}}));
  const Expr turned = emit("Transpose", {x}, {{"perm", Ints{1, 0, 2}}});
  graph.add_output("y", emit("Squash", {turned}).value());
  EXPECT_EQ(launched(plan_step(graph, *device)), "Squash");
  const Graph spelled = parse({"float[3,4,8] x", "t = Transpose<perm = [1,0,2]>(x) y = Tanh(t)"});
  const Tensors inputs = generate_inputs(graph);
  EXPECT_TRUE(agree(Executor(spelled, make_device("reference")).run(inputs),
                    Executor(graph, device).run(inputs)));
}

TEST(Plan, VerifiesAndBisectsTheDevicesPasses) {
  const auto cpu = make_device("cpu");
  const Graph graph = parse({"float16[3,4] x", "h = HardSwish(x) y = Softplus(h)"});
  EXPECT_EQ(verify_lowering(graph, *cpu).verdict.kind, Verdict::Kind::agree);

  LoweringTask task = lowering_of(graph, *cpu);
  task.passes.push_back(rule_pass("planted", "",
                                  {{"exp", patterns::op("Exp", {patterns::var("x")}),
                                    [](const Match& m) { return emit("Sigmoid", {m["x"]}); }}}));
  const OptimizeReport report = verify_in_memory(task.graph, {.passes = task.passes});
  ASSERT_TRUE(report.culprit.has_value());
  EXPECT_EQ(report.culprit.value_or(Culprit()).pass, "planted");
}

}  // namespace
}  // namespace solder::test
