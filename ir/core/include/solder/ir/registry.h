#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "solder/ir/error.h"

namespace solder {

/// Holds named definitions of any kind: ops, passes. An `Entry` has a `name`, and its type a
/// `kKind`. Entries never move or leave. Adding is not thread-safe.
class Registry {
 public:
  /// Throws if the name is taken.
  template <class Entry>
  const Entry& add(Entry entry) {
    std::shared_ptr<const void>& place = tables_[Entry::kKind][entry.name];
    if (place) fail("there already is a registered {} named '{}'", Entry::kKind, entry.name);
    order_[Entry::kKind].push_back(entry.name);
    place = std::make_shared<const Entry>(std::move(entry));
    return *static_cast<const Entry*>(place.get());
  }

  template <class Entry>
  const Entry* find(std::string_view name) const {
    return static_cast<const Entry*>(find(Entry::kKind, name));
  }

  /// Throws, listing the valid names, if there is none.
  template <class Entry>
  const Entry& at(std::string_view name) const {
    if (const auto* entry = find<Entry>(name)) return *entry;
    fail("unknown {} '{}'; choose from {}", Entry::kKind, name, join(names(Entry::kKind)));
  }

  /// In the order in which they were added.
  std::vector<std::string> history(std::string_view kind) const;
  /// In alphabetical order.
  std::vector<std::string> names(std::string_view kind) const;

 private:
  const void* find(std::string_view kind, std::string_view name) const;

  using Table = std::map<std::string, std::shared_ptr<const void>, std::less<>>;
  std::map<std::string, Table, std::less<>> tables_;
  std::map<std::string, std::vector<std::string>, std::less<>> order_;
};

/// The registry that graphs and passes use unless given another. It starts with the built-in ops.
Registry& default_registry();

}  // namespace solder
