// Writing files, whole or not at all.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "solder/ir/error.h"
#include "solder/ir/file.h"

namespace solder {
namespace fs = std::filesystem;
namespace {

constexpr const char* kOpenFiles = "/proc/self/fd";
constexpr mode_t kOwnerOnly = S_IRUSR | S_IWUSR;

fs::path folder_of(const fs::path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

/// As /dev/stdout does. Such a link must not be replaced.
bool names_open_file(fs::path path) {
  constexpr int kMostLinks = 8;
  std::error_code no_link;
  for (int links = 0; links < kMostLinks && !no_link; ++links) {
    if (descriptor_behind(path) || path.native().starts_with("/dev/fd/")) return true;
    path = fs::read_symlink(path, no_link);
  }
  return false;
}

/// So that after a power cut, no later change of name is there without this one.
void sync_names_beside(const fs::path& path) {
  const Descriptor folder(::open(folder_of(path).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::fsync(folder.get());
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

/// Reading a source decides: one that is only read-only says nothing of who may write.
mode_t mode_for_copy_of(const std::vector<std::string>& sources) {
  mode_t mode = DEFFILEMODE;
  for (const std::string& source : sources) {
    struct stat file{};
    if (::stat(source.c_str(), &file) != 0 || !S_ISREG(file.st_mode)) continue;
    if (!(file.st_mode & S_IRGRP)) mode &= ~S_IRWXG;
    if (!(file.st_mode & S_IROTH)) mode &= ~S_IRWXO;
  }
  return mode;
}

/// Owner, group, access list and mode. Where the group or the list cannot be kept, the rights that
/// went with them go to nobody else.
void copy_permissions(const fs::path& from, const struct stat& old, int to) {
  constexpr const char* kAccessList = "system.posix_acl_access";
  constexpr size_t kLongestList = 1 << 16;
  bool is_kept = ::fchown(to, old.st_uid, old.st_gid) == 0 || ::fchown(to, -1, old.st_gid) == 0;
  std::string list(kLongestList, '\0');
  const ssize_t size = ::getxattr(from.c_str(), kAccessList, list.data(), list.size());
  ::fremovexattr(to, kAccessList);
  if (is_kept && size > 0) is_kept = ::fsetxattr(to, kAccessList, list.data(), size, 0) == 0;
  ::fchmod(to, old.st_mode & (is_kept ? ACCESSPERMS : ACCESSPERMS & ~S_IRWXG));
}

bool is_named(const Descriptor& file, const fs::path& name) {
  struct stat held{};
  struct stat named{};
  return ::fstat(file.get(), &held) == 0 && ::stat(name.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

Descriptor file_in_memory() { return Descriptor(::memfd_create("solder", MFD_CLOEXEC)); }

}  // namespace

PendingFile::PendingFile() : path_("a file in memory"), file_(file_in_memory()) {
  if (!file_) fail_to_write();
}

PendingFile::PendingFile(const fs::path& path, const std::vector<std::string>& sources)
    : path_(path) {
  struct stat old{};
  const bool exists = ::stat(path.c_str(), &old) == 0;
  if (exists && (!S_ISREG(old.st_mode) || names_open_file(path))) {
    device_ = Descriptor(::open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
    if (device_) file_ = file_in_memory();
    if (!file_) fail_to_write();
    return;
  }
  const mode_t mode = exists ? kOwnerOnly : mode_for_copy_of(sources);
  // With no name until it is whole, it leaves nothing behind if the process is killed.
  if (::access(kOpenFiles, F_OK) == 0)
    file_ = Descriptor(::open(folder_of(path).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode));
  if (!file_) {
    temporary_ = temporary_beside(path, [&](const char* name) {
      file_ = Descriptor(::open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
      return static_cast<bool>(file_);
    });
  }
  if (!file_) fail_to_write();
  if (exists) copy_permissions(path, old, file_.get());
}

PendingFile::~PendingFile() {
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void PendingFile::write(std::string_view bytes) {
  write_to(file_.get(), bytes);
  // The disk works while the rest is written, which leaves `commit` little to wait for.
  if (bytes.size() >= 1 << 20) ::sync_file_range(file_.get(), 0, 0, SYNC_FILE_RANGE_WRITE);
}

void PendingFile::write_at(int64_t offset, std::string_view bytes) {
  if (::lseek(file_.get(), offset, SEEK_SET) < 0) fail_to_write();
  write(bytes);
}

fs::path PendingFile::readable_path() const {
  return temporary_.empty() ? fs::path(kOpenFiles) / std::to_string(file_.get()) : temporary_;
}

void PendingFile::flush() const {
  if (::fsync(file_.get()) != 0) fail_to_write();
}

void PendingFile::commit_as(const fs::path& path) {
  if (device_) {
    const MappedFile whole = MappedFile::open(readable_path());
    return write_to(device_.get(), {whole.bytes.get(), whole.size});
  }
  flush();
  if (temporary_.empty()) {
    const fs::path nameless = readable_path();
    temporary_ = temporary_beside(path, [&](const char* name) {
      return ::linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW) == 0;
    });
  }
  if (temporary_.empty() || ::close(file_.release()) != 0 ||
      ::rename(temporary_.c_str(), path.c_str()) != 0) {
    fail_to_write();
  }
  temporary_.clear();
  sync_names_beside(path);
}

void PendingFile::write_to(int descriptor, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write();
    if (written > 0) bytes.remove_prefix(written);
  }
}

void PendingFile::fail_to_write() const {
  fail("cannot write {}: {}", path_.string(), system_reason());
}

std::optional<int> descriptor_behind(const fs::path& path) {
  if (path.parent_path() != kOpenFiles) return std::nullopt;
  return static_cast<int>(std::strtol(path.filename().c_str(), nullptr, 10));
}

// Each holder removes the lock's file, so whoever waited on that one must take the next.
WriterLock::WriterLock(const fs::path& path)
    : name_(path.parent_path() /
            str(".solder-{:x}.lock", std::hash<std::string>()(path.filename()))) {
  do {
    file_ =
        Descriptor(::open(name_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, DEFFILEMODE));
    if (!file_ || TEMP_FAILURE_RETRY(::flock(file_.get(), LOCK_EX)) != 0)
      fail("cannot write {}: cannot lock {}: {}", path.string(), name_.string(), system_reason());
  } while (!is_named(file_, name_));
}

WriterLock::~WriterLock() { ::unlink(name_.c_str()); }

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
