// A Recurrence, on cuBLASLt and generated kernels. Each trip is a few launches of the step's graph.
#include "solder/kernels/recurrence.h"

#include "gpu.h"

namespace solder::cuda {
namespace {

Kernel recurrence(const Gpu& gpu, KernelContext& context) {
  constexpr int64_t kWidestLoad = 16;
  return recurrence_kernel(
      context,
      {.alignment = kWidestLoad,
       .copy = [&gpu](void* to, const void* from,
                      size_t bytes) { gpu.copy(to, from, bytes, cudaMemcpyDeviceToDevice); },
       .product =
           [&](const Product& p, In a, In b, Out y) {
             return RecurrenceSteps::Multiplying{
                 .multiply = make_block_steps(gpu)->product(context, p, a, b, {y})};
           },
       .maps =
           [&](const std::vector<Tape>& tapes, Trips& trips) {
             return launch_tapes(
                 gpu, context, tapes,
                 {.input = [&](const Value& x) { return trips.buffer<const float>(x); },
                  .output = [&](const Value& y) { return trips.buffer<float>(y); }});
           }});
}

}  // namespace

void add_recurrence_kernel(const Kernels& kernels) { kernels.add("Recurrence", recurrence); }

}  // namespace solder::cuda
