#include "tape_writer.h"

#include <algorithm>
#include <bit>

#include "solder/ir/channels.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"
#include "solder/ir/quantizing.h"
#include "solder/ir/scaling.h"
#include "solder/kernels/views.h"

namespace solder {
namespace {

Ints sizes_in(const TapeSource& source, const Value& value) {
  const Type& type = source.sized(&value)->type();
  if (!type.is_static()) throw NoTape();
  return type.sizes();
}

Values sized_inputs(const TapeSource& source, const Node& node) {
  Values inputs;
  for (const Value* x : node.inputs())
    inputs.push_back(x ? const_cast<Value*>(source.sized(x)) : nullptr);
  return inputs;
}

bool is_softmax(const Node& node) { return node.is("Softmax") || node.is("LogSoftmax"); }
bool adds_up(const Node& node) { return node.is("ReduceSum") || node.is("ReduceMean"); }

bool has_gaps(const Digits& digits) { return std::ranges::count(digits, 0, &Digit::stride) > 0; }

}  // namespace

Digits axes_of(const TapeSource& source, const Value& value) {
  const Ints sizes = sizes_in(source, value);
  const Ints strides = dense_strides(sizes);
  const std::optional<Shape>& declared = value.type().shape;
  Digits axes;
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    axes.push_back({sizes[axis], strides[axis], declared && (*declared)[axis].is_static()});
  return axes;
}

std::optional<ReductionLoop> ReductionLoop::of(const TapeSource& source, const Node& node) {
  if (!is_softmax(node) && !node.is("Moments") && node.def()->kind != OpKind::reduction)
    return std::nullopt;
  const Digits axes = axes_of(source, *node.input(0));
  Slots goes(axes.size());
  if (is_softmax(node)) {
    goes[wrap_axis(node.attributes().as<attr::Axis>().axis, std::ssize(axes))] = true;
  } else if (node.is("Moments")) {
    for (const int64_t axis : node.attributes().as<Moments>().axes) goes[axis] = true;
  } else if (const auto found = reduced_axes({sized_inputs(source, node), node.attributes()})) {
    goes = *found;
  } else {
    throw NoTape();
  }
  ReductionLoop loop{.kept = axes, .goes_down = adds_up(node) && !goes.empty() && goes[0]};
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    if (goes[axis] && axes[axis].size != 1 && count_of(loop.access.rows) != 1)
      loop.goes_down = false;
    (goes[axis] ? loop.access.columns : loop.access.rows).push_back(axes[axis]);
  }
  int64_t span = 1;
  for (size_t axis = axes.size(); axis-- > 0;)
    loop.kept[axis].stride = goes[axis] ? 0 : std::exchange(span, span * axes[axis].size);
  loop.access = {merged(loop.access.rows), merged(loop.access.columns)};
  loop.goes_down = node.is("Moments") || ((loop.goes_down || node.attributes().has(kSumsDown)) &&
                                          !loop.access.columns.empty());
  return loop;
}

size_t TapeWriter::step_for(const Value& value, const Access& at) {
  if (const auto found = values_.find({&value, at}); found != values_.end()) return found->second;
  const Node* node = value.producer();
  const Tensor* known = value.constant();
  size_t step = 0;
  if (node && source_.contains(*node)) {
    step = compute(*node, value, at);
  } else if (known && known->size() == 1) {
    step = constant(*known);
  } else {
    step = add({.kind = Step::Kind::load, .dtype = value.dtype(), .value = &value, .access = at});
  }
  return values_[{&value, at}] = step;
}

size_t TapeWriter::compute(const Node& node, const Value& result, const Access& at) {
  if (node.def()->is_view) return step_for(*node.input(0), at);
  if (is_strided_view(node)) return view(node, result, at);
  if (!fits_a_tape(node)) throw NoTape();
  if (node.def()->scalar) return element_wise(node, at);
  if (const std::optional<ReductionLoop> loop = ReductionLoop::of(source_, node)) {
    if (only_looks_) return add({.kind = Step::Kind::constant});
    return is_softmax(node) ? softmax(node, *loop, at) : reduction(node, *loop, at);
  }
  if (node.is("Concat")) return part_of_concat(node, at);
  if (node.is("Reorder")) return reordered(node, at);
  if (is_filter(node)) return filtered(node, result, at);
  if (node.is("Formula")) return formula(node, result, at);
  if (node.is("Dropout")) return dropout(node, result, at);
  if (node.is("Quantize")) return codes(node, at);
  if (node.is("Positions"))
    return add({.kind = Step::Kind::position, .dtype = DType::int64, .access = at});
  return add({.kind = Step::Kind::faultless, .dtype = DType::boolean});
}

