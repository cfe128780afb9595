#include "child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "solder/kernels/device.h"

namespace solder {

Child::Child(std::vector<std::string> words) {
  const auto refuse = [&] {
    return DeviceFailure(str("cannot start {}: {}", words[0], system_reason()));
  };
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) throw refuse();
  socket_ = Descriptor(ends[0]);
  const Descriptor far_end(ends[1]);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  std::vector<char*> arguments;
  for (std::string& word : words) {
    arguments.push_back(word.data());
    if (const auto file = descriptor_behind(word))
      posix_spawn_file_actions_adddup2(&actions, *file, *file);
  }
  arguments.push_back(nullptr);
  posix_spawn_file_actions_adddup2(&actions, far_end.get(), STDIN_FILENO);
  for (const int output : {STDOUT_FILENO, STDERR_FILENO})
    posix_spawn_file_actions_addopen(&actions, output, "/dev/null", O_WRONLY, 0);
  // With small pages, faulting in a large model's weights takes longer than running it.
  std::string huge_pages = "GLIBC_TUNABLES=glibc.malloc.hugetlb=1";
  std::vector<char*> variables = {huge_pages.data()};
  for (char** variable = environ; *variable; ++variable) variables.push_back(*variable);
  variables.push_back(nullptr);
  const int error =
      ::posix_spawn(&id_, arguments[0], &actions, nullptr, arguments.data(), variables.data());
  posix_spawn_file_actions_destroy(&actions);
  errno = error;
  if (error != 0) throw refuse();
}

Child::~Child() {
  if (id_ == 0) return;
  ::kill(id_, SIGKILL);
  wait();
}

int Child::wait() {
  int status = 0;
  TEMP_FAILURE_RETRY(::waitpid(id_, &status, 0));
  id_ = 0;
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

}  // namespace solder
