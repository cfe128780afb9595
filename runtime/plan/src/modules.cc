#include "modules.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>

#include "solder/ir/error.h"

namespace solder {
namespace {

std::string path_of(const Module& module) {
  if (const char* path = std::getenv(module.variable); path && *path) return path;
  const std::string beside = beside_library(module.library);
  std::error_code error;
  return std::filesystem::exists(beside, error) ? beside : module.library;
}

}  // namespace

std::string beside_library(const char* name) {
  Dl_info own{};
  if (dladdr(reinterpret_cast<void*>(&path_of), &own) == 0) return name;
  return std::filesystem::path(own.dli_fname).replace_filename(name);
}

void* load_entry(const Module& module) {
  const std::string path = path_of(module);
  void* library = dlopen(path.c_str(), RTLD_NOW | (module.is_global ? RTLD_GLOBAL : RTLD_LOCAL));
  if (!library) {
    fail("cannot load the {} back end ({}); it needs {} to build and to run", module.title,
         std::string(dlerror()), module.needs);
  }
  void* entry = dlsym(library, module.symbol);
  if (!entry) fail("{} is not a Solder back end", path);
  return entry;
}

}  // namespace solder
