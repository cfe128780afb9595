// The emulator has teeth: each fault that is planted here shows.
#include <cublasLt.h>

#include <algorithm>
#include <fstream>

#include "device.h"
#include "support/devices.h"

namespace {
bool swaps_leading_dimensions = false;
}

// NOLINTBEGIN(readability-identifier-naming): the linker's names.
extern "C" decltype(cublasLtMatrixLayoutCreate) __real_cublasLtMatrixLayoutCreate;
extern "C" cublasStatus_t __wrap_cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout,
                                                            cudaDataType type, uint64_t rows,
                                                            uint64_t columns, int64_t ld) {
  return __real_cublasLtMatrixLayoutCreate(
      layout, type, rows, columns, swaps_leading_dimensions ? static_cast<int64_t>(columns) : ld);
}
// NOLINTEND(readability-identifier-naming)

namespace solder::test {
namespace {

bool passes(const Text& text) {
  try {
    return matches_reference(text, cuda::make_device({}));
  } catch (const Error&) {
    return false;
  }
}

/// As "file:line".
std::vector<std::string> barriers_in_kernels() {
  std::vector<std::string> places;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(source_path("kernels/cuda/src"))) {
    if (!entry.is_regular_file()) continue;
    std::ifstream file(entry.path());
    int number = 1;
    for (std::string line; std::getline(file, line); ++number) {
      if (contains(line, "__syncthreads()"))
        places.push_back(str("/{}:{}", entry.path().filename().string(), number));
    }
  }
  return places;
}

TEST(PlantedFault, EachMissingBarrier) {
  const std::vector<Text> cases = {
      {"float[70,600] x", "y = ReduceSum(x, a)", "int64[1] a = {1}"},
      {"float[1,1,40,8] q", "y = solder.FusedAttention(q, q, q)"},
      {"float[70,9,8] x", "y = ReduceSum(x, a)", "int64[1] a = {1}"},
      {"float[70,16,17] x", "y = Transpose<perm = [0, 2, 1]>(x)"},
      {"float[9,600] x, float[600] s", "y = LayerNormalization(x, s)"},
      {"float[1,250] x, float[250,1030] w", R"(y = solder.Fp8Linear(x, w, "", s, s, s))",
       "float[3] s = {1, 1, 1}"},
      {"float[260,1032] x", "m = ReduceMax(x, a) y = Equal(x, m)", "int64[1] a = {1}"}};
  const auto all_pass = [&] {
    return std::ranges::all_of(std::vector{"forward", "reversed", "shuffled"},
                               [&](const char* order) {
                                 const ScopedVariable setting("SOLDER_EMULATED_ORDER", order);
                                 return std::ranges::all_of(cases, passes);
                               });
  };
  ASSERT_TRUE(all_pass());
  ASSERT_FALSE(barriers_in_kernels().empty());
  for (const std::string& place : barriers_in_kernels()) {
    const ScopedVariable setting("SOLDER_EMULATED_IGNORED_BARRIER", place);
    EXPECT_FALSE(all_pass()) << "nothing missed the barrier at " << place;
  }
}

TEST(PlantedFault, ASwappedLeadingDimension) {
  // Too small for the rows, and then so large that it leads out of the matrix.
  for (const char* inputs : {"float[2,3] a, float[3,5] b", "float[5,3] a, float[3,2] b"}) {
    const Text product{inputs, "y = MatMul(a, b)"};
    EXPECT_TRUE(passes(product));
    swaps_leading_dimensions = true;
    EXPECT_FALSE(passes(product));
    swaps_leading_dimensions = false;
  }
}

/// Each replay of its graph sees the dropout counter that the capture saw.
class FreezesTheCounter final : public ForwardingDevice {
 public:
  using ForwardingDevice::ForwardingDevice;
  void copy(void* to, const void* from, size_t bytes) override {
    if (bytes != sizeof(RandomState)) ForwardingDevice::copy(to, from, bytes);
  }
};

TEST(PlantedFault, AFrozenDropoutCounter) {
  const Graph graph =
      parse({"float[99] x", "y = Dropout(x, r, on)", "float r = {0.5}, bool on = {1}"});
  const auto third_step = [&](const std::shared_ptr<Device>& device) {
    Executor executor(graph, device);
    executor.set_inputs(generate_inputs(graph));
    for (int step = 0; step < 3; ++step) executor.step();
    return executor.outputs();
  };
  const Tensors right = third_step(make_device("cpu"));
  EXPECT_TRUE(agree(right, third_step(cuda::make_device({}))));
  EXPECT_FALSE(
      agree(right, third_step(std::make_shared<FreezesTheCounter>(cuda::make_device({})))));
}

}  // namespace
}  // namespace solder::test
