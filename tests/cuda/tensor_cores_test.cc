// Choosing tensor cores, checking them on first use, and the faults that the emulator catches.
#include "device.h"
#include "emulator/tally.h"
#include "solder/runtime/plan.h"
#include "support/devices.h"

namespace solder::test {
namespace {

Graph attention(int size = 16) {
  return parse({str("float16[1,1,9,{0}] q, float16[1,1,70,{0}] k", size),
                "y = solder.FusedAttention<scale = 0.25>(q, k, k)"});
}

/// Expects the right results, and returns the warnings.
std::string warnings_of(const Graph& graph) {
  std::vector<std::string> warnings;
  const Tensors inputs = generate_inputs(graph);
  Executor executor(
      graph,
      cuda::make_device({.warn = [&](const std::string& text) { warnings.push_back(text); }}));
  EXPECT_TRUE(agree(Executor(graph, make_device("reference")).run(inputs), executor.run(inputs),
                    {3e-3, 1e-6}));
  return join(warnings);
}

TEST(TensorCores, ThatGiveWrongResultsAreDroppedForTheNext) {
  for (const auto& [cores, fault] : {std::pair("mma", "fragment"),
                                     {"mma", "ldmatrix.trans"},
                                     {"mma", "cp.async.wait_all"},
                                     {"wgmma", "swizzle"},
                                     {"wgmma", "wgmma.commit_group"},
                                     {"wgmma", "wgmma.wait_group"}}) {
    const ScopedVariable wanted("SOLDER_TENSOR_CORES", cores);
    const ScopedVariable planted("SOLDER_EMULATED_FAULT", fault);
    const std::string warnings = warnings_of(attention());
    EXPECT_TRUE(contains(warnings, str("float16 attention on {}", cores))) << fault;
    EXPECT_EQ(std::ranges::count(warnings, ','), 1) << warnings;  // Only that one.
  }
}

TEST(TensorCores, NeedTheirFences) {
  const ScopedVariable wanted("SOLDER_TENSOR_CORES", "wgmma");
  for (const char* fault : {"wgmma.fence", "fence.proxy.async"}) {
    const ScopedVariable planted("SOLDER_EMULATED_FAULT", fault);
    EXPECT_TRUE(fails_with("fence", [] { warnings_of(attention()); }));
  }
}

TEST(TensorCores, AreMmaUnlessWgmmaIsAskedForAndThere) {
  const ScopedVariable planted("SOLDER_EMULATED_FAULT", "swizzle");
  EXPECT_EQ(warnings_of(attention()), "");
  const ScopedVariable wanted("SOLDER_TENSOR_CORES", "wgmma");
  const ScopedVariable ampere("SOLDER_EMULATED_CAPABILITY", "80");
  EXPECT_EQ(warnings_of(attention()), "");
  const ScopedVariable misspelled("SOLDER_TENSOR_CORES", "fast");
  EXPECT_TRUE(fails_with("is mma, wgmma or none", [] { warnings_of(attention()); }));
}

TEST(TensorCores, DoWithLessSharedMemory) {
  const ScopedVariable small("SOLDER_EMULATED_CAPABILITY", "86");
  for (const int size : {128, 256}) {
    Graph graph = attention(size);
    add_weighted_loss(graph);
    graph.remove_output("loss");
    EXPECT_EQ(warnings_of(graph), "");
  }
}

TEST(TiledAttention, FetchesNoHiddenTile) {
  const Graph graph = parse({"float16[1,1,64,64] q, float16[1,1,640,64] k, float[640] b",
                             "y = solder.FusedAttention(q, k, k, b)"});
  Executor executor(graph, cuda::make_device({}));
  const auto bytes_for = [&](int seen) {
    std::vector<double> mask(640, -HUGE_VAL);
    std::fill_n(mask.begin() + 128, seen, 0);
    executor.set_inputs(generate_inputs(graph, {}, 0, {{"b", floats(mask)}}));
    int64_t bytes = 0;
    for (const auto& launch : emulator::count_launches([&] { executor.step(); }))
      bytes += launch.bytes;
    return bytes;
  };
  constexpr int64_t kTileBytes = int64_t{64} * 64 * 2;
  EXPECT_EQ(bytes_for(192) - bytes_for(64), 2 * kTileBytes);
}

TEST(TiledAttention, SharesOneCoverAndSplitsTheKeysOfFewQueries) {
  const Graph graph =
      parse({"bfloat16[1,8,1,64] q, bfloat16[1,8,4096,64] k, float[4096] b",
             "h = solder.FusedAttention(q, k, k, b) y = solder.FusedAttention(h, k, k, b)"});
  std::vector<std::string> kernels;
  for (const PlannedLaunch& planned :
       plan_step(graph, *cuda::make_device({.gpu = "h100"})).launches) {
    kernels.emplace_back(planned.launch.kernel);
    EXPECT_TRUE(planned.launch.kind != Launch::Kind::attention || planned.launch.blocks > 132);
  }
  EXPECT_EQ(join(kernels),
            "mask_cover, mask_cover, attention, attention_join, attention, attention_join");
}

}  // namespace
}  // namespace solder::test
