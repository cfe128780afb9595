// Ops that do nothing, pairs that one op can do, and maps that a weight can take on.
#include "support/support.h"

namespace solder::test {
namespace {

std::string folded_by(const char* pass, const Text& text) {
  Graph graph = parse(text);
  run_checked(graph, {pass, "fold_constants"});
  return ops(graph);
}

constexpr const char* kSliceBounds =
    "int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] back = {-1}, "
    "int64[1] end = {9223372036854775807}, int64[1] start = {-9223372036854775807}";

TEST(WholeSlices, GoUnlessTheyRunBackwardsOrMayCut) {
  const auto left = [](const std::string& operands) {
    return folded_by("identities",
                     {"float[N,3] x", str("s = Slice(x, {}) y = Neg(s)", operands), kSliceBounds});
  };
  EXPECT_EQ(left("zero, end"), "Neg");
  EXPECT_EQ(left("zero, end, one, one"), "Neg");
  EXPECT_EQ(left("back, start, one, back"), "Slice Neg");
  EXPECT_EQ(left("zero, two"), "Slice Neg");
}

TEST(WholeScatters, AreTheirUpdatesIfTheRowsAreInOrder) {
  const auto left = [](const std::string& rows, const char* reduction) {
    return folded_by("identities",
                     {"float[3,2] x, float[3,2] u",
                      str(R"(s = ScatterND<reduction = "{}">(x, rows, u) y = Neg(s))", reduction),
                      "int64[3,1] rows = " + rows});
  };
  EXPECT_EQ(left("{0, 1, 2}", "none"), "Neg");
  EXPECT_EQ(left("{0, 2, 1}", "none"), "ScatterND Neg");
  EXPECT_EQ(left("{0, 1, 2}", "add"), "ScatterND Neg");
  EXPECT_EQ(folded_by("identities",
                      {"float[N,2] x",
                       "s = Shape(x) n = Gather(s, first) r = Range(first, n, step) "
                       "rows = Unsqueeze(r, last) u = Exp(x) z = ScatterND(x, rows, u) y = Neg(z)",
                       "int64 first = {0}, int64 step = {1}, int64[1] last = {-1}"}),
            "Exp Neg");
}

TEST(EmptyWork, Goes) {
  const char* constants =
      "int64[2] none = {0, 0}, int64[2] shift = {1, -1}, int64[1] once = {1}, "
      "float zero = {0}, float one = {1}";
  EXPECT_EQ(folded_by("identities", {"float[3] x",
                                     "a = Pad(x, none) b = Tile(a, once) c = Sub(b, zero) "
                                     "d = Pow(c, one) e = Split<num_outputs = 1>(d) y = Neg(e)",
                                     constants}),
            "Neg");
  EXPECT_EQ(folded_by("identities",
                      {"float[3] x", "a = Pad(x, shift) b = Add(a, zero) y = Neg(b)", constants}),
            "Pad Add Neg");
}

TEST(Pairs, OfSlicesMergeOnDifferentAxes) {
  const auto left = [](const char* axis) {
    return folded_by(
        "merge_pairs",
        {"float[N,M,5] x",
         str("a = Slice(x, one, end, back, two) y = Slice(a, one, end, {})", axis), kSliceBounds});
  };
  EXPECT_EQ(left("one"), "Slice");
  EXPECT_EQ(left("two"), "Slice Slice");
}

TEST(Pairs, OfConcatsMergeOnOneAxis) {
  const auto left = [](int axis) {
    return folded_by("merge_pairs",
                     {"float[N,2] x", str("n = Neg(x) a = Concat<axis = 1>(x, n) b = Concat<axis = "
                                          "1>(n, x) y = Concat<axis = {}>(a, b)",
                                          axis)});
  };
  EXPECT_EQ(left(-1), "Neg Concat");
  EXPECT_EQ(left(0), "Neg Concat Concat Concat");
}

TEST(Pairs, ThatEndInAnUnsqueezeMerge) {
  const auto left = [](const char* nodes) {
    return folded_by("merge_pairs", {"float[A,B,C] x", nodes, kSliceBounds, "y", 13});
  };
  EXPECT_EQ(left("a = Unsqueeze(x, two) y = Unsqueeze(a, zero)"), "Unsqueeze");
  EXPECT_EQ(left("a = ReduceSum<keepdims = 0>(x, two) y = Unsqueeze(a, back)"), "ReduceSum");
  EXPECT_EQ(left("a = ReduceSum<keepdims = 0>(x, two) y = Unsqueeze(a, zero)"),
            "ReduceSum Unsqueeze");
}

TEST(Pairs, OfConstantBoundsMerge) {
  const auto left = [](const char* nodes) {
    return folded_by("merge_pairs",
                     {"float[32] x, float free", nodes, "float low = {-0.5}, float high = {0.25}"});
  };
  EXPECT_EQ(left("a = Relu(x) y = Clip(a, low, high)"), "Clip");
  EXPECT_EQ(left("a = Min(x, high) y = Max(low, a)"), "Clip");
  EXPECT_EQ(left("a = Min(x, low) y = Max(a, high)"), "Clip");
  EXPECT_EQ(left("a = Max(x, low) y = Relu(a)"), "Relu");
  EXPECT_EQ(left("a = Relu(x) y = Clip(a, low, free)"), "Relu Clip");
}

TEST(Pairs, OfAFillAndACastMergeIfThatIsExact) {
  const auto left = [](const char* number) {
    return folded_by(
        "merge_pairs",
        {"float[N] x",
         str("s = Shape(x) f = ConstantOfShape<value = float[1] {{{}}}>(s) y = Cast<to = 7>(f)",
             number)});
  };
  EXPECT_EQ(left("3"), "Shape ConstantOfShape");
  EXPECT_EQ(left("3.5"), "Shape ConstantOfShape Cast");
}

constexpr const char* kFilters =
    "float[2,2,2] w = {1, -2, 3, 4, 0.5, 6, -7, 8}, float[2] b = {1, -1}, float k = {3}, "
    "float[2,1] each = {2, -4}, float[2] along = {2, -4}";

TEST(Convolutions, TakeOnZerosAroundTheirImages) {
  const auto left = [](const char* pads, const char* pad = "Pad(x, pads)") {
    return folded_by(
        "fold_into_convolution",
        {"float[N,2,T] x", str("p = {} y = Conv<pads = [1, 0], strides = [2]>(p, w, b)", pad),
         str("{}, int64[6] pads = {{{}}}", kFilters, pads)});
  };
  EXPECT_EQ(left("0, 0, 2, 0, 0, 1"), "Conv");
  EXPECT_EQ(left("0, 0, 2, 0, 0, -1"), "Pad Conv");
  EXPECT_EQ(left("1, 0, 0, 0, 0, 1"), "Pad Conv");
  EXPECT_EQ(left("0, 0, 1, 0, 0, 1", "Pad(x, pads, k)"), "Pad Conv");
  EXPECT_EQ(left("0, 0, 1, 0, 0, 1", R"(Pad<mode = "edge">(x, pads))"), "Pad Conv");
}

TEST(Convolutions, TakeOnAScaleAndAShiftOfEachChannel) {
  const auto left = [](const char* nodes) {
    return folded_by("fold_into_convolution", {"float[N,2,3] x", nodes, kFilters});
  };
  EXPECT_EQ(left("c = Conv(x, w, b) m = Mul(each, c) y = Sub(m, k)"), "Conv");
  EXPECT_EQ(left("c = ConvTranspose(x, w) m = Div(c, each) y = Add(m, each)"), "ConvTranspose");
  EXPECT_EQ(left("c = Conv(x, w, b) y = Mul(c, along)"), "Conv Mul");
  EXPECT_EQ(left("c = Conv(x, w, b) y = Sub(k, c)"), "Conv Sub");
  EXPECT_EQ(left("c = Conv(x, w) m = Mul(c, k) y = Conv(m, w)"), "Conv Mul Conv");
}

TEST(LinearLayers, TakeOnAScaleAShiftAndABatchNorm) {
  const auto left = [](const char* nodes) {
    return folded_by("fold_into_linear",
                     {"float[2,2] x", nodes,
                      "float[2,2] w = {1, -2, 3, 4}, float[2] b = {1, -1}, float[2] s = {2, 5}, "
                      "float[2,1] rows = {2, -4}"});
  };
  EXPECT_EQ(left("p = Gemm<transB = 1>(x, w, b) m = Mul(p, s) y = Add(m, s)"), "Linear");
  EXPECT_EQ(
      left("p = Gemm<alpha = 2.0, beta = 0.5>(x, w, b) y = BatchNormalization(p, s, b, b, s)"),
      "Gemm");
  EXPECT_EQ(left("p = MatMul(x, w) y = Mul(p, rows)"), "Linear Mul");
}

}  // namespace
}  // namespace solder::test
