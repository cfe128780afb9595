#pragma once

#include <cstdint>

namespace solder {

/// What an attention's masks do to one square tile of its scores. MaskCover gives one for each.
enum class Cover : uint8_t {
  hidden,  ///< Each weight is 0.
  clear,   ///< Nothing.
  mixed,   ///< Anything, so this is never wrong.
};
inline constexpr int kCoverTile = 64;

/// A score is hidden if the masks put it this far below another in its row. So a row that they
/// lower throughout is computed, and gives what its softmax gives.
inline constexpr float kHidingGap = 1e30F;

}  // namespace solder
