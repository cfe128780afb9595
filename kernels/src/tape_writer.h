// Turning nodes into steps, from a result back to what is loaded.
#pragma once

#include <map>

#include "solder/kernels/tape.h"

namespace solder {

/// Thrown where no tape can do what is asked.
struct NoTape {};

/// Thrown where a loop runs from one part of a Concat into the next: at place `first` of a digit of
/// its columns, after which come those in `faster`.
struct Seam {
  Digit digit;
  Digits faster;
  int64_t first;
};

/// The loop in which a reduction, or a softmax, goes through its operand.
struct ReductionLoop {
  Access access;   ///< The rows are the axes that stay, and the columns those that go.
  Digits kept;     ///< The operand's axes, with the strides of the result.
  bool goes_down;  ///< It is a sum whose tape has what stays for its columns.

  /// Empty unless the node is one.
  static std::optional<ReductionLoop> of(const TapeSource& source, const Node& node);
};

/// A value's axes, with dense strides.
Digits axes_of(const TapeSource& source, const Value& value);

class TapeWriter {
 public:
  /// With `only_looks`, it does not go behind reductions, and its steps mean nothing.
  TapeWriter(const TapeSource& source, Tape& tape, bool only_looks = false)
      : source_(source), tape_(tape), only_looks_(only_looks) {}

  /// The step that gives a value's element at `at`.
  size_t step_for(const Value& value, const Access& at);
  size_t map(Scalar scalar, std::vector<size_t> operands, DType dtype = DType::float32);

 private:
  using Step = Tape::Step;

  size_t compute(const Node& node, const Value& result, const Access& at);
  size_t constant(const Tensor& tensor);
  size_t view(const Node& node, const Value& result, const Access& at);
  size_t reordered(const Node& node, const Access& at);
  size_t filtered(const Node& node, const Value& result, const Access& at);
  const Value* in_memory(const Value* operand) const;
  size_t part_of_concat(const Node& node, const Access& at);
  size_t element_wise(const Node& node, const Access& at);
  size_t formula(const Node& node, const Value& result, const Access& at);
  size_t apply(const Node& node, std::vector<size_t> x);
  size_t dropout(const Node& node, const Value& result, const Access& at);
  size_t codes(const Node& quantize, const Access& at);
  size_t reduction(const Node& node, const ReductionLoop& loop, const Access& at);
  size_t softmax(const Node& node, const ReductionLoop& loop, const Access& at);

  size_t broadcast(const Value& operand, const Value& result, const Access& at);
  Access moved(const Access& at, const Value& value, const Ints& strides, int64_t start = 0) const;
  void require_own_row(const ReductionLoop& loop, const Access& in_result) const;
  void note_repeats(Scalar scalar, size_t step, const Access& at);
  size_t reduce(Scalar scalar, size_t operand);
  size_t add(Step step);

  using Key =
      std::tuple<Step::Kind, DType, Scalar, std::vector<size_t>, int64_t, const Value*, Access>;

  const TapeSource& source_;
  Tape& tape_;
  bool only_looks_;
  std::map<std::pair<const Value*, Access>, size_t> values_;
  std::map<Key, size_t> steps_;
};

}  // namespace solder
