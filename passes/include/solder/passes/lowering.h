#pragma once

#include "solder/kernels/device.h"
#include "solder/passes/pass.h"

namespace solder {

/// What a device's passes know of it, and of the sizes that the graph first runs with.
struct LoweringTarget {
  /// For a node with static sizes.
  std::function<bool(const Node&)> has_kernel;
  /// Whether the user has given its op a kernel, which no region may take the place of.
  std::function<bool(const Node&)> has_own_kernel;
  /// Whether two nodes come from one node of the graph that is planned.
  std::function<bool(const Node&, const Node&)> have_one_source;
  bool crosses_nodes = true;  ///< If not, no pass joins nodes that do not.
  Regions regions = Regions::none;
  bool takes_halves = false;  ///< Its products take 16-bit operands as they are.
  ChannelsLast channels_last = ChannelsLast::nothing;
  AttentionTiling attention = AttentionTiling::none;
  std::vector<Type> input_types;  ///< Static, for each input of the graph.
  /// For each input that is carried from step to step, the output that is its next value.
  std::vector<std::optional<size_t>> next_outputs;
  int64_t processes = 0;  ///< That run the graph together, or 0 if this one is on its own.
  /// A weight is cast or joined where it is needed, though that takes more launches.
  bool saves_memory = false;
};

/// With this pass skipped, no kernel does the work of two nodes of the graph that is planned.
inline constexpr const char* kFuseRegions = "fuse_regions";
/// `skipped`, and that. An unfused graph that is run so is an independent witness of a fused one.
std::vector<std::string> unfused(std::vector<std::string> skipped = {});

/// They rewrite a flat graph until the device has a kernel for each node that can be given one. The
/// result is right for any sizes, but the device may lack a kernel for others than the first.
std::vector<Pass> lowering_passes(const LoweringTarget& target);
/// Those of all devices, to list them.
std::vector<Pass> all_lowering_passes();
/// Whether one of those has that name.
bool is_lowering_pass(std::string_view name);

}  // namespace solder
