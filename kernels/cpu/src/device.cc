#include <omp.h>
#include <pthread.h>

#include <chrono>
#include <mutex>

#include "machine.h"
#include "solder/kernels/cpu.h"
#include "solder/kernels/reference.h"

namespace solder {
namespace cpu {

void Machine::run(int64_t count, const void* task, void (*call)(const void*, int64_t, int)) const {
  if (count <= 1 || threads == 1) {
    for (int64_t index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(dynamic)
  for (int64_t index = 0; index < count; ++index) call(task, index, omp_get_thread_num());
}

namespace {

const VectorKernels* choose_target(const std::string& name) {
  for (const VectorKernels& kernels : vector_kernels()) {
    if (name.empty() || name == kernels.name) return &kernels;
  }
  fail("this machine has no vector target '{}'; choose from {}", name, join(vector_targets()));
}

class CpuDevice final : public Device {
 public:
  /// With no `weights`, it is on paper.
  CpuDevice(const VectorKernels* vector, int threads, std::shared_ptr<ConstantCache> weights)
      : weights_(std::move(weights)), machine_{vector, threads, weights_.get()} {
    add_block_kernels(table_, make_block_steps(machine_));
    const Kernels kernels(table_, machine_);
    add_elementwise_kernels(kernels);
    add_movement_kernels(kernels);
    add_packed_blocks_kernel(kernels);
    add_panel_kernels(kernels);
    add_region_kernel(kernels);
    add_row_kernels(kernels);
    add_attention_kernels(kernels);
    add_loss_kernels(kernels);
    add_recurrence_kernel(kernels);
    add_rotary_kernels(kernels);
    add_window_kernels(kernels);
    add_convolution_gradients(kernels);
    add_filter_kernels(kernels);
    // Its decomposition multiplies whole images.
    table_.add("RoiAlignGrad", [this](KernelContext& context) { return fall_back(context); });
    add_quantizing_kernels(kernels);
    add_integer_kernels(kernels);
  }

  std::string name() const override { return "cpu"; }
  DeviceTraits traits() const override {
    return {.takes_own_kernels = true,
            .takes_views = true,
            .channels_last = ChannelsLast::images,
            .attention = AttentionTiling::rows,
            .regions = Regions::interpreted,
            .panel_width = machine_.vector->panel_width};
  }
  Device& on_paper() override {
    if (!weights_) return *this;
    std::call_once(sketched_, [this] {
      paper_ = std::make_unique<CpuDevice>(machine_.vector, machine_.threads, nullptr);
    });
    return *paper_;
  }

  Kernel move(const Move& move, int64_t width, Buffer<const char> x, Buffer<char> y) override {
    return move_elements(machine_, move, width, x, y);
  }
  Kernel compile(KernelContext& context) override { return table_.compile(context); }
  Kernel fall_back(KernelContext& context) override { return reference_kernels().compile(context); }

  // What one core of a server reaches, roughly.
  double estimate_seconds(const Launch& launch) const override {
    if (launch.kind == Launch::Kind::collective)
      return static_cast<double>(launch.sent_bytes) / 2e9;
    return std::max(launch.flops / 60e9, static_cast<double>(launch.bytes) / 8e9) /
           machine_.threads;
  }

  double measure_peak_flops() override {
    constexpr int64_t kRounds = 4'000'000;
    const double flops = machine_.vector->burn(1) * kRounds * machine_.threads;
    const auto start = std::chrono::steady_clock::now();
    machine_.for_tasks(machine_.threads, [&](int64_t, int) { machine_.vector->burn(kRounds); });
    return flops / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  std::shared_ptr<ConstantCache> weights_;
  Machine machine_;
  KernelTable table_;
  std::once_flag sketched_;
  std::unique_ptr<CpuDevice> paper_;
};

}  // namespace
}  // namespace cpu

std::shared_ptr<Device> make_cpu_device(const CpuOptions& options) {
  // A forked child would wait for ever for OpenMP threads that it does not have.
  [[maybe_unused]] static const int kGuarded =
      pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
  return std::make_shared<cpu::CpuDevice>(
      cpu::choose_target(options.vector_target),
      options.threads > 0 ? options.threads : omp_get_max_threads(),
      options.weights ? options.weights : std::make_shared<ConstantCache>());
}

std::vector<std::string> vector_targets() {
  std::vector<std::string> names;
  for (const cpu::VectorKernels& kernels : cpu::vector_kernels()) names.emplace_back(kernels.name);
  return names;
}

}  // namespace solder
