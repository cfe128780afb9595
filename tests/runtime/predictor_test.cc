#include <cmath>

#include "solder/ir/file.h"
#include "solder/passes/precision.h"
#include "solder/passes/training.h"
#include "solder/runtime/dlpack.h"
#include "solder/runtime/overflow.h"
#include "solder/runtime/version.h"
#include "support/convolution.h"
#include "support/devices.h"

namespace solder::test {
namespace {

class Predicting : public OnDevice {
 protected:
  std::string device_name() const { return GetParam() == "cpu" ? "cpu" : "cuda"; }

  Predictor predictor_of(const Graph& graph, Config config = {}) const {
    const std::string bytes = serialize_model(graph);
    config.model_buffer = bytes;
    config.device = device_name();
    return create_predictor(config);
  }

  void SetUp() override {
    OnDevice::SetUp();
    if (GetParam().starts_with("emulated"))
      backend.emplace("SOLDER_CUDA_BACKEND", emulated_backend());
  }

  std::optional<ScopedVariable> backend;
};
INSTANTIATE_TEST_SUITE_P(Devices, Predicting, testing::Values("cpu", "cuda", "emulated_forward"),
                         [](const auto& run) { return run.param; });

Graph doubling_model() { return parse({"float[N,2] x", "y = Add(x, x)"}); }

std::vector<float> floats_in(const Handle& handle) {
  std::vector<float> elements(element_count(handle.shape()));
  handle.copy_to_cpu(elements);
  return elements;
}

TEST_P(Predicting, ListsItsPortsAndFollowsTheBatch) {
  Predictor predictor = predictor_of(convolution_model());
  EXPECT_EQ(predictor.input_names(), std::vector<std::string>{"x"});
  EXPECT_EQ(predictor.output_names(), std::vector<std::string>{"y"});
  EXPECT_EQ(predictor.input("x").dtype(), DType::float32);
  EXPECT_EQ(predictor.input("x").shape(), (Ints{-1, 6, 64, 64}));
  EXPECT_EQ(predictor.output("y").shape(), (Ints{-1, 3, 62, 62}));
  for (const int batch : {1, 2, 1}) {
    EXPECT_EQ(convolve(predictor, {batch, 6, 64, 64}, static_cast<float>(batch)), 162 * batch);
    EXPECT_EQ(predictor.output("y").shape(), (Ints{batch, 3, 62, 62}));
  }
}

// With a query of zeros, the result is the mean of the values so far.
TEST_P(Predicting, GrowsACacheInPlaceWithinFlatMemory) {
  Predictor predictor = predictor_of(
      parse({"float[1,1,1,8] q, float[1,1,1,8] x, float[1,1,P,8] k, float[1,1,P,8] v",
             "keys = Concat<axis = 2>(k, q) values = Concat<axis = 2>(v, x) "
             "t = Transpose<perm = [0, 1, 3, 2]>(keys) s = MatMul(q, t) w = Softmax(s) "
             "y = MatMul(w, values)",
             "", "y, keys, values"}),
      {.memory_limit_bytes = 100'000, .profile = true});
  predictor.carry({{"keys", "k"}, {"values", "v"}});
  EXPECT_EQ(predictor.output_names(), std::vector<std::string>{"y"});
  for (const char* name : {"k", "v"}) {
    predictor.input(name).reshape({1, 1, 0, 8});
    predictor.input(name).copy_from_cpu(std::vector<float>());
  }
  predictor.input("q").copy_from_cpu(std::vector<float>(8));
  for (int token = 0; token < 140; ++token) {
    predictor.input("x").copy_from_cpu(std::vector(8, static_cast<float>(token)));
    predictor.run();
    ASSERT_NEAR(floats_in(predictor.output("y"))[7], token / 2.0, 1e-3);
    const auto scatters =
        std::ranges::count(predictor.profile(), "ScatterElements", &Predictor::Timing::op);
    ASSERT_EQ(scatters, token == 0 ? 0 : 2);
  }
  EXPECT_EQ(predictor.input("v").shape(), (Ints{1, 1, 140, 8}));
  EXPECT_EQ(floats_in(predictor.output("values")).back(), 139);
}

TEST_P(Predicting, UpdatesAGraphForANewSize) {
  Predictor predictor = predictor_of(doubling_model());
  std::optional<ScopedVariable> fault;
  for (int64_t rows = 20; rows > 8; --rows) {
    if (rows == 10) fault.emplace("SOLDER_EMULATED_FAULT", "cudaGraphInstantiate");
    predictor.input("x").reshape({rows, 2});
    predictor.input("x").copy_from_cpu(std::vector(2 * rows, static_cast<float>(rows)));
    predictor.run();
    EXPECT_EQ(floats_in(predictor.output("y")),
              std::vector(2 * rows, static_cast<float>(2 * rows)));
  }
}

TEST(Predictor, HoldsATiedWeightOnce) {
  constexpr int64_t kWords = 4000, kWidth = 512;
  Tensor table(DType::float32, {kWords, kWidth}), head(DType::float32, {kWidth, kWords});
  for (int64_t word = 0; word < kWords; ++word) {
    table.set(word * kWidth + 3, static_cast<double>(word));
    head.set(3 * kWords + word, static_cast<double>(word));
  }
  Graph graph;
  Builder builder(graph);
  const Expr x = emit("Gather", {builder(graph.add_initializer("table", table)),
                                 builder(graph.add_input("ids", {DType::int64, Shape{1}}))});
  graph.add_output("y", emit("MatMul", {x, builder(graph.add_initializer("head", head))}).value());
  const std::string bytes = serialize_model(graph);
  create_predictor({.model_buffer = bytes});  // The first fills tables that then stay.
  const size_t before = heap_bytes_in_use();
  Predictor predictor = create_predictor({.model_buffer = bytes, .threads = 1});
  predictor.input("ids").copy_from_cpu(Ints{-1});
  predictor.run();
  EXPECT_EQ(floats_in(predictor.output("y"))[998], 3999 * 998);
  EXPECT_LT(heap_bytes_in_use(), before + table.byte_size() * 3 / 2);
}

TEST_P(Predicting, HandsAnOutputOnByDlpack) {
  Predictor first = predictor_of(doubling_model()), second = first.clone();
  first.input("x").reshape({1, 2});
  first.input("x").copy_from_cpu(std::vector{1.0F, 2.0F});
  first.run();
  ExternalData between = first.output("y").in_place();
  second.input("x").share_external_data(from_dlpack(to_dlpack(between)));
  second.run();
  second.output("y").copy_to(between);
  EXPECT_EQ(floats_in(first.output("y")), (std::vector{4.0F, 8.0F}));
}

TEST_P(Predicting, ConvolvesBfloat16AndBool) {
  constexpr int kCount = 6 * 64 * 64;
  for (const std::string type : {"bfloat16", "bool"}) {
    Predictor predictor = predictor_of(convolution_model(type));
    Handle x = predictor.input("x");
    x.reshape({1, 6, 64, 64});
    if (type == "bool") {
      x.copy_from_cpu(DType::boolean, std::string(kCount, 1).data(), kCount);
    } else {
      x.copy_from_cpu(std::vector(kCount, Bfloat16{0x3f80}));
    }
    predictor.run();
    std::vector<Bfloat16> y(size_t{3} * 62 * 62);
    predictor.output("y").copy_to_cpu(y);
    EXPECT_EQ(y.front(), Bfloat16{0x4258}) << type;  // 54
    EXPECT_EQ(y.back(), Bfloat16{0x4322}) << type;   // 162
  }
}

TEST_P(Predicting, EachTypeComesBackBitForBit) {
  for (const std::string type :
       {"float", "double", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool"}) {
    Predictor predictor = predictor_of(parse({type + "[32] x", "y = Concat<axis = 0>(x, x)"}));
    const DType dtype = predictor.input("x").dtype();
    std::string in(byte_size(dtype, Ints{32}), 0);
    for (size_t i = 0; i < in.size(); ++i)
      in[i] = static_cast<char>(type == "bool" ? i % 2 : 255 - i / 2);
    predictor.input("x").copy_from_cpu(dtype, in.data(), 32);
    predictor.run();
    std::string out(2 * in.size(), 0);
    predictor.output("y").copy_to_cpu(dtype, out.data(), 64);
    EXPECT_EQ(out, in + in) << type;
  }
}

TEST_P(Predicting, AFixedSizeChangesOnlyInTheConfig) {
  Predictor fixed = predictor_of(convolution_model());
  EXPECT_TRUE(fails_with("is float[N,6,64,64], but was given sizes [1,6,32,32]",
                         [&] { convolve(fixed, {1, 6, 32, 32}, 1); }));
  Predictor small = predictor_of(convolution_model(), {.input_sizes = {{"x", {1, 6, 32, 32}}}});
  EXPECT_EQ(convolve(small, {1, 6, 32, 32}, 1), 162);
  EXPECT_EQ(small.output("y").shape(), (Ints{1, 3, 30, 30}));
}

TEST_P(Predicting, ReadsTheCallersMemoryOnEachRun) {
  Predictor predictor = predictor_of(doubling_model());
  const Memory buffers[] = {device->allocate(8), device->allocate(8)};
  float first = 0;
  for (const Memory& buffer : buffers) {
    Ints sizes = {1, 2};
    predictor.input("x").share_external_data(
        from_dlpack({.data = buffer.get(),
                     .device = {device_name() == "cpu" ? kDLCPU : kDLCUDA, 0},
                     .ndim = 2,
                     .dtype = {kDLFloat, 32, 1},
                     .shape = sizes.data()}));
    for (int run = 0; run < 2; ++run) {
      const float x[] = {++first, 10};
      device->upload(buffer.get(), x, sizeof x);
      predictor.run();
      EXPECT_EQ(floats_in(predictor.output("y")), (std::vector<float>{2 * first, 20}));
    }
  }
}

TEST_P(Predicting, NamesEachMistakeAndGoesOn) {
  Predictor predictor = predictor_of(doubling_model());
  Handle x = predictor.input("x");
  const std::vector<float> two = {1, 2};
  EXPECT_TRUE(fails_with("no input 'z'; it takes x", [&] { predictor.input("z"); }));
  EXPECT_TRUE(fails_with("no output 'z'; it gives y", [&] { predictor.output("z"); }));
  EXPECT_TRUE(fails_with("'x' (float[N,2]) is not set", [&] { predictor.run(); }));
  EXPECT_TRUE(fails_with("needs a reshape first", [&] { x.copy_from_cpu(two); }));
  EXPECT_TRUE(fails_with("of rank 2, but was given sizes [2], of rank 1", [&] { x.reshape({2}); }));
  EXPECT_TRUE(fails_with("but was given sizes [1,3]", [&] { x.reshape({1, 3}); }));
  EXPECT_TRUE(
      fails_with("only an input can be set", [&] { predictor.output("y").reshape({1, 2}); }));
  x.reshape({1, 2});
  EXPECT_TRUE(
      fails_with("is float, but was given int32", [&] { x.copy_from_cpu(std::vector{1, 2}); }));
  EXPECT_TRUE(
      fails_with("2 elements, but was given 1", [&] { x.copy_from_cpu(std::vector{1.F}); }));
  const std::string other = device_name() == "cpu" ? "cuda" : "cpu";
  EXPECT_TRUE(
      fails_with(str("is on {}:0, but was given memory on {}:0", device_name(), other),
                 [&] { x.share_external_data({two.data(), DType::float32, {1, 2}, other}); }));
  x.copy_from_cpu(two);
  predictor.run();
  EXPECT_EQ(floats_in(predictor.output("y")), (std::vector<float>{2, 4}));
}

TEST_P(Predicting, StaysWithinItsMemoryLimit) {
  Predictor predictor =
      predictor_of(doubling_model(), {.initial_pool_bytes = 1024, .memory_limit_bytes = 1 << 16});
  const auto run = [&](int64_t rows) { return convolve(predictor, {rows, 2}, 1); };
  EXPECT_TRUE(fails_with("the memory limit is 65536 bytes", [&] { run(1 << 13); }));
  EXPECT_TRUE(fails_with("the memory limit", [&] { run(7000); }));  // Its input fits.
  for (const int rows : {3000, 3001, 3002, 1}) EXPECT_EQ(run(rows), 2);
}

TEST_P(Predicting, AnInputWithADefaultMayBeSet) {
  Predictor predictor = predictor_of(parse({"float[1] x, float[1] w = {3}", "y = Mul(x, w)"}));
  EXPECT_EQ(predictor.input_names(), std::vector<std::string>{"x"});
  EXPECT_EQ(convolve(predictor, {1}, 2), 6);
  predictor.input("w").copy_from_cpu(std::vector{5.F});
  EXPECT_EQ(convolve(predictor, {1}, 2), 10);
  predictor.input("w").reset();
  EXPECT_EQ(convolve(predictor, {1}, 2), 6);
}

std::vector<float> predict(Predictor& predictor, const std::vector<float>& x) {
  predictor.input("x").copy_from_cpu(x);
  predictor.run();
  return floats_in(predictor.output("y"));
}

const char* const kHundreds = "float[2,2] w = {100, 100, 100, 100}, float k = {0.0001}";

TEST_P(Predicting, AnOverflowIsAnErrorWhateverFollowsIt) {
  for (const bool optimizes : {false, true}) {
    for (const char* rest :
         {"y = Neg(h)", "a = Abs(h) m = Mul(a, k) y = Sigmoid(m)",
          "a = Abs(h) m = Mul(a, k) y = Tanh(m)", "a = Abs(h) m = Mul(a, k) n = Neg(m) y = Relu(n)",
          "y = Softmax(h)", "g = Constant<value = float[2] {1, 1}>() y = LayerNormalization(h, g)",
          "i = ArgMax<axis = 1>(h) y = Cast<to = 1>(i)", "r = Relu(h) y = MatMul(r, w)"}) {
      Predictor predictor =
          predictor_of(parse({"float[2,2] x", str("h = MatMul(x, w) {}", rest), kHundreds}),
                       {.precision = "fp16", .optimize = optimizes});
      const std::vector<float> usual = predict(predictor, {1, 1, 1, 1});
      EXPECT_TRUE(fails_with(optimizes ? "float16 overflows" : "float16 overflows in 'h'", [&] {
        predict(predictor, {1, 1, 400, 400});
      })) << rest;
      EXPECT_TRUE(fails_with("has no value", [&] { floats_in(predictor.output("y")); }));
      EXPECT_EQ(predict(predictor, {1, 1, 1, 1}), usual);
    }
  }
}

TEST_P(Predicting, AnInputThatOverflowsIsNamed) {
  // In float32 the first row is 2.
  const Graph graph = parse(
      {"float[2,2] x", "h = MatMul(x, w) y = Relu(h)", "float[2,2] w = {-0.0001, -0.0001, 1, 1}"});
  Predictor half = predictor_of(graph, {.precision = "fp16"}).clone();
  EXPECT_TRUE(fails_with("float16 overflows in 'x'", [&] { predict(half, {8e4, 10, 0, 0}); }));
  Predictor brain = predictor_of(graph, {.precision = "bf16"});
  EXPECT_NEAR(predict(brain, {8e4, 10, 0, 0})[0], 2, 0.1);
  EXPECT_TRUE(fails_with("bfloat16 overflows in 'x'", [&] { predict(brain, {3.4e38, 0, 0, 0}); }));
}

TEST_P(Predicting, AGradientThatOverflowsIsNamed) {
  Graph graph = parse({"float[2,2] x", "y = MatMul(x, w) loss = ReduceSum<keepdims = 0>(y)",
                       "float[2,2] w = {1, 0, 0, 1}", "loss"});
  differentiate(graph);
  Predictor half = predictor_of(graph, {.precision = "fp16"});
  EXPECT_TRUE(fails_with("'w.grad'", [&] { predict(half, {100, 1, 1, 1}); }));
}

TEST_P(Predicting, WhatFloat32GivesTooIsNoOverflow) {
  Predictor predictor =
      predictor_of(parse({"float[2,2] x", "y = MatMul(x, w)", kHundreds}), {.precision = "fp16"});
  const std::vector<float> y = predict(predictor, {NAN, 1, 1, 2});
  EXPECT_TRUE(std::isnan(y[0]));
  EXPECT_EQ(y[2], 300);
  EXPECT_EQ(predict(predictor, {-INFINITY, 1, 1, 2})[0], -INFINITY);
  EXPECT_TRUE(fails_with("overflows in 'y'", [&] { predict(predictor, {NAN, 1, 400, 400}); }));
}

TEST_P(Predicting, AModelsOwnFloat16MayOverflow) {
  const Graph graph = parse(
      {"float[2,2] x", "h = Cast<to = 10>(x) s = Mul(h, h) y = Cast<to = 1>(s) z = MatMul(x, w)",
       "float[2,2] w = {1, 0, 0, 1}", "y, z"});
  for (const char* precision : {"fp32", "fp16"}) {
    Predictor predictor = predictor_of(graph, {.precision = precision});
    EXPECT_EQ(predict(predictor, {300, 1, 1, 1})[0], INFINITY);
  }
}

TEST_P(Predicting, AGuardHidesNoScoreThatOverflows) {
  Predictor predictor = predictor_of(
      parse({"float[1,1,2,2] x", "y = solder.FusedAttention<guards_nan = 1>(x, x, x, m)",
             "float[2,2] m = {0, 0, -inf, -inf}"}),
      {.precision = "fp16"});
  EXPECT_EQ(predict(predictor, {3, 3, 3, 3}), (std::vector<float>{3, 3, 0, 0}));
  // The scores are float32.
  EXPECT_EQ(predict(predictor, {300, 300, 300, 300}), (std::vector<float>{300, 300, 0, 0}));
}

TEST_P(Predicting, HasAStreamOfItsOwnOnAGpu) {
  const Predictor predictor = predictor_of(doubling_model());
  EXPECT_EQ(predictor.stream() != nullptr, device_name() == "cuda");
  EXPECT_EQ(predictor.stream() != predictor.clone().stream(), device_name() == "cuda");
}

TEST_P(Predicting, ItsDeviceMustExist) {
  EXPECT_TRUE(fails_with(" 99", [&] { predictor_of(doubling_model(), {.device_id = 99}); }));
}

TEST(OverflowCheck, SumsOnlyWhatALaterOpCouldHide) {
  const auto sums = [](const char* precision) {
    Graph graph = parse({"float[2,2] x",
                         "a = MatMul(x, w) b = Add(a, a) c = MatMul(b, w) r = Relu(c) t = Tanh(r) "
                         "y = MatMul(t, w)",
                         kHundreds});
    PassManager(precision_passes(precision)).apply(graph);
    return count(OverflowCheck(graph, {}, make_device("cpu"), {}).graph(), "ReduceSum");
  };
  EXPECT_EQ(sums("fp16"), 2);
  EXPECT_EQ(sums("fp32"), 0);
}

TEST(PredictorConfig, TakesAPathOrGraphAndWeightsApart) {
  const Scratch folder;
  Graph graph = load_model(source_path("models/bert-tiny.onnx"));
  graph.header().external_data = true;
  save_model(graph, folder / "m.onnx");
  const std::string bytes = read_file(folder / "m.onnx");
  EXPECT_TRUE(
      fails_with("no buffer of weights", [&] { create_predictor({.model_buffer = bytes}); }));
  EXPECT_TRUE(fails_with("but has neither", [&] { create_predictor({}); }));
  EXPECT_TRUE(
      fails_with("not an ONNX model", [&] { create_predictor({.model_buffer = "\xff\xff"}); }));

  const Tensors inputs = generate_inputs(graph);
  const auto result = [&](Predictor predictor) {
    for (const auto& [name, x] : inputs)
      predictor.input(name).share_external_data({x.data(), x.dtype(), x.sizes()});
    predictor.run();
    return floats_in(predictor.output("last_hidden_state"));
  };
  Predictor apart = create_predictor(
      {.model_buffer = bytes, .weights_buffer = read_file(folder / "m.onnx.data")});
  EXPECT_EQ(result(std::move(apart)), result(create_predictor({.model_path = folder / "m.onnx"})));
}

TEST(PredictorConfig, ChoosesThePassesAndProfiles) {
  const std::string bytes = serialize_model(parse(
      {"float[1,2] x", "p = MatMul(x, w) y = Relu(p)", "float[2,2] w = {0.1, 0.2, 0.3, 0.4}"}));
  const auto run = [&](Config config) {
    config.model_buffer = bytes;
    config.profile = true;
    Predictor predictor = create_predictor(config);
    const float y = convolve(predictor, {1, 2}, 1);
    return std::pair(predictor.profile().back().op, y);
  };
  EXPECT_EQ(run({}).first, "FusedLinearActivation");
  EXPECT_EQ(run({.optimize = false}).first, "Relu");
  EXPECT_EQ(run({.skipped_passes = {"fused_linear_activation"}}).first, "Relu");
  EXPECT_EQ(run({.optimize = false, .extra_passes = {"fused_linear_activation"}}).first,
            "FusedLinearActivation");
  EXPECT_EQ(run({.precision = "bf16"}).second, 0.6015625);
  EXPECT_NEAR(run({.precision = "fp8"}).second, 0.6, 0.02);
  EXPECT_TRUE(fails_with("choose from fp32", [&] { run({.precision = "int4"}); }));
  EXPECT_TRUE(fails_with("unknown pass 'none'", [&] { run({.skipped_passes = {"none"}}); }));
}

TEST(Dlpack, RefusesWhatIsNotDense) {
  Ints sizes = {2, 3};
  Ints strides = {1, 2};
  const DLTensor tensor{nullptr, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, sizes.data(), strides.data()};
  EXPECT_TRUE(fails_with("needs stride 1, but has 2", [&] { from_dlpack(tensor); }));
}

TEST(Versions, NameEachPart) {
  EXPECT_TRUE(contains(to_string(version()), "solder 0."));
  if (!std::filesystem::exists(emulated_backend())) return;
  const ScopedVariable backend("SOLDER_CUDA_BACKEND", emulated_backend());
  EXPECT_TRUE(version().cuda_built.starts_with("13."));
  EXPECT_EQ(version().cublaslt_built, version().cublaslt_running);
}

}  // namespace
}  // namespace solder::test
