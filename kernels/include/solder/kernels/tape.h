#pragma once

#include <functional>

#include "solder/ir/fusion.h"
#include "solder/kernels/access.h"
#include "solder/kernels/filter.h"
#include "solder/kernels/kernel.h"

// A region of a graph as loops, worked out once for the pass that grows it, the generator that
// prints it and the interpreter that runs it.

namespace solder {

/// What is done at each place of a matrix of rows and columns. Floating-point steps compute in
/// float32 and integer ones in int64, and each result is then rounded to its type.
struct Tape {
  static constexpr size_t kNone = SIZE_MAX;
  /// Of a row that a GPU's team keeps in registers, as it must to sum the columns too.
  static constexpr int64_t kLongestHeldRow = 8192;

  /// How often a step's value changes.
  enum class Level : uint8_t { whole, row, element };

  struct Step {
    enum class Kind : uint8_t {
      constant,
      length,     ///< The number of columns.
      faultless,  ///< As the op of that name.
      load,
      filter,    ///< It loads what its filter takes for the result's element at that offset.
      position,  ///< The offset that its access gives.
      keeps,     ///< Whether a dropout keeps the element at that offset.
      /// Of a Quantize, as `ScaleRule::scale` has it. Its operands are the state's scale and newest
      /// amax, the quotient's top and a mask of the bits to keep. Its value is the amax, which a
      /// rehearsal of the tape must have given if the state has none.
      scale,
      map,
      reduce,  ///< Combines its operand along the row.
    };

    Kind kind = Kind::map;
    DType dtype = DType::float32;
    Scalar scalar = Scalar::copy;
    std::vector<size_t> operands;  ///< Earlier steps.
    int64_t bits = 0;              ///< Of a constant: an integer, or the bits of a float32.
    const Value* value = nullptr;  ///< What it loads, or a result of its node.
    Access access;

    DropoutRule dropout;
    std::shared_ptr<const Filter> filter;
    const Value* places = nullptr;  ///< The second operand of a filter that has one.
    Level level = Level::whole;
    int phase = 0;  ///< How many reductions must come before it, one after another.
  };

  struct Store {
    size_t step;
    const Value* value;
    Access access;  ///< If its columns do not move, the step has one value for each row.
  };

  /// A sum down the rows, which is complete only once all of them are done.
  struct Sum {
    enum class Kind : uint8_t { of_columns, of_elements, of_rows };  ///< The last two are scalars.
    enum class Rule : uint8_t {
      add,
      max,      ///< Of terms that are not negative, for a scalar.
      moments,  ///< The columns' means, and then their variances.
    };

    size_t step;
    const Value* value;
    Kind kind;
    int64_t divisor;
    Rule rule = Rule::add;
  };

  /// What is computed more than once, since it is read through a broadcast.
  enum class Repeats : uint8_t { nothing, cheap_steps, costly_steps };

  int64_t rows = 1, columns = 1;
  bool has_fixed_columns = false;
  std::vector<Step> steps;
  std::vector<Store> stores;
  std::vector<Sum> sums;
  Repeats repeats = Repeats::nothing;

  bool has(Step::Kind kind) const;
  bool reduces_rows() const { return has(Step::Kind::reduce); }
  bool sums_columns() const;
  /// That it reads and writes, with each element counted once. Beside tensors, scalars do not
  /// count.
  int64_t bytes() const;
};

/// Some nodes of a graph whose sizes may be symbols.
struct TapeSource {
  std::function<bool(const Node&)> contains;
  /// A value's counterpart with static sizes. By default it has them itself.
  std::function<const Value*(const Value*)> sized = std::identity();
  Shard shard;
};

/// Whether a tape can compute the node.
bool fits_a_tape(const Node& node);
/// Whether a GPU does that in an instruction or two.
bool is_cheap(Scalar scalar);

/// The tapes that together compute `outputs`: one for each number of elements that is stored. Empty
/// if the nodes cannot be computed so, such as when they reduce rows of two lengths.
std::optional<std::vector<Tape>> tapes_for(const TapeSource& source,
                                           const std::vector<const Value*>& outputs);

/// The tapes of a Fusion or of a single node, and the slots of what they load and store.
struct NodeTapes {
  std::vector<Tape> tapes;
  std::unordered_map<const Value*, size_t> inputs, outputs;

  /// They leave out the outputs of a Fusion that nothing reads.
  static std::optional<NodeTapes> of(const KernelContext& context);
};

}  // namespace solder
