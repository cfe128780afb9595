// Choosing the loops of a region. Each output is cut into pieces at the seams of Concats, and the
// pieces of one size share a loop.
#include "solder/kernels/tape.h"

#include <algorithm>
#include <unordered_set>

#include "solder/ir/op_geometry.h"
#include "solder/kernels/layout.h"
#include "tape_writer.h"

namespace solder {
namespace {

using Sum = Tape::Sum;

bool is_single_or_half(DType dtype) { return dtype == DType::float32 || is_half(dtype); }

bool takes_integers(Scalar scalar) {
  using enum Scalar;
  return (is_cheap(scalar) && scalar != is_nan) || scalar == sign;
}

/// Some of an output's elements.
struct Piece {
  const Value* value;
  Access access;  ///< All in its columns.

  int64_t count() const { return count_of(access.columns); }
};

/// All of a value. A Reorder's goes in the order of its operand, which others may share.
Piece whole_of(const TapeSource& source, const Value& value) {
  const Digits axes = axes_of(source, value);
  Digits walk = axes;
  if (const Node* node = value.producer(); node && node->is("Reorder")) {
    const Ints order = permutation(node->attributes(), std::ssize(axes));
    for (size_t axis = 0; axis < axes.size(); ++axis) walk[order[axis]] = axes[axis];
  }
  return {&value, {.columns = merged(walk)}};
}

/// An output that is a sum down the rows.
struct SumDown {
  const Value* value;
  const Node* node;
  ReductionLoop loop;

  Sum::Rule rule() const {
    if (node->is("Quantize")) return Sum::Rule::max;
    return node->is("Moments") ? Sum::Rule::moments : Sum::Rule::add;
  }
  bool has_columns() const { return !loop.access.rows.empty() || rule() == Sum::Rule::moments; }
  /// With its terms down the rows.
  Access matrix() const { return {loop.access.columns, loop.access.rows}; }
};

class LoopFinder {
 public:
  LoopFinder(const TapeSource& source, const std::vector<const Value*>& outputs) : source_(source) {
    for (const Value* output : outputs) survey(*output);
    for (const Value* output : outputs) {
      const Piece all = whole_of(source, *output);
      if (all.count() == 0) continue;
      if (std::optional<SumDown> sum = sum_behind(*output)) {
        sums_.push_back(*std::move(sum));
      } else {
        cut(all, 0);
      }
    }
  }

  std::vector<Tape> tapes() && {
    std::vector<Tape> tapes;
    if (!pieces_.empty() || !sums_.empty()) {
      if (const std::optional<Access> loop = reducing_loop()) tapes.push_back(write(*loop));
    }
    while (!pieces_.empty()) tapes.push_back(write(in_order(pieces_[0].access.columns)));
    return tapes;
  }

 private:
  static Access in_order(const Digits& columns) {
    return {.columns = merged({{count_of(columns), 1, is_fixed(columns)}})};
  }
  static bool is_fixed(const Digits& digits) {
    return std::ranges::all_of(digits, &Digit::is_fixed);
  }
  const Node* producer_of(const Value& value) const {
    return value.producer() && source_.contains(*value.producer()) ? value.producer() : nullptr;
  }

  void survey(const Value& value) {
    const Node* node = producer_of(value);
    if (!node || !seen_.insert(node).second || !node->def()->type_inputs.empty()) return;
    has_concat_ = has_concat_ || node->is("Concat");
    const std::optional<ReductionLoop> loop = ReductionLoop::of(source_, *node);
    if (loop && !loop->goes_down && !loop->access.columns.empty() && !along_rows_)
      along_rows_ = {axes_of(source_, *node->input(0)), loop->access};
    const bool reads_all = node->def()->scalar || node->is("Concat") || node->is("Formula");
    for (const Value* x : std::span(node->inputs()).first(reads_all ? node->inputs().size() : 1))
      survey(*x);
  }

  /// The launch that completes a sum can round it, and no more.
  std::optional<SumDown> sum_behind(const Value& output) const {
    const Node* node = producer_of(output);
    if (node && node->is("Quantize") && output.slot() == 1) {
      const Digits all = merged(axes_of(source_, *node->input(0)));
      return SumDown{&output, node, {.access = {.columns = all}}};
    }
    for (bool may_cast = true; node; node = producer_of(*node->input(0))) {
      const bool rounds = node->is("Cast") && node->input(0)->dtype() == DType::float32 &&
                          is_half(output.dtype()) && std::exchange(may_cast, false);
      if (!rounds && !node->def()->is_view) break;
    }
    const std::optional<ReductionLoop> loop =
        node ? ReductionLoop::of(source_, *node) : std::nullopt;
    if (!loop || !loop->goes_down) return std::nullopt;
    if (count_of(loop->access.columns) == 0) throw NoTape();
    return SumDown{&output, node, *loop};
  }

