#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "solder/kernels/block_steps.h"
#include "solder/kernels/constant_cache.h"
#include "vector_kernels.h"

namespace solder::cpu {

/// The threads and the instruction set that kernels run on.
struct Machine {
  const VectorKernels* vector;
  int threads;
  ConstantCache* weights;  ///< Null on paper.

  /// A constant in the form that a kernel wants.
  Memory prepared(const Tensor& constant, const std::string& form,
                  const std::function<Memory()>& make) const {
    return weights ? weights->get(constant, form, make) : nullptr;
  }

  /// Calls `task(index, thread)` for each index below `count`. A task must not throw.
  template <class Task>
  void for_tasks(int64_t count, const Task& task) const {
    run(count, &task, [](const void* self, int64_t index, int thread) {
      (*static_cast<const Task*>(self))(index, thread);
    });
  }

  /// The same, but each thread takes a stretch of the tasks in order, and then helps the others. So
  /// a task may fetch what the next one needs.
  template <class Task>
  void for_tasks_in_order(int64_t count, const Task& task) const {
    constexpr int kMostStretches = 32;
    struct alignas(64) Stretch {
      std::atomic<int64_t> taken;
    };
    std::array<Stretch, kMostStretches> all{};
    const int64_t stretches = std::min<int64_t>({count, threads, kMostStretches});
    for_tasks(std::min<int64_t>(count, threads), [&](int64_t /*index*/, int thread) {
      for (int64_t turn = 0; turn < stretches; ++turn) {
        const int64_t own = (thread + turn) % stretches;
        const auto next = [&] { return count * own / stretches + all[own].taken++; };
        for (int64_t i = next(); i < count * (own + 1) / stretches; i = next()) task(i, thread);
      }
    });
  }

  /// Into how many parts work on `items` items of `elements` elements each is worth splitting.
  int parts(int64_t items, int64_t elements = 1) const {
    constexpr int64_t kGrain = 1 << 14;
    return static_cast<int>(
        std::clamp<int64_t>(std::min(items, items * elements / kGrain), 1, threads));
  }

  /// Calls `work(begin, end, part)` on each of those parts that is not empty.
  template <class Work>
  void for_ranges(int64_t items, int64_t elements, const Work& work) const {
    const int64_t count = parts(items, elements);
    for_tasks(items > 0 ? count : 0, [&](int64_t part, int /*thread*/) {
      work(items * part / count, items * (part + 1) / count, part);
    });
  }

 private:
  void run(int64_t count, const void* task, void (*call)(const void*, int64_t, int)) const;
};

/// Sums of columns, gathered in one row for each part of the work and then added in a fixed order.
class ColumnSums {
 public:
  ColumnSums(KernelContext& context, Buffer<float> result, int64_t parts, int64_t columns)
      : result_(result),
        rows_(context.scratch<float>(parts * columns)),
        parts_(parts),
        columns_(columns) {}

  bool wanted() const { return static_cast<bool>(result_); }
  void begin() const { std::fill_n(rows_.get(), parts_ * columns_, 0.0F); }
  float* row(int64_t part) const { return rows_.get() + part * columns_; }
  void end(const Machine& machine) const {
    if (!result_) return;
    for (int64_t part = 1; part < parts_; ++part)
      machine.vector->accumulate(row(part), columns_, row(0));
    std::copy_n(row(0), columns_, result_.get());
  }

 private:
  Buffer<float> result_;
  Buffer<float> rows_;
  int64_t parts_;
  int64_t columns_;
};

/// Adds kernels to a table, by default for float32.
class Kernels {
 public:
  Kernels(KernelTable& table, const Machine& machine) : table_(table), machine_(machine) {}

  template <class Make>
  void add(const std::string& op, Make make,
           bool (KernelContext::*takes)() const = &KernelContext::is_float32) const {
    table_.add(op, [machine = machine_, make, takes](KernelContext& context) {
      return (context.*takes)() ? Kernel(make(machine, context)) : Kernel();
    });
  }
  void add_for_any_type(const std::string& op,
                        Kernel (*make)(const Machine&, KernelContext&)) const {
    table_.add(
        op, [machine = machine_, make](KernelContext& context) { return make(machine, context); });
  }
  /// For the float32 ops that have a `scalar`.
  void add_maps(Kernel (*make)(const Machine&, KernelContext&)) const {
    table_.add_maps([machine = machine_, make](KernelContext& context) {
      return context.is_float32() ? make(machine, context) : Kernel();
    });
  }

 private:
  KernelTable& table_;
  Machine machine_;
};

std::shared_ptr<BlockSteps> make_block_steps(const Machine& machine);
void add_elementwise_kernels(const Kernels& kernels);
void add_movement_kernels(const Kernels& kernels);
void add_packed_blocks_kernel(const Kernels& kernels);
void add_panel_kernels(const Kernels& kernels);
void add_region_kernel(const Kernels& kernels);
void add_row_kernels(const Kernels& kernels);
void add_attention_kernels(const Kernels& kernels);
void add_loss_kernels(const Kernels& kernels);
void add_recurrence_kernel(const Kernels& kernels);
void add_rotary_kernels(const Kernels& kernels);
void add_window_kernels(const Kernels& kernels);
void add_convolution_gradients(const Kernels& kernels);
void add_filter_kernels(const Kernels& kernels);
void add_quantizing_kernels(const Kernels& kernels);
void add_integer_kernels(const Kernels& kernels);
/// Empty unless the product has so few rows that reading `b` is all its cost.
Kernel few_row_product(const Machine& machine, KernelContext& context, const Product& p, In a, In b,
                       const Outlet& to);
/// Whether it is a depthwise convolution or a max pooling that needs no other layout.
bool slides_over_planes(const Node& node);
Kernel slide_over_planes(const Machine& machine, KernelContext& context);
/// Whether it is a Fusion whose body does.
bool starts_with_a_convolution(const Node& node);
/// For such a one. Empty unless the rest is maps that can follow in place.
Kernel convolution_with_maps(const Machine& machine, KernelContext& context);
/// Empty unless a `Filter` computes the node, in float32.
Kernel filter_kernel(const Machine& machine, KernelContext& context);
Kernel move_elements(const Machine& machine, const Move& move, int64_t width, Buffer<const char> x,
                     Buffer<char> y);

}  // namespace solder::cpu
