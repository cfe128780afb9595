#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include <string_view>

namespace solder {

/// Throws with the system's reason.
std::string read_file(const std::filesystem::path& path);

/// A file's bytes, read when first touched. The file must not shrink while they are in use.
struct MappedFile {
  std::shared_ptr<char> bytes;
  size_t size = 0;
  bool is_mapped = true;

  /// Throws with the system's reason.
  static MappedFile open(const std::filesystem::path& path);
  static MappedFile copy_of(std::string_view bytes);
  /// Lets go of the memory behind a range that has been read. It can still be read again.
  void forget(size_t offset, size_t count) const;
};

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
