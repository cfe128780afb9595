// What a step on the GPU leaves for the next: weights in the form that products take, and scales.
#include "device.h"
#include "solder/runtime/optimize.h"
#include "solder/runtime/settings.h"
#include "support/devices.h"

namespace solder::test {
namespace {

/// Two projections of one input, which run as one product, and a third layer.
Graph layers(const std::string& precision) {
  Graph graph = parse({"float[N,16] x, float[16,16] q, float[16,32] k, float[48,16] w, float[16] b",
                       "s = MatMul(x, q) t = MatMul(x, k) u = Tanh(s) c = Concat<axis = 1>(u, t) "
                       "p = MatMul(c, w) y = Add(p, b) e = Mul(y, y) "
                       "loss = ReduceMean<keepdims = 0>(e)",
                       "", "loss"});
  for (const auto& [name, tensor] : generate_inputs(graph)) {
    if (name != "x") graph.store(graph.find(name), tensor);
  }
  const Settings settings{
      .params = {"q", "k", "w", "b"}, .optimizer = "sgd", .precision = precision};
  make_training_graph(graph, settings);
  PassManager(settings.chosen_passes()).apply(graph);
  PassManager(settings.conversions()).apply(graph);
  return graph;
}

std::vector<PlannedLaunch> launches_of(const Graph& graph, std::vector<std::string> skipped = {}) {
  return plan_step(graph, *cuda::make_device({.gpu = "h100"}), {.skipped = std::move(skipped)})
      .launches;
}

TEST(WeightsAhead, LeaveNothingToCastWhenAStepStarts) {
  const auto bytes_in = [](const std::vector<PlannedLaunch>& launches) {
    int64_t bytes = 0;
    for (const PlannedLaunch& planned : launches) bytes += planned.launch.bytes;
    return bytes;
  };
  const Graph graph = layers("bf16");
  constexpr int64_t kWeights = 16 * 16 + 16 * 32 + 48 * 16 + 16;
  EXPECT_EQ(bytes_in(launches_of(graph, {"form_weights_ahead"})) - bytes_in(launches_of(graph)),
            4 * kWeights);
}

TEST(WeightsAhead, FollowEachChangeOfTheWeights) {
  const Graph graph = layers("bf16");
  Executor plain(graph, cuda::make_device({}),
                 {.carry_state = true, .skipped = {"form_weights_ahead"}});
  Executor ahead(graph, cuda::make_device({}), {.carry_state = true});
  uint64_t seed = 0;
  const auto expect_the_same = [&](int64_t rows, Tensors inputs = {}) {
    inputs["x"] = generate_inputs(graph, {{"x", {rows, 16}}}, ++seed).at("x");
    EXPECT_EQ(ahead.run(inputs), plain.run(inputs)) << "in step " << seed;
  };
  for (const int64_t rows : {4, 4, 4, 6, 4, 4}) expect_the_same(rows);
  expect_the_same(
      4, {{"w", Tensor::of(DType::float32, {48, 16}, std::vector(size_t{48} * 16, 0.25))}});
  expect_the_same(4);
  for (Executor* executor : {&plain, &ahead})
    executor->set_state("k", Tensor(DType::float32, {16, 32}));
  expect_the_same(4);
  ahead.profile_step();
  plain.step();
  expect_the_same(4);
}

TEST(Fp8, IsRoundedByTheKernelThatMakesTheValue) {
  const Graph graph =
      parse({"float[64,32] x, float[32,32] w",
             R"(h = Tanh(x) y = solder.Fp8Linear<transposed = 1>(h, w, "", s, s, s))",
             "float[3] s = {1, 1, 1}"});
  const std::vector<PlannedLaunch> launches = launches_of(graph);
  const auto moves_a_matrix = [](const PlannedLaunch& planned) {
    return planned.launch.kind != Launch::Kind::product && planned.launch.bytes >= 1024;
  };
  std::vector<int64_t> elements;  // Each is read in 4 bytes and written in 1.
  for (const PlannedLaunch& planned : launches) {
    if (moves_a_matrix(planned)) elements.push_back(planned.launch.bytes / 5);
  }
  std::ranges::sort(elements);
  EXPECT_EQ(elements, (Ints{1024, 2048}));
}

}  // namespace
}  // namespace solder::test
