#pragma once

#include <string>

namespace solder {

/// A back end in a shared library, which only those who use it pay for.
struct Module {
  const char* library;   ///< Beside Solder's if it is there, else wherever the loader finds it.
  const char* variable;  ///< Of the environment, which gives another path.
  const char* symbol;
  const char* title;
  const char* needs;
  bool is_global = false;
};

/// The path that a file of that name has if it is beside Solder's library.
std::string beside_library(const char* name);

/// The address of its symbol. It stays loaded.
void* load_entry(const Module& module);

}  // namespace solder