size_t TapeWriter::constant(const Tensor& tensor) {
  const int64_t bits = is_float(tensor.dtype())
                           ? std::bit_cast<uint32_t>(static_cast<float>(tensor.at(0)))
                           : tensor.int_at(0);
  return add({.kind = Step::Kind::constant, .dtype = tensor.dtype(), .bits = bits});
}

size_t TapeWriter::view(const Node& node, const Value& result, const Access& at) {
  const Value& x = *node.input(0);
  sizes_in(source_, result);
  const Values inputs = sized_inputs(source_, node);
  const Signature call{inputs, node.attributes(), node.outputs().size()};
  const View view =
      views_after(*node.def(), call, {dense_strides(sizes_in(source_, x))})[result.slot()];
  return step_for(x, moved(at, result, view.strides, view.offset));
}

size_t TapeWriter::reordered(const Node& node, const Access& at) {
  const Ints dense = dense_strides(sizes_in(source_, *node.input(0)));
  Ints strides = permutation(node.attributes(), std::ssize(dense));
  for (int64_t& axis : strides) axis = dense[axis];
  return step_for(*node.input(0), moved(at, *node.output(), strides));
}

size_t TapeWriter::filtered(const Node& node, const Value& result, const Access& at) {
  sizes_in(source_, result);
  const Values inputs = sized_inputs(source_, node);
  std::optional<Filter> filter =
      Filter::of(*node.def(), {inputs, node.attributes()}, result.slot());
  if (!filter) throw NoTape();
  const Filter::Kind kind = filter->kind;
  const size_t step = add(
      {.kind = Step::Kind::filter,
       .dtype = kind == Filter::Kind::place ? DType::int64 : DType::float32,
       .bits = std::ssize(tape_.steps),  // No two are one step.
       .value = in_memory(node.input(0)),
       .access = at,
       .filter = std::make_shared<Filter>(*std::move(filter)),
       .places = kind == Filter::Kind::routed ? in_memory(node.input(kPlacesOfMaxima)) : nullptr});
  note_repeats(Scalar::exp, step, at);
  return map(Scalar::copy, {step}, result.dtype());
}

/// What holds an operand's elements in their order, for a step that reads many of them.
const Value* TapeWriter::in_memory(const Value* operand) const {
  const Node* node = operand->producer();
  if (operand->constant() && operand->constant()->size() == 1) throw NoTape();
  if (!node || !source_.contains(*node)) return operand;
  const bool widens =
      node->is("Cast") && operand->dtype() == DType::float32 && is_half(node->input(0)->dtype());
  if (!node->def()->is_view && !widens) throw NoTape();
  return in_memory(node->input(0));
}

size_t TapeWriter::part_of_concat(const Node& node, const Access& at) {
  const Value& whole = *node.output();
  Ints unit(sizes_in(source_, whole).size());
  const int64_t axis = wrap_axis(node.attributes().as<attr::Axis>().axis, std::ssize(unit));
  unit[axis] = 1;
  const Access index = moved(at, whole, unit);
  const auto [low, high] = index.range();
  int64_t end = 0;
  for (const Value* part : node.inputs()) {
    const Ints sizes = sizes_in(source_, *part);
    const int64_t start = std::exchange(end, end + sizes[axis]);
    if (low >= end) continue;
    if (high >= end) break;
    const Ints strides = dense_strides(sizes);
    return step_for(*part, moved(at, whole, strides, -start * strides[axis]));
  }
  const auto longest = std::ranges::max_element(index.columns, {}, &Digit::stride);
  if (!only_looks_ || longest == index.columns.end() || longest->stride <= 0) throw NoTape();
  const int64_t room = end - 1 - (high - (longest->size - 1) * longest->stride);
  throw Seam{*longest, Digits(longest + 1, index.columns.end()),
             std::clamp<int64_t>(room / longest->stride + 1, 1, longest->size - 1)};
}

size_t TapeWriter::element_wise(const Node& node, const Access& at) {
  std::vector<size_t> x;
  for (const Value* operand : node.inputs()) x.push_back(broadcast(*operand, *node.output(), at));
  const size_t step = apply(node, std::move(x));
  note_repeats(node.def()->scalar.value_or(Scalar::copy), step, at);
  return step;
}

