#pragma once

#include <cstddef>
#include <cstdint>

// What Solder refuses, so that no file can exhaust its stack, its time or the machine's memory.

namespace solder::limits {

/// Protobuf reads no deeper than this by default, so neither do other tools.
inline constexpr int kSubgraphDepth = 30;
/// Of functions that call functions, and at run time of subgraphs too.
inline constexpr int kCallDepth = 64;
/// With every call of a function replaced by its body.
constexpr int64_t expanded_nodes(int64_t listed) { return 2'000'000 + 100 * listed; }
/// Over all loops of a step.
inline constexpr int64_t kTrips = 100'000;
inline constexpr int64_t kTripsWhileVerifying = 10'000;
/// In a step's products, for the reference device to be a judge.
inline constexpr double kReferenceFlops = 2e9;

/// The bytes of memory that the machine has or its control group allows, or SOLDER_MEMORY_LIMIT.
size_t memory();
/// Throws if one allocation of that size is beyond `memory()`.
void require_memory(size_t bytes);

}  // namespace solder::limits
