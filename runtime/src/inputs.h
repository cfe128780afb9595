#pragma once

#include <map>
#include <string>

#include "solder/runtime/verify.h"

namespace solder {

/// The sizes of a graph's named axes, as the inputs set them.
class AxisSizes {
 public:
  /// The sizes that free axes get, in turn.
  Ints choices = {2, 5, 3, 7, 4, 6};

  /// Throws if `sizes` do not fit `input`, or an earlier input.
  void bind(const Value& input, const Ints& sizes);
  /// Sizes for `input`. Each dynamic axis that is still free gets a small size of its own.
  Ints choose(const Value& input);
  /// The size of an axis that is static or has a name. `input` is for messages.
  int64_t choose(const Dim& dim, const Value& input);
  /// Binds a named axis unless it is bound, and returns its size.
  int64_t prefer(const Dim& dim, int64_t size, const Value& input);
  /// The shape, with the sizes that are bound so far.
  std::optional<Shape> pinned(const Type& type) const;

 private:
  std::map<std::string, std::pair<int64_t, std::string>> named_;  // With the input that set it.
  int chosen_ = 0;
};

/// Throws, listing the inputs, if there is none of that name.
const Value& input_named(const Graph& graph, std::string_view name);
/// Throws if a tensor fits no input. Returns the sizes that they give to the named axes.
AxisSizes check_inputs(const Graph& graph, const Tensors& inputs);

/// Sizes for each input that `given` lacks and that has no default. Free axes take `choices`.
InputSizes choose_sizes(const Graph& graph, const InputSizes& sizes, const Tensors& given,
                        const Ints& choices);

/// What integers that index no table are made up of.
enum class Integers : uint8_t {
  bits,       ///< 0 and 1, and a flag, which is alone in its row, is 1.
  digits,     ///< Of either sign.
  flags_off,  ///< As `bits`, but a flag is 0.
};
/// Whether that choice makes any input other than `bits` does.
bool changes_any(Integers integers, const Graph& graph, const InputSizes& sizes);
/// Adds a value for each of `sizes`.
Tensors make_up_inputs(const Graph& graph, const InputSizes& sizes, uint64_t seed, Tensors given,
                       Integers integers = Integers::bits);

}  // namespace solder