  void cut(const Piece& piece, int depth) {
    constexpr int kMostCuts = 8;
    try {
      Tape unused;
      if (has_concat_) TapeWriter(source_, unused, true).step_for(*piece.value, piece.access);
      pieces_.push_back(piece);
    } catch (const Seam& seam) {
      if (depth == kMostCuts) throw NoTape();
      const int64_t run = count_of(seam.faster);
      const int64_t period = seam.digit.size * run;
      for (const auto& [first, last] :
           {std::pair<int64_t, int64_t>(0, seam.first), {seam.first, seam.digit.size}}) {
        const Access part{.columns = merged({{piece.count() / period, period, false},
                                             {last - first, run, seam.digit.is_fixed},
                                             {run, 1, is_fixed(seam.faster)}}),
                          .offset = first * run};
        cut({piece.value, within(piece, part)}, depth + 1);
      }
    }
  }

  /// `loop` counts a piece's elements. The result finds them in its value.
  static Access within(const Piece& piece, const Access& loop) {
    std::optional<Access> access = loop.through(piece.access.columns, piece.access.offset);
    if (!access) throw NoTape();
    return *std::move(access);
  }

  /// Over rows and columns in their order. Empty if nothing is reduced.
  std::optional<Access> reducing_loop() const {
    const auto matrix = [](const Digits& rows, const Digits& columns) {
      if (count_of(rows) == 0 || count_of(columns) == 0) throw NoTape();
      return Access{merged({{count_of(rows), count_of(columns), false}}),
                    in_order(columns).columns};
    };
    if (along_rows_) return matrix(along_rows_->second.rows, along_rows_->second.columns);
    for (const SumDown& sum : sums_) {
      if (sum.has_columns()) return matrix(sum.loop.access.columns, sum.loop.access.rows);
    }
    if (sums_.empty()) return std::nullopt;
    return matrix({}, sums_[0].loop.access.columns);
  }

  /// It takes all the sums, and each piece that fits.
  Tape write(const Access& loop) {
    Tape tape{.rows = count_of(loop.rows),
              .columns = count_of(loop.columns),
              .has_fixed_columns = is_fixed(loop.columns)};
    Access by_row = loop;
    for (Digit& digit : by_row.rows) digit.stride = 1;
    for (Digit& digit : by_row.columns) digit.stride = 0;
    TapeWriter writer(source_, tape);
    const bool reduces = !std::exchange(has_written_, true) && (along_rows_ || !sums_.empty());

    std::optional<std::pair<Digits, Access>> order = reduces ? along_rows_ : std::nullopt;
    for (const SumDown& sum : std::exchange(sums_, {})) {
      const Sum::Kind kind = kind_of(sum, tape);
      Access at = kind == Sum::Kind::of_rows ? by_row : loop;
      if (kind == Sum::Kind::of_columns && sum.matrix() != loop) {
        at = sum.matrix();
        if (!order) order = {axes_of(source_, *sum.node->input(0)), at};
      }
      size_t step = writer.step_for(*sum.node->input(0), at);
      if (sum.rule() == Sum::Rule::max) step = writer.map(Scalar::abs, {step});
      const int64_t divisor = sum.node->is("ReduceMean") ? count_of(sum.loop.access.columns) : 1;
      tape.sums.push_back({step, sum.value, kind, divisor, sum.rule()});
    }
    std::erase_if(pieces_, [&](const Piece& piece) {
      const bool is_full = piece.count() == tape.rows * tape.columns;
      if (!is_full && !(reduces && piece.count() == tape.rows)) return false;
      // It is then stored in the order in which the reduction goes, whichever axes that takes.
      const Access at = is_full && order && has_shape(piece, order->first)
                            ? order->second
                            : within(piece, is_full ? loop : by_row);
      tape.stores.push_back({writer.step_for(*piece.value, at), piece.value, at});
      return true;
    });
    return tape;
  }

  static Sum::Kind kind_of(const SumDown& sum, const Tape& tape) {
    const int64_t terms = count_of(sum.loop.access.columns);
    if (!sum.has_columns() && terms == tape.rows) return Sum::Kind::of_rows;
    if (terms * count_of(sum.loop.access.rows) != tape.rows * tape.columns ||
        (sum.has_columns() && terms != tape.rows))
      throw NoTape();
    return sum.has_columns() ? Sum::Kind::of_columns : Sum::Kind::of_elements;
  }

  bool has_shape(const Piece& piece, const Digits& axes) const {
    return piece.count() == count_of(axes) &&
           std::ranges::equal(axes_of(source_, *piece.value), axes, {}, &Digit::size, &Digit::size);
  }

