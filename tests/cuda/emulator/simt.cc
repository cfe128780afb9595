// Runs a grid, one block at a time, with a fiber for each thread. A warp runs ahead to its next
// barrier before another starts, so a missing barrier shows as a wrong result.
#include "simt.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "emulator.h"

// NOLINTBEGIN(readability-identifier-naming): CUDA's names, and the linker's.
uint3 threadIdx, blockIdx;
uint3 blockDim, gridDim;
extern "C" __attribute__((weak, visibility("hidden"))) char __start_simt_shared[],
    __stop_simt_shared[];
// NOLINTEND(readability-identifier-naming)

/// Saves this fiber's stack pointer in `*from`, and resumes the one at `to`. `swapcontext` would
/// do, but makes a system call each time, and is 30 times slower.
extern "C" void simt_switch(void** from, void* to);
asm(R"(
  .pushsection .text
simt_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace solder::emulator {
namespace {

constexpr size_t kWarp = 32;
constexpr size_t kMostThreads = 1024;
constexpr size_t kStack = (64 << 10) + 320;  // The odd size spreads the stacks over the cache.

enum class State : uint8_t { ready, at_exchange, at_barrier, done };

struct Fiber {
  void* stack = nullptr;
  State state = State::done;
  uint3 index{};
  unsigned mask = 0;  // At an exchange.
  uint64_t value = 0;
  void* operands = nullptr;  // At an instruction of the whole warp.
  void (*instruction)(void* const*) = nullptr;
  uint32_t line = 0;  // At a barrier.
};

char* stacks = nullptr;
Fiber fibers[kMostThreads];
Fiber* current = nullptr;
void* scheduler = nullptr;
const std::function<void()>* body = nullptr;
uint64_t exchanged[kWarp];
std::string_view ignored_barrier;
const char* complaint = nullptr;
bool is_block_new = false;

void yield(State state) {
  current->state = state;
  simt_switch(&current->stack, scheduler);
}

void run_threads() {
  while (true) {
    (*body)();
    yield(State::done);
  }
}

/// A fiber that is done serves the next block as it is. One that a refusal left midway cannot.
void prepare(Fiber& fiber) {
  if (!stacks) {
    stacks = static_cast<char*>(mmap(nullptr, kMostThreads * kStack, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  }
  if (!fiber.stack || fiber.state != State::done) {
    char* bottom = stacks + (&fiber - fibers) * kStack;
    ASAN_UNPOISON_MEMORY_REGION(bottom, kStack);
    auto** frame = reinterpret_cast<void**>(bottom + kStack) - 8;  // What `simt_switch` pops.
    frame[6] = reinterpret_cast<void*>(run_threads);
    frame[7] = nullptr;
    fiber.stack = static_cast<void*>(frame);
  }
  fiber.state = State::ready;
}

__attribute__((no_sanitize_address)) void poison_shared_memory() {
  // Volatile, or this becomes a memset, which the sanitizer would stop at its own red zones.
  for (volatile char* word = __start_simt_shared; word + 8 <= __stop_simt_shared; word += 8)
    *reinterpret_cast<volatile uint64_t*>(word) = UINT64_MAX;
}

/// The order in which `count` blocks, warps or lanes take their turns.
std::vector<size_t> turns(size_t count, std::string_view order) {
  static std::minstd_rand random;
  std::vector<size_t> all(count);
  std::iota(all.begin(), all.end(), 0);
  if (order == "reversed") {
    std::ranges::reverse(all);
  } else if (order != "forward") {
    std::ranges::shuffle(all, random);
  }
  return all;
}

uint3 coordinates(size_t index, dim3 sizes) {
  return {static_cast<unsigned>(index % sizes.x), static_cast<unsigned>(index / sizes.x % sizes.y),
          static_cast<unsigned>(index / sizes.x / sizes.y)};
}

/// Until each lane is at a barrier or done.
void run_warp(std::span<Fiber> warp, const std::vector<size_t>& lanes) {
  while (true) {
    size_t waiting = 0;
    for (const size_t lane : lanes) {
      if (lane >= warp.size()) continue;
      current = &warp[lane];
      threadIdx = current->index;
      simt_switch(&scheduler, current->stack);
      if (complaint) throw Refusal{cudaErrorLaunchFailure, std::exchange(complaint, nullptr)};
      waiting += current->state == State::at_exchange;
    }
    if (waiting == 0) return;
    require(waiting == kWarp, cudaErrorLaunchFailure,
            "only some lanes of a warp reached a shuffle");
    void* operands[kWarp];
    for (size_t lane = 0; lane < kWarp; ++lane) {
      require(warp[lane].instruction == warp[0].instruction, cudaErrorLaunchFailure,
              "the lanes of a warp reached different instructions");
      operands[lane] = warp[lane].operands;
      require(warp[lane].mask == 0xffffffff, cudaErrorNotSupported,
              "partial masks are not emulated");
      exchanged[lane] = warp[lane].value;
    }
    if (warp[0].instruction) warp[0].instruction(operands);
  }
}

void run_block(std::span<Fiber> threads, std::string_view order, const std::vector<size_t>& lanes) {
  poison_shared_memory();
  is_block_new = true;
  for (Fiber& fiber : threads) prepare(fiber);
  do {
    for (const size_t warp : turns((threads.size() + kWarp - 1) / kWarp, order))
      run_warp(threads.subspan(warp * kWarp, std::min(kWarp, threads.size() - warp * kWarp)),
               lanes);
    for (const Fiber& fiber : threads) {
      require(fiber.state == threads[0].state &&
                  (fiber.state == State::done || fiber.line == threads[0].line),
              cudaErrorLaunchFailure, "only some threads of a block reached a barrier");
    }
  } while (threads[0].state != State::done);
}

}  // namespace

void barrier(const char* file, unsigned line) {
  if (!ignored_barrier.empty() && (file + (":" + std::to_string(line))).ends_with(ignored_barrier))
    return;
  current->line = line;
  yield(State::at_barrier);
}

const uint64_t* exchange(unsigned mask, uint64_t value) {
  current->mask = mask;
  current->value = value;
  current->instruction = nullptr;
  yield(State::at_exchange);
  return exchanged;
}

void as_warp(void* mine, void (*work)(void* const* lanes)) {
  current->mask = 0xffffffff;
  current->operands = mine;
  current->instruction = work;
  yield(State::at_exchange);
}

// No exception can leave a fiber, so the scheduler throws it.
void stop_thread(const char* reason) {
  complaint = reason;
  while (true) yield(State::at_exchange);
}

unsigned lane() { return (current - fibers) % kWarp; }

bool is_first_of_block() { return std::exchange(is_block_new, false); }

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread) {
  const std::string_view order = setting("ORDER");
  ignored_barrier = setting("IGNORED_BARRIER");
  gridDim = grid;
  blockDim = block;
  body = &thread;
  const std::span threads(fibers, size_t{block.x} * block.y * block.z);
  for (size_t i = 0; i < threads.size(); ++i) threads[i].index = coordinates(i, block);
  const std::vector<size_t> lanes = turns(kWarp, order);
  for (const size_t index : turns(size_t{grid.x} * grid.y * grid.z, order)) {
    blockIdx = coordinates(index, grid);
    instructions::begin_block(shared_bytes);
    run_block(threads, order, lanes);
  }
}

}  // namespace solder::emulator
