// A region's interpreter. It takes a tile through all the steps of a tape, and then the next tile.
// Where rows are reduced or summed, a tile is some whole rows.
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "program.h"
#include "tiles.h"

namespace solder::cpu {
namespace {

using Step = Tape::Step;
using Level = Tape::Level;

/// One thread's way through its part.
class Walker {
 public:
  Walker(const Program& program, int64_t part)
      : p_(program), tape_(program.tape), vector_(*program.machine.vector), part_(part) {}

  void run(int64_t begin, int64_t end) {
    for (const size_t n : p_.once) tiles_[n] = compute(n);
    for (int64_t at = begin; at < end; at += p_.by_rows ? rows_ : count_) {
      if (p_.by_rows) {
        row_ = at;
        rows_ = std::min(p_.tile_rows, end - at);
        first_ = row_ * tape_.columns;
        count_ = rows_ * tape_.columns;
      } else {
        first_ = at;
        count_ = std::min(p_.tile_length, end - at);
        for (const int64_t run : p_.long_runs) count_ = std::min(count_, run - at % run);
      }
      for (const Program::Instruction& next : p_.instructions) {
        if (is_as_before(p_.loads[next.steps[0]])) continue;
        tiles_[next.steps.back()] =
            next.chain.empty() ? compute(next.steps[0]) : compute_chain(next);
      }
      finish_tile();
      count_before_ = count_;
    }
  }

 private:
  void* room(int64_t index) const {
    return p_.memory.get() + (part_ * p_.room_count + index) * p_.room_bytes;
  }

  /// Whether a load gives what it gave for the tile before this one.
  bool is_as_before(const Port& load) const {
    return load.same_for > 0 && count_ <= count_before_ && count_before_ % load.period == 0 &&
           (first_ - count_before_) / load.same_for == (first_ + count_ - 1) / load.same_for;
  }

  Stretch stretch(const Port& port, Level level) const {
    if (level == Level::element) return {port.digits, first_, count_};
    return {port.digits, level == Level::row ? row_ : 0, level == Level::row ? rows_ : 1};
  }

  /// A result that is stored as it is goes there straight away.
  void* place_of(size_t n) const {
    if (const size_t store = p_.stored_in[n];
        store != Tape::kNone && tape_.steps[n].level == Level::element) {
      const Port& to = p_.stores[store];
      if (const std::optional<int64_t> start = start_of_run(stretch(to, Level::element)))
        return reinterpret_cast<float*>(to.address()) + *start;
    }
    return room(p_.rooms[n]);
  }

  Tile compute(size_t n) {
    const Step& step = tape_.steps[n];
    const Stretch part = stretch(p_.loads[n], step.level);
    void* const own = room(p_.rooms[n]);
    switch (step.kind) {
      case Step::Kind::load:
        return load_tile(vector_, p_.loads[n].address(), step.dtype, part, own);
      case Step::Kind::position: return position_tile(step.access.offset, part, own);
      case Step::Kind::reduce: return reduce(step, static_cast<float*>(own));
      case Step::Kind::map: break;
      default: return constant(step, own);
    }
    std::array<Tile, Program::kMostOperands> x;
    for (size_t k = 0; k < step.operands.size(); ++k)
      x[k] = step.level == Level::element ? by_element(step.operands[k], static_cast<int64_t>(k))
                                          : tiles_[step.operands[k]];
    return map_tile(vector_, tape_, step, x.data(), part.count, place_of(n));
  }

  Tile constant(const Step& step, void* own) const {
    if (is_held_as_integer(step.dtype)) {
      *static_cast<int64_t*>(own) = step.bits;
    } else if (step.kind == Step::Kind::length) {
      *static_cast<float*>(own) = static_cast<float>(tape_.columns);
    } else {
      *static_cast<float*>(own) = is_float(step.dtype)
                                      ? std::bit_cast<float>(static_cast<uint32_t>(step.bits))
                                      : static_cast<float>(step.bits != 0);
    }
    return {own};
  }

