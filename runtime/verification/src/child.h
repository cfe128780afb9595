#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "solder/ir/file.h"

namespace solder {

/// A process that lasts no longer than this. Its standard input is a socket, and it prints nothing.
class Child {
 public:
  /// It can read any file that a word names, even one of this process's that has no other name.
  explicit Child(std::vector<std::string> words);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  int socket() const { return socket_.get(); }
  /// Once it has hung up: the signal that ended it, or 0.
  int wait();

 private:
  Descriptor socket_;
  pid_t id_ = 0;
};

}  // namespace solder
