// Stockham's algorithm for lengths with small factors. Any other becomes a convolution of such a
// length, by Bluestein's identity 2jk = j² + k² - (k - j)².
#include "fourier.h"

#include <algorithm>
#include <bit>
#include <numbers>
#include <optional>

#include "solder/ir/limits.h"

namespace solder::reference {
namespace {

constexpr int64_t kLargestRadix = 31;

std::optional<std::vector<int64_t>> small_factors(int64_t n) {
  std::vector<int64_t> factors;
  for (int64_t p = 2; p <= kLargestRadix; ++p) {
    for (; n % p == 0; n /= p) factors.push_back(p);
  }
  return n == 1 ? std::optional(factors) : std::nullopt;
}

/// exp(-2πi k / n), which is exact on the axes.
Complex root_of_unity(int64_t k, int64_t n) {
  constexpr Complex kQuarters[] = {{1, 0}, {0, -1}, {-1, 0}, {0, 1}};
  const double rest = static_cast<double>(4 * k % n) / static_cast<double>(n);
  return kQuarters[4 * k / n] * std::polar(1.0, -std::numbers::pi / 2 * rest);
}

}  // namespace

Fourier::Fourier(int64_t length) {
  const int64_t n = small_factors(length)
                        ? length
                        : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(2 * length)));
  limits::require_memory(4 * sizeof(Complex) * n);
  factors_ = small_factors(n).value_or(factors_);
  roots_.resize(n);
  for (int64_t k = 0; k < n; ++k) roots_[k] = root_of_unity(k, n);
  if (n == length) return;

  chirp_.resize(length);
  chirp_spectrum_.resize(workspace());
  for (int64_t k = 0, square = 0; k < length; ++k) {
    chirp_[k] = root_of_unity(square, 2 * length);
    chirp_spectrum_[k] = chirp_spectrum_[(n - k) % n] =
        std::conj(chirp_[k]) / static_cast<double>(n);
    square = (square + 2 * k + 1) % (2 * length);
  }
  by_factors(chirp_spectrum_.data());
}

void Fourier::transform(Complex* numbers) const {
  if (chirp_.empty()) return by_factors(numbers);
  const int64_t length = std::ssize(chirp_), n = std::ssize(roots_);
  for (int64_t k = 0; k < n; ++k) numbers[k] = k < length ? numbers[k] * chirp_[k] : 0;
  by_factors(numbers);
  for (int64_t k = 0; k < n; ++k) numbers[k] = std::conj(numbers[k] * chirp_spectrum_[k]);
  by_factors(numbers);
  for (int64_t k = 0; k < length; ++k) numbers[k] = std::conj(numbers[k]) * chirp_[k];
}

void Fourier::by_factors(Complex* numbers) const {
  const int64_t n = std::ssize(roots_);
  Complex* from = numbers;
  Complex* to = numbers + n;
  int64_t stride = 1;
  for (const int64_t radix : factors_) {
    const int64_t part = n / radix;
    for (int64_t first = 0; first < part; first += stride) {
      for (int64_t r = 0; r < radix; ++r) {
        const Complex twiddle = roots_[first * r];
        for (int64_t q = 0; q < stride; ++q) {
          Complex sum = from[first + q];
          for (int64_t k = 1, turn = 0; k < radix; ++k) {
            turn += turn + r < radix ? r : r - radix;
            sum += from[first + q + k * part] * roots_[turn * part];
          }
          to[first * radix + r * stride + q] = sum * twiddle;
        }
      }
    }
    std::swap(from, to);
    stride *= radix;
  }
  if (from != numbers) std::copy_n(from, n, numbers);
}

}  // namespace solder::reference
