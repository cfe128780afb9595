// What users add from outside: options, and rules in text.
#include "solder/passes/rule.h"
#include "solder/runtime/optimize.h"
#include "support/support.h"

namespace solder::test {
namespace {

TEST(PassOptions, AreTypedAndListed) {
  Graph graph = parse({"float[2,2] x", "y = MatMul(x, x)"});
  PassManager({new_pass("mixed_precision", {{"type", "bfloat16"}})}).apply(graph);
  EXPECT_EQ(graph.nodes()[1]->output()->dtype(), DType::bfloat16);
  EXPECT_TRUE(fails_with("no option 'kind'; it takes type",
                         [] { new_pass("mixed_precision", {{"kind", 1}}); }));
  EXPECT_TRUE(fails_with("is an integer, but was given a string",
                         [] { new_pass("fp8_linear", {{"window", "long"}}); }));
  EXPECT_TRUE(fails_with("it takes none", [] { new_pass("dead_code", {{"a", 1}}); }));
  EXPECT_TRUE(fails_with("window of 0", [] { new_pass("fp8_linear", {{"window", 0}}); }));
}

TEST(PassOptions, HoldWhenAnotherPassNeedsIt) {
  Graph graph = parse({"float[2,2] x", "y = MatMul(x, x)"});
  const auto check = [](const Graph& g, PassReport&) {
    EXPECT_EQ(g.nodes()[1]->output()->dtype(), DType::bfloat16);
  };
  PassManager({{"check", "", {"mixed_precision"}, check},
               new_pass("mixed_precision", {{"type", "bfloat16"}})})
      .apply(graph);
}

constexpr const char* kSigmoidRule = R"(
  spelled (x) => (y) {
    one = Constant<value_float = 1.0>()
    n = Neg(x) e = Exp(n) d = Add(e, one) y = Div(one, d)
  }
  sigmoid (x) => (y) { y = Sigmoid(x) })";

Graph spelled_sigmoid(const char* one, const char* outputs = "y") {
  return parse({"float[2,3] x", "n = Neg(x) e = Exp(n) d = Add(k, e) y = Div(k, d)",
                str("float k = {{{}}}", one), outputs});
}

std::string after_rules(Graph graph, const char* rules) {
  const Graph original = graph;
  PassManager(parse_rules(rules)).apply(graph);
  EXPECT_EQ(verify(original, graph, make_device("reference")).kind, Verdict::Kind::agree);
  return ops(graph);
}

TEST(TextRules, FireForwardAndBackward) {
  Graph graph = spelled_sigmoid("1");
  EXPECT_EQ(after_rules(graph, kSigmoidRule), "Sigmoid");
  ASSERT_TRUE(add_weighted_loss(graph));
  EXPECT_TRUE(contains(after_rules(graph, kSigmoidRule), "SigmoidGrad"));
}

TEST(TextRules, LeaveNearMisses) {
  EXPECT_EQ(after_rules(spelled_sigmoid("2"), kSigmoidRule), "Neg Exp Add Div");
  EXPECT_EQ(after_rules(spelled_sigmoid("1", "y, e"), kSigmoidRule), "Neg Exp Add Div");
}

TEST(TextRules, MatchAttributesAndTensors) {
  const char* rules = R"(
    f (x) => (y) { s = Softmax<axis = 0>(x) y = Log(s) }
    g (x) => (y) { y = LogSoftmax<axis = 0>(x) }
    h (x) => (y) { k = Constant<value = float[2] {1, 1}>() y = Mul(x, k) }
    i (x) => (y) { y = Identity(x) })";
  EXPECT_EQ(after_rules(parse({"float[2,2] x", "s = Softmax<axis = 0>(x) y = Log(s)"}), rules),
            "LogSoftmax");
  EXPECT_EQ(after_rules(parse({"float[2,2] x", "s = Softmax<axis = 1>(x) y = Log(s)"}), rules),
            "Softmax Log");
  EXPECT_EQ(after_rules(parse({"float[2] x", "y = Mul(x, k)", "float[2] k = {1, 1}"}), rules),
            "Identity");
  EXPECT_EQ(after_rules(parse({"float[2] x", "y = Mul(x, k)", "float[2] k = {1, 2}"}), rules),
            "Mul");
  EXPECT_EQ(after_rules(parse({"float[1] x", "y = Mul(x, k)", "float[2] k = {1, 1}"}), rules),
            "Mul");
}

