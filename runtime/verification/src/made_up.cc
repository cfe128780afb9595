// Values for the inputs that a user does not give.
#include "made_up.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "input_uses.h"
#include "inputs.h"

namespace solder {
namespace {

bool is_changed_by(Filling filling, const Value& input, const Ints& sizes) {
  const bool is_free = is_integral(input.dtype()) && !index_limit(input);
  const bool is_alone = sizes.empty() || sizes.back() == 1;
  const std::optional<Mask> mask = filling == Filling::plain ? std::nullopt : mask_of(input);
  switch (filling) {
    case Filling::plain: return false;
    case Filling::digits: return is_free && input.dtype() != DType::boolean && !mask;
    case Filling::flags_off: return is_free && is_alone;
    case Filling::hidden_row: return mask || (is_free && sizes.size() > 1 && !is_alone);
    case Filling::infinite_row: return mask && mask->is_added;
  }
  return false;
}

/// Either of two codes may be the one that hides, so the first row has one and the last the other.
void hide_a_row(const Value& input, Tensor& tensor, Filling filling) {
  const Mask mask = mask_of(input).value_or(Mask());
  const int64_t count = tensor.size();
  const int64_t row = std::min(tensor.sizes().empty() ? 1 : tensor.sizes().back(), count);
  const double hiding = !mask.is_added                     ? mask.hiding_code
                        : filling == Filling::infinite_row ? -HUGE_VAL
                                                           : -largest(input.dtype());
  if (!mask.is_added && !index_limit(input)) {
    for (int64_t i = count - row; i < count; ++i) tensor.set(i, hiding == 0 ? 1 : 0);
  }
  for (int64_t i = 0; i < row; ++i) tensor.set(i, hiding);
}

Tensor generate(const Value& input, const Ints& sizes, Filling filling, std::mt19937_64& random) {
  if (!is_numeric(input.dtype()))
    fail("cannot make up input {}: it is not a tensor of numbers", input);
  if (!is_changed_by(filling, input, sizes)) filling = Filling::plain;
  Tensor tensor(input.dtype(), sizes);
  if (filling == Filling::flags_off) return tensor;
  const std::optional<int64_t> limit = is_float(input.dtype()) ? std::nullopt : index_limit(input);
  const int64_t row = sizes.empty() ? 1 : sizes.back();
  for (int64_t i = 0, count = tensor.size(); i < count; ++i) {
    const double uniform = static_cast<double>(random() >> 11) * 0x1p-53;
    if (is_float(input.dtype())) {
      // One number that divides is a speed or a temperature. Near 0 it may make a result of any
      // size.
      const double x = 2 * uniform - 1;
      tensor.set(i, count == 1 && is_divisor(input) ? (x + std::copysign(1, x)) / 2 : x);
    } else if (limit) {
      tensor.set(i, uniform * std::min(static_cast<double>(*limit),
                                       std::ldexp(1, bits(input.dtype()) - 1)));
    } else if (filling == Filling::digits) {
      tensor.set(i, std::floor(1 + 9 * uniform) * (random() % 2 == 0 ? 1 : -1));
    } else {
      // Most likely a mask. Whichever value hides a position, no row is hidden entirely.
      tensor.set(i, i % row == 0 || (i % row > 1 && uniform < 0.75) ? 1 : 0);
    }
  }
  if (filling == Filling::hidden_row || filling == Filling::infinite_row)
    hide_a_row(input, tensor, filling);
  return tensor;
}

}  // namespace

bool changes_any(Filling filling, const Graph& graph, const InputSizes& sizes) {
  return std::ranges::any_of(graph.inputs(), [&](const Value* input) {
    const auto chosen = sizes.find(input->name());
    return chosen != sizes.end() && is_changed_by(filling, *input, chosen->second);
  });
}

Tensors make_up_inputs(const Graph& graph, const InputSizes& sizes, uint64_t seed, Tensors given,
                       Filling filling) {
  size_t bytes = 0;
  for (const auto& [name, chosen] : sizes) {
    bytes += byte_size(input_named(graph, name).dtype(), chosen);
    if (bytes > limits::memory() / 8)
      fail("cannot make up input '{}': {} bytes are more than an eighth of the memory", name,
           bytes);
  }
  std::mt19937_64 random(seed);
  for (const Value* input : graph.inputs()) {
    if (const auto chosen = sizes.find(input->name()); chosen != sizes.end())
      given[input->name()] = generate(*input, chosen->second, filling, random);
  }
  return given;
}

Tensors generate_inputs(const Graph& graph, const InputSizes& sizes, uint64_t seed, Tensors given) {
  const InputSizes all = choose_sizes(graph, sizes, given, AxisSizes().choices);
  return make_up_inputs(graph, all, seed, std::move(given));
}

}  // namespace solder