size_t TapeWriter::formula(const Node& node, const Value& result, const Access& at) {
  const Graph& body = *node.attributes().as<Formula>().body;
  std::unordered_map<const Value*, size_t> steps;
  for (size_t k = 0; k < node.inputs().size(); ++k)
    steps[body.inputs()[k]] = broadcast(*node.input(k), result, at);
  for (const Node* part : body.nodes()) {
    std::vector<size_t> x;
    for (const Value* operand : part->inputs())
      x.push_back(operand->constant() ? constant(*operand->constant()) : steps.at(operand));
    steps[part->output()] = apply(*part, std::move(x));
  }
  for (const Value* y : node.outputs()) {
    if (y) values_[{y, at}] = steps.at(body.outputs()[y->slot()].value);
  }
  const size_t step = values_.at({&result, at});
  note_repeats(Scalar::exp, step, at);
  return step;
}

size_t TapeWriter::apply(const Node& node, std::vector<size_t> x) {
  const Scalar scalar = node.def()->scalar.value_or(Scalar::copy);
  const DType dtype = node.output()->dtype();
  const bool is_variadic = node.def()->inputs.back().ends_with("...");
  const std::optional<double> power = scalar == Scalar::pow ? node.input(1)->scalar() : 0;
  size_t step = x[0];
  if (is_variadic) {
    for (size_t k = 1; k < x.size(); ++k)
      step = map(scalar, {step, x[k]}, is_half(dtype) ? DType::float32 : dtype);
  } else if (power == 2 || power == 3) {
    step = map(Scalar::mul, {step, power == 2 ? step : map(Scalar::mul, {step, step})});
  } else {
    if (scalar == Scalar::pow) x[1] = map(Scalar::copy, {x[1]});
    step = map(scalar, x, dtype);
  }
  return map(Scalar::copy, {step}, dtype);
}

size_t TapeWriter::dropout(const Node& node, const Value& result, const Access& at) {
  const Values inputs = sized_inputs(source_, node);
  const DropoutRule rule = dropout_rule({inputs, node.attributes()}, source_.shard);
  const bool is_idle = rule.threshold == 0 && rule.scale == 1;
  const size_t keeps = is_idle ? constant(Tensor::scalar(DType::boolean, 1))
                               : add({.kind = Step::Kind::keeps,
                                      .dtype = DType::boolean,
                                      .value = node.output(node.output() ? 0 : 1),
                                      .access = at,
                                      .dropout = rule});
  if (!is_idle) note_repeats(Scalar::exp, keeps, at);
  if (result.slot() == 1) return keeps;
  const size_t x = step_for(*node.input(0), at);
  if (is_idle) return x;
  const size_t factor =
      map(Scalar::where, {keeps, constant(Tensor::scalar(DType::float32, rule.scale)),
                          constant(Tensor::scalar(DType::float32, 0))});
  return map(Scalar::mul, {x, factor}, result.dtype());
}

/// No step reads them, so they are rounded only as they are stored.
size_t TapeWriter::codes(const Node& quantize, const Access& at) {
  const Value& state = *quantize.input(1);
  if (state.producer() && source_.contains(*state.producer())) throw NoTape();
  const ScaleRule rule = scale_rule(quantize);
  const size_t scale = add({.kind = Step::Kind::scale,
                            .operands = {step_for(state, {.offset = Scaling::kScale}),
                                         step_for(state, {.offset = Scaling::kHistory}),
                                         constant(Tensor::scalar(DType::float32, rule.top())),
                                         constant(Tensor::scalar(DType::uint32, rule.kept_bits()))},
                            .value = quantize.output(1)});
  const size_t step = map(Scalar::mul, {step_for(*quantize.input(0), at), scale});
  note_repeats(Scalar::exp, step, at);
  return step;
}

size_t TapeWriter::reduction(const Node& node, const ReductionLoop& loop, const Access& at) {
  const Value& x = *node.input(0);
  if (loop.goes_down) throw NoTape();
  if (loop.access.columns.empty()) return step_for(x, at);
  require_own_row(loop, at);
  const Scalar extremum = node.is("ReduceMax") ? Scalar::max : Scalar::min;
  size_t step = reduce(adds_up(node) ? Scalar::add : extremum, step_for(x, loop.access));
  if (node.is("ReduceMean")) step = map(Scalar::div, {step, add({.kind = Step::Kind::length})});
  return map(Scalar::copy, {step}, x.dtype());
}

