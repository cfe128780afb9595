// A plan for an H100, against what the emulator counts in a real step on as many multiprocessors.
#include "../emulator/emulator.h"
#include "../emulator/tally.h"
#include "device.h"
#include "solder/ir/io.h"
#include "solder/models/feed_forward.h"
#include "solder/runtime/optimize.h"
#include "solder/runtime/settings.h"
#include "support/support.h"

namespace solder::test {
namespace {

void expect_as_planned(Graph graph, const Settings& settings, const InputSizes& sizes = {}) {
  if (settings.optimizer) make_training_graph(graph, settings);
  const Tensors inputs = generate_inputs(graph, sizes);
  const size_t before = emulator::memory::in_use();
  const StepPlan plan = optimize_and_plan(
      graph, {.passes = settings.chosen_passes(), .conversions = settings.conversions()},
      *cuda::make_device({.gpu = "h100"}),
      {.inputs = inputs, .skipped = settings.skipped_in_plans()});
  EXPECT_EQ(emulator::memory::in_use(), before);

  const ScopedVariable multiprocessors("SOLDER_EMULATED_MULTIPROCESSORS", "132");
  const ScopedVariable counts("SOLDER_EMULATED_COUNTS", "1");
  Executor executor(graph, cuda::make_device({}),
                    {.carry_state = true, .skipped = settings.skipped_in_plans()});
  executor.set_inputs(inputs);
  executor.step();
  const std::vector<emulator::CountedLaunch> real =
      emulator::count_launches([&] { executor.step(); });
  EXPECT_EQ(emulator::memory::in_use() - before, plan.peak_bytes());

  ASSERT_EQ(real.size(), plan.launches.size());
  constexpr int64_t kSettingsBytes = 160;  // Rates, counts and scales, which a plan leaves out.
  int64_t planned_bytes = 0;
  int64_t real_bytes = 0;
  for (size_t i = 0; i < real.size(); ++i) {
    const Launch& launch = plan.launches[i].launch;
    SCOPED_TRACE(str("launch {}: {} of {}", i, launch.kernel, plan.launches[i].op));
    EXPECT_EQ(real[i].threads, launch.threads);
    EXPECT_LE(real[i].bytes, launch.bytes + kSettingsBytes);
    // A plan cannot know which indices repeat, nor which tiles a mask hides.
    const bool is_a_bound = std::string_view(launch.kernel).starts_with("gather") ||
                            launch.kind == Launch::Kind::attention;
    EXPECT_GE(real[i].bytes + kSettingsBytes, is_a_bound ? 0 : launch.bytes);
    planned_bytes += launch.bytes;
    real_bytes += real[i].bytes;
  }
  EXPECT_NEAR(static_cast<double>(real_bytes) / static_cast<double>(planned_bytes), 1, 0.01);
}

Graph bert() { return load_model(source_path("models/bert-tiny-mlm/model.onnx")); }

Graph convolutional() {
  Graph graph =
      parse({"float[4,4,18,18] x, float[8,4,3,3] w, float[8] s, float[8] b, float[8,1,3,3] d",
             "c = Conv<pads = [1,1,1,1]>(x, w, b) n = InstanceNormalization(c, s, b) r = Relu(n) "
             "p = MaxPool<kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]>(r) "
             "e = Conv<group = 8>(p, d) m = ReduceMax(r) t = Mul(e, m) loss = ReduceMean<keepdims "
             "= 0>(t)",
             "", "loss"});
  for (const auto& [name, tensor] : generate_inputs(graph)) {
    if (name != "x") graph.store(graph.find(name), tensor);
  }
  return graph;
}

TEST(Plan, OfInference) {
  expect_as_planned(bert(), {});
  expect_as_planned(bert(), {.precision = "bf16"});
}

TEST(Plan, OfTrainingATransformer) {
  expect_as_planned(bert(), {.optimizer = "adamw", .clip_norm = 1, .precision = "bf16"});
  expect_as_planned(bert(), {.optimizer = "sgd", .optimize = false});
}

TEST(Plan, OfTrainingFusedBlocks) {
  for (const char* precision : {"fp32", "fp16", "fp8"}) {
    models::FeedForward block;
    block.input = {4, 64, 32};
    block.hidden = 128;
    expect_as_planned(block.build(), {.optimizer = "sgd", .precision = precision});
  }
}

TEST(Plan, OfTrainingAConvolutionalNetwork) {
  expect_as_planned(convolutional(), {.params = {"w", "s", "b", "d"}, .optimizer = "sgd"});
}

}  // namespace
}  // namespace solder::test
