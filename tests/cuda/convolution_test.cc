// What becomes of a convolution when cuDNN is missing, fails or is wrong.
#include <cmath>

#include "device.h"
#include "support/devices.h"

namespace solder::test {
namespace {

class Cudnn : public testing::Test {
 protected:
  Tensor run() {
    const auto hear = [this](const std::string& warning) { heard += warning; };
    return Executor(graph, cuda::make_device({.warn = hear})).run(generate_inputs(graph)).at("y");
  }

  const Graph graph = parse({"float[1,8,3,3] x, float[2,8,1,1] w",
                             R"(y = solder.FusedConvolution<activation = "relu">(x, w, b))",
                             "float[2] b = {nan, 1}"});
  std::string heard;
  Scratch scratch;
  ScopedVariable folder{"SOLDER_CACHE_DIR", scratch / "cache"};
  ScopedVariable only_on_the_host{"SOLDER_EMULATED_NVRTC", ""};
};

TEST_F(Cudnn, ThatIsMissingIsAClearError) {
  const ScopedVariable missing("SOLDER_CUDNN", scratch / "libcudnn.so.9");
  EXPECT_TRUE(fails_with("a convolution on a GPU needs cuDNN 9", [&] { run(); }));
  EXPECT_TRUE(matches_reference({"float[2,2] x", "y = MatMul(x, x)"}, cuda::make_device({})));
}

TEST_F(Cudnn, IsNamedWhereACallFails) {
  for (const char* call : {"cudnnCreate", "cudnnSetStream", "cudnnBackendExecute"}) {
    const ScopedVariable fault("SOLDER_EMULATED_FAULT", call);
    EXPECT_TRUE(fails_with(str("{} failed", call), [&] { run(); }));
  }
}

TEST_F(Cudnn, WhoseReluLosesNanGetsOnlyTheConvolution) {
  const ScopedVariable fault("SOLDER_EMULATED_CUDNN", "loses_nan");
  const Tensor y = run();
  EXPECT_TRUE(std::isnan(y.at(0)));
  EXPECT_TRUE(
      agree(Executor(graph, make_device("reference")).run(generate_inputs(graph)), {{"y", y}}));
  EXPECT_TRUE(contains(heard, "with ReLU on emulator gives wrong results, so it is not used"));
}

TEST_F(Cudnn, ThatIsWrongIsNotUsed) {
  const ScopedVariable fault("SOLDER_EMULATED_CUDNN", "is_wrong");
  EXPECT_TRUE(fails_with("cuDNN has no deterministic engine", [&] { run(); }));
}

}  // namespace
}  // namespace solder::test
