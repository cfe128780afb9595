// What regions compute, and how they grow.
#include "random_region.h"
#include "solder/passes/precision.h"
#include "solder/passes/training.h"
#include "solder/runtime/plan.h"
#include "support/devices.h"

namespace solder::test {
namespace {

uint64_t number_in(const char* variable, uint64_t otherwise) {
  const char* text = std::getenv(variable);
  return text ? std::stoull(text) : otherwise;
}

testing::AssertionResult is_within(const Tensor& right, const Tensor& got, double allowed) {
  if (got.sizes() != right.sizes() || got.dtype() != right.dtype())
    return testing::AssertionFailure() << "it is " << to_string(Type::of(got));
  for (int64_t i = 0; i < right.size(); ++i) {
    if (!(std::abs(got.at(i) - right.at(i)) <= allowed))
      return testing::AssertionFailure()
             << "element " << i << " is " << got.at(i) << ", not " << right.at(i);
  }
  return testing::AssertionSuccess();
}

class RegionKernels : public OnDevice {
 protected:
  bool generates() const { return device->traits().regions == Regions::generated; }

  /// Those that are not a library's.
  std::vector<PlannedLaunch> own_launches(const Graph& graph,
                                          const PlanOptions& options = {}) const {
    std::vector<PlannedLaunch> launches = plan_step(graph, *device, options).launches;
    std::erase_if(launches,
                  [](const PlannedLaunch& x) { return x.launch.kind == Launch::Kind::product; });
    return launches;
  }
  /// What each of those reads and writes, once the results are known to be right.
  Ints bytes_of(const Text& text) const {
    EXPECT_TRUE(matches_reference(text, device));
    Ints bytes;
    for (const PlannedLaunch& x : own_launches(parse(text))) bytes.push_back(x.launch.bytes);
    return bytes;
  }
};

TEST_P(RegionKernels, AgreeWithTheReferenceOnRandomGraphs) {
  const uint64_t first = number_in("SOLDER_FIRST_REGION", 0);
  const uint64_t total = number_in("SOLDER_REGIONS", generates() ? 80 : 600);
  uint64_t with_fusions = 0;
  for (uint64_t seed = first; seed < first + total; ++seed) {
    const RandomRegion region(seed);
    SCOPED_TRACE(str("seed {}\n{}", seed, region.graph));
    const Tensors right =
        Executor(region.graph, make_device("reference"), {.seed = seed}).run(region.inputs);
    Tensors got;
    EXPECT_NO_THROW(got = Executor(region.graph, device, {.seed = seed}).run(region.inputs));
    for (const auto& [name, tensor] : got)
      EXPECT_TRUE(is_within(right.at(name), tensor, region.allowed.at(name))) << name;
    if (!got.empty() &&
        count(plan_step(region.graph, *device, {.inputs = region.inputs}).lowered, "Fusion") > 0)
      ++with_fusions;
  }
  std::cout << with_fusions << " of " << total << " had a Fusion\n";
  EXPECT_GE(with_fusions, total / 2);
}

TEST_P(RegionKernels, TakeANormOfOnesOwn) {
  EXPECT_EQ(
      bytes_of({"float[6,40] x, float[6,40] r, float[40] g",
                "s = Add(x, r) a = Abs(s) m = ReduceMean(a, last) q = Div(s, m) y = Mul(q, g)",
                "int64[1] last = {-1}", "y, s"}),
      Ints{4L * (4 * 240 + 40)});
}

TEST_P(RegionKernels, TakeBothHalvesOfAGate) {
  EXPECT_EQ(
      bytes_of(
          {"float[5,48] z",
           "a, b = Split<axis = 1, num_outputs = 2>(z) t = Tanh(a) p = Mul(t, b) n = Neg(p) y = "
           "Concat<axis = 1>(n, p)"}),
      Ints{4L * 2 * 240});
}

TEST_P(RegionKernels, ReadAPickedRowWhereItLies) {
  const Ints bytes =
      bytes_of({"float[3,5,8] x", "a = Gather(x, first) b = Gather(x, last) y = Mul(a, b)",
                "int64 first = {0}, int64 last = {-1}"});
  EXPECT_EQ(bytes.size(), generates() ? 1U : 3U);
}

TEST_P(RegionKernels, LeaveAWideSplitOutside) {
  std::vector<std::string> parts(20);
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = str("p{}", i);
  const Text text{
      "float[3,40] x",
      str("{} = Split<axis = 1, num_outputs = 20>(x) m = Mul(p3, p19) y = Tanh(m)", join(parts))};
  EXPECT_TRUE(matches_reference(text, device));
  EXPECT_EQ(count(plan_step(parse(text), *device).lowered, "Split"), 1);
}

TEST_P(RegionKernels, GoAroundWhatLiesBetween) {
  EXPECT_EQ(bytes_of({"float[8,8] x",
                      "a = Exp(x) b = Tanh(a) p = MatMul(b, b) c = Neg(p) y = Add(c, b)"}),
            (Ints{2 * 256L, 3 * 256L}));
}

TEST_P(RegionKernels, ComputeACheapValueAgainAndDoNotStoreIt) {
  EXPECT_EQ(bytes_of({"float[8,8] x",
                      "a = Relu(x) b = Neg(a) p = MatMul(b, b) c = Mul(p, a) y = Add(c, x)"}),
            (Ints{2 * 256L, 3 * 256L}));
}

TEST_P(RegionKernels, CrossNoNodeWhenUnfused) {
  const Graph graph = parse({"float[4,8] x", "a = Softplus(x) b = Neg(a) y = Softplus(b)"});
  EXPECT_EQ(own_launches(graph).size(), 1U);
  EXPECT_EQ(own_launches(graph)[0].nodes, (std::vector<std::string>{"a", "b", "y"}));
  EXPECT_EQ(own_launches(graph, {.skipped = unfused()}).size(), 3U);
}

TEST_P(RegionKernels, TakeRowsOfAnyLength) {
  for (const char* columns : {"3", "1032", "9001", "16000"}) {
    EXPECT_TRUE(matches_reference({str("float[3,{0}] x, float[{0}] g", columns),
                                   "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = "
                                   "ReduceMean(e, last) q = Div(e, s) y = Mul(q, g)",
                                   "int64[1] last = {-1}"},
                                  device))
        << columns;
  }
}

Graph language_model(int layers) {
  std::string inputs = "float[B,16] h0, int64[B] labels, float[16,301] head";
  std::string nodes;
  for (int i = 0; i < layers; ++i) {
    inputs += str(", float[16,16] w{}", i);
    nodes += str("z{0} = MatMul(h{0}, w{0}) h{1} = Tanh(z{0}) ", i, i + 1);
  }
  Graph graph =
      parse({inputs,
             str("{} scores = MatMul(h{}, head) loss = SoftmaxCrossEntropyLoss(scores, labels)",
                 nodes, layers),
             "", "loss"});
  for (const auto& [name, tensor] : generate_inputs(graph)) {
    if (name != "h0" && name != "labels") graph.store(graph.find(name), tensor);
  }
  differentiate(graph);
  add_optimizer(graph, {.kind = Optimizer::Kind::adamw, .clip_norm = 1});
  PassManager(default_passes()).apply(graph);
  PassManager({mixed_precision(DType::bfloat16)}).apply(graph);
  return graph;
}

TEST_P(RegionKernels, TakeAllWeightsInAFewLaunches) {
  if (!generates()) GTEST_SKIP() << "launches cost nothing here";
  // Each layer adds its activation and that one's gradient, and no cast, norm or update.
  EXPECT_EQ(own_launches(language_model(9)).size(),
            own_launches(language_model(3)).size() + 2UL * 6);
}

TEST_P(RegionKernels, ReadTheScoresOnceAndPadAnOddVocabulary) {
  if (!generates()) GTEST_SKIP() << "it has a kernel of its own";
  const Graph graph = language_model(1);
  constexpr int64_t kRows = 4096;
  const StepPlan plan =
      plan_step(graph, *device, {.sizes = {{"h0", {kRows, 16}}, {"labels", {kRows}}}});
  EXPECT_TRUE(contains(to_string(plan.lowered), "bfloat16[B,304]"));
  constexpr double kScores = kRows * 301 * 2;
  std::vector<double> passes;
  for (const PlannedLaunch& x : plan.launches) {
    const double share = static_cast<double>(x.launch.bytes) / kScores;
    if (x.launch.kind != Launch::Kind::product && share > 0.5) passes.push_back(share);
  }
  ASSERT_EQ(passes.size(), 1U);
  EXPECT_NEAR(passes[0], 2, 0.05);

  const Tensors inputs = generate_inputs(graph);
  const Tensors right = Executor(graph, make_device("reference")).run(inputs);
  const Tensors got = Executor(graph, device).run(inputs);
  for (const char* name : {"loss", "head.adamw.m.next", "w0.adamw.m.next"})
    EXPECT_TRUE(agree({{name, right.at(name)}}, {{name, got.at(name)}}, {1e-2, 0}));
}

INSTANTIATE_TEST_SUITE_P(Device, RegionKernels, testing::Values("cpu", "cuda", "emulated_shuffled"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace solder::test
