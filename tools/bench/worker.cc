// Solder as a contestant of the benchmark: solder_bench_worker MODEL DATA OUT DEVICE THREADS FORM
//
// It saves its first step's outputs and prints its arena's bytes. Then it answers each line: a
// number with the milliseconds of so many steps, "work" with the GFLOP of a step's products, and
// "peak" with the multiply-add peak in GFLOP/s.
#include <chrono>
#include <iostream>

#include "solder/ir/io.h"
#include "solder/passes/pass.h"
#include "solder/runtime/data.h"
#include "solder/runtime/executor.h"

int main(int argc, char** argv) {
  using namespace solder;
  if (argc != 7) return 2;
  Graph graph = load_model(argv[1]);
  const bool is_fused = std::string_view(argv[6]) == "fused";
  if (is_fused) PassManager(default_passes()).apply(graph);
  const auto device = make_device(argv[4], {.threads = std::stoi(argv[5])});
  Executor executor(
      graph, device,
      {.carry_state = true, .skipped = is_fused ? std::vector<std::string>() : unfused()});
  Tensors outputs = executor.run(load_inputs(argv[2], graph));
  for (const auto& [name, entry] : graph.header().state) outputs.erase(entry.next);
  save_outputs(std::exchange(outputs, {}), argv[3], graph);
  std::cout << executor.plan_summary().arena_bytes << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line); std::cout << '\n' << std::flush) {
    if (line == "peak") {
      std::cout << device->measure_peak_flops() / 1e9;
      continue;
    }
    if (line == "work") {
      std::cout << executor.plan_summary().flops / 1e9;
      continue;
    }
    for (int step = std::stoi(line); step > 0; --step) {
      const auto start = std::chrono::steady_clock::now();
      executor.step();
      std::cout << std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() -
                                                             start)
                       .count()
                << ' ';
    }
  }
}
