// In 16 bits, a fused SiLU block agrees with its plain graph and with the concatenated-weight form.
#include <cmath>
#include <map>
#include <random>

#include "solder/ir/builder.h"
#include "support/devices.h"

namespace solder::test {
namespace {

constexpr int64_t kBatch = 5;
constexpr int64_t kHidden = 1024;

struct Block {
  Tensor x, up, gate, down, up_bias, gate_bias, down_bias;

  Block(DType dtype, int64_t sequence, int64_t width) {
    std::mt19937 random(sequence * width);
    // Sums of so many standard normal products would overflow float16.
    std::normal_distribution normal(0.0F, dtype == DType::float16 ? 0.25F : 1.0F);
    const auto draw = [&](const Ints& sizes) {
      Tensor tensor(dtype, sizes);
      for (int64_t i = 0, count = tensor.size(); i < count; ++i) tensor.set(i, normal(random));
      return tensor;
    };
    x = draw({kBatch, sequence, kHidden});
    up = draw({width, kHidden});
    gate = draw({width, kHidden});
    down = draw({kHidden, width});
    up_bias = draw({width});
    gate_bias = draw({width});
    down_bias = draw({kHidden});
  }

  Graph build(bool is_gated, bool has_biases, bool is_concatenated) const {
    Graph graph;
    graph.header().opset = 22;
    Builder builder(graph);
    const auto stored = [&](const Tensor& tensor) {
      return builder(graph.add_initializer("", tensor));
    };
    const auto linear = [&](Expr input, Expr w, Expr b) {
      return emit("Linear", {input, w, has_biases ? b : Expr()}, {{"transposed", 1}});
    };
    const Expr input = builder(graph.add_input("x", Type::of(x)));
    Exprs z = {linear(input, stored(up), stored(up_bias)),
               linear(input, stored(gate), stored(gate_bias))};
    if (is_concatenated) {
      const Expr both = linear(input, concat({stored(up), stored(gate)}),
                               concat({stored(up_bias), stored(gate_bias)}));
      z = split(both, -1, {up_bias.size(), up_bias.size()});
    }
    const Expr active = z[0] * emit("Sigmoid", {z[0]});
    graph.add_output(
        "y", linear(is_gated ? active * z[1] : active, stored(down), stored(down_bias)).value());
    remove_dead_code(graph);
    return graph;
  }
};

/// Drawn once for all devices.
const std::vector<Block>& blocks_in(DType dtype) {
  static std::map<DType, std::vector<Block>> drawn;
  std::vector<Block>& blocks = drawn[dtype];
  if (!blocks.empty()) return blocks;
  for (const int64_t width : {128, 256, 512}) {
    for (const int64_t sequence : {10, 16, 20}) blocks.emplace_back(dtype, sequence, width);
  }
  return blocks;
}

class HalfRegression : public OnDevice {
 protected:
  void check(const Block& block, bool is_gated, bool has_biases) const {
    SCOPED_TRACE(str("{}, up {}, gated {}, biases {}", Type::of(block.x), Type::of(block.up),
                     is_gated, has_biases));
    const auto run = [&](const Graph& graph) {
      return Executor(graph, device).run({{"x", block.x}});
    };
    Graph graph = block.build(is_gated, has_biases, false);
    std::vector<Tensors> results = {run(graph)};
    if (is_gated) results.push_back(run(block.build(is_gated, has_biases, true)));
    run_passes(graph, {});
    ASSERT_EQ(ops(graph), "FusedFeedForward");
    results.push_back(run(graph));
    for (size_t i = 0; i < results.size(); ++i) {
      const Difference difference = compare(results[i], results[(i + 1) % results.size()]);
      EXPECT_EQ(difference.mismatch, "");
      EXPECT_LE(difference.relative_l2, 0.005);
      worst = std::max(worst, difference.relative_l2);
    }
    for (int64_t i = 0, count = block.x.size(); i < count; i += 97)
      ASSERT_TRUE(std::isfinite(results[0].at("y").at(i)));
  }

  mutable double worst = 0;
};

TEST_P(HalfRegression, TheThreeFormsAgree) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    worst = 0;
    for (const Block& block : blocks_in(dtype)) {
      for (int variant = 0; variant < 4; ++variant)
        check(block, variant / 2 != 0, variant % 2 != 0);
    }
    std::cout << to_string(dtype) << ": relative L2 error up to " << worst << '\n';
  }
}

INSTANTIATE_TEST_SUITE_P(FullSize, HalfRegression,
                         testing::Values("reference", "cpu", "emulated_shuffled", "cuda"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace solder::test
