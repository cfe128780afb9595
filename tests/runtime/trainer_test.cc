// The trainer, and the data-parallel pass with threads for processes.
#include "solder/runtime/trainer.h"

#include <algorithm>

#include <barrier>
#include <cmath>
#include <thread>

#include "solder/ir/file.h"
#include "solder/ir/io.h"
#include "solder/passes/precision.h"
#include "support/devices.h"

namespace solder::test {
namespace {

/// Three classes for each of two places in a row, with sizes that no vector divides.
Graph classifier(double ratio = 0, uint64_t seed = 0) {
  Graph graph =
      parse({"float[N,2,5] x, float[5,7] u, float[7] a, float[7,5] v, float[5] s, float[5,3] head",
             "n = LayerNormalization(x, s) p = MatMul(n, u) z = Add(p, a) h = Gelu(z) "
             "d = Dropout(h, r, on) o = MatMul(d, v) e = Dropout(o, r, on) t = Add(e, x) "
             "f = Dropout(t, r, on) y = MatMul(f, head)",
             str("float r = {{{}}}, bool on = {{1}}", ratio)});
  for (const auto& [name, tensor] : generate_inputs(graph, {}, seed)) {
    if (name == "x") continue;
    graph.store(graph.find(name), tensor);
    graph.make_constant(graph.find(name));
  }
  return graph;
}

/// Rows 2 and 3 have no label that counts.
Tensors examples(int64_t rows = 11) {
  Tensors data = generate_inputs(classifier(), {{"x", {rows, 2, 5}}}, 1);
  Tensor& labels = data["labels"] = Tensor(DType::int32, {rows, 2});
  for (int64_t i = 0; i < 2 * rows; ++i) {
    const bool is_ignored = i % 7 == 0 || i / 4 == 1;
    labels.set(i,
               is_ignored ? -100 : (data.at("x").at(5 * i) > 0) + (data.at("x").at(5 * i + 1) > 0));
  }
  return data;
}

TrainOptions usual(int64_t batch_size = 4) {
  return {.appended = AppendedLoss(),
          .optimizer = Optimizer{Optimizer::Kind::adamw, 0.02},
          .batch_size = batch_size,
          .device = make_device("cpu", {.threads = 1})};
}

std::vector<double> train(Trainer& trainer, int steps) {
  std::vector<double> losses(steps);
  for (double& loss : losses) loss = trainer.step();
  return losses;
}

void expect_close(const std::vector<double>& expected, const std::vector<double>& actual) {
  ASSERT_EQ(expected.size(), actual.size());
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_NEAR(actual[i], expected[i], 2e-5 * std::abs(expected[i])) << "step " << i + 1;
}

TEST(Trainer, LearnsAndGivesTheModelBackWithItsWeights) {
  TrainOptions options = usual(8);
  options.gradient.frozen = {"s"};
  Trainer trainer(classifier(0.05), examples(40), options);
  const Evaluation before = trainer.evaluate(examples(40));
  EXPECT_EQ(trainer.evaluate(examples(40)).loss, before.loss) << "dropout is off";
  EXPECT_NEAR(before.loss, Trainer(classifier(), examples(40), usual(0)).step(), 1e-6);
  train(trainer, 100);
  const Evaluation after = trainer.evaluate(examples(40));
  EXPECT_LT(after.loss, before.loss / 2);
  EXPECT_GT(after.accuracy.value_or(0), before.accuracy.value_or(1) + 0.3);

  const Graph model = trainer.trained_model(true);
  EXPECT_EQ(to_string(model), to_string(classifier(0.05)));
  EXPECT_TRUE(*model.find("u")->constant() == trainer.state("u"));
  EXPECT_TRUE(*model.find("s")->constant() == *classifier().find("s")->constant());
}

TEST(Trainer, EvaluatesDataOfAnySizeButNotWithoutALabel) {
  Trainer trainer(classifier(), examples(), usual());
  for (const int64_t rows : {11, 5, 11})
    EXPECT_NEAR(trainer.evaluate(examples(rows)).loss,
                Trainer(classifier(), examples(rows), usual(0)).step(), 1e-6);
  Tensors ignored = examples(1);
  ignored["labels"] = Tensor::of(DType::int64, {1, 2}, {-100, -100});
  EXPECT_TRUE(fails_with("nothing to measure", [&] { trainer.evaluate(ignored); }));
}

TEST(Trainer, TakesEachRowOnceAnEpochInAnOrderOfItsSeed) {
  const auto epochs = [](uint64_t seed) {
    TrainOptions options = usual();
    options.seed = seed;
    Trainer trainer(classifier(), examples(), options);
    std::vector<Ints> rows(2);
    for (int step = 0; step < 6; ++step, trainer.step()) {
      EXPECT_EQ(trainer.next_rows().size(), step % 3 == 2 ? 3U : 4U);
      for (const int64_t row : trainer.next_rows()) rows[step / 3].push_back(row);
    }
    return rows;
  };
  const std::vector<Ints> rows = epochs(0);
  EXPECT_EQ(rows, epochs(0));
  EXPECT_NE(rows, epochs(1));
  EXPECT_NE(rows[0], rows[1]);
  for (const Ints& epoch : rows)
    EXPECT_TRUE(std::ranges::is_permutation(epoch, Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}));
}

TEST(Trainer, AccumulatingEqualsALargerBatch) {
  for (const Optimizer& optimizer :
       {Optimizer{Optimizer::Kind::adamw, 0.02},
        Optimizer{.learning_rate = 0.1, .momentum = 0.9, .clip_norm = 0.5}}) {
    TrainOptions options = usual(6);
    options.optimizer = optimizer;
    options.shuffles = false;
    Trainer whole(classifier(), examples(), options);
    options.batch_size = 2;
    options.accumulate = 3;
    Trainer parts(classifier(), examples(), options);
    expect_close(train(whole, 6), train(parts, 6));
  }
}

TEST(Trainer, AppliesMomentumClippingAndTheScheduleAsWritten) {
  const Graph model = parse({"float[N,2] x", "y = Mul(x, w)", "float[2] w = {3, 4}"});
  const Tensors data = {{"x", Tensor::of(DType::float32, {1, 2}, {1, 1})},
                        {"labels", Tensor(DType::float32, {1, 2})}};
  Trainer trainer(model, data,
                  {.appended = AppendedLoss{AppendedLoss::Kind::mean_squared_error},
                   .optimizer = Optimizer{.learning_rate = 1, .momentum = 0.5, .clip_norm = 2},
                   .schedule = {2, Schedule::Decay::cosine, 6}});
  // The gradient is w, which keeps its direction.
  double length = 5;
  double velocity = 0;
  for (const double rate : {0.5, 1.0, 1.0, 0.853553391, 0.5, 0.146446609, 0.0, 0.0}) {
    EXPECT_NEAR(trainer.step(), length * length / 2, 1e-4);
    velocity = velocity / 2 + std::clamp(length, -2.0, 2.0);
    length -= rate * velocity;
  }
  EXPECT_EQ((Schedule{0, Schedule::Decay::linear, 4}.factor(1)), 0.75);
}

TEST(Trainer, FrozenLayersGetNoGradOps) {
  Graph graph = classifier();
  differentiate(graph, {add_loss(graph, {}), {}, {"[uavs]"}});
  EXPECT_EQ(count(graph, "MatMulGrad"), 1);
  EXPECT_EQ(count(graph, "GeluGrad") + count(graph, "LayerNormalizationGrad"), 0);
}

TEST(Trainer, SplitsAFixedBatchOnlyIfNoNodeReliesOnIt) {
  const Tensors data = {{"x", Tensor(DType::float32, {4, 2})},
                        {"labels", Tensor(DType::int64, {4})}};
  const char* w = "float[2] w = {1, 2}, int64[2] sizes = {4, -1}";
  EXPECT_NEAR(Trainer(parse({"float[4,2] x", "y = Mul(x, w)", w}), data, usual(3)).step(),
              std::log(2), 1e-6);
  const Graph fixed = parse({"float[4,2] x", "m = Mul(x, w) y = Reshape(m, sizes)", w});
  EXPECT_TRUE(
      fails_with("Reshape node 'y' may rely on that", [&] { Trainer(fixed, data, usual(2)); }));
}

TEST(Checkpoint, ResumesBitForBit) {
  const Scratch folder;
  for (const char* precision : {"fp32", "fp16", "fp8"}) {
    TrainOptions options = usual();
    options.conversions = precision_passes(precision);
    options.schedule = {2, Schedule::Decay::linear, 9};
    Trainer whole(classifier(0.2), examples(), options);
    train(whole, 4);
    whole.save_checkpoint(folder / "c");
    Trainer resumed(classifier(0.2), examples(), options);
    resumed.resume(folder / "c");
    EXPECT_EQ(resumed.steps_done(), 4);
    EXPECT_EQ(train(resumed, 5), train(whole, 5)) << precision;
    EXPECT_EQ(serialize_model(resumed.trained_model()), serialize_model(whole.trained_model()));
  }
}

TEST(Checkpoint, OfAnythingElseIsRefused) {
  const Scratch folder;
  Trainer(classifier(), examples(), usual()).save_checkpoint(folder / "c");
  const auto refuses = [&](const char* words, const Graph& model, const Tensors& data,
                           const TrainOptions& options) {
    EXPECT_TRUE(fails_with(words, [&] { Trainer(model, data, options).resume(folder / "c"); }));
  };
  refuses("another model", classifier(0, 1), examples(), usual());
  refuses("11 rows", classifier(), examples(12), usual());
  TrainOptions options = usual();
  options.optimizer.reset();
  refuses("the optimizer", classifier(), examples(), options);
  options.seed = 1;
  refuses("seed 0, not 1", classifier(), examples(), options);
  write_file(folder / "c", read_file(folder / "c").substr(0, 999));
  refuses("truncated", classifier(), examples(), usual());
}

TEST(Trainer, MemoryStaysFlat) {
  Trainer trainer(classifier(0.1), examples(), usual());
  train(trainer, 30);
  const size_t before = heap_bytes_in_use();
  train(trainer, 1002);
  EXPECT_LE(heap_bytes_in_use(), before + 4096);
}

/// How many sums of more than a loss and its weight this thread has taken part in.
thread_local size_t large_sums = 0;

class ThreadWorld final : public Collective {
 public:
  struct Shared {
    explicit Shared(int size) : all(size), numbers(size) {}
    std::barrier<> all;
    std::vector<std::span<float>> numbers;
  };
  ThreadWorld(Shared& shared, int rank) : shared_(shared), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(shared_.numbers.size()); }
  bool any(bool answer) override { return answer; }
  void sum(std::span<float> numbers) override {
    large_sums += numbers.size() > 64 ? 1 : 0;
    shared_.numbers[rank_] = numbers;
    shared_.all.arrive_and_wait();
    std::vector<float> total(numbers.size());
    for (const std::span<float> part : shared_.numbers)
      std::ranges::transform(total, part, total.begin(), std::plus());
    shared_.all.arrive_and_wait();
    std::ranges::copy(total, numbers.begin());
  }

