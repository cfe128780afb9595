// A tile is as many elements of one step of a tape as stay in the L1 cache with the others.
#pragma once

#include "solder/kernels/tape.h"
#include "vector_kernels.h"

namespace solder::cpu {

/// Integers are held as int64_t, and all else as float. True is 1.
inline bool is_held_as_integer(DType dtype) {
  return is_integral(dtype) && dtype != DType::boolean;
}

struct Tile {
  const void* data = nullptr;
  int64_t step = 0;  ///< 0 if all its elements are the first.

  const float* floats() const { return static_cast<const float*>(data); }
  const int64_t* integers() const { return static_cast<const int64_t*>(data); }
};

/// `count` places of a walk, from `first` on.
struct Stretch {
  const Digits& digits;
  int64_t first, count;
};

/// Where the stretch starts, if its elements lie end to end or are all one.
std::optional<int64_t> start_of_run(const Stretch& stretch);

/// The result is in `room`, unless it can be read where it lies.
Tile load_tile(const VectorKernels& vector, const void* memory, DType dtype, const Stretch& from,
               void* room);
Tile position_tile(int64_t offset, const Stretch& stretch, void* room);
void store_tile(const VectorKernels& vector, Tile tile, DType dtype, const Stretch& to,
                void* memory);

/// One step of kind `map`. `room` is none of its operands'.
Tile map_tile(const VectorKernels& vector, const Tape& tape, const Tape::Step& step,
              const Tile* operands, int64_t count, void* room);

}  // namespace solder::cpu
