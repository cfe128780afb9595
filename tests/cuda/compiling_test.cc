// Generated kernels: their text, their compiler and their cache.
#include <algorithm>
#include <set>

#include "codegen/cache.h"
#include "codegen/compiler.h"
#include "device.h"
#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/passes/training.h"
#include "solder/runtime/plan.h"
#include "support/devices.h"

namespace solder::test {
namespace {

namespace fs = std::filesystem;

class Compiling : public testing::Test {
 protected:
  /// Each entry of the cache, and a text that changes when it is written again.
  std::map<fs::path, std::string> entries() const {
    std::map<fs::path, std::string> all;
    for (const auto& entry : fs::directory_iterator(scratch / "cache"))
      all[entry] = edition_of(entry);
    return all;
  }

  const Text text{"float[N,24] x", "e = Exp(x) y = Softmax(e)"};
  Scratch scratch;
  ScopedVariable folder{"SOLDER_CACHE_DIR", scratch / "cache"};
  ScopedVariable only_on_the_host{"SOLDER_EMULATED_NVRTC", ""};
};

std::set<std::string> sources_in(const Graph& graph, const Ints& sizes) {
  PlanOptions options;
  for (const Value* input : graph.inputs()) {
    if (!input->stored()) options.sizes[input->name()] = sizes;
  }
  std::set<std::string> sources;
  for (const PlannedLaunch& x :
       plan_step(graph, *cuda::make_device({.gpu = "h100"}), options).launches) {
    if (x.launch.source) sources.insert(*x.launch.source);
  }
  return sources;
}

TEST_F(Compiling, AnotherLengthNeedsNoOtherKernel) {
  Graph graph = load_model(source_path("models/bert-tiny-mlm/model.onnx"));
  differentiate(graph);
  add_optimizer(graph, {Optimizer::Kind::adamw});
  PassManager(default_passes()).apply(graph);
  const std::set<std::string> first = sources_in(graph, {2, 16});
  EXPECT_GT(first.size(), 5U);
  for (const Ints& sizes : {Ints{2, 7}, Ints{3, 24}, Ints{5, 5}})
    EXPECT_EQ(sources_in(graph, sizes), first);
}

TEST_F(Compiling, NoNameOfTheModelsReachesTheText) {
  Graph graph = parse(text);
  for (Node* node : graph.nodes()) {
    graph.rename(node, "*/ secret");
    graph.rename(node->output(), "secret\"");
  }
  graph.rename(graph.inputs()[0], "secret{}");
  ASSERT_EQ(sources_in(graph, {3, 24}).size(), 1U);
  EXPECT_FALSE(contains(*sources_in(graph, {3, 24}).begin(), "secret"));
}

TEST_F(Compiling, ASecondDeviceCompilesNothing) {
  ASSERT_TRUE(matches_reference(text, cuda::make_device({})));
  const auto first = entries();
  EXPECT_FALSE(first.empty());
  EXPECT_TRUE(matches_reference(text, cuda::make_device({})));
  EXPECT_EQ(entries(), first);
  EXPECT_EQ(fs::status(scratch / "cache").permissions(), fs::perms::owner_all);
}

TEST_F(Compiling, ADamagedEntryIsCompiledAgain) {
  ASSERT_TRUE(matches_reference(text, cuda::make_device({})));
  const fs::path entry = entries().begin()->first;
  const std::string whole = read_file(entry);
  std::string flipped = whole;
  flipped[whole.size() - 2000] ^= 1;
  for (const std::string& damaged : {std::string(), whole.substr(0, whole.size() - 100), flipped}) {
    write_file(entry, damaged);
    EXPECT_TRUE(matches_reference(text, cuda::make_device({})));
    EXPECT_GE(read_file(entry).size(), whole.size());
    EXPECT_NE(read_file(entry), damaged);
  }
}

TEST_F(Compiling, AnEntryIsOnlyForItsOwnKey) {
  cuda::keep_in_cache("one", "first");
  const fs::path one = entries().begin()->first;
  cuda::keep_in_cache("two", "second");
  EXPECT_EQ(cuda::cached("two"), "second");
  for (const auto& [path, edition] : entries()) write_file(path, read_file(one));
  EXPECT_EQ(cuda::cached("one"), "first");
  EXPECT_EQ(cuda::cached("two"), std::nullopt);
}

TEST_F(Compiling, ACacheThatCannotBeWrittenCostsOnlyTime) {
  write_file(scratch / "cache", "a file, and no folder");
  EXPECT_TRUE(matches_reference(text, cuda::make_device({})));
}

TEST_F(Compiling, TuningKeepsTheResultsAndRemembersItsChoices) {
  const Text layer{"float[70,24] x, float[24,40] w, float[40] b",
                   "z = solder.Linear(x, w, b) y = LayerNormalization(z, b)"};
  const auto choices = [&] {
    return std::ranges::count_if(entries(), [](const auto& entry) {
      return static_cast<bool>(contains(read_file(entry.first), "the fastest of"));
    });
  };
  ASSERT_TRUE(matches_reference(layer, cuda::make_device({})));
  EXPECT_EQ(choices(), 0);
  EXPECT_TRUE(matches_reference(layer, cuda::make_device({.tunes = true})));
  EXPECT_GE(choices(), 4);
  const auto first = entries();
  EXPECT_TRUE(matches_reference(layer, cuda::make_device({.tunes = true})));
  EXPECT_EQ(entries(), first);
}

TEST_F(Compiling, AMissingNvrtcIsAClearError) {
  const ScopedVariable missing("SOLDER_NVRTC", scratch / "libnvrtc.so.13");
  EXPECT_TRUE(fails_with("cannot compile CUDA kernels without NVRTC", [] { cuda::nvrtc(90); }));
}

}  // namespace
}  // namespace solder::test
