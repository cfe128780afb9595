#include "compare.h"

#include <algorithm>
#include <cmath>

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

/// AdamW takes a whole step in the direction of any gradient, even one that is all rounding noise.
/// So a weight is compared only where its first moment, which is compared too, stands out from
/// that.
struct Moment {
  const Tensor* tensor = nullptr;
  double noise = 0;

  bool decides(int64_t i) const { return !tensor || !(std::abs(tensor->at(i)) <= noise); }
};

Difference compare_tensors(const std::string& name, const Tensor& expected, const Tensor& actual,
                           double allowed, const Moment& moment, bool is_backward) {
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
    } else if (std::isnan(right) && is_backward) {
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

std::string to_string(const Difference& difference) {
  if (difference.output.empty() && !difference.mismatch.empty()) return difference.mismatch;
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
  return compare(expected, actual, tolerance, Roles());
}

Difference compare(const Tensors& expected, const Tensors& actual, const Tolerance& tolerance,
                   const Roles& roles, const Noise& noise) {
  const auto noise_in = [&](const std::string& name) {
    return noise.contains(name) ? noise.at(name) : 0;
  };
  const auto kind = [&](const std::string& name) {
    return tolerance.across_precisions ? roles.kind_of(name) : name;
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
  if (tolerance.across_precisions && roles.with_scaled_weights)
    unscale_weights(*roles.with_scaled_weights, others);

  Difference worst;
  for (const auto& [name, tensor] : expected) {
    const auto found = others.find(name);
    if (found == others.end()) return mismatch(name, "is missing");
    Moment moment;
    const bool is_backward = roles.backward.contains(name);
    if (const auto first = roles.first_moments.find(name);
        first != roles.first_moments.end() && expected.contains(first->second) &&
        expected.at(first->second).sizes() == tensor.sizes())
      moment = {&expected.at(first->second), allowed(first->second)};
    Difference difference =
        compare_tensors(name, tensor, found->second, allowed(name), moment, is_backward);
    difference.noise = noise_in(name);
    if (std::isfinite(difference.noise) || tensor.sizes() != found->second.sizes())
      worst = worse(worst, difference);
  }
  for (const auto& [name, tensor] : others) {
    if (!expected.contains(name) && !(tolerance.across_precisions && roles.state.contains(name)))
      return mismatch(name, "is extra");
  }
  return worst;
}

}  // namespace solder
