#include "solder/ir/registry.h"

#include <algorithm>

namespace solder {

std::vector<std::string> Registry::history(std::string_view kind) const {
  const auto found = order_.find(kind);
  return found == order_.end() ? std::vector<std::string>() : found->second;
}

std::vector<std::string> Registry::names(std::string_view kind) const {
  std::vector<std::string> sorted = history(kind);
  std::ranges::sort(sorted);
  return sorted;
}

const void* Registry::find(std::string_view kind, std::string_view name) const {
  const auto table = tables_.find(kind);
  if (table == tables_.end()) return nullptr;
  const auto entry = table->second.find(name);
  return entry == table->second.end() ? nullptr : entry->second.get();
}

}  // namespace solder
