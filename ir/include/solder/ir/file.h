#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace solder {

/// Throws with the system's reason.
std::string read_file(const std::filesystem::path& path);

/// Whether its name ends in `extension`, such as ".npz", in either case.
bool has_extension(const std::filesystem::path& path, std::string_view extension);
/// Whether both exist, and are one file.
bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b);

/// How much of a file tells its kind.
inline constexpr size_t kHeadBytes = 512;
/// Throws, saying what to do instead, if a file that starts so is one that people mistake for a
/// model or its data.
void refuse_lookalikes(std::string_view head);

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

/// A file that takes its name only on `commit`, by when it is whole on the disk. A device or a pipe
/// is written directly.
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
  bool is_direct_ = false;
};

/// Gives the file `from` the further name `to`, in place of whatever had that. Returns false,
/// changing nothing, if the file system cannot.
bool link_over(const std::filesystem::path& from, const std::filesystem::path& to);

/// The file appears whole or not at all.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace solder
