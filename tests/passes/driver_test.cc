// The driver's legality rules, met by rules that try to break them.
#include "solder/ir/gradient.h"
#include "solder/passes/rule.h"
#include "support/support.h"

namespace solder::test {
namespace {

using patterns::op;
using patterns::var;

/// What the driver said, or "fired". A rewrite that is declined must leave the graph as it was.
std::string attempt(Graph& graph, const Pat& pattern,
                    const std::function<Rewrite(const Match&)>& rewrite) {
  const std::string before = to_string(graph);
  const PassReport report =
      PassManager({rule_pass("mine", "", {{"rule", pattern, rewrite}})}).apply(graph)[0];
  if (report.rewrites > 0) return "fired";
  EXPECT_EQ(to_string(graph), before);
  return report.declined.empty() ? "no match" : report.declined[0].reason;
}

std::string attempt(const Text& text, const Pat& pattern,
                    const std::function<Rewrite(const Match&)>& rewrite) {
  Graph graph = parse(text);
  return attempt(graph, pattern, rewrite);
}

Pat neg_neg() { return op("Neg", {op("Neg", {var("x")}).as("inner")}); }
Rewrite same(const Match& m) { return m["x"]; }

TEST(Driver, KeepsInnerValuesThatOthersRead) {
  const std::string nodes = "a = Neg(x) b = Neg(a) y = Relu(b) ";
  EXPECT_EQ(attempt({"float[2] x", nodes}, neg_neg(), same), "fired");
  EXPECT_EQ(attempt({"float[2] x", nodes, "", "y, a"}, neg_neg(), same),
            "'a' is also a graph output");
  EXPECT_EQ(attempt({"float[2] x, bool c",
                     nodes + "z = If(c) <then_branch = t () => (float[2] p) { p = Abs(a) }, "
                             "else_branch = e () => (float[2] q) { q = Abs(x) }>",
                     "", "y, z"},
                    neg_neg(), same),
            "'a' is also read by If node 'z'");
}

TEST(Driver, LetsAReplacementReadOnlyTheMatchsInputs) {
  Graph graph = parse({"float[2] x, float[2] other", "a = Neg(x) y = Neg(a)"});
  EXPECT_TRUE(
      contains(attempt(graph, neg_neg(), [](const Match& m) { return emit("Abs", {m["inner"]}); }),
               "which it replaces"));
  EXPECT_TRUE(
      contains(attempt(graph, neg_neg(),
                       [&](const Match& m) { return m["x"].builder()(graph.find("other")); }),
               "which the match does not"));
}

TEST(Driver, KeepsTypeAndShapeWhereUnknownIsNotEqual) {
  const Pat sum = var("x") + var("z");
  EXPECT_TRUE(contains(attempt({"float[A] x, float[B] z", "y = Add(x, z)"}, sum, same),
                       "not known to be the same"));
  EXPECT_TRUE(
      contains(attempt({"float[] x", "y = Add(x, x)"}, sum, same), "not known to be the same"));
  EXPECT_TRUE(contains(attempt({"float[2] x", "y = Add(x, x)"}, sum,
                               [](const Match& m) { return cast(m["x"], DType::float64); }),
                       "not known to be the same"));
}

TEST(Driver, RefusesACycle) {
  const auto rewrite = [](const Match& m) {
    const Expr merged = m["x"] * m["z"];
    Rewrite both = merged;
    both.replacements.emplace_back(m["inner"].value(), merged);
    return both;
  };
  EXPECT_TRUE(contains(attempt({"float[2] x", "a = Neg(x) z = Exp(a) y = Sub(a, z)"},
                               op("Neg", {var("x")}).as("inner") - var("z"), rewrite),
                       "cycle"));
}

TEST(Driver, NeverDropsOrDuplicatesARandomOp) {
  const Text text{"float[2] x", "y = Dropout(x, r, on)", "float r = {0.5}, bool on = {1}"};
  const Pat dropout = op("Dropout", {var("x"), var("r"), var("on")}).with_any("seed");
  const auto twice = [](const Match& m) {
    const auto again = [&] {
      return emit("Dropout", {m["x"], m["r"], m["on"]}, m.root().attributes());
    };
    return (again() + again()) / 2;
  };
  EXPECT_EQ(attempt(text, dropout, same), "it would change the random draws");
  EXPECT_EQ(attempt(text, dropout, twice), "it would change the random draws");
}

TEST(Driver, NamesARuleThatDoesNotSettle) {
  EXPECT_TRUE(fails_with("rule 'rule' does not settle", [] {
    attempt({"float[2] x", "y = Neg(x)"}, op("Neg", {var("x")}),
            [](const Match& m) { return -(-(-m["x"])); });
  }));
}

TEST(Patterns, WantDefaultAttributesAndTrueConstants) {
  const Pat softmax = op("Softmax", {var("x")});
  const Text other_axis{"float[2,2] x", "y = Softmax<axis = 0>(x)"};
  EXPECT_EQ(attempt(other_axis, softmax, same),
            "wanted axis = -1, found axis = 0 in Softmax node 'y'");
  EXPECT_EQ(attempt(other_axis, softmax.with("axis", 0), same), "fired");
  EXPECT_EQ(attempt({"float[2] x, float k", "y = Mul(x, k)", "float k = {1}"}, var("x") * 1, same),
            "no match");
  EXPECT_EQ(attempt({"int64[2] x", "y = Mul(x, k)", "int64 k = {0}"}, var("x") * 0.5, same),
            "no match");
  EXPECT_EQ(attempt({"float[2] x", "y = com.example.Softmax(x)"}, softmax, same), "no match");
  EXPECT_EQ(to_string(softmax * 2 || var("x") + patterns::maybe_var("b")),
            "(Mul(Softmax(x), 2) || Add(x, b?))");
}

/// x - (-x), differentiated, and a rule that writes it as 2x.
class Backward : public testing::Test {
 protected:
  Backward() { add_weighted_loss(graph); }
  std::string fuse() {
    return attempt(graph, var("x") - op("Neg", {var("x")}),
                   [](const Match& m) { return 2 * m["x"]; });
  }
  Node& twin(const char* name) const { return *twins_of(*graph.find(name)->producer())[0]; }

