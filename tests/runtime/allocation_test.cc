#include <atomic>
#include <cstdlib>

#include "solder/ir/io.h"
#include "solder/passes/training.h"
#include "support/support.h"

namespace {
std::atomic<int64_t> allocations = 0;
}

void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes == 0 ? 1 : bytes);
}
void* operator new(size_t bytes) {
  if (void* address = operator new(bytes, std::nothrow)) return address;
  throw std::bad_alloc();
}
void operator delete(void* address) noexcept { std::free(address); }
void operator delete(void* address, size_t /*bytes*/) noexcept { std::free(address); }

namespace solder::test {
namespace {

TEST(Executor, AllocatesNothingInAStep) {
  Graph graph = load_model(source_path("models/bert-tiny-mlm/model.onnx"));
  differentiate(graph);
  add_optimizer(graph, {Optimizer::Kind::adamw});
  for (const bool fused : {false, true}) {
    if (fused) run_passes(graph, {});
    for (const char* device : {"cpu", "reference"}) {
      Executor executor(graph, make_device(device), {.carry_state = true});
      const int64_t before_planning = allocations;
      executor.set_inputs(generate_inputs(graph));
      const int64_t before = allocations;
      executor.step();
      EXPECT_EQ(allocations, before) << device;
      EXPECT_GT(before, before_planning);
    }
  }
}

}  // namespace
}  // namespace solder::test
