#include "numpy.h"

#include <zip.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <utility>

#include "solder/ir/error.h"
#include "solder/ir/file.h"
#include "solder/ir/limits.h"

namespace solder {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

using Code = std::pair<std::string_view, DType>;
constexpr auto kCodes = std::to_array<Code>({
    {"f2", DType::float16},
    {"f4", DType::float32},
    {"f8", DType::float64},
    {"b1", DType::boolean},
    {"i1", DType::int8},
    {"i2", DType::int16},
    {"i4", DType::int32},
    {"i8", DType::int64},
    {"u1", DType::uint8},
    {"u2", DType::uint16},
    {"u4", DType::uint32},
    {"u8", DType::uint64},
});

/// The text between `open` and `close` that follows `key` in the header's dictionary.
std::string_view field(std::string_view header, std::string_view key, char open,
                       std::string_view close) {
  const size_t at = header.find(key);
  const size_t first = at == std::string_view::npos ? at : header.find(open, at + key.size());
  const size_t last =
      first == std::string_view::npos ? first : header.find_first_of(close, first + 1);
  if (last == std::string_view::npos) fail("its header has no {}", key);
  return header.substr(first + 1, last - first - 1);
}

Ints parse_sizes(std::string_view text) {
  Ints sizes;
  while (text.find_first_not_of(", ") != std::string_view::npos) {
    text.remove_prefix(text.find_first_not_of(", "));
    const auto [end, error] =
        std::from_chars(text.data(), text.data() + text.size(), sizes.emplace_back());
    if (error != std::errc()) fail("its shape is malformed");
    text.remove_prefix(end - text.data());
    if (text.starts_with('L')) text.remove_prefix(1);  // As Python 2 wrote them.
  }
  return sizes;
}

template <auto kFree>
struct Freer {
  void operator()(auto* pointer) const { kFree(pointer); }
};
using Archive = std::unique_ptr<zip_t, Freer<zip_discard>>;
using Source = std::unique_ptr<zip_source_t, Freer<zip_source_free>>;

Archive open_archive(const Source& source) {
  Archive archive(source ? zip_open_from_source(source.get(), ZIP_RDONLY, nullptr) : nullptr);
  if (!archive) fail("it is not an .npz archive, or it is truncated");
  zip_source_keep(source.get());
  return archive;
}

/// Reads block by block, so that a size which an archive merely claims allocates nothing.
template <class Read>
std::string read_all(Read read) {
  std::string bytes;
  std::array<char, 1 << 16> block;
  while (const zip_int64_t count = read(block.data(), block.size())) {
    if (count < 0) fail("its data is damaged");
    bytes.append(block.data(), count);
  }
  return bytes;
}

/// From the layout in which the first axis is the dense one.
std::string in_row_order(std::string_view bytes, const Ints& sizes, size_t width) {
  std::string rows(bytes.size(), '\0');
  Ints index(sizes.size());
  for (size_t from = 0; from < bytes.size(); from += width) {
    int64_t to = 0;
    for (size_t axis = 0; axis < sizes.size(); ++axis) to = to * sizes[axis] + index[axis];
    std::memcpy(&rows[to * width], &bytes[from], width);
    for (size_t axis = 0; axis < sizes.size() && ++index[axis] == sizes[axis]; ++axis)
      index[axis] = 0;
  }
  return rows;
}

}  // namespace

NpyHeader NpyHeader::parse(std::string_view bytes) {
  constexpr size_t kLengthAt = 8;
  constexpr size_t kMostAxes = 64;
  refuse_lookalikes(bytes);
  if (!bytes.starts_with(kMagic) || bytes.size() < kLengthAt + 4) fail("it is not an .npy array");
  const size_t width = bytes[kMagic.size()] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, bytes.data() + kLengthAt, width);
  if (length > bytes.size() - kLengthAt - width) fail("it is truncated");
  const std::string_view text = bytes.substr(kLengthAt + width, length);

  if (field(text, "'descr'", ':', "'").find('[') != std::string_view::npos)
    throw NotNumbers("its elements are records; save each field as an array of its own");
  const std::string_view code = field(text, "'descr'", '\'', "'");
  const std::string_view kind = code.substr(std::min<size_t>(1, code.size()));
  if (kind.starts_with('O'))
    throw NotNumbers(
        "it holds pickled Python objects, as NumPy makes of rows of unequal length; save numbers");
  const auto* known = std::ranges::find(kCodes, kind, &Code::first);
  if (known == kCodes.end())
    throw NotNumbers(str("its element type '{}' is not a plain number", code));
  NpyHeader header{
      known->second, parse_sizes(field(text, "'shape'", '(', ")")), kLengthAt + width + length,
      code[0] == '>',
      field(text, "'fortran_order'", ':', ",}").find("True") != std::string_view::npos};
  if (header.sizes.size() > kMostAxes) fail("it has more than {} axes", kMostAxes);
  return header;
}

