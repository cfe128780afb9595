// Convolutions, pooling, Resize and the norms of images, on each fast device against the reference.
#include <cmath>

#include "solder/runtime/plan.h"
#include "support/devices.h"

namespace solder::test {
namespace {

class ImageKernels : public OnDevice {
 protected:
  void check(const Text& text) const {
    SCOPED_TRACE(text.inputs + " | " + text.nodes);
    EXPECT_TRUE(matches_reference(text, device));
  }

  /// Every input but `x` becomes a constant.
  static Graph with_constants(const Text& text) {
    Graph graph = parse(text);
    for (const auto& [name, tensor] : generate_inputs(graph)) {
      if (name == "x") continue;
      graph.store(graph.find(name), tensor);
      graph.make_constant(graph.find(name));
    }
    return graph;
  }
  void check_inference(const Text& text) const {
    const Graph graph = with_constants(text);
    const Tensors inputs = generate_inputs(graph);
    EXPECT_TRUE(agree(Executor(graph, make_device("reference")).run(inputs),
                      Executor(graph, device).run(inputs), {2e-5, 1e-6}))
        << text.inputs << " | " << text.nodes;
  }

  int launches_of(const std::string& op, const Graph& graph) const {
    return static_cast<int>(
        std::ranges::count(plan_step(graph, *device).launches, op, &PlannedLaunch::op));
  }
};

TEST_P(ImageKernels, ConvolutionsAndPooling) {
  const std::string x = "float[2,6,9,7] x";
  check({x + ", float[9,6,3,3] u, float[9] b, float[9,9,1,1] v",
         "c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, u, b) t = Tanh(c) d = Conv(t, v) y = "
         "Add(d, t)"});
  check({x, R"(y = solder.FusedConvolution<activation = "swish", group = 6, min = 0.0>(x, w))",
         "float[6,1,1,2] w = {1, 2, 3, 4, 5, 6, -1, -2, -3, -4, -5, -6}"});
  check({x + ", float[6,2,3,2] w, float[4] b",
         "y = ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 2, 1], output_padding = [1, "
         "0]>(x, w, b)"});
  check({"float[1,2,4,3,5] x, float[3,2,2,2,2] w", "y = Conv<dilations = [2, 1, 1]>(x, w)"});
  for (const char* op : {"MaxPool<", "MaxPool<ceil_mode = 1, dilations = [1, 2], ",
                         "AveragePool<ceil_mode = 1, ", "AveragePool<count_include_pad = 1, "})
    check({x, str("y = {}kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 0, 0]>(x)", op)});
}

TEST_P(ImageKernels, AFusedConvolutionKeepsNanAndInfinity) {
  for (const char* tail :
       {R"(activation = "relu")", "min = 0.0, max = 6.0", "min = 1.0, max = 0.5", "max = 2.0",
        R"(activation = "relu", max = 6.0)", R"(activation = "gelu")",
        R"(activation = "gelu_tanh")", R"(activation = "swish")"}) {
    const Graph graph = parse({"float[1,2,5] x, float[4,2,1] w",
                               str("y = solder.FusedConvolution<{}>(x, w, b)", tail),
                               "float[4] b = {nan, inf, -inf, 0}"});
    const Tensors inputs = generate_inputs(graph);
    const Tensors got = Executor(graph, device).run(inputs);
    EXPECT_TRUE(std::isnan(got.at("y").at(0))) << tail;
    EXPECT_TRUE(agree(Executor(graph, make_device("reference")).run(inputs), got)) << tail;
  }
}

TEST_P(ImageKernels, MaximaKeepNanAndMinusInfinity) {
  std::vector<double> values(size_t{71} * 4 * 71, -HUGE_VAL);
  for (size_t i = 0; i < values.size(); i += 13) values[i] = i % 41 == 0 ? NAN : std::sin(i);
  const Tensors inputs = {{"x", Tensor::of(DType::float32, {1, 71, 4, 71}, values)}};
  const std::string pool = "MaxPool<kernel_shape = [2, 3], strides = [1, 2], pads = [0, 1, 1, 1]>";
  for (const std::string& nodes :
       {str("y = {}(x)", pool), str("t = Transpose<perm = [0, 3, 1, 2]>(x) y = {}(t)", pool),
        std::string("y = ReduceMax(x, last)")}) {
    const Graph graph = parse({"float[1,71,4,71] x", nodes, "int64[1] last = {3}"});
    EXPECT_TRUE(agree(Executor(graph, make_device("reference")).run(inputs),
                      Executor(graph, device).run(inputs)))
        << nodes;
  }
}

TEST_P(ImageKernels, WindowsOverWidePlanes) {
  for (const char* window : {"pads = [1, 1, 1, 1]", "strides = [2, 2], pads = [1, 0, 0, 1]",
                             "strides = [1, 3], dilations = [2, 2], pads = [0, 1, 2, 1]"}) {
    const std::string x = "float[2,2,5,71] x";
    check({x, str("y = MaxPool<kernel_shape = [3, 2], ceil_mode = 1, {}>(x)", window)});
    check({x + ", float[2,1,3,3] w, float[2] b", str("y = Conv<group = 2, {}>(x, w, b)", window)});
  }
}

TEST_P(ImageKernels, ConvolutionsWithConstantWeights) {
  const auto layer = [&](const char* x, const char* w, int filters, const char* attributes) {
    check_inference({str("float[{}] x, float[{}] w, float[{}] b", x, w, filters),
                     str("y = solder.FusedConvolution<{}>(x, w, b)", attributes)});
  };
  layer("2,3,9,11", "21,3,3,4", 21,
        R"(pads = [2, 1, 0, 3], strides = [2, 3], activation = "relu", max = 0.5)");
  layer("1,450,2,2", "70,450,3,3", 70, "pads = [1, 1, 1, 1], min = -1.0");
  layer("1,5,7,2", "131,5,1,1", 131, R"(strides = [2, 1], activation = "swish")");
  layer("2,37,5,6", "37,1,3,2", 37,
        "group = 37, pads = [1, 0, 1, 1], strides = [1, 2], min = 0.0, max = 6.0");
  layer("2,4,50", "3,4,5", 3, "pads = [4, 1], strides = [3]");
  layer("1,2,41,700", "2,2,2,1", 2, "pads = [1, 0, 0, 0]");
  check_inference(
      {"float[2,19,4,5] x, float[19,19,3,3] w, float[19] b",
       R"(y = solder.FusedConvolution<pads = [1, 1, 1, 1], activation = "relu">(x, w, b, x))"});
}

TEST_P(ImageKernels, AnyActivationJoinsAConvolution) {
  for (const char* call :
       {"LeakyRelu<alpha = 0.2>(c)", "PRelu(c, s)", "HardSwish(c)", "HardSigmoid(c)", "Mish(c)"}) {
    const Text text{"float[2,3,13,12] x, float[24,3,1,1] w, float[24,1,1] s",
                    str("c = Conv(x, w) y = {}", call)};
    check_inference(text);
    const Graph graph = with_constants(text);
    EXPECT_EQ(launches_of("Fusion", graph), 1) << call;
    EXPECT_EQ(launches_of("Conv", graph), GetParam().starts_with("cpu") ? 0 : 1) << call;
  }
}

TEST_P(ImageKernels, MapsThatCannotJoinAConvolutionRunAfterIt) {
  check_inference({"float[1,3,6,5] x, float[4,3,2,2] w",
                   "c = Conv<dilations = [2, 1]>(x, w) y = HardSwish(c)"});
  check_inference({"float[1,3,1,1] x, float[4,3,1,1] w, float[2,4,3,3] z",
                   "c = Conv(x, w) s = Mul(c, z) y = Tanh(s)"});
  check_inference({"float[1,3,6,5] x, float[4,3,2,2] w",
                   "c = Conv(x, w) t = Tanh(c) y = GlobalAveragePool(t)"});
}

TEST_P(ImageKernels, TheGradientOfAFusedReluConvolvesNothingAgain) {
  Graph graph = parse({"float[2,3,4,4] x, float[3,3,1,1] w, float[3] b",
                       R"(y = solder.FusedConvolution<activation = "relu">(x, w, b, x))"});
  ASSERT_TRUE(add_weighted_loss(graph));
  double flops = 0;
  const StepPlan plan = plan_step(graph, *device);
  for (const PlannedLaunch& planned : plan.launches) flops += planned.launch.flops;
  constexpr double kOnePass = 2 * (2 * 4 * 4) * 3 * 3;
  EXPECT_EQ(flops, 3 * kOnePass);
}

/// Down, through a norm of groups as PyTorch exports it, up again, and joined with the way in.
Text unet(const char* batch) {
  return {
      str("float[{},3,6,4] x, float[8,3,3,3] u, float[2] s, float[2] t, float[8,1,1] g, "
          "float[2,16,1,1] v",
          batch),
      "c = Conv<pads = [1, 1, 1, 1]>(x, u) p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c) "
      "r = Reshape(p, groups) n = InstanceNormalization(r, s, t) z = Shape(p) b = Reshape(n, z) "
      "m = Mul(b, g) a = solder.Swish(m) e = GlobalAveragePool(a) f = Mul(a, e) "
      R"(h = Resize<mode = "linear">(f, "", twice) j = Concat<axis = 1>(h, c) y = Conv(j, v))",
      "int64[3] groups = {0, 2, -1}, float[4] twice = {1, 1, 2, 2}"};
}

TEST_P(ImageKernels, ANetworkIsTransposedOnlyAtItsBorders) {
  check(unet("2"));
  for (const char* batch : {"2", "N"}) {
    EXPECT_EQ(launches_of("Transpose", with_constants(unet(batch))), 2);
    Graph graph = parse(unet(batch));
    if (*batch == 'N' || !add_weighted_loss(graph)) continue;
    graph.remove_outputs([](const Graph::Output& y) { return y.name != "u.grad"; });
    EXPECT_LE(launches_of("Transpose", graph), 2);
  }
}

TEST_P(ImageKernels, AModelWithItsChannelsLastLosesItsTransposes) {
  const Text text{"float[2,5,6,3] x, float[4,3,3,3] u, float[4,4,1,1] v",
                  "a = Transpose<perm = [0, 3, 1, 2]>(x) b = Conv(a, u) c = Transpose<perm = [0, "
                  "2, 3, 1]>(b) d = Relu(c) "
                  "e = Transpose<perm = [0, 3, 1, 2]>(d) f = AveragePool<kernel_shape = [2, 2]>(e) "
                  "g = Conv(f, v) "
                  "y = Transpose<perm = [0, 2, 3, 1]>(g)"};
  check_inference(text);
  EXPECT_EQ(launches_of("Transpose", with_constants(text)), 0);
}

TEST_P(ImageKernels, NormsAfterAConvolution) {
  for (const char* norm : {"y, p, q = BatchNormalization<training_mode = 1>(c, s, b, m, m)",
                           "y = InstanceNormalization(c, s, b)",
                           "y = solder.GroupNormalization<num_groups = 3>(c, s, b)"})
    check({"float[3,2,7,13] x, float[6,2,1,2] w, float[6] s, float[6] b",
           str("c = Conv(x, w) {}", norm), "float[6] m = {1, 2, 3, 4, 5, 6}"});
}

TEST_P(ImageKernels, AVarianceKeepsItsDigitsBesideALargeMeanAndAnOutlier) {
  const Graph graph = parse({"float[2,1,70,50] x",
                             "c = Conv(x, w) n, p, y = BatchNormalization<training_mode = 1, "
                             "momentum = 0.0>(c, s, s, s, s)",
                             "float[2,1,1,1] w = {1, -2}, float[2] s = {1, 1}"});
  std::vector<double> values(7000);
  for (size_t i = 1; i < values.size(); ++i) values[i] = 4096 + static_cast<double>(i % 7) / 8;
  for (const double first : {4096.0, 4000.0}) {
    values[0] = first;
    const Tensors inputs = {{"x", Tensor::of(DType::float32, {2, 1, 70, 50}, values)}};
    EXPECT_TRUE(agree(Executor(graph, make_device("reference")).run(inputs),
                      Executor(graph, device).run(inputs), {1e-3, 0}));
  }
}

INSTANTIATE_TEST_SUITE_P(Device, ImageKernels, testing::ValuesIn(fast_devices()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace solder::test
