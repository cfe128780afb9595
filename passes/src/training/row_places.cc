// What each op does with the axis that has the rows.
#include <algorithm>
#include <set>

#include "solder/ir/op_attributes.h"
#include "solder/ir/op_geometry.h"
#include "training/rows.h"

namespace solder::passes {
namespace {

using Place = std::optional<RowPlace>;

bool is_any_of(const Node& node, std::initializer_list<std::string_view> ops) {
  return node.def() && std::ranges::count(ops, node.op()) > 0;
}

Place on_axis(RowPlace place, int64_t axis) {
  place.axis = axis;
  return place;
}

class PlaceFinder {
 public:
  PlaceFinder(const Node& node, const RowPlaces& operands, const RowSizes& sizes)
      : node_(node), operands_(operands), sizes_(sizes), result_(node.output()->type()) {}

  Place find() const {
    if (node_.is("Gather") || node_.is("GatherND")) return after_gather();
    Place found;
    for (size_t i = 0; i < operands_.size(); ++i) {
      if (!operands_[i]) continue;
      const Place place = after(i, *operands_[i]);
      if (!place || (found && !lines_up(*found, *place))) return std::nullopt;
      if (!found || place->is_index) found = place;
    }
    if (found && found->is_index && (is_float(result_.dtype) || reorders_indices()))
      return std::nullopt;
    return found;
  }

 private:
  int64_t rank_of(size_t i) const { return node_.input(i)->type().rank(); }
  int64_t own_axis() const {
    return wrap_axis(node_.attributes().as<attr::Axis>().axis, rank_of(0));
  }

  bool reorders_indices() const {
    return is_any_of(node_, {"Mod", "Neg", "Div"}) ||
           (node_.is("Sub") && operands_[1] && operands_[1]->is_index);
  }

  Place after(size_t i, const RowPlace& place) const {
    const int64_t axis = place.axis;
    if (!node_.def()) return is_pointwise_function() ? Place(place) : std::nullopt;
    if (node_.def()->is_view) return after_view(place);
    if (node_.def()->kind == OpKind::map || node_.is("Expand"))
      return on_axis(place, axis + result_.rank() - rank_of(i));
    if (node_.is("MatMul")) return after_product(i, place);
    if (node_.is("Transpose")) {
      const Ints order = permutation(node_.attributes(), rank_of(0));
      return on_axis(place, std::ranges::find(order, axis) - order.begin());
    }
    if (node_.is("NonZero")) return RowPlace{.axis = 1, .is_index = true};
    if (node_.is("Compress")) {
      const bool is_flat = !node_.attributes().has("axis");
      if (!operands_[0] || !operands_[1] || (!is_flat && own_axis() != operands_[0]->axis))
        return std::nullopt;
      return RowPlace{is_flat ? 0 : own_axis()};
    }
    if (node_.def()->kind == OpKind::reduction) return after_reduction(place);
    if (node_.is("SoftmaxCrossEntropyLoss") && !(operands_[0] && operands_[1])) return std::nullopt;
    if (acts_along(i, axis)) return std::nullopt;
    const bool shifts = is_any_of(node_, {"ArgMax", "ArgMin"}) && own_axis() < axis;
    return on_axis(place, shifts ? axis + result_.rank() - rank_of(0) : axis);
  }

  /// Such as LeakyRelu: a standard op with no subgraph that keeps its operand's shape.
  bool is_pointwise_function() const {
    return node_.foreign().domain.empty() && !node_.attributes().has("axes") &&
           !std::set<std::string>{"If", "Loop", "Scan", "MeanVarianceNormalization"}.contains(
               node_.op()) &&
           operands_[0] && rank_of(0) == result_.rank();
  }

  /// The rows keep the number of elements that come before them.
  Place after_view(RowPlace place) const {
    const Shape& dims = node_.input(0)->type().dims();
    const auto before = sizes_.evaluate(product(std::span(dims).first(place.axis)) * place.outer);
    if (!before || *before <= 0) return std::nullopt;
    int64_t outer = *before;
    for (int64_t axis = 0; axis < result_.rank(); ++axis) {
      const Dim& dim = result_.dim(axis);
      const std::optional<int64_t> size = sizes_.evaluate(dim);
      place.axis = axis;
      place.outer = outer;
      if (!size || *size == 0 || !sizes_.is_plain(dim)) {
        if (outer == 1) return place;
        if (!size || *size == 0) return std::nullopt;
      }
      if (*size % (outer * sizes_.rows()) == 0 &&
          (*size > outer || outer == 1 || sizes_.rows() == 1))
        return place;
      if (outer % *size != 0) return std::nullopt;
      outer /= *size;
    }
    return std::nullopt;
  }

