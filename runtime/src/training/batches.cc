#include "training/batches.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "inputs.h"
#include "solder/ir/gradient.h"
#include "solder/runtime/data.h"

namespace solder {
namespace {

bool is_data(const Value* input) {
  return !input->stored() && input->type().shape && input->type().rank() > 0;
}

bool leads_with(const Value* value, const Dim& batch) {
  if (!value || !value->type().shape || value->type().rank() == 0) return false;
  const Dim& first = value->type().dim(0);
  return !first.is_static() && first / batch * batch == first;
}

}  // namespace

Dataset::Dataset(Tensors arrays, const Graph& graph, bool splits)
    : arrays_(std::move(arrays)), splits_(splits) {
  const std::string* first = nullptr;
  for (auto& [name, array] : arrays_) {
    const Value& input = input_named(graph, name);
    if (converts(array.dtype(), input.dtype()))
      notes_.push_back(
          str("converted input {} from {} to {}", input, array.dtype(), input.dtype()));
    if (!splits || array.sizes().empty()) array = convert_for(input, array);
    if (!splits || array.sizes().empty()) continue;
    if (first && array.sizes()[0] != rows_)
      fail("array '{}' has {} rows, but '{}' has {}", *first, rows_, name, array.sizes()[0]);
    first = &name;
    rows_ = array.sizes()[0];
  }
  for (const Value* input : graph.inputs()) {
    if (!input->stored() && !arrays_.contains(input->name()))
      fail("input {} ({}) was not given", *input, input->type());
  }
  if (splits && (!first || rows_ == 0)) fail("the data has no rows");
}

Tensors Dataset::batch(std::span<const int64_t> rows, const Graph& graph) const {
  Tensors batch = arrays_;
  for (auto& [name, array] : batch) {
    if (!splits_ || array.sizes().empty()) continue;
    Ints sizes = array.sizes();
    sizes[0] = std::ssize(rows);
    Tensor part(array.dtype(), sizes);
    const size_t width = array.byte_size() / rows_;
    for (size_t i = 0; i < rows.size() && width > 0; ++i)
      std::memcpy(static_cast<char*>(part.mutable_data()) + i * width,
                  &array.bytes()[rows[i] * width], width);
    array = convert_for(input_named(graph, name), part);
  }
  return batch;
}

Ints shuffled_rows(int64_t count, uint64_t seed, int64_t epoch) {
  Ints rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  // std::shuffle may differ between libraries, and a checkpoint relies on this order.
  std::mt19937_64 random(seed ^ (epoch + 1) * 0x9e3779b97f4a7c15);
  for (size_t i = rows.size(); i > 1; --i) std::swap(rows[i - 1], rows[random() % i]);
  return rows;
}

Shard shard_of(int64_t count, int rank, int size) {
  return {count / size * rank + std::min<int64_t>(rank, count % size),
          count / size + (rank < count % size ? 1 : 0)};
}

void free_batch_axis(Graph& graph) {
  const Dim batch = Dim::named("solder batch");
  std::string fixed;
  for (Value* input : graph.inputs()) {
    if (!is_data(input)) continue;
    Type type = input->type().without_contents();
    if (type.dim(0).is_static()) fixed = str("input {} is {}", *input, type);
    type.shape->front() = batch;
    graph.set_type(input, type);
  }
  try {
    infer_types(graph);
    for (const Node* node : graph.nodes()) {
      const auto is_batched = [&](const Value* value) { return leads_with(value, batch); };
      const bool sums = node->op().starts_with("Reduce") || node->op().ends_with("Loss");
      if (sums || node->is("Shape") || is_grad(*node) ||
          std::ranges::none_of(node->inputs(), is_batched) || is_batched(node->output()))
        continue;
      fail("{} may rely on that", *node);
    }
  } catch (const Error& error) {
    fail("{}, so each batch must have that many rows ({}); export with a dynamic batch axis", fixed,
         error.what());
  }
}

const Node* dropout_across_rows(const Graph& graph) {
  const auto data = std::ranges::find_if(graph.inputs(), is_data);
  for (const Node* node : graph.nodes()) {
    if (data != graph.inputs().end() && node->def() && !is_grad(*node) &&
        !stream_attributes(*node).empty() && !leads_with(node->output(), (*data)->type().dim(0)))
      return node;
  }
  return nullptr;
}

}  // namespace solder
