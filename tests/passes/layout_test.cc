#include "support/support.h"

namespace solder::test {
namespace {

/// The ops that the pass leaves. On the training graph too, it must keep the results.
std::string left_by(const char* pass, const Text& text) {
  Graph training = parse(text);
  add_weighted_loss(training);
  run_checked(training, {pass});
  Graph graph = parse(text);
  run_checked(graph, {pass});
  return ops(graph);
}

const char* const kSizes = "s = Shape(x) b = Slice(s, zero, one) n = Slice(s, one, two) ";
const char* const kNumbers =
    "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] three = {3}, int64[1] "
    "six = {6}, int64[1] rest = {-1}";

std::string merged(const std::string& nodes) {
  return left_by("merge_layouts", {"float[B,S,6] x", kSizes + nodes, kNumbers});
}

TEST(ResolveShapes, ReadsEachSizeFromTheEarliestValueThatHasIt) {
  Graph graph = parse({"float[B,S,6] x",
                       "e = Exp(x) t = Transpose(e) s = Shape(t) g = Gather(s, two) h = Mul(g, "
                       "one) y = Expand(one, h)",
                       kNumbers});
  run_checked(graph, {"resolve_shapes"});
  EXPECT_EQ(ops(graph), "Shape Slice Expand");
  EXPECT_EQ(PassManager({new_pass("resolve_shapes")}).apply(graph).back().rewrites, 0U);
}

TEST(MergeLayouts, MakesATargetConstantOnlyWhereThatIsExact) {
  EXPECT_EQ(merged("t = Concat<axis = 0>(b, n, rest, three) y = Reshape(x, t)"), "Reshape");
  EXPECT_EQ(merged("t = Concat<axis = 0>(n, b, six) y = Reshape(x, t)"),
            "Shape Slice Slice Concat Reshape");
}

TEST(MergeLayouts, FindsTheTransposeInAChain) {
  EXPECT_EQ(merged("p = Transpose<perm = [1, 0, 2]>(x) y = Transpose<perm = [2, 1, 0]>(p)"),
            "Transpose");
  EXPECT_EQ(merged("u = Unsqueeze(x, one) p = Transpose<perm = [1, 0, 2, 3]>(u) q = Squeeze(p, "
                   "zero) y = Neg(q)"),
            "Neg");
  EXPECT_EQ(merged("f = Flatten<axis = 2>(x) p = Transpose(f) t = Concat<axis = 0>(six, b, n) y = "
                   "Reshape(p, t)"),
            "Transpose");
}

TEST(MergeLayouts, LeavesAReshapeThatCutsAcrossATranspose) {
  EXPECT_EQ(left_by("merge_layouts",
                    {"float[2,3] x", "p = Transpose(x) q = Reshape(p, s) y = Transpose(q)",
                     "int64[2] s = {2, 3}"}),
            "Transpose Reshape Transpose");
}

TEST(MergeLayouts, DropsOnlyCastsThatLoseNothing) {
  EXPECT_EQ(merged("d = Cast<to = 11>(x) f = Cast<to = 1>(d) y = Neg(f)"), "Neg");
  EXPECT_EQ(merged("h = Cast<to = 10>(x) y = Cast<to = 1>(h)"), "Cast Cast");
  EXPECT_EQ(left_by("merge_layouts", {"int8[3] x", "u = Cast<to = 4>(x) y = Cast<to = 7>(u)"}),
            "Cast Cast");
}

TEST(HoistReshapes, CancelsTheFlatteningAroundLinearLayers) {
  const std::string flat =
      kSizes +
      std::string("f = Flatten<axis = 2>(x) p = MatMul(f, w) g = Relu(p) q = MatMul(g, w) ");
  const auto restored = [&](const std::string& nodes) {
    return left_by("hoist_reshapes", {"float[B,S,6] x, float[6,6] w", flat + nodes, kNumbers});
  };
  EXPECT_EQ(restored("y = Reshape<allowzero = 1>(q, s)"), "Linear Relu Linear");
  EXPECT_EQ(restored("r = Reshape(q, s) y = Add(r, x)"), "Linear Relu Linear Add");
  // From [0,0,6] this gives [0,6,6].
  EXPECT_EQ(restored("y = Reshape(q, s)"), "Shape Flatten Linear Relu Linear Reshape");
  EXPECT_EQ(restored("y = Reshape(q, rest)"), "Flatten Linear Relu Linear Reshape");
}

TEST(Shapes, ConvolutionsOfOneDynamicSizeAgree) {
  const Graph graph = parse({"float[1,1,H] x, float[1,1,3] u, float[1,1,1] v",
                             "a = Conv<strides = [2], pads = [1, 1]>(x, u) b = Conv<strides = "
                             "[2]>(x, v) y = Conv<strides = [2]>(x, u)",
                             "", "a, b, y"});
  EXPECT_TRUE(provably_same(graph.find("a")->type(), graph.find("b")->type()));
  EXPECT_FALSE(provably_same(graph.find("a")->type(), graph.find("y")->type()));
}

}  // namespace
}  // namespace solder::test
