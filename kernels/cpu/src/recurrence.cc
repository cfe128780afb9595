// A Recurrence, on the matrix product and the interpreter of regions.
#include "solder/kernels/recurrence.h"

#include <cstring>

#include "gemm.h"
#include "program.h"

namespace solder::cpu {
namespace {

Kernel maps_of_trip(const Machine& machine, KernelContext& context, const std::vector<Tape>& tapes,
                    Trips& trips) {
  const Program::Operands operands{[&](const Value& x) { return trips.buffer<const char>(x); },
                                   [&](const Value& y) { return trips.buffer<char>(y); }};
  std::vector<Kernel> kernels;
  for (const Tape& tape : tapes) {
    if (tape.steps.size() > Program::kMostSteps) return {};
    kernels.emplace_back([program = Program(machine, context, operands, tape)] {
      program.machine.for_ranges(
          program.tape.columns, 1,
          [&](int64_t begin, int64_t end, int64_t part) { walk(program, begin, end, part); });
    });
  }
  return in_sequence(std::move(kernels));
}

Kernel recurrence(const Machine& machine, KernelContext& context) {
  return recurrence_kernel(
      context,
      {.copy = [](void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); },
       .product =
           [&](const Product& p, In a, In b, Out y) {
             const Gemm gemm(machine, context, p, a, b, {y}, Gemm::Right::steady);
             return RecurrenceSteps::Multiplying{[gemm] { gemm.prepare(); }, gemm};
           },
       .maps = [&](const std::vector<Tape>& tapes,
                   Trips& trips) { return maps_of_trip(machine, context, tapes, trips); }});
}

}  // namespace

void add_recurrence_kernel(const Kernels& kernels) { kernels.add("Recurrence", recurrence); }

}  // namespace solder::cpu
