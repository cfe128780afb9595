// A batch that is taken in parts has the whole batch's loss and gradient, or is refused.
#include <cmath>

#include "solder/runtime/trainer.h"
#include "support/support.h"

namespace solder::test {
namespace {

/// `e` is a squared error for each of a row's three places, and `m` is a mask over those.
Graph with_loss_of(const std::string& nodes) {
  return parse({"float[N,3] x, float[N,3] m", "a = Mul(x, w) e = Mul(a, a) " + nodes,
                "float[3] w = {1, -2, 0.5}, int64[1] rows = {0}, int64[1] places = {1}, "
                "float one = {1}, int64 zero = {0}",
                "loss"});
}

/// Rows 3 to 5 make a part that the mask hides entirely.
Tensors masked_rows() {
  Tensors data =
      generate_inputs(with_loss_of("loss = ReduceSum(e)"), {{"x", {7, 3}}, {"m", {7, 3}}});
  for (int64_t i = 0; i < 21; ++i) data["m"].set(i, i % 4 != 0 && i / 9 != 1);
  return data;
}

Trainer in_parts(const Graph& model, int64_t size, int64_t parts) {
  return {model,
          masked_rows(),
          {.optimizer = Optimizer{.learning_rate = 0.01},
           .batch_size = size,
           .accumulate = parts,
           .shuffles = false}};
}

TEST(Parts, GiveTheWholeBatchsLossAndGradient) {
  for (const char* nodes : {
           "loss = ReduceSum(e)",
           "loss = ReduceMean(e)",
           "r = ReduceSum(e, places) q = Sqrt(r) loss = ReduceMean(q)",
           "t = Transpose(e) r = ReduceMean(t, places) loss = ReduceSum(r)",
           "k = Mul(e, m) s = ReduceSum(k) n = ReduceSum(m) loss = Div(s, n)",
           "k = Mul(e, m) s = ReduceMean(k) n = ReduceMean(m) loss = Div(s, n)",
           R"(k = Mul(e, m) s = ReduceSum(k, rows) n = ReduceSum(m, rows) c = Max(n, one)
              d = Div(s, c) loss = ReduceMean(d))",
           "s = ReduceSum(e) z = Shape(x) n = Gather(z, zero) f = Cast<to = 1>(n) loss = Div(s, f)",
           "s = ReduceSum(e) t = ReduceMean(a) loss = Add(s, t)",
           "s = ReduceSum(e) p = Mul(w, w) q = ReduceSum(p) loss = Add(s, q)",
       }) {
    for (const bool is_fused : {false, true}) {
      Graph model = with_loss_of(nodes);
      mark_parameters(model);
      if (is_fused) run_passes(model, {});
      Trainer whole = in_parts(model, 7, 1);
      Trainer parts = in_parts(model, 3, 3);
      for (int step = 0; step < 3; ++step) {
        const double measured = parts.evaluate(masked_rows()).loss;
        const double expected = whole.step();
        EXPECT_NEAR(measured, expected, 1e-5 * std::abs(expected)) << nodes;
        EXPECT_NEAR(parts.step(), expected, 1e-5 * std::abs(expected)) << nodes;
      }
    }
  }
}

TEST(Parts, AreRefusedWhereTheLossIsNoSumOfTheirs) {
  for (const char* nodes : {
           "t = Transpose(a) p = MatMul(a, t) loss = ReduceMean(p)",
           "p = Softmax<axis = 0>(a) q = Mul(p, e) loss = ReduceSum(q)",
           "c = ReduceMean(a, rows) d = Sub(a, c) q = Mul(d, d) loss = ReduceMean(q)",
           "s = ReduceMean(e) loss = Sqrt(s)",
           "s = ReduceSum(e) t = ReduceSum(a) loss = Div(s, t)",
           "loss = ReduceMax(e)",
       }) {
    const Graph model = with_loss_of(nodes);
    EXPECT_TRUE(fails_with("cannot be joined", [&] { in_parts(model, 3, 3); })) << nodes;
    Trainer batches = in_parts(model, 3, 1);
    EXPECT_TRUE(std::isfinite(batches.step()));
    EXPECT_TRUE(fails_with("cannot be joined", [&] { batches.evaluate(masked_rows()); })) << nodes;
  }
}

TEST(Parts, OfAFusedTrainingGraphAreWeighedByItsMask) {
  Graph model = with_loss_of(
      "k = Mul(e, m) s = ReduceSum(k) n = ReduceSum(m) c = Max(n, one) "
      "d = Div(s, c) loss = Neg(d)");
  Trainer whole = in_parts(model, 7, 1);
  differentiate(model);
  run_passes(model, {});
  Trainer parts = in_parts(model, 3, 3);
  for (int step = 0; step < 3; ++step) EXPECT_NEAR(parts.step(), whole.step(), 1e-5);
}

}  // namespace
}  // namespace solder::test