  Graph graph = parse({"float[3] u", "x = Tanh(u) n = Neg(x) d = Sub(x, n) y = Mul(d, x)"});
};

TEST_F(Backward, SwapsOnlyItsOwnTermsInASum) {
  const Graph original = graph;
  EXPECT_EQ(fuse(), "fired");
  EXPECT_EQ(ops(graph),
            "Tanh Mul Mul Mul ReduceSum ReduceSumGrad MulGrad MulGrad MulGrad Sum TanhGrad");
  EXPECT_TRUE(verify(original, graph, make_device("reference")).kind == Verdict::Kind::agree);
}

TEST_F(Backward, DeclinesWhenAnInnerGradientIsRead) {
  graph.add_output("inner", twin("d").output(1));
  EXPECT_EQ(fuse(), "the gradient of 'n' is also read elsewhere");
}

TEST_F(Backward, DeclinesWhenOneTermIsReadOnItsOwn) {
  graph.add_output("term", twin("n").output());
  EXPECT_EQ(fuse(), "a part of the gradient of 'x' is read on its own");
}

TEST_F(Backward, DeclinesWhenATermWasForwardedPastItsTwin) {
  Node& old = twin("d");
  NodeSpec spec = old.spec();
  spec.outputs = {false, true};
  graph.replace_all_uses(old.output(1), graph.add_node(spec)->output(1));
  graph.replace_all_uses(old.output(0), old.input(0));
  remove_dead_code(graph);
  EXPECT_TRUE(contains(fuse(), "gives no gradient for 'x'"));
}

TEST_F(Backward, DeclinesWhenATwinHasOtherOperands) {
  ASSERT_TRUE(graph.redirect({&twin("n"), GradLayout().x()}, graph.find("u")));
  EXPECT_TRUE(contains(fuse(), "is not the gradient of"));
}

TEST(PassManager, RunsWhatAPassNeedsAndReportsEach) {
  const Text text{"float[2,2] x, float[2,2] w", "p = MatMul(x, w) y = Relu(p)"};
  Graph graph = parse(text);
  const std::vector<PassReport> reports =
      PassManager({new_pass("fused_linear_activation")}).apply(graph);
  EXPECT_EQ(ops(graph), "FusedLinearActivation");
  EXPECT_EQ(reports.back().pass, "fused_linear_activation");
  EXPECT_EQ(reports.back().rewrites, 1U);

  graph = parse(text);
  PassManager({new_pass("fused_linear_activation")}).skip("raise_linear").apply(graph);
  EXPECT_EQ(ops(graph), "MatMul Relu");
  EXPECT_TRUE(fails_with("unknown pass 'nope'; choose from ", [] { new_pass("nope"); }));
}

// The gradient of x is summed in groups, and some blocks have a term in each of two.
TEST(Driver, RewritesEachOfVeryManyReaders) {
  constexpr int kBlocks = 70;
  std::string nodes = "y0 = Tanh(x)";
  for (int i = 0; i < kBlocks; ++i)
    nodes += str(" s{0} = Sigmoid(x) m{0} = Mul(x, s{0}) y{1} = Add(y{0}, m{0})", i, i + 1);
  Graph graph = parse({"float[3] x", str("{} y = Identity(y{})", nodes, kBlocks)});
  ASSERT_TRUE(add_weighted_loss(graph));
  for (const Node* node : graph.nodes()) EXPECT_LE(node->inputs().size(), 64U);
  const Graph original = graph;
  const Rule swish{"swish", var("x") * patterns::op("Sigmoid", {var("x")}),
                   [](const Match& m) { return emit("Swish", {m["x"]}); }};
  PassManager({rule_pass("swish", "", {swish})}).apply(graph);
  EXPECT_EQ(count(graph, "SwishGrad"), kBlocks);
  EXPECT_EQ(verify(original, graph, make_device("reference")).kind, Verdict::Kind::agree);
}

TEST(PassManager, NamesThePassThatBreaksAGraph) {
  Graph graph = parse({"float[2] x", "y = Relu(x)"});
  const Pass vandal{.name = "vandal",
                    .run = [](Graph& g, PassReport&) { g.set_type(g.find("y"), {DType::int64}); }};
  EXPECT_TRUE(fails_with("pass 'vandal': Relu node 'y' gives float[2]",
                         [&] { PassManager({vandal}).apply(graph); }));
}

// The example of docs/writing-a-pass.md.
TEST(PassManager, RunsOnesOwnPassForwardAndBackward) {
  constexpr patterns::Op kExp{"Exp"};
  constexpr patterns::Op kNeg{"Neg"};
  const Rule sigmoid{"sigmoid", 1 / (1 + kExp(kNeg(var("x")))),
                     [](const Match& m) { return emit("Sigmoid", {m["x"]}); }};
  register_pass(rule_pass("raise_sigmoid", "Turn 1 / (1 + exp(-x)) into Sigmoid", {sigmoid}));
  EXPECT_TRUE(fails_with("already", [&] { register_pass(new_pass("raise_sigmoid")); }));

  Graph graph = parse(
      {"float[4] x", "n = Neg(x) e = Exp(n) s = Add(e, one) y = Div(one, s)", "float one = {1}"});
  add_weighted_loss(graph);
  run_checked(graph, {"raise_sigmoid"});
  EXPECT_EQ(ops(graph), "Sigmoid Mul ReduceSum ReduceSumGrad MulGrad SigmoidGrad");
}

}  // namespace
}  // namespace solder::test
