#include "codegen/grid.h"

#include <algorithm>
#include <bit>

#include "gpu/kernels.h"

namespace solder::cuda {
namespace {

constexpr int kChunk = 8;
constexpr int kUsualThreads = 256;

int power_of_two(int64_t least, int64_t most) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(least, 1, most))));
}

std::vector<const Access*> accesses_of(const Tape& tape) {
  std::vector<const Access*> all;
  for (const Tape::Step& step : tape.steps) {
    if (step.kind == Tape::Step::Kind::load || step.kind == Tape::Step::Kind::keeps || step.filter)
      all.push_back(&step.access);
  }
  for (const Tape::Store& store : tape.stores) all.push_back(&store.access);
  return all;
}

void share_rows(const Tape& tape, bool is_across, Grid& grid) {
  const int64_t chunks = ceil_div(tape.columns, grid.width);
  if (is_across && tape.columns <= 1024 && !tape.sums_columns()) return;  // A thread for each row.
  if (!tape.has_fixed_columns || tape.columns > Tape::kLongestHeldRow) {
    grid.team = tape.columns > Tape::kLongestHeldRow ? 512 : 32;
    return;
  }
  // Sums of columns take registers too. A warp needs no barrier, so it takes all that it can.
  const int64_t each = (tape.sums_columns() ? 16 : 32) / grid.width;
  grid.team =
      power_of_two(std::max(ceil_div(chunks, each), std::min<int64_t>(chunks, 32)), kUsualThreads);
  grid.held = static_cast<int>(ceil_div(chunks, grid.team));
}

}  // namespace

Lie lie_of(const Access& access, int width) {
  if (!moves(access.columns)) return Lie::repeated;
  const Digit& last = access.columns.back();
  const bool has_whole_chunks = last.is_fixed && last.size % width == 0;
  if (width == 1 || (access.columns.size() > 1 && !has_whole_chunks)) return Lie::scattered;
  if (last.stride == 0) return Lie::repeated;
  const auto is_aligned = [&](const Digit& digit) {
    return digit.stride == 0 || (last.is_fixed && digit.stride % width == 0);
  };
  return last.stride == 1 && access.offset % width == 0 &&
                 std::ranges::all_of(access.rows, is_aligned) &&
                 std::all_of(access.columns.begin(), access.columns.end() - 1, is_aligned)
             ? Lie::dense
             : Lie::scattered;
}

Grid Grid::of(const Tape& tape, int multiprocessors, std::optional<int> blocks_each) {
  constexpr int64_t kLargestShortIndex = 1 << 30;
  Grid grid{.has_long_indices = tape.rows * tape.columns > kLargestShortIndex};
  bool is_across = false;  // Neighbours in memory are in neighbouring rows.
  for (const Access* access : accesses_of(tape)) {
    const bool is_full = moves(access->columns) && (tape.rows == 1 || moves(access->rows));
    if (is_full && lie_of(*access, kChunk) == Lie::dense) grid.width = kChunk;
    is_across = is_across || (is_full && !access->rows.empty() && access->rows.back().stride == 1);
    grid.has_long_indices = grid.has_long_indices || access->range().second > kLargestShortIndex;
  }
  for (const Tape::Step& step : tape.steps) {
    if (const Filter* filter = step.filter.get())
      grid.has_long_indices |=
          filter->outer * filter->inputs() * filter->inner > kLargestShortIndex;
  }
  const int64_t chunks = ceil_div(tape.columns, grid.width);
  // A block that leaves sums should stay for long, so that there are few to add up.
  const int for_sums = tape.reduces_rows() && tape.sums_columns() ? 2 : 8;
  const int64_t most_blocks =
      int64_t{multiprocessors} * blocks_each.value_or(tape.sums.empty() ? 64 : for_sums);
  if (tape.reduces_rows()) {
    share_rows(tape, is_across && grid.width == 1, grid);
  } else if (tape.sums_columns()) {
    grid.team = tape.has_fixed_columns ? power_of_two(chunks, 32) : 32;
    grid.held = 1;
    grid.has_strips = true;
    grid.strips = ceil_div(chunks, grid.team);
  } else {
    grid.team = kUsualThreads;
    grid.has_strips = true;
    grid.strips = std::min(ceil_div(chunks, grid.team), most_blocks);
  }
  grid.teams = std::max(1, kUsualThreads / grid.team);
  grid.lines = std::min(ceil_div(tape.rows, grid.teams), ceil_div(most_blocks, grid.strips));
  return grid;
}

}  // namespace solder::cuda
