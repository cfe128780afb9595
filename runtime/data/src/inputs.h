#pragma once

#include <map>
#include <string>

#include "solder/runtime/data.h"

namespace solder {

/// The sizes of a graph's named axes, as the inputs set them.
class AxisSizes {
 public:
  /// The sizes that free axes get, in turn.
  Ints choices = {2, 5, 3, 7, 4, 6};

  /// Throws if `sizes` do not fit `input`. A name keeps the first size that it is given.
  void bind(const Value& input, const Ints& sizes);
  /// Tells of the first name that was given two sizes. Empty if none was.
  const std::string& conflict() const { return conflict_; }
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
  std::string conflict_;
  int chosen_ = 0;
};

/// Throws, listing the inputs, if there is none of that name.
const Value& input_named(const Graph& graph, std::string_view name);
/// Throws if a tensor fits no input. Returns the sizes that they give to the named axes.
AxisSizes check_inputs(const Graph& graph, const Tensors& inputs);

/// Sizes for each input that `given` lacks and that has no default. Free axes take `choices`.
InputSizes choose_sizes(const Graph& graph, const InputSizes& sizes, const Tensors& given,
                        const Ints& choices);

/// Variations of `usual` in which axes that share a name differ. Inputs in `fixed` stay as they
/// are.
std::vector<InputSizes> unequal_sizes(const Graph& graph, const InputSizes& usual,
                                      const InputSizes& fixed);

}  // namespace solder
