// Fusing a feed-forward block changes neither the loss nor any gradient.
#include <algorithm>
#include <cmath>
#include <random>

#include "solder/models/feed_forward.h"
#include "solder/passes/training.h"
#include "support/devices.h"

namespace solder::test {
namespace {

using models::FeedForward;

// The gradients of a mean are tiny, so any absolute tolerance would hide them.
constexpr Tolerance kGradients{1e-4, 0};

struct Setting {
  std::string device;
  FeedForward model;
};

std::vector<Setting> settings(const std::vector<std::string>& devices, const Ints& input,
                              int64_t hidden) {
  std::vector<Setting> all;
  for (const std::string& device : devices) {
    for (FeedForward model : FeedForward::variants()) {
      model.input = input;
      model.hidden = hidden;
      for (const double ratio : {1e-10, 0.1}) {
        model.ratio = ratio;
        if (model.norm != NormPlace::none) all.push_back({device, model});
      }
    }
  }
  return all;
}

std::string name_of(const testing::TestParamInfo<Setting>& info) {
  std::string name = str("{}_{}_{}", info.param.device, info.param.model.name(),
                         info.param.model.ratio < 0.1 ? "tiny" : "tenth");
  std::ranges::replace(name, '-', '_');
  return name;
}

/// Its FusedFeedForwardGrad computes as if the block had no residual.
Graph forgetting_the_residual(Graph graph) {
  for (const Node* node : graph.nodes()) {
    if (node->is("FusedFeedForwardGrad"))
      const_cast<Attributes&>(node->attributes()).set("residual", 0);
  }
  return graph;
}

class Regression : public testing::TestWithParam<Setting> {
 protected:
  void SetUp() override {
    device = device_named(GetParam().device);
    if (!device) GTEST_SKIP() << "this machine has no such device";
    graph = GetParam().model.build();
    differentiate(graph);
    Tensor& x = inputs["x"] = Tensor(DType::float32, GetParam().model.input);
    std::mt19937 random(1);
    for (int64_t i = 0, size = x.size(); i < size; ++i)
      x.set(i, static_cast<double>(random() >> 8) * 0x1p-24);
  }

  Graph fused() const {
    Graph result = graph;
    PassManager({new_pass("fused_feedforward")}).apply(result);
    EXPECT_EQ(count(result, "FusedFeedForward"), 1);
    EXPECT_EQ(count(result, "FusedFeedForwardGrad"), 1);
    return result;
  }

  double second_loss(const Graph& training, std::vector<std::string> skipped = {}) const {
    Executor executor(training, device, {.carry_state = true, .skipped = std::move(skipped)});
    executor.set_inputs(inputs);
    executor.step();
    const double first = executor.output("loss").at(0);
    executor.step();
    EXPECT_NE(executor.output("loss").at(0), first);
    return executor.output("loss").at(0);
  }

  std::shared_ptr<Device> device;
  Graph graph;
  Tensors inputs;
};

TEST_P(Regression, FusingKeepsEveryGradientAndTheSecondLoss) {
  const Tensors gradients = Executor(graph, device, {.skipped = unfused()}).run(inputs);
  EXPECT_EQ(gradients.size(), 11U);
  EXPECT_TRUE(agree(gradients, Executor(fused(), device).run(inputs), kGradients));

  const FeedForward& model = GetParam().model;
  if (model.residual && model.dropout1 && model.dropout2 && device->name() != "reference") {
    const Tensors faulty = Executor(forgetting_the_residual(fused()), device).run(inputs);
    EXPECT_FALSE(agree(gradients, faulty, kGradients)) << "a planted fault went unnoticed";
  }

  add_optimizer(graph, {Optimizer::Kind::sgd, 0.001});
  const double expected = second_loss(graph, unfused());
  EXPECT_NEAR(second_loss(fused()), expected, 1e-8 + 1e-5 * std::abs(expected));
}

INSTANTIATE_TEST_SUITE_P(
    Small, Regression,
    testing::ValuesIn(settings({"reference", "cpu", "cuda", "emulated_shuffled"}, {2, 7, 20}, 36)),
    name_of);
INSTANTIATE_TEST_SUITE_P(FullSize, Regression,
                         testing::ValuesIn(settings({"cpu", "cuda"}, {2, 768, 768}, 3072)),
                         name_of);

}  // namespace
}  // namespace solder::test