  const TapeSource& source_;
  std::unordered_set<const Node*> seen_;
  bool has_concat_ = false, has_written_ = false;
  std::optional<std::pair<Digits, Access>> along_rows_;  // A reduction's axes, and its loop.
  std::vector<Piece> pieces_;
  std::vector<SumDown> sums_;
};

std::optional<NodeTapes> tapes_of_fusion(const KernelContext& context) {
  const Node& node = context.node();
  const auto [body, parts] = node.attributes().as<Fusion>();
  const SizedBody sized(*body, node.inputs());
  const TapeSource source{[](const Node&) { return true; },
                          [&](const Value* value) { return &sized[*value]; }, context.shard()};
  NodeTapes result;
  for (const Value* input : body->inputs()) result.inputs.emplace(input, result.inputs.size());
  size_t slot = 0;
  for (const int64_t count : parts) {
    std::vector<const Value*> outputs;
    for (const size_t end = slot + count; slot < end; ++slot) {
      if (!node.output(slot) || node.output(slot)->uses().empty()) continue;
      result.outputs[outputs.emplace_back(body->outputs()[slot].value)] = slot;
    }
    std::optional<std::vector<Tape>> tapes = tapes_for(source, outputs);
    if (!tapes) return std::nullopt;
    std::ranges::move(*tapes, std::back_inserter(result.tapes));
  }
  return result;
}

}  // namespace

bool Tape::has(Step::Kind kind) const { return std::ranges::count(steps, kind, &Step::kind) > 0; }

bool Tape::sums_columns() const {
  return std::ranges::count(sums, Sum::Kind::of_columns, &Sum::kind) > 0;
}

int64_t Tape::bytes() const {
  struct Read {
    const Value* value;
    int64_t elements = 0, low = INT64_MAX, high = 0;
  };
  std::vector<Read> reads;
  for (const Step& step : steps) {
    if (step.kind != Step::Kind::load || (step.level == Level::whole && columns > 1)) continue;
    const auto found = std::ranges::find(reads, step.value, &Read::value);
    Read& read = found != reads.end() ? *found : reads.emplace_back(step.value);
    const auto [low, high] = step.access.range();
    read = {step.value, read.elements + step.access.elements(), std::min(read.low, low),
            std::max(read.high, high)};
  }
  int64_t all = 0;
  std::unordered_set<const Value*> filtered;
  for (const Step& step : steps) {
    for (const Value* x : {step.value, step.places}) {
      if (step.filter && x && filtered.insert(x).second)
        all += step.filter->elements_read() * bits(x->dtype()) / 8;
    }
  }
  for (const Read& read : reads)
    all += std::min(read.elements, read.high + 1 - read.low) * bits(read.value->dtype()) / 8;
  for (const Store& store : stores) all += store.access.elements() * bits(store.value->dtype()) / 8;
  return all;
}

bool is_cheap(Scalar scalar) {
  using enum Scalar;
  constexpr Scalar kCheap[] = {copy,  neg,     abs,         relu,          add,
                               sub,   mul,     min,         max,           is_nan,
                               equal, unequal, logical_not, logical_and,   logical_or,
                               less,  greater, where,       less_or_equal, greater_or_equal};
  return std::ranges::count(kCheap, scalar) > 0;
}

bool fits_a_tape(const Node& node) {
  constexpr size_t kMostParts = 8;
  constexpr size_t kMostTerms = 1024;
  const OpDef& def = *node.def();
  if (node.is("Positions") || node.is("Faultless") || node.is("Formula")) return true;
  if (node.is("Dropout") || node.is("Quantize") || node.is("Moments") || is_filter(node))
    return node.input(0) && is_single_or_half(node.input(0)->dtype());
  const auto is_held = [](const Value* x) {
    return !x || is_single_or_half(x->dtype()) ||
           (is_integral(x->dtype()) && x->dtype() != DType::uint64);
  };
  if (!std::ranges::all_of(node.inputs(), is_held) || !node.output() || !is_held(node.output()))
    return false;
  if (node.is("Concat") || node.is("Reorder")) return node.inputs().size() <= kMostParts;
  const bool is_real = node.input(0) && is_float(node.input(0)->dtype());
  if (!def.scalar)
    return is_real && (node.is("Softmax") || node.is("LogSoftmax") || node.is("ReduceSum") ||
                       node.is("ReduceMean") || node.is("ReduceMax") || node.is("ReduceMin"));
  // What an integer cannot hold, and a division by zero, are for kernels that check.
  const DType result = node.output()->dtype();
  if (is_real && is_integral(result) && result != DType::boolean) return false;
  if (result == DType::boolean && def.precision.is_arithmetic) return false;
  return node.inputs().size() <= kMostTerms && (is_real || takes_integers(*def.scalar));
}

std::optional<std::vector<Tape>> tapes_for(const TapeSource& source,
                                           const std::vector<const Value*>& outputs) {
  try {
    return LoopFinder(source, outputs).tapes();
  } catch (const NoTape&) {
    return std::nullopt;
  }
}

std::optional<NodeTapes> NodeTapes::of(const KernelContext& context) {
  const Node& node = context.node();
  if (node.is("Fusion")) return tapes_of_fusion(context);
  if (!fits_a_tape(node)) return std::nullopt;
  NodeTapes result;
  std::vector<const Value*> outputs;
  for (size_t slot = 0; slot < node.inputs().size(); ++slot) result.inputs[node.input(slot)] = slot;
  for (const Value* output : node.outputs()) {
    if (output) result.outputs[outputs.emplace_back(output)] = output->slot();
  }
  std::optional<std::vector<Tape>> tapes = tapes_for(
      {.contains = [&](const Node& other) { return &other == &node; }, .shard = context.shard()},
      outputs);
  if (!tapes) return std::nullopt;
  result.tapes = *std::move(tapes);
  return result;
}

}  // namespace solder
