// Growing regions, by the bytes that it saves.
#pragma once

#include "lowering/regions/units.h"

namespace solder::passes {

/// The tapes that compute `results` from `members`. Empty if there are none.
std::optional<std::vector<Tape>> tapes_of(const Roles& roles, const Members& members,
                                          const std::vector<Need>& results);

/// `may_join` is asked about a node of each of two regions.
void grow_regions(const Roles& roles, Units& units, Regions kind,
                  const std::function<bool(const Node&, const Node&)>& may_join);

}  // namespace solder::passes
