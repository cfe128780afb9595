#include "solder/runtime/verify.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "inputs.h"
#include "solder/ir/op.h"
#include "solder/ir/scaling.h"

namespace solder {
namespace {

Difference mismatch(const std::string& output, std::string how) {
  return {output, INFINITY, 0, std::move(how)};
}

double largest_finite(const Tensor& tensor) {
  double most = 0;
  for (int64_t i = 0, count = is_float(tensor.dtype()) ? tensor.size() : 0; i < count; ++i) {
    if (const double size = std::abs(tensor.at(i)); std::isfinite(size))
      most = std::max(most, size);
  }
  return most;
}

/// What a gradient or a state has in common with its like. Any other output is a kind of its own.
std::string kind_of(const std::string& output) {
  if (output.starts_with("loss_scale.") || output.ends_with(".scaling.next") ||
      output.find(".fp8.") != std::string::npos)
    return output;
  for (const char* suffix : {".grad", ".adamw.m.next", ".adamw.v.next", ".next"}) {
    if (output.ends_with(suffix)) return suffix;
  }
  return output;
}

/// AdamW takes a whole step in the direction of any gradient, even one that is all rounding noise.
/// So a weight is compared only where its first moment, which is compared too, stands out from
/// that.
struct Moment {
  const Tensor* tensor = nullptr;
  double noise = 0;

  bool decides(int64_t i) const { return !tensor || !(std::abs(tensor->at(i)) <= noise); }
};

Difference compare_tensors(const std::string& name, const Tensor& expected, const Tensor& actual,
                           double allowed, const Moment& moment) {
  if (expected.dtype() != actual.dtype() || expected.sizes() != actual.sizes()) {
    return mismatch(name, str("is {}, not {}", Type::of(actual), Type::of(expected)));
  }
  if (!is_float(expected.dtype()))
    return expected == actual ? Difference{name} : mismatch(name, "has other values");
  Difference difference{name, 0, allowed};
  double errors[2] = {};  // Sums of magnitudes, and of squares.
  double sizes[2] = {};
  for (int64_t i = 0, count = expected.size(); i < count; ++i) {
    const double right = expected.at(i);
    const double got = actual.at(i);
    if (std::isfinite(right) && std::isfinite(got)) {
      if (!moment.decides(i)) continue;
      errors[0] += std::abs(got - right);
      errors[1] += (got - right) * (got - right);
      sizes[0] += std::abs(right);
      sizes[1] += right * right;
      difference.largest = std::max(difference.largest, std::abs(got - right));
    } else if (got != right && !(std::isnan(got) && std::isnan(right))) {
      return mismatch(name, str("has {} for {} at element {}", got, right, i));
    }
  }
  const auto ratio = [&](int k) { return errors[k] / (sizes[k] > 0 ? sizes[k] : 1); };
  difference.relative_absolute = ratio(0);
  difference.relative_l2 = std::sqrt(ratio(1));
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

/// As when a user's rule ends in another runtime's op.
bool gains_an_undefined_op(const Graph& original, const Graph& changed) {
  std::set<std::string> known;
  for (const Node* node : original.nodes()) known.insert(node->op());
  return std::ranges::any_of(changed.nodes(), [&](const Node* node) {
    return !node->def() && !known.contains(node->op());
  });
}

struct NarrowTypes {
  bool float16 = false, bfloat16 = false, float8 = false;

  bool operator==(const NarrowTypes&) const = default;
  double tolerance() const {
    return float8 ? 0.25 : float16 || bfloat16 ? 2e-2 : Tolerance{}.relative;
  }
};

NarrowTypes narrow_types_in(const Graph& graph) {
  NarrowTypes types;
  const auto note = [&](const Value* value) {
    if (!value) return;
    types.float16 |= value->dtype() == DType::float16;
    types.bfloat16 |= value->dtype() == DType::bfloat16;
    types.float8 |= is_float8(value->dtype()) || value->name().ends_with(".fp8.input");
  };
  for (const Node* node : graph.nodes()) {
    std::ranges::for_each(node->inputs(), note);
    std::ranges::for_each(node->outputs(), note);
  }
  return types;
}

}  // namespace

Tolerance Tolerance::of(const Graph& a, const Graph& b, std::optional<double> relative,
                        std::optional<double> absolute) {
  const NarrowTypes first = narrow_types_in(a);
  const NarrowTypes second = narrow_types_in(b);
  return {relative.value_or(std::max(first.tolerance(), second.tolerance())),
          absolute.value_or(Tolerance{}.absolute), first != second};
}

std::string to_string(const Difference& difference) {
  if (!difference.mismatch.empty())
    return str("output '{}' {}", difference.output, difference.mismatch);
  return str(
      "largest difference {:.3g} in '{}' (allowed {:.3g}); relative L2 error {:.2g}, absolute "
      "{:.2g}",
      difference.largest, difference.output, difference.allowed, difference.relative_l2,
      difference.relative_absolute);
}

Difference compare(const Tensors& expected, const Tensors& actual, const Tolerance& tolerance) {
  const auto kind = [&](const std::string& name) {
    return tolerance.across_precisions ? kind_of(name) : name;
  };
  std::map<std::string, double> scales;
  for (const auto& [name, tensor] : expected)
    scales[kind(name)] = std::max(scales[kind(name)], largest_finite(tensor));
  const auto allowed = [&](const std::string& name) {
    return tolerance.relative * scales[kind(name)] + tolerance.absolute;
  };
  Tensors others = actual;
  if (tolerance.across_precisions) unscale_weights(others);

  Difference worst;
  for (const auto& [name, tensor] : expected) {
    const auto found = others.find(name);
    if (found == others.end()) return mismatch(name, "is missing");
    Moment moment;
    const auto first = name.ends_with(".next")
                           ? expected.find(name.substr(0, name.rfind('.')) + ".adamw.m.next")
                           : expected.end();
    if (first != expected.end() && first->second.sizes() == tensor.sizes())
      moment = {&first->second, allowed(first->first)};
    worst = worse(worst, compare_tensors(name, tensor, found->second, allowed(name), moment));
  }
  for (const auto& [name, tensor] : others) {
    if (!expected.contains(name) && !(tolerance.across_precisions && name.ends_with(".next")))
      return mismatch(name, "is extra");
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
      if (gains_an_undefined_op(original, changed)) return {.reason = error.what()};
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
