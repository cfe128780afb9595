// What the kernels that call oneDNN share.
#pragma once

#include <omp.h>

#include <oneapi/dnnl/dnnl.hpp>

#include "machine.h"

namespace solder::cpu::onednn {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
inline constexpr auto kFloat = dnnl::memory::data_type::f32;

const dnnl::engine& engine();
dnnl::primitive_attr own_scratch();
/// An image whose sizes are given with the channels last.
Layout image(Ints sizes);
/// A convolution's, as [groups, outputs, inputs, taps...], with no axis for a single group. With
/// `swaps`, inputs and outputs are described the other way round.
Layout stored_weight(Ints sizes, int64_t groups, bool swaps = false);

/// oneDNN takes OpenMP's thread count, both when it chooses a kernel and when it runs one.
class ThreadCount {
 public:
  explicit ThreadCount(int threads) { omp_set_num_threads(threads); }
  ThreadCount(const ThreadCount&) = delete;
  ThreadCount& operator=(const ThreadCount&) = delete;
  ~ThreadCount() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

/// A primitive with its operands, whose addresses are set at each run.
class Call {
 public:
  Call(const Machine& machine, KernelContext& context, const dnnl::primitive_desc_base& chosen)
      : threads_(machine.threads), primitive_(chosen.get()), stream_(engine()) {
    const Layout scratch = chosen.scratchpad_desc();
    if (scratch.get_size() > 0)
      bind(DNNL_ARG_SCRATCHPAD, scratch,
           context.shared_scratch<char>(static_cast<int64_t>(scratch.get_size())));
  }

  template <class T>
  Call& bind(int role, const Layout& layout, Buffer<T> buffer) {
    return bind(role, layout, [buffer] { return static_cast<const void*>(buffer.get()); });
  }
  Call& bind(int role, const Layout& layout, std::function<const void*()> address) {
    memories_.emplace_back(dnnl::memory(layout, engine(), DNNL_MEMORY_NONE), std::move(address));
    arguments_.push_back({role, memories_.back().first.get()});
    return *this;
  }

  void operator()() const {
    const ThreadCount count(threads_);
    for (const auto& [memory, address] : memories_)
      memory.set_data_handle(const_cast<void*>(address()));
    if (dnnl_primitive_execute(primitive_.get(), stream_.get(), static_cast<int>(arguments_.size()),
                               arguments_.data()) != dnnl_success)
      fail("oneDNN failed");
  }

 private:
  int threads_;
  dnnl::primitive primitive_;
  dnnl::stream stream_;
  std::vector<std::pair<dnnl::memory, std::function<const void*()>>> memories_;
  std::vector<dnnl_exec_arg_t> arguments_;
};

/// Binds that input as the weight, in the layout that `call` wants. Returns what must run first to
/// get it so.
Kernel bind_weight(const Machine& machine, KernelContext& context, size_t slot,
                   const Layout& stored, const Layout& wanted, Call& call);
Kernel reorder(const Machine& machine, KernelContext& context, const Layout& from,
               Buffer<const char> x, const Layout& to, Buffer<char> y);

}  // namespace solder::cpu::onednn
