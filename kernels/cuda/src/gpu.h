#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "codegen/programs.h"
#include "models.h"
#include "side_stream.h"
#include "solder/kernels/block_steps.h"
#include "solder/kernels/device.h"
#include "solder/kernels/tape.h"
#include "status.h"

namespace solder::cuda {

/// A GPU, with the stream that all its computing goes through.
class Gpu {
 public:
  /// Throws, saying why, if there is no GPU that the kernels can run on.
  explicit Gpu(const DeviceOptions& options);
  /// On paper. It calls nothing of CUDA's, and its work can only be listed.
  Gpu(GpuModel model, bool allow_tf32) : allow_tf32_(allow_tf32), model_(std::move(model)) {}

  int id() const { return id_; }
  const GpuModel& model() const { return model_; }
  bool is_on_paper() const { return !stream_; }
  /// What `kernel` would give the stream.
  std::vector<Launch> list(const Kernel& kernel);

  /// CUDA keeps a current GPU for each thread. This makes it ours.
  void select() const;

  Stream stream() const { return {stream_.get(), model_.multiprocessors, listing_}; }
  cublasLtHandle_t blas() const { return blas_.get(); }
  /// Not on paper.
  Programs& programs() const { return *programs_; }
  SideStream& side_stream() const { return *side_stream_; }
  bool allows_tf32() const { return allow_tf32_; }
  bool tunes() const { return tunes_; }
  /// Throws if this GPU has no FP8 products.
  void require_fp8() const;
  void* workspace() const { return workspace_.get(); }
  size_t workspace_bytes() const { return (model_.capability >= 90 ? 32 : 4) << 20; }

  static Memory allocate(size_t bytes);
  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction) const;
  void zero(void* address, size_t bytes) const;
  void wait() const;

  /// Where a kernel for that node reports a bad operand.
  FaultSite fault_site(const Node& node);
  const Fault* fault() const { return static_cast<Fault*>(fault_.get()); }
  /// Waits for all work, and throws if a kernel has reported one.
  void check_faults() const;

  /// A kernel that launches `make()`, once the buffers have their addresses.
  template <class Make>
  Kernel kernel(const Make& make) const {
    return [this, make] { launch(stream(), make()); };
  }

  /// Set while the work may depend on other GPUs. It waits for that, under a deadline.
  std::function<void()> before_each_wait;

 private:
  int id_ = 0;
  bool allow_tf32_;
  bool tunes_ = false;
  GpuModel model_;
  Owned<cudaStream_t> stream_;
  std::unique_ptr<SideStream> side_stream_;
  Owned<cublasLtHandle_t> blas_;
  std::unique_ptr<Programs> programs_;
  Memory workspace_;
  Memory fault_;
  std::map<std::string, unsigned> sites_;
  std::vector<Launch>* listing_ = nullptr;
};

inline Source typed(In x) { return {x.get(), x.dtype()}; }
inline Target typed(Out y) { return {y.get(), y.dtype()}; }

/// The loops in a form that a kernel takes, unless there are too many.
template <int kOperands>
std::optional<Walk<kOperands>> walk_of(const Loops& loops) {
  Walk<kOperands> walk;
  if (loops.sizes.size() > walk.kMaxRank) return std::nullopt;
  walk.rank = static_cast<int>(loops.sizes.size());
  walk.count = element_count(loops.sizes);
  std::copy(loops.sizes.begin(), loops.sizes.end(), walk.sizes);
  for (size_t k = 0; k < loops.strides.size(); ++k)
    std::copy(loops.strides[k].begin(), loops.strides[k].end(), walk.strides[k]);
  return walk;
}

/// Adds kernels to a table.
class Kernels {
 public:
  Kernels(KernelTable& table, Gpu& gpu) : table_(table), gpu_(gpu) {}

  template <class Make>
  void add(const std::string& op, const Make& make) const {
    table_.add(op,
               [&gpu = gpu_, make = make](KernelContext& context) { return make(gpu, context); });
  }
  template <class Make>
  void add_maps(Make make) const {
    table_.add_maps([&gpu = gpu_, make](KernelContext& context) { return make(gpu, context); });
  }
  /// For floating-point operands, by default of up to 32 bits.
  template <class Make>
  void add_real(const std::string& op, const Make& make,
                bool (KernelContext::*takes)() const = &KernelContext::fits_float32) const {
    add(op, [make = make, takes](Gpu& gpu, KernelContext& context) {
      return (context.*takes)() ? Kernel(make(gpu, context)) : Kernel();
    });
  }

 private:
  KernelTable& table_;
  Gpu& gpu_;
};

/// Whether the `any_type` kernels take all of a node's operands. They lack uint64.
bool has_common_numbers(const Node& node);

/// Copies elements of `width` bytes.
Kernel move_elements(const Gpu& gpu, const Move& move, int64_t width, Buffer<const char> x,
                     Buffer<char> y);

/// The memory of the values that tapes load and store, whatever their types.
struct TapeOperands {
  std::function<In(const Value&)> input;
  std::function<Out(const Value&)> output;
};
Kernel launch_tapes(const Gpu& gpu, KernelContext& context, const std::vector<Tape>& tapes,
                    const TapeOperands& operands);
/// For a Fusion or a single node. Empty if no tapes compute it.
Kernel generated_kernel(const Gpu& gpu, KernelContext& context);

std::unique_ptr<Link> make_nccl_link(Gpu& gpu, std::shared_ptr<Collective> collective);
std::shared_ptr<BlockSteps> make_block_steps(const Gpu& gpu);
void add_attention_kernels(const Kernels& kernels, const Gpu& gpu,
                           std::function<void(const std::string&)> warn);
void add_convolution_kernels(const Kernels& kernels, const Gpu& gpu,
                             std::function<void(const std::string&)> warn);
void add_elementwise_kernels(const Kernels& kernels);
void add_fp8_kernels(const Kernels& kernels);
void add_movement_kernels(const Kernels& kernels);
void add_recurrence_kernel(const Kernels& kernels);
void add_reduction_kernels(const Kernels& kernels);
void add_region_kernels(const Kernels& kernels);

}  // namespace solder::cuda
