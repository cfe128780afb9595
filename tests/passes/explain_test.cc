// What the passes say of the matches that they leave, and nodes that are kept.
#include "solder/ir/bodies.h"
#include "solder/ir/text.h"
#include "solder/passes/precision.h"
#include "support/support.h"

namespace solder::test {
namespace {

std::vector<NearMiss> misses_of(const Text& text) {
  Graph graph = parse(text);
  return near_misses(PassManager(default_passes()).apply(graph));
}

std::string gelu(const std::string& x, const std::string& y) {
  return str(
      "{1}_d = Div({0}, root) {1}_e = Erf({1}_d) {1}_a = Add({1}_e, one) "
      "{1}_m = Mul({0}, {1}_a) {1} = Mul({1}_m, half) ",
      x, y);
}
std::string gelu_constants(const char* root) {
  return str("float root = {{{}}}, float one = {{1}}, float half = {{0.5}}", root);
}

TEST(Explain, SaysWhichNumberWasWanted) {
  for (const auto& [root, reason] : {std::pair("1.41", "wanted 1.41421, found 1.41"),
                                     {"1.414214", "wanted 1.4142136, found 1.414214"}}) {
    const auto misses = misses_of({"float[2,3] x", gelu("x", "y"), gelu_constants(root)});
    ASSERT_EQ(misses.size(), 1U);
    EXPECT_EQ(misses[0].first.reason, reason);
    EXPECT_EQ(misses[0].first.rule, "gelu_erf");
    EXPECT_EQ(misses[0].first.node, "Mul node 'y'");
  }
  EXPECT_TRUE(misses_of({"float[2,3] x", gelu("x", "y"), gelu_constants("1.4142135")}).empty());
  EXPECT_TRUE(misses_of({"float[2,3] x", "y = Mul(x, k)", "float k = {2}"}).empty());
}

TEST(Explain, NamesAnAttributeAndAnInputThatIsNoConstant) {
  auto misses = misses_of({"float[2,3] x, float[3,3] w", "y = Gemm<alpha = 0.5>(x, w)"});
  ASSERT_EQ(misses.size(), 1U);
  EXPECT_TRUE(contains(misses[0].first.reason, "wanted alpha = 1, found alpha = 0.5"));
  misses = misses_of({"float[2,3] x, float root", gelu("x", "y"), gelu_constants("1.4")});
  ASSERT_EQ(misses.size(), 1U);
  EXPECT_TRUE(contains(misses[0].first.reason, "found 'root', which is an input"));
  misses = misses_of(
      {"float[2,3] x, float root", gelu("x", "h") + gelu("h", "y"), gelu_constants("1.4")});
  EXPECT_EQ(misses.at(0).other_nodes.size(), 1U);
}

TEST(Explain, ThirtyLayersMakeOneLine) {
  Text text{"float[2,3] h0, float[3,3] w", "", "", "h30"};
  for (int i = 0; i < 30; ++i) {
    text.nodes += str(
        "z{0} = MatMul(h{0}, w) gelu_out{0} = Gelu(z{0}) h{1} = MatMul(gelu_out{0}, w) ", i, i + 1);
    text.outputs += str(", gelu_out{}", i);
  }
  const auto misses = misses_of(text);
  ASSERT_EQ(misses.size(), 1U);
  EXPECT_EQ(misses[0].first.reason, "'gelu_out0' is also a graph output");
  EXPECT_EQ(misses[0].other_nodes.size(), 29U);
}

TEST(Explain, SaysWhyOnlyPartOfABlockWasFused) {
  const auto misses = misses_of({"float[2,3] x, float[3,3] w, float[3] s",
                                 "n = LayerNormalization(x, s) z = MatMul(n, w) h = Relu(z) "
                                 "o = MatMul(h, w) y = Add(o, x)",
                                 "", "y, n"});
  ASSERT_EQ(misses.size(), 1U);
  EXPECT_EQ(misses[0].first.reason, "'n' is also a graph output");
}

TEST(Keep, NoRewriteTouchesTheNode) {
  const Text text{"float[N,2] x",
                  "k = Neg(w) i = Identity(x) a = MatMul(i, k) b = MatMul(i, k) r = Relu(a) "
                  "s = Shape(r) t = Reshape(b, s) unread = Abs(x) e = Exp(t) y = Add(e, r)",
                  "float[2,2] w = {1, 2, 3, 4}"};
  for (const char* name : {"k", "i", "a", "b", "r", "s", "t", "unread", "e", "y"}) {
    Graph graph = parse(text);
    keep_nodes(graph, {name});
    const Node* node = graph.find(name)->producer();
    const std::string op = node->op();
    run_checked(graph, {});
    PassManager({mixed_precision(DType::float16)}).apply(graph);
    ASSERT_TRUE(graph.find(name)) << name;
    EXPECT_EQ(graph.find(name)->producer(), node);
    EXPECT_EQ(graph.find(name)->producer()->op(), op);
  }
  Graph graph = parse(text);
  EXPECT_TRUE(fails_with("no node to keep", [&] { keep_nodes(graph, {"z*"}); }));
  keep_nodes(graph, {"[ab]"});
  EXPECT_TRUE(contains(run_passes(graph, {}), "MatMul node 'a' is kept"));
}

TEST(Printable, SpellsOutWhatCouldSteerATerminal) {
  EXPECT_EQ(printable("naïve 名前"), "naïve 名前");
  EXPECT_EQ(printable(std::string("a\x1b[2J\n\0", 7)), R"(a\x1b[2J\x0a\x00)");
  EXPECT_EQ(printable("\xc2\x9b \x9b \xc3"), R"(\u009b \x9b \xc3)");
  EXPECT_EQ(printable(std::string("\xe2\x80") + "\xae"), R"(\u202e)");
}

}  // namespace
}  // namespace solder::test
