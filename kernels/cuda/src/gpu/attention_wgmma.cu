// Attention on sm_90a's `wgmma`, where the team multiplies as one, straight from shared memory.
#include "attention.cuh"

namespace solder::cuda {
namespace {

/// The matrix at that address: groups of 8 rows are 1024 bytes apart, with the 128-byte swizzle.
__device__ __forceinline__ uint64_t described(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t{1} << 16 | uint64_t{1024 / 16} << 32 |
         uint64_t{1} << 62;
}

template <DType kType>
struct TeamProducts : HalfPanels<kType> {
  using Panels = HalfPanels<kType>;

  static __device__ __forceinline__ void publish() { ptx::fence_async_proxy(); }

  static __device__ __forceinline__ void times_transposed(Sums& c, const Tile& left, uint32_t held,
                                                          uint32_t right) {
#pragma unroll 1
    for (int at = 0; at < tiles_in(left.columns) * Panels::kPanelBytes; at += Panels::kPanelBytes) {
      pin_all(c);
      ptx::wgmma_fence();
      unrolled<4>([&](int k) {
        ptx::wgmma<kType>(c, described(held + at + 32 * k), described(right + at + 32 * k));
      });
      ptx::wgmma_commit();
      ptx::wgmma_wait();
      pin_all(c);
    }
  }

  template <int kOut>
  static __device__ __forceinline__ void accumulate(Sums (&c)[kOut], const Sums& left,
                                                    const uint32_t (&panels)[kOut], int /*depth*/) {
    typename Panels::Packed a;
    Panels::pack(a, left);
    pin_all(a);
    unrolled<kOut>([&](int p) { pin_all(c[p]); });
    ptx::wgmma_fence();
    unrolled<4 * kOut>([&](int n) {
      const int k = n % 4;
      ptx::wgmma<kType>(c[n / 4], &a[ptrdiff_t{4} * k], described(panels[n / 4] + 16 * 128 * k));
    });
    ptx::wgmma_commit();
    ptx::wgmma_wait();
    unrolled<kOut>([&](int p) { pin_all(c[p]); });
  }

 private:
  template <class T, int kCount>
  static __device__ __forceinline__ void pin_all(T (&registers)[kCount]) {
    unrolled<kCount>([&](int i) { ptx::pin(registers[i]); });
  }
};

}  // namespace

void launch_on_wgmma(Stream stream, const TiledAttention& args, TiledAttention::Part part) {
  if (args.q.x.dtype == DType::float16)
    return tiled::start_part<TeamProducts<DType::float16>>(stream, args, part);
  tiled::start_part<TeamProducts<DType::bfloat16>>(stream, args, part);
}

}  // namespace solder::cuda
