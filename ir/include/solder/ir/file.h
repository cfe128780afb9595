#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace solder {

/// Throws with the system's reason.
std::string read_file(const std::filesystem::path& path);

/// A file that is written under a temporary name, and takes its own only on `commit`.
/// A device or a pipe is written directly.
class PendingFile {
 public:
  explicit PendingFile(const std::filesystem::path& path);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void write(std::string_view bytes);
  void commit();

 private:
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  int descriptor_ = -1;
};

/// The file appears whole or not at all.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace solder