 private:
  Shared& shared_;
  int rank_;
};

/// The losses that each of three processes sees, and then that on the whole data.
std::vector<std::vector<double>> train_together(
    const Graph& model, const TrainOptions& common,
    const std::function<void(const Trainer&, int rank)>& look = {}) {
  ThreadWorld::Shared shared(3);
  std::vector<std::vector<double>> losses(3);
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < 3; ++rank) {
    threads.emplace_back([&, rank, options = common]() mutable {
      options.device = make_device("cpu", {.threads = 1});
      options.collective = std::make_shared<ThreadWorld>(shared, rank);
      Trainer trainer(model, examples(), options);
      losses[rank] = train(trainer, 7);
      losses[rank].push_back(trainer.evaluate(examples()).loss);
      if (look) look(trainer, rank);
    });
  }
  threads.clear();
  return losses;
}

// Five rows make uneven shards, and the last batch, of one row, empty ones.
TEST(DataParallel, MatchesOneProcessWithDropoutUnevenShardsAndIgnoredLabels) {
  for (const int accumulate : {1, 2}) {
    TrainOptions options = usual(5);
    options.accumulate = accumulate;
    options.shuffles = accumulate == 2;
    options.optimizer->clip_norm = 1;
    Trainer alone(classifier(0.3), examples(), options);
    std::vector<double> expected = train(alone, 7);
    expected.push_back(alone.evaluate(examples()).loss);
    const auto losses = train_together(classifier(0.3), options);
    expect_close(expected, losses[0]);
    EXPECT_EQ(losses[1], losses[0]);
    EXPECT_EQ(losses[2], losses[0]);
  }
}

