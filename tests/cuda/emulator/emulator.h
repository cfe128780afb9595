// What the parts of the emulator share. It serves one host thread. docs/cuda.md lists its settings.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <string_view>

namespace solder::emulator {

/// Thrown inside the emulator, and turned into a status where a call returns.
struct Refusal {
  int status;
  std::string reason;
};
inline void require(bool holds, int status, const char* reason) {
  if (!holds) throw Refusal{status, reason};
}

/// Runs the body of the API call `name`, and returns 0 or the status of its refusal.
/// The call fails with `planted` if SOLDER_EMULATED_FAULT is its name.
int answer(std::string_view name, int planted, const std::function<void()>& body);
/// The same for one of the runtime's.
cudaError_t call(std::string_view name, const std::function<void()>& body);
/// Why the last call that failed did so.
const char* last_reason();

/// The environment variable SOLDER_EMULATED_<name>, or an empty string.
std::string_view setting(const std::string& name);
/// Ten times the compute capability.
int capability();

/// Runs `work` at the next synchronisation, or at each launch of the graph being captured.
void enqueue(cudaStream_t stream, std::function<void()> work);
/// Returns whether it is done. If not, it is called again.
using Step = std::function<bool()>;
/// Work that involves other GPUs. On a second stream, the first one's comes between these two.
void enqueue_transfer(cudaStream_t stream, const std::function<void()>& begin, Step end);
void drop_queued_work();
bool is_capturing();
/// Refuses the call, and spoils the capture.
void forbid_during_capture();

/// Runs `thread` once for each thread of the grid.
void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread);

namespace memory {

void* allocate(size_t bytes);
void release(void* address);
size_t in_use();
/// While a transfer writes a range, `holds` refuses any other use of it.
void reserve(const void* address, size_t bytes);
/// With null, all of them.
void end_reservation(const void* address);
/// Whether one live allocation holds all of that range.
bool holds(const void* address, size_t bytes);
/// Refuses a kernel's argument if a word of it points to host memory or to freed memory.
void check_pointers(const void* argument, size_t bytes);
/// Device memory can be touched only in here. Refuses work that wrote beside an allocation.
void with_access(const std::function<void()>& work);

}  // namespace memory
}  // namespace solder::emulator
