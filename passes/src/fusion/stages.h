#pragma once

#include <string>

#include "builtin.h"

// The parts that blocks are made of: the pattern of each, and the attributes that it gives the
// fused op. A stage's names end in `n`. The readers throw, and so decline, where a part cannot
// fuse.

namespace solder::passes {

Pat linear(const Pat& x, const std::string& n = "");
Pat maybe_dropout(const Pat& x, const std::string& n = "");
Pat activation(const Pat& x);
Pat norm(const Pat& x);

/// Of `linear` and the `maybe_dropout` after it.
void read_stage(const Match& m, Attributes& attributes, const std::string& n = "");
void read_activation(const Match& m, Attributes& attributes);
void read_norm(const Match& m, Attributes& attributes);
/// The Add named "sum" must not broadcast.
void check_residual(const Match& m);

/// The passes that give these parts their one spelling.
std::vector<std::string> raising_passes();

}  // namespace solder::passes
