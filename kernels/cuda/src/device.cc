#include "device.h"

#include "executables.h"

#include <set>
#include <utility>

#include "gpu.h"
#include "solder/ir/op.h"
#include "solder/kernels/constant_cache.h"
#include "solder/kernels/reference.h"

namespace solder::cuda {
namespace {

/// A reference kernel, with host copies of its operands.
class StagedOnHost {
 public:
  /// Empty if there is no reference kernel.
  static Kernel compile(const Gpu& gpu, KernelContext& context) {
    auto staged = std::make_shared<StagedOnHost>(context.node(), context.shard());
    staged->kernel_ = reference_kernels().compile(staged->context_);
    if (!staged->kernel_) return {};
    for (KernelContext::Binding& binding : staged->context_.bindings())
      staged->mirror(binding, context, gpu.is_on_paper() ? 0 : binding.bytes);
    context.add_flops(staged->context_.flops());
    return [&gpu, staged] { staged->run(gpu); };
  }
  StagedOnHost(const Node& node, Shard shard) : context_(node, shard) {}

 private:
  struct Operand {
    Tensor host;
    Buffer<const void> from;
    Buffer<void> to;
  };

  void mirror(KernelContext::Binding& binding, KernelContext& device, size_t bytes) {
    using Role = KernelContext::Role;
    Operand& operand = operands_.emplace_back(Tensor(DType::uint8, {static_cast<int64_t>(bytes)}));
    binding.address = operand.host.mutable_data();
    if (binding.role == Role::input) operand.from = device.input(binding.slot);
    if (binding.role == Role::random) operand.from = device.random<void>();
    if (binding.role == Role::output) operand.to = device.output(binding.slot);
  }

  void run(const Gpu& gpu) {
    gpu.wait();  // A copy to the host would block, with no deadline.
    for (auto& [host, from, to] : operands_) {
      if (from) gpu.copy(host.mutable_data(), from.get(), host.byte_size(), cudaMemcpyDeviceToHost);
    }
    gpu.wait();
    kernel_();
    for (const auto& [host, from, to] : operands_) {
      if (to) gpu.copy(to.get(), host.data(), host.byte_size(), cudaMemcpyHostToDevice);
    }
  }

  KernelContext context_;
  Kernel kernel_;
  std::vector<Operand> operands_;
};

Gpu gpu_for(const DeviceOptions& options) {
  if (options.gpu.empty()) return Gpu(options);
  return {GpuModel::named(options.gpu), options.allow_tf32};
}

class CudaDevice final : public Device {
 public:
  CudaDevice(Gpu gpu, const DeviceOptions& options)
      : warn_(options.warn),
        gpu_(std::move(gpu)),
        constants_(options.weights ? options.weights : std::make_shared<ConstantCache>()) {
    const Kernels kernels(table_, gpu_);
    add_attention_kernels(kernels, gpu_, warn_);
    add_convolution_kernels(kernels, gpu_, warn_);
    add_elementwise_kernels(kernels);
    add_fp8_kernels(kernels);
    add_movement_kernels(kernels);
    add_recurrence_kernel(kernels);
    add_reduction_kernels(kernels);
    add_region_kernels(kernels);
    add_block_kernels(table_, make_block_steps(gpu_));
    if (!gpu_.is_on_paper())
      paper_ = std::make_unique<CudaDevice>(Gpu(gpu_.model(), gpu_.allows_tf32()), DeviceOptions());
  }

  std::string name() const override { return "cuda"; }
  DeviceTraits traits() const override {
    return {.computes_on_host = false,
            .takes_views = true,
            .takes_halves = true,
            .channels_last = ChannelsLast::images_and_weights,
            .attention = AttentionTiling::squares,
            .regions = Regions::generated,
            .alignment = kAlignment,
            .memory_bytes = gpu_.model().memory_bytes};
  }
  Device& on_paper() override { return paper_ ? *paper_ : *this; }

  Kernel compile(KernelContext& context) override {
    if (!gpu_.is_on_paper()) gpu_.select();
    return table_.compile(context);
  }
  Kernel move(const Move& move, int64_t width, Buffer<const char> x, Buffer<char> y) override {
    return move_elements(gpu_, move, width, x, y);
  }

  Kernel fall_back(KernelContext& context) override {
    const Kernel staged = StagedOnHost::compile(gpu_, context);
    if (!staged) return {};
    const std::string what =
        str("{} on {}", context.node().op(),
            context.node().input(0) ? context.input_type(0) : context.output_type());
    if (warn_ && warned_.insert(what).second)
      warn_(str("{} has no CUDA kernel, so it runs on the CPU", what));
    return on_host(staged);
  }
  std::unique_ptr<Link> link(std::shared_ptr<Collective> collective) override {
    gpu_.select();
    executables_.keep_none();
    return make_nccl_link(gpu_, std::move(collective));
  }

