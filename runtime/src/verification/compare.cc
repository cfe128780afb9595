#include "verification/compare.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "solder/ir/scaling.h"

namespace solder {
namespace {

/// A huge number that both have exactly, such as the -1e9 of a mask, says nothing of the others.
double scale_of(const Tensor& expected, const Tensor* actual) {
  constexpr double kLeastMarker = 1e4;
  const double largest = largest_finite(expected);
  if (largest < kLeastMarker || !actual || !is_float(actual->dtype()) ||
      actual->size() != expected.size())
    return largest;
  double most = 0;
  for (int64_t i = 0, count = expected.size(); i < count; ++i) {
    const double size = std::abs(expected.at(i));
    if (std::isfinite(size) && (size < kLeastMarker || expected.at(i) != actual->at(i)))
      most = std::max(most, size);
  }
  return most;
}

/// What a gradient or a state has in common with its like. Any other output is a kind of its own.
std::string kind_of(const std::string& output) {
  if (output.starts_with("loss_scale.") || output.ends_with(".scaling.next") ||
      is_fp8_state(output))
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
    } else if (std::isnan(right) && kind_of(name) != name) {
      continue;  // Where a gradient meets a dropped element, NaN·0 is NaN unfused, and 0 fused.
    } else if (got != right && !(std::isnan(got) && std::isnan(right))) {
      return mismatch(name, str("has {} for {} at element {}", got, right, i));
    }
  }
  const auto ratio = [&](int k) { return errors[k] / (sizes[k] > 0 ? sizes[k] : 1); };
  difference.relative_absolute = ratio(0);
  difference.relative_l2 = std::sqrt(ratio(1));
  return difference;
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
    types.float8 |= is_float8(value->dtype()) || is_fp8_state(value->name());
  };
  for (const Node* node : graph.nodes()) {
    std::ranges::for_each(node->inputs(), note);
    std::ranges::for_each(node->outputs(), note);
  }
  return types;
}

}  // namespace

Difference mismatch(const std::string& output, std::string how) {
  return {output, INFINITY, 0, std::move(how)};
}

Difference worse(const Difference& a, const Difference& b) {
  if (a.agrees() != b.agrees()) return a.agrees() ? b : a;
  if (!a.agrees()) return b.largest / b.allowed > a.largest / a.allowed ? b : a;
  return b.largest > a.largest || a.output.empty() ? b : a;
}

double largest_finite(const Tensor& tensor) {
  double most = 0;
  for (int64_t i = 0, count = is_float(tensor.dtype()) ? tensor.size() : 0; i < count; ++i) {
    if (const double size = std::abs(tensor.at(i)); std::isfinite(size))
      most = std::max(most, size);
  }
  return most;
}

std::set<std::string> outputs_from_narrow_types(const Graph& graph) {
  std::unordered_set<const Value*> tainted;
  const auto is_narrow = [&](const Value* value) {
    return value && (tainted.contains(value) || is_half(value->dtype()) ||
                     is_float8(value->dtype()) || is_fp8_state(value->name()));
  };
  for (const Node* node : graph.nodes()) {
    if (!node->def() || std::ranges::any_of(node->inputs(), is_narrow))
      tainted.insert(node->outputs().begin(), node->outputs().end());
  }
  std::set<std::string> names;
  for (const Graph::Output& output : graph.outputs()) {
    if (is_narrow(output.value)) names.insert(output.name);
  }
  return names;
}

Tolerance Tolerance::of(const Graph& a, const Graph& b, std::optional<double> relative,
                        std::optional<double> absolute) {
  const NarrowTypes first = narrow_types_in(a);
  const NarrowTypes second = narrow_types_in(b);
  return {relative.value_or(std::max(first.tolerance(), second.tolerance())),
          absolute.value_or(Tolerance{}.absolute), first != second, !relative && !absolute};
}

std::string to_string(const Difference& difference) {
  if (!difference.mismatch.empty())
    return str("output '{}' {}", difference.output, difference.mismatch);
  return str(
      "largest difference {:.3g} in '{}' (allowed {:.3g}{}); relative L2 error {:.2g}, absolute "
      "{:.2g}",
      difference.largest, difference.output, difference.allowed,
      difference.noise > 0 ? ", with the original's own rounding noise" : "",
      difference.relative_l2, difference.relative_absolute);
}

Difference compare(const Tensors& expected, const Tensors& actual, const Tolerance& tolerance) {
  return compare(expected, actual, tolerance, {});
}

Difference compare(const Tensors& expected, const Tensors& actual, const Tolerance& tolerance,
                   const Noise& noise) {
  const auto noise_in = [&](const std::string& name) {
    return noise.contains(name) ? noise.at(name) : 0;
  };
  const auto kind = [&](const std::string& name) {
    return tolerance.across_precisions ? kind_of(name) : name;
  };
  std::map<std::string, double> scales;
  for (const auto& [name, tensor] : expected) {
    const auto other = actual.find(name);
    scales[kind(name)] = std::max(
        scales[kind(name)], scale_of(tensor, other == actual.end() ? nullptr : &other->second));
  }
  const auto allowed = [&](const std::string& name) {
    return tolerance.relative * scales[kind(name)] + tolerance.absolute + noise_in(name);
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
    Difference difference = compare_tensors(name, tensor, found->second, allowed(name), moment);
    difference.noise = noise_in(name);
    if (std::isfinite(difference.noise) || tensor.sizes() != found->second.sizes())
      worst = worse(worst, difference);
  }
  for (const auto& [name, tensor] : others) {
    if (!expected.contains(name) && !(tolerance.across_precisions && name.ends_with(".next")))
      return mismatch(name, "is extra");
  }
  return worst;
}

}  // namespace solder
