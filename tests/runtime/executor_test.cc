#include <set>

#include "solder/ir/file.h"
#include "solder/runtime/data.h"
#include "support/devices.h"

namespace solder::test {
namespace {

Executor executor_for(const Text& text, const ExecutorOptions& options = {}) {
  return {parse(text), make_device("cpu"), options};
}

TEST(Executor, PlansAgainWhenShapesOrShapeValuesChange) {
  Executor executor = executor_for(
      {"float[N] x, int64[1] end", "s = Slice(x, zero, end) y = Neg(s)", "int64[1] zero = {0}"});
  const auto run = [&](const std::vector<double>& x, int64_t end) {
    return executor.run({{"x", floats(x)}, {"end", Tensor::ints({end})}}).at("y");
  };
  EXPECT_TRUE(run({1, 2, 3}, 2) == floats({-1, -2}));
  EXPECT_TRUE(run({4, 5, 6}, 1) == floats({-4}));
  EXPECT_TRUE(run({7, 8}, 1) == floats({-7}));
}

class CountsPlans final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;
  Kernel record(std::vector<Kernel> kernels) override {
    ++plans;
    return ForwardingDevice::record(std::move(kernels));
  }
  int plans = 0;
};

TEST(Executor, KeepsItsLastFewPlans) {
  const auto device = std::make_shared<CountsPlans>(make_device("cpu"));
  Executor executor(parse({"float[N] x", "y = Neg(x)"}), device);
  const auto plans_after = [&](std::initializer_list<size_t> sizes) {
    for (const size_t size : sizes) {
      const double value = device->plans + 1.0;
      EXPECT_TRUE(executor.run({{"x", floats(std::vector(size, value))}}).at("y") ==
                  floats(std::vector(size, -value)));
    }
    return device->plans;
  };
  EXPECT_EQ(plans_after({1, 2, 3, 1, 3, 2}), 3);
  EXPECT_EQ(plans_after({4, 5, 6, 7, 8, 9, 2}), 9);
  EXPECT_EQ(plans_after({1}), 10);
}

TEST(Executor, ReturnsToADefaultThatIsNoLongerOverridden) {
  Executor executor = executor_for({"float[1] w", "y = Neg(w)", "float[1] w = {1}"});
  EXPECT_TRUE(executor.run({{"w", floats({5})}}).at("y") == floats({-5}));
  EXPECT_TRUE(executor.run({}).at("y") == floats({-1}));
}

TEST(Executor, NamesWhatIsWrongWithAnInputAndStaysUsable) {
  Executor executor = executor_for({"float[N] a, float[N] b", "y = Add(a, b)"});
  const Tensor two = floats({1, 2});
  const auto refuses = [&](const std::string& words, const Tensors& inputs) {
    return fails_with(words, [&] { executor.run(inputs); });
  };
  EXPECT_TRUE(refuses("input 'b' (float[N]) was not given", {{"a", two}}));
  EXPECT_TRUE(refuses("no input 'c'; it takes a, b", {{"a", two}, {"b", two}, {"c", two}}));
  EXPECT_TRUE(
      refuses("'b' is float, but was given int64", {{"a", two}, {"b", Tensor::ints({1, 2})}}));
  EXPECT_TRUE(refuses("Add node 'y'", {{"a", two}, {"b", floats({1, 2, 3})}}));
  EXPECT_TRUE(executor.run({{"a", two}, {"b", two}}).at("y") == floats({2, 4}));
}

TEST(Executor, NamesTheNodeThatFails) {
  EXPECT_TRUE(fails_with("Gather node 'pick': index 7 is out of range", [] {
    executor_for({"int64[1] i", "[pick] y = Gather(w, i)", "float[2] w = {1, 2}"})
        .run({{"i", Tensor::ints({7})}});
  }));
  EXPECT_TRUE(fails_with("com.example.Op node 'y' is not supported", [] {
    executor_for({"float[1] x", "y = com.example.Op(x)"}).run({{"x", floats({1})}});
  }));
}

TEST(Executor, ReusesTheArena) {
  std::string nodes;
  for (int i = 0; i < 20; ++i) nodes += str("x{} = Tanh(x{}) ", i + 1, i);
  Executor executor(parse({"float[1024] x0", nodes, "", "x20"}), make_device("cpu"),
                    {.skipped = unfused()});
  executor.set_inputs({{"x0", Tensor(DType::float32, {1024})}});
  EXPECT_EQ(executor.plan_summary().arena_bytes, 2 * 4096U);
}

TEST(Executor, UpdatesStateOnlyAfterItsLastReader) {
  Executor executor = executor_for(
      {"float[1] w, float[1] a, float[1] b",
       R"("w.next" = solder.SGD(w, g, rate) y = Neg(w) "a.next" = Identity(b) "b.next" = Identity(a))",
       "float[1] w = {10}, float[1] a = {1}, float[1] b = {2}, float[1] g = {1}, float rate = {1}",
       R"(y, w, "w.next", "a.next", "b.next")"},
      {.carry_state = true});
  executor.run({});
  const Tensors second = executor.run({});
  EXPECT_TRUE(agree({{"y", floats({-9})},
                     {"w", floats({9})},
                     {"w.next", floats({8})},
                     {"a.next", floats({1})},
                     {"b.next", floats({2})}},
                    second, {0, 0}));
}

TEST(Executor, DrawsNewMasksEachStepAndTheSameForOneSeed) {
  const Text text{"float[64] x", "y = Dropout(x, r, on)", "float r = {0.5}, bool on = {1}"};
  const Tensors inputs = generate_inputs(parse(text));
  Executor executor = executor_for(text);
  const Tensor first = executor.run(inputs).at("y");
  EXPECT_FALSE(executor.run(inputs).at("y") == first);
  EXPECT_TRUE(executor_for(text).run(inputs).at("y") == first);
  EXPECT_FALSE(executor_for(text, {.seed = 1}).run(inputs).at("y") == first);
}

TEST(Executor, WidensSixteenBitOpsThatHaveNoKernel) {
  const Graph graph = parse({"float16[3,8] x, float16[8,8] w",
                             R"(y = solder.FusedLinearActivation<activation = "gelu">(x, w))"});
  const Tensors inputs = generate_inputs(graph);
  EXPECT_TRUE(agree(Executor(graph, make_device("reference")).run(inputs),
                    Executor(graph, make_device("cpu")).run(inputs), {1e-3}));
}

TEST(Verify, TellsAgreementFromDifferenceFromIgnorance) {
  const auto verdict = [](const char* a, const char* b) {
    return verify(parse({"float[B,9] x", a}), parse({"float[B,9] x", b}), make_device("cpu"));
  };
  EXPECT_TRUE(verdict("y = Abs(x)", "n = Neg(x) y = Max(x, n)").kind == Verdict::Kind::agree);
  EXPECT_TRUE(verdict("y = Abs(x)", "y = Relu(x)").kind == Verdict::Kind::differ);
  EXPECT_TRUE(contains(verdict("y = Sqrt(x)", "a = Abs(x) y = Sqrt(a)").difference.mismatch,
                       "nan at element"));
  EXPECT_TRUE(contains(verdict("y = Abs(x)", "y = Transpose(x)").difference.mismatch,
                       "is float[9,2], not float[2,9]"));
  const char* const unknown = "y = com.example.Op(x)";
  EXPECT_TRUE(contains(verdict(unknown, unknown).reason, "not supported"));
  const char* const nan = "z = Sub(x, x) y = Div(z, z)";
  EXPECT_TRUE(contains(verdict(nan, nan).reason, "all NaN"));
}

TEST(Verify, GeneratesIndicesThatFitEveryTable) {
  const Graph graph = parse({"int64[B,S] i, float[50,2] big, float[7,2] small",
                             "f = Flatten(i) a = Gather(big, i) y = Gather(small, f)", "", "a, y"});
  const Tensor indices = generate_inputs(graph, {{"i", {10, 20}}}).at("i");
  std::set<int64_t> seen;
  for (int64_t i = 0; i < indices.size(); ++i) seen.insert(indices.int_at(i));
  EXPECT_EQ(seen, (std::set<int64_t>{0, 1, 2, 3, 4, 5, 6}));
}

TEST(Verify, GeneratesAMaskThatSpansADecodersCache) {
  const Graph graph = parse(
      {"int64[B,T] mask, float[B,P,2] past, float[B,S,2] now", "y = Concat<axis = 1>(past, now)"});
  const Tensors inputs = generate_inputs(graph);
  EXPECT_EQ(inputs.at("mask").sizes()[1],
            inputs.at("past").sizes()[1] + inputs.at("now").sizes()[1]);
}

TEST(Data, RoundTripsAndRefusesDamage) {
  const Scratch scratch;
  const Tensors tensors = {{"a/b", floats({1, 2})},
                           {"empty", Tensor(DType::int8, {0, 3})},
                           {"scalar", Tensor::scalar(DType::boolean, 1)}};
  save_outputs(tensors, scratch / "t.npz", Graph());
  EXPECT_TRUE(load_inputs(scratch / "t.npz", Graph()) == tensors);
  write_file(scratch / "t.npz", read_file(scratch / "t.npz").substr(0, 200));
  EXPECT_TRUE(fails_with("truncated", [&] { load_inputs(scratch / "t.npz", Graph()); }));
}

}  // namespace
}  // namespace solder::test