  Memory allocate(size_t bytes) override {
    gpu_.select();
    return Gpu::allocate(bytes);
  }
  Memory constant(const Tensor& tensor) override {
    return constants_->get(tensor, "", [&] {
      Memory memory = allocate(tensor.byte_size());
      upload(memory.get(), tensor.data(), tensor.byte_size());
      return memory;
    });
  }
  void upload(void* device, const void* host, size_t bytes) override {
    gpu_.select();
    gpu_.copy(device, host, bytes, cudaMemcpyHostToDevice);
    gpu_.wait();
  }
  void download(void* host, const void* device, size_t bytes) override {
    gpu_.select();
    gpu_.copy(host, device, bytes, cudaMemcpyDeviceToHost);
    gpu_.wait();
  }
  void copy(void* to, const void* from, size_t bytes) override {
    gpu_.copy(to, from, bytes, cudaMemcpyDeviceToDevice);
  }

  /// One CUDA graph, or one for each stretch between kernels that run on the host.
  Kernel record(std::vector<Kernel> kernels) override {
    gpu_.select();
    gpu_.programs().load();
    std::vector<Kernel> parts = {[this] { gpu_.select(); }};
    for (size_t next = 0; next < kernels.size();) {
      parts.push_back(capture([&] {
        while (next < kernels.size() && !met_host_kernel_) kernels[next++]();
      }));
      if (met_host_kernel_) parts.push_back(kernels[next - 1]);
    }
    return in_sequence(std::move(parts));
  }
  void synchronize() override {
    gpu_.select();
    gpu_.check_faults();
  }
  void* stream() const override { return gpu_.stream().handle; }

  /// The events are nodes of the step's graph, so nothing waits between two kernels.
  std::vector<double> run_timed(const std::vector<Kernel>& kernels) override {
    gpu_.select();
    std::vector<Owned<cudaEvent_t>> events;
    const auto mark = [&] {
      events.push_back(make_owned("cudaEventCreateWithFlags", cudaEventDestroy,
                                  cudaEventCreateWithFlags, cudaEventDefault));
      return [event = events.back().get(), stream = gpu_.stream().handle] {
        check(cudaEventRecordWithFlags(event, stream, cudaEventRecordExternal),
              "cudaEventRecordWithFlags");
      };
    };
    std::vector<Kernel> marked = {mark()};
    for (const Kernel& kernel : kernels) marked.insert(marked.end(), {kernel, mark()});
    const Kernel step = record(std::move(marked));
    step();
    gpu_.wait();
    std::vector<double> seconds;
    for (const Owned<cudaEvent_t>& event : events) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, events.front().get(), event.get()),
            "cudaEventElapsedTime");
      seconds.push_back(milliseconds / 1e3);
    }
    return seconds;
  }

  std::vector<Launch> launches_of(const Kernel& kernel, const Launch& whole) override {
    std::vector<Launch> launches = gpu_.list(kernel);
    for (Launch& launch : launches) {
      if (launch.kind == Launch::Kind::host)
        std::tie(launch.bytes, launch.flops) = std::pair(whole.bytes, whole.flops);
      if (launch.kind == Launch::Kind::product && whole.flops > 0) launch.kind = whole.kind;
    }
    return launches;
  }
  double estimate_seconds(const Launch& launch) const override {
    return launch.kind == Launch::Kind::host ? Device::estimate_seconds(launch)
                                             : gpu_.model().seconds_for(launch, gpu_.allows_tf32());
  }
  size_t workspace_bytes() const override { return gpu_.workspace_bytes() + sizeof(Fault); }

 private:
  /// `kernel`, which computes on the host between downloads and uploads, as a part of a step.
  Kernel on_host(Kernel kernel) {
    return [this, kernel = std::move(kernel)] {
      if (std::vector<Launch>* listing = gpu_.stream().listing) {
        listing->push_back({.kernel = "host", .kind = Launch::Kind::host});
      } else if (is_capturing_) {
        met_host_kernel_ = true;
      } else {
        kernel();
      }
    };
  }

  Kernel capture(const Kernel& work) {
    cudaStream_t stream = gpu_.stream().handle;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal),
          "cudaStreamBeginCapture");
    is_capturing_ = true;
    met_host_kernel_ = false;
    const auto end = [&](cudaGraph_t* graph) {
      is_capturing_ = false;
      return cudaStreamEndCapture(stream, graph);
    };
    try {
      work();
      gpu_.side_stream().join();
    } catch (...) {
      gpu_.side_stream().forget();
      if (cudaGraph_t graph = nullptr; end(&graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    const auto graph = make_owned("cudaStreamEndCapture", cudaGraphDestroy, end);
    return [stream, executable = executables_.for_graph(graph.get())] {
      check(cudaGraphLaunch(executable.get(), stream), "cudaGraphLaunch");
    };
  }

  std::function<void(const std::string&)> warn_;
  std::set<std::string> warned_;
  Gpu gpu_;
  KernelTable table_;
  std::unique_ptr<CudaDevice> paper_;  // Null if this is on paper itself.
  std::shared_ptr<ConstantCache> constants_;
  Executables executables_;
  bool is_capturing_ = false;
  bool met_host_kernel_ = false;
};

}  // namespace

std::shared_ptr<Device> make_device(const DeviceOptions& options) {
  return std::make_shared<CudaDevice>(gpu_for(options), options);
}

}  // namespace solder::cuda
