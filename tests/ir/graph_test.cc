#include <numbers>

#include "support/support.h"

namespace solder::test {
namespace {

TEST(Dim, IsAProductOfSymbols) {
  const Dim b = Dim::named("B");
  const Dim s = Dim::named("S");
  EXPECT_TRUE(b * s * 4 == s * 2 * Dim::named("B") * 2);
  EXPECT_TRUE(b * s * 64 / (s * 16) == b * 4);
  EXPECT_TRUE(s + s == s * 2);
  EXPECT_TRUE(s + 1 == 1 + s);
  EXPECT_FALSE(s / 2 * 2 == s);
  EXPECT_FALSE(s / b == b / s);
  EXPECT_FALSE(Dim::unknown() == Dim::unknown());
  EXPECT_FALSE((s - 1).is_size());
}

TEST(Dim, BroadcastsWithoutAssumingThatSymbolsAreEqual) {
  const Dim a = Dim::named("A");
  const Dim b = Dim::named("B");
  EXPECT_FALSE(broadcast(a, b) == a || broadcast(a, b) == b);
  EXPECT_TRUE(broadcast(broadcast(a, b), a) == broadcast(b, a));
  const Dim c = Dim::named("C");
  EXPECT_TRUE(broadcast(broadcast(a, b), c) == broadcast(broadcast(c, a), broadcast(b, c)));
  EXPECT_TRUE(broadcast(a, Dim(3)) == 3);
  EXPECT_TRUE(fails_with("do not broadcast", [] { broadcast(Dim(2), Dim(3)); }));
}

std::string type_of(const Text& text) { return to_string(parse(text).find("y")->type()); }

TEST(Shapes, FollowShapeArithmetic) {
  EXPECT_EQ(type_of({"float[B,S,64] x",
                     "s = Shape<end = 2>(x) t = Concat<axis = 0>(s, k) y = Reshape(x, t)",
                     "int64[2] k = {-1, 16}"}),
            "float[B,S,4,16]");
  EXPECT_EQ(type_of({"float[B,S,64] x", "y = Reshape(x, k)", "int64[2] k = {-1, 64}"}),
            "float[B*S,64]");
}

TEST(Shapes, ATableCutToTheSequenceAddsUpToTheSequence) {
  EXPECT_EQ(type_of({"float[B,S] x, float[64] table",
                     "s = Shape<start = 1>(x) cut = Slice(table, zero, s) y = Add(cut, x)",
                     "int64[1] zero = {0}"}),
            "float[B,S]");
}

TEST(Shapes, ComeFromOnnxForOpsWithNoDefinitionAndNotFromAnnotations) {
  EXPECT_EQ(type_of({"float[B,4] x", "a = Softsign(x) y = Relu(a)", "float[1,4] a"}), "float[B,4]");
  EXPECT_EQ(type_of({"float[B,4] x", "a = com.example.Op(x) y = Relu(a)", "float[B,2] a"}),
            "float[B,?]");
}

TEST(Shapes, OfOneNameAreEqualOnlyIfAnOutputNeedsThat) {
  const auto are_equal = [](const std::string& nodes) {
    const Graph graph = parse({"float[N,2] a, float[N,2] b", nodes});
    const Dim& size = graph.find("b")->type().dim(0);
    EXPECT_EQ(size.name(), "N");
    return graph.find("a")->type().dim(0) == size;
  };
  EXPECT_TRUE(are_equal("y = Concat<axis = 1>(a, b)"));
  EXPECT_TRUE(are_equal("y = Gemm<transA = 1>(a, b)"));
  EXPECT_FALSE(are_equal("y = Add(a, b)"));
  EXPECT_FALSE(are_equal("unread = Concat<axis = 1>(a, b) y = Add(a, b)"));
}

TEST(Shapes, InATargetCopyTheInputsIfTheyMayBeZero) {
  const std::string rows = "f = Flatten<axis = 2>(x) s = Shape(x) ";
  EXPECT_EQ(type_of({"float[B,S,4] x", rows + "y = Reshape(f, s)"}), "float[B,unless_zero(S,4),4]");
  EXPECT_EQ(type_of({"float[B,S,4] x", rows + "y = Reshape<allowzero = 1>(f, s)"}), "float[B,S,4]");
  EXPECT_EQ(type_of({"float[B,S,4] x", rows + "y = Reshape(f, s) z = Add(y, x)", "", "y, z"}),
            "float[B,S,4]");
}

TEST(Shapes, ThatContradictAreRefusedByName) {
  EXPECT_TRUE(fails_with("MatMul node 'y': the inner sizes",
                         [] { parse({"float[2,3] x", "y = MatMul(x, x)"}); }));
  EXPECT_TRUE(fails_with("mixes float and double",
                         [] { parse({"float[2] a, double[2] b", "y = Add(a, b)"}); }));
  EXPECT_TRUE(fails_with("cannot reshape", [] {
    parse({"float[5] x", "y = Reshape(x, k)", "int64[2] k = {-1, 2}"});
  }));
}

TEST(Graph, KeepsUseListsAndRefusesCycles) {
  Graph graph = parse({"float[2] x", "a = Relu(x) b = Neg(a) y = Add(a, b)"});
  Value* a = graph.find("a");
  EXPECT_EQ(a->uses().size(), 2U);
  EXPECT_FALSE(graph.redirect({a->producer(), 0}, graph.find("b")));
  EXPECT_TRUE(fails_with("still read", [&] { graph.erase(a->producer()); }));

  graph.replace_all_uses(a, graph.find("x"));
  EXPECT_EQ(remove_dead_code(graph), 1U);
  graph.verify();
  EXPECT_EQ(ops(graph), "Neg Add");
}

TEST(Graph, ListsProducersFirstAfterAnEdit) {
  Graph graph = parse({"float[2] x", "y = Relu(x) z = Neg(x)", "", "y, z"});
  ASSERT_TRUE(graph.redirect({graph.find("y")->producer(), 0}, graph.find("z")));
  EXPECT_EQ(ops(graph), "Neg Relu");
}

TEST(Graph, CopiesAreIndependent) {
  const Graph graph = parse({"float[2] x", "a = Relu(x) y = Neg(a)"});
  Graph copy = graph;
  EXPECT_EQ(to_string(copy), to_string(graph));
  copy.remove_output("y");
  remove_dead_code(copy);
  EXPECT_EQ(copy.node_count(), 0U);
  EXPECT_EQ(ops(graph), "Relu Neg");
}

TEST(Graph, VerifierFindsAWrongType) {
  Graph graph = parse({"float[2] x", "y = Relu(x)"});
  graph.set_type(graph.find("y"), {DType::float32, Shape{3}});
  EXPECT_TRUE(fails_with("gives float[2], but 'y' is float[3]", [&] { graph.verify(); }));
}

TEST(Graph, GivesEachDropoutAStreamOfItsOwn) {
  const Text text{"float[2] x", "a = Dropout(x, r, on) y = Dropout(a, r, on)",
                  "float r = {0.5}, bool on = {1}"};
  const auto seed = [&](const char* name) {
    return parse(text).find(name)->producer()->attributes().integer("seed");
  };
  EXPECT_NE(seed("a"), seed("y"));
  EXPECT_EQ(seed("y"), seed("y"));
}

TEST(Tensor, RoundsToSixteenBits) {
  EXPECT_EQ(round_to(DType::float16, std::numbers::sqrt2), 1.4140625);
  EXPECT_EQ(round_to(DType::bfloat16, 1 + 0x1p-8), 1);
  EXPECT_EQ(round_to(DType::bfloat16, 1 + 0x3p-8), 1 + 0x1p-6);
  EXPECT_TRUE(fails_with("too large", [] { Tensor(DType::float32, {1LL << 40, 1LL << 40}); }));
}

}  // namespace
}  // namespace solder::test
