// Kernels that draw numbers. Element `i` comes from word `i` of the node's stream, as a mask does.
#include <cmath>
#include <numbers>

#include "elements.h"
#include "solder/ir/op_attributes.h"
#include "solder/ir/random_ops.h"

namespace solder::reference {
namespace {

class Draws {
 public:
  explicit Draws(KernelContext& context)
      : count_(element_count(context.output_sizes())),
        state_(context.random()),
        stream_(DropoutRule::of(0, context.attributes().as<attr::Dropout>().seed)
                    .within(context.shard(), count_)) {}

  /// Calls `take(i, words, k)` for each element of the result, whose word is `words.word[k]`.
  template <class Take>
  void for_each(Take take) const {
    Philox words{};
    for (int64_t i = 0; i < count_; ++i) {
      const uint64_t at = stream_.first + i;
      if (i == 0 || at % 4 == 0) words = stream_.words(*state_.get(), at / 4);
      take(i, words, at % 4);
    }
  }

 private:
  int64_t count_;
  Buffer<const RandomState> state_;
  DropoutRule stream_;
};

/// In (0, 1).
double fraction_of(uint32_t word) { return (word + 0.5) * 0x1p-32; }

DType real_result(const KernelContext& context) {
  const DType dtype = context.output_type().dtype;
  if (!is_float(dtype)) fail("drawing {} numbers is not supported", dtype);
  return dtype;
}

Kernel draw_uniform(KernelContext& context) {
  return [dtype = real_result(context), draws = Draws(context), y = context.output(),
          a = context.attributes().as<attr::RandomUniform>()] {
    draws.for_each([&](int64_t i, const Philox& words, size_t k) {
      write_element(y.get(), dtype, i, std::lerp(a.low, a.high, fraction_of(words.word[k])));
      // The range leaves out its end, which rounding may reach.
      if (read_element<double>(y.get(), dtype, i) == a.high)
        write_element<double>(y.get(), dtype, i, a.low);
    });
  };
}

// Box and Muller's method, which makes two numbers of two words.
Kernel draw_normal(KernelContext& context) {
  real_result(context);
  return [draws = Draws(context), y = Writer(context),
          a = context.attributes().as<attr::RandomNormal>()] {
    double pair[2] = {};
    draws.for_each([&](int64_t i, const Philox& words, size_t k) {
      if (i == 0 || k % 2 == 0) {
        const double radius = std::sqrt(-2 * std::log(fraction_of(words.word[k & 2])));
        const double angle = 2 * std::numbers::pi * fraction_of(words.word[k | 1]);
        pair[0] = radius * std::cos(angle);
        pair[1] = radius * std::sin(angle);
      }
      y.set(i, a.mean + a.scale * pair[k % 2]);
    });
  };
}

Kernel draw_bernoulli(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  return [draws = Draws(context), chances = Reader<double>(context, 0), y = Writer(context)] {
    draws.for_each([&](int64_t i, const Philox& words, size_t k) {
      y.set(i, fraction_of(words.word[k]) < chances[i] ? 1.0 : 0.0);
    });
  };
}

/// The running sums of one row's probabilities, up to a factor.
void sum_chances(const Reader<double>& logits, int64_t first, std::span<double> sums) {
  double top = -HUGE_VAL;
  for (int64_t k = 0; k < std::ssize(sums); ++k) top = greatest(top, logits[first + k]);
  if (!std::isfinite(top)) fail("Multinomial cannot draw from a row whose maximum is {}", top);
  double total = 0;
  for (int64_t k = 0; k < std::ssize(sums); ++k) {
    total += std::exp(logits[first + k] - top);
    sums[k] = total;
  }
}

Kernel draw_classes(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  const int64_t classes = context.input_sizes(0)[1];
  return [classes, samples = context.output_sizes()[1], draws = Draws(context),
          logits = Reader<double>(context, 0), y = Writer(context),
          scratch = context.scratch<double>(classes)] {
    const std::span sums(scratch.get(), static_cast<size_t>(classes));
    draws.for_each([&](int64_t i, const Philox& words, size_t k) {
      if (i % samples == 0) sum_chances(logits, i / samples * classes, sums);
      const double point = fraction_of(words.word[k]) * sums.back();
      y.set<int64_t>(i, std::ranges::upper_bound(sums, point) - sums.begin());
    });
  };
}

}  // namespace

void add_random_kernels(KernelTable& table) {
  for (const char* op : {"RandomUniform", "RandomUniformLike"}) table.add(op, draw_uniform);
  for (const char* op : {"RandomNormal", "RandomNormalLike"}) table.add(op, draw_normal);
  table.add("Bernoulli", draw_bernoulli);
  table.add("Multinomial", draw_classes);
}

}  // namespace solder::reference
