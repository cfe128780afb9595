#include "interruption.h"

#include <semaphore.h>

#include <atomic>
#include <cerrno>

#include "solder/ir/error.h"

namespace solder {
namespace {

// A signal's handler can reach nothing else.
std::atomic<bool> is_watching = false, is_signalled = false, is_urgent = false;
sem_t wake_up;

void note_signal(int signal) {
  is_signalled = true;
  if (signal != SIGTERM && signal != SIGHUP) return;
  is_urgent = true;
  const int reason = errno;
  sem_post(&wake_up);
  errno = reason;
}

}  // namespace

Interruption::Interruption(std::function<void()> hurry) {
  if (is_watching.exchange(true)) fail("another training job is running in this process");
  is_signalled = is_urgent = false;
  sem_init(&wake_up, 0, 0);
  watcher_ = std::thread([hurry = std::move(hurry)] {
    while (sem_wait(&wake_up) != 0) {
    }
    if (is_urgent) hurry();
  });
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGHUP, SIGPIPE}) {
    struct sigaction action{};
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART | (signal == SIGINT ? static_cast<int>(SA_RESETHAND) : 0);
    sigaction(signal, nullptr, &before_[signal]);
    // One that is ignored stays so, as under nohup.
    if (signal == SIGINT || before_[signal].sa_handler != SIG_IGN)
      sigaction(signal, &action, nullptr);
  }
}

Interruption::~Interruption() {
  sem_post(&wake_up);
  watcher_.join();
  for (const auto& [signal, action] : before_) sigaction(signal, &action, nullptr);
  is_watching = false;
}

bool Interruption::is_pending() { return is_signalled; }

}  // namespace solder
