// What holds for any graph. SOLDER_GRAPHS says how many to try, and SOLDER_FIRST_GRAPH from where.
#include <iostream>

#include "properties/random_graph.h"
#include "solder/ir/io.h"
#include "solder/passes/training.h"
#include "solder/runtime/optimize.h"

namespace solder::test {
namespace {

uint64_t setting(const char* name, uint64_t usual) {
  const char* value = std::getenv(name);
  return value ? std::stoull(value) : usual;
}

/// Every other one is a training graph, if it has gradients.
Graph graph_for(uint64_t seed) {
  Graph graph = parse(random_graph(seed));
  if (seed % 2 == 0) return graph;
  GradOptions options;
  for (const Value* input : graph.inputs()) options.parameters.push_back(input->name());
  for (const Value* value : graph.sources()) {
    if (value->constant() && is_float(value->dtype()) && value->constant()->size() > 1 &&
        (seed % 4 == 1 || value->name().back() % 2 == 0))
      options.parameters.push_back(value->name());
  }
  Graph training = graph;
  Builder builder(training);
  Expr loss;
  for (const Graph::Output& output : training.outputs()) {
    const Expr y = builder(output.value);
    if (y->dtype() != training.inputs()[0]->dtype() || (loss && seed % 3 == 0)) continue;
    const Expr term = emit("ReduceSum", {emit("Sin", {y})}, {{"keepdims", 0}});
    loss = loss ? loss + term : term;
  }
  training.add_output("loss", loss.value());
  try {
    differentiate(training, options);
  } catch (const Error&) {
    return graph;
  }
  return training;
}

class Properties : public testing::Test {
 protected:
  void check(uint64_t seed) {
    const Text text = random_graph(seed);
    SCOPED_TRACE(str("graph {}, opset {}: ({}) => ({}) <{}> {{\n{} }}", seed, text.opset,
                     text.inputs, text.outputs, text.constants, text.nodes));
    const Graph original = graph_for(seed);
    Graph graph = original;
    const OptimizeReport report =
        optimize(graph, {.device = seed % 5 == 0 ? reference : cpu, .seed = seed});
    ASSERT_FALSE(report.culprit) << report.culprit->pass << ": "
                                 << to_string(report.culprit->difference);
    const bool shows_something = require_verified(original, graph, report);
    counts["training"] += is_training_graph(graph);
    counts["near misses"] += !near_misses(report.passes).empty();
    for (const auto& [op, count] : report.fused) ++counts[op];

    const std::string bytes = serialize_model(graph);
    Graph again = graph_for(seed);
    PassManager(default_passes()).apply(again);
    EXPECT_TRUE(serialize_model(again) == bytes) << "the same input gave other bytes";

    Graph loaded = deserialize_model(bytes);
    EXPECT_TRUE(serialize_model(loaded) == bytes) << "saving what was loaded gave other bytes";
    const Tensors inputs = generate_inputs(graph);
    EXPECT_TRUE(Executor(loaded, cpu).run(inputs) == Executor(graph, cpu).run(inputs))
        << "what was loaded gave other bits";
    PassManager(default_passes()).apply(loaded);
    EXPECT_TRUE(serialize_model(loaded) == bytes) << "a second run changed\n"
                                                  << to_string(graph) << "to\n"
                                                  << to_string(loaded);

    if (seed % 7 != 0) return;
    retarget(graph, seed % 14 == 0 ? Target::onnx : Target::ort);
    const Graph respelled = parse_model(print_model(graph));
    const Verdict verdict = conclude(original, respelled, verify(original, respelled, cpu));
    EXPECT_EQ(verdict.kind == Verdict::Kind::agree, shows_something) << to_string(verdict);
  }

  /// Other inputs settle what rounding decided on some.
  Verdict conclude(const Graph& original, const Graph& changed, Verdict verdict) const {
    constexpr uint64_t kApart = 1 << 20;
    for (uint64_t attempt = 1; attempt <= 8 && verdict.kind == Verdict::Kind::unverified; ++attempt)
      verdict = verify(original, changed, cpu, {.seed = attempt * kApart});
    return verdict;
  }

  /// Returns false for an original that shows nothing even beside itself, as when an output is all
  /// NaN. Each of its rewrites must then agree on its own.
  bool require_verified(const Graph& original, const Graph& changed, const OptimizeReport& report) {
    const Verdict verdict = conclude(original, changed, report.verdict);
    if (verdict.kind == Verdict::Kind::agree) {
      ++counts["verified by " + to_string(verdict.judge)];
      return true;
    }
    ++counts["showing nothing"];
    EXPECT_EQ(verdict.kind, Verdict::Kind::unverified) << to_string(verdict);
    EXPECT_EQ(verify(original, original, cpu).kind, Verdict::Kind::unverified) << verdict.reason;
    EXPECT_EQ(report.regions_verified, report.regions);
    return false;
  }

  std::shared_ptr<Device> reference = make_device("reference");
  std::shared_ptr<Device> cpu = make_device("cpu", {.threads = 1});
  std::map<std::string, uint64_t> counts;
};

TEST_F(Properties, HoldForRandomGraphs) {
  const uint64_t first = setting("SOLDER_FIRST_GRAPH", 0);
  const uint64_t total = setting("SOLDER_GRAPHS", 300);
  for (uint64_t seed = first; seed < first + total; ++seed)
    EXPECT_NO_THROW(check(seed)) << "graph " << seed;
  for (const auto& [name, count] : counts) std::cout << name << ": " << count << '\n';
  if (total < 100) return;
  EXPECT_GT(counts["verified by onnxruntime"], total / 2);
  EXPECT_LE(counts["showing nothing"], total / 100);
  for (const char* kind : {"training", "near misses", "FusedFeedForward", "FusedFeedForwardGrad",
                           "FusedAttention", "FusedConvolution", "FusedLinearResidualNorm"})
    EXPECT_GT(counts[kind], total / 100) << kind;
}

}  // namespace
}  // namespace solder::test
