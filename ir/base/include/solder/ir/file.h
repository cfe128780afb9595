#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace solder {

/// Throws with the system's reason.
std::string read_file(const std::filesystem::path& path);

/// Whether its name ends in `extension`, such as ".npz", in either case.
bool has_extension(const std::filesystem::path& path, std::string_view extension);
/// Whether both exist, and are one file.
bool is_same_file(const std::filesystem::path& a, const std::filesystem::path& b);

/// `beside` with `.KIND.EXTENSION` for its extension, and a number if a file has that name.
std::filesystem::path unused_path(const std::filesystem::path& beside, const char* kind,
                                  const char* extension);

/// How much of a file tells its kind.
inline constexpr size_t kHeadBytes = 512;
/// Throws, saying what to do instead, if a file that starts so is one that people mistake for a
/// model or its data.
void refuse_lookalikes(std::string_view head);
/// Whether its extension is that of a well-known kind of file.
bool names_a_format(const std::filesystem::path& path);
/// Throws if other programs would take a model of that name for a file of another format.
void refuse_misleading_model_name(const std::filesystem::path& path);

/// Owns an open file.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }
  int release() { return std::exchange(number_, -1); }

 private:
  int number_;
};

/// What `errno` means.
std::string system_reason();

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
/// gets its bytes then.
class PendingFile {
 public:
  /// One that stays in memory, and is never committed.
  PendingFile();
  /// It has the permissions of the file that it replaces. If it is new, it is open to nobody to
  /// whom one of `sources` is closed.
  explicit PendingFile(const std::filesystem::path& path,
                       const std::vector<std::string>& sources = {});
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void write(std::string_view bytes);
  /// Later writes go on from there.
  void write_at(int64_t offset, std::string_view bytes);
  /// Where it can be read until it is committed. See `descriptor_behind`.
  std::filesystem::path readable_path() const;
  /// Waits for the disk, which otherwise `commit` does. Another thread may read it meanwhile.
  void flush() const;
  void commit() { commit_as(path_); }
  /// `path` is in the folder of the one that it was made for.
  void commit_as(const std::filesystem::path& path);

 private:
  void write_to(int descriptor, std::string_view bytes) const;
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  std::filesystem::path temporary_;
  Descriptor file_, device_;
};

/// The descriptor that another process must inherit to read a file with no name by that path.
std::optional<int> descriptor_behind(const std::filesystem::path& path);

/// While this lasts, any other for the same path waits, in this process or another.
class WriterLock {
 public:
  explicit WriterLock(const std::filesystem::path& path);
  WriterLock(const WriterLock&) = delete;
  WriterLock& operator=(const WriterLock&) = delete;
  ~WriterLock();

 private:
  std::filesystem::path name_;
  Descriptor file_;
};

/// A text that changes whenever the file is written or replaced. Empty unless it is a regular file.
std::string edition_of(const std::filesystem::path& path);

/// Gives the file `from` the further name `to`, in place of whatever had that. Returns false,
/// changing nothing, if the file system cannot.
bool link_over(const std::filesystem::path& from, const std::filesystem::path& to);

/// The file appears whole or not at all.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace solder
