#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "solder/ir/op.h"

// Pooling, Resize and their gradients are one thing to a kernel: along each of a few axes, each
// place of the result takes some places of the operand.

namespace solder {

struct FilterAxis {
  struct Tap {
    int64_t index;
    double weight;
  };

  int64_t input = 1;
  Ints starts = {0, 1};  ///< Of each output's taps, and then their end.
  std::vector<Tap> taps = {{0, 1}};

  int64_t output() const { return std::ssize(starts) - 1; }
  std::span<const Tap> taps_of(int64_t place) const {
    return {taps.begin() + starts[place], taps.begin() + starts[place + 1]};
  }
  bool is_identity() const;
};

/// One for each axis of a Resize whose sizes and operands are known. A place outside the input has
/// no taps.
std::vector<FilterAxis> resize_filters(const Signature& resize);

/// From [outer, three inputs, inner] to [outer, three outputs, inner]. Weights multiply.
struct Filter {
  enum class Kind : uint8_t {
    sum,
    max,     ///< NaN wins.
    place,   ///< A MaxPool's index, which counts as if the inner axis came before the three.
    routed,  ///< The sum of those whose such index, in a second operand, is the result's own.
  };

  Kind kind = Kind::sum;
  int64_t outer = 1, inner = 1;
  std::array<FilterAxis, 3> axes;

  /// For one result of a node whose sizes are known. Empty if no filter gives it.
  static std::optional<Filter> of(const OpDef& def, const Signature& call, size_t result = 0);

  int64_t inputs() const { return axes[0].input * axes[1].input * axes[2].input; }
  int64_t outputs() const { return axes[0].output() * axes[1].output() * axes[2].output(); }
  /// How many of its operand's elements it takes.
  int64_t elements_read() const;
};

/// Whether it is a pooling, a Resize or a gradient of those. It filters its first input.
bool is_filter(const Node& node);
/// The slot in which a MaxPoolGrad may have its MaxPool's indices.
inline constexpr size_t kPlacesOfMaxima = 3;

}  // namespace solder
