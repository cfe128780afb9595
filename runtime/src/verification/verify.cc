#include "solder/runtime/verify.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "inputs.h"
#include "pool.h"
#include "solder/passes/training.h"
#include "verification/noise.h"

namespace solder {
namespace {

struct Failure {
  std::string reason;
  bool is_for_memory = false;
};

/// Runs `action`, and returns why the model made it fail, if it did.
template <class Action>
std::optional<Failure> failure_of(Action action) {
  try {
    action();
    return std::nullopt;
  } catch (const DeviceFailure&) {
    throw;
  } catch (const Pool::Exhausted& error) {
    return Failure{error.what(), true};
  } catch (const Error& error) {
    return Failure{error.what()};
  }
}

/// Why an output that agrees shows nothing, or null.
const char* blindness_of(const Graph::Output& output, const Tensor& expected, const Tensor& actual,
                         const Tolerance& tolerance) {
  const std::optional<Shape>& shape = output.value->type().shape;
  if (expected.size() == 0) return shape && product(*shape) == 0 ? nullptr : "empty";
  if (!is_float(expected.dtype())) return nullptr;
  int64_t first = 0;
  while (first < expected.size() && !std::isfinite(expected.at(first))) ++first;
  if (first == expected.size()) return "all NaN or infinite";
  // A gradient may be nothing but the rounding of terms that cancel.
  const bool is_training = output.name.ends_with(".grad") || output.name.ends_with(".next");
  const bool hides = !is_training && tolerance.allows_noise &&
                     largest_finite(expected) < tolerance.absolute &&
                     !compare({{"", expected}}, {{"", actual}}, {0.1, 0}).agrees();
  return hides ? "smaller than the tolerance" : nullptr;
}

/// A few runs may all happen to round well, so a difference that is near their noise gets more.
constexpr int kMostFurtherRuns = 28;
bool is_narrow_miss(const Difference& difference) {
  constexpr double kReach = 4;
  return !difference.agrees() &&
         difference.largest < difference.allowed + kReach * difference.noise;
}

/// As when a user's rule ends in another runtime's op.
bool gains_an_undefined_op(const Graph& original, const Graph& changed) {
  std::set<std::string> known;
  for (const Node* node : original.nodes()) known.insert(node->op());
  return std::ranges::any_of(changed.nodes(), [&](const Node* node) {
    return !node->def() && !known.contains(node->op());
  });
}

/// Runs the two graphs on one set of inputs after another.
class Trials {
 public:
  Trials(const Graph& original, const Graph& changed, std::shared_ptr<Device> device,
         const VerifyOptions& options)
      : original_(original),
        changed_(changed),
        device_(std::move(device)),
        options_(options),
        tolerance_(options.tolerance ? *options.tolerance : Tolerance::of(original, changed)),
        settings_{.seed = options.seed,
                  .carry_state = true,
                  .memory_limit_bytes = device_->name() == "cuda" ? 0 : limits::memory() / 3,
                  .most_trips = limits::kTripsWhileVerifying} {}

  /// Free axes take `choices`. Does nothing if that was tried, or the graphs are known to differ.
  void run(const Ints& choices, Integers integers = Integers::bits) {
    if (verdict_.kind == Verdict::Kind::differ) return;
    // Between precisions the tolerance bounds a loss of accuracy, which grows with each sample.
    if (tolerance_.across_precisions && verdict_.trials > 0) return;
    Tensors inputs;
    bool is_new = false;
    const uint64_t seed = options_.seed + tried_.size();
    const auto unfit = failure_of([&] {
      const InputSizes sizes = choose_sizes(original_, options_.sizes, options_.inputs, choices);
      is_new = integers == Integers::bits ? tried_.insert(sizes).second
                                          : changes_any(integers, original_, sizes);
      if (is_new) inputs = make_up_inputs(original_, sizes, seed, options_.inputs, integers);
    });
    if (unfit) return take({.reason = unfit->reason});
    if (!is_new) return;
    Verdict verdict = judge(inputs);
    if (verdict.kind == Verdict::Kind::differ) verdict.inputs = std::move(inputs);
    // Otherwise both are as good as new, and keep the weights that they have packed.
    if (verdict.kind != Verdict::Kind::agree || !state_of(changed_).empty()) {
      first_.reset();
      second_.reset();
    }
    take(std::move(verdict));
  }
  Verdict verdict() const {
    const bool is_in_doubt = verdict_.kind != Verdict::Kind::differ && !doubt_.empty();
    return is_in_doubt ? Verdict{.reason = doubt_} : verdict_;
  }
  bool has_shown_nothing() const { return verdict_.trials == 0 && doubt_.empty(); }

 private:
  void take(Verdict verdict) {
    verdict.trials = verdict_.trials + (verdict.kind == Verdict::Kind::agree ? 1 : 0);
    if (verdict.kind == Verdict::Kind::agree)
      verdict.difference = worse(verdict_.difference, verdict.difference);
    if (verdict.kind != Verdict::Kind::unverified ||
        (verdict.trials == 0 && verdict_.reason.empty()))
      verdict_ = std::move(verdict);
  }

