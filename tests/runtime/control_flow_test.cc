#include <gmock/gmock.h>

#include <algorithm>

#include "solder/ir/io.h"
#include "support/support.h"

namespace solder::test {
namespace {

Tensor shaped(const Ints& sizes, const std::vector<double>& values) {
  return Tensor::of(DType::float32, sizes, values);
}

TEST(ControlFlow, TheBranchFollowsTheDataFromRunToRun) {
  Executor executor(parse({"float[2] x", R"(s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)
      y = If(c) <then_branch = a () => (float[2] t) { t = Neg(x) }, else_branch = b () => (float[4] e) { e = Concat<axis = 0>(x, x) }>)",
                           "float zero = {0}"}),
                    make_device("cpu"));
  EXPECT_TRUE(executor.run({{"x", shaped({2}, {1, 2})}}).at("y") == shaped({2}, {-1, -2}));
  EXPECT_TRUE(executor.run({{"x", shaped({2}, {1, -2})}}).at("y") == shaped({4}, {1, -2, 1, -2}));
}

TEST(ControlFlow, TheDeviceRunsWhatDecidesASizeAndWhatFollows) {
  const Graph graph = parse({"float[N,2] x", R"(h = MatMul(x, w) s = ReduceSum<keepdims = 0>(h, one)
      c = Greater(s, zero) picked = Compress<axis = 0>(h, c) p = MatMul(picked, w)
      size = Shape(h) y = Reshape(x, size) n = ReduceSum<keepdims = 0>(p) top = Cast<to = 7>(n) z = Range(nil, top, unit))",
                             "float[2,2] w = {2,0,0,2}, float zero = {0}, int64[1] one = {1}, "
                             "int64 nil = {0}, int64 unit = {1}",
                             "p, y, z"});
  Executor executor(graph, make_device("cpu"));
  const auto check = [&](const Tensor& x, const Tensor& p, int64_t count) {
    executor.set_inputs({{"x", x}});
    EXPECT_FALSE(executor.has_outputs());
    EXPECT_EQ(std::ranges::count(executor.profile_step(), "MatMul", &KernelTime::op), 2);
    EXPECT_TRUE(executor.output("p") == p);
    EXPECT_TRUE(executor.output("y") == x);
    EXPECT_EQ(executor.output("z").size(), count);
    EXPECT_EQ(executor.outputs().size(), 3U);
  };
  check(shaped({3, 2}, {1, 2, -3, 1, 0, 1}), shaped({2, 2}, {4, 8, 0, 4}), 16);
  check(shaped({3, 2}, {1, 2, 3, 1, 0, 1}), shaped({3, 2}, {4, 8, 12, 4, 0, 4}), 32);
  check(shaped({3, 2}, {2, 2, 3, 1, 0, 1}), shaped({3, 2}, {8, 8, 12, 4, 0, 4}), 36);
  check(shaped({1, 2}, {1, 1}), shaped({1, 2}, {4, 4}), 8);
}

TEST(ControlFlow, ADrawMayDecideASize) {
  Executor executor(parse({"float[64] x", R"(d, kept = Dropout(x, r, on) places = NonZero(kept)
      y = Compress(d, kept))",
                           "float r = {0.5}, bool on = {1}", "y, places"}),
                    make_device("cpu"));
  const Tensors inputs = {{"x", shaped({64}, std::vector<double>(64, 1))}};
  const Tensors first = executor.run(inputs);
  const int64_t count = first.at("places").size();
  EXPECT_TRUE(first.at("y") == shaped({count}, std::vector<double>(count, 2)));
  EXPECT_FALSE(executor.run(inputs).at("places") == first.at("places"));
}

TEST(ControlFlow, ASequenceStaysWithTheNodeThatWaits) {
  Executor executor(parse({"float[N] x, float[K] parts", R"(sizes = Cast<to = 7>(parts) n = Neg(x)
      list = SplitToSequence(n, sizes) last = SequenceAt(list, end) y = Exp(last))",
                           "int64 end = {-1}"}),
                    make_device("cpu"));
  const Tensor x = shaped({3}, {1, 0, 0});
  EXPECT_TRUE(executor.run({{"x", x}, {"parts", shaped({2}, {1, 2})}}).at("y") ==
              shaped({2}, {1, 1}));
  EXPECT_TRUE(executor.run({{"x", x}, {"parts", shaped({2}, {2, 1})}}).at("y") == shaped({1}, {1}));
}

TEST(ControlFlow, ARefusalListsAllThatIsLacking) {
  const Graph graph = parse_model(R"(<ir_version: 8, opset_import: ["" : 17, "my" : 1]>
      g (float[2] x, bool c) => (float[2] y) { a = my.First(x) b = my.First(a)
        y = If(c) <then_branch = t () => (float[2] u) { u = my.Second(b) }, else_branch = e () => (float[2] v) { v = Elu(b) }> })");
  Executor executor(graph, make_device("cpu"));
  EXPECT_THAT(
      [&] { executor.run(generate_inputs(graph)); },
      testing::ThrowsMessage<Error>(testing::EndsWith("lacks my.First (2 nodes), my.Second")));
}

TEST(ControlFlow, ALoopCarriesStateAndASequenceAndStacksItsTrips) {
  Executor executor(parse({"float[1] x, int64 n", R"(empty = SequenceEmpty()
      last, list, all = Loop(n, on, x, empty) <body = b (int64 i, bool go, float[1] v, seq(float[1]) s) => (bool more, float[1] w, seq(float[1]) t, float[1] seen) {
        w = Add(v, v) t = SequenceInsert(s, w) seen = Neg(v) more = Identity(go) }>
      y = ConcatFromSequence<axis = 0>(list))",
                           "bool on = {1}", "y, all"}),
                    make_device("cpu"));
  const Tensors outputs =
      executor.run({{"x", shaped({1}, {3})}, {"n", Tensor::scalar(DType::int64, 3)}});
  EXPECT_TRUE(outputs.at("y") == shaped({3}, {6, 12, 24}));
  EXPECT_TRUE(outputs.at("all") == shaped({3, 1}, {-3, -6, -12}));
}

TEST(ControlFlow, EachTripDrawsItsOwnMask) {
  const Graph graph = parse(
      {"float[64] x", R"(y = Loop(n, "") <body = b (int64 i, bool go) => (bool more, float[64] d) {
        d = Dropout(x, r, on) more = Identity(go) }> p, q = Split<num_outputs = 2>(y))",
       "int64 n = {2}, float r = {0.5}, bool on = {1}", "p, q"});
  const Tensors outputs = Executor(graph, make_device("cpu")).run(generate_inputs(graph));
  EXPECT_FALSE(outputs.at("p") == outputs.at("q"));
}

TEST(ControlFlow, AStandardOpRunsThroughItsFunctionBody) {
  Executor executor(parse({"float[2] x", "y = LeakyRelu<alpha = 0.25>(x)"}), make_device("cpu"));
  EXPECT_TRUE(executor.run({{"x", shaped({2}, {-4, 4})}}).at("y") == shaped({2}, {-1, 4}));
}

}  // namespace
}  // namespace solder::test
