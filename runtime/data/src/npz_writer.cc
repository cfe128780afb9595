// Writing an .npz archive as a stream, through libzip's callbacks.
#include <zip.h>

#include <algorithm>
#include <cstring>
#include <deque>

#include "numpy.h"

namespace solder {
namespace {

/// libzip is C, so what a callback throws waits here.
struct Callback {
  std::exception_ptr* failure;
  zip_error_t error{};

  template <class Source>
  static zip_int64_t call(void* self, void* data, zip_uint64_t count, zip_source_cmd_t command) {
    auto& source = *static_cast<Source*>(self);
    if (command == ZIP_SOURCE_ERROR) return zip_error_to_data(&source.error, data, count);
    try {
      return source.handle(static_cast<char*>(data), count, command);
    } catch (...) {
      *source.failure = std::current_exception();
      zip_error_set(&source.error, ZIP_ER_WRITE, EIO);
      return -1;
    }
  }
};

struct Member : Callback {
  const std::string& name;
  const ElementReader& read;
  std::string header;
  size_t size, place = 0;

  zip_int64_t handle(char* data, size_t count, zip_source_cmd_t command) {
    switch (command) {
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_READABLE;
      case ZIP_SOURCE_OPEN: place = 0; return 0;
      case ZIP_SOURCE_STAT: {
        auto* facts = reinterpret_cast<zip_stat_t*>(data);
        zip_stat_init(facts);
        facts->valid = ZIP_STAT_SIZE;
        facts->size = size;
        return sizeof *facts;
      }
      case ZIP_SOURCE_READ:
        if (place < header.size()) {
          count = header.copy(data, count, place);
        } else {
          count = std::min(count, size - place);
          read(name, data, place - header.size(), count);
        }
        place += count;
        return static_cast<zip_int64_t>(count);
      default: return 0;
    }
  }
};

/// An archive that starts out empty. libzip writes in small pieces, so they are gathered.
struct Destination : Callback {
  PendingFile& file;
  std::string gathered;
  int64_t place = 0, size = 0;

  void flush() {
    file.write_at(place - std::ssize(gathered), gathered);
    gathered.clear();
  }

  zip_int64_t handle(char* data, size_t count, zip_source_cmd_t command) {
    switch (command) {
      case ZIP_SOURCE_SUPPORTS: return ZIP_SOURCE_SUPPORTS_WRITABLE;
      case ZIP_SOURCE_STAT: zip_error_set(&error, ZIP_ER_READ, ENOENT); return -1;
      case ZIP_SOURCE_TELL_WRITE: return place;
      case ZIP_SOURCE_SEEK_WRITE:
        flush();
        place = zip_source_seek_compute_offset(place, size, data, count, &error);
        return place < 0 ? -1 : 0;
      case ZIP_SOURCE_WRITE:
        gathered.append(data, count);
        place += static_cast<int64_t>(count);
        size = std::max(size, place);
        if (gathered.size() >= 1 << 20) flush();
        return static_cast<zip_int64_t>(count);
      case ZIP_SOURCE_COMMIT_WRITE: flush(); return 0;
      default: return 0;
    }
  }
};

}  // namespace

void write_npz(PendingFile& file, const Tensors& tensors, const ElementReader& read) {
  std::exception_ptr failure;
  Destination destination{{&failure}, file};
  std::deque<Member> members;
  zip_source_t* whole =
      zip_source_function_create(Callback::call<Destination>, &destination, nullptr);
  std::unique_ptr<zip_t, decltype(&zip_discard)> archive(
      whole ? zip_open_from_source(whole, ZIP_CREATE, nullptr) : nullptr, zip_discard);
  if (!archive) {
    zip_source_free(whole);
    fail("cannot start an .npz archive");
  }
  for (const auto& [name, tensor] : tensors) {
    const std::string header = npy_header(tensor);
    members.push_back({{&failure}, name, read, header, header.size() + tensor.byte_size()});
    zip_source_t* member =
        zip_source_function(archive.get(), Callback::call<Member>, &members.back());
    const zip_int64_t index =
        zip_file_add(archive.get(), (name + ".npy").c_str(), member, ZIP_FL_ENC_UTF_8);
    if (index < 0) zip_source_free(member);
    if (index < 0 || zip_set_file_compression(archive.get(), index, ZIP_CM_STORE, 0) != 0)
      fail("cannot store '{}': {}", name, zip_strerror(archive.get()));
  }
  zip_t* closing = archive.release();
  if (zip_close(closing) == 0) return;
  archive.reset(closing);
  if (failure) std::rethrow_exception(failure);
  fail("cannot build the .npz archive: {}", zip_strerror(closing));
}

void write_npz(PendingFile& file, const Tensors& tensors) {
  write_npz(file, tensors, [&](const std::string& name, void* host, size_t offset, size_t count) {
    tensors.at(name).bytes().copy(static_cast<char*>(host), count, offset);
  });
}

}  // namespace solder
