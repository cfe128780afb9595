// The stand-ins refuse what CUDA refuses, and are as lazy as it may be.
#include <cublasLt.h>

#include <cmath>

#include "emulator/emulator.h"
#include "emulator/simt.h"
#include "nccl/nccl.h"
#include "side_stream.h"
#include "status.h"
#include "support/support.h"

namespace solder::test {
namespace {

using cuda::make_owned;

struct Fill {
  float* to;
  float value;
};
void fill(Fill args) { args.to[threadIdx.x] = args.value; }

class StandIns : public testing::Test {
 protected:
  static constexpr size_t kCount = 512;

  static std::shared_ptr<float> allocate() {
    void* address = nullptr;
    EXPECT_EQ(cudaMalloc(&address, kCount * sizeof(float)), cudaSuccess);
    return {static_cast<float*>(address), cudaFree};
  }
  cudaError_t launch(Fill& args, dim3 grid = 1, dim3 block = 1) const {
    void* arguments[] = {&args};
    return cudaLaunchKernel(fill, grid, block, arguments, 0, stream.get());
  }
  float first_element() const {
    float host = 0;
    cudaMemcpyAsync(&host, memory.get(), sizeof host, cudaMemcpyDeviceToHost, stream.get());
    EXPECT_EQ(host, 0) << "the copy did not wait for a synchronisation";
    EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaSuccess);
    return host;
  }

  struct Matmul {
    int64_t size = 4;
    int64_t ld = size;
    cudaDataType a = CUDA_R_32F;
    cudaDataType b = a;
    cudaDataType d = CUDA_R_32F;
    int32_t transa = CUBLAS_OP_T;
    int offset = 0;
    int scale_offset = -1;
  };
  /// Of two square matrices.
  cublasStatus_t multiply(const Matmul& m) const {
    const auto handle = make_owned("", cublasLtDestroy, cublasLtCreate);
    const auto op = make_owned("", cublasLtMatmulDescDestroy, cublasLtMatmulDescCreate,
                               CUBLAS_COMPUTE_32F, CUDA_R_32F);
    cublasLtMatmulDescSetAttribute(op.get(), CUBLASLT_MATMUL_DESC_TRANSA, &m.transa,
                                   sizeof m.transa);
    const float* scale = m.scale_offset < 0 ? nullptr : memory.get() + m.scale_offset;
    cublasLtMatmulDescSetAttribute(op.get(), CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                                   static_cast<void*>(&scale), sizeof scale);
    const auto layout = [&](cudaDataType type, int64_t ld) {
      return make_owned("", cublasLtMatrixLayoutDestroy, cublasLtMatrixLayoutCreate, type, m.size,
                        m.size, ld);
    };
    const auto a = layout(m.a, m.ld);
    const auto b = layout(m.b, m.size);
    const auto d = layout(m.d, m.size);
    const auto wish =
        make_owned("", cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceCreate);
    cublasLtMatmulHeuristicResult_t result{};
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle.get(), op.get(), a.get(), b.get(), d.get(), d.get(), wish.get(), 1, &result, &count);
    if (status != CUBLAS_STATUS_SUCCESS) return status;
    const float one = 1;
    float* const x = memory.get();
    return cublasLtMatmul(handle.get(), op.get(), &one, x + m.offset, a.get(), x, b.get(), &one, x,
                          d.get(), x + kCount / 2, d.get(), &result.algo, nullptr, 0, stream.get());
  }

  cuda::Owned<cudaStream_t> stream =
      make_owned("", cudaStreamDestroy, cudaStreamCreateWithFlags, cudaStreamNonBlocking);
  std::shared_ptr<float> memory = allocate();
};

TEST_F(StandIns, FreshMemoryIsPoisoned) { EXPECT_TRUE(std::isnan(first_element())); }

TEST_F(StandIns, TheHostCannotReadDeviceMemory) { EXPECT_DEATH(std::cerr << *memory, ""); }

TEST_F(StandIns, AKernelCannotTakeHostMemory) {
  float host = 0;
  Fill args{&host, 1};
  launch(args);
  EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaErrorIllegalAddress);
}

TEST_F(StandIns, LaunchesHaveLimits) {
  Fill args{memory.get(), 1};
  for (const auto& [grid, block] :
       {std::pair<dim3, dim3>(0, 1), {{1, 65536}, 1}, {1, 1025}, {1, {1, 1, 65}}, {1, {64, 32}}})
    EXPECT_EQ(launch(args, grid, block), cudaErrorInvalidConfiguration);
}

