// A tape, with all that is the same for each of its tiles.
#pragma once

#include "machine.h"
#include "solder/kernels/tape.h"

namespace solder::cpu {

/// The part of a tensor that a load or a store goes through.
struct Port {
  Buffer<const char> buffer;
  int64_t offset = 0;  ///< In bytes.
  Digits digits;
  /// If not 0, it repeats itself after `period` places for so many, as a channel's scale does.
  /// Then a tile of it may serve the next too.
  int64_t same_for = 0, period = 0;

  char* address() const { return const_cast<char*>(buffer.get()) + offset; }
};

struct Program {
  static constexpr size_t kMostSteps = 512;
  static constexpr size_t kMostOperands = 3;
  static constexpr size_t kLongestChain = 8;

  /// One step, or a chain of steps that each have one number on their right, and so stay in
  /// registers.
  struct Instruction {
    std::vector<size_t> steps;
    std::vector<Binary> chain;
  };

  struct Total {
    Buffer<char> result;
    DType dtype;
    Buffer<float> lines;    ///< One for each part, if it sums columns.
    Buffer<float> squares;  ///< The same for moments, whose `lines` are the means.
    Buffer<double> terms;   ///< One for each part: its total, or how many rows its moments have.
  };

  /// The memory of the values that a tape loads and stores.
  struct Operands {
    std::function<Buffer<const char>(const Value&)> input;
    std::function<Buffer<char>(const Value&)> output;
  };

  /// With `least_parts`, it has memory for so many, however little work there is.
  Program(const Machine& machine, KernelContext& context, const Operands& operands, Tape given,
          int least_parts = 1);

  Machine machine;
  Tape tape;
  bool by_rows;  ///< Then a tile is `tile_rows` whole rows.
  int64_t tile_rows = 1, tile_length = 0, parts = 1;
  Ints long_runs;  ///< A tile ends where one of these does, so that it can be read in place.
  std::vector<Port> loads, stores;  ///< By step, and by store.
  std::vector<Total> sums;
  std::vector<size_t> once;  ///< The steps that are the same for all tiles.
  std::vector<Instruction> instructions;
  std::vector<size_t> stored_in;  ///< By step: a float32 store that it may write to directly.

  /// Each part has so many rooms of a tile's size. The first few are for operands that are spread.
  Buffer<char> memory;
  int64_t room_bytes = 0, room_count = kMostOperands;
  Ints rooms;  ///< By step.

 private:
  Port port(Buffer<const char> buffer, DType dtype, const Access& access);
  void find_repeating_loads();
  std::vector<int> count_readers() const;
  void list_instructions(const std::vector<int>& readers);
  void assign_rooms(std::vector<int> unread);
  bool has_long_runs(const Port& port, int64_t stride) const;
  bool is_one_number(size_t step) const;
  bool needs_no_room() const;
};

/// Takes a tape's rows, or if it has only one its columns, from `begin` up to `end` through its
/// steps.
void walk(const Program& program, int64_t begin, int64_t end, int64_t part);

}  // namespace solder::cpu
