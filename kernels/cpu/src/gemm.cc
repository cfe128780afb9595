#include "gemm.h"

#include <unistd.h>

namespace solder::cpu {
namespace {

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t round_up(int64_t a, int64_t unit) { return ceil_div(a, unit) * unit; }

/// The size of `count` nearly equal blocks, a multiple of `unit`.
int64_t block_size(int64_t total, int64_t count, int64_t unit) {
  return round_up(std::max<int64_t>(ceil_div(total, std::max<int64_t>(count, 1)), 1), unit);
}

int64_t l2_floats() {
  int64_t bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  return std::clamp<int64_t>(bytes > 0 ? bytes : 512 << 10, 256 << 10, 2 << 20) / 4;
}

}  // namespace

Gemm::Blocking Gemm::choose_blocking(const Machine& machine, const Product& problem) {
  constexpr int64_t kMaxDepth = 768;          // A strip of a then takes 18 KiB of the L1 cache.
  constexpr int64_t kSmallestTask = 1 << 17;  // Multiply-adds.
  const int64_t width = machine.vector->panel_width;
  const int64_t items = element_count(problem.batch.sizes);
  const double work =
      static_cast<double>(items * problem.m * problem.n) * static_cast<double>(problem.k);
  const auto threads =
      static_cast<int64_t>(std::clamp<double>(work / kSmallestTask, 1, machine.threads));

  Blocking block{};
  block.depth = block_size(problem.k, ceil_div(problem.k, kMaxDepth), 1);
  const int64_t most_panels = std::max<int64_t>(l2_floats() * 3 / 5 / block.depth / width, 1);
  const int64_t fewest_blocks = ceil_div(problem.n, most_panels * width);

  // Threads that share columns each pack them, and threads that share rows each read them. Take the
  // split whose busiest thread has the least to do.
  constexpr int64_t kPackCost = 32;  // In multiply-adds for each element.
  constexpr int64_t kReadCost = 8;
  int64_t least = INT64_MAX;
  for (int64_t column_blocks = fewest_blocks; column_blocks < fewest_blocks + threads;
       ++column_blocks) {
    for (int64_t row_blocks = 1; row_blocks <= threads; ++row_blocks) {
      const int64_t columns = block_size(problem.n, column_blocks, width);
      const int64_t rows = block_size(problem.m, row_blocks, kStripRows);
      const int64_t tasks = items * ceil_div(problem.n, columns) * ceil_div(problem.m, rows);
      const int64_t cost =
          ceil_div(tasks, threads) * (rows * columns + kPackCost * columns + kReadCost * rows);
      if (cost >= least) continue;
      least = cost;
      block = {block.depth, columns, rows, ceil_div(problem.n, columns), ceil_div(problem.m, rows)};
    }
  }
  return block;
}

Gemm::Gemm(const Machine& machine, KernelContext& context, Product problem,
           Buffer<float> column_sums)
    : machine_(machine),
      problem_(std::move(problem)),
      block_(choose_blocking(machine, problem_)),
      sums_(context, column_sums, std::max<int64_t>(block_.row_blocks, 1),
            column_sums ? problem_.n : 0) {
  const auto& [m, n, k, a_transposed, b_transposed, batch] = problem_;
  workspace_ = context.shared_scratch<float>(machine.threads * block_.depth * block_.columns +
                                             (a_transposed ? round_up(m, kStripRows) * k : 0));
  context.add_flops(problem_.flops());
}

void Gemm::operator()(const float* a, const float* b, float* c, const Epilogue& epilogue) const {
  const int64_t block_floats = block_.depth * block_.columns;
  if (problem_.a_transposed) {
    float* packed = workspace_.get() + machine_.threads * block_floats;
    pack_transposed(a, packed);
    a = packed;
  }
  sums_.begin();
  const int64_t tasks =
      element_count(problem_.batch.sizes) * block_.row_blocks * block_.column_blocks;
  machine_.for_tasks(tasks, [&](int64_t task, int thread) {
    run_task(task, a, b, c, epilogue, workspace_.get() + thread * block_floats);
  });
  sums_.end(machine_);
}

// Read in place, each step of a strip would touch another cache line of the same cache set.
void Gemm::pack_transposed(const float* a, float* packed) const {
  constexpr int64_t kDepth = 16;
  const int64_t m = problem_.m;
  const int64_t k = problem_.k;
  machine_.for_ranges(ceil_div(k, kDepth), kDepth * m, [&](int64_t begin, int64_t end, int64_t) {
    for (int64_t first = begin * kDepth; first < std::min(end * kDepth, k); first += kDepth) {
      machine_.vector->pack_strips(a + first * m, m, std::min(kDepth, k - first), m,
                                   packed + first * kStripRows, k * kStripRows);
    }
  });
}

void Gemm::run_task(int64_t task, const float* a, const float* b, float* c,
                    const Epilogue& epilogue, float* panels) const {
  const VectorKernels& vector = *machine_.vector;
  const auto& [m, n, k, a_transposed, b_transposed, batch] = problem_;
  const int64_t column = task % block_.column_blocks * block_.columns;
  const int64_t row_block = task / block_.column_blocks % block_.row_blocks;
  const int64_t item = task / block_.column_blocks / block_.row_blocks;
  const int64_t columns = std::min(block_.columns, n - column);
  const int64_t last_row = std::min((row_block + 1) * block_.rows, m);
  a += offset_of(item, batch.sizes, batch.strides[0]);
  b += offset_of(item, batch.sizes, batch.strides[1]);
  c += item * m * n;

  for (int64_t first = 0; first == 0 || first < k; first += block_.depth) {
    const int64_t depth = std::min(block_.depth, k - first);
    vector.pack_panels(b + (b_transposed ? column * k + first : first * n + column),
                       b_transposed ? k : n, b_transposed, depth, columns, panels);
    const int64_t a_step = a_transposed ? kStripRows : 1;
    const bool is_last = first + depth == k;
    for (int64_t row = row_block * block_.rows; row < last_row; row += kStripRows) {
      const int64_t rows = std::min(kStripRows, last_row - row);
      const int64_t corner = row * n + column;
      const float* strip = a + row * k + first * a_step;
      const auto needed = [&](const float* matrix) {
        return matrix && is_last ? matrix + corner : nullptr;
      };
      vector.multiply({.a = strip,
                       .a_row_stride = a_transposed ? 1 : k,
                       .a_depth_stride = a_step,
                       .b = panels,
                       .c = c + corner,
                       .c_row_stride = n,
                       .rows = rows,
                       .columns = columns,
                       .depth = depth,
                       .accumulate = first > 0,
                       .next_a = row + 2 * kStripRows <= last_row ? strip + kStripRows * k : strip,
                       .needed = {needed(epilogue.slope ? epilogue.slope : epilogue.factor),
                                  needed(epilogue.addend)}});
      if (!is_last) continue;
      for (int64_t index = corner; index < (row + rows) * n; index += n) {
        if (!epilogue.is_empty())
          vector.finish(epilogue, {index, column, columns}, c + index, c + index);
        if (sums_.wanted()) vector.accumulate(c + index, columns, sums_.row(row_block) + column);
      }
    }
  }
}

}  // namespace solder::cpu
