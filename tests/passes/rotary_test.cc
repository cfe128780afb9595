#include "support/support.h"

namespace solder::test {
namespace {

constexpr const char* kPlaces =
    "int64[1] n0 = {0}, int64[1] n1 = {1}, int64[1] n2 = {2}, int64[1] n4 = {4}, int64[1] end = "
    "{99}, int64[1] last = {-1}, "
    "int64[4] by_head = {0,0,3,8}, int64[4] merged = {0,0,0,8}";
constexpr const char* kTwoHalves = "a = Slice(x, n0, n4, last) b = Slice(x, n4, end, last) ";
constexpr const char* kTurn = "p = Mul(x, c) r = Mul(t, s) y = Add(p, r)";

/// The ops after fusing, which must be those of the fused training graph too.
std::string after_rotary(
    const std::string& nodes,
    const std::string& inputs = "float[B,3,5,8] x, float[5,8] c, float[5,8] s") {
  Graph graph = parse({inputs, nodes, kPlaces});
  Graph training = graph;
  run_checked(graph, {"fused_rotary"});
  EXPECT_TRUE(add_weighted_loss(training));
  run_checked(training, {"fused_rotary"});
  EXPECT_EQ(count(training, "FusedRotaryEmbeddingGrad"), count(graph, "FusedRotaryEmbedding"));
  return ops(graph);
}

TEST(Rotary, IsOneOpInEachSpelling) {
  const std::string turned = str("n = Neg(b) t = Concat<axis = -1>(n, a) {}", kTurn);
  EXPECT_EQ(after_rotary(kTwoHalves + turned), "FusedRotaryEmbedding");
  EXPECT_EQ(after_rotary("a, b = Split<axis = 3, num_outputs = 2>(x) " + turned),
            "FusedRotaryEmbedding");
  EXPECT_EQ(after_rotary(str(
                "a = Slice(x, n0, end, last, n2) b = Slice(x, n1, end, last, n2) n = Neg(b) u = "
                "Unsqueeze(n, last) "
                "v = Unsqueeze(a, last) j = Concat<axis = -1>(u, v) t = Reshape(j, merged) {}",
                kTurn)),
            "FusedRotaryEmbedding");
  EXPECT_EQ(
      after_rotary(str("{} ac = Mul(a, c) bs = Mul(b, s) bc = Mul(b, c) sa = Mul(s, a) l = Sub(ac, "
                       "bs) r = Add(bc, sa) "
                       "y = Concat<axis = 3>(l, r)",
                       kTwoHalves),
                   "float[B,3,5,8] x, float[5,4] c, float[5,4] s"),
      "Concat Concat FusedRotaryEmbedding");
}

TEST(Rotary, TakesInTheSplittingOfHeads) {
  EXPECT_EQ(
      after_rotary(str("h = Reshape(z, by_head) x = Transpose<perm = [0,2,1,3]>(h) {} n = Neg(b) t "
                       "= Concat<axis = -1>(n, a) {}",
                       kTwoHalves, kTurn),
                   "float[B,5,24] z, float[5,8] c, float[5,8] s"),
      "FusedRotaryEmbedding");
}

TEST(Rotary, LeavesNearMisses) {
  for (const char* nodes : {"a = Slice(x, n0, n4, last) b = Slice(x, n4, end, last) n = Neg(a) t = "
                            "Concat<axis = -1>(n, b)",
                            "a = Slice(x, n0, n2, last) b = Slice(x, n2, end, last) n = Neg(b) t = "
                            "Concat<axis = -1>(n, a)",
                            "a = Slice(x, n0, end, last, n2) b = Slice(x, n1, end, last, n2) n = "
                            "Neg(b) t = Concat<axis = -1>(n, a)"})
    EXPECT_FALSE(contains(after_rotary(str("{} {}", nodes, kTurn)), "Rotary")) << nodes;
}

TEST(SharedHeads, GoIntoTheStandardAttention) {
  Graph graph = parse({"float[1,4,5,8] q, float[1,2,1,5,8] k, float[1,2,1,5,8] v",
                       "a = Expand(k, copies) b = Reshape(a, heads) c = Expand(v, copies) d = "
                       "Reshape(c, heads) y = Attention(q, b, d)",
                       "int64[5] copies = {1,2,2,5,8}, int64[4] heads = {1,4,5,8}", "y", 23});
  run_checked(graph, {"fused_attention"});
  EXPECT_EQ(ops(graph), "Squeeze Squeeze Attention");
}

}  // namespace
}  // namespace solder::test
