#pragma once

#include "support/support.h"

namespace solder::test {

/// "reference", "cpu", "cpu_<vector target>_<threads>", "cuda", or "emulated_<order>". Null if this
/// machine lacks it, though with SOLDER_NO_SKIPS a missing emulator throws. A fallback from CUDA to
/// the CPU fails the test, but for TopK.
std::shared_ptr<Device> device_named(const std::string& name);
/// Where the emulated CUDA back end is, if it was built.
std::filesystem::path emulated_backend();
/// Each device that is judged against the reference.
std::vector<std::string> fast_devices();

/// The base of tests whose parameter names a device.
class OnDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    device = device_named(GetParam());
    if (!device) GTEST_SKIP() << "this machine has no such device";
  }

  std::shared_ptr<Device> device;
};

/// Whether the device gives the reference's results: forward alone, and with every gradient.
testing::AssertionResult matches_reference(const Text& text, const std::shared_ptr<Device>& device,
                                           const std::vector<std::string>& skipped = {});

/// The base of a device with a planted fault.
class ForwardingDevice : public Device {
 public:
  explicit ForwardingDevice(std::shared_ptr<Device> real) : real_(std::move(real)) {}

  std::string name() const override { return real_->name(); }
  DeviceTraits traits() const override { return real_->traits(); }
  Device& on_paper() override { return real_->on_paper(); }
  Kernel move(const Move& move, int64_t width, Buffer<const char> x, Buffer<char> y) override {
    return real_->move(move, width, x, y);
  }
  Kernel compile(KernelContext& context) override { return real_->compile(context); }
  Kernel fall_back(KernelContext& context) override { return real_->fall_back(context); }
  Memory allocate(size_t bytes) override { return real_->allocate(bytes); }
  Memory constant(const Tensor& tensor) override { return real_->constant(tensor); }
  void upload(void* to, const void* from, size_t bytes) override { real_->upload(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes) override {
    real_->download(to, from, bytes);
  }
  void copy(void* to, const void* from, size_t bytes) override { real_->copy(to, from, bytes); }
  Kernel record(std::vector<Kernel> kernels) override { return real_->record(std::move(kernels)); }
  void synchronize() override { real_->synchronize(); }

 private:
  std::shared_ptr<Device> real_;
};

}  // namespace solder::test
