#include "solder/ir/registry.h"

namespace solder {

std::vector<std::string> Registry::names(std::string_view kind) const {
  std::vector<std::string> names;
  if (const auto table = tables_.find(kind); table != tables_.end()) {
    for (const auto& [name, entry] : table->second) names.push_back(name);
  }
  return names;
}

const void* Registry::find(std::string_view kind, std::string_view name) const {
  const auto table = tables_.find(kind);
  if (table == tables_.end()) return nullptr;
  const auto entry = table->second.find(name);
  return entry == table->second.end() ? nullptr : entry->second.get();
}

}  // namespace solder
