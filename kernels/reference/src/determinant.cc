#include <cmath>

#include "elements.h"

namespace solder::reference {
namespace {

/// By elimination with partial pivoting, which overwrites the matrix.
double determinant_of(double* matrix, int64_t n) {
  double result = 1;
  for (int64_t k = 0; k < n; ++k) {
    double* const row = matrix + k * n;
    double* best = row;
    for (double* other = row + n; other < matrix + n * n; other += n) {
      if (std::abs(other[k]) > std::abs(best[k]) || std::isnan(other[k])) best = other;
    }
    if (best != row) std::swap_ranges(row, row + n, best);
    result *= best != row ? -row[k] : row[k];
    for (double* other = row + n; row[k] != 0 && other < matrix + n * n; other += n) {
      const double factor = other[k] / row[k];
      for (int64_t j = k + 1; j < n; ++j) other[j] -= factor * row[j];
    }
  }
  return result;
}

Kernel determinants(KernelContext& context) {
  if (!is_float(context.input_type(0).dtype)) return {};
  const int64_t n = context.input_sizes(0).back();
  return [n, x = Reader<double>(context, 0), y = Writer(context),
          count = element_count(context.output_sizes()), matrix = context.scratch<double>(n * n)] {
    for (int64_t i = 0; i < count; ++i) {
      for (int64_t k = 0; k < n * n; ++k) matrix.get()[k] = x[i * n * n + k];
      y.set(i, determinant_of(matrix.get(), n));
    }
  };
}

}  // namespace

void add_determinant_kernel(KernelTable& table) { table.add("Det", determinants); }

}  // namespace solder::reference
