#include <algorithm>
#include <cmath>
#include <numbers>

#include "solder/runtime/trainer.h"

namespace solder {

double Schedule::factor(int64_t steps_done) const {
  const auto ratio = [](int64_t a, int64_t b) {
    return static_cast<double>(a) / static_cast<double>(std::max<int64_t>(b, 1));
  };
  if (steps_done < warmup_steps) return ratio(steps_done + 1, warmup_steps);
  if (decay == Decay::none) return 1;
  const double way = std::min(1.0, ratio(steps_done - warmup_steps, total_steps - warmup_steps));
  return decay == Decay::linear ? 1 - way : (1 + std::cos(std::numbers::pi * way)) / 2;
}

std::string to_string(Schedule::Decay decay) {
  return decay == Schedule::Decay::none     ? "none"
         : decay == Schedule::Decay::linear ? "linear"
                                            : "cosine";
}

Schedule::Decay Schedule::decay_named(std::string_view name) {
  if (name == "none") return Decay::none;
  if (name == "linear") return Decay::linear;
  if (name == "cosine") return Decay::cosine;
  fail("unknown decay '{}'; choose from none, linear, cosine", name);
}

}  // namespace solder
