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
/// activation(linear(x)), alone or times a gate: a second linear layer, or the first one's other
/// half.
Pat expansion(const Pat& x, const std::string& n = "");
/// a·branch + b·residual, where each factor is optional.
Pat residual_sum(const Pat& branch, const Pat& residual);
Pat norm(const Pat& x);

/// Of `linear` and the `maybe_dropout` after it.
void read_stage(const Match& m, Attributes& attributes, const std::string& n = "");
void read_dropout(const Match& m, Attributes& attributes, const std::string& n = "");
void read_activation(const Node& node, Attributes& attributes);
/// Also reads the stage. Returns its weight and its bias, those of a gate included.
Exprs read_expansion(const Match& m, Attributes& attributes, const std::string& n = "");
void read_residual(const Match& m, Attributes& attributes);
void read_residual_scales(const Match& m, Attributes& attributes);
void read_norm(const Match& m, Attributes& attributes);

/// The weight and the bias of one Linear that gives the results of all these side by side. The
/// weight is stored like the first one's.
Exprs side_by_side(Builder& builder, const std::vector<const Node*>& linears);
/// The columns that a Linear gives. Throws unless that is a fixed number.
int64_t width_of(const Node& linear);

/// From [batch, length, heads, size] to [batch, heads, length, size], or back.
Pat swapped_heads(const Pat& x);
/// Whether those are [batch, length, heads·size] and [batch, length, heads, size].
bool splits_heads(const Type& merged, const Type& split);

/// The passes that give these parts their one spelling.
std::vector<std::string> raising_passes();

}  // namespace solder::passes
