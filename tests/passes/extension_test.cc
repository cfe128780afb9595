// What users add from outside: options, and rules in text.
#include "solder/passes/rule.h"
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
  EXPECT_TRUE(refused("line: 2", "f (x) => (y) {\n y = = }"));
}

}  // namespace
}  // namespace solder::test
