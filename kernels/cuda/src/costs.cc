// What each kernel reads and writes. An element counts once when it is read, however many threads
// read it, and once when it is written.
#include "gpu/costs.h"

#include <algorithm>
#include <span>

#include "gpu/attention.h"

namespace solder::cuda {
namespace {

/// Of `count` elements of each array that is there.
template <class... Arrays>
int64_t bytes_in(int64_t count, Arrays... arrays) {
  const auto width = []<class Array>(Array x) -> int64_t {
    if constexpr (std::is_pointer_v<Array>) {
      return x ? sizeof *x : 0;
    } else {
      return x ? bits(x.dtype) / 8 : 0;
    }
  };
  return count * (width(arrays) + ...);
}

/// How many different places a walk visits in one operand.
template <int kOperands>
int64_t places_in(const Walk<kOperands>& walk, int operand) {
  int64_t count = std::min<int64_t>(walk.count, 1);
  for (int axis = 0; axis < walk.rank; ++axis)
    count *= walk.strides[operand][axis] == 0 ? 1 : walk.sizes[axis];
  return count;
}

int64_t bytes_in(int64_t count, const Indices& indices) {
  return count * (indices.is_int64 ? 8 : 4);
}

int64_t bytes_in(const Broadcast& term, int64_t batch, int64_t heads, int64_t rows,
                 int64_t columns) {
  const auto along = [](int64_t stride, int64_t size) { return stride == 0 ? 1 : size; };
  return bytes_in(along(term.batch, batch) * along(term.head, heads) * along(term.row, rows) *
                      along(term.column, columns),
                  term.x);
}

int64_t bytes_in(const Masks& masks, int64_t batch, int64_t heads, int64_t rows, int64_t columns) {
  int64_t bytes = 0;
  for (const Broadcast& term : {masks.biases[0], masks.biases[1], masks.keep})
    bytes += bytes_in(term, batch, heads, rows, columns);
  return bytes;
}

/// An operand that a launch names twice is read once.
class Reads {
 public:
  void add(Source x, int64_t count) {
    const std::pair entry(x.data, bytes_in(count, x));
    if (std::ranges::count(all_, entry) == 0) bytes_ += all_.emplace_back(entry).second;
  }
  int64_t bytes() const { return bytes_; }

 private:
  std::vector<std::pair<const void*, int64_t>> all_;
  int64_t bytes_ = 0;
};

}  // namespace

Launch cost_of(const Map& a) {
  Reads reads;
  for (int k = 0; k < 3; ++k)
    reads.add(a.x[k], places_in(a.rows, k) * (a.repeats[k] ? 1 : a.columns));
  return {"map", reads.bytes() + bytes_in(a.rows.count * a.columns, a.y)};
}

Launch cost_of(const AddLines& a) {
  Launch cost{"add_lines"};
  for (const LineSum& sum : std::span(a.sums, a.count))
    cost.bytes += bytes_in(sum.floats(), sum.lines) +
                  bytes_in(sum.width * (sum.rule == LineSum::Rule::moments ? 2 : 1), sum.y);
  return cost;
}

Launch cost_of(const Sum& a, int64_t parts) {
  return {"sum",
          bytes_in(a.outer * a.length * a.inner, a.x) + bytes_in(a.outer * parts * a.inner, a.y)};
}

Launch cost_of(const Copy& a) { return {"copy", (places_in(a.walk, 0) + a.walk.count) * a.unit}; }

Launch cost_of(const Gather& a) {
  return {"gather",
          2 * a.walk.count * a.unit + bytes_in(places_in(a.walk, 1) * a.depth, a.indices)};
}

Launch cost_of(const GatherGrad& a) {
  return {"gather_grad", bytes_in(a.outer * a.picks * a.inner, a.dy) +
                             bytes_in(a.outer * std::min(a.picks, a.length) * a.inner, a.dx) +
                             bytes_in(a.picks, a.indices)};
}

Launch cost_of(const PadCodes& a) {
  return {"pad_codes", a.rows * a.columns + PadCodes::padded(a.rows) * PadCodes::padded(a.columns)};
}

Launch cost_of(const Rescale& a) {
  return {"rescale", bytes_in(a.rule.window + 2, a.state, a.next_state)};
}

Launch cost_of(const FindCovers& a) {
  return {"mask_cover", bytes_in(a.masks, a.batch, a.heads, a.rows, a.columns) +
                            bytes_in(int64_t{a.batch} * a.heads * a.rows, a.tops)};
}

Launch cost_of(const TiledAttention& a, TiledAttention::Part part) {
  const int64_t keys = int64_t{a.batch} * a.kv_heads * a.keys;
  Launch cost{.bytes = bytes_in(a.rows() * a.size, a.q.x) + bytes_in(keys * a.size, a.k.x) +
                       bytes_in(keys * a.value_size, a.v.x) +
                       bytes_in(a.rows() * a.value_size, a.dy.x) +
                       bytes_in(a.masks, a.batch, a.heads, a.queries, a.keys) +
                       bytes_in(a.covers, a.batch, a.heads, tiles_in(a.queries), tiles_in(a.keys)) +
                       bytes_in(a.padded_rows() * tiles_in(a.keys), a.kept) +
                       bytes_in(a.padded_rows(), a.lines),
              .kind = Launch::Kind::attention,
              .operands = a.cores == Cores::plain ? DType::float32 : a.q.x.dtype};
  const int64_t results =
      bytes_in(a.rows() * a.value_size, a.y.x) + bytes_in(2 * a.rows(), a.statistics);
  int depth = a.size + a.value_size;
  switch (part) {
    case TiledAttention::Part::forward:
      cost.kernel = "attention";
      cost.bytes +=
          a.partial ? bytes_in(a.splits * a.rows() * (a.value_size + 2), a.partial) : results;
      break;
    case TiledAttention::Part::queries:
      cost.kernel = "attention_queries";
      cost.bytes += results + bytes_in(a.rows() * a.size, a.dq.x);
      depth += a.size;
      break;
    case TiledAttention::Part::keys:
      cost.kernel = "attention_keys";
      cost.bytes += bytes_in(keys * a.size, a.dk.x) + bytes_in(keys * a.value_size, a.dv.x);
      depth *= 2;
      break;
    case TiledAttention::Part::bias:
      cost.kernel = "attention_bias";
      cost.bytes += bytes_in(int64_t{a.bias_batch} * a.bias_heads * a.queries * a.keys, a.dbias.x);
  }
  cost.flops = 2.0 * static_cast<double>(a.rows()) * a.keys * depth;
  return cost;
}

Launch cost_of(const AnyMap& a) {
  Reads reads;
  for (int k = 0; k < 3; ++k) reads.add(a.x[k], places_in(a.walk, k));
  return {"any_map", reads.bytes() + bytes_in(a.walk.count, a.y)};
}

Launch cost_of(const AnyReduce& a) {
  return {"any_reduce",
          bytes_in(a.kept.count * a.reduced.count, a.x) + bytes_in(a.kept.count * a.parts, a.y)};
}

Launch cost_of(const AnyScan& a) {
  return {"any_scan", bytes_in(a.outer * a.length * a.inner, a.x, a.y)};
}

Launch cost_of(const AnyScatter& a) {
  const int64_t count = a.lines.count * a.picks;
  return {"any_scatter", bytes_in(count, a.updates, a.y, a.y) + bytes_in(count, a.indices)};
}

}  // namespace solder::cuda