  Tile compute_chain(const Program::Instruction& chain) const {
    std::array<WithScalar, Program::kLongestChain> steps;
    for (size_t k = 0; k < chain.steps.size(); ++k)
      steps[k] = {chain.chain[k], *tiles_[tape_.steps[chain.steps[k]].operands[1]].floats()};
    const Tile x = by_element(tape_.steps[chain.steps[0]].operands[0], 0);
    void* y = place_of(chain.steps.back());
    vector_.with_scalars(std::span(steps).first(chain.steps.size()), x.floats(),
                         x.step == 0 ? 1 : count_, static_cast<float*>(y));
    return {y, x.step};
  }

  bool is_one_number(size_t n) const {
    return tiles_[n].step == 0 || (tape_.steps[n].level == Level::row && rows_ == 1);
  }

  /// A step's value at each element. One for each of several rows is spread out in that room.
  Tile by_element(size_t n, int64_t spare) const {
    const Tile tile = tiles_[n];
    if (tape_.steps[n].level == Level::element) return tile;
    if (is_one_number(n)) return {tile.data};
    for (int64_t row = 0; row < rows_; ++row) {
      if (is_held_as_integer(tape_.steps[n].dtype)) {
        std::fill_n(static_cast<int64_t*>(room(spare)) + row * tape_.columns, tape_.columns,
                    tile.integers()[row]);
      } else {
        std::fill_n(static_cast<float*>(room(spare)) + row * tape_.columns, tape_.columns,
                    tile.floats()[row]);
      }
    }
    return {room(spare), 1};
  }
  const float* in_full(Tile tile, int64_t count) const {
    return tile.step == 1
               ? tile.floats()
               : std::fill_n(static_cast<float*>(room(1)), count, *tile.floats()) - count;
  }

  Tile reduce(const Step& step, float* y) const {
    const float* x = in_full(by_element(step.operands[0], 0), count_);
    for (int64_t row = 0; row < rows_; ++row, x += tape_.columns) {
      if (step.scalar == Scalar::add) {
        y[row] = static_cast<float>(vector_.sum(x, tape_.columns));
      } else if (step.scalar == Scalar::max) {
        y[row] = vector_.greatest(x, tape_.columns);
      } else {
        y[row] = std::accumulate(x, x + tape_.columns, *x,
                                 [](float a, float b) { return a < b || std::isnan(a) ? a : b; });
      }
    }
    return {y, 1};
  }

  void finish_tile() const {
    for (size_t n = 0; n < tape_.stores.size(); ++n) {
      const Tape::Store& store = tape_.stores[n];
      const bool is_full = moves(store.access.columns);
      if (!is_full && !p_.by_rows && first_ > 0) continue;
      store_tile(vector_, is_full ? by_element(store.step, 0) : tiles_[store.step],
                 tape_.steps[store.step].dtype,
                 stretch(p_.stores[n], is_full ? Level::element : Level::row),
                 p_.stores[n].address());
    }
    for (size_t n = 0; n < tape_.sums.size(); ++n) {
      const Tape::Sum& sum = tape_.sums[n];
      const bool of_rows = sum.kind == Tape::Sum::Kind::of_rows;
      const float* x =
          of_rows ? in_full(tiles_[sum.step], rows_) : in_full(by_element(sum.step, 0), count_);
      if (sum.kind != Tape::Sum::Kind::of_columns) {
        p_.sums[n].terms.get()[part_] += vector_.sum(x, of_rows ? rows_ : count_);
        continue;
      }
      const Rows rows{x, rows_, tape_.columns};
      float* const line = p_.sums[n].lines.get() + part_ * tape_.columns;
      if (sum.rule != Tape::Sum::Rule::moments) {
        vector_.add_rows(rows, line);
        continue;
      }
      double& seen = p_.sums[n].terms.get()[part_];
      vector_.merge_moments(rows, static_cast<int64_t>(seen), line,
                            p_.sums[n].squares.get() + part_ * tape_.columns);
      seen += static_cast<double>(rows_);
    }
  }