TEST_F(StandIns, ACaptureFreezesArgumentsAndRunsNothing) {
  Fill args{memory.get(), 1};
  cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal);
  launch(args);
  const auto graph = make_owned(
      "", cudaGraphDestroy, [&](cudaGraph_t* g) { return cudaStreamEndCapture(stream.get(), g); });
  const auto ready = make_owned("", cudaGraphExecDestroy, [&](cudaGraphExec_t* e) {
    return cudaGraphInstantiate(e, graph.get(), 0);
  });
  EXPECT_TRUE(std::isnan(first_element()));
  args.value = 2;
  cudaGraphLaunch(ready.get(), stream.get());
  EXPECT_EQ(first_element(), 1);
}

TEST_F(StandIns, ACaptureForbidsAllocatingAndWaiting) {
  void* address = nullptr;
  cudaGraph_t graph = nullptr;
  for (const bool allocates : {true, false}) {
    cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal);
    EXPECT_EQ(allocates ? cudaMalloc(&address, 4) : cudaStreamSynchronize(stream.get()),
              cudaErrorStreamCaptureUnsupported);
    EXPECT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaErrorStreamCaptureInvalidated);
  }
}

TEST_F(StandIns, ProductsHaveRules) {
  EXPECT_EQ(multiply({}), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(multiply({.ld = 3}), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(multiply({.a = CUDA_R_16F}), CUBLAS_STATUS_SUCCESS);
  EXPECT_EQ(multiply({.a = CUDA_R_16F, .b = CUDA_R_32F}), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(multiply({.a = CUDA_R_16F, .d = CUDA_R_16BF}), CUBLAS_STATUS_NOT_SUPPORTED);
  EXPECT_EQ(multiply({.scale_offset = 0}), CUBLAS_STATUS_INVALID_VALUE);
  EXPECT_EQ(multiply({.offset = 1}), CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_F(StandIns, Fp8ProductsHaveMore) {
  constexpr Matmul kFine{.size = 16, .a = CUDA_R_8F_E4M3, .b = CUDA_R_8F_E5M2, .scale_offset = 4};
  EXPECT_EQ(multiply(kFine), CUBLAS_STATUS_SUCCESS);
  for (void (*spoil)(Matmul&) :
       {+[](Matmul& m) { m.size = 8; }, +[](Matmul& m) { m.ld = 24; },
        +[](Matmul& m) { m.a = CUDA_R_8F_E5M2; }, +[](Matmul& m) { m.b = CUDA_R_16F; },
        +[](Matmul& m) { m.d = CUDA_R_8F_E4M3; }, +[](Matmul& m) { m.transa = CUBLAS_OP_N; },
        +[](Matmul& m) { m.scale_offset = 1; }}) {
    Matmul spoiled = kFine;
    spoil(spoiled);
    EXPECT_EQ(multiply(spoiled), CUBLAS_STATUS_NOT_SUPPORTED);
  }
  const ScopedVariable older("SOLDER_EMULATED_CAPABILITY", "80");
  EXPECT_EQ(multiply(kFine), CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_F(StandIns, NcclRefusesABufferThatIsUsedBeforeItsEvent) {
  const cuda::Nccl nccl;
  cuda::Nccl::Id id{};
  nccl.get_unique_id(&id);
  cuda::SideStream side(stream.get());
  Fill args{memory.get(), 1};
  for (const bool waits : {true, false}) {
    void* team = nullptr;
    ASSERT_EQ(nccl.init_rank(&team, 1, id, 0), 0);
    const Link::Transfer transfer = side.beside([&](cudaStream_t other) {
      nccl.all_reduce(args.to, args.to, 1, nccl.kFloat32, nccl.kSum, team, other);
    });
    cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal);
    transfer.start();
    if (waits) transfer.finish();
    launch(args);
    side.join();
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
    cudaGraphInstantiate(&executable, graph, 0);
    cudaGraphLaunch(executable, stream.get());
    EXPECT_EQ(cudaStreamSynchronize(stream.get()), waits ? cudaSuccess : cudaErrorIllegalAddress);
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
    nccl.abort(team);
  }
}

}  // namespace
}  // namespace solder::test
