// Rotary positions, a row at a time.
#include "machine.h"
#include "solder/kernels/heads.h"

namespace solder::cpu {
namespace {

struct RotaryRow {
  const float *x, *cos, *sin;
  float* y;
};

/// Pair j is the elements j·kStep and j·kStep + apart.
template <int kStep>
void turn(const RotaryRow& row, int64_t pairs, int64_t apart, bool is_backward) {
  const float* x = row.x;
  const float* cos = row.cos;
  const float* sin = row.sin;
  float* y = row.y;
  // The gradient turns the other way, and each element takes the other's sine.
  const float sign = is_backward ? -1 : 1;
  const float* first_sin = is_backward ? sin + apart : sin;
  const float* second_sin = is_backward ? sin : sin + apart;
#pragma omp simd
  for (int64_t j = 0; j < pairs * kStep; j += kStep) {
    y[j] = x[j] * cos[j] - sign * x[j + apart] * first_sin[j];
    y[j + apart] = x[j + apart] * cos[j + apart] + sign * x[j] * second_sin[j];
  }
}

Kernel rotary(const Machine& machine, KernelContext& context) {
  const std::optional<RotaryLayout> found = RotaryLayout::of(context);
  if (!found) return {};
  return [machine, r = *found] {
    const int64_t pairs = r.sizes[3] / 2;
    machine.for_ranges(
        r.sizes[0] * r.sizes[2], r.sizes[1] * r.sizes[3], [&](int64_t begin, int64_t end, int64_t) {
          for (int64_t i = begin * r.sizes[1]; i < end * r.sizes[1]; ++i) {
            const int64_t head = i % r.sizes[1];
            const auto [item, line] = std::div(i / r.sizes[1], r.sizes[2]);
            const auto in = [&](const Term& table) {
              return table.buffer.get() + item * table.strides[0] + head * table.strides[1] +
                     line * table.strides[2];
            };
            const RotaryRow row{r.from.buffer.get() + r.from.layout.at(item, head, line), in(r.cos),
                                in(r.sin), r.result.get() + r.to.at(item, head, line)};
            if (r.is_interleaved) {
              turn<2>(row, pairs, 1, r.is_backward);
            } else {
              turn<1>(row, pairs, pairs, r.is_backward);
            }
          }
        });
  };
}

}  // namespace

void add_rotary_kernels(const Kernels& kernels) {
  kernels.add("FusedRotaryEmbedding", rotary);
  kernels.add("FusedRotaryEmbeddingGrad", rotary);
}

}  // namespace solder::cpu
