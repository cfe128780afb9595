#include <dlfcn.h>

#include "solder/passes/pass.h"

namespace solder {

std::vector<std::string> load_plugin(const std::filesystem::path& library) {
  // A bare name would send the loader to the system's folders.
  void* handle = dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) fail("cannot load the plugin {}", std::string(dlerror()));
  const auto entry = reinterpret_cast<decltype(&solder_register)>(dlsym(handle, "solder_register"));
  if (!entry)
    fail("{} is not a Solder plugin: it has no function solder_register", library.string());
  const auto before = std::ssize(pass_names());
  try {
    entry(default_registry());
  } catch (const Error& error) {
    fail("plugin {}: {}", library.string(), error.what());
  }
  const std::vector<std::string> all = default_registry().history(Pass::kKind);
  return {all.begin() + before, all.end()};
}

}  // namespace solder
