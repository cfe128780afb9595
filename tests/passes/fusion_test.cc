#include "solder/ir/io.h"
#include "solder/models/feed_forward.h"
#include "solder/passes/training.h"
#include "support/support.h"

namespace solder::test {
namespace {

using models::FeedForward;

std::vector<FeedForward> small_variants() {
  std::vector<FeedForward> variants = FeedForward::variants();
  for (FeedForward& variant : variants) {
    variant.input = {2, 3, 5};
    variant.hidden = 7;
    variant.ratio = 0.25;
  }
  return variants;
}

TEST(FusedFeedForward, TakesTheWholeBlockInEveryVariant) {
  for (const FeedForward& variant : small_variants()) {
    SCOPED_TRACE(variant.name());
    Graph graph = variant.build();
    differentiate(graph);
    run_checked(graph, {"fused_feedforward"});
    EXPECT_EQ(ops(graph),
              "Linear FusedFeedForward Linear ReduceMean ReduceMeanGrad LinearGrad "
              "FusedFeedForwardGrad LinearGrad");
  }
}

/// fuse(load(save(grad(g)))) == grad(fuse(g)), in structure and in value.
void expect_law(Graph graph, const GradOptions& options, int blocks) {
  mark_parameters(graph, options);
  Graph trained = graph;
  differentiate(trained, options);
  const Scratch scratch;
  save_model(trained, scratch / "trained.onnx");
  Graph fused_last = load_model(scratch / "trained.onnx");
  run_checked(fused_last, {});

  run_passes(graph, {});
  differentiate(graph, options);
  EXPECT_EQ(count(fused_last, "FusedFeedForward"), blocks);
  EXPECT_EQ(structure(fused_last), structure(graph));
  const Tensors inputs = generate_inputs(graph);
  EXPECT_TRUE(agree(Executor(trained, make_device("reference")).run(inputs),
                    Executor(graph, make_device("cpu")).run(inputs)));
}

TEST(Law, HoldsInEveryVariantWithAnyWeightsFrozen) {
  const std::vector<std::vector<std::string>> choices = {
      {}, {"fc1.*"}, {"fc2.bias"}, {"fc3.weight"}, {"fc4.*"}, {"fc[24].weight", "*[m3].bias"}};
  for (const FeedForward& variant : small_variants()) {
    for (const std::vector<std::string>& parameters : choices) {
      SCOPED_TRACE(variant.name() + " " + join(parameters));
      expect_law(variant.build(), {.parameters = parameters}, 1);
    }
  }
}

/// Three blocks that share all their weights, where the second linear layer is the first
/// transposed.
Graph tied_stack(bool pre, bool residual) {
  std::string nodes = "t = Transpose(w) ";
  for (int i = 0; i < 3; ++i) {
    if (pre) nodes += str("n{0} = LayerNormalization(x{0}, s, b) ", i);
    nodes +=
        str("p{0} = MatMul({1}{0}, w) g{0} = Gelu(p{0}) d{0} = Dropout(g{0}, r, on) q{0} = "
            "MatMul(d{0}, t) ",
            i, pre ? "n" : "x");
    const std::string end = str("{}{}", pre ? "x" : "e", pre ? i + 1 : i);
    nodes += residual ? str("a{0} = Add(q{0}, b) {1} = Add(x{0}, a{0}) ", i, end)
                      : str("{1} = Add(q{0}, b) ", i, end);
    if (!pre) nodes += str("x{} = LayerNormalization({}, s, b) ", i + 1, end);
  }
  return parse({"float[B,4] x0, float[4,6] w, float[4] s, float[4] b",
                nodes + "z = Sin(x3) loss = ReduceSum<keepdims = 0>(z)",
                "float r = {0.25}, bool on = {1}", "loss"});
}

TEST(Law, HoldsOnStackedBlocksWithTiedWeights) {
  for (const bool pre : {false, true}) {
    for (const bool residual : {false, true}) {
      expect_law(tied_stack(pre, residual), {.parameters = {"x0", "w", "s", "b"}}, 3);
      expect_law(tied_stack(pre, residual), {.parameters = {"s"}}, 3);
    }
  }
}

TEST(Law, HoldsOnABertExport) {
  expect_law(load_model(source_path("models/bert-tiny-mlm/model.onnx")), {}, 2);
}

struct Fused {
  std::string ops;
  std::string reasons;
};

Fused fuse(const std::string& nodes, const std::string& outputs = "y") {
  const Text text{
      "float[B,3,4] x, float[4,6] u, float[6,4] v, float[4,4] w, float[4] s, float[3,4] plane, "
      "float[B,1,4] thin, float[B,3,4] z, float[4,6] g1, float[6] c, float[3,4] narrow",
      nodes,
      "float r = {0.25}, bool on = {1}, int64[1] zero = {0}, int64[1] three = {3}, int64[1] six = "
      "{6}, int64[1] last = {-1}",
      outputs};
  Graph training = parse(text);
  add_weighted_loss(training);
  run_checked(training, {});
  Graph graph = parse(text);
  const std::string reasons = run_checked(graph, {});
  for (const Node* node : graph.nodes()) {
    EXPECT_TRUE(!node->op().starts_with("Fused") || count(training, node->op() + "Grad") > 0)
        << ops(training);
  }
  return {ops(graph), reasons};
}

TEST(FusedFeedForward, LeavesOutsideWhatItCannotTake) {
  const std::string block = "p = MatMul(n, u) g = Relu(p) q = MatMul(g, v) ";
  EXPECT_EQ(fuse("n = LayerNormalization(x, s) " + block + "y = Add(q, x)", "y, n").ops,
            "LayerNormalization FusedFeedForward Add");
  EXPECT_EQ(fuse("n = LayerNormalization<axis = 1>(x, plane) " + block + "y = Neg(q)").ops,
            "LayerNormalization FusedFeedForward Neg");
  EXPECT_EQ(fuse("n = Neg(x) " + block + "y = Add(q, z)").ops, "Neg FusedFeedForward Add");
}

TEST(FusedFeedForward, DeclinesWhenTheHiddenValueIsReadAndSaysWhy) {
  const Fused fused = fuse("p = MatMul(x, u) g = Gelu(p) y = MatMul(g, v)", "y, g");
  EXPECT_EQ(fused.ops, "FusedLinearActivation Linear");
  EXPECT_TRUE(contains(fused.reasons, "'g' is also a graph output"));
}

TEST(FusedFeedForward, TakesAGateInEachSpelling) {
  EXPECT_EQ(fuse("n = solder.RMSNormalization(x, s) p = MatMul(n, u) e = Sigmoid(p) a = Mul(p, e) "
                 "q = MatMul(n, g1) b = Add(q, c) h = Mul(b, a) o = MatMul(h, v) y = Add(x, o)")
                .ops,
            "Concat Concat FusedFeedForward");
  const std::string rest = " a = Gelu(second) h = Mul(first, a) y = MatMul(h, narrow)";
  EXPECT_EQ(
      fuse("p = MatMul(x, u) first, second = Split<axis = -1, num_outputs = 2>(p)" + rest).ops,
      "FusedFeedForward");
  const std::string first = "p = MatMul(x, u) first = Slice(p, zero, three, last) ";
  EXPECT_EQ(fuse(first + "second = Slice(p, three, six, last)" + rest).ops, "FusedFeedForward");
  EXPECT_EQ(fuse(first + "second = Identity(first)" + rest).ops, "Linear Slice Gelu Mul Linear");
}

TEST(FusedFeedForward, TakesScaledResiduals) {
  const std::string block = "p = MatMul(x, u) g = Relu(p) q = MatMul(g, v) ";
  EXPECT_EQ(fuse(block + "h = Mul(r, q) y = Add(x, h)").ops, "FusedFeedForward");
  EXPECT_EQ(fuse(block + "h = Mul(x, r) a = Add(h, q) y = LayerNormalization(a, s)").ops,
            "FusedFeedForward");
}

TEST(FusedLinearResidual, TakesASumThatNoNormFollows) {
  const std::string start = "p = MatMul(x, w) d = Dropout(p, r, on) ";
  EXPECT_EQ(fuse(start + "y = Add(x, d)").ops, "FusedLinearResidual");
  EXPECT_TRUE(contains(fuse(start + "y = Add(z, d)").reasons, "may broadcast"));
}

TEST(FusedElementwise, TakesAChainUpToAValueThatIsShared) {
  EXPECT_EQ(fuse("a = Mul(x, s) b = Tanh(a) d = Sub(x, b) y = Div(d, r)").ops, "FusedElementwise");
  EXPECT_EQ(fuse("a = Exp(x) b = Tanh(a) y = Sub(a, b)").ops, "Exp FusedElementwise");
  EXPECT_EQ(fuse("a = Exp(s) y = Mul(x, a)").ops, "Exp Mul");
}

TEST(FusedConvolution, TakesBatchNormResidualAndActivation) {
  const auto fused = [](const std::string& inputs, const std::string& outputs) {
    Graph graph = parse(
        {"float[B,2,H] x" + inputs,
         "c = Conv<pads = [1, 0]>(x, w) n = BatchNormalization(c, s, b, b, s) a = Add(x, n) y = "
         "Relu(a)",
         "float[2,2,2] w = {1, 2, 3, 4, -4, -3, 2, 1}, float[2] s = {0.5, 2}, float[2] b = {1, -3}",
         outputs});
    run_checked(graph, {});
    return ops(graph);
  };
  EXPECT_EQ(fused("", "y"), "FusedConvolution");
  EXPECT_EQ(fused("", "y, c"), "Conv BatchNormalization FusedElementwise");
  EXPECT_EQ(fused(", float[2] s", "y"), "Conv BatchNormalization FusedElementwise");
}

TEST(FusedLinearActivation, TakesDropoutButNotASharedProduct) {
  EXPECT_EQ(fuse("p = MatMul(x, u) g = Gelu(p) y = Dropout(g, r, on)").ops,
            "FusedLinearActivation");
  EXPECT_EQ(fuse("p = MatMul(x, u) g = Gelu(p) y, mask = Dropout(g, r, on)", "y, mask").ops,
            "FusedLinearActivation Dropout");
  EXPECT_EQ(fuse("p = MatMul(x, u) g = Relu(p) y = Mul(g, p)").ops, "Linear FusedElementwise");
}

TEST(FusedLinearResidualNorm, TakesAnyResidualThatDoesNotBroadcast) {
  const std::string start = "p = MatMul(x, w) d = Dropout(p, r, on) ";
  EXPECT_EQ(fuse(start + "n = Neg(x) a = Add(n, d) y = LayerNormalization(a, s)").ops,
            "Neg FusedLinearResidualNorm");
  EXPECT_EQ(fuse(start + "a = Add(d, x) y = LayerNormalization(a, s, s)").ops,
            "FusedLinearResidualNorm");
  const Fused broadcast = fuse(start + "a = Add(d, thin) y = LayerNormalization(a, s)");
  EXPECT_EQ(broadcast.ops, "Linear Dropout Add LayerNormalization");
  EXPECT_TRUE(contains(broadcast.reasons, "may broadcast"));
}

}  // namespace
}  // namespace solder::test
