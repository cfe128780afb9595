#include <cmath>

#include "solder/passes/training.h"
#include "support/support.h"

namespace solder::test {
namespace {

std::string after(const char* pass, const Text& text) {
  Graph graph = parse(text);
  run_checked(graph, {pass});
  return ops(graph);
}

TEST(DeadCode, GoesUnlessItsDomainIsUnknown) {
  Graph graph =
      parse({"float[2] x", "a = Neg(x) b = Softsign(a) c = com.example.Log(x) y = Relu(x)"});
  run_passes(graph, {"dead_code"});
  EXPECT_EQ(ops(graph), "Log Relu");
}

TEST(Identities, Go) {
  EXPECT_EQ(
      after("identities",
            {"float[B,3] x",
             "a = Identity(x) b = Cast<to = 1>(a) c = Transpose<perm = [0, 1]>(b) d = Mul(one, c) "
             "e = Reshape(d, s) r = Relu(e) y = Identity(r)",
             "float one = {1}, int64[2] s = {-1, 3}"}),
      "Relu");
}

TEST(Identities, StayWhereTheyDoSomething) {
  EXPECT_EQ(
      after("identities", {"float[3] x", "a = Mul(x, one) y = Relu(a)", "float[1,1] one = {1}"}),
      "Mul Relu");
  EXPECT_EQ(after("identities", {"float[3,3] x", "a = Transpose(x) y = Relu(a)"}),
            "Transpose Relu");
  EXPECT_EQ(after("identities", {"float[3] x", "y = Identity(x)"}), "Identity");
}

TEST(Sequences, AreReadFromWhereTheirTensorsWereMade) {
  EXPECT_EQ(after("unpack_sequences",
                  {"float[B,5] x",
                   "s = SplitToSequence<axis = 1>(x, two) a = SequenceAt(s, last) "
                   "t = SequenceInsert(s, x) b = ConcatFromSequence<axis = 1>(t) y = Mul(a, b)",
                   "int64 two = {2}, int64 last = {-1}"}),
            "Split Identity Concat Identity Mul");
}

TEST(Sequences, StayWhereOnlyTheRunCanTell) {
  Graph graph = parse({"float[B,4] x, int64 i",
                       "s = SplitToSequence(x) a = SequenceAt(s, first) "
                       "t = SplitToSequence<axis = 1>(x) b = SequenceAt(t, i) y = Add(a, b)",
                       "int64 first = {0}"});
  const std::string said = run_passes(graph, {"unpack_sequences"});
  EXPECT_TRUE(contains(said, "into how many parts"));
  EXPECT_TRUE(contains(said, "'i' is no constant"));
  EXPECT_EQ(ops(graph), "SplitToSequence SequenceAt SplitToSequence SequenceAt Add");
}

TEST(InferenceDropout, GoesOnlyIfItCannotDropAndItsMaskIsUnread) {
  const std::string constants = "float r = {0.5}, float zero = {0}, bool on = {1}, bool off = {0}";
  const auto left = [&](const std::string& dropout, const char* outputs = "y") {
    return after("inference_dropout", {"float[9] x, bool mode",
                                       "d, m = " + dropout + " y = Relu(d)", constants, outputs});
  };
  for (const char* idle : {"Dropout(x)", "Dropout(x, r, off)", "Dropout(x, zero, on)"})
    EXPECT_EQ(left(idle), "Relu");
  for (const char* live : {"Dropout(x, r, on)", "Dropout(x, r, mode)"})
    EXPECT_EQ(left(live), "Dropout Relu");
  EXPECT_EQ(left("Dropout(x)", "y, m"), "Dropout Relu");
}

TEST(CommonSubexpressions, MergeThroughEqualConstants) {
  EXPECT_EQ(after("common_subexpressions",
                  {"float[3] x", "a = Mul(x, p) b = Mul(x, q) c = Exp(a) d = Exp(b) y = Add(c, d)",
                   "float p = {2}, float q = {2}"}),
            "Mul Exp Add");
}

TEST(CommonSubexpressions, LeaveRandomOpsAndOtherAttributes) {
  EXPECT_EQ(after("common_subexpressions",
                  {"float[9] x",
                   "a = Dropout<seed = 1>(x, r, on) b = Dropout<seed = 1>(x, r, on) y = Sub(a, b)",
                   "float r = {0.5}, bool on = {1}"}),
            "Dropout Dropout Sub");
  EXPECT_EQ(after("common_subexpressions",
                  {"float[3,3] x", "a = Softmax<axis = 0>(x) b = Softmax(x) y = Sub(a, b)"}),
            "Softmax Softmax Sub");
}

TEST(CommonSubexpressions, MergeGradOpsToo) {
  Graph graph = parse({"float[3] x", "a = Tanh(x) b = Tanh(x) c = Exp(b) y = Mul(a, c)"});
  add_weighted_loss(graph);
  run_checked(graph, {"common_subexpressions"});
  EXPECT_EQ(count(graph, "Tanh"), 1);
  EXPECT_EQ(count(graph, "TanhGrad"), 1);
}

TEST(Parameters, WithEqualValuesStayApart) {
  for (const bool optimize_first : {false, true}) {
    Graph graph = parse(
        {"float[2] x",
         "a = Mul(x, u) b = Mul(x, v) e = Exp(b) c = Add(a, e) y = ReduceSum<keepdims = 0>(c)",
         "float[2] u = {1, 1}, float[2] v = {1, 1}"});
    if (optimize_first) run_checked(graph, {});
    EXPECT_EQ(differentiate(graph), (std::vector<std::string>{"u", "v"}));
    run_checked(graph, {});
    const Tensors results =
        Executor(graph, make_device("cpu")).run({{"x", Tensor::of(DType::float32, {2}, {1, 2})}});
    EXPECT_FLOAT_EQ(results.at("u.grad").at(1), 2);
    EXPECT_FLOAT_EQ(results.at("v.grad").at(1), 2 * std::exp(2.0));
  }
}

TEST(FoldConstants, FoldsWhatConstantsAndStaticSizesDecide) {
  EXPECT_EQ(after("fold_constants", {"float[B,2] x",
                                     "t = Transpose(w) g = Gemm(t, t) s = Shape(x) n = Gather(s, "
                                     "one) k = CastLike(n, x) p = Mul(g, k) y = MatMul(x, p)",
                                     "float[2,2] w = {1, 2, 3, 4}, int64 one = {1}"}),
            "MatMul");
}

TEST(FoldConstants, NeverBloatsNorFreezesAnInput) {
  EXPECT_EQ(after("fold_constants",
                  {"float[99] x", "c = ConstantOfShape(s) y = Add(x, c)", "int64[1] s = {99}"}),
            "ConstantOfShape Add");
  EXPECT_EQ(after("fold_constants", {"float[2] w", "y = Neg(w)", "float[2] w = {1, 2}"}), "Neg");
  const std::string wide = "float[32] w = {" + join(std::vector<std::string>(32, "1")) + "}";
  EXPECT_EQ(after("fold_constants", {"float[32] x", "n = Neg(w) y = Sum(x, n, w)", wide}),
            "Neg Sum");
  EXPECT_EQ(after("fold_constants", {"float[32] x", "n = Neg(w) y = Sum(x, n)", wide}), "Sum");
}

TEST(FoldConstants, SharesOutAWeightAmongItsSlices) {
  const auto left = [](int second_start) {
    return after("fold_constants",
                 {"float[96] x",
                  "a = Slice(w, zero, half) b = Slice(w, from, end) y = Concat<axis = 0>(a, x, b)",
                  str("float[96] w = {{{}}}, int64[1] zero = {{0}}, int64[1] half = {{48}}, "
                      "int64[1] from = {{{}}}, int64[1] end = {{96}}",
                      join(std::vector<std::string>(96, "1")), second_start)});
  };
  EXPECT_EQ(left(48), "Concat");
  EXPECT_EQ(left(8), "Slice Slice Concat");
}

TEST(FoldConstants, LeavesWhatWouldFailAndSaysWhy) {
  Graph graph = parse({"", "y = Div(a, b)", "int64 a = {1}, int64 b = {0}"});
  EXPECT_TRUE(contains(run_passes(graph, {"fold_constants"}), "division by zero"));
  EXPECT_EQ(ops(graph), "Div");
}

}  // namespace
}  // namespace solder::test
