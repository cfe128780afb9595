#include "codegen/cache.h"

#include <cstdlib>

#include "solder/ir/error.h"
#include "solder/ir/file.h"

namespace solder::cuda {
namespace {

namespace fs = std::filesystem;

/// Empty if the user has no home.
fs::path cache_folder() {
  for (const auto& [variable, within] : {std::pair("SOLDER_CACHE_DIR", "."),
                                         {"XDG_CACHE_HOME", "solder"},
                                         {"HOME", ".cache/solder"}}) {
    const char* folder = std::getenv(variable);
    if (folder && *folder) return (fs::path(folder) / within / "").lexically_normal().parent_path();
  }
  return {};
}

std::string digest(std::string_view bytes) {
  return str("{:016x}", std::hash<std::string_view>()(bytes));
}

std::string entry_for(const std::string& key, std::string_view value) {
  return str("{}\n{}\n{}{}", digest(value), key.size(), key, value);
}

}  // namespace

std::optional<std::string> cached(const std::string& key) {
  if (cache_folder().empty()) return std::nullopt;
  try {
    const std::string entry = read_file(cache_folder() / digest(key));
    std::string value = entry.substr(std::min(entry.size(), entry_for(key, "").size()));
    if (entry == entry_for(key, value)) return value;
  } catch (const Error&) {
    return std::nullopt;
  }
  return std::nullopt;
}

void keep_in_cache(const std::string& key, const std::string& value) {
  const fs::path folder = cache_folder();
  if (folder.empty()) return;
  // What is kept here gets run, so a new folder is its owner's alone.
  if (std::error_code error; fs::create_directories(folder, error))
    fs::permissions(folder, fs::perms::owner_all, error);
  try {
    write_file(folder / digest(key), entry_for(key, value));
  } catch (const Error&) {
    return;
  }
}

}  // namespace solder::cuda
