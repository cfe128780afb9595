#include "gemm.h"

#include <unistd.h>

namespace solder::cpu {
namespace {

constexpr int64_t kFewRows = 64 * kStripRows;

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

Gemm::Packing Gemm::choose_packing(Right right) const {
  if (p_.a_transposed || element_count(p_.batch.sizes) != 1) return Packing::by_task;
  if (constant_) return is_half(b_.dtype()) ? Packing::by_task : Packing::once;
  if (right == Right::steady) return Packing::ahead;
  return p_.k * p_.n <= l2_floats() * 3 / 5 && p_.m >= 32 * kStripRows ? Packing::each_run
                                                                       : Packing::by_task;
}

Gemm::Blocking Gemm::choose_blocking() const {
  constexpr int64_t kSmallestTask = 1 << 17;  // Multiply-adds.
  const int64_t width = machine_.vector->panel_width;
  const int64_t items = element_count(p_.batch.sizes);
  const auto most_tasks =
      static_cast<int64_t>(std::clamp<double>(p_.flops() / 2 / kSmallestTask, 1, 1e6));
  const int64_t threads = std::min<int64_t>(most_tasks, machine_.threads);
  const auto depth_up_to = [&](int64_t most) { return block_size(p_.k, ceil_div(p_.k, most), 1); };
  const auto columns_within = [&](int64_t floats, int64_t depth) {
    return block_size(p_.n, ceil_div(p_.n, std::max<int64_t>(floats / depth / width, 1) * width),
                      width);
  };
  const auto tasks_of = [&](int64_t depth, int64_t columns, int64_t task_rows, int64_t task_columns,
                            int64_t task_depth) {
    return Blocking{depth,
                    columns,
                    task_rows,
                    task_columns,
                    task_depth,
                    ceil_div(p_.m, task_rows),
                    ceil_div(p_.n, task_columns),
                    std::max<int64_t>(ceil_div(p_.k, task_depth), 1)};
  };
  const int64_t whole_depth = std::max<int64_t>(p_.k, 1);

  // The gradient of a small weight: each task packs and sums its own stretch of a long batch.
  if (p_.a_transposed && p_.m * p_.n <= l2_floats() && p_.k >= 1024 * threads &&
      to_.epilogue.is_empty() && !to_.column_sums) {
    constexpr int64_t kDepth = 128;
    return tasks_of(kDepth, columns_within(l2_floats() / 2, kDepth),
                    block_size(p_.m, 1, kStripRows), block_size(p_.n, 1, width),
                    block_size(p_.k, 4 * threads, kDepth));
  }
  // A strip of a takes up to 18 KiB of the L1 cache. A transposed a is packed one such depth at a
  // time, and less of it if it is as tall as a vocabulary.
  constexpr int64_t kMostPacked = 8 << 20;
  const int64_t depth = depth_up_to(
      p_.a_transposed ? std::clamp<int64_t>(kMostPacked / std::max<int64_t>(p_.m, 1), 128, 384)
                      : 768);
  if (packing_ != Packing::by_task) {
    // With few rows a block of b is soon done with, so the next one shares the cache with it.
    const bool streams = p_.m <= kFewRows;
    const int64_t columns = columns_within(l2_floats() * (streams ? 3 : 6) / 10, depth);
    const int64_t wanted = threads == 1 ? 1 : std::min(most_tasks, threads * (streams ? 8 : 16));
    const int64_t task_columns = block_size(p_.n, wanted, columns);
    const int64_t row_tasks =
        ceil_div(streams ? threads : wanted, std::max<int64_t>(ceil_div(p_.n, task_columns), 1));
    return tasks_of(depth, columns, block_size(p_.m, row_tasks, kStripRows), task_columns,
                    whole_depth);
  }

  // Threads that share columns each pack them, and threads that share rows each read them. Take the
  // split whose busiest thread has the least to do.
  constexpr int64_t kPackCost = 32;  // In multiply-adds for each element.
  constexpr int64_t kReadCost = 8;
  const int64_t fewest_blocks = ceil_div(p_.n, columns_within(l2_floats() * 3 / 5, depth));
  Blocking best{};
  int64_t least = INT64_MAX;
  for (int64_t column_tasks = fewest_blocks; column_tasks < fewest_blocks + threads;
       ++column_tasks) {
    for (int64_t row_tasks = 1; row_tasks <= threads; ++row_tasks) {
      const int64_t columns = block_size(p_.n, column_tasks, width);
      const Blocking b =
          tasks_of(depth, columns, block_size(p_.m, row_tasks, kStripRows), columns, whole_depth);
      const int64_t cost = ceil_div(items * b.row_tasks * b.column_tasks, threads) *
                           (b.task_rows * columns + kPackCost * columns + kReadCost * b.task_rows);
      if (cost >= least) continue;
      least = cost;
      best = b;
    }
  }
  return best;
}

Gemm::Gemm(const Machine& machine, KernelContext& context, const Product& problem, In a, In b,
           const Outlet& to, Right right)
    : machine_(machine),
      p_(problem),
      a_(a),
      b_(b),
      to_(to),
      constant_(ConstantPanels::of(machine, context, problem, b)),
      packing_(choose_packing(right)),
      block_(choose_blocking()),
      sums_(context, to.column_sums, std::max<int64_t>(block_.row_tasks, 1),
            to.column_sums ? p_.n : 0) {
  const int64_t whole = p_.k * round_up(p_.n, machine.vector->panel_width);
  const bool splits_depth = block_.depth_tasks > 1;
  packed_b_floats_ = packing_ == Packing::by_task ? machine.threads * block_.depth * block_.columns
                                                  : (packing_ == Packing::once ? 0 : whole);
  packed_a_floats_ = p_.a_transposed ? round_up(p_.m, kStripRows) * block_.depth *
                                           (splits_depth ? machine.threads : 1)
                                     : 0;
  partial_floats_ = (block_.depth_tasks - 1) * p_.m * p_.n;
  const int64_t floats = packed_b_floats_ + packed_a_floats_ + partial_floats_;
  workspace_ = packing_ == Packing::ahead ? context.scratch<float>(floats)
                                          : context.shared_scratch<float>(floats);
  context.add_flops(p_.flops());
}

void Gemm::prepare() const {
  if (packing_ == Packing::ahead) pack_whole(machine_, p_, b_.dtype(), b_.get(), workspace_.get());
}

void Gemm::operator()() const {
  if (packing_ == Packing::each_run)
    pack_whole(machine_, p_, b_.dtype(), b_.get(), workspace_.get());
  sums_.begin();
  const int64_t tasks = element_count(p_.batch.sizes) * block_.row_tasks * block_.column_tasks;
  if (block_.depth_tasks > 1) {
    machine_.for_tasks(tasks * block_.depth_tasks, [&](int64_t task, int thread) {
      run_task(0, task * block_.task_depth, std::min((task + 1) * block_.task_depth, p_.k), thread);
    });
    const float* partials = workspace_.get() + packed_b_floats_ + packed_a_floats_;
    machine_.for_ranges(p_.m * p_.n, block_.depth_tasks, [&](int64_t begin, int64_t end, int64_t) {
      for (int64_t at = begin; at < partial_floats_; at += p_.m * p_.n)
        machine_.vector->accumulate(partials + at, end - begin, to_.y.get() + begin);
    });
    return;
  }
  const int64_t stretch = p_.a_transposed ? block_.depth : block_.task_depth;
  for (int64_t first = 0; first == 0 || first < p_.k; first += stretch) {
    const int64_t last = std::min(first + stretch, p_.k);
    if (p_.a_transposed) {
      machine_.for_ranges(ceil_div(p_.m, kStripRows), kStripRows * stretch,
                          [&](int64_t begin, int64_t end, int64_t) {
                            pack_transposed(first, last - first, begin * kStripRows,
                                            std::min(end * kStripRows, p_.m) - begin * kStripRows,
                                            workspace_.get() + packed_b_floats_);
                          });
    }
    machine_.for_tasks(tasks,
                       [&](int64_t task, int thread) { run_task(task, first, last, thread); });
  }
  sums_.end(machine_);
}

int64_t Gemm::packed_offset(int64_t first, int64_t column) const {
  return column * p_.k + first * machine_.vector->panel_width;
}

void Gemm::pack_block(int64_t offset, const Block& block, float* packed) const {
  const VectorKernels& vector = *machine_.vector;
  const auto& [first, depth, column, columns] = block;
  if (constant_) {
    const auto* halves = static_cast<const uint16_t*>(constant_->get());
    for (int64_t j = 0; j < columns; j += vector.panel_width)
      vector.widen(b_.dtype(), halves + packed_offset(first, column + j),
                   depth * vector.panel_width, packed + j * depth);
    return;
  }
  const int64_t stride = p_.b_row_stride();
  offset += p_.b_transposed ? column * stride + first : first * stride + column;
  vector.pack(b_.dtype(), b_.get(), offset, stride, p_.b_transposed, depth, columns, packed);
}

// Read in place, each step of a strip would touch another cache line of the same cache set.
void Gemm::pack_transposed(int64_t first, int64_t depth, int64_t row, int64_t rows,
                           float* packed) const {
  constexpr int64_t kAtOnce = 8;
  for (int64_t done = 0; done < depth; done += kAtOnce) {
    machine_.vector->pack_strips(a_.get() + (first + done) * p_.a_row_stride() + row,
                                 p_.a_row_stride(), std::min(kAtOnce, depth - done), rows,
                                 packed + row * block_.depth + done * kStripRows,
                                 block_.depth * kStripRows);
  }
}

void Gemm::run_task(int64_t task, int64_t first, int64_t last, int thread) const {
  const VectorKernels& vector = *machine_.vector;
  const auto& [m, n, k, a_transposed, b_transposed, batch, a_pitch, b_pitch, b_in_panels] = p_;
  const int64_t left = task % block_.column_tasks * block_.task_columns;
  const int64_t right = std::min(left + block_.task_columns, n);
  const int64_t row_task = task / block_.column_tasks % block_.row_tasks;
  const int64_t top = row_task * block_.task_rows;
  const int64_t bottom = std::min(top + block_.task_rows, m);
  const int64_t item = task / block_.column_tasks / block_.row_tasks;
  const float* const a = a_.get() + offset_of(item, batch.sizes, batch.strides[0]);
  const int64_t b_offset = offset_of(item, batch.sizes, batch.strides[1]);
  const auto* const shared =
      packing_ == Packing::once ? static_cast<const float*>(constant_->get()) : workspace_.get();
  const bool splits_depth = block_.depth_tasks > 1;
  float* const packed_a = workspace_.get() + packed_b_floats_ +
                          (splits_depth ? thread * (packed_a_floats_ / machine_.threads) : 0);
  float* c = to_.y.get() + item * m * n;
  if (splits_depth && first > 0)
    c = workspace_.get() + packed_b_floats_ + packed_a_floats_ +
        (first / block_.task_depth - 1) * m * n;
  Epilogue epilogue = addresses_of(to_.epilogue);
  const float* const bias = std::exchange(epilogue.bias, nullptr);

  const auto sweep = [&](const Block& block, const float* panels, const float* next_panels) {
    const bool is_last = block.first + block.depth == k;
    const int64_t strips = ceil_div(bottom - top, kStripRows);
    const int64_t next_step =
        next_panels ? std::min<int64_t>(
                          ceil_div(4 * vector.panel_width * int64_t{sizeof(float)}, strips), 64)
                    : 0;
    const auto* next_b = reinterpret_cast<const char*>(next_panels ? next_panels : panels);
    const int64_t a_stride = a_transposed ? block_.depth : p_.a_row_stride();
    for (int64_t row = top; row < bottom; row += kStripRows) {
      const int64_t rows = std::min(kStripRows, bottom - row);
      const int64_t corner = row * n + block.column;
      const float* strip = (a_transposed ? packed_a : a + block.first) + row * a_stride;
      const auto needed = [&](const float* matrix) {
        return matrix && is_last ? matrix + corner : nullptr;
      };
      vector.multiply(
          {.a = strip,
           .a_row_stride = a_transposed ? 1 : a_stride,
           .a_depth_stride = a_transposed ? kStripRows : 1,
           .b = panels,
           .c = c + corner,
           .c_row_stride = n,
           .rows = rows,
           .columns = block.columns,
           .depth = block.depth,
           .accumulate = block.first > (splits_depth ? first : 0),
           .next_a = row + 2 * kStripRows <= bottom ? strip + kStripRows * a_stride : strip,
           .needed = {needed(epilogue.slope ? epilogue.slope : epilogue.factor),
                      needed(epilogue.addend)},
           .next_b = next_b,
           .next_b_step = next_step,
           .bias = bias ? bias + block.column : nullptr,
           .b_depth = packing_ == Packing::by_task ? block.depth : k});
      next_b += block.depth / 4 * next_step;
      for (int64_t index = corner; is_last && index < (row + rows) * n; index += n) {
        if (!epilogue.is_empty())
          vector.finish(epilogue, {index, block.column, block.columns}, c + index, c + index);
        if (sums_.wanted())
          vector.accumulate(c + index, block.columns, sums_.row(row_task) + block.column);
      }
    }
  };

  for (int64_t from = first; from == first || from < last; from += block_.depth) {
    const int64_t depth = std::min(block_.depth, last - from);
    if (splits_depth) pack_transposed(from, depth, 0, m, packed_a);
    for (int64_t column = left; column < right; column += block_.columns) {
      const Block block{from, depth, column, std::min(block_.columns, right - column)};
      if (packing_ == Packing::by_task) {
        float* const panels = workspace_.get() + thread * block_.depth * block_.columns;
        pack_block(b_offset, block, panels);
        sweep(block, panels, nullptr);
        continue;
      }
      const bool ends_row = column + block.columns == right;
      const int64_t next = ends_row ? packed_offset(from + depth, left)
                                    : packed_offset(from, column + block.columns);
      const bool streams = bottom - top <= kFewRows && !(ends_row && from + depth == last);
      sweep(block, shared + packed_offset(from, column), streams ? shared + next : nullptr);
    }
  }
}

}  // namespace solder::cpu
