#pragma once

#include <csignal>
#include <functional>
#include <map>
#include <thread>

namespace solder {

/// While it lasts, a signal to stop is noted, and does not end the process. A second Ctrl-C does.
/// One may exist at a time.
class Interruption {
 public:
  /// `hurry` is called once, on a thread of its own, on a signal that a kill may soon follow.
  explicit Interruption(std::function<void()> hurry);
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;
  ~Interruption();

  static bool is_pending();

 private:
  std::map<int, struct sigaction> before_;
  std::thread watcher_;
};

}  // namespace solder
