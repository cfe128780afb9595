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
