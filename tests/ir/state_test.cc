// The table of state, and the versions of the files that hold it.
#include "solder/ir/state.h"

#include "solder/ir/io.h"
#include "solder/passes/training.h"
#include "solder/runtime/data.h"
#include "support/support.h"

namespace solder::test {
namespace {

Graph reloaded(const Graph& graph) { return deserialize_model(serialize_model(graph)); }

TEST(State, IsWhatTheTableSaysAndNotWhatNamesSuggest) {
  Graph graph = parse({"float[2] x, float[2] w", R"("w.next" = Add(x, w) "x.grad" = Neg(x))", "",
                       R"("w.next", "x.grad")"});
  graph.store(graph.find("w"), floats({1, 2}));
  EXPECT_FALSE(is_training_graph(reloaded(graph)));

  graph.header().state = state_by_names(graph);
  EXPECT_EQ(state_of(reloaded(graph)).size(), 1U);
}

TEST(State, OutlastsAFileWhateverItIsCalled) {
  Graph graph =
      parse({"float[2] x", "a = Mul(x, w) loss = ReduceSum(a)", "float[2] w = {1, 2}", "loss"});
  const std::string name = "it's a \\ \"weight\"\n";
  graph.rename(graph.find("w"), name);
  graph.add_output(name + ".next", graph.find("a"));
  differentiate(graph);
  add_optimizer(graph, {.momentum = 0.5});

  const Graph loaded = reloaded(graph);
  const Value* momentum = find_state(loaded, StateRole::momentum, name);
  ASSERT_TRUE(momentum);
  EXPECT_EQ(momentum->name(), name + ".momentum");
  EXPECT_EQ(next_of(loaded, *loaded.find(name))->producer()->op(), "SGD");
  EXPECT_EQ(loaded.find(name + ".next")->producer()->op(), "Mul");
}

TEST(State, OfAnUnknownRoleIsRefused) {
  Graph graph = parse({"float[2] x", "y = Mul(x, w)", "float[2] w = {1, 2}"});
  declare_state(graph, graph.find("w"), StateRole::momentum);
  std::string bytes = serialize_model(graph);
  bytes.replace(bytes.find("momentum"), 2, "xx");
  EXPECT_TRUE(fails_with("newer Solder", [&] { deserialize_model(bytes); }));
}

// These files never change: every later Solder must open them and compute the same.
TEST(Formats, EachVersionStillTrains) {
  const std::map<std::string, std::vector<double>> recorded = {
      {"v1/feedforward-pre-adamw", {-0.005578449, -0.04650928, -0.07685953}},
      {"v1/feedforward-standard-adamw", {-0.005578449, -0.04650928, -0.07685953}},
      {"v1/feedforward-fp16-adamw", {-0.005556981, -0.04647319, -0.07692019}},
      {"v1/feedforward-fp8-adamw", {-0.005433227, -0.04516887, -0.07663132}},
      {"v1/block-halves-sgd", {0.02024496, -0.2051086, -0.3285469}},
      {"v2/feedforward-pre-adamw", {-0.005578449, -0.04650928, -0.07685953}},
      {"v2/feedforward-fp16-adamw", {-0.005556981, -0.04647319, -0.07692019}},
      {"v2/feedforward-fp8-adamw", {-0.005433227, -0.04516887, -0.07663132}},
  };
  for (const auto& [name, losses] : recorded) {
    const Graph graph = load_model(source_path("tests/formats/" + name + ".onnx"));
    Executor executor(graph, make_device("reference"), {.carry_state = true});
    executor.set_inputs(load_inputs(source_path("tests/formats/v1/x.npz"), graph));
    for (const double loss : losses) {
      executor.step();
      EXPECT_NEAR(executor.output("loss").at(0), loss, 1e-5 * std::abs(loss)) << name;
    }
  }
}

TEST(Formats, Version1GetsTheRolesOfItsNames) {
  const Graph graph = load_model(source_path("tests/formats/v1/feedforward-fp16-adamw.onnx"));
  for (const StateRow& row : state_rows(graph)) {
    if (row.role != StateRole::parameter) continue;
    EXPECT_TRUE(find_state(graph, StateRole::second_moment, row.input->name()))
        << row.input->name();
  }
  EXPECT_TRUE(find_state(graph, StateRole::step_count));
  EXPECT_TRUE(find_state(graph, StateRole::loss_scale));
}

}  // namespace
}  // namespace solder::test