Tensor parse_npy(std::string_view bytes) {
  const NpyHeader header = NpyHeader::parse(bytes);
  bytes.remove_prefix(header.offset);
  const size_t width = bits(header.dtype) / 8;
  const bool reorders = header.is_fortran && bytes.size() == byte_size(header.dtype, header.sizes);
  Tensor tensor(header.dtype, header.sizes,
                reorders ? in_row_order(bytes, header.sizes, width) : std::string(bytes));
  char* const elements = static_cast<char*>(tensor.mutable_data());
  for (size_t at = 0; header.is_big_endian && at < bytes.size(); at += width)
    std::reverse(elements + at, elements + at + width);
  return tensor;
}

std::string npy_header(const Tensor& tensor) {
  const auto* known = std::ranges::find(kCodes, tensor.dtype(), &Code::second);
  if (known == kCodes.end()) fail("NumPy has no type {}; write a folder instead", tensor.dtype());
  std::string sizes;
  for (const int64_t size : tensor.sizes()) sizes += str("{},", size);
  std::string header =
      str("{{'descr': '<{}', 'fortran_order': False, 'shape': ({})}}", known->first, sizes);
  constexpr size_t kPrefix = 10;
  constexpr size_t kAlignment = 64;
  header.append(kAlignment - 1 - (kPrefix + header.size()) % kAlignment, ' ').push_back('\n');
  std::string bytes(kMagic);
  bytes += {1, 0, static_cast<char>(header.size()), static_cast<char>(header.size() >> 8)};
  return bytes.append(header);
}

Tensors parse_npz(std::string_view bytes,
                  const std::function<bool(const std::string&)>& may_be_spare,
                  const ArrayTaker& take) {
  refuse_lookalikes(bytes);
  const Source source(zip_source_buffer_create(bytes.data(), bytes.size(), 0, nullptr));
  const Archive archive = open_archive(source);
  Tensors tensors;
  size_t total = 0;
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive.get(), 0); ++i) {
    const char* entry = zip_get_name(archive.get(), i, 0);
    const std::unique_ptr<zip_file_t, Freer<zip_fclose>> file(zip_fopen_index(archive.get(), i, 0));
    if (!entry || !file) fail("{}", zip_strerror(archive.get()));
    std::string name = entry;
    if (name.ends_with(".npy")) name.resize(name.size() - 4);
    try {
      zip_stat_t claimed{};
      zip_stat_index(archive.get(), i, 0, &claimed);
      if (claimed.size > limits::memory() / 2 - total)
        fail("unpacked, the archive takes more than half of the memory");
      Tensor tensor = parse_npy(read_all([&](char* to, size_t count) {
        const zip_int64_t got = zip_fread(file.get(), to, count);
        if (got < 0 || std::cmp_greater(got, claimed.size)) return zip_int64_t{-1};
        claimed.size -= got;
        return got;
      }));
      if (take) take(name, tensor);
      total += tensor.data() ? tensor.byte_size() : 0;
      if (!tensors.emplace(name, tensor).second) fail("it is there twice");
    } catch (const Error& error) {
      if (!dynamic_cast<const NotNumbers*>(&error) || !may_be_spare || !may_be_spare(name))
        fail("array '{}': {}", name, error.what());
      tensors.emplace(name, Tensor());
    }
  }
  return tensors;
}

Tensors read_npz(const MappedFile& file, const ArrayTaker& take) {
  return parse_npz({file.bytes.get(), file.size}, {}, [&](const std::string& name, Tensor& array) {
    file.forget(0, file.size);
    take(name, array);
  });
}

}  // namespace solder
