#include "solder/ir/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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

}  // namespace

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
  if (exists && !S_ISREG(existing.st_mode)) {
    descriptor_ = ::open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    int attempt = 0;
    do {
      temporary_ = path.parent_path() / str(".solder-{}-{}.tmp", ::getpid(), attempt++);
      descriptor_ = ::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                           exists ? existing.st_mode & 0777 : 0666);
    } while (descriptor_ < 0 && errno == EEXIST);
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
  if (temporary_.empty()) return;
  if (::fsync(descriptor_) != 0 || ::close(std::exchange(descriptor_, -1)) != 0 ||
      ::rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail_to_write();
  }
  temporary_.clear();
}

void PendingFile::fail_to_write() const {
  fail("cannot write {}: {}", path_.string(), system_reason());
}

void write_file(const fs::path& path, std::string_view bytes) {
  PendingFile file(path);
  file.write(bytes);
  file.commit();
}

}  // namespace solder
