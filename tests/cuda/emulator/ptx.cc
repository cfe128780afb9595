// Whatever the manual leaves open happens at the worst time. A copy spoils its target at once and
// lands only when it is waited for, and a `wgmma` reads shared memory and writes its sums only
// then.
#include "ptx.h"

#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "emulator.h"
#include "simt.h"
#include "solder/ir/tensor.h"
#include "tally.h"

namespace solder::emulator::instructions {
namespace {

constexpr uint32_t kFirstAddress = 0x410;  // No more aligned than CUDA promises.
constexpr ptrdiff_t kLanes = 32;

struct PendingCopy {
  void* to;
  std::array<char, 16> bytes;
};

struct PendingProduct {
  DType dtype;
  float* c;
  std::array<uint32_t, 4> a;
  uint64_t described_a, described_b;
  bool has_a_in_registers;
};

struct Thread {
  std::vector<PendingCopy> copies;
  std::vector<PendingProduct> started, committed;
  bool has_unfenced_copies = false;
  bool has_fenced_registers = false;
};

struct Block {
  alignas(16) char shared[227 << 10];
  size_t shared_bytes = 0;
  std::vector<Thread> threads;
  int unfenced_threads = 0;
  std::string_view fault;
} block;

Thread& this_thread() {
  if (block.threads.empty()) block.threads.resize(blockDim.x);
  return block.threads[threadIdx.x];
}

bool is_shared(uint32_t address, size_t bytes) {
  return address >= kFirstAddress && address - kFirstAddress + bytes <= block.shared_bytes &&
         address % bytes == 0;
}

/// Eight 16-bit elements, for the instructions of a whole warp.
const uint16_t* chunk_at(uint32_t address) {
  require(is_shared(address, 16), cudaErrorIllegalAddress,
          "a matrix is misaligned, or beyond shared memory");
  return reinterpret_cast<const uint16_t*>(block.shared + (address - kFirstAddress));
}

const float* values_of(DType dtype) {
  const auto table = [](DType type) {
    std::vector<float> values;
    for (uint32_t code = 0; code <= UINT16_MAX; ++code)
      values.push_back(static_cast<float>(read_element<double>(&code, type, 0)));
    return values;
  };
  static const std::vector<float> kTables[] = {table(DType::float16), table(DType::bfloat16)};
  return kTables[dtype == DType::bfloat16].data();
}

using Depth = std::array<float, 16>;

/// A lane is in group lane / 4. Register r has row group + 8·(r % 2), and the two columns from
/// 2·(lane % 4) + 8·(r / 2) on, the first in its low bits.
void take_left(const float* values, const uint32_t* registers, int lane, Depth (&rows)[16]) {
  for (int i = 0; i < 8; ++i)
    rows[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i / 4 * 8 + i % 2] =
        values[registers[i / 2] >> 16 * (i % 2) & 0xffff];
}

/// Sum i of a lane is in row group + 8·(i / 2 % 2), and column 8·(i / 4) + 2·(lane % 4) + i % 2.
__attribute__((no_sanitize("address", "undefined"))) void add_products(const Depth* rows,
                                                                       const Depth* columns,
                                                                       int lane, int count,
                                                                       float* c) {
  for (int i = 0; i < count; ++i) {
    const float* a = rows[lane / 4 + i / 2 % 2 * 8].data();
    const float* b = columns[i / 4 * 8 + lane % 4 * 2 + i % 2].data();
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int k = 0; k < 16; ++k) sum += a[k] * b[k];
    c[i] += sum;
  }
}

/// A matrix in shared memory, as a descriptor has it.
class Described {
 public:
  explicit Described(uint64_t bits)
      : start_((bits & 0x3fff) << 4), stride_((bits >> 32 & 0x3fff) << 4) {
    require(bits >> 62 == 1 && (bits >> 49 & 7) == 0, cudaErrorNotSupported,
            "only the 128-byte swizzle, with no base offset, is emulated");
  }

