// Convolutions and average pooling, on oneDNN. Its fast kernels want the channels last.
#include <omp.h>

#include <cmath>
#include <oneapi/dnnl/dnnl.hpp>

#include "machine.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"

namespace solder::cpu {
namespace {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
constexpr auto kFloat = dnnl::memory::data_type::f32;
constexpr auto kInference = dnnl::prop_kind::forward_inference;

const dnnl::engine& engine() {
  static const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
  return kEngine;
}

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

/// An image whose sizes are given with the channels last.
Layout image(Ints sizes) {
  constexpr Tag kTags[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
  return {sizes, kFloat, kTags[sizes.size() - 3]};
}

struct Slide {
  Ints kernel, strides, gaps, before, after;

  explicit Slide(const Node& node) {
    for (const WindowAxis& axis : window_of(node)) {
      kernel.push_back(axis.kernel);
      strides.push_back(axis.stride);
      gaps.push_back(axis.dilation - 1);
      before.push_back(axis.before);
      const int64_t overhang =
          node.is("ConvTranspose")
              ? (axis.input - 1) * axis.stride + axis.reach() - axis.before - axis.output
              : std::max(
                    {int64_t{0}, axis.after,
                     (axis.output - 1) * axis.stride + axis.reach() - axis.before - axis.input});
      after.push_back(overhang);
    }
  }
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

dnnl::primitive_attr own_scratch() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

/// A fused activation and Clip, in place. oneDNN's own turn NaN into a bound, and its GELU on
/// AVX-512 turns infinity into NaN.
Kernel activate_output(const Machine& machine, KernelContext& context) {
  if (!context.node().is("FusedConvolution")) return [] {};
  const Attributes& a = context.attributes();
  const Epilogue epilogue{.activation = activation_in(a)};
  std::vector<WithScalar> bounds;
  const auto [least, most] = a.as<attr::Bounds>();
  if (least) bounds.push_back({Binary::max, *least});
  if (most) bounds.push_back({Binary::min, *most});
  if (epilogue.is_empty() && bounds.empty()) return [] {};
  return [=, y = context.output<float>(), count = element_count(context.output_sizes())] {
    machine.for_ranges(count, 1, [&](int64_t begin, int64_t end, int64_t /*thread*/) {
      float* const part = y.get() + begin;
      if (!epilogue.is_empty())
        machine.vector->finish(epilogue, {begin, 0, end - begin}, part, part);
      if (!bounds.empty()) machine.vector->with_scalars(bounds, part, end - begin, part);
    });
  };
}

/// As [groups, outputs, inputs, taps...], with no axis for a single group.
Layout stored_weight(const Node& node) {
  Ints sizes = node.input(1)->type().sizes();
  const int64_t groups = node.attributes().as<attr::Convolution>().group;
  sizes[0] /= groups;
  sizes.insert(sizes.begin(), groups);
  Ints strides = dense_strides(sizes);
  if (node.is("ConvTranspose")) {
    std::swap(sizes[1], sizes[2]);
    std::swap(strides[1], strides[2]);
  }
  const int skipped = groups == 1;
  return {{sizes.begin() + skipped, sizes.end()},
          kFloat,
          Ints(strides.begin() + skipped, strides.end())};
}

/// Empty if oneDNN has no kernel for the node on such images.
dnnl::primitive_desc choose(const Node& node, const Layout& x, const Layout& y) {
  using enum dnnl::algorithm;
  const Slide s(node);
  dnnl::primitive_attr attributes = own_scratch();
  if (node.is("AveragePool")) {
    const bool counts_pads = node.attributes().as<attr::AveragePool>().count_include_pad;
    if ((counts_pads && node.attributes().as<attr::Pooling>().ceil_mode) ||
        std::ranges::min(s.before) < 0)
      return {};
    const auto kind = counts_pads ? pooling_avg_include_padding : pooling_avg_exclude_padding;
    return dnnl::pooling_forward::primitive_desc(engine(), kInference, kind, x, y, s.strides,
                                                 s.kernel, s.gaps, s.before, s.after, attributes,
                                                 true);
  }
  dnnl::post_ops residual;
  if (node.input(3)) residual.append_binary(binary_add, y);
  attributes.set_post_ops(residual);
  const Layout w(stored_weight(node).get_dims(), kFloat, Tag::any);
  const Layout b = node.input(2) ? Layout(node.input(2)->type().sizes(), kFloat, Tag::a) : Layout();
  if (node.is("ConvTranspose")) {
    return dnnl::deconvolution_forward::primitive_desc(engine(), kInference, deconvolution_direct,
                                                       x, w, b, y, s.strides, s.gaps, s.before,
                                                       s.after, attributes, true);
  }
  return dnnl::convolution_forward::primitive_desc(engine(), kInference, convolution_direct, x, w,
                                                   b, y, s.strides, s.gaps, s.before, s.after,
                                                   attributes, true);
}

/// Binds the weight in the layout that `call` wants. Returns what must run first to get it so.
Kernel bind_weight(const Machine& machine, KernelContext& context, const Layout& wanted,
                   Call& call) {
  const Layout stored = stored_weight(context.node());
  const dnnl::reorder::primitive_desc reorder(engine(), stored, engine(), wanted, own_scratch());
  if (const Tensor* constant = context.node().input(1)->constant()) {
    const std::vector<uint8_t> blob = Layout(wanted).get_blob();
    const Memory packed = machine.prepared(
        *constant, context.node().op() + std::string(blob.begin(), blob.end()), [&] {
          Memory memory = allocate_on_host(wanted.get_size());
          dnnl::memory source(stored, engine(), const_cast<void*>(constant->data()));
          dnnl::memory target(wanted, engine(), memory.get());
          dnnl::reorder(source, target).execute(dnnl::stream(engine()), source, target);
          return memory;
        });
    call.bind(DNNL_ARG_WEIGHTS, wanted, [packed] { return packed.get(); });
    return [] {};
  }
  const auto packed = context.scratch<char>(static_cast<int64_t>(wanted.get_size()));
  call.bind(DNNL_ARG_WEIGHTS, wanted, packed);
  return Call(machine, context, reorder)
      .bind(DNNL_ARG_FROM, stored, context.input(1))
      .bind(DNNL_ARG_TO, wanted, packed);
}

bool fits_onednn(const Node& node) {
  const auto is_image = [](const Value* x) {
    return x && x->type().rank() <= 5 && element_count(x->type().sizes()) > 0;
  };
  return is_image(node.input(0)) && is_image(node.output()) && !node.output(1) &&
         (!node.input(3) || (provably_same(node.input(3)->type(), node.output()->type()) &&
                             node.input(3)->type().dim(0) == node.input(0)->type().dim(0)));
}

Kernel slide(const Machine& machine, KernelContext& context) {
  const Node& node = context.node();
  if (slides_over_planes(node)) return slide_over_planes(machine, context);
  if (!node.attributes().has(kChannelsLast) || !fits_onednn(node)) return {};
  if (node.is("MaxPool")) return pool_maxima(machine, context);
  const ThreadCount count(machine.threads);
  const Layout x = image(context.input_sizes(0));
  const Layout y = image(context.output_sizes());
  const dnnl::primitive_desc chosen = choose(node, x, y);
  if (!chosen.get(true)) return {};
  Call call(machine, context, chosen);
  call.bind(DNNL_ARG_SRC, x, context.input(0)).bind(DNNL_ARG_DST, y, context.output());
  if (!node.input(1)) return call;
  const Kernel prepare = bind_weight(machine, context, chosen.weights_desc(), call);
  if (node.input(2)) call.bind(DNNL_ARG_BIAS, chosen.weights_desc(1), context.input(2));
  if (node.input(3))
    call.bind(DNNL_ARG_ATTR_MULTIPLE_POST_OP(0) | DNNL_ARG_SRC_1, y, context.input(3));
  const Ints w = context.input_sizes(1);
  const int64_t places =
      element_count(node.is("ConvTranspose") ? context.input_sizes(0) : context.output_sizes()) /
      w[0];
  context.add_flops(2 * static_cast<double>(places) * static_cast<double>(element_count(w)));
  return in_sequence({prepare, call, activate_output(machine, context)});
}

}  // namespace

void add_window_kernels(const Kernels& kernels) {
  for (const char* op : {"Conv", "ConvTranspose", "FusedConvolution", "MaxPool", "AveragePool"})
    kernels.add(op, slide);
}

}  // namespace solder::cpu
