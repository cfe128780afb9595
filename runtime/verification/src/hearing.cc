#include "hearing.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "noise.h"

namespace solder {
namespace {

/// A few runs may all happen to round well, so a difference that is near their noise gets more.
constexpr int kMostFurtherRuns = 28;
bool is_narrow_miss(const Difference& difference) {
  constexpr double kReach = 4;
  return !difference.agrees() &&
         difference.largest < difference.allowed + kReach * difference.noise;
}

bool has_finite_element(const Tensor& tensor) {
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    if (std::isfinite(tensor.at(i))) return true;
  }
  return false;
}

}  // namespace

Hearing::Hearing(const Graph& original, const Graph& changed, const VerifyOptions& options)
    : original_(original),
      changed_(changed),
      options_(options),
      tolerance_(options.tolerance ? *options.tolerance : Tolerance::of(original, changed)),
      roles_(Roles::of(original, changed)) {}

Finding Hearing::hold(Sides& sides, const Tensors& inputs) const {
  std::optional<NoiseMeter> meter;
  Finding finding{{Verdict::Kind::agree}};
  for (int step = 0; step < options_.steps; ++step) {
    Tensors expected;
    Tensors actual;
    if (const auto failure = failure_of([&] { expected = sides.original.step(step, inputs); }))
      return {.verdict = {.reason = failure->reason},
              .are_inputs_unfit = !failure->is_beyond_reach};
    if (const auto failure = failure_of([&] { actual = sides.changed.step(step, inputs); })) {
      if (failure->is_beyond_reach || (!sides.is_onnxruntime && gains_an_undefined_op()))
        return {{.reason = failure->reason}};
      return {{Verdict::Kind::differ,
               mismatch(original_.outputs()[0].name, "cannot be computed: " + failure->reason)}};
    }
    Difference difference = compare_step(step, expected, actual);
    Noise noise;
    if (!difference.agrees() && tolerance_.allows_noise) {
      failure_of([&] {
        if (!meter) meter.emplace(original_, inputs, options_, sides.is_onnxruntime);
        noise = meter->measure(step);
        difference = compare_step(step, expected, actual, noise);
        for (int run = 0; run < kMostFurtherRuns && is_narrow_miss(difference); ++run) {
          meter->refine(noise);
          difference = compare_step(step, expected, actual, noise);
        }
        if (!difference.agrees() && sides.is_repeatable && options_.steps == 1) {
          add_noise_of(sides.original, inputs, expected, noise);
          difference = compare_step(step, expected, actual, noise);
        }
      });
      finding.needed_noise = true;
    }
    if (!difference.agrees()) return {{Verdict::Kind::differ, difference}};
    if (const std::string* name = find_drowned(expected, actual, noise)) {
      return {
          {.reason = str("the original's own rounding decides output '{}' on these inputs", *name)},
          true};
    }
    if (std::string blindness = find_blindness(expected, actual); !blindness.empty())
      return {{.reason = std::move(blindness)}};
    finding.verdict.difference = worse(finding.verdict.difference, difference);

    Tensors seen;
    if (sides.witness && (failure_of([&] { seen = sides.witness->step(step, inputs); }) ||
                          !compare_step(step, expected, seen).agrees()))
      sides.witness = nullptr;
  }
  return finding;
}

bool Hearing::gains_an_undefined_op() const {
  std::set<std::string> known;
  for (const Node* node : original_.nodes()) known.insert(node->op());
  return std::ranges::any_of(changed_.nodes(), [&](const Node* node) {
    return !node->def() && !known.contains(node->op());
  });
}

// A narrow type loosens the tolerance only of the outputs that it has a part in, which after the
// first step may be any.
Difference Hearing::compare_step(int step, const Tensors& expected, const Tensors& actual,
                                 const Noise& noise) const {
  Difference all = compare(expected, actual, tolerance_, roles_, noise);
  if (step > 0 || !all.agrees() || !tolerance_.allows_noise || tolerance_.across_precisions ||
      tolerance_.relative == Tolerance().relative)
    return all;
  std::array wide = {expected, actual};
  for (const Graph* graph : {&original_, &changed_}) {
    for (const std::string& name : outputs_from_narrow_types(*graph)) {
      for (Tensors& outputs : wide) outputs.erase(name);
    }
  }
  return worse(all, compare(wide[0], wide[1], {}, roles_, noise));
}

// An output that agrees only thanks to so much noise that a wrong one might too. A gradient that is
// all noise, as where its terms cancel, is small beside the others and may pass.
const std::string* Hearing::find_drowned(const Tensors& expected, const Tensors& actual,
                                         const Noise& noise) const {
  constexpr double kMostNoise = 0.1;
  const auto is_gradient = [&](const std::string& name) {
    return roles_.kind_of(name) == Roles::kGradient;
  };
  double largest_gradient = 0;
  for (const auto& [name, tensor] : expected) {
    if (!noise.empty() && is_gradient(name))
      largest_gradient = std::max(largest_gradient, largest_finite(tensor));
  }
  for (const auto& [name, right] : expected) {
    if (!noise.contains(name)) continue;
    const double scale = is_gradient(name) ? largest_gradient : largest_finite(right);
    if (noise.at(name) > kMostNoise * scale &&
        !compare({{name, right}}, {{name, actual.at(name)}}, tolerance_, roles_).agrees())
      return &name;
  }
  return nullptr;
}

// Why outputs that agree show nothing, if they do not.
std::string Hearing::find_blindness(const Tensors& expected, const Tensors& actual) const {
  const auto because = [](const std::string& name, const char* state) {
    return str("output '{}' is {} on these inputs", name, state);
  };
  for (const Graph::Output& output : original_.outputs()) {
    const std::optional<Shape>& shape = output.value->type().shape;
    const auto right = expected.find(output.name);
    if (right != expected.end() && right->second.size() == 0 && !(shape && product(*shape) == 0))
      return because(output.name, "empty");
  }
  for (const auto& [name, right] : expected) {
    if (right.size() == 0 || !is_float(right.dtype())) continue;
    if (!has_finite_element(right)) return because(name, "all NaN or infinite");
    // A gradient may be nothing but the rounding of terms that cancel.
    if (!roles_.backward.contains(name) && tolerance_.allows_noise &&
        largest_finite(right) < tolerance_.absolute &&
        !compare({{"", right}}, {{"", actual.at(name)}}, {0.1, 0}).agrees())
      return because(name, "smaller than the tolerance");
  }
  return expected.empty() ? "the model has no output to compare on these inputs" : "";
}

}  // namespace solder