  /// Chunk `chunk` of a 128-byte line. The swizzle is of the address's own bits.
  const uint16_t* at(int line, int chunk) const {
    const uint32_t address = start_ + line / 8 * stride_ + line % 8 * 128 + chunk * 16;
    return chunk_at(block.fault == "swizzle" ? address : address ^ (address >> 7 & 7) << 4);
  }
  /// Each line is one row or column, with its depth dense.
  void take_lines(const float* values, int first, std::span<Depth> to) const {
    for (int i = 0; i < 2 * std::ssize(to); ++i) {
      const uint16_t* chunk = at(first + i / 2, i % 2);
      for (int k = 0; k < 8; ++k) to[i / 2][i % 2 * 8 + k] = values[chunk[k]];
    }
  }
  /// Each line is one step of the depth.
  void take_transposed(const float* values, Depth (&to)[64]) const {
    for (int i = 0; i < 16 * 8; ++i) {
      const uint16_t* chunk = at(i / 8, i % 8);
      for (int n = 0; n < 8; ++n) to[i % 8 * 8 + n][i / 8] = values[chunk[n]];
    }
  }

 private:
  uint32_t start_, stride_;
};

/// A warp's 16 rows of each product that its lanes have committed.
void finish_products(void* const* lanes) {
  require(block.unfenced_threads == 0, cudaErrorLaunchFailure,
          "wgmma read what was copied without a proxy fence");
  const auto thread = [&](int lane) -> Thread& { return *static_cast<Thread*>(lanes[lane]); };
  const auto first_row = static_cast<int>((&thread(0) - block.threads.data()) / kLanes % 4 * 16);
  for (size_t n = 0; n < thread(0).committed.size(); ++n) {
    const PendingProduct& p = thread(0).committed[n];
    const float* values = values_of(p.dtype);
    Depth rows[16];
    Depth columns[64];
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::vector<PendingProduct>& own = thread(lane).committed;
      require(n < own.size() && own[n].described_a == p.described_a &&
                  own[n].described_b == p.described_b,
              cudaErrorLaunchFailure, "the lanes of a warp differ in a wgmma");
      if (p.has_a_in_registers) take_left(values, own[n].a.data(), lane, rows);
    }
    if (p.has_a_in_registers) {
      Described(p.described_b).take_transposed(values, columns);
    } else {
      Described(p.described_a).take_lines(values, first_row, rows);
      Described(p.described_b).take_lines(values, 0, columns);
    }
    for (int lane = 0; lane < kLanes; ++lane)
      add_products(rows, columns, lane, 32, thread(lane).committed[n].c);
  }
}

}  // namespace

void begin_block(size_t shared_bytes) {
  block.shared_bytes = shared_bytes;
  if (shared_bytes == 0) return;
  std::memset(block.shared, 0xff, shared_bytes);
  block.threads.clear();
  block.unfenced_threads = 0;
  block.fault = setting("FAULT");
}

void* shared_bytes_at(uint32_t address, size_t bytes) {
  if (!is_shared(address, bytes)) stop_thread("an access is misaligned, or beyond shared memory");
  return block.shared + (address - kFirstAddress);
}

