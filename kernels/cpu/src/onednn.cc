#include "onednn.h"

namespace solder::cpu::onednn {

const dnnl::engine& engine() {
  static const dnnl::engine kEngine(dnnl::engine::kind::cpu, 0);
  return kEngine;
}

dnnl::primitive_attr own_scratch() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

Layout image(Ints sizes) {
  constexpr Tag kTags[] = {Tag::nwc, Tag::nhwc, Tag::ndhwc};
  std::rotate(sizes.begin() + 1, sizes.end() - 1, sizes.end());
  return {sizes, kFloat, kTags[sizes.size() - 3]};
}

Layout stored_weight(Ints sizes, int64_t groups, bool swaps) {
  sizes[0] /= groups;
  sizes.insert(sizes.begin(), groups);
  Ints strides = dense_strides(sizes);
  if (swaps) {
    std::swap(sizes[1], sizes[2]);
    std::swap(strides[1], strides[2]);
  }
  const int skipped = groups == 1;
  return {{sizes.begin() + skipped, sizes.end()},
          kFloat,
          Ints(strides.begin() + skipped, strides.end())};
}

Kernel reorder(const Machine& machine, KernelContext& context, const Layout& from,
               Buffer<const char> x, const Layout& to, Buffer<char> y) {
  return Call(machine, context,
              dnnl::reorder::primitive_desc(engine(), from, engine(), to, own_scratch()))
      .bind(DNNL_ARG_FROM, from, x)
      .bind(DNNL_ARG_TO, to, y);
}

Kernel bind_weight(const Machine& machine, KernelContext& context, size_t slot,
                   const Layout& stored, const Layout& wanted, Call& call) {
  if (const Tensor* constant = context.node().input(slot)->constant()) {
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
  return reorder(machine, context, stored, context.input<char>(slot), wanted, packed);
}

}  // namespace solder::cpu::onednn
