#pragma once

#include <cstddef>

namespace solder {

/// Whether a step computes activations again for its backward pass, so as not to keep them. That
/// changes no bit of its results.
struct Recomputing {
  bool always = false;  ///< As much as saves memory.
  /// Unless it is 0, as little as brings a plan's peak within so many bytes. Planning throws,
  /// saying what is needed, if no plan fits.
  size_t memory_limit = 0;
};

}  // namespace solder
