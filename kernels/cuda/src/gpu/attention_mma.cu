// Attention on `mma.sync`, where each warp multiplies its own 16 rows.
#include "attention.cuh"

namespace solder::cuda {
namespace {

template <DType kType>
struct WarpProducts : HalfPanels<kType> {
  using Panels = HalfPanels<kType>;

  static __device__ __forceinline__ void publish() {}

  static __device__ __forceinline__ void times_transposed(Sums& c, const Tile& left, uint32_t held,
                                                          uint32_t right) {
    const int lane = thread_anew() % kWarp;
#pragma unroll 1
    for (int at = 0; at < tiles_in(left.columns) * Panels::kPanelBytes; at += Panels::kPanelBytes) {
      unrolled<4>([&](int k) {
        uint32_t a[4];
        ptx::load_matrices<false>(
            a, chunk_at<128>(held + at, first_row_of_warp() + lane % 16, 2 * k + lane / 16));
        unrolled<4>([&](int n) {
          uint32_t b[4];
          ptx::load_matrices<false>(b, chunk_at<128>(right + at, 16 * n + lane % 8 + lane / 16 * 8,
                                                     2 * k + lane / 8 % 2));
          sixteen_columns(c, n, a, b);
        });
      });
    }
  }

  template <int kOut>
  static __device__ __forceinline__ void accumulate(Sums (&c)[kOut], const Sums& left,
                                                    const uint32_t (&panels)[kOut], int /*depth*/) {
    const int lane = thread_anew() % kWarp;
    typename Panels::Packed a;
    Panels::pack(a, left);
    unrolled<4>([&](int k) {
      unrolled<4 * kOut>([&](int n) {
        uint32_t b[4];
        ptx::load_matrices<true>(
            b, chunk_at<128>(panels[n / 4], 16 * k + lane % 16, n % 4 * 2 + lane / 16));
        sixteen_columns(c[n / 4], n % 4, &a[ptrdiff_t{4} * k], b);
      });
    });
  }

 private:
  static __device__ __forceinline__ void sixteen_columns(Sums& c, ptrdiff_t n, const uint32_t* a,
                                                         const uint32_t (&b)[4]) {
    ptx::mma<kType>(&c[8 * n], a, &b[0]);
    ptx::mma<kType>(&c[8 * n + 4], a, &b[2]);
  }
};

}  // namespace

void launch_on_mma(Stream stream, const TiledAttention& args, TiledAttention::Part part) {
  if (args.q.x.dtype == DType::float16)
    return tiled::start_part<WarpProducts<DType::float16>>(stream, args, part);
  tiled::start_part<WarpProducts<DType::bfloat16>>(stream, args, part);
}

}  // namespace solder::cuda
