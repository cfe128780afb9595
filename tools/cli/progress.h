#pragma once

#include <chrono>

#include "common.h"

namespace solder::cli {

/// On a terminal, one line that is redrawn. Otherwise a line for each step.
class ProgressBar {
 public:
  ProgressBar(const Console& console, bool is_drawn, int64_t first, int64_t last)
      : console_(console), is_drawn_(is_drawn), first_(first), last_(last) {}
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { end_line(); }

  void show(int64_t step, double loss);
  /// Before anything else is printed.
  void end_line();

 private:
  using Clock = std::chrono::steady_clock;

  const Console& console_;
  bool is_drawn_;
  int64_t first_, last_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_;
  bool is_open_ = false;
};

}  // namespace solder::cli
