// Tiled attention and rotary positions, against the reference device.
#include <numeric>

#include <algorithm>

#include "solder/passes/training.h"
#include "solder/runtime/plan.h"
#include "support/devices.h"

namespace solder::test {
namespace {

/// A type, and the tensor cores that a GPU is told to use.
struct Arithmetic {
  DType dtype;
  const char* cores;
  double tolerance;
};
constexpr Arithmetic kFloat{DType::float32, "", 2e-5};
constexpr Arithmetic kEach[] = {
    kFloat, {DType::bfloat16, "mma", 2e-2}, {DType::float16, "wgmma", 3e-3}};
constexpr Arithmetic kOthers[] = {{DType::float16, "mma", 3e-3},
                                  {DType::bfloat16, "wgmma", 2e-2},
                                  {DType::bfloat16, "none", 2e-2}};

struct Sizes {
  int batch = 1, heads = 2, kv_heads = 1, queries = 70, keys = 131, size = 16, value_size = size;
};

struct Masking {
  std::string attributes, operands, nodes, inputs, constants;
};

/// `seen` is true where a query may see a key: each sees those from `first` up to its own place.
Masking causal(const Sizes& s, const char* low, int first = 0) {
  return {.operands = ", b",
          .nodes =
              "i = Range(n0, nq, n1) j = Range(n0, nk, n1) c = Unsqueeze(i, axis) "
              "l = LessOrEqual(j, c) g = GreaterOrEqual(j, first) seen = And(l, g) b = Where(seen, "
              "zero, low)",
          .constants = str("int64 n0 = {{0}}, int64 n1 = {{1}}, int64 nq = {{{}}}, int64 nk = "
                           "{{{}}}, int64 first = {{{}}}, "
                           "int64[1] axis = {{1}}, float zero = {{0}}, float low = {{{}}}",
                           s.queries, s.keys, first, low)};
}

class AttentionKernels : public OnDevice {
 protected:
  void check(const Sizes& s, const Masking& mask = {},
             std::span<const Arithmetic> all = kEach) const {
    check({str("$[{0},{1},{3},{5}] q, $[{0},{2},{4},{5}] k, $[{0},{2},{4},{6}] v{7}", s.batch,
               s.heads, s.kv_heads, s.queries, s.keys, s.size, s.value_size, mask.inputs),
           str("{} y = solder.FusedAttention<scale = {}{}>(q, k, v{})", mask.nodes,
               2.0001 / std::sqrt(s.size), mask.attributes, mask.operands),
           mask.constants, "y", 23},
          all);
  }

  /// Forward and backward, with `$` for the type. No launch may be that of a decomposition.
  void check(const Text& text, std::span<const Arithmetic> all = kEach) const {
    for (const auto& [dtype, cores, tolerance] : all) {
      SCOPED_TRACE(str("{} {} | {} | {}", dtype, cores, text.inputs, text.nodes));
      if (dtype != DType::float32 && device->name() == "cpu" && GetParam() != fast_devices().back())
        continue;
      const Known known = reference_for(text, dtype);
      const ScopedVariable setting("SOLDER_TENSOR_CORES", cores);
      const std::shared_ptr<Device> fresh = device_named(GetParam());
      Executor executor(known.graph, fresh, {.seed = kSeed});
      EXPECT_TRUE(agree(known.outputs, executor.run(known.inputs), {tolerance, 1e-6}));
      for (const PlannedLaunch& launch : plan_step(known.graph, *fresh).launches) {
        EXPECT_TRUE(launch.op != "Softmax" && launch.op != "MatMul" && launch.op != "Neg")
            << launch.op;
      }
    }
  }

 private:
  static constexpr uint64_t kSeed = 0xfedcba9876543;

