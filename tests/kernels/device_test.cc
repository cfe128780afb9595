// Each fast device against the reference.
#include <cmath>

#include "solder/kernels/random.h"
#include "support/devices.h"

namespace solder::test {
namespace {

class Kernels : public OnDevice {
 protected:
  void check(const Text& text) const {
    SCOPED_TRACE(text.inputs + " | " + text.nodes);
    EXPECT_TRUE(matches_reference(text, device));
  }
};

TEST_P(Kernels, EveryOp) {
  for (const Text& text : op_cases("float")) check(text);
}

TEST_P(Kernels, ElementwiseAtAwkwardSizes) {
  for (const char* sizes : {"0,3", "1,1", "1,15", "1,16", "3,17", "7,4801"}) {
    const std::string x = str("float[{}] x", sizes);
    for (const char* op : {"Neg", "Abs", "Exp", "Tanh", "Sigmoid", "Erf", "Relu", "Gelu",
                           R"(Gelu<approximate = "tanh">)"}) {
      check({x, str("y = {}(x)", op)});
    }
    check({x, "e = Exp(x) r = Reciprocal(e) p = Pow(r, k) y = Sqrt(p)", "float k = {3}"});
    check({x, "y = Dropout(x, r, on)", "float r = {0.3}, bool on = {1}"});
    check({str("{}, float[{}] z, bool[{}] c", x, sizes, sizes),
           "s = Sum(x, z, x) e = Exp(z) q = Div(s, e) y = Where(c, q, x)"});
    check({str("{}, float[{}] g, float r", x, sizes), "y = solder.SGD(x, g, r)"});
    check({str("{}, float[{}] g, float r", x, sizes),
           "e = Exp(g) y, m, v = solder.AdamW(x, g, x, e, r, t)", "int64 t = {2}", "y, m, v"});
  }
}

TEST_P(Kernels, BroadcastsAndMoves) {
  for (const char* other : {"[37]", "[31,1]", "[29,1,37]", "[1]", ""}) {
    check({str("float[29,31,37] a, float{} b", other), "p = Sub(b, a) y = Mul(p, b)"});
  }
  check({"float[3,200] x, float[3,1] k",
         R"(y = solder.FusedElementwise<steps = "Sub 1,Max 1,Tanh,Div 1,1 Sub,Min 1">(x, k))"});
  check({"float[29,31,37] x", "y = Transpose<perm = [2, 0, 1]>(x)"});
  check({"float[3,70,40] x", "y = Transpose<perm = [0, 2, 1]>(x)"});
  check({"float[5,6,8] x", "y = Transpose<perm = [1, 0, 2]>(x)"});
  check({"float[11,132] x, int64[2,37] i", "y = Gather(x, i)"});
  check({"float[29,31,37] x, float[29,0,37] none",
         "c = Concat<axis = 1>(x, none, x) a, y = Split<axis = 2, num_outputs = 2>(c)"});
}

TEST_P(Kernels, OtherTypes) {
  for (const char* type : {"int8", "uint16", "int32", "int64", "double"}) {
    for (const char* op : {"Add", "Sub", "Mul", "Max", "Less", "Equal"}) {
      check({"float[5,7] x, float[7] z",
             str("s = Mul(x, k) t = Mul(z, k) p = Abs(s) q = Abs(t) a = CastLike(p, like) "
                 "b = CastLike(q, like) r = {}(a, b) y = Cast<to = 7>(r)",
                 op),
             str("float k = {{100}}, {} like = {{1}}", type)});
    }
  }
  for (const char* op : {"Div", "Mod", "Mod<fmod = 1>", "Pow"}) {
    check({"float[5,2] x", str("s = Mul(x, k) a = Cast<to = 7>(s) y = {}(a, b)", op),
           "float k = {100}, int64[2] b = {3, -7}"});
  }
  for (const char* op : {"ReduceSum", "ReduceMin", "ReduceMax"}) {
    check({"float[7,3,41] x", str("s = Mul(x, k) i = Cast<to = 6>(s) y = {}(i, a)", op),
           "float k = {100}, int64[2] a = {0, 2}"});
  }
  for (const int half : {10, 16})
    check({"float[5,7] x", str("h = Cast<to = {}>(x) t = Transpose(h) y = Cast<to = 1>(t)", half)});
}

TEST_P(Kernels, RowsAtAwkwardSizes) {
  for (const auto& [rows, width] : {std::pair(0, 4),
                                    {3, 0},
                                    {1, 1},
                                    {2, 7},
                                    {3, 16},
                                    {5, 33},
                                    {67, 521},
                                    {9, 2052},
                                    {2, 8200},
                                    {1, 33001}}) {
    const std::string x = str("float[{},{}] x", rows, width);
    check({x, "y = Softmax(x)"});
    check({x, "e = Exp(x) y = ReduceSum(e)"});
    for (const char* axis : {"int64[1] a = {0}", "int64[1] a = {1}"})
      check({x, "e = Exp(x) y = ReduceSum(e, a)", axis});
    check({str("{0}, float[{1}] s, float[{1}] b", x, width), "y = LayerNormalization(x, s, b)"});
  }
  check({"float[3,300,41] x", "e = Exp(x) y = ReduceMean(e, a)", "int64[1] a = {1}"});
}

TEST_P(Kernels, ProductsAtTileEdges) {
  const std::vector<Ints> sizes = {
      {0, 3, 2},  {3, 0, 2},    {3, 2, 0},   {1, 1, 1},   {5, 17, 15}, {6, 16, 16},   {7, 31, 17},
      {2, 3, 49}, {12, 33, 64}, {13, 5, 65}, {4, 769, 9}, {773, 7, 5}, {3, 401, 449}, {61, 67, 71}};
  for (const Ints& s : sizes) {
    const auto [m, k, n] = std::tuple(s[0], s[1], s[2]);
    check({str("float[{},{}] x, float[{},{}] w, float[{}] b", m, k, k, n, n),
           "y = solder.Linear(x, w, b)"});
    check({str("float[{},{}] x, float[{},{}] w", m, k, n, k),
           "y = solder.Linear<transposed = 1>(x, w)"});
  }
  check({"float[3,1,13,19] a, float[2,19,67] b", "y = MatMul(a, b)"});
  check({"float[0,2,3] a, float[0,3,4] b", "y = MatMul(a, b)"});
}

TEST_P(Kernels, ProductsWithConstantWeightsAndLongBatches) {
  for (const auto& [m, k, n] : {std::tuple(1, 3, 2), {13, 801, 147}, {401, 19, 35}}) {
    for (const bool transposed : {false, true}) {
      Graph graph = parse({str("float[{},{}] x, float[{},{}] w, float[{}] b", m, k,
                               transposed ? n : k, transposed ? k : n, n),
                           str("y = solder.Linear<transposed = {:d}>(x, w, b)", transposed)});
      Tensors inputs = generate_inputs(graph);
      const Tensors right = Executor(graph, make_device("cpu", {.threads = 1})).run(inputs);
      graph.replace_all_uses(graph.find("w"), graph.add_initializer("constant", inputs.at("w")));
      EXPECT_TRUE(agree(right, Executor(graph, device).run(inputs), {2e-5, 1e-6}));
    }
  }
  check({"float[3301,7] x, float[7,19] w, float[19] b", "y = solder.Linear(x, w, b)"});
}

TEST_P(Kernels, FusedBlocksAtAwkwardSizes) {
  for (const Ints& s : std::vector<Ints>{{0, 3, 5},
                                         {1, 5, 1},
                                         {7, 17, 65},
                                         {6, 16, 32},
                                         {2, 5, 773},
                                         {1031, 37, 3},
                                         {9, 4100, 2}}) {
    const auto [m, d, h] = std::tuple(s[0], s[1], s[2]);
    const std::string inputs =
        str("float[{0},{1}] x, float[{1},{2}] u, float[{2}] a, float[{2},{1}] v, float[{1}] b, "
            "float[{1}] s, float[{1}] t",
            m, d, h);
    const std::string drops = "ratio1 = 0.2, seed1 = 7, ratio2 = 0.4, seed2 = 9";
    for (const char* norm : {"pre", "post"}) {
      check(
          {inputs,
           str(R"(y = solder.FusedFeedForward<activation = "gelu", norm = "{}", residual = 1, {}>(x, u, a, v, b, s, t))",
               norm, drops)});
    }
    check(
        {inputs,
         R"(y = solder.FusedFeedForward<activation = "gelu_tanh", residual = 1, transposed1 = 1, transposed2 = 1>(x, v, a, u))"});
    check({inputs,
           R"(p = solder.FusedLinearActivation<activation = "relu", ratio = 0.3, seed = 1>(x, u, a)
                      y = solder.FusedLinearResidualNorm<ratio = 0.1, seed = 2>(p, v, b, x, s, t))"});
  }
}

TEST_P(Kernels, GatedBlocksAtAwkwardSizes) {
  for (const Ints& s : std::vector<Ints>{{0, 3, 5}, {1, 5, 1}, {7, 17, 33}, {6, 16, 32}}) {
    check(
        {str("float[{0},{1}] x, float[{1},{3}] u, float[{3}] a, float[{2},{1}] v, float[{1}] s",
             s[0], s[1], s[2], 2 * s[2]),
         R"(y = solder.FusedFeedForward<activation = "swish", gate = "first", norm = "post", norm_kind = "rms", residual = 1, ratio1 = 0.2, seed1 = 7>(x, u, a, v, s, s))"});
  }
}

TEST_P(Kernels, AReluThatIsOffStopsTheGradientWhateverItsGateIs) {
  for (const char* gate : {"nan", "inf"}) {
    Graph graph = parse(
        {"float[3,2] x, float[2,2] u, float[1,2] v, float[2] a",
         R"(b = Add(a, k) y = solder.FusedFeedForward<activation = "relu", gate = "second">(x, u, b, v))",
         str("float[2] k = {{-9, {}}}", gate)});
    ASSERT_TRUE(add_weighted_loss(graph));
    EXPECT_EQ(Executor(graph, device).run(generate_inputs(graph)).at("a.grad").at(0), 0) << gate;
  }
}

TEST_P(Kernels, CrossEntropyOverManyClasses) {
  for (const char* reduction : {"mean", "sum", "none"}) {
    check(
        {"float[4,2100] x",
         str(R"(w = Range(one, end, one) y = SoftmaxCrossEntropyLoss<ignore_index = 7, reduction = "{}">(x, t, w))",
             reduction),
         "int32[4] t = {2099, 7, 0, 1000}, float one = {1}, float end = {2101}"});
  }
}

TEST_P(Kernels, AttentionAtAwkwardSizes) {
  for (const Ints& s : std::vector<Ints>{{0, 3, 2}, {1, 1, 1}, {7, 19, 5}, {13, 6, 17}}) {
    check(
        {str("float[1,2,{0},{2}] q, float[1,1,{1},{2}] k, float[1,1,{1},3] v, bool[{0},{1}] m",
             s[0], s[1], s[2]),
         R"(b = Where(m, zero, low) y = solder.FusedAttention<scale = 0.3, ratio = 0.2, seed = 5, fills_last = 1, fill = -9.0, inputs = "q,k,v,bias,keep">(q, k, v, b, m))",
         "float zero = {0}, float low = {-3}"});
  }
}

TEST_P(Kernels, AttentionKeepsWhatAFullyHiddenRowGives) {
  for (const char* low : {"-inf", "-3.4028235e38", "-10000"}) {
    for (const int guards : {0, 1}) {
      check({"float[1,2,3,4] q, float[1,2,3,4] k",
             str("y = solder.FusedAttention<guards_nan = {}>(q, k, k, b)", guards),
             str("float[3,3] b = {{0, 0, {0}, {0}, {0}, {0}, 0, 0, 0}}", low)});
    }
  }
}

TEST_P(Kernels, MathKeepsItsDigitsAndItsSpecialValues) {
  std::vector<double> values = {0,    -0.0, 1e-20, -1e-6,    88,        89, -87,
                                -200, 1e30, -1e30, HUGE_VAL, -HUGE_VAL, NAN};
  for (int i = -1200; i <= 1200; ++i) values.push_back(i / 100.3);
  const Tensors inputs = {{"x", Tensor::of(DType::float32, {std::ssize(values)}, values)}};
  // GELU's far tail is squeezed through exp(-x²/2), which magnifies the rounding of x².
  for (const auto& [op, relative] : {std::pair("Exp", 3e-7),
                                     {"Tanh", 5e-7},
                                     {"Sigmoid", 4e-7},
                                     {"Erf", 4e-7},
                                     {"Relu", 0},
                                     {"Floor", 0},
                                     {"Ceil", 0},
                                     {"Round", 0},
                                     {"Sqrt", 0},
                                     {"Log", 3e-7},
                                     {"Sin", 4e-7},
                                     {"Cos", 4e-7},
                                     {"Sinh", 5e-7},
                                     {"Cosh", 4e-7},
                                     {"Asin", 4e-7},
                                     {"Acos", 4e-7},
                                     {"Atan", 4e-7},
                                     {"Gelu", 1e-5}}) {
    const Graph graph = parse({"float[N] x", str("y = {}(x)", op)});
    const Tensor right = Executor(graph, make_device("reference")).run(inputs).at("y");
    const Tensor got = Executor(graph, device).run(inputs).at("y");
    for (int64_t i = 0; i < right.size(); ++i) {
      const double y = right.at(i);
      const bool same = got.at(i) == y || (std::isnan(y) && std::isnan(got.at(i)));
      ASSERT_TRUE(same || std::abs(got.at(i) - y) <= relative * std::abs(y) + 1e-37)
          << op << "(" << values[i] << ") is " << got.at(i) << ", not " << y;
    }
  }
}

TEST_P(Kernels, AReluThatIsOffStopsAnInfiniteGradient) {
  for (const char* nodes : {"z = solder.Linear(x, w, b) h = Relu(z)",
                            R"(h = solder.FusedLinearActivation<activation = "relu">(x, w, b))"}) {
    Graph graph = parse({"float[3,4] x, float[4,8] w, float[8] b", str("{} y = Sqrt(h)", nodes)});
    add_weighted_loss(graph);
    for (const auto& on : {device, make_device("reference")}) {
      const Tensor gradient = Executor(graph, on).run(generate_inputs(graph)).at("w.grad");
      for (int64_t i = 0; i < gradient.size(); ++i)
        ASSERT_TRUE(std::isfinite(gradient.at(i))) << nodes;
    }
  }
}

TEST_P(Kernels, LayerNormSurvivesALargeMean) {
  check({"float[3,96] x, float[96] s", "far = Add(x, k) y = LayerNormalization(far, s)",
         "float k = {8192}", "y"});
}

INSTANTIATE_TEST_SUITE_P(Device, Kernels, testing::ValuesIn(fast_devices()),
                         [](const auto& info) { return info.param; });

// Known answers that the authors of Philox publish with Random123.
TEST(Random, IsPhilox) {
  const Philox zeros = Philox{}.encrypt(0);
  EXPECT_EQ(zeros.word[0], 0x6627e8d5U);
  EXPECT_EQ(zeros.word[3], 0x9b00dbd8U);
  const Philox pi =
      Philox{{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}}.encrypt(0x299f31d0a4093822);
  EXPECT_EQ(pi.word[0], 0xd16cfe09U);
  EXPECT_EQ(pi.word[3], 0x24126ea1U);
}

TEST(Random, DropsTheRatioAndDependsOnSeedStepAndStream) {
  constexpr int kCount = 20000;
  const auto share = [](const auto& holds) {
    int hits = 0;
    for (int i = 0; i < kCount; ++i) hits += holds(i);
    return static_cast<double>(hits) / kCount;
  };
  EXPECT_NEAR(share([](int i) { return DropoutRule::of(0.1, 1).keeps({}, i); }), 0.9, 0.01);
  const DropoutRule half = DropoutRule::of(0.5, 1);
  EXPECT_NEAR(share([&](int i) { return half.keeps({}, i) == half.keeps({.seed = 1}, i); }), 0.5,
              0.02);
  EXPECT_NEAR(share([&](int i) { return half.keeps({}, i) == half.keeps({.step = 1}, i); }), 0.5,
              0.02);
  EXPECT_NEAR(
      share([&](int i) { return half.keeps({}, i) == DropoutRule::of(0.5, 2).keeps({}, i); }), 0.5,
      0.02);
}

}  // namespace
}  // namespace solder::test