TEST(TextRules, MatchOnlyTheKindShapeAndCountThatTheySpell) {
  const char* rules = R"(
    halve (x) => (y) { c = Constant<value_float = 2.0>() y = Div(x, c) }
    a (x) => (y) { c = Constant<value_float = 0.5>() d = CastLike(c, x) y = Mul(x, d) }
    first (x) => (y) { i = Constant<value_int = 0>() g = Gather(x, i) y = ReduceSum<keepdims = 0>(g) }
    b (x) => (y) { y = ReduceMax<keepdims = 0>(x) }
    <opset_import: ["" : 13]> half (x) => (y) { p, q = Split(x) y = ReduceSum<keepdims = 0>(p) }
    c (x) => (y) { y = ReduceMax<keepdims = 0>(x) })";
  const auto after = [&](const Text& text) { return after_rules(parse(text), rules); };
  EXPECT_EQ(after({"float16[2] x", "k = Constant<value = float16 {16384}>() y = Div(x, k)"}),
            "CastLike Mul");
  EXPECT_EQ(after({"int64[2] x", "y = Div(x, k)", "int64 k = {2}"}), "Div");
  EXPECT_EQ(after({"float[2,2] x", "g = Gather(x, i) y = ReduceSum<keepdims = 0>(g)",
                   "int64[1] i = {0}"}),
            "Gather ReduceSum");
  EXPECT_EQ(after({"float[6] x", "p, q, r = Split(x) y = ReduceSum<keepdims = 0>(p)", "", "y", 13}),
            "Split ReduceSum");
}

TEST(TextRules, NeverRoundTheModelsOwnConstants) {
  Graph graph = parse({"float16[2] x", "a = Neg(x) b = Neg(a) y = Pow(b, e)", "float e = {2049}"});
  PassManager(parse_rules("f (x, e) => (y) { a = Neg(x) b = Neg(a) y = Pow(b, e) }"
                          "g (x, e) => (y) { y = Pow(x, e) }"))
      .apply(graph);
  ASSERT_EQ(ops(graph), "Pow");
  EXPECT_EQ(graph.nodes()[0]->input(1)->scalar(), 2049);
}

TEST(TextRules, AnotherRuntimesOpIsUnverified) {
  Graph graph = parse({"float[2] x", "y = Exp(x)"});
  const OptimizeReport report =
      optimize(graph, {parse_rules("f (x) => (y) { y = Exp(x) } g (x) => (y) { y = my.Exp2(x) }")});
  EXPECT_EQ(report.verdict.kind, Verdict::Kind::unverified);
  EXPECT_TRUE(contains(report.verdict.reason, "Exp2"));
}

TEST(TextRules, AWrongOneIsCaughtByDefault) {
  Graph graph = parse({"float[2] x", "y = Exp(x)"});
  EXPECT_EQ(
      optimize(graph, {parse_rules("f (x) => (y) { y = Exp(x) } g (x) => (y) { y = Neg(x) }")})
          .verdict.kind,
      Verdict::Kind::differ);
}

TEST(TextRules, MayEndInAnOpThatIsOnlyCarried) {
  const char* rules = R"(
    f (x) => (y) { one = Constant<value_float = 1.0>() a = Abs(x) d = Add(a, one) y = Div(x, d) }
    <opset_import: ["" : 20]> g (x) => (y) { y = Softsign(x) })";
  EXPECT_EQ(
      after_rules(parse({"float[3] x", "a = Abs(x) d = Add(a, k) y = Div(x, d)", "float k = {1}"}),
                  rules),
      "Softsign");
}

TEST(TextRules, RefuseWhatCannotBeARule) {
  const auto refused = [](const char* words, const char* text) {
    return fails_with(words, [&] { parse_rules(text); });
  };
  EXPECT_TRUE(refused("no functions", ""));
  EXPECT_TRUE(refused("f has no replacement", "f (x) => (y) { y = Neg(x) }"));
  EXPECT_TRUE(refused("1 inputs, and its replacement 2",
                      "f (x) => (y) { y = Neg(x) } g (x, z) => (y) { y = Add(x, z) }"));
  EXPECT_TRUE(refused("does not read itself",
                      "f (x, z) => (y) { y = Neg(x) } g (x, z) => (y) { y = Add(x, z) }"));
  EXPECT_TRUE(
      refused("no rule can match it", "f (x) => (y) { y = a.B(x) } g (x) => (y) { y = Neg(x) }"));
  EXPECT_TRUE(refused("has no op Nag", "f (x) => (y) { y = Neg(x) } g (x) => (y) { y = Nag(x) }"));
  EXPECT_TRUE(refused("line: 2", "f (x) => (y) {\n y = = }"));
}

}  // namespace
}  // namespace solder::test