TEST(DataParallel, AShardedOptimizerTakesTheSameSteps) {
  for (const double momentum : {0.0, 0.9}) {
    TrainOptions options = usual(5);
    if (momentum > 0) options.optimizer = {.learning_rate = 0.1, .momentum = momentum};
    options.accumulate = momentum > 0 ? 2 : 1;
    options.optimizer->clip_norm = 1;
    const std::vector<double> expected = train_together(classifier(0.3), options)[0];
    options.shards_optimizer = true;
    for (const auto& losses : train_together(classifier(0.3), options))
      expect_close(expected, losses);
  }
}

TEST(DataParallel, AllProcessesScaleFp8Alike) {
  for (const bool float16_master : {false, true}) {
    TrainOptions options = usual(5);
    options.conversions = precision_passes("fp8", {.float16_master = float16_master});
    options.shards_optimizer = float16_master;
    std::vector<Tensor> scalings(3);
    const auto losses =
        train_together(classifier(), options, [&](const Trainer& trainer, int rank) {
          scalings[rank] = trainer.state("u.fp8.input").value_or(Tensor());
        });
    Trainer alone(classifier(), examples(), options);
    const std::vector<double> expected = train(alone, 7);
    for (size_t i = 0; i < expected.size(); ++i)
      EXPECT_NEAR(losses[0][i], expected[i], expected[i] / 8) << "step " << i + 1;
    EXPECT_GT(scalings[0].size(), 1);
    EXPECT_EQ(scalings[1], scalings[0]);
    EXPECT_EQ(scalings[2], scalings[0]);
  }
}

