// What NVRTC gives a generated kernel, for the host compiler. It comes ahead of each one's text,
// and includes nothing, so that compiling is quick.
#define __device__
#define __forceinline__ inline
#define __shared__ __attribute__((section("simt_shared"))) static
#define KERNEL extern "C" void run(const Arguments& a)

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct Coordinate {
  unsigned x;
};

extern "C" {
// The emulator fills it in. See `Hooks` in libraries.cc.
struct {
  const Coordinate *thread, *block;
  void (*barrier)(const char* file, unsigned line);
  const unsigned long* (*exchange)(unsigned mask, unsigned long value);
  void (*read)(const void* address, unsigned long bytes);
  void (*wrote)(const void* address, unsigned long bytes);
} simt;

extern __attribute__((weak, visibility("hidden"))) char __start_simt_shared[], __stop_simt_shared[];
void simt_poison() {
  for (volatile char* byte = __start_simt_shared; byte + 4 <= __stop_simt_shared; byte += 4)
    *reinterpret_cast<volatile unsigned*>(byte) = ~0U;
}

float fabsf(float), floorf(float), ceilf(float), rintf(float), sqrtf(float), expf(float),
    logf(float), erff(float), sinf(float), cosf(float), tanf(float), asinf(float), acosf(float),
    atanf(float), sinhf(float), coshf(float), tanhf(float), asinhf(float), acoshf(float),
    atanhf(float), exp2f(float), powf(float, float), fmaf(float, float, float);

#ifdef __SANITIZE_ADDRESS__
#define UNWATCHED __attribute__((no_sanitize_address, visibility("hidden"))) void
#define ACCESSES_OF(bytes)                                                             \
  UNWATCHED __asan_load##bytes##_noabort(void* address) { simt.read(address, bytes); } \
  UNWATCHED __asan_store##bytes##_noabort(void* address) { simt.wrote(address, bytes); }
ACCESSES_OF(1)
ACCESSES_OF(2)
ACCESSES_OF(4)
ACCESSES_OF(8)
ACCESSES_OF(16)
UNWATCHED __asan_loadN_noabort(void* address, long bytes) { simt.read(address, bytes); }
UNWATCHED __asan_storeN_noabort(void* address, long bytes) { simt.wrote(address, bytes); }
#endif
}

#define threadIdx (*simt.thread)
#define blockIdx (*simt.block)
#define __syncthreads() simt.barrier(__FILE__, __LINE__)

static inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

static inline float __fdividef(float a, float b) { return a / b; }

static float __shfl_xor_sync(unsigned mask, float value, unsigned distance) {
  const unsigned long* lanes = simt.exchange(mask, __builtin_bit_cast(unsigned, value));
  return __uint_as_float(lanes[threadIdx.x % 32 ^ distance]);
}

static inline float from_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static inline unsigned short to_half(float x) {
  return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x));
}
static inline unsigned short to_brain(float x) {
  const auto bits = __builtin_bit_cast(unsigned, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
static inline unsigned char to_float8(float x, int fraction, int bias, float most) {
  if (x != x) return 0x7f;
  const float size = fabsf(x) < most ? fabsf(x) : most;
  const int own = static_cast<int>(__float_as_uint(size) >> 23) - 127;
  const int exponent = own > 1 - bias ? own : 1 - bias;
  const int steps = rintf(size * __uint_as_float((127 + fraction - exponent) << 23));
  return (__float_as_uint(x) >> 24 & 0x80) | (((exponent + bias - 1) << fraction) + steps);
}
static inline unsigned char to_e4m3(float x) { return to_float8(x, 3, 7, 448); }
static inline unsigned char to_e5m2(float x) { return to_float8(x, 2, 15, 57344); }
