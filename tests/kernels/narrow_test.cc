// 16-bit and FP8 kernels on each device.
#include <cmath>

#include "compare.h"
#include "solder/ir/scaling.h"
#include "solder/passes/precision.h"
#include "solder/passes/training.h"
#include "support/devices.h"

namespace solder::test {
namespace {

constexpr DType kHalves[] = {DType::float16, DType::bfloat16};

class NarrowKernels : public OnDevice {
 protected:
  /// Forward and backward, against float32 on the reference device.
  void check_halves(const Text& text) const {
    SCOPED_TRACE(text.inputs + " | " + text.nodes);
    Graph graph = parse(text);
    add_weighted_loss(graph);
    graph.remove_output("loss");
    const Tensors inputs = generate_inputs(graph);
    const Tensors right = Executor(graph, make_device("reference")).run(inputs);
    for (const DType half : kHalves) {
      Graph narrow = graph;
      ASSERT_GT(PassManager({mixed_precision(half)}).apply(narrow)[0].rewrites, 0U);
      if (half == DType::float16)
        narrow.store(narrow.find("loss_scale.value"), Tensor::scalar(DType::float32, 1));
      const Tolerance tolerance{half == DType::float16 ? 4e-3 : 2e-2, 1e-6, true};
      const Difference difference =
          compare(right, Executor(narrow, device).run(inputs), tolerance, Roles::of(graph, narrow));
      EXPECT_TRUE(difference.agrees()) << to_string(half) << ": " << to_string(difference);
    }
  }

  /// Over two steps, so that the second takes its scales from the first.
  void check_fp8(const Text& text, const Fp8Options& options = {}) const {
    SCOPED_TRACE(text.inputs + " | " + text.nodes);
    Graph graph = parse(text);
    Tensors inputs = generate_inputs(graph);
    add_weighted_loss(graph);
    graph.remove_output("loss");
    for (const char* weight : {"u", "v"}) {
      if (inputs.contains(weight)) graph.store(graph.find(weight), inputs.at(weight));
    }
    ASSERT_GT(PassManager({fp8_linear(options)}).apply(graph).back().rewrites, 0U);
    Executor right(graph, make_device("reference"), {.carry_state = true});
    Executor other(graph, device, {.carry_state = true});
    // An H100 cuts its sums short. The emulator, which is held to the reference, can do that too.
    const auto emulator = GetParam() == "cuda" ? device_named("emulated_forward") : nullptr;
    std::optional<Executor> hopper;
    if (emulator) hopper.emplace(graph, emulator, ExecutorOptions{.carry_state = true});
    for (const uint64_t seed : {0, 7}) {
      inputs["x"] = generate_inputs(graph, {}, seed).at("x");
      const Tensors got = other.run(inputs);
      const testing::AssertionResult is_exact = agree(right.run(inputs), got);
      const ScopedVariable sums("SOLDER_EMULATED_FP8_SUMS", "hopper");
      const bool is_hoppers = hopper && agree(hopper->run(inputs), got);
      EXPECT_TRUE(is_exact || is_hoppers) << is_exact.message();
    }
  }