  struct Known {
    Graph graph;
    Tensors inputs, outputs;
  };
  /// The reference runs once for all devices.
  static Known reference_for(Text text, DType dtype) {
    for (size_t at = text.inputs.find('$'); at != std::string::npos; at = text.inputs.find('$'))
      text.inputs.replace(at, 1, to_string(dtype));
    static std::map<std::string, Known> all;
    const auto [entry, is_new] = all.try_emplace(text.inputs + text.nodes + text.constants);
    Known& known = entry->second;
    if (!is_new) return known;
    known.graph = parse(text);
    add_weighted_loss(known.graph);
    known.graph.remove_output("loss");
    known.inputs = generate_inputs(known.graph);
    known.outputs =
        Executor(known.graph, make_device("reference"), {.seed = kSeed}).run(known.inputs);
    return known;
  }
};

TEST_P(AttentionKernels, AtAwkwardSizes) {
  check({.queries = 1, .keys = 2, .size = 8});
  check({.batch = 2, .heads = 4, .kv_heads = 2, .queries = 5, .keys = 64});
  check({.heads = 1, .queries = 101, .keys = 65, .size = 64});
  check({.heads = 1, .queries = 9, .keys = 70, .size = 72, .value_size = 24});
  check({.heads = 1, .queries = 9, .keys = 70, .size = 8, .value_size = 136});
  check({.heads = 1, .queries = 5, .keys = 66, .size = 256});
  check({.queries = 7, .keys = 19, .size = 5, .value_size = 3});
  check({.heads = 1, .queries = 9, .keys = 70, .size = 40}, {}, kOthers);
  check({.heads = 1, .queries = 9, .keys = 70, .size = 128}, {}, kOthers);
}

TEST_P(AttentionKernels, UnderACausalMaskWithDropout) {
  const Sizes sizes{.queries = 135, .keys = 135, .size = 8};
  Masking mask = causal(sizes, "-3.4028235e38");
  mask.attributes = ", ratio = 0.3, seed = 5";
  check(sizes, mask);
}

TEST_P(AttentionKernels, GiveWhatAHiddenRowGives) {
  const Sizes sizes{.heads = 1, .size = 8};
  for (const char* low : {"-3.4028235e38", "-inf"}) {
    for (const char* guard : {"", ", guards_nan = 1"}) {
      Masking mask = causal(sizes, low, 3);
      mask.attributes = guard;
      check(sizes, mask, *guard ? std::span(kEach) : std::span(&kFloat, 1));
    }
  }
}

TEST_P(AttentionKernels, WithAMaskThatReplacesScores) {
  const Sizes sizes{.heads = 1, .size = 8};
  for (const char* fill : {"fill = -9.0", "fill = -3e38, fills_last = 1"}) {
    Masking mask = causal(sizes, "0", 3);
    mask.attributes = str(R"(, {}, inputs = "q,k,v,bias,keep")", fill);
    mask.operands = ", bias, seen";
    mask.inputs = ", float[70,131] bias";
    check(sizes, mask);
  }
}

TEST_P(AttentionKernels, GiveTheGradientOfAnyBias) {
  const Sizes sizes{.batch = 2, .queries = 6, .keys = 67, .size = 8};
  for (const char* biases :
       {", $[1,2,6,67] a, float[2,1,1,67] b", ", float[2,2,6,67] a, float[67] b"})
    check(sizes, {.attributes = ", ratio = 0.1, seed = 1", .operands = ", a, b", .inputs = biases});
}

TEST_P(AttentionKernels, ReadTheirOperandsInPlace) {
  check({"$[2,9,64] x", "y = solder.FusedAttention<heads = 4, kv_heads = 2, merges_heads = 1>(x)"});
  const Text split{"$[2,9,64] x",
                   "q, k, v = Split<axis = 2>(x, sizes) r = Reshape(k, heads) t = Transpose<perm = "
                   "[0,2,1,3]>(r) "
                   "y = solder.FusedAttention<heads = 4, kv_heads = 2>(q, t, v)",
                   "int64[3] sizes = {32,16,16}, int64[4] heads = {2,9,2,8}"};
  check(split);
  EXPECT_EQ(
      plan_step(parse({"float[2,9,64] x", split.nodes, split.constants}), *device).launches.size(),
      1U);
}

TEST_P(AttentionKernels, SplitManyKeysAmongBlocks) {
  const ScopedVariable multiprocessors("SOLDER_EMULATED_MULTIPROCESSORS", "132");
  const Sizes sizes{.queries = 2, .keys = 390, .size = 8};
  check(sizes, {.attributes = ", ratio = 0.2, seed = 3"});
  Masking mask = causal(sizes, "-inf", 1);  // The first row sees nothing, and the second one key.
  mask.attributes = ", guards_nan = 1";
  check(sizes, mask, std::span(&kFloat, 1));
}

TEST_P(AttentionKernels, ServeTheStandardOp) {
  check({"$[1,4,5,8] q, $[1,2,5,8] k, $[1,2,5,8] v, $[1,2,66,8] pk, $[1,2,66,8] pv, bool[5,71] m",
         "y, ak, av = Attention<is_causal = 1>(q, k, v, m, pk, pv)", "", "y", 23});
}

TEST_P(AttentionKernels, TurnRotaryPositions) {
  for (const char* form : {"heads = 3", "heads = 3, interleaved = 1"}) {
    for (const char* type : {"float", "bfloat16"}) {
      Graph graph = parse(
          {str("{0}[2,5,42] z, {0}[2,1,5,6] c, {0}[5,6] s", type),
           str("x, rest = Split<axis = 2>(z, sizes) y = solder.FusedRotaryEmbedding<{}>(x, c, s)",
               form),
           "int64[2] sizes = {18,24}"});
      const Tensors tables = generate_inputs(graph);
      for (const char* name : {"c", "s"}) {
        graph.store(graph.find(name), tables.at(name));
        graph.make_constant(graph.find(name));
      }
      ASSERT_TRUE(add_weighted_loss(graph));
      graph.remove_output("loss");
      const Tensors inputs = generate_inputs(graph);
      EXPECT_TRUE(agree(Executor(graph, make_device("reference")).run(inputs),
                        Executor(graph, device).run(inputs), {*type == 'f' ? 1e-6 : 1e-2, 1e-6}));
      const StepPlan plan = plan_step(graph, *device);
      EXPECT_EQ(count(plan.lowered, "FusedRotaryEmbeddingGrad"), device->name() == "cpu" ? 1 : 0);
      EXPECT_EQ(std::ranges::count(plan.launches, "Neg", &PlannedLaunch::op), 0);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Device, AttentionKernels, testing::ValuesIn(fast_devices()),
                         [](const auto& info) { return info.param; });

TEST(TiledAttention, TakesMemoryInProportionToTheLength) {
  const auto arena_for = [](int length) {
    Graph graph = parse({str("float[1,4,{},32] q", length),
                         "y = solder.FusedAttention<ratio = 0.1, seed = 1>(q, q, q)"});
    add_weighted_loss(graph);
    return plan_step(graph, *make_device("cpu", {.threads = 2})).arena_bytes;
  };
  EXPECT_LT(arena_for(8000), 8 * arena_for(1000));
}

}  // namespace
}  // namespace solder::test
