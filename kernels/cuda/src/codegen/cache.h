// What is slow to find out and the same for every process, on disk.
#pragma once

#include <optional>
#include <string>

namespace solder::cuda {

// An entry appears whole or not at all, and holds its key and a checksum. So processes may share
// the cache and be killed, and an entry that is damaged counts as missing. A cache that cannot be
// written costs only time.

std::optional<std::string> cached(const std::string& key);
void keep_in_cache(const std::string& key, const std::string& value);

}  // namespace solder::cuda
