#include "batches.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <ranges>

#include "inputs.h"
#include "padding.h"
#include "solder/ir/gradient.h"
#include "solder/runtime/data.h"

namespace solder {
namespace {

bool leads_with(const Value* value, const Dim& batch) {
  if (!value || !value->type().shape || value->type().rank() == 0) return false;
  const Dim& first = value->type().dim(0);
  if (!batch.name().empty() && first.name() == batch.name()) return true;
  return !first.is_static() && first / batch * batch == first;
}

/// `sizes` with or without a last axis of 1, as `input` has: labels come both ways.
Ints fitted(Ints sizes, const Type& input) {
  const int64_t rank = std::ssize(sizes);
  if (!input.shape) return sizes;
  if (input.rank() == rank + 1 && input.dims().back() == 1) sizes.push_back(1);
  if (input.rank() == rank - 1 && rank > 1 && sizes.back() == 1) sizes.pop_back();
  return sizes;
}

Tensor fitted(const Tensor& array, const Value& input) {
  const Ints sizes = fitted(array.sizes(), input.type());
  return convert_for(input, sizes == array.sizes()
                                ? array
                                : Tensor(array.dtype(), sizes, std::string(array.bytes())));
}

bool has_rows(const Tensor& array, const Value& input, const Batching& batching) {
  const Type& type = input.type();
  if (array.sizes().empty() || !type.shape || type.rank() == 0)
    return !array.sizes().empty() && !type.shape;
  if (input.stored()) return !type.dim(0).is_static();
  return std::ranges::count(batching.inputs, input.name()) > 0 ||
         contradict(type.dim(0), array.sizes()[0]);
}

Tensor rows_of(const Tensor& array, std::span<const int64_t> rows) {
  Ints sizes = array.sizes();
  const size_t width = array.byte_size() / sizes[0];
  sizes[0] = std::ssize(rows);
  Tensor part(array.dtype(), sizes);
  for (size_t i = 0; i < rows.size() && width > 0; ++i)
    std::memcpy(static_cast<char*>(part.mutable_data()) + i * width,
                &array.bytes()[rows[i] * width], width);
  return part;
}

}  // namespace

Dataset::Dataset(Tensors arrays, const Graph& graph, const Batching& batching,
                 const Tensors& on_device)
    : arrays_(std::move(arrays)), splits_(batching.splits()) {
  if (splits_ && !on_device.empty())
    fail("data that is cut into batches must be on cpu, but '{}' is not", on_device.begin()->first);
  arrays_.insert(on_device.begin(), on_device.end());
  notes_ = drop_spare_arrays(arrays_, graph);
  for (const Value* input : graph.inputs()) {
    if (!input->stored() && !arrays_.contains(input->name()))
      fail("input {} ({}) was not given", *input, input->type());
  }
  std::erase_if(arrays_, [&](const auto& named) { return on_device.contains(named.first); });
  std::ranges::move(conversion_notes(arrays_, graph), std::back_inserter(notes_));
  take_uneven(graph);
  for (auto& [name, array] : arrays_) {
    const Value& input = input_named(graph, name);
    if (!splits_ || !has_rows(array, input, batching)) {
      array = fitted(array, input);
      continue;
    }
    count_rows(name, array.sizes()[0]);
    // Better now than at some late batch. Every float holds 8 bits.
    if (is_float(input.dtype()) && is_integral(array.dtype()) && bits(array.dtype()) > 8) {
      for (int64_t row = 0; row < rows_; ++row) convert_for(input, rows_of(array, {&row, 1}));
    }
  }
  if (splits_ && (batched_.empty() || rows_ == 0)) fail("the data has no rows");
  batch_size_ = batching.size > 0 ? std::min(batching.size, rows_) : rows_;
}

void Dataset::take_uneven(const Graph& graph) {
  for (const Value* input : graph.inputs()) {
    const std::string& name = input->name();
    const std::string lengths = lengths_of(name);
    if (!arrays_.contains(name) || !arrays_.contains(lengths) || graph.find(lengths)) continue;
    const UnevenArray array(arrays_.extract(name).mapped(), arrays_.extract(lengths).mapped(),
                            *input);
    uneven_.emplace(name, array);
    if (splits_) count_rows(name, array.rows());
  }
}

void Dataset::count_rows(const std::string& name, int64_t rows) {
  if (!batched_.empty() && rows != rows_)
    fail("array '{}' has {} rows, but '{}' has {}", *batched_.begin(), rows_, name, rows);
  batched_.insert(name);
  rows_ = rows;
}

void Dataset::prepare(const Graph& forward, const std::string& loss,
                      const std::map<std::string, double>& paddings, const Dataset* earlier) {
  if (const auto labels = labels_of(forward, loss)) check(*labels);
  for (const auto& [name, value] : paddings) {
    const Value& input = input_named(forward, name);
    if (is_integral(input.dtype()) &&
        !(std::abs(value) < 0x1p53 && Tensor::scalar(input.dtype(), value).at(0) == value))
      fail("input {} is {}, so it cannot be padded with {}", input, input.dtype(), value);
  }
  const bool is_masked = std::ranges::any_of(std::views::keys(uneven_), is_mask);
  std::vector<std::string> chosen;
  for (auto& [name, array] : uneven_) {
    if (paddings.contains(name)) {
      array.padding = paddings.at(name);
    } else if (earlier && earlier->uneven_.contains(name)) {
      array.padding = earlier->uneven_.at(name).padding;
    } else {
      const bool is_known = earlier && earlier->arrays_.contains(name);
      array.padding = padding_for(input_named(forward, name), array.elements(), is_masked,
                                  is_known ? &earlier->arrays_.at(name) : nullptr);
    }
    chosen.push_back(str("'{}' with {}", name, array.padding));
  }
  if (!chosen.empty()) notes_.push_back("each batch is padded: " + join(chosen));
}

void Dataset::check(const Labels& labels) const {
  const auto even = arrays_.find(labels.input);
  const auto uneven = uneven_.find(labels.input);
  if (even == arrays_.end() && uneven == uneven_.end()) return;
  const Tensor& array = even != arrays_.end() ? even->second : uneven->second.elements();
  for (int64_t i = 0, count = is_integral(array.dtype()) ? array.size() : 0; i < count; ++i) {
    const int64_t label = array.int_at(i);
    if ((label >= 0 && label < labels.classes) || label == labels.ignored) continue;
    const int64_t rows = array.sizes().empty() ? 1 : array.sizes()[0];
    fail(
        "array '{}' has {} in row {}, which is neither a class from 0 to {} nor the ignore index{}",
        labels.input, label, even != arrays_.end() ? i / (count / rows) : uneven->second.row_of(i),
        labels.classes - 1, labels.ignored ? str(", {}", *labels.ignored) : "");
  }
}

Ints Dataset::shard_sizes(int sharers) const {
  Ints counts;
  for (const int64_t rows : {batch_size_, rows_ % batch_size_}) {
    for (int rank = 0; splits_ && rows > 0 && rank < sharers; ++rank)
      counts.push_back(std::max<int64_t>(1, shard_of(rows, rank, sharers).rows));
  }
  return counts;
}

Values Dataset::batched_in(const Graph& graph) const {
  Values inputs = graph.inputs();
  std::erase_if(inputs,
                [&](const Value* x) { return !batched_.contains(x->name()) || !x->type().shape; });
  return inputs;
}

Tensors Dataset::batch(std::span<const int64_t> rows, Shard part, const Graph& graph) const {
  const std::span own = rows.subspan(part.first, part.rows);
  Tensors batch = arrays_;
  for (auto& [name, array] : batch) {
    if (batched_.contains(name)) array = fitted(rows_of(array, own), input_named(graph, name));
  }
  for (const auto& [name, array] : uneven_) {
    Ints all(splits_ ? 0 : array.rows());
    std::iota(all.begin(), all.end(), 0);
    batch[name] = array.padded(splits_ ? own : all, array.padded_length(splits_ ? rows : all),
                               input_named(graph, name));
  }
  return batch;
}

Tensors Dataset::largest_part(int sharers, const Graph& graph) const {
  Ints rows(batch_size_);
  for (const auto& [name, array] : uneven_) {
    rows.push_back(std::ranges::max(std::views::iota(int64_t{0}, array.rows()), {},
                                    [&](int64_t row) { return array.padded_length({&row, 1}); }));
  }
  return batch(rows, shard_of(batch_size_, 0, sharers), graph);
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

void free_batch_axis(Graph& graph, const std::string& loss, const Values& batched) {
  const Dim batch = Dim::named("solder batch");
  std::string fixed;
  for (Value* input : batched) {
    Type type = input->type().without_contents();
    if (type.dim(0).is_static()) fixed = str("input {} is {}", *input, type);
    type.shape->front() = batch;
    graph.set_type(input, type);
  }
  try {
    infer_types(graph);
    if (const Node* node = find_built_in_divisor(graph, loss, batched))
      fail("{} may rely on that", *node);
    for (const Node* node : graph.nodes()) {
      const auto is_batched = [&](const Value* value) { return leads_with(value, batch); };
      const bool sums =
          (node->def() && node->def()->kind == OpKind::reduction) || node->op().ends_with("Loss");
      if (sums || node->is("Shape") || node->is("CastLike") || is_grad(*node) ||
          std::ranges::none_of(node->inputs(), is_batched) || is_batched(node->output()))
        continue;
      fail("{} may rely on that", *node);
    }
  } catch (const Error& error) {
    fail("{}, so each batch must have that many rows ({}); export with a dynamic batch axis", fixed,
         error.what());
  }
}

const Node* dropout_across_rows(const Graph& graph, const Values& batched) {
  for (const Node* node : graph.nodes()) {
    if (!batched.empty() && node->def() && !is_grad(*node) && !stream_attributes(*node).empty() &&
        !leads_with(node->output(), batched[0]->type().dim(0)))
      return node;
  }
  return nullptr;
}

}  // namespace solder
