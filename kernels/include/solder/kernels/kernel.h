#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "solder/ir/fused_ops.h"
#include "solder/ir/graph.h"
#include "solder/kernels/adamw.h"
#include "solder/kernels/random.h"

namespace solder {

struct Signature;

/// Device memory that a kernel asked for. It has an address only once the kernel runs. A kernel
/// that takes 16-bit operands as `float` buffers must go by their `dtype`.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(void* const* address, DType dtype = DType::float32)
      : address_(address), dtype_(dtype) {}
  template <class U>
    requires std::is_same_v<T, const U>
  Buffer(Buffer<U> other)  // NOLINT(google-explicit-constructor)
      : address_(other.address_), dtype_(other.dtype_) {}

  /// Whether the operand is present.
  explicit operator bool() const { return address_ != nullptr; }
  bool operator==(const Buffer& other) const { return address_ == other.address_; }
  DType dtype() const { return dtype_; }
  /// Null for an absent operand.
  T* get() const { return address_ ? static_cast<T*>(*address_) : nullptr; }

 private:
  template <class>
  friend class Buffer;
  void* const* address_ = nullptr;
  DType dtype_ = DType::float32;
};

/// One node's work, ready to run any number of times. It allocates nothing.
using Kernel = std::function<void()>;

Kernel in_sequence(std::vector<Kernel> kernels);

/// Where a tensor's elements lie in the memory of another. Both count elements.
struct View {
  Ints strides;
  int64_t offset = 0;
};
/// Each value that is not here is dense, in memory of its own.
using Views = std::unordered_map<const Value*, View>;
/// `views` may be null.
View view_in(const Views* views, const Value& value);

/// What a kernel is made from: a node with static shapes, and the means to ask for memory.
/// An input that the kernel does not ask for is not kept alive for it. The context must outlive
/// the kernel.
class KernelContext {
 public:
  enum class Role : uint8_t { input, view, output, scratch, shared_scratch, successor, random };
  struct Binding {
    Role role;
    size_t slot = 0;
    const Value* value = nullptr;
    size_t bytes = 0;
    void* address = nullptr;  ///< Set by whoever runs the kernel.

    bool is_scratch() const {
      return role == Role::scratch || role == Role::shared_scratch || role == Role::successor;
    }
  };

  explicit KernelContext(const Node& node, Shard shard = {}, const Views* views = nullptr)
      : node_(&node), shard_(shard), views_(views) {}
  KernelContext(const KernelContext&) = delete;
  KernelContext& operator=(const KernelContext&) = delete;

  const Node& node() const { return *node_; }
  const Attributes& attributes() const { return node_->attributes(); }
  Shard shard() const { return shard_; }
  /// These throw when the operand is absent.
  const Type& input_type(size_t slot) const;
  const Type& output_type(size_t slot = 0) const;
  Ints input_sizes(size_t slot) const { return input_type(slot).sizes(); }
  Ints output_sizes(size_t slot = 0) const { return output_type(slot).sizes(); }
  /// Whether every floating-point operand is float32, and there is one.
  bool is_float32() const;
  /// The same, but 16-bit operands will do too.
  bool fits_float32() const;

  /// Dense. Throws when the input is absent.
  template <class T = void>
  Buffer<const T> input(size_t slot) {
    input_type(slot);
    return optional_input<T>(slot);
  }
  template <class T = void>
  Buffer<const T> optional_input(size_t slot) {
    return operand<const T>(Role::input, slot, node_->input(slot));
  }
  /// If a Cast only widened that input from 16 bits, this is what the Cast read.
  Buffer<const float> narrowest_input(size_t slot) {
    return operand<const float>(Role::input, slot, &narrowest(slot));
  }
  const Value& narrowest(size_t slot) const;

  const Views* views() const { return views_; }
  /// How an input lies. To give it dense, the plan may have to copy it.
  View view_of(const Value& input) const { return view_in(views_, input); }
  /// The first element of an input as it lies, on whatever boundary its offset leaves.
  template <class T = void>
  Buffer<const T> view_input(const Value& input) {
    return operand<const T>(Role::view, 0, &input);
  }