TEST(DataParallel, OnlyTheLastBatchOfAStepReducesGradients) {
  std::vector<size_t> summed;
  for (const int accumulate : {1, 3}) {
    TrainOptions options = usual(3);
    options.accumulate = accumulate;
    train_together(classifier(), options, [&](const Trainer&, int rank) {
      if (rank == 0) summed.push_back(std::exchange(large_sums, 0));
    });
  }
  EXPECT_EQ(summed, std::vector<size_t>(2, 7));
}

TEST(DataParallel, ComposesWithFusionInEitherOrder) {
  Graph first = classifier(0.3);
  differentiate(first, {add_loss(first, {})});
  Graph last = first;
  TrainOptions options = usual(5);
  options.appended.reset();
  Trainer alone(first, examples(), options);
  std::vector<double> expected = train(alone, 7);
  expected.push_back(alone.evaluate(examples()).loss);

  const Pass small_buckets = new_pass("data_parallel", {{"bucket_bytes", 150}});
  PassManager({small_buckets}).apply(first);
  run_passes(first, {});
  run_passes(last, {});
  PassManager({small_buckets}).apply(last);
  for (const Graph& graph : {first, last}) {
    EXPECT_EQ(count(graph, "FusedFeedForwardGrad"), 1);
    EXPECT_GT(count(graph, "AllReduce"), 1);
    expect_close(expected, train_together(deserialize_model(serialize_model(graph)), options)[0]);
  }
}

class Shards : public OnDevice {};

TEST_P(Shards, DrawTheMasksOfTheirRows) {
  for (
      const char* nodes :
      {"y = Dropout(x, r, on)",
       R"(y = solder.FusedLinearActivation<activation = "gelu", ratio = 0.5, seed = 1>(x, w))",
       R"(y = solder.FusedLinearResidualNorm<ratio = 0.5, seed = 1>(x, w, s, x, s))",
       R"(y = solder.FusedAttention<ratio = 0.5, seed = 1, heads = 1, kv_heads = 1, merges_heads = 1>(x, x, x))"}) {
    for (const int width : {3, 4}) {
      const Graph graph = parse({str("float[N,3,{0}] x, float[{0},{0}] w, float[{0}] s", width),
                                 nodes, "float r = {0.5}, bool on = {1}"});
      const auto after_first_row = [](const Tensor& x) {
        return Tensor(x.dtype(), {4, x.sizes()[1], x.sizes()[2]},
                      std::string(x.bytes().substr(x.byte_size() / 5)));
      };
      Tensors inputs = generate_inputs(graph, {{"x", {5, 3, width}}});
      const Tensor whole = Executor(graph, make_device("reference")).run(inputs).at("y");
      inputs["x"] = after_first_row(inputs["x"]);
      Executor part(graph, device);
      part.set_shard({1, 4});
      EXPECT_TRUE(agree({{"y", after_first_row(whole)}}, part.run(inputs))) << nodes;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Device, Shards,
                         testing::Values("reference", "cpu", "emulated_shuffled", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace solder::test
