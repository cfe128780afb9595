#include "solder/kernels/collective.h"

#include <algorithm>
#include <thread>
#include <vector>

namespace solder {
namespace {

/// Each byte as a number, since a sum does not keep every float's bits.
void write_numbers(std::span<const std::byte> bytes, float* numbers) {
  std::ranges::transform(bytes, numbers, std::to_integer<uint8_t>);
}

void read_numbers(std::span<const float> numbers, std::byte* bytes) {
  std::ranges::transform(numbers, bytes,
                         [](float x) { return std::byte(static_cast<uint8_t>(x)); });
}

}  // namespace

void Collective::sum_parts(std::span<const float> all, std::span<float> own) {
  std::vector<float> sums(all.begin(), all.end());
  sum(sums);
  std::copy_n(&sums[rank() * own.size()], own.size(), own.begin());
}

void Collective::gather(std::span<std::byte> all) {
  const size_t each = all.size() / size();
  std::vector<float> numbers(all.size());
  write_numbers(all.subspan(rank() * each, each), numbers.data() + rank() * each);
  sum(numbers);
  read_numbers(numbers, all.data());
}

void Collective::tell(std::span<std::byte> bytes, int from, std::optional<int> to) {
  std::vector<float> numbers(bytes.size());
  if (rank() == from) write_numbers(bytes, numbers.data());
  sum(numbers);
  if (to.value_or(rank()) == rank()) read_numbers(numbers, bytes.data());
}

void Collective::wait_until(const std::function<bool()>& is_done) {
  while (!is_done()) std::this_thread::yield();
}

}  // namespace solder
