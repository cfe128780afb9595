#include "uneven.h"

#include <algorithm>
#include <cstring>

#include "solder/runtime/data.h"

namespace solder {

UnevenArray::UnevenArray(Tensor elements, const Tensor& lengths, const Value& input)
    : elements_(std::move(elements)) {
  const std::string name = lengths_of(input.name());
  if (!is_integral(lengths.dtype()) || lengths.sizes().size() != 1)
    fail("array '{}' must have one integer for each example", name);
  const Type& type = input.type();
  const int64_t rank = std::ssize(elements_.sizes());
  if (rank == 0 || (type.shape && type.rank() != rank + 1))
    fail("input {} is {}, so it takes no examples of uneven length that have {} axes", input, type,
         rank);
  if (type.shape && type.dim(1).is_static()) fixed_length_ = type.dim(1).value();
  const int64_t total = elements_.sizes()[0];
  for (int64_t row = 0; row < lengths.size(); ++row) {
    const int64_t length = lengths.int_at(row);
    if (length < 0 || length > total - starts_.back())
      fail("row {} of '{}' is {}, which {} has no room for", row, name, length, input);
    if (length > fixed_length_.value_or(length))
      fail("input {} is {}, but row {} has length {}; export with a dynamic length", input, type,
           row, length);
    starts_.push_back(starts_.back() + length);
  }
  if (starts_.back() != total)
    fail("'{}' adds up to {}, but {} has {}", name, starts_.back(), input, total);
}

int64_t UnevenArray::row_of(int64_t index) const {
  const int64_t place = index / (elements_.size() / starts_.back());
  return std::ranges::upper_bound(starts_, place) - starts_.begin() - 1;
}

int64_t UnevenArray::padded_length(std::span<const int64_t> rows) const {
  int64_t longest = fixed_length_.value_or(1);
  for (const int64_t row : rows) longest = std::max(longest, length_of(row));
  return longest;
}

Tensor UnevenArray::padded(std::span<const int64_t> rows, int64_t length,
                           const Value& input) const {
  const std::span inner = std::span(elements_.sizes()).subspan(1);
  const size_t width = byte_size(elements_.dtype(), inner);
  const int64_t room = length * element_count(inner);
  Ints sizes = {std::ssize(rows), length};
  sizes.insert(sizes.end(), inner.begin(), inner.end());
  Tensor batch(elements_.dtype(), sizes);
  for (size_t i = 0; i < rows.size(); ++i) {
    std::memcpy(static_cast<char*>(batch.mutable_data()) + i * length * width,
                elements_.bytes().data() + starts_[rows[i]] * width, length_of(rows[i]) * width);
  }
  // The padding may not fit the array's own type, as -100 does not fit uint16.
  batch = convert_for(input, batch);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    for (int64_t at = length_of(rows[i]) * element_count(inner); at < room; ++at)
      batch.set(i * room + at, padding);
  }
  return batch;
}

}  // namespace solder
