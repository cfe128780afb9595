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
    Buffer<void> result;
    DType dtype;
    Buffer<float> lines;   ///< One for each part, if it sums columns.
    Buffer<double> terms;  ///< Otherwise.
  };

  Program(const Machine& machine, KernelContext& context, const NodeTapes& node, Tape given);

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
  std::vector<int> count_readers() const;
  void list_instructions(const std::vector<int>& readers);
  void assign_rooms(std::vector<int> unread);
  bool has_long_runs(const Port& port, int64_t stride) const;
  bool is_one_number(size_t step) const;
  bool needs_no_room() const;
};

}  // namespace solder::cpu