  const Program& p_;
  const Tape& tape_;
  const VectorKernels& vector_;
  int64_t part_;
  int64_t row_ = 0, rows_ = 1, first_ = 0, count_ = 1;  // The tile.
  int64_t count_before_ = 0;
  std::array<Tile, Program::kMostSteps> tiles_;
};

void finish_moments(const Program& p, const Program::Total& total) {
  const int64_t columns = p.tape.columns;
  const auto rows = static_cast<double>(p.tape.rows);
  for (int64_t column = 0; column < columns; ++column) {
    const auto mean_of = [&](int64_t part) { return total.lines.get()[part * columns + column]; };
    double mean = 0;
    double squares = 0;
    for (int64_t part = 0; part < p.parts; ++part)
      mean += total.terms.get()[part] / rows * mean_of(part);
    for (int64_t part = 0; part < p.parts; ++part)
      squares += total.squares.get()[part * columns + column] +
                 total.terms.get()[part] * std::pow(mean_of(part) - mean, 2);
    write_element(total.result.get(), total.dtype, column, mean);
    write_element(total.result.get(), total.dtype, columns + column, squares / rows);
  }
}

void interpret(const Program& p) {
  const Tape& tape = p.tape;
  const auto width_of = [&](size_t n) {
    return tape.sums[n].kind == Tape::Sum::Kind::of_columns ? tape.columns : 0;
  };
  for (size_t n = 0; n < p.sums.size(); ++n) {
    std::fill_n(p.sums[n].lines.get(), p.parts * width_of(n), 0.0F);
    if (tape.sums[n].rule == Tape::Sum::Rule::moments)
      std::fill_n(p.sums[n].squares.get(), p.parts * tape.columns, 0.0F);
    std::fill_n(p.sums[n].terms.get(), p.parts, 0.0);
  }
  p.machine.for_ranges(
      p.by_rows ? tape.rows : tape.columns, p.by_rows ? tape.columns : 1,
      [&](int64_t begin, int64_t end, int64_t part) { Walker(p, part).run(begin, end); });
  for (size_t n = 0; n < p.sums.size(); ++n) {
    if (tape.sums[n].rule == Tape::Sum::Rule::moments) {
      finish_moments(p, p.sums[n]);
      continue;
    }
    const auto& [result, dtype, lines, squares, terms] = p.sums[n];
    for (int64_t column = 0; column < std::max<int64_t>(width_of(n), 1); ++column) {
      double sum = 0;
      for (int64_t part = 0; part < p.parts; ++part)
        sum += width_of(n) > 0 ? lines.get()[part * tape.columns + column] : terms.get()[part];
      write_element(result.get(), dtype, column, sum / static_cast<double>(tape.sums[n].divisor));
    }
  }
}

Kernel region(const Machine& machine, KernelContext& context) {
  if (starts_with_a_convolution(context.node())) return convolution_with_maps(machine, context);
  const std::optional<NodeTapes> node = NodeTapes::of(context);
  if (!node) return {};
  const Program::Operands operands{
      [&](const Value& x) { return context.input<char>(node->inputs.at(&x)); },
      [&](const Value& y) { return context.output<char>(node->outputs.at(&y)); }};
  std::vector<Kernel> kernels;
  for (const Tape& tape : node->tapes) {
    if (tape.steps.size() > Program::kMostSteps) return {};
    kernels.emplace_back(
        [program = Program(machine, context, operands, tape)] { interpret(program); });
  }
  return in_sequence(std::move(kernels));
}

}  // namespace

void walk(const Program& program, int64_t begin, int64_t end, int64_t part) {
  Walker(program, part).run(begin, end);
}

void add_region_kernel(const Kernels& kernels) {
  for (const char* op : {"Fusion", "Moments"}) kernels.add_for_any_type(op, region);
}

}  // namespace solder::cpu
