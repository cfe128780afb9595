#pragma once

#include <map>
#include <optional>
#include <string>

#include "solder/runtime/executor.h"

namespace solder {

/// Two results agree when their largest difference is within `relative·max|expected| + absolute`,
/// and their NaNs and infinities fall in the same places. Integers must be equal.
struct Tolerance {
  double relative = 1e-4;
  double absolute = 1e-6;

  /// For graphs of different precision. The second may have more state, or scaled weights. A
  /// gradient or a state may be all rounding noise, so each is measured by the largest of its kind.
  bool across_precisions = false;
  /// Whether `verify` also allows the noise that rounding makes in the original's own results.
  bool allows_noise = false;

  /// `relative` is 2e-2 if either graph has 16-bit values, and 0.25 if it has FP8 products.
  /// The caller's own numbers come first, and then no noise is allowed beyond them.
  static Tolerance of(const Graph& a, const Graph& b, std::optional<double> relative = {},
                      std::optional<double> absolute = {});
};

struct Difference {
  std::string output;
  double largest = 0;  ///< Infinite if they differ in more than their numbers.
  double allowed = 0;
  std::string mismatch;          ///< How so, in that case.
  double relative_l2 = 0;        ///< √(Σ difference² / Σ expected²), over the finite elements.
  double relative_absolute = 0;  ///< Σ |difference| / Σ |expected|.
  double noise = 0;              ///< The part of `allowed` that is for the original's rounding.

  bool agrees() const { return largest <= allowed; }
};
std::string to_string(const Difference& difference);

/// The output that is furthest beyond its tolerance, or if all agree, the one that differs most.
Difference compare(const Tensors& expected, const Tensors& actual, const Tolerance& tolerance = {});

/// Sizes for inputs, by name.
using InputSizes = std::map<std::string, Ints, std::less<>>;

/// Makes those inputs' sizes static, and with them every other axis of the same name.
void pin_shapes(Graph& graph, const InputSizes& sizes);

/// Adds a seeded value for each input that `given` lacks and that has no default. Indices stay
/// within the tables they index. Dynamic axes get small sizes unless `sizes` or `given` set them.
Tensors generate_inputs(const Graph& graph, const InputSizes& sizes = {}, uint64_t seed = 0,
                        Tensors given = {});

struct VerifyOptions {
  Tensors inputs;  ///< The others are generated.
  InputSizes sizes;
  uint64_t seed = 0;
  int steps = 1;  ///< A graph with an optimizer trains for so many steps; each is compared.
  std::optional<Tolerance> tolerance;
};

struct Verdict {
  enum class Kind : uint8_t { agree, differ, unverified };

  Kind kind = Kind::unverified;
  Difference difference;
  std::string reason;  ///< Why it is unverified.
  int trials = 0;      ///< The sets of inputs on which they agree.
  Tensors inputs;      ///< Those on which they differ.
};

/// Runs both graphs on the same inputs and dropout masks, with several sizes for each dynamic axis
/// that the options leave free. It is unverified if the device cannot run `original`, or an op of
/// `changed` that Solder has no definition for. It throws if the options do not fit it.
Verdict verify(const Graph& original, const Graph& changed, const std::shared_ptr<Device>& device,
               const VerifyOptions& options = {});

}  // namespace solder
