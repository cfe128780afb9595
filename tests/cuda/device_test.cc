// What the CUDA device does beyond computing the right values.
#include "device.h"

#include "solder/passes/training.h"
#include "support/devices.h"

namespace solder::test {
namespace {

Tensors run_on(const Graph& graph, const DeviceOptions& options = {}) {
  return Executor(graph, cuda::make_device(options)).run(generate_inputs(graph));
}

Graph linear() {
  return parse(
      {"float[8,64] x, float[64,8] w, float[8] b", "p = solder.Linear(x, w, b) y = Relu(p)"});
}

TEST(CudaDevice, NamesEachCallThatFails) {
  Graph graph =
      parse({"float[2,3,4] x, float[2,4,3] w", "y = MatMul(x, w) z = Relu(y)", "", "y, z"});
  for (const char* call : {"cudaGetDeviceCount",
                           "cudaGetDeviceProperties",
                           "cudaStreamCreateWithFlags",
                           "cudaMalloc",
                           "cudaMemcpyAsync",
                           "cudaMemsetAsync",
                           "cudaStreamSynchronize",
                           "cudaLaunchKernel",
                           "cudaStreamBeginCapture",
                           "cudaStreamEndCapture",
                           "cudaGraphInstantiate",
                           "cudaGraphLaunch",
                           "cublasLtCreate",
                           "cublasLtMatmulDescCreate",
                           "cublasLtMatmulDescSetAttribute",
                           "cublasLtMatrixLayoutCreate",
                           "cublasLtMatrixLayoutSetAttribute",
                           "cublasLtMatmulPreferenceCreate",
                           "cublasLtMatmulPreferenceSetAttribute",
                           "cublasLtMatmulAlgoGetHeuristic",
                           "cublasLtMatmul"}) {
    const ScopedVariable fault("SOLDER_EMULATED_FAULT", call);
    EXPECT_TRUE(fails_with(str("{} failed", call), [&] { run_on(graph); }));
  }
}

TEST(CudaDevice, SaysWhenThereIsNoAlgorithmAtAll) {
  const ScopedVariable heuristics("SOLDER_EMULATED_HEURISTICS", "none");
  EXPECT_TRUE(fails_with("cuBLASLt has no algorithm", [] { run_on(linear()); }));
}

TEST(CudaDevice, UsesTf32OnlyWhenAllowed) {
  const Tensors exact = Executor(linear(), make_device("reference")).run(generate_inputs(linear()));
  EXPECT_TRUE(agree(exact, run_on(linear()), {1e-6, 0}));
  const Tensors rounded = run_on(linear(), {.allow_tf32 = true});
  EXPECT_FALSE(agree(exact, rounded, {1e-6, 0}));
  EXPECT_TRUE(agree(exact, rounded, {1e-2, 0}));
}

TEST(CudaDevice, RefusesFp8OnAnOlderGpu) {
  const Graph graph = parse(
      {"float[2,2] x", R"(y = solder.Fp8Linear(x, x, "", s, s, s))", "float[3] s = {1, 1, 0}"});
  const ScopedVariable older("SOLDER_EMULATED_CAPABILITY", "86");
  EXPECT_TRUE(
      fails_with("FP8 needs compute capability 8.9, and emulator has 8.6", [&] { run_on(graph); }));
  const ScopedVariable newer("SOLDER_EMULATED_CAPABILITY", "89");
  EXPECT_EQ(run_on(graph).size(), 1U);
}

TEST(CudaDevice, WarnsOfAnOpThatRunsOnTheHost) {
  const Text text{
      "float[3,4] x",
      "a = Exp(x) d = Cast<to = 11>(a) s = Softmax(d) f = Cast<to = 1>(s) y = Mul(f, a)"};
  std::string heard;
  EXPECT_TRUE(matches_reference(
      text, cuda::make_device({.warn = [&](const std::string& w) { heard += w; }})));
  EXPECT_EQ(heard, "Softmax on double[3,4] has no CUDA kernel, so it runs on the CPU");
}

TEST(CudaDevice, GivesTheSameBitsInAnyOrder) {
  Graph graph = parse({"float[9,40] table, int64[300] i, float[40] s",
                       "x = Gather(table, i) y = LayerNormalization(x, s, s)"});
  add_weighted_loss(graph);
  const ScopedVariable order("SOLDER_EMULATED_ORDER", "shuffled");
  EXPECT_EQ(run_on(graph), run_on(graph));
}

TEST(CudaDevice, ABadIndexIsAnErrorThatCostsNoWeights) {
  Graph graph = parse({"int64[2] i", "g = Gather(w, i) loss = ReduceSum<keepdims = 0>(g)",
                       "float[3] w = {1, 2, 3}", "loss"});
  differentiate(graph);
  add_optimizer(graph, {Optimizer::Kind::sgd, 1});
  Executor executor(graph, cuda::make_device({}), {.carry_state = true});
  EXPECT_TRUE(fails_with("index 3 is out of range for size 3",
                         [&] { executor.run({{"i", Tensor::ints({1, 3})}}); }));
  EXPECT_EQ(executor.run({{"i", Tensor::ints({0, 1})}}).at("loss").at(0), 3);
}

}  // namespace
}  // namespace solder::test
