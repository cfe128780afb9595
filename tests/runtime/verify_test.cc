// Verification finds wrong rewrites, names them, and raises no false alarm.
#include "solder/ir/io.h"
#include "solder/passes/rule.h"
#include "solder/runtime/optimize.h"
#include "support/support.h"

namespace solder::test {
namespace {

using Kind = Verdict::Kind;

Verdict verdict_on(const Text& a, const Text& b, const VerifyOptions& options = {}) {
  return verify(parse(a), parse(b), make_device("cpu"), options);
}

TEST(Verify, TriesSizeOneOnEachAxis) {
  // Squeeze with no axes does nothing, unless an axis is 1.
  for (const char* x : {"float[N,3] x", "float[3,N] x"})
    EXPECT_EQ(verdict_on({x, "y = Neg(x)"}, {x, "s = Squeeze(x) y = Neg(s)"}).kind, Kind::differ);
  const char* x = "float[A,B] x";
  const Verdict verdict = verdict_on({x, "y = Neg(x)"}, {x, "y = Neg(x)"});
  EXPECT_EQ(verdict.trials, 4);
  EXPECT_EQ(verdict_on({"float[2] x", "y = Neg(x)"}, {"float[2] x", "y = Neg(x)"}).trials, 1);
}

TEST(Verify, PassesOverSizesThatTheOriginalCannotTake) {
  const Text text{"float[N,1,H,W] x, float[1,1,11,11] w", "y = Conv(x, w)"};
  EXPECT_EQ(verdict_on(text, text).kind, Kind::agree);
}

TEST(Verify, TriesIntegersBeyondZeroAndOne) {
  EXPECT_EQ(verdict_on({"int64[9] x", "y = Mul(x, x)"}, {"int64[9] x", "y = Abs(x)"}).kind,
            Kind::differ);
}

TEST(Verify, ComparesWhereNanAndInfinityFall) {
  const char* x = "float[9] x";
  EXPECT_TRUE(contains(
      verdict_on({x, "r = Sqrt(x) y = Mul(r, r)"}, {x, "y = Identity(x)"}).difference.mismatch,
      "nan"));
  const char* zero = "float zero = {0}";
  EXPECT_TRUE(
      contains(verdict_on({x, "y = Div(x, zero)", zero}, {x, "a = Abs(x) y = Div(a, zero)", zero})
                   .difference.mismatch,
               "inf"));
}

TEST(Verify, AllowsTheOriginalsOwnRoundingAndNoMore) {
  const char* x = "float[64] x";
  const Text noisy{x, "far = Add(x, k) y = Sub(far, k)", "float k = {20000}"};
  const Verdict verdict = verdict_on(noisy, {x, "y = Identity(x)"});
  EXPECT_EQ(verdict.kind, Kind::agree);
  EXPECT_GT(verdict.difference.largest, 2e-4);
  EXPECT_GT(verdict.difference.noise, 0);
  EXPECT_EQ(verdict_on(noisy, {x, "y = Mul(x, k)", "float k = {1.02}"}).kind, Kind::differ);
  EXPECT_EQ(verdict_on(noisy, {x, "y = Identity(x)"}, {.tolerance = Tolerance{}}).kind,
            Kind::differ);
  EXPECT_EQ(
      verdict_on({x, "y = Tanh(x)"}, {x, "t = Tanh(x) y = Mul(t, k)", "float k = {1.0003}"}).kind,
      Kind::differ);

  const Verdict drowned =
      verdict_on({x, noisy.nodes, "float k = {3000001}"}, {x, "y = Identity(x)"});
  EXPECT_EQ(drowned.kind, Kind::unverified);
  EXPECT_TRUE(contains(drowned.reason, "own rounding decides output 'y'"));
}

TEST(Verify, CutsBothGraphsWhereRoundingDecidesAChoice) {
  const auto model = [](const char* noise, const char* choice) {
    return Text{
        "float[N,64] x",
        str("{} p = Relu(x) r = Sub(back, p) c = Less(r, zero) t = Tanh(x) y = {}", noise, choice),
        "float k = {3}, float more = {3.003}, float zero = {0}"};
  };
  const Text original = model("far = Add(x, k) back = Sub(far, k)", "Where(c, x, k)");
  const char* exact = "back = Identity(x)";
  const Verdict verdict = verdict_on(original, model(exact, "Where(c, x, k)"));
  EXPECT_EQ(verdict.kind, Kind::agree);
  EXPECT_TRUE(contains(verdict.reason, "in pieces"));
  EXPECT_NE(verdict_on(original, model(exact, "Where(c, t, k)")).kind, Kind::agree);
  EXPECT_NE(
      verdict_on(original, model("far = Add(x, more) back = Sub(far, k)", "Where(c, x, k)")).kind,
      Kind::agree);
}

TEST(Verify, ACutHidesNoWrongSignInASmallElement) {
  const auto model = [](const char* noise, const char* small) {
    return Text{
        "float[32,2] x, float[32,2] r",
        str("{} tie = Greater(v, r) s = Cast<to = 1>(tie) t = Mul(x, m) c = Greater(t, zero) "
            "q = Cast<to = 1>(c) y = Add(s, q)",
            noise),
        str("float k = {{3.3}}, float zero = {{0}}, float[2] m = {{1000, {}}}", small)};
  };
  const Text original = model("u = Mul(r, k) v = Div(u, k)", "0.01");
  const char* other_way = "u = Div(r, k) v = Mul(u, k)";
  EXPECT_EQ(verdict_on(original, model(other_way, "0.01")).kind, Kind::agree);
  EXPECT_NE(verdict_on(original, model(other_way, "-0.01")).kind, Kind::agree);
}

TEST(Verify, KeepsIndicesThatOnnxRuntimeDoesNotCheckFromIt) {
  const Text lengths{"float[4,3,2] x, float[1,3,2] w, float[1,3,3] r, int32[3] n",
                     R"(all, y = RNN<hidden_size = 3>(x, w, r, "", n))"};
  const Verdict verdict = verdict_on(lengths, lengths);
  EXPECT_EQ(verdict.kind, Kind::agree);
  EXPECT_TRUE(contains(verdict.reason, "length 0"));
  const Text boxes{"float[1,2,6,5] x, float[4,4] r, int64[4] b", "y = RoiAlign(x, r, b)"};
  EXPECT_EQ(verdict_on(boxes, boxes).judge, Judge::onnxruntime);
}

TEST(Verify, KeepsASettingThatDividesAwayFromZero) {
  const Graph graph = parse({"float[4] x, float[1] speed", "y = Div(x, speed)"});
  for (uint64_t seed = 0; seed < 20; ++seed)
    EXPECT_GE(std::abs(generate_inputs(graph, {}, seed).at("speed").at(0)), 0.5);
}

TEST(Verify, GivesARecurrentStateTheBatchOfTheInput) {
  const Tensors inputs = generate_inputs(parse({"float[?,?] x, float[2,?,8] h", "y = Neg(x)"}));
  EXPECT_EQ(inputs.at("h").sizes()[1], inputs.at("x").sizes()[0]);
}

TEST(Verify, FindsRoomForEachBranch) {
  const auto model = [](const char* last) {
    return Text{"float[B,1,L] x, int64 rate, float[1,1,200] short, float[1,1,400] long",
                str("c = Equal(rate, high) y = If<then_branch = a() => (float[B,1,?] p) {{ q = "
                    "Conv(x, long) p = {}(q) }}, else_branch = b() => (float[B,1,?] r) {{ r = "
                    "Conv(x, short) }}>(c)",
                    last),
                "int64 high = {16000}"};
  };
  EXPECT_EQ(verdict_on(model("Neg"), model("Neg")).kind, Kind::agree);
  EXPECT_EQ(verdict_on(model("Neg"), model("Abs")).kind, Kind::differ);
}

TEST(Verify, IsNotAlarmedWhenItsFirstRunsHappenToRoundWell) {
  // The sum rounds to a multiple of 2^-9, and is moved by up to two of those, so four are allowed.
  const Text noisy{"float[1] x", "far = Add(x, k) y = Sub(far, k)", "float k = {20000}"};
  for (int units = 257; units < 300; ++units) {
    const VerifyOptions options{.inputs = {{"x", floats({static_cast<float>(units) / 512})}}};
    const auto off_by = [&](double more) {
      const Text moved{noisy.inputs, "y = Add(x, k)", str("float k = {{{}}}", more / 512)};
      return verdict_on(noisy, moved, options).kind;
    };
    EXPECT_EQ(off_by(3), Kind::agree) << units;
    EXPECT_EQ(off_by(5), Kind::differ) << units;
  }
}

TEST(Verify, IsNotBlindedByAMaskAFlagOrANarrowTypeElsewhere) {
  const auto with = [](const Text& text, const std::string& right, const std::string& wrong) {
    Text a = text;
    Text b = text;
    a.nodes = right + text.nodes;
    b.nodes = wrong + text.nodes;
    return verdict_on(a, b);
  };
  const auto kind = [&](const Text& text) {
    return with(text, "t = Tanh(x) ", "t = Sigmoid(x) ").kind;
  };
  EXPECT_EQ(kind({"float[9] x, bool[9] m", "y = Where(m, t, k)", "float k = {-1e9}"}),
            Kind::differ);
  EXPECT_EQ(kind({"float[9] x, bool flag", "y = Where(flag, x, t)"}), Kind::differ);
  EXPECT_EQ(kind({"float[9] x", "y = Mul(t, k)", "float k = {1e-7}"}), Kind::unverified);
  EXPECT_EQ(kind({"float[9] x", "y = Add(t, k)", "float k = {inf}"}), Kind::unverified);
  EXPECT_EQ(kind({"float[2,N] x", "y = Slice(t, a, b, c)",
                  "int64[1] a = {20}, int64[1] b = {99}, int64[1] c = {1}"}),
            Kind::unverified);
  EXPECT_EQ(with({"float[9] x, float16[2] h", "z = Neg(h)", "float k = {1.01}", "y, z"},
                 "y = Abs(x) ", "a = Abs(x) y = Mul(a, k) ")
                .kind,
            Kind::differ);
}

TEST(Verify, DoesNotForgetASizeAtWhichTheyDiffered) {
  const char* nodes = "s = Mul(p, k) y = Cast<to = 7>(s)";
  const char* k = "float k = {3e7}";
  EXPECT_NE(verdict_on({"float[N] x", str("p = Softmax(x) {}", nodes), k},
                       {"float[N] x", str("p = Hardmax(x) {}", nodes), k})
                .kind,
            Kind::agree);
}

TEST(Verify, DoesNotBlameARuleForTheOriginalsOverflow) {
  Graph graph = parse({"float16[2,8] x",
                       "big = Mul(x, k) m = ReduceMean(big, last) c = Sub(big, m) q = Mul(c, c) "
                       "v = ReduceMean(q, last) e = Add(v, one) d = Sqrt(e) y = Div(c, d)",
                       "float16 k = {25600}, float16 one = {15360}, int64[1] last = {-1}"});
  // ONNX Runtime computes the original in float32. Solder overflows, and so has no opinion.
  const Verdict verdict = optimize(graph).verdict;
  EXPECT_EQ(verdict.kind, Kind::agree);
  EXPECT_EQ(verdict.judge, Judge::onnxruntime);
}

Pass drops_abs() {
  using namespace patterns;
  return rule_pass("drops_abs", "",
                   {{"abs", op("Abs", {var("x")}), [](const Match& m) { return m["x"]; }}});
}

/// Ten right rewrites, then the wrong one, then more right ones.
Text layers(const char* middle) {
  Text text{"float[N,4] h0, float[4,4] w", "", "", "h10"};
  for (int i = 0; i < 10; ++i) {
    text.nodes +=
        str("c{0} = Identity(h{0}) z{0} = MatMul(c{0}, w) a{0} = {2}(z{0}) h{1} = Tanh(a{0}) ", i,
            i + 1, i == 6 ? middle : "Neg");
  }
  return text;
}

TEST(Bisect, NamesTheFirstWrongRewriteAndReproducesIt) {
  Text text = layers("Abs");
  // This one is right, since its input is positive. It is rewritten first.
  text.nodes += "e = Exp(h10) y = Abs(e)";
  text.outputs = "y";
  Graph graph = parse(text);
  const OptimizeOptions options{.passes = default_passes({drops_abs()})};
  const OptimizeReport report = optimize(graph, options);
  ASSERT_EQ(report.verdict.kind, Kind::differ);
  ASSERT_TRUE(report.culprit);
  EXPECT_EQ(report.culprit->pass, "drops_abs");
  EXPECT_EQ(report.culprit->rule, "abs");
  EXPECT_EQ(report.culprit->nodes, std::vector<std::string>{"Abs node 'a6'"});
  EXPECT_GT(report.culprit->difference.largest, 0.01);
  ASSERT_TRUE(report.culprit->reproducer);
  Graph small = *report.culprit->reproducer;
  EXPECT_EQ(ops(small), "Abs");
  EXPECT_EQ(optimize(small, options).verdict.kind, Kind::differ);
}

TEST(Bisect, FindsAPassThatChangesTheGraphUnannounced) {
  const Pass meddles{"meddles", "", {}, [](Graph& graph, PassReport&) {
                       for (const Node* node : graph.nodes()) {
                         if (node->is("Abs"))
                           graph.replace_all_uses(node->output(), node->input(0));
                       }
                       remove_dead_code(graph);
                     }};
  Graph graph = parse(layers("Abs"));
  const OptimizeReport report = optimize(graph, {.passes = default_passes({meddles})});
  ASSERT_TRUE(report.culprit);
  EXPECT_EQ(report.culprit->pass, "meddles");
  EXPECT_EQ(report.culprit->nodes, std::vector<std::string>{"Tanh node 'h7'"});
  ASSERT_TRUE(report.culprit->reproducer);
  EXPECT_EQ(ops(*report.culprit->reproducer), "Abs Tanh");
}

TEST(Bisect, UsesTheUsersInputs) {
  const Text text{"float[2] x", "s = Add(x, k) y = Abs(s)", "float k = {5}"};
  Graph graph = parse(text);
  EXPECT_EQ(optimize(graph, {.passes = {drops_abs()}}).verdict.kind, Kind::agree);
  graph = parse(text);
  OptimizeOptions options{.passes = {drops_abs()},
                          .inputs = {{"x", Tensor::of(DType::float32, {2}, {1, -7})}}};
  const std::optional<Graph> discreet = optimize(graph, options).culprit->reproducer;
  ASSERT_TRUE(discreet);
  EXPECT_NE(discreet->inputs()[0]->stored()->at(1), -2);
  graph = parse(text);
  options.reproducer_holds_inputs = true;
  const OptimizeReport report = optimize(graph, options);
  ASSERT_TRUE(report.culprit && report.culprit->reproducer);
  EXPECT_EQ(report.culprit->difference.largest, 4);
  EXPECT_EQ(report.culprit->reproducer->inputs()[0]->stored()->at(1), -2);
}

TEST(Regions, AreVerifiedAloneWhereAnUnknownOpStopsTheModel) {
  Text text = layers("Abs");
  text.nodes += "s = Shape(h10) f = Reshape(h10, all) n = Reshape(f, s) y = com.example.Secret(n)";
  text.constants = "int64[1] all = {-1}";
  text.outputs = "y";
  Graph graph = parse(text);
  OptimizeReport report = optimize(graph);
  EXPECT_EQ(report.verdict.kind, Kind::unverified);
  EXPECT_GT(report.regions, 20U);
  EXPECT_EQ(report.regions_verified, report.regions);

  graph = parse(text);
  report = optimize(graph, {.passes = default_passes({drops_abs()})});
  EXPECT_EQ(report.verdict.kind, Kind::differ);
  ASSERT_TRUE(report.culprit && report.culprit->reproducer);
  EXPECT_EQ(report.culprit->nodes, std::vector<std::string>{"Abs node 'a6'"});
}

TEST(Verify, GivesUpOnAModelThatIsTooLarge) {
  const Text input{"float[1000000,1000000] x", "y = Neg(x)"};
  EXPECT_TRUE(contains(verdict_on(input, input).reason, "cannot make up input 'x'"));
  for (const char* from : {"x", "k"}) {
    const Text result{"float x", str("y = Expand({}, sizes)", from),
                      "float k = {1}, int64[2] sizes = {1000000, 1000000}"};
    EXPECT_TRUE(contains(verdict_on(result, result).reason, "memory"));
  }
}

}  // namespace
}  // namespace solder::test