  Place after_product(size_t i, const RowPlace& place) const {
    const int64_t rank = rank_of(i);
    if (place.axis == (i == 0 ? rank - 1 : std::max<int64_t>(rank - 2, 0))) return std::nullopt;
    if (rank_of(1 - i) > 1) return on_axis(place, place.axis + result_.rank() - rank);
    return on_axis(place, std::min(place.axis, result_.rank() - 1));
  }

  Place after_reduction(const RowPlace& place) const {
    const std::optional<Slots> reduced = reduced_axes(signature_of(node_));
    if (!reduced || (*reduced)[place.axis]) return std::nullopt;
    if (node_.attributes().as<attr::Reduce>().keepdims) return place;
    return on_axis(place, std::count(reduced->begin(), reduced->begin() + place.axis, false));
  }

  Place after_gather() const {
    const RowPlace* data = operands_[0];
    const RowPlace* indices = operands_[1];
    // The axes that are indexed give way to `count` axes of the indices.
    const bool is_nd = node_.is("GatherND");
    const int64_t batch = is_nd ? node_.attributes().as<attr::GatherNd>().batch_dims : 0;
    const int64_t first = is_nd ? batch : own_axis();
    const int64_t count = is_nd ? rank_of(1) - 1 - batch : rank_of(1);
    const int64_t depth = rank_of(0) + count - result_.rank();
    const int64_t shift = is_nd ? 0 : first;
    if (!data) {
      return indices->is_index ? std::nullopt : on_axis(*indices, shift + indices->axis);
    }
    if (data->axis < batch) return *data;
    if (data->axis < first || data->axis >= first + depth) {
      if (indices) return std::nullopt;
      return on_axis(*data, data->axis < first ? data->axis : data->axis + count - depth);
    }
    if (!(indices && indices->is_index) && !counts_fixed_rows(*node_.input(1))) return std::nullopt;
    return RowPlace{.axis = shift + (indices ? indices->axis : 0),
                    .outer = indices ? indices->outer : 1,
                    .is_index = data->is_index};
  }

  /// With a fixed number of rows, `arange(len(x))` is a constant like any other.
  bool counts_fixed_rows(const Value& value, int depth = 0) const {
    constexpr int kFurthest = 12;
    const Type& type = value.type();
    if (!sizes_.is_fixed() || depth > kFurthest || is_float(type.dtype) || !type.shape)
      return false;
    const bool has_rows = type.rank() > 0 && type.dim(0) == sizes_.rows();
    if (const Tensor* tensor = value.constant()) {
      if (!has_rows || tensor->size() == 0) return false;
      const int64_t width = tensor->size() / sizes_.rows();
      for (int64_t i = width; i < tensor->size(); i += width) {
        if (tensor->int_at(i) <= tensor->int_at(i - width)) return false;
      }
      return true;
    }
    const Node* node = value.producer();
    if (!node || node->is("Shape")) return false;
    return node->is("Range") ? has_rows : std::ranges::any_of(node->inputs(), [&](const Value* x) {
      return x && counts_fixed_rows(*x, depth + 1);
    });
  }

  /// For an op whose result has its axes where operand `i` has them.
  bool acts_along(size_t i, int64_t axis) const {
    const int64_t rank = rank_of(i);
    if (is_any_of(node_, {"LayerNormalization", "RMSNormalization"}))
      return i > 0 || axis >= own_axis();
    if (node_.is("OneHot"))
      return axis >= wrap_axis(node_.attributes().as<attr::Axis>().axis, rank + 1);
    if (node_.attributes().has("axis")) return axis == own_axis();
    if (is_any_of(node_, {"CumSum", "CumProd"})) {
      const std::optional<double> along = node_.input(1)->scalar();
      return !along || wrap_axis(static_cast<int64_t>(*along), rank) == axis;
    }
    if (node_.is("Trilu")) return axis >= rank - 2;
    if (node_.is("ScatterND")) {
      const Dim& depth = node_.input(1)->type().dim(-1);
      return i == 1 || !depth.is_static() || (i == 0 && axis < depth.value());
    }
    if (node_.is("Slice")) return slices(axis);
    if (is_any_of(node_, {"Pad", "Resize", "Tile"})) return resizes(axis);
    if (node_.is("Linear") || node_.op().starts_with("FusedLinear") || node_.is("FusedFeedForward"))
      return axis == rank - 1;
    const bool is_pointwise = node_.inputs().size() == 1 && node_.attributes() == Attributes();
    return axis != 0 && !is_pointwise && !node_.is("Dropout");
  }

