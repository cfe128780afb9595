// Reading files.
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

#include "solder/ir/error.h"

namespace solder {
namespace fs = std::filesystem;

Descriptor::~Descriptor() {
  if (number_ >= 0) ::close(number_);
}

std::string system_reason() { return std::generic_category().message(errno); }

std::string edition_of(const fs::path& path) {
  struct stat file{};
  if (::stat(path.c_str(), &file) != 0 || !S_ISREG(file.st_mode)) return "";
  return str("{} {}.{}", file.st_ino, file.st_mtim.tv_sec, file.st_mtim.tv_nsec);
}

bool has_extension(const fs::path& path, std::string_view extension) {
  return std::ranges::equal(path.extension().string(), extension, {},
                            [](char c) { return c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c; });
}

std::filesystem::path unused_path(const std::filesystem::path& beside, const char* kind,
                                  const char* extension) {
  std::error_code none;
  for (int count = 1;; ++count) {
    std::filesystem::path path = std::filesystem::path(beside).replace_extension(
        str(".{}{}{}", kind, count == 1 ? "" : std::to_string(count), extension));
    if (!std::filesystem::exists(std::filesystem::symlink_status(path, none))) return path;
  }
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
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) fail("{}: {}", path.string(), system_reason());
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED) fail("{}: {}", path.string(), system_reason());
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

}  // namespace solder
