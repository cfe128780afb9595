#pragma once

#include <memory>
#include <string>
#include <vector>

#include "solder/kernels/kernel.h"
#include "solder/kernels/launch.h"

namespace solder {

/// Owns memory on a device. Only that device's kernels and copies may touch it.
using Memory = std::shared_ptr<void>;

/// Aligned to `Device::kAlignment`, with undefined contents.
Memory allocate_on_host(size_t bytes);

class Collective;
class ConstantCache;
class Link;
struct Move;

struct DeviceOptions {
  int threads = 0;          ///< On the CPU. With 0, OpenMP's default applies.
  bool allow_tf32 = false;  ///< On a GPU, products may round their float32 operands to 11 bits.
  /// Hears of what will be slow. May be empty.
  std::function<void(const std::string&)> warn;
  int id = 0;  ///< Which GPU.
  /// Devices of one kind and id that have the same cache keep one copy of each weight. May be null.
  std::shared_ptr<ConstantCache> weights;
  /// A kind of GPU, such as "h100". The device then needs none, and is only for `plan_step`.
  std::string gpu;
  /// On a GPU, time the ways to run each kernel and take the fastest. The last bits of a sum may
  /// then depend on which that was.
  bool tunes = false;
  /// The process's place among those of its machine. It takes the GPU that comes so many after
  /// `id`, counting round those that it can see.
  int local_rank = 0;
};

/// How a device's attention does without storing its scores.
enum class AttentionTiling : uint8_t {
  none,
  rows,     ///< Whole rows at a time.
  squares,  ///< Square tiles. It saves each row's statistics, and is told the cover of its masks.
};

/// What becomes of the regions of maps and reductions between a device's other kernels.
enum class Regions : uint8_t {
  none,
  interpreted,  ///< Tile by tile. Arithmetic costs more than memory, so none is done twice.
  generated,    ///< Each is compiled. Softmax, dropout and the optimizers have no other kernels.
};

/// Which operands a device's convolutions want with the channels last.
enum class ChannelsLast : uint8_t { nothing, images, images_and_weights };

/// What planning must know of a device.
struct DeviceTraits {
  bool computes_on_host = true;
  bool takes_own_kernels = false;  ///< A user's `CpuKernel`.
  bool takes_views = false;        ///< If not, it has kernels for the ops that only move elements.
  bool takes_halves = false;       ///< Its products take 16-bit operands as they are.
  ChannelsLast channels_last = ChannelsLast::nothing;
  AttentionTiling attention = AttentionTiling::none;
  Regions regions = Regions::none;
  int64_t alignment = 1;    ///< The boundary on which its kernels need a dense operand.
  int64_t panel_width = 0;  ///< If not 0, its products take a weight in panels of so many columns.
  size_t memory_bytes = 0;  ///< All that it has, or 0 if that is the host's.
};

/// Where kernels run. Work may be deferred, but happens in the order in which it was given.
/// The defaults suit a device that computes in host memory.
class Device {
 public:
  static constexpr size_t kAlignment = 256;

  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual DeviceTraits traits() const { return {}; }
  /// A device that makes the same choices, but whose kernels take no memory and are never run.
  virtual Device& on_paper() { return *this; }

  /// A kernel for the node, or an empty one.
  virtual Kernel compile(KernelContext& context) = 0;
  /// Copies elements of `width` bytes. By default they must be dense.
  virtual Kernel move(const Move& move, int64_t width, Buffer<const char> x, Buffer<char> y);
  /// A last resort for a node with neither kernel nor decomposition. May be empty too.
  virtual Kernel fall_back(KernelContext& /*context*/) { return {}; }

  /// All processes call this together. The device must outlive the result.
  virtual std::unique_ptr<Link> link(std::shared_ptr<Collective> collective);

  /// Aligned to `kAlignment`, with undefined contents.
  virtual Memory allocate(size_t bytes) { return allocate_on_host(bytes); }
  /// Memory with the tensor's elements, which nothing may write to.
  virtual Memory constant(const Tensor& tensor);
  /// `host` may change once this returns.
  virtual void upload(void* device, const void* host, size_t bytes);
  /// Waits for the work before it.
  virtual void download(void* host, const void* device, size_t bytes);
  /// Within the device. May be part of a recorded step.
  virtual void copy(void* to, const void* from, size_t bytes);

  /// One callable for a whole step, whose buffers all have their addresses by now.
  virtual Kernel record(std::vector<Kernel> kernels);
  /// Waits for all work, and throws if any failed.
  virtual void synchronize() {}
  /// The `cudaStream_t` that all work goes to. Null on a device that has none.
  virtual void* stream() const { return nullptr; }

  /// Runs the kernels as one step. Returns the seconds into it at which each starts, and its end.
  virtual std::vector<double> run_timed(const std::vector<Kernel>& kernels);
  /// What `kernel` launches, without running it. `whole` is all of it, going by its operands.
  virtual std::vector<Launch> launches_of(const Kernel& /*kernel*/, const Launch& whole) {
    return {whole};
  }
  /// From its flops and bytes alone.
  virtual double estimate_seconds(const Launch& launch) const;
  /// What it holds for itself, however many graphs it runs.
  virtual size_t workspace_bytes() const { return 0; }

  /// Takes one brief sample of the float32 multiply-add peak, in FLOP/s. 0 if the device cannot.
  virtual double measure_peak_flops() { return 0; }
};

}  // namespace solder