  /// Absent if the node lacks that output. Each one that it has must be written in full.
  template <class T = void>
  Buffer<T> output(size_t slot = 0) {
    return operand<T>(Role::output, slot, node_->output(slot));
  }
  /// Memory of undefined contents, for one run of the kernel.
  template <class T>
  Buffer<T> scratch(int64_t count) {
    return Buffer<T>(bind(Role::scratch, bindings_.size(), count * sizeof(T)));
  }
  Buffer<float> scratch(DType dtype, int64_t count) {
    return Buffer<float>(bind(Role::scratch, bindings_.size(), count * bits(dtype) / 8), dtype);
  }
  /// Scratch memory that all such calls share, for parts of a kernel that run one after another.
  template <class T>
  Buffer<T> shared_scratch(int64_t count) {
    return Buffer<T>(bind(Role::shared_scratch, 0, count * sizeof(T)));
  }
  /// Scratch memory as large as an input, for use once the kernel has done with that. If nothing
  /// reads the input later, it is the same memory.
  template <class T>
  Buffer<T> scratch_after(size_t input) {
    return operand<T>(Role::successor, input, node_->input(input));
  }
  /// That output if the node has it, else scratch memory.
  template <class T>
  Buffer<T> output_or_scratch(size_t slot, int64_t count) {
    return node_->output(slot) ? output<T>(slot) : scratch<T>(count);
  }
  template <class T = RandomState>
  Buffer<const T> random() {
    return Buffer<const T>(bind(Role::random, 0, sizeof(RandomState)));
  }

  /// The elements of an input that has been asked for, if they are the same on every run.
  const Tensor* constant_in(Buffer<const float> input) const;

  /// The kernel is right even if that output is given the memory of that input.
  void allow_in_place(size_t output, size_t input) { in_place_.emplace_back(output, input); }
  /// Counts floating-point operations in matrix products.
  void add_flops(double flops) { flops_ += flops; }

  std::deque<Binding>& bindings() { return bindings_; }
  const std::vector<std::pair<size_t, size_t>>& in_place() const { return in_place_; }
  double flops() const { return flops_; }
  /// Forgets what a kernel asked for before it declined.
  void reset();

 private:
  void* const* bind(Role role, size_t slot, size_t bytes, const Value* value = nullptr);
  void* const* bind_operand(Role role, size_t slot, const Value& value);
  template <class T>
  Buffer<T> operand(Role role, size_t slot, const Value* value) {
    return value ? Buffer<T>(bind_operand(role, slot, *value), value->dtype()) : Buffer<T>();
  }

  const Node* node_;
  Shard shard_;
  const Views* views_;
  std::deque<Binding> bindings_;
  std::map<std::tuple<Role, size_t, const Value*>, Binding*> bound_;
  std::vector<std::pair<size_t, size_t>> in_place_;
  double flops_ = 0;
};

/// Kernels by op name. A factory returns an empty kernel to decline a node.
class KernelTable {
 public:
  using Factory = std::function<Kernel(KernelContext&)>;

  void add(std::string op, Factory factory) { factories_[std::move(op)] = std::move(factory); }
  /// For each op that has a `scalar`, and no factory that takes the node.
  void add_maps(Factory factory) { maps_ = std::move(factory); }
  /// Empty if there is no kernel for the node.
  Kernel compile(KernelContext& context) const;

 private:
  std::map<std::string, Factory, std::less<>> factories_;
  Factory maps_;
};

/// A user's kernel for an op, which the `cpu` device tries before its own. Add it to the op's
/// registry.
struct CpuKernel {
  static constexpr const char* kKind = "CPU kernel";

  std::string name;  ///< Of the op.
  KernelTable::Factory make;
};

/// The rule of a Dropout node, or of its grad node, whose operands start at slot `first`.
/// An idle Dropout has ratio 0. Ratio and mode must be constants.
DropoutRule dropout_rule(const KernelContext& context, size_t first = 0);
DropoutRule dropout_rule(const Signature& dropout, Shard shard);
/// Of a Relu, Gelu or Swish node, or of its grad node.
Activation activation_of(const Node& node);
/// What an activation's grad node computes the derivative from.
Buffer<const float> activation_operand(KernelContext& context);

/// The operands of a float32 AdamW node. `state` and `next` hold w, m and v, and may be the same.
struct AdamWBuffers {
  AdamWSettings settings;
  Buffer<const float> state[3], g, rate;
  Buffer<const int64_t> step;
  Buffer<const uint8_t> applies;  ///< May be absent.
  Buffer<float> next[3];
};
/// Empty unless the node has all its outputs.
std::optional<AdamWBuffers> adamw_buffers(KernelContext& context, Buffer<const float> gradient);

}  // namespace solder
