#include "solder/ir/io.h"
#include "solder/passes/targets.h"
#include "support/support.h"

namespace solder::test {
namespace {

const char* const kConstants =
    "float k = {0.25}, float zero = {0}, float low = {-9}, float r = {0.25}, bool on = {1}, "
    "int64[4] split = {0, 0, -1, 2}, int64[3] merge = {0, 0, -1}, int64[1] two = {2}, int64[3] "
    "twice = {2, 1, 1}, int64[4] wide = {0, 4, -1, 2}";

/// The ops that the default passes leave. Its training graph must fuse too, and each target's
/// spelling of both must keep the results.
std::string fused(const std::string& inputs, const std::string& nodes,
                  const std::string& outputs = "y") {
  Graph graph = parse({inputs, nodes, kConstants, outputs});
  Graph training = graph;
  add_weighted_loss(training);
  for (Graph* each : {&graph, &training}) {
    run_checked(*each, {});
    for (const Target target : {Target::onnx, Target::ort}) {
      Graph spelled = *each;
      retarget(spelled, target, 23);
      EXPECT_FALSE(contains(ops(spelled), "Fused"));
      const Verdict verdict = verify(*each, spelled, make_device("cpu"));
      EXPECT_TRUE(verdict.kind == Verdict::Kind::agree)
          << verdict.reason << to_string(verdict.difference);
    }
  }
  EXPECT_EQ(count(training, "FusedAttentionGrad"), count(graph, "FusedAttention"));
  return ops(graph);
}

std::string from_scores(const std::string& nodes, const std::string& outputs = "y") {
  return fused(
      "float[B,2,S,4] q, float[B,2,4,T] kt, float[B,2,T,3] v, float[B,1,1,T] a, float[2,S,T] b, "
      "bool[S,T] m",
      nodes + " y = MatMul(p, v)", outputs);
}

TEST(FusedAttention, TakesScalesMasksGuardAndDropout) {
  const char* const whole = "Transpose FusedAttention";
  EXPECT_EQ(from_scores("s = MatMul(q, kt) p = Softmax(s)"), whole);
  EXPECT_EQ(from_scores("c = Mul(q, k) d = Mul(k, kt) s = MatMul(c, d) e = Add(a, s) w = "
                        "Softmax<axis = 3>(e) n = IsNaN(w) p = Where(n, zero, w)"),
            whole);
  EXPECT_EQ(from_scores("s = MatMul(q, kt) c = Div(s, k) d = Add(c, b) e = Add(d, a) w = "
                        "Softmax(e) p = Dropout(w, r, on)"),
            whole);
  EXPECT_EQ(from_scores("s = MatMul(q, kt) d = Where(m, s, low) e = Add(d, a) p = Softmax(e)"),
            whole);
  EXPECT_EQ(from_scores("s = MatMul(q, kt) d = Add(s, a) e = Where(m, low, d) p = Softmax(e)"),
            "Transpose Not FusedAttention");
}

TEST(FusedAttention, ATargetKeepsTheGuardWhereAMaskIsInfinite) {
  const Graph original =
      parse({"float[1,1,2,4] q", "y = solder.FusedAttention<guards_nan = 1>(q, q, q, m)",
             "float[2,2] m = {0, inf, 0, 0}"});
  for (const Target target : {Target::onnx, Target::ort}) {
    Graph spelled = original;
    retarget(spelled, target, 23);
    EXPECT_EQ(verify(original, spelled, make_device("reference")).kind, Verdict::Kind::agree);
  }
}

TEST(FusedAttention, LeavesNearMisses) {
  EXPECT_EQ(from_scores("s = MatMul(q, kt) p = Softmax<axis = 2>(s)"), "MatMul Softmax MatMul");
  EXPECT_EQ(from_scores("s = MatMul(q, kt) p = Softmax(s)", "y, p"), "MatMul Softmax MatMul");
  EXPECT_EQ(from_scores("s = MatMul(q, kt) w = Softmax(s) n = IsNaN(w) p = Where(n, k, w)"),
            "MatMul Softmax IsNaN Where MatMul");
}

TEST(FusedAttention, TakesHeadsThatAreFoldedIntoTheBatch) {
  EXPECT_TRUE(contains(fused("float[N,S,4] q, float[N,S,4] v, float[N,1,S] a",
                             "t = Transpose<perm = [0, 2, 1]>(v) s = MatMul(q, t) e = Add(s, a) p "
                             "= Softmax(e) y = MatMul(p, v)"),
                       "FusedAttention"));
}

TEST(FusedAttention, TakesSplitSharedAndMergedHeads) {
  const auto heads = [](const char* x) {
    return str("{0}4 = Reshape({0}, split) {0}h = Transpose<perm = [0, 2, 1, 3]>({0}4) ", x);
  };
  const auto repeat = [](const char* x) {
    return str("{0}5 = Unsqueeze({0}h, two) {0}e = Expand({0}5, twice) {0}r = Reshape({0}e, wide) ",
               x);
  };
  EXPECT_EQ(fused("float[B,5,8] q, float[B,3,4] c, float[B,3,4] v",
                  heads("q") + heads("c") + heads("v") + repeat("c") + repeat("v") +
                      "t = Transpose<perm = [0, 1, 3, 2]>(cr) s = MatMul(qh, t) p = Softmax(s) o = "
                      "MatMul(p, vr) u = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(u, merge)"),
            "FusedAttention");
}

TEST(FusedAttention, TakesHeadsThatAreSplitByTheBatchOfAnotherInput) {
  const std::string left = fused(
      "float[B,S,4] q, float[C,6,4] c",
      "b = Shape<end = 1>(q) rest = Constant<value_ints = [-1, 2, 2]>() "
      "sizes = Concat<axis = 0>(b, rest) q4 = Reshape(q, split) c4 = Reshape(c, sizes) "
      "qh = Transpose<perm = [0, 2, 1, 3]>(q4) ch = Transpose<perm = [0, 2, 1, 3]>(c4) "
      "t = Transpose<perm = [0, 1, 3, 2]>(ch) s = MatMul(qh, t) p = Softmax(s) o = MatMul(p, ch) "
      "u = Transpose<perm = [0, 2, 1, 3]>(o) y = Reshape(u, merge)");
  EXPECT_TRUE(contains(left, "FusedAttention")) << left;
  EXPECT_FALSE(contains(left, "Softmax")) << left;
}

TEST(MergeProjections, MakesOneProductOfABertExportsQKV) {
  Graph graph = load_model(source_path("models/bert-tiny.onnx"));
  run_checked(graph, {"merge_projections", "fused_attention"});
  EXPECT_EQ(count(graph, "Split") + count(graph, "Transpose"), 0);
  for (const Node* node : graph.nodes())
    EXPECT_TRUE(!node->is("FusedAttention") ||
                (node->input(0)->producer()->is("Linear") && !node->input(1)));
  EXPECT_EQ(count(graph, "FusedAttention"), 2);
}

}  // namespace
}  // namespace solder::test
