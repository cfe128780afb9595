#pragma once

#include <map>
#include <optional>
#include <string>

#include "solder/ir/model_file.h"
#include "solder/runtime/data.h"
#include "solder/runtime/executor.h"

namespace solder {

/// Two results agree when their largest difference is within `relative·max|expected| + absolute`,
/// and their NaNs and infinities fall in the same places. Integers must be equal.
struct Tolerance {
  double relative = 1e-4;
  double absolute = 1e-6;

  /// For graphs of different precision. In `verify`, the second may then have more state, or scaled
  /// weights, and each gradient or state is measured by the largest of its kind.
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
  /// The files that the graphs were read from. By default that is the one which a graph was loaded
  /// from, if it is unchanged since, and otherwise the graph is saved in memory.
  std::optional<ModelFile> original_file, changed_file;
};

enum class Judge : uint8_t {
  solder,  ///< Where ONNX Runtime cannot.
  onnxruntime,
  reference,  ///< That device, where ONNX Runtime's results differ by what may be rounding.
};
std::string to_string(Judge judge);

struct Verdict {
  enum class Kind : uint8_t { agree, differ, unverified };

  Kind kind = Kind::unverified;
  Difference difference;
  /// Why it is unverified; or if they agree, and Solder judged, why ONNX Runtime did not.
  std::string reason;
  int trials = 0;  ///< The sets of inputs on which they agree.
  Tensors inputs;  ///< Those on which they differ.
  Judge judge = Judge::solder;
  std::string judge_name;  ///< For people, with ONNX Runtime's version.
};
/// One line, such as "verified by ONNX Runtime 1.24.2: largest difference …".
std::string to_string(const Verdict& verdict);

/// Runs both models' files in ONNX Runtime, and what Solder reads in them on `device`, on the same
/// inputs, with several sizes for each dynamic axis that the options leave free. It is unverified
/// if neither can run `original`. It throws if the options do not fit that.
Verdict verify(const Graph& original, const Graph& changed, const std::shared_ptr<Device>& device,
               const VerifyOptions& options = {});

}  // namespace solder
