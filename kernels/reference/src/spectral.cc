// DFT and MelWeightMatrix.
#include <cmath>

#include "elements.h"
#include "fourier.h"
#include "solder/ir/limits.h"
#include "solder/ir/spectral_ops.h"

namespace solder::reference {
namespace {

/// Completes the spectrum of a real signal from its first half.
void mirror_spectrum(Complex* bins, int64_t length) {
  for (int64_t k = 1; 2 * k < length; ++k) bins[length - k] = std::conj(bins[k]);
}

// The inverse is the forward transform between two conjugations.
Kernel dft(KernelContext& context) {
  const std::optional<DftExtent> extent = DftExtent::of(signature_of(context.node()));
  if (!extent || !is_float(context.input_type(0).dtype)) return {};
  Ints from = context.input_sizes(0), to = context.output_sizes();
  const int64_t parts_in = from.back(), parts_out = to.back(), length = extent->length.value();
  from.pop_back();
  to.pop_back();
  const AxisSplit in = AxisSplit::of(from, extent->axis), out = AxisSplit::of(to, extent->axis);
  const auto fourier = std::make_shared<const Fourier>(length);
  return [=, x = Reader<double>(context, 0), y = Writer(context),
          a = context.attributes().as<attr::Dft>(),
          scratch = context.scratch<Complex>(fourier->workspace())] {
    Complex* numbers = scratch.get();
    const double sign = a.inverse ? -1 : 1;
    const double factor = a.inverse ? 1 / static_cast<double>(length) : 1;
    for (int64_t line = 0; line < in.outer * in.inner; ++line) {
      std::fill_n(numbers, length, 0);
      for (int64_t i = 0; i < std::min(in.length, length); ++i) {
        const int64_t at = in.offset(line, i) * parts_in;
        numbers[i] = {x[at], parts_in == 2 ? sign * x[at + 1] : 0};
      }
      if (a.inverse && a.onesided) mirror_spectrum(numbers, length);
      fourier->transform(numbers);
      for (int64_t i = 0; i < out.length; ++i) {
        const int64_t at = out.offset(line, i) * parts_out;
        // Rounding would give these bins a sign, and so a phase of either π or -π.
        const bool is_real = parts_in == 1 && (i == 0 || 2 * i == length);
        y.set(at, factor * numbers[i].real());
        if (parts_out == 2) y.set(at + 1, is_real ? 0 : sign * factor * numbers[i].imag());
      }
    }
  };
}

/// The bins at which the triangles start, peak and end.
Ints mel_corners(const Node& node, int64_t filters, int64_t bins) {
  const auto number = [&](size_t slot) {
    const Tensor* tensor = node.input(slot)->constant();
    if (!tensor || tensor->size() != 1) fail("input {} must be one number", slot);
    return tensor->at(0);
  };
  const auto bin_of = [&](double hertz) {
    const double bin = std::floor((number(1) + 1) * hertz / number(2));
    if (!(bin >= 0 && bin < static_cast<double>(bins)))
      fail("{} Hz is outside the spectrum of {} samples a second", hertz, number(2));
    return static_cast<int64_t>(bin);
  };
  const auto mel_of = [](double hertz) { return 2595 * std::log10(1 + hertz / 700); };
  if (bin_of(number(3)) > bin_of(number(4))) fail("its lower edge is above its upper edge");
  const double lowest = mel_of(number(3));
  const double step = (mel_of(number(4)) - lowest) / static_cast<double>(filters + 2);
  Ints corners;
  for (int64_t i = 0; i < filters + 2; ++i) {
    const double mel = lowest + step * static_cast<double>(i);
    corners.push_back(bin_of(700 * (std::pow(10, mel / 2595) - 1)));
  }
  return corners;
}

Kernel mel_weights(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  const int64_t bins = context.output_sizes()[0], filters = context.output_sizes()[1];
  limits::require_memory(sizeof(int64_t) * filters);
  return [=, y = Writer(context), corners = mel_corners(context.node(), filters, bins)] {
    for (int64_t bin = 0; bin < bins; ++bin) {
      for (int64_t i = 0; i < filters; ++i) {
        const int64_t peak = corners[i + 1];
        const auto reach = static_cast<double>(corners[bin < peak ? i : i + 2] - peak);
        const double fall = bin == peak ? 0 : std::abs(static_cast<double>(bin - peak) / reach);
        y.set(bin * filters + i, std::max(1 - fall, 0.0));
      }
    }
  };
}

}  // namespace

void add_spectral_kernels(KernelTable& table) {
  table.add("DFT", dft);
  table.add("MelWeightMatrix", mel_weights);
}

}  // namespace solder::reference
