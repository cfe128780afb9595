#include "solder/ir/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>
#include <utility>

#include "solder/ir/error.h"

namespace solder {
namespace fs = std::filesystem;
namespace {

std::string system_reason() { return std::generic_category().message(errno); }

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

/// As /dev/stdout does. Such a link must not be replaced.
bool names_open_file(fs::path path) {
  constexpr int kMostLinks = 8;
  std::error_code no_link;
  for (int links = 0; links < kMostLinks && !no_link; ++links) {
    if (path.native().starts_with("/proc/self/fd/") || path.native().starts_with("/dev/fd/"))
      return true;
    path = fs::read_symlink(path, no_link);
  }
  return false;
}

/// So that after a power cut, no later change of name is there without this one.
void sync_names_beside(const fs::path& path) {
  const int folder = ::open(folder_of(path).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  ::fsync(folder);
  ::close(folder);
}

/// Tries names beside `path` until `create` makes a file of one. Empty if it cannot.
template <class Create>
fs::path temporary_beside(const fs::path& path, Create create) {
  for (int attempt = 0;; ++attempt) {
    fs::path name = path.parent_path() / str(".solder-{}-{}.tmp", ::getpid(), attempt);
    if (create(name.c_str())) return name;
    if (errno != EEXIST) return {};
  }
}

}  // namespace

bool has_extension(const fs::path& path, std::string_view extension) {
  return std::ranges::equal(path.extension().string(), extension, {},
                            [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; });
}

bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code missing;
  return fs::equivalent(a, b, missing);
}

std::string read_file(const fs::path& path) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"));
  if (!file) fail("cannot read {}: {}", path.string(), system_reason());
  std::string bytes;
  std::error_code no_size;
  if (const auto size = fs::file_size(path, no_size); !no_size) bytes.reserve(size);
  std::array<char, 1 << 16> block;
  while (const size_t count = std::fread(block.data(), 1, block.size(), file.get())) {
    bytes.append(block.data(), count);
  }
  if (std::ferror(file.get())) fail("cannot read {}: {}", path.string(), system_reason());
  return bytes;
}

MappedFile MappedFile::open(const fs::path& path) {
  std::error_code error;
  const size_t size = fs::file_size(path, error);
  if (error) fail("{}: {}", path.string(), error.message());
  if (size == 0) return {};
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail("{}: {}", path.string(), system_reason());
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const std::string reason = system_reason();
  ::close(descriptor);
  if (address == MAP_FAILED) fail("{}: {}", path.string(), reason);
  return {{static_cast<char*>(address), [size](char* first) { ::munmap(first, size); }}, size};
}

MappedFile MappedFile::copy_of(std::string_view bytes) {
  const auto owner = std::make_shared<std::string>(bytes);
  return {{owner, owner->data()}, bytes.size(), false};
}

void MappedFile::forget(size_t offset, size_t count) const {
  if (!is_mapped) return;
  const size_t within_page = offset % ::getpagesize();
  ::madvise(bytes.get() + offset - within_page, count + within_page, MADV_DONTNEED);
}

PendingFile::PendingFile(const fs::path& path) : path_(path) {
  struct stat existing{};
  const bool exists = ::stat(path.c_str(), &existing) == 0;
  const mode_t mode = exists ? existing.st_mode & 0777 : 0666;
  is_direct_ = exists && (!S_ISREG(existing.st_mode) || names_open_file(path));
  if (is_direct_) {
    descriptor_ = ::open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  } else if (::access("/proc/self/fd", F_OK) == 0) {
    // With no name until it is whole, it leaves nothing behind if the process is killed.
    descriptor_ = ::open(folder_of(path).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
  }
  if (descriptor_ < 0 && !is_direct_) {
    temporary_ = temporary_beside(path, [&](const char* name) {
      descriptor_ = ::open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
      return descriptor_ >= 0;
    });
  }
  if (descriptor_ < 0) fail_to_write();
}

PendingFile::~PendingFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void PendingFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write();
    if (written > 0) bytes.remove_prefix(written);
#ifdef SYNC_FILE_RANGE_WRITE
    // The disk works while the rest is written, which leaves `commit` little to wait for.
    if (written >= 1 << 20) ::sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
  }
}

void PendingFile::commit() {
  if (is_direct_) return;
  if (::fsync(descriptor_) != 0) fail_to_write();
  if (temporary_.empty()) {
    const std::string nameless = str("/proc/self/fd/{}", descriptor_);
    temporary_ = temporary_beside(path_, [&](const char* name) {
      return ::linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW) == 0;
    });
  }
  if (temporary_.empty() || ::close(std::exchange(descriptor_, -1)) != 0 ||
      ::rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail_to_write();
  }
  temporary_.clear();
  sync_names_beside(path_);
}

void PendingFile::fail_to_write() const {
  fail("cannot write {}: {}", path_.string(), system_reason());
}

bool link_over(const fs::path& from, const fs::path& to) {
  const fs::path temporary =
      temporary_beside(to, [&](const char* name) { return ::link(from.c_str(), name) == 0; });
  if (temporary.empty()) return false;
  const bool done = ::rename(temporary.c_str(), to.c_str()) == 0;
  done ? sync_names_beside(to) : static_cast<void>(::unlink(temporary.c_str()));
  return done;
}

void write_file(const fs::path& path, std::string_view bytes) {
  PendingFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace solder