  bool resizes(int64_t axis) const {
    const Dim& size = result_.dim(axis);
    return sizes_.is_plain(size) &&
           sizes_.evaluate(size) != sizes_.evaluate(node_.input(0)->type().dim(axis));
  }

  bool slices(int64_t axis) const {
    const auto known = [&](size_t i) { return node_.input(i)->type().ints(); };
    const Dim& count = node_.input(1)->type().dim(0);
    if (!count.is_static()) return true;
    for (int64_t k = 0; k < count.value(); ++k) {
      if (node_.input(3) && !known(3)) return true;
      if (wrap_axis(node_.input(3) ? known(3)->at(k) : k, rank_of(0)) != axis) continue;
      const bool goes_on = !node_.input(4) || (known(4) && known(4)->at(k) == 1);
      return !goes_on || !known(1) || known(1)->at(k) != 0 || resizes(axis);
    }
    return false;
  }

  const Node& node_;
  const RowPlaces& operands_;
  const RowSizes& sizes_;
  const Type& result_;
};

Place through_decomposition(const Node& node, const RowPlaces& operands, const RowSizes& sizes,
                            const Registry& registry) {
  const Graph body = decomposition(node, registry);
  std::unordered_map<const Value*, RowPlace> places;
  auto input = body.inputs().begin();
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i]) places[*input] = *operands[i];
    if (node.input(i)) ++input;
  }
  for (const Node* step : body.nodes()) {
    RowPlaces inner;
    for (const Value* x : step->inputs())
      inner.push_back(places.contains(x) ? &places[x] : nullptr);
    if (step->is("Shape") || std::ranges::count(inner, nullptr) == std::ssize(inner)) continue;
    const Place place = place_after(*step, inner, sizes, registry);
    if (!place) return std::nullopt;
    places[step->output()] = *place;
  }
  const auto found = places.find(body.outputs()[0].value);
  return found == places.end() ? std::nullopt : Place(found->second);
}

}  // namespace

RowSizes::RowSizes(const Values& batched) {
  for (const Value* input : batched) {
    const Dim& size = input->type().dim(0);
    if (!size.is_static()) symbols_.push_back(size);
    if (size.is_static() && !is_fixed_ && size.value() > 0) {
      is_fixed_ = true;
      rows_ = size.value();
    }
  }
}

void RowSizes::include(const Dim& size) {
  if (!size.is_static() && !depends(size)) symbols_.push_back(size);
}

std::optional<int64_t> RowSizes::evaluate(const Dim& size, int64_t rows, bool* has_rows) const {
  constexpr int64_t kAnyOther = 64;
  try {
    return size.evaluate([&](const Dim& symbol) {
      const bool is_rows = std::ranges::count(symbols_, symbol) > 0;
      if (has_rows) *has_rows |= is_rows;
      return is_rows ? rows : kAnyOther;
    });
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool RowSizes::depends(const Dim& size) const {
  bool has_rows = std::ranges::count(symbols_, size) > 0;
  const std::optional<int64_t> once = evaluate(size, rows_, &has_rows);
  return has_rows && (!once || once != evaluate(size, 2 * rows_));
}

bool RowSizes::is_proportional(const Dim& size) const {
  const std::optional<int64_t> once = evaluate(size, rows_);
  return once && evaluate(size, 2 * rows_) == 2 * *once;
}

bool RowSizes::is_plain(const Dim& size) const {
  bool is_named = true;
  try {
    size.evaluate([&](const Dim& symbol) {
      is_named &= !symbol.name().empty() || std::ranges::count(symbols_, symbol) > 0;
      return rows_;
    });
  } catch (const Error&) {
    return false;
  }
  return is_named;
}

std::optional<RowPlace> place_after(const Node& node, const RowPlaces& operands,
                                    const RowSizes& sizes, const Registry& registry) {
  const auto has_rank = [](const Value* value) { return !value || value->type().shape; };
  if (!node.output() || !has_rank(node.output()) || !std::ranges::all_of(node.inputs(), has_rank))
    return std::nullopt;
  return node.is("Gemm") || node.is("Einsum")
             ? through_decomposition(node, operands, sizes, registry)
             : PlaceFinder(node, operands, sizes).find();
}

}  // namespace solder::passes