size_t TapeWriter::softmax(const Node& node, const ReductionLoop& loop, const Access& at) {
  const Value& x = *node.input(0);
  const bool is_single = loop.access.columns.empty();
  if (!is_single) require_own_row(loop, at.through(loop.kept).value_or(at));
  const auto along_row = [&](Scalar scalar, size_t step) {
    return is_single ? step : reduce(scalar, step);
  };
  const size_t each = step_for(x, is_single ? at : loop.access);
  const size_t top = along_row(Scalar::max, each);
  const size_t sum = along_row(Scalar::add, map(Scalar::exp, {map(Scalar::sub, {each, top})}));
  const size_t shifted = map(Scalar::sub, {step_for(x, at), top});
  return node.is("Softmax") ? map(Scalar::div, {map(Scalar::exp, {shifted}), sum}, x.dtype())
                            : map(Scalar::sub, {shifted, map(Scalar::log, {sum})}, x.dtype());
}

size_t TapeWriter::broadcast(const Value& operand, const Value& result, const Access& at) {
  const Ints own = sizes_in(source_, operand);
  const Ints all = sizes_in(source_, result);
  if (element_count(own) == element_count(all)) return step_for(operand, at);
  return step_for(operand, moved(at, result, broadcast_strides(own, all)));
}

Access TapeWriter::moved(const Access& at, const Value& value, const Ints& strides,
                         int64_t start) const {
  Digits axes = axes_of(source_, value);
  for (size_t axis = 0; axis < axes.size(); ++axis) axes[axis].stride = strides[axis];
  std::optional<Access> result = at.through(axes, start);
  if (!result) throw NoTape();
  return *std::move(result);
}

/// A row of the tape has the reduction of that very row at hand, and no other.
void TapeWriter::require_own_row(const ReductionLoop& loop, const Access& in_result) const {
  const Access own{merged({{tape_.rows, 1}}), merged({{tape_.columns, 0}})};
  if (count_of(loop.access.rows) != tape_.rows || count_of(loop.access.columns) != tape_.columns ||
      in_result != own)
    throw NoTape();
}

void TapeWriter::note_repeats(Scalar scalar, size_t step, const Access& at) {
  const Tape::Level level = tape_.steps[step].level;
  if (level == Tape::Level::whole ||
      !(has_gaps(at.rows) || (level == Tape::Level::element && has_gaps(at.columns))))
    return;
  if (!is_cheap(scalar)) tape_.repeats = Tape::Repeats::costly_steps;
  if (tape_.repeats == Tape::Repeats::nothing) tape_.repeats = Tape::Repeats::cheap_steps;
}

size_t TapeWriter::map(Scalar scalar, std::vector<size_t> operands, DType dtype) {
  if (scalar == Scalar::copy) {
    // A narrow float that is widened and narrowed again is the same.
    const Step& x = tape_.steps[operands[0]];
    const bool widens = x.kind == Step::Kind::map && x.scalar == Scalar::copy &&
                        x.dtype == DType::float32 && is_half(dtype);
    if (x.dtype == dtype) return operands[0];
    if (widens && tape_.steps[x.operands[0]].dtype == dtype) return x.operands[0];
  }
  return add({.dtype = dtype, .scalar = scalar, .operands = std::move(operands)});
}

size_t TapeWriter::reduce(Scalar scalar, size_t operand) {
  return add({.kind = Step::Kind::reduce, .scalar = scalar, .operands = {operand}});
}

size_t TapeWriter::add(Step step) {
  using Level = Tape::Level;
  constexpr size_t kMostSteps = 4096;
  const auto [found, is_new] = steps_.try_emplace(
      {step.kind, step.dtype, step.scalar, step.operands, step.bits, step.value, step.access},
      tape_.steps.size());
  if (!is_new) return found->second;
  if (tape_.steps.size() == kMostSteps) throw NoTape();
  if (moves(step.access.rows)) step.level = Level::row;
  if (moves(step.access.columns)) step.level = Level::element;
  for (const size_t operand : step.operands) {
    const Step& x = tape_.steps[operand];
    if (step.level == Level::whole || x.level == Level::element) step.level = x.level;
    step.phase = std::max(step.phase, x.phase);
  }
  if (step.kind == Step::Kind::reduce) {
    step.level = Level::row;
    ++step.phase;
  }
  tape_.steps.push_back(std::move(step));
  return found->second;
}

}  // namespace solder
