#include "solder/runtime/verify.h"

#include <algorithm>
#include <cmath>

#include "inputs.h"

namespace solder {
namespace {

Difference mismatch(const std::string& output, std::string how) {
  return {output, INFINITY, 0, std::move(how)};
}

Difference compare_tensors(const std::string& name, const Tensor& expected, const Tensor& actual,
                           const Tolerance& tolerance) {
  if (expected.dtype() != actual.dtype() || expected.sizes() != actual.sizes()) {
    return mismatch(name, str("is {}, not {}", Type::of(actual), Type::of(expected)));
  }
  if (!is_float(expected.dtype()))
    return expected == actual ? Difference{name} : mismatch(name, "has other values");
  Difference difference{name};
  double scale = 0;
  for (int64_t i = 0, count = expected.size(); i < count; ++i) {
    const double right = expected.at(i);
    const double got = actual.at(i);
    if (std::isfinite(right) && std::isfinite(got)) {
      scale = std::max(scale, std::abs(right));
      difference.largest = std::max(difference.largest, std::abs(got - right));
    } else if (got != right && !(std::isnan(got) && std::isnan(right))) {
      return mismatch(name, str("has {} for {} at element {}", got, right, i));
    }
  }
  difference.allowed = tolerance.relative * scale + tolerance.absolute;
  return difference;
}

Difference worse(const Difference& a, const Difference& b) {
  if (a.agrees() != b.agrees()) return a.agrees() ? b : a;
  if (!a.agrees()) return b.largest / b.allowed > a.largest / a.allowed ? b : a;
  return b.largest > a.largest || a.output.empty() ? b : a;
}

/// Two outputs of nothing but NaN agree, and show nothing.
const std::string* find_all_nan(const Tensors& outputs) {
  for (const auto& [name, tensor] : outputs) {
    const int64_t count = is_float(tensor.dtype()) ? tensor.size() : 0;
    int64_t nans = 0;
    while (nans < count && std::isnan(tensor.at(nans))) ++nans;
    if (count > 0 && nans == count) return &name;
  }
  return nullptr;
}

}  // namespace

Tolerance Tolerance::of(const Graph& a, const Graph& b) {
  const auto is_narrow = [](const Value* value) { return value && is_half(value->dtype()); };
  const auto has_narrow = [&](const Node* node) {
    return std::ranges::any_of(node->inputs(), is_narrow) ||
           std::ranges::any_of(node->outputs(), is_narrow);
  };
  const bool narrow =
      std::ranges::any_of(a.nodes(), has_narrow) || std::ranges::any_of(b.nodes(), has_narrow);
  return narrow ? Tolerance{2e-2} : Tolerance{};
}

std::string to_string(const Difference& difference) {
  if (!difference.mismatch.empty())
    return str("output '{}' {}", difference.output, difference.mismatch);
  return str("largest difference {:.3g} in '{}' (allowed {:.3g})", difference.largest,
             difference.output, difference.allowed);
}

Difference compare(const Tensors& expected, const Tensors& actual, const Tolerance& tolerance) {
  Difference worst;
  for (const auto& [name, tensor] : expected) {
    const auto found = actual.find(name);
    if (found == actual.end()) return mismatch(name, "is missing");
    worst = worse(worst, compare_tensors(name, tensor, found->second, tolerance));
  }
  for (const auto& [name, tensor] : actual) {
    if (!expected.contains(name)) return mismatch(name, "is extra");
  }
  return worst;
}

Verdict verify(const Graph& original, const Graph& changed, const std::shared_ptr<Device>& device,
               const VerifyOptions& options) {
  AxisSizes axes = check_inputs(original, options.inputs);
  for (const auto& [name, sizes] : options.sizes) axes.bind(input_named(original, name), sizes);
  const Tolerance tolerance = options.tolerance.value_or(Tolerance::of(original, changed));

  const ExecutorOptions settings{options.seed, true};
  Executor first(original, device, settings);
  Executor second(changed, device, settings);
  Tensors inputs;
  Verdict verdict{Verdict::Kind::agree};
  for (int step = 0; step < options.steps; ++step) {
    Tensors expected;
    try {
      if (step == 0)
        first.set_inputs(
            inputs = generate_inputs(original, options.sizes, options.seed, options.inputs));
      first.step();
      expected = first.outputs();
    } catch (const DeviceFailure&) {
      throw;
    } catch (const Error& error) {
      return {.reason = error.what()};
    }
    try {
      if (step == 0) second.set_inputs(inputs);
      second.step();
      verdict.difference =
          worse(verdict.difference, compare(expected, second.outputs(), tolerance));
    } catch (const DeviceFailure&) {
      throw;
    } catch (const Error& error) {
      verdict.difference =
          mismatch(original.outputs()[0].name, str("cannot be computed: {}", error.what()));
    }
    if (!verdict.difference.agrees()) return {Verdict::Kind::differ, verdict.difference};
    if (const std::string* name = find_all_nan(expected))
      return {.reason = str("output '{}' is all NaN on these inputs", *name)};
  }
  return verdict;
}

}  // namespace solder
