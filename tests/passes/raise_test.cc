#include "support/support.h"

namespace solder::test {
namespace {

/// The ops left by `pass`. The training graph must come out the same, with equal gradients.
std::string raised(const char* pass, const Text& text) {
  Graph graph = parse(text);
  run_checked(graph, {pass});
  Graph training = parse(text);
  add_weighted_loss(training);
  run_checked(training, {pass});
  EXPECT_TRUE(ops(training).starts_with(ops(graph) + " Mul ReduceSum ")) << ops(training);
  return ops(graph);
}

std::string linear(const std::string& nodes) {
  return raised(
      "raise_linear",
      {"float[B,4,4] x, float[4,4] m, float[4,4] w, float[4] b, float[1,4] row, float[4,1] column",
       nodes});
}

TEST(RaiseLinear, TakesEverySpelling) {
  EXPECT_EQ(linear("p = MatMul(x, w) y = Add(p, b)"), "Linear");
  EXPECT_EQ(linear("t = Transpose(w) p = MatMul(x, t) y = Add(b, p)"), "Linear");
  EXPECT_EQ(linear("t = Transpose<perm = [1, 0]>(w) y = Gemm<transB = 1>(m, t, b)"), "Linear");
  EXPECT_EQ(linear("p = MatMul(x, w) y = Add(p, row)"), "Reshape Linear");
}

TEST(RaiseLinear, ServesEveryReaderOfASharedTranspose) {
  EXPECT_EQ(linear("t = Transpose(w) h = MatMul(x, t) y = MatMul(h, t)"), "Linear Linear");
  EXPECT_EQ(linear("t = Transpose(w) h = MatMul(x, t) y = Mul(h, t)"), "Linear Transpose Mul");
}

TEST(RaiseLinear, LeavesNearMisses) {
  EXPECT_EQ(linear("p = MatMul(x, w) y = Add(p, column)"), "Linear Add");
  EXPECT_EQ(linear("p = MatMul(x, w) y = Sub(b, p)"), "Linear Sub");
  EXPECT_EQ(linear("p = MatMul(x, w) a = Add(p, b) y = Mul(a, p)"), "Linear Add Mul");
  EXPECT_EQ(linear("y = Gemm<alpha = 2.0>(m, w, b)"), "Gemm");
  EXPECT_EQ(linear("y = MatMul(x, x)"), "MatMul");
}

const char* const kGeluConstants =
    "float half = {0.5}, float one = {1}, float two = {2}, float three = {3}, float root = "
    "{1.41421356}, float near = {1.41}, "
    "float inverse = {0.70710678}, float k = {0.044715}, float c = {0.7978845608}, float[1,1,1] "
    "deep = {0.5}";

std::string gelu(const std::string& nodes) {
  return raised("raise_gelu", {"float[3,5] x", nodes, kGeluConstants});
}

TEST(RaiseGelu, TakesAnyOrderAndGrouping) {
  const std::string gate = "a = Div(x, root) e = Erf(a) g = Add(e, one) ";
  EXPECT_EQ(gelu(gate + "p = Mul(x, g) y = Mul(p, half)"), "Gelu");
  EXPECT_EQ(gelu(gate + "p = Mul(half, g) y = Mul(x, p)"), "Gelu");
  EXPECT_EQ(gelu(gate + "p = Mul(x, g) y = Div(p, two)"), "Gelu");
  EXPECT_EQ(gelu("a = Mul(inverse, x) e = Erf(a) g = Add(one, e) p = Mul(x, half) y = Mul(g, p)"),
            "Gelu");
}

TEST(RaiseGelu, KeepsTanhDistinct) {
  const std::string rest = " t = Tanh(u) g = Add(t, one) h = Mul(x, half) y = Mul(h, g)";
  for (const std::string inner :
       {"p = Pow(x, three) q = Mul(p, k) s = Add(x, q) u = Mul(s, c)",
        "p = Mul(k, x) q = Mul(p, x) s = Add(one, q) r = Mul(x, c) u = Mul(r, s)"}) {
    Graph graph = parse({"float[3,5] x", inner + rest, kGeluConstants});
    run_checked(graph, {"raise_gelu"});
    ASSERT_EQ(ops(graph), "Gelu");
    EXPECT_EQ(graph.nodes()[0]->attributes().text("approximate"), "tanh");
  }
}

TEST(RaiseGelu, ComparesLiteralsInTheTensorsType) {
  Graph graph = parse({"float16[5] x",
                       "a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)",
                       "float16 root = {15784}, float16 one = {15360}, float16 half = {14336}"});
  run_checked(graph, {"raise_gelu"});
  EXPECT_EQ(ops(graph), "Gelu");
}

TEST(RaiseGelu, LeavesNearMisses) {
  const char* const spelled = "Div Erf Add Mul Mul";
  EXPECT_EQ(gelu("a = Div(x, near) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, half)"),
            spelled);
  EXPECT_EQ(gelu("a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(x, g) y = Mul(p, deep)"),
            spelled);
  EXPECT_EQ(gelu("a = Div(x, root) e = Erf(a) g = Add(e, one) p = Mul(a, g) y = Mul(p, half)"),
            spelled);
}

TEST(RaiseSwish, TakesAnyFactorButNotAnotherOperand) {
  const auto swish = [](const std::string& nodes) {
    return raised("raise_swish", {"float[3,5] x", nodes, kGeluConstants});
  };
  EXPECT_EQ(swish("s = Sigmoid(x) y = Mul(s, x)"), "Swish");
  EXPECT_EQ(swish("a = Mul(near, x) s = Sigmoid(a) y = Mul(x, s)"), "Swish");
  EXPECT_EQ(swish("n = Neg(x) e = Exp(n) d = Add(e, one) y = Div(x, d)"), "Swish");
  EXPECT_EQ(swish("a = Add(near, x) s = Sigmoid(a) y = Mul(x, s)"), "Add Sigmoid Mul");
}

TEST(RaiseRmsNorm, TakesWideningCastsAndAComputedScale) {
  const auto rms = [](const char* type, int inner, int back) {
    Graph graph =
        parse({str("{0}[3,8] x, {0}[8] w", type),
               str("c = Cast<to = {0}>(x) q = Mul(c, c) m = ReduceMean(q, last) e = Cast<to = "
                   "{0}>(eps) p = Add(m, e) d = Sqrt(p) "
                   "i = Reciprocal(d) u = Mul(c, i) n = Cast<to = {1}>(u) s = Neg(w) y = Mul(s, n)",
                   inner, back),
               "float eps = {0.125}, int64[1] last = {-1}"});
    run_checked(graph, {"raise_rms_norm"});
    return ops(graph);
  };
  EXPECT_EQ(rms("float", 1, 1), "Neg RMSNormalization");
  EXPECT_EQ(rms("float16", 1, 10), "Neg RMSNormalization");
  EXPECT_EQ(rms("float", 10, 1), "Cast Expand RMSNormalization Cast Neg Mul");
}

std::string layer_norm(const std::string& axes, const std::string& rest) {
  return raised("raise_layer_norm",
                {"float[B,4,4] x, float[4] s, float[4] b, float[4,4] wide, float[4,1] column",
                 "m = ReduceMean(x, axes) c = Sub(x, m) q = Pow(c, two) v = ReduceMean(q, axes) e "
                 "= Add(eps, v) d = Sqrt(e) " +
                     rest,
                 "float two = {2}, float eps = {0.125}, " + axes});
}

TEST(RaiseLayerNorm, TakesTrailingAxesWithOrWithoutScaleAndShift) {
  const std::string last = "int64[1] axes = {2}";
  EXPECT_EQ(layer_norm(last, "u = Div(c, d) p = Mul(s, u) y = Add(p, b)"), "LayerNormalization");
  EXPECT_EQ(layer_norm(last, "r = Reciprocal(d) p = Mul(r, s) y = Mul(c, p)"),
            "LayerNormalization");
  EXPECT_EQ(layer_norm(last,
                       "r = Reciprocal(d) f = Mul(r, s) p = Mul(x, f) o = Mul(m, f) t = Sub(b, o) "
                       "y = Add(p, t)"),
            "LayerNormalization");
  EXPECT_EQ(layer_norm(last, "y = Div(c, d)"), "Expand LayerNormalization");
  EXPECT_EQ(layer_norm("int64[2] axes = {-1, 1}", "u = Div(c, d) y = Mul(u, wide)"),
            "LayerNormalization");
}

TEST(RaiseLayerNorm, LeavesNearMisses) {
  EXPECT_EQ(layer_norm("int64[1] axes = {1}", "u = Div(c, d) y = Mul(u, s)"),
            "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul");
  EXPECT_EQ(layer_norm("int64[1] axes = {2}", "u = Div(c, d) y = Mul(u, column)"),
            "Expand LayerNormalization Mul");
  EXPECT_EQ(layer_norm("int64[1] axes = {2}", "u = Div(c, d) y = Add(u, m)"),
            "ReduceMean Sub Pow ReduceMean Add Sqrt Div Add");
}

}  // namespace
}  // namespace solder::test
