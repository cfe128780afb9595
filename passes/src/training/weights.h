// What a stored tensor's name, readers and elements tell of it.
#pragma once

#include "solder/ir/graph.h"

namespace solder::passes {

/// Whether it is stored, of floats, and no part of the program.
bool may_be_weight(const Value& value);
/// Whether an exporter made its name up.
bool is_anonymous(const Value& weight);
/// The names of what the exporter made a weight from, such as `encoder.layer.0.query.weight`. None
/// if it kept its name, or nothing tells.
std::vector<std::string> aliases_of(const Value& weight);

/// What any Identity nodes before it copy.
Value* behind_copies(Value* value);
/// The first, or null.
const Node* reader_of(const Value& value, std::string_view op);
/// The stored term that is added to a MatMul's product, or null.
const Value* bias_after(const Node& product);

/// Whether it is the statistics of a batch norm or of the data, or class weights.
bool is_read_as_statistic(const Value& value);
/// Whether it is added to scores or replaces them, and is low enough to hide some.
bool hides_scores(const Value& value);
/// The number of different elements, counted no further than `most`.
size_t variety_of(const Tensor& tensor, size_t most);
bool is_transpose_of(const Tensor& copy, const Tensor& matrix);

}  // namespace solder::passes
