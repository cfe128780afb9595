#include "progress.h"

#include <iostream>
#include <utility>

namespace solder::cli {

void ProgressBar::show(int64_t step, double loss) {
  if (!is_drawn_) return console_.say("step {}: loss {:.7g}", step, loss);
  const Clock::time_point now = Clock::now();
  if (step != last_ && now - drawn_ < std::chrono::milliseconds(100)) return;
  drawn_ = now;
  is_open_ = true;
  constexpr int64_t kWidth = 20;
  const double rate =
      static_cast<double>(step - first_) / std::chrono::duration<double>(now - start_).count();
  const auto left = static_cast<int64_t>(static_cast<double>(last_ - step) / rate);
  std::cerr << str("\r[{:<{}}] {}/{}  loss {:.4g}  {:.1f} steps/s  {}:{:02}:{:02} left\x1b[K",
                   std::string(kWidth * step / last_, '#'), kWidth, step, last_, loss, rate,
                   left / 3600, left / 60 % 60, left % 60);
}

void ProgressBar::end_line() {
  if (std::exchange(is_open_, false)) std::cerr << '\n';
}

}  // namespace solder::cli
