#include "convolution/spot_check.h"

#include <cmath>
#include <cstring>
#include <random>

#include "tuning.h"

namespace solder::cuda {
namespace {

constexpr int64_t kPeriod = 8191;
constexpr int64_t kPhase = 1499;
constexpr int64_t kSpots = 64;

/// A place in one of a convolution's tensors.
struct Spot {
  int64_t first;
  Ints along;
  int64_t channel;

  /// `sizes` have the channels second.
  static Spot at(int64_t offset, const Ints& sizes) {
    Spot spot{.along = Ints(sizes.size() - 2), .channel = offset % sizes[1]};
    offset /= sizes[1];
    for (size_t axis = spot.along.size(); axis-- > 0; offset /= sizes[axis + 2])
      spot.along[axis] = offset % sizes[axis + 2];
    spot.first = offset;
    return spot;
  }
  /// Negative if it is outside.
  int64_t offset_in(const Ints& sizes) const {
    int64_t offset = first;
    for (size_t axis = 0; axis < along.size(); ++axis) {
      if (along[axis] < 0 || along[axis] >= sizes[axis + 2]) return -1;
      offset = offset * sizes[axis + 2] + along[axis];
    }
    return offset * sizes[1] + channel;
  }
};

/// Calls `take` with the three parties' offsets in each product that one result sums.
template <class Take>
void for_terms(const Convolution& c, Party result, const Spot& own, Take take) {
  const std::array sizes = {c.wide(), c.weights(), c.narrow()};
  const int64_t depth = c.channels / c.groups;
  const int64_t width = c.filters / c.groups;
  // What the sum runs over: the weights of one filter or one channel, or one filter's results.
  Ints free = result == Party::weights ? sizes[2] : sizes[1];
  free[0] = result == Party::narrow ? 1 : (result == Party::wide ? width : c.batch);
  if (result != Party::narrow) free[1] = 1;
  for (int64_t i = 0, count = element_count(free); i < count; ++i) {
    const Spot other = Spot::at(i, free);
    Spot weight = result == Party::weights ? own : other;
    Spot narrow = result == Party::narrow ? own : other;
    if (result == Party::narrow) weight.first = own.channel;
    if (result == Party::wide) {
      weight.first += own.channel / depth * width;
      weight.channel = own.channel % depth;
      narrow.first = own.first;
    }
    narrow.channel = weight.first;
    Spot wide{narrow.first, narrow.along, weight.first / width * depth + weight.channel};
    for (size_t k = 0; k < c.axes.size(); ++k) {
      const int64_t shift = weight.along[k] * c.axes[k].dilation - c.axes[k].before;
      if (result == Party::wide) narrow.along[k] = (own.along[k] - shift) / c.axes[k].stride;
      wide.along[k] = narrow.along[k] * c.axes[k].stride + shift;
    }
    const std::array offsets = {wide.offset_in(sizes[0]), weight.offset_in(sizes[1]),
                                narrow.offset_in(sizes[2])};
    if (std::ranges::min(offsets) >= 0 && (result != Party::wide || wide.along == own.along))
      take(offsets);
  }
}

}  // namespace

TrialOperands::TrialOperands(const Gpu& gpu, ConvolutionCall call, size_t workspace_bytes)
    : gpu_(gpu), call_(std::move(call)), pattern_(call_.dtype, {kPeriod}) {
  for (size_t operand = 0; operand < kWorkspace; ++operand)
    memory_.push_back(bytes_of(operand) > 0 ? made_up_operand(gpu, bytes_of(operand)) : nullptr);
  memory_.push_back(Gpu::allocate(workspace_bytes));
  operands_ = {{memory_[0].get(), memory_[1].get(), memory_[2].get()},
               memory_[kBias].get(),
               memory_[kResidual].get(),
               memory_[kWorkspace].get()};
}

size_t TrialOperands::bytes_of(size_t operand) const {
  if (operand == kBias)
    return call_.adds_bias ? byte_size(call_.dtype, Ints{call_.shape.filters}) : 0;
  if (operand == kResidual) return call_.adds_residual ? call_.bytes_of(Party::narrow) : 0;
  return call_.bytes_of(static_cast<Party>(operand));
}

double TrialOperands::value_at(size_t operand, int64_t offset) const {
  return pattern_.at((offset + kPhase * static_cast<int64_t>(operand)) % kPeriod);
}

void TrialOperands::fill(size_t operand) const {
  const std::string_view period(static_cast<const char*>(pattern_.data()), pattern_.byte_size());
  std::string bytes(period.substr(kPhase * operand * bits(call_.dtype) / 8));
  while (bytes.size() < bytes_of(operand)) bytes += period;
  gpu_.copy(memory_[operand].get(), bytes.data(), bytes_of(operand), cudaMemcpyHostToDevice);
  gpu_.wait();
}

std::pair<double, double> TrialOperands::expected_at(int64_t offset) const {
  const Spot own = Spot::at(offset, call_.sizes_of(call_.result));
  double sum = 0;
  double squares = 0;
  const auto add = [&](double term) {
    sum += term;
    squares += term * term;
  };
  for_terms(call_.shape, call_.result, own, [&](const std::array<int64_t, 3>& offsets) {
    double product = 1;
    for (size_t party = 0; party < offsets.size(); ++party)
      product *= static_cast<Party>(party) == call_.result ? 1 : value_at(party, offsets[party]);
    add(product);
  });
  if (call_.adds_residual) add(value_at(kResidual, offset));
  if (call_.adds_bias) add(value_at(kBias, own.channel));
  return {call_.rectifies ? std::max(sum, 0.0) : sum, std::sqrt(squares)};
}

std::vector<double> TrialOperands::results_of(const Engine& engine, const Ints& offsets) const {
  engine.run(operands_);
  const int64_t width = bits(call_.dtype) / 8;
  const auto* result = static_cast<const char*>(memory_[static_cast<size_t>(call_.result)].get());
  Tensor found(call_.dtype, {std::ssize(offsets)});
  auto* to = static_cast<char*>(found.mutable_data());
  for (const int64_t offset : offsets)
    gpu_.copy(std::exchange(to, to + width), result + offset * width, width,
              cudaMemcpyDeviceToHost);
  gpu_.wait();
  std::vector<double> values;
  while (values.size() < offsets.size()) values.push_back(found.at(std::ssize(values)));
  return values;
}

bool TrialOperands::bear_out(const Engine& engine) {
  std::minstd_rand random;
  for (int64_t i = 0; i < kPeriod; ++i)
    pattern_.set(i, std::uniform_real_distribution(-0.25, 0.25)(random));
  for (size_t operand = 0; operand < kWorkspace; ++operand) fill(operand);
  const int64_t last = element_count(call_.sizes_of(call_.result)) - 1;
  Ints offsets = {0, last};
  while (std::ssize(offsets) < std::min(kSpots, last))
    offsets.push_back(std::uniform_int_distribution<int64_t>(0, last)(random));

  const double allowed = is_half(call_.dtype) || gpu_.allows_tf32() ? 0.02 : 0.001;
  const auto is_near = [&](double found, int64_t offset) {
    const auto [right, scale] = expected_at(offset);
    return found == round_to(call_.dtype, right) ||
           std::abs(found - right) <= allowed * (scale + std::abs(right));
  };
  if (!std::ranges::equal(results_of(engine, offsets), offsets, is_near)) return false;
  if (!call_.rectifies) return true;
  constexpr int kNanInEveryType = 0xff;
  check(
      cudaMemsetAsync(memory_[kBias].get(), kNanInEveryType, bytes_of(kBias), gpu_.stream().handle),
      "cudaMemsetAsync");
  return std::ranges::all_of(results_of(engine, offsets), [](double x) { return std::isnan(x); });
}

}  // namespace solder::cuda