  /// What an FP8 layer makes of each number, at scale 1: in E4M3 as x, and in E5M2 as dy.
  Tensor rounded(DType dtype, const std::vector<double>& numbers) const {
    const int64_t count = std::ssize(numbers);
    const Graph graph = parse({str("float[{0},1] x, float[{0},1] dy", count),
                               R"(y = solder.Fp8Linear(x, w, "", s, s, s)
                                  dx = solder.Fp8LinearGrad<inputs = "dy,y,x,w,x_scaling,w_scaling,dy_scaling">(dy, y, x, w, s, s, s))",
                               "float[1,1] w = {1}, float[3] s = {1, 1, 1}", "y, dx"});
    const Tensor column = Tensor::of(DType::float32, {count, 1}, numbers);
    return Executor(graph, device)
        .run({{"x", column}, {"dy", column}})
        .at(dtype == DType::float8e4m3 ? "y" : "dx");
  }
};

bool same_number(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

/// The value of a code, from the definition of the format.
double float8_value(DType dtype, int code) {
  const int steps = dtype == DType::float8e4m3 ? 8 : 4;
  const int bias = dtype == DType::float8e4m3 ? 7 : 15;
  const int exponent = (code & 127) / steps;
  const double fraction = static_cast<double>(code % steps) / steps;
  double size =
      exponent == 0 ? std::exp2(1 - bias) * fraction : std::exp2(exponent - bias) * (1 + fraction);
  if (dtype == DType::float8e5m2 && exponent == 31) size = fraction == 0 ? HUGE_VAL : NAN;
  if ((code & 127) == 127) size = NAN;
  return code > 127 ? -size : size;
}

/// Each code, each tie between neighbours with the floats beside it, and numbers out of range.
std::vector<std::pair<double, double>> float8_cases(DType dtype) {
  const double most = largest(dtype);
  std::vector<std::pair<double, double>> cases = {
      {1.2 * most, most}, {-3e38, -most}, {HUGE_VAL, most}, {1e-30, 0}};
  for (int code = 0; code < 256; ++code) {
    const double low = float8_value(dtype, code);
    const double high = float8_value(dtype, code + 1);
    cases.emplace_back(low, std::isinf(low) ? std::copysign(most, low) : low);
    if (!std::isfinite(low) || !std::isfinite(high)) continue;
    const auto tie = static_cast<float>((low + high) / 2);
    cases.emplace_back(tie, code % 2 == 0 ? low : high);
    cases.emplace_back(std::nextafter(tie, 0.0F), low);
    cases.emplace_back(std::nextafter(tie, 2 * tie), high);
  }
  return cases;
}

TEST(Float8, TensorsConvertExactly) {
  for (const DType dtype : {DType::float8e4m3, DType::float8e5m2}) {
    for (int code = 0; code < 256; ++code) {
      const Tensor stored(dtype, {}, std::string(1, static_cast<char>(code)));
      EXPECT_TRUE(same_number(stored.at(0), float8_value(dtype, code))) << code;
      if (std::isfinite(stored.at(0))) {
        EXPECT_EQ(Tensor::scalar(dtype, stored.at(0)), stored) << code;
      }
    }
    for (const auto& [number, right] : float8_cases(dtype))
      EXPECT_TRUE(same_number(round_to(dtype, number), right)) << number;
  }
}

TEST_P(NarrowKernels, Float8RoundsExactly) {
  for (const DType dtype : {DType::float8e4m3, DType::float8e5m2}) {
    const auto cases = float8_cases(dtype);
    std::vector<double> numbers;
    for (const auto& [number, right] : cases) numbers.push_back(number);
    const Tensor got = rounded(dtype, numbers);
    for (int64_t i = 0; i < got.size(); ++i)
      ASSERT_TRUE(same_number(got.at(i), cases[i].second)) << numbers[i] << " became " << got.at(i);
  }
}

TEST_P(NarrowKernels, HalvesConvertExactly) {
  for (const DType half : kHalves) {
    // Each binade's ends and a few codes between, with the ties that follow them.
    std::vector<double> numbers = {1e30, -3.4e38, 1e-30};
    for (int code = 0; code < 1 << 16; code += code % 128 < 126 ? 21 : 1) {
      const auto at = [&](uint16_t bits) { return read_element<double>(&bits, half, 0); };
      numbers.insert(numbers.end(), {at(code), (at(code) + at(code + 1)) / 2});
    }
    const Graph graph = parse(
        {"float[N] x", str("h = Cast<to = {}>(x) y = Cast<to = 1>(h)", static_cast<int>(half))});
    const Tensor x = Tensor::of(DType::float32, {std::ssize(numbers)}, numbers);
    const Tensor y = Executor(graph, device).run({{"x", x}}).at("y");
    for (int64_t i = 0; i < y.size(); ++i)
      ASSERT_TRUE(same_number(y.at(i), round_to(half, x.at(i))))
          << x.at(i) << " became " << y.at(i);
  }
}

std::string block_inputs(int rows, int width, int hidden, int factor = 1) {
  return str(
      "float[{0},{1}] x, float[{1},{3}] u, float[{3}] a, float[{2},{1}] v, float[{1}] b, "
      "float[{1}] s",
      rows, width, hidden, factor * hidden);
}

TEST_P(NarrowKernels, EveryFusedOpTakesHalves) {
  for (const auto& [rows, width, hidden] : {std::tuple(7, 17, 33), {6, 16, 32}}) {
    const std::string inputs = block_inputs(rows, width, hidden);
    check_halves(
        {inputs,
         R"(y = solder.FusedFeedForward<activation = "gelu", norm = "pre", residual = 1, ratio1 = 0.2, seed1 = 7, ratio2 = 0.4, seed2 = 9>(x, u, a, v, b, s, b))"});
    check_halves(
        {inputs,
         R"(p = solder.FusedLinearActivation<activation = "gelu_tanh", transposed = 1>(x, v, a)
                             q = solder.FusedLinearResidual<transposed = 1>(p, u, b, x)
                             r = solder.FusedElementwise<steps = "Mul 1,Tanh">(q, s)
                             y = solder.FusedLinearResidualNorm<ratio = 0.1, seed = 2>(p, v, b, r, s, b))"});
    check_halves(
        {block_inputs(rows, width, hidden, 2),
         R"(y = solder.FusedFeedForward<activation = "swish", gate = "first", norm = "post", norm_kind = "rms", residual = 1>(x, u, a, v, b, s))"});
  }
  for (const char* operands :
       {">(q, k, k)", ">(q, k, k, m)", R"(, fill = -1e38, inputs = "q,k,v,keep">(q, k, k, c))"})
    check_halves({"float[1,2,7,5] q, float[1,1,9,5] k, float[7,9] m, bool[7,9] c",
                  str("y = solder.FusedAttention<scale = 0.3, ratio = 0.2, seed = 5{}", operands)});
  check_halves(
      {"float[2,4,6,5] x, float[3,4,3,3] w, float[3] b, float[3,1,2,2] d",
       R"(c = solder.FusedConvolution<activation = "swish">(x, w, b) y = Conv<group = 3>(c, d))"});
  check_halves({"float[2,3,19] x, float[2,19,67] w",
                "p = MatMul(x, w) t = Transpose(p) y = Concat<axis = 0>(t, t)"});
}

TEST_P(NarrowKernels, HalvesAccumulateInFloat32) {
  for (const DType half : kHalves) {
    // In 16 bits, a running sum of ones would stop growing at 2048 or at 256.
    const Graph graph =
        parse({str("{}[1,4096] x", half), "y = solder.Linear<transposed = 1>(x, x)"});
    EXPECT_EQ(Executor(graph, device)
                  .run({{"x", Tensor::of(half, {1, 4096}, std::vector(4096, 1.0))}})
                  .at("y")
                  .at(0),
              4096);
  }
}

TEST_P(NarrowKernels, Fp8LayersMatchTheReference) {
  for (const auto& [rows, width, hidden] :
       {std::tuple(0, 3, 5), {1, 1, 1}, {16, 32, 48}, {37, 70, 19}}) {
    const std::string inputs = block_inputs(rows, width, hidden);
    check_fp8({inputs, "y = solder.Linear(x, u, a)"});
    check_fp8({inputs, "y = solder.Linear<transposed = 1>(x, v)"}, {{1, 2, true}});
  }
  check_fp8({block_inputs(3, 300, 132), "y = solder.Linear(x, u, a)"});
  const std::string inputs = block_inputs(5, 9, 7);
  for (const std::vector<std::string>& excluded : {std::vector<std::string>{}, {"u"}, {"v"}})
    check_fp8(
        {inputs,
         R"(y = solder.FusedFeedForward<activation = "gelu", norm = "post", residual = 1, ratio1 = 0.2, seed1 = 7, ratio2 = 0.4, seed2 = 9>(x, u, a, v, b, s, b))"},
        {.excluded = excluded});
  check_fp8(
      {block_inputs(5, 9, 7, 2),
       R"(y = solder.FusedFeedForward<activation = "swish", gate = "second", norm = "pre", residual = 1>(x, u, a, v, b, s, b))"});
  check_fp8(
      {inputs,
       R"(p = solder.FusedLinearActivation<activation = "relu">(x, u, a) q = solder.FusedLinearResidual(p, v, b, x)
                        y = solder.FusedLinearResidualNorm(p, v, b, q, s, b))"});
}

TEST_P(NarrowKernels, ScalesAreDelayedAndNeverPoisoned) {
  Graph graph = parse({"float[1,2] x", "y = solder.Linear(x, w)", "float[2,1] w = {1, 0}"});
  PassManager({fp8_linear({{.window = 2, .margin = 1}})}).apply(graph);
  Executor executor(graph, device, {.carry_state = true});
  const auto step = [&](double first, double second) {
    const Tensors outputs =
        executor.run({{"x", Tensor::of(DType::float32, {1, 2}, {first, second})}});
    return std::pair(outputs.at("y").at(0), outputs.at("w.fp8.input.next"));
  };
  const auto state = [](float scale, std::vector<float> history) {
    return Scaling{scale, 1 / scale, std::move(history)}.state();
  };
  EXPECT_EQ(step(0, 0).second, state(1, {0, 0}));
  EXPECT_EQ(step(1, HUGE_VAL).second, state(1, {0, 0}));
  EXPECT_FLOAT_EQ(step(0x1p-20 * 7, 0).first, 0x1p-20 * 7)
      << "with no history, the step's own amax sets the scale";
  EXPECT_FLOAT_EQ(step(28, 0).first, 0x1p-19 * 7) << "later, that of the steps before does";
  for (const double amax : {0.0, HUGE_VAL, -HUGE_VAL, std::nan("")})
    EXPECT_EQ(step(0, amax).second, state(8, {28, 0x1p-20 * 7}));
  EXPECT_EQ(step(7, -14).second, state(8, {14, 28}));
  EXPECT_EQ(step(7, 0).second, state(16, {7, 14}));
  step(1e-44, 0);
  EXPECT_EQ(Scaling::of(step(1e-44, 0).second).scale, 0x1p126F);
}

TEST_P(NarrowKernels, ThePassAndTheApiGiveTheSameBits) {
  const Text layer{"float[3,5,24] x, float[20,24] w, float[20] b",
                   "y = solder.Linear<transposed = 1>(x, w, b)"};
  const Tensors data = generate_inputs(parse(layer));
  for (const bool float16_master : {false, true}) {
    const auto begin = [&](Builder& builder) {
      return builder(builder.graph().add_input("x", Type::of(data.at("x"))));
    };
    const auto stored = [&](Builder& builder, const char* name) {
      return builder(builder.graph().add_initializer(name, data.at(name)));
    };
    const auto finish = [](Expr y) {
      Graph& graph = y.builder().graph();
      graph.add_output("y", y.value());
      graph.add_output("loss", emit("ReduceSum", {emit("Tanh", {y})}, {{"keepdims", 0}}).value());
      differentiate(graph, {.parameters = {"x", "w", "b"}});
    };
    Graph replaced;
    Builder plain(replaced);
    finish(linear({begin(plain)}, {stored(plain, "w")}, stored(plain, "b"), std::nullopt, true));
    PassManager({fp8_linear({.float16_master = float16_master})}).apply(replaced);
    Graph built;
    Builder direct(built);
    const Operand w =
        float16_master ? Operand::add(direct, "w", ScaledTensor::of(data.at("w"), DType::float16))
                       : Operand{stored(direct, "w")};
    finish(linear({begin(direct)}, w, stored(direct, "b"), Fp8State::add(direct, "w"), true));

    Executor first(replaced, device, {.carry_state = true});
    Executor second(built, device, {.carry_state = true});
    for (const uint64_t seed : {1, 2}) {
      const Tensors inputs = {{"x", generate_inputs(built, {}, seed).at("x")}};
      const Tensors outputs = first.run(inputs);
      EXPECT_EQ(outputs, second.run(inputs));
      for (const char* name : {"x.grad", "w.grad", "b.grad"}) EXPECT_NE(outputs.at(name).at(0), 0);
      for (const char* operand : {"input", "weight", "gradient"}) {
        const Scaling scaling = Scaling::of(outputs.at(str("w.fp8.{}.next", operand)));
        EXPECT_GT(scaling.history[seed - 1], 0);
        EXPECT_EQ(scaling.inverse_scale, 1 / scaling.scale);
      }
    }
  }
}

TEST_P(NarrowKernels, AStepThatOverflowsFloat16IsSkipped) {
  for (const auto kind : {Optimizer::Kind::sgd, Optimizer::Kind::adamw}) {
    Graph graph = parse({"float[1,2] x", "y = MatMul(x, w) loss = ReduceSum<keepdims = 0>(y)",
                         "float[2,1] w = {1, 2}", "loss"});
    differentiate(graph);
    // The optimizer may come before the conversion or after it.
    if (kind == Optimizer::Kind::sgd) add_optimizer(graph, {kind, 0.01});
    PassManager({mixed_precision()}).apply(graph);
    if (kind == Optimizer::Kind::adamw)
      add_optimizer(graph, {.kind = kind, .learning_rate = 1, .weight_decay = 0});
    Executor executor(graph, device, {.carry_state = true});
    const Tensors inputs = {{"x", Tensor::of(DType::float32, {1, 2}, {100, 100})}};
    Tensors state = executor.run(inputs);
    EXPECT_EQ(state.at("w.next"), *graph.find("w")->stored());
    EXPECT_EQ(state.at("loss_scale.value.next").at(0), 512);
    state = executor.run(inputs);
    EXPECT_TRUE(
        agree({{"w", Tensor::of(DType::float32, {2, 1}, {0, 1})}}, {{"w", state.at("w.next")}}));
    EXPECT_EQ(state.at("loss_scale.skipped_steps.next").at(0), 1);
  }
}

std::vector<std::string> devices() {
  std::vector<std::string> names = fast_devices();
  std::erase_if(names, [](const std::string& name) {
    return name == "emulated_forward" || name.ends_with("_1");
  });
  names.emplace_back("reference");
  return names;
}

INSTANTIATE_TEST_SUITE_P(Device, NarrowKernels, testing::ValuesIn(devices()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace solder::test