// Of each matrix, a lane gets elements 2·(lane % 4) and the next of row lane / 4, or of that
// column.
void load_matrices(uint32_t* to, uint32_t row, bool is_transposed) {
  struct Load {
    uint32_t* to;
    uint32_t row;
    bool is_transposed;
  } mine{to, row, is_transposed && block.fault != "ldmatrix.trans"};
  as_warp(&mine, [](void* const* lanes) {
    const auto of = [&](int lane) -> Load& { return *static_cast<Load*>(lanes[lane]); };
    for (int matrix = 0; matrix < 4; ++matrix) {
      const uint16_t* rows[8];
      for (int i = 0; i < 8; ++i) rows[i] = chunk_at(of(8 * matrix + i).row);
      for (int lane = 0; lane < kLanes; ++lane) {
        const auto element = [&](int i) -> uint32_t {
          return of(lane).is_transposed ? rows[i][lane / 4] : rows[lane / 4][i];
        };
        of(lane).to[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
      }
    }
  });
}

// Register r of b has column lane / 4, and the two rows from 2·(lane % 4) + 8r on.
void mma(DType dtype, float* c, const uint32_t* a, const uint32_t* b) {
  struct Fragments {
    DType dtype;
    float* c;
    const uint32_t *a, *b;
  } mine{dtype, c, a, b};
  as_warp(&mine, [](void* const* lanes) {
    const auto of = [&](int lane) -> Fragments& { return *static_cast<Fragments*>(lanes[lane]); };
    const float* values = values_of(of(0).dtype);
    const int swap = block.fault == "fragment" ? 1 : 0;
    Depth rows[16];
    Depth columns[8];
    for (int lane = 0; lane < kLanes; ++lane) {
      take_left(values, of(lane).a, lane, rows);
      for (int i = 0; i < 4; ++i)
        columns[lane / 4][lane % 4 * 2 + i / 2 * 8 + i % 2] =
            values[of(lane).b[i / 2 ^ swap] >> 16 * (i % 2) & 0xffff];
    }
    for (int lane = 0; lane < kLanes; ++lane) add_products(rows, columns, lane, 4, of(lane).c);
  });
}

void wgmma(DType dtype, float* c, const uint32_t* a, uint64_t described_a, uint64_t described_b) {
  if (!this_thread().has_fenced_registers) stop_thread("a wgmma came without its fence");
  PendingProduct& p = this_thread().started.emplace_back(dtype, c, std::array<uint32_t, 4>(),
                                                         described_a, described_b, a != nullptr);
  if (a) std::memcpy(p.a.data(), a, sizeof p.a);
}

}  // namespace solder::emulator::instructions

namespace solder::cuda::ptx {

using emulator::instructions::block;
using emulator::instructions::this_thread;

uint32_t dynamic_shared() { return emulator::instructions::kFirstAddress; }

void copy_async(uint32_t to, const void* from, bool exists) {
  void* target = emulator::instructions::shared_bytes_at(to, 16);
  if (reinterpret_cast<uintptr_t>(from) % 16 != 0 ||
      !emulator::memory::holds(from, exists ? 16 : 0))
    emulator::stop_thread("the source of a cp.async is misaligned, or not in device memory");
  auto& copy = this_thread().copies.emplace_back(target);
  if (exists) {
    std::memcpy(copy.bytes.data(), from, 16);
    emulator::tally::read(from, 16);
  }
  std::memset(target, 0xff, 16);
}

void wait_for_copies() {
  auto& thread = this_thread();
  if (block.fault == "cp.async.wait_all" || thread.copies.empty()) return;
  for (const auto& copy : thread.copies) std::memcpy(copy.to, copy.bytes.data(), 16);
  thread.copies.clear();
  if (!std::exchange(thread.has_unfenced_copies, true)) ++block.unfenced_threads;
}

void fence_async_proxy() {
  if (emulator::capability() != 90) emulator::stop_thread("the kernel is for sm_90a");
  if (block.fault != "fence.proxy.async" && std::exchange(this_thread().has_unfenced_copies, false))
    --block.unfenced_threads;
}

void wgmma_fence() { this_thread().has_fenced_registers = block.fault != "wgmma.fence"; }

void wgmma_commit() {
  auto& thread = this_thread();
  if (block.fault != "wgmma.commit_group")
    thread.committed.insert(thread.committed.end(), thread.started.begin(), thread.started.end());
  thread.started.clear();
}

void wgmma_wait() {
  auto& thread = this_thread();
  if (block.fault != "wgmma.wait_group")
    emulator::as_warp(&thread, emulator::instructions::finish_products);
  thread.committed.clear();
  thread.has_fenced_registers = false;
}

}  // namespace solder::cuda::ptx
