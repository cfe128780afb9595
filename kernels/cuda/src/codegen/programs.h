// The generated kernels that one GPU has loaded.
#pragma once

#include <map>
#include <optional>

#include "codegen/compiler.h"
#include "status.h"

namespace solder::cuda {

class Programs {
 public:
  struct Program {
    Owned<cudaLibrary_t> library;
    cudaKernel_t kernel = nullptr;
  };

  explicit Programs(int capability) : capability_(capability) {}

  /// It lasts as long as this does, and has its kernel after the next `load`.
  const Program& request(std::string text);
  /// Takes what has been requested from the cache, and compiles the rest in parallel.
  void load();

 private:
  int capability_;
  std::optional<Compiler> compiler_;
  std::map<std::string, Program> programs_;
  std::vector<std::pair<const std::string, Program>*> pending_;
};

}  // namespace solder::cuda