  Verdict judge(const Tensors& inputs) {
    std::optional<NoiseMeter> meter;
    Verdict verdict{Verdict::Kind::agree};
    for (int step = 0; step < options_.steps; ++step) {
      Tensors expected;
      Tensors actual;
      const auto advance = [&](std::optional<Executor>& executor, const Graph& graph,
                               Tensors& out) {
        return failure_of([&] {
          if (!executor) executor.emplace(graph, device_, settings_);
          if (step == 0) executor->set_inputs(inputs);
          executor->step();
          out = executor->outputs();
        });
      };
      if (const auto failure = advance(first_, original_, expected))
        return {.reason = failure->reason};
      if (const auto failure = advance(second_, changed_, actual)) {
        if (gains_an_undefined_op(original_, changed_) || failure->is_for_memory)
          return {.reason = failure->reason};
        return {Verdict::Kind::differ,
                mismatch(original_.outputs()[0].name, "cannot be computed: " + failure->reason)};
      }
      Difference difference = compare_step(step, expected, actual, {});
      Noise noise;
      if (!difference.agrees() && tolerance_.allows_noise) {
        failure_of([&] {
          if (!meter) meter.emplace(original_, inputs, settings_);
          noise = meter->measure(step, expected);
          difference = compare_step(step, expected, actual, noise);
          for (int run = 0; run < kMostFurtherRuns && is_narrow_miss(difference); ++run) {
            meter->refine(noise, expected);
            difference = compare_step(step, expected, actual, noise);
          }
        });
      }
      if (!difference.agrees()) return {Verdict::Kind::differ, difference};
      if (const std::string* name = find_drowned(expected, actual, noise)) {
        doubt_ = str("the original's own rounding decides output '{}' on these inputs", *name);
        return {.reason = doubt_};
      }
      for (const Graph::Output& output : original_.outputs()) {
        const char* blindness = output.listed ? blindness_of(output, expected.at(output.name),
                                                             actual.at(output.name), tolerance_)
                                              : nullptr;
        if (blindness)
          return {.reason = str("output '{}' is {} on these inputs", output.name, blindness)};
      }
      verdict.difference = worse(verdict.difference, difference);
    }
    return verdict;
  }

  /// A narrow type loosens the tolerance only of the outputs that it has a part in, which after the
  /// first step may be any.
  Difference compare_step(int step, const Tensors& expected, const Tensors& actual,
                          const Noise& noise) const {
    Difference all = compare(expected, actual, tolerance_, noise);
    if (step > 0 || !all.agrees() || !tolerance_.allows_noise || tolerance_.across_precisions ||
        tolerance_.relative == Tolerance().relative)
      return all;
    std::array wide = {expected, actual};
    for (const Graph* graph : {&original_, &changed_}) {
      for (const std::string& name : outputs_from_narrow_types(*graph)) {
        for (Tensors& outputs : wide) outputs.erase(name);
      }
    }
    return worse(all, compare(wide[0], wide[1], {}, noise));
  }

  /// An output that agrees only thanks to so much noise that a wrong one might too. A gradient that
  /// is all noise, as where its terms cancel, is small beside the others and may pass.
  const std::string* find_drowned(const Tensors& expected, const Tensors& actual,
                                  const Noise& noise) const {
    constexpr double kMostNoise = 0.1;
    double largest_gradient = 0;
    for (const auto& [name, level] : noise) {
      if (name.ends_with(".grad"))
        largest_gradient = std::max(largest_gradient, largest_finite(expected.at(name)));
    }
    for (const auto& [name, level] : noise) {
      const Tensor& right = expected.at(name);
      const double scale = name.ends_with(".grad") ? largest_gradient : largest_finite(right);
      if (level > kMostNoise * scale &&
          !compare({{name, right}}, {{name, actual.at(name)}}, tolerance_).agrees())
        return &name;
    }
    return nullptr;
  }

  const Graph& original_;
  const Graph& changed_;
  std::shared_ptr<Device> device_;
  const VerifyOptions& options_;
  Tolerance tolerance_;
  ExecutorOptions settings_;
  std::optional<Executor> first_, second_;
  std::set<InputSizes> tried_;
  Verdict verdict_;
  std::string
      doubt_;  // They differed once, by what may have been rounding. No agreement undoes that.
};

}  // namespace

Verdict verify(const Graph& original, const Graph& changed, const std::shared_ptr<Device>& device,
               const VerifyOptions& options) {
  AxisSizes axes = check_inputs(original, options.inputs);
  for (const auto& [name, sizes] : options.sizes) axes.bind(input_named(original, name), sizes);

  Trials trials(original, changed, device, options);
  // A size of 1 broadcasts, so each axis is 1 with all the others, and without its neighbours.
  for (const Ints& choices : {axes.choices, {1}, {1, 9, 1, 3, 1, 2}, {8, 1, 4, 1, 3, 1}})
    trials.run(choices);
  trials.run(axes.choices, Integers::digits);
  trials.run(axes.choices, Integers::flags_off);
  // Convolutions need room.
  if (trials.has_shown_nothing()) trials.run({2, 64, 64, 2});
  return trials.verdict();
}

}  // namespace solder
