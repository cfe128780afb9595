#pragma once

#include <complex>
#include <cstdint>
#include <vector>

namespace solder::reference {

using Complex = std::complex<double>;

/// The discrete Fourier transform of one length, in O(n log n) whatever that is.
class Fourier {
 public:
  explicit Fourier(int64_t length);

  /// How many numbers the memory for `transform` must hold.
  int64_t workspace() const { return 2 * std::ssize(roots_); }
  /// Replaces the first `length` numbers by their spectrum.
  void transform(Complex* numbers) const;

 private:
  void by_factors(Complex* numbers) const;

  std::vector<int64_t> factors_;
  std::vector<Complex> roots_;  // Of unity, as many as the product of the factors.
  // Only for a length with a large prime factor.
  std::vector<Complex> chirp_, chirp_spectrum_;
};

}  // namespace solder::reference
