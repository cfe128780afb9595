#pragma once

#include <cstdint>

// Dropout's random stream. An element's fate depends only on the seed, the step, the node's stream
// id and the element's index, so it is the same fused or not, on any device and thread count.

namespace solder {

/// Lives in device memory, as two int64 elements.
struct RandomState {
  uint64_t seed = 0;
  uint64_t step = 0;
};

/// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
struct Philox {
  static constexpr int kRounds = 10;
  static constexpr uint32_t kMultiplier0 = 0xD2511F53;
  static constexpr uint32_t kMultiplier1 = 0xCD9E8D57;
  static constexpr uint32_t kKeyStep0 = 0x9E3779B9;
  static constexpr uint32_t kKeyStep1 = 0xBB67AE85;

  uint32_t word[4];

  /// The four random words for this counter.
  constexpr Philox encrypt(uint64_t key) const {
    Philox x = *this;
    auto key0 = static_cast<uint32_t>(key);
    auto key1 = static_cast<uint32_t>(key >> 32);
    for (int round = 0; round < kRounds; ++round, key0 += kKeyStep0, key1 += kKeyStep1) {
      const uint64_t a = uint64_t{kMultiplier0} * x.word[0];
      const uint64_t b = uint64_t{kMultiplier1} * x.word[2];
      x = {{static_cast<uint32_t>(b >> 32) ^ x.word[1] ^ key0, static_cast<uint32_t>(b),
            static_cast<uint32_t>(a >> 32) ^ x.word[3] ^ key1, static_cast<uint32_t>(a)}};
    }
    return x;
  }
};

/// The rows of a batch that one process takes. With no `rows`, all of them.
struct Shard {
  int64_t first = 0, rows = 0;

  bool operator==(const Shard&) const = default;
};

/// Element `i` of the batch is kept, and scaled, if word `i % 4` of group `i / 4` is at least the
/// threshold.
struct DropoutRule {
  uint32_t threshold = 0;
  uint32_t stream = 0;
  double scale = 1;
  uint64_t first = 0;  ///< Where in the batch this process's elements start.

  /// For a tensor of `count` elements, whose first axis follows the shard's rows.
  constexpr DropoutRule within(Shard shard, int64_t count) const {
    const bool follows = shard.rows > 0 && count % shard.rows == 0;
    return {threshold, stream, scale,
            static_cast<uint64_t>(follows ? count / shard.rows * shard.first : 0)};
  }

  /// `ratio` is in [0, 1).
  static constexpr DropoutRule of(double ratio, int64_t stream) {
    return {static_cast<uint32_t>(ratio * 0x1p32), static_cast<uint32_t>(stream ^ (stream >> 32)),
            1 / (1 - ratio)};
  }

  constexpr Philox words(const RandomState& state, uint64_t group) const {
    const Philox counter{{static_cast<uint32_t>(group), static_cast<uint32_t>(group >> 32), stream,
                          static_cast<uint32_t>(state.step)}};
    return counter.encrypt(state.seed);
  }

  constexpr bool keeps(const RandomState& state, uint64_t index) const {
    return words(state, (first + index) / 4).word[(first + index) % 4] >= threshold;
  }
};

}  // namespace solder
