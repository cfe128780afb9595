// A chain of reshapes and transposes -> at most one of each. Cast(Cast(x)) -> Cast(x), if exact.
#include <algorithm>
#include <numeric>

#include "builtin.h"
#include "solder/ir/op_geometry.h"

namespace solder::passes {
namespace {

/// Where a chain has put the elements of its input. That is split into factors, each of which the
/// chain keeps whole, and which are numbered in the order in which the input has them.
class Arrangement {
 public:
  using Axes = std::vector<Ints>;  ///< The factors of each axis.

  explicit Arrangement(const Shape& input) {
    for (const Dim& size : input) {
      axes_.push_back(size == 1 ? Ints() : Ints{std::ssize(sizes_)});
      if (size != 1) sizes_.push_back(size);
    }
    input_ = axes_;
  }

  void transpose(const Ints& order) {
    const Axes before = axes_;
    for (size_t i = 0; i < order.size(); ++i) axes_[i] = before[order[i]];
  }

  /// Returns false if the new axes cut across the factors.
  bool reshape(const Shape& shape) {
    axes_ = {joined(axes_)};
    for (Dim left : shape) {
      axes_.emplace_back();
      while (left != 1) {
        if (axes_[0].empty() || left == 0) return false;
        const int64_t factor = axes_[0][0];
        if (const Dim size = sizes_[factor]; left / size * size != left) {
          if (size / left * left != size) return false;
          split(factor, left);
        }
        left = left / sizes_[factor];
        axes_.back().push_back(factor);
        axes_[0].erase(axes_[0].begin());
      }
    }
    const bool is_whole = axes_[0].empty();
    axes_.erase(axes_.begin());
    return is_whole;
  }

  bool is_in_order() const { return std::ranges::is_sorted(joined(axes_)); }

  /// The order in which the result has the input's axes, if it keeps each of them together.
  std::optional<Ints> input_axis_order() const {
    const Ints all = joined(axes_);
    const Ints order = order_by(
        input_, [&](int64_t factor) { return std::ranges::find(all, factor) - all.begin(); });
    return joined(picked(input_, order)) == all ? std::optional(order) : std::nullopt;
  }
  /// The order in which the input has the result's axes, if it has each of them together.
  std::optional<Ints> result_axis_order() const {
    const Ints order = order_by(axes_, std::identity());
    return std::ranges::is_sorted(joined(picked(axes_, order))) ? std::optional(order)
                                                                : std::nullopt;
  }

  template <class T>
  static std::vector<T> picked(const std::vector<T>& all, const Ints& order) {
    std::vector<T> result;
    for (const int64_t i : order) result.push_back(all[i]);
    return result;
  }

 private:
  static Ints joined(const Axes& axes) {
    Ints all;
    for (const Ints& axis : axes) all.insert(all.end(), axis.begin(), axis.end());
    return all;
  }

  /// An axis of size 1 stays behind the one before it.
  static Ints order_by(const Axes& axes, const std::function<int64_t(int64_t)>& place) {
    Ints keys;
    for (const Ints& axis : axes)
      keys.push_back(!axis.empty() ? place(axis[0]) : (keys.empty() ? -1 : keys.back()));
    Ints order(axes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int64_t axis) { return keys[axis]; });
    return order;
  }

  void split(int64_t factor, const Dim& outer) {
    sizes_.insert(sizes_.begin() + factor + 1, sizes_[factor] / outer);
    sizes_[factor] = outer;
    for (Axes* axes : {&input_, &axes_}) {
      for (Ints& axis : *axes) {
        for (int64_t& other : axis) other += other > factor;
        if (const auto at = std::ranges::find(axis, factor); at != axis.end())
          axis.insert(at + 1, factor + 1);
      }
    }
  }

  Shape sizes_;
  Axes input_, axes_;
};

/// The same result in at most two nodes, or absent.
Expr shortest(const Match& m, size_t most_nodes) {
  const Expr x = m["x"];
  const auto has_rank = [](const Node* node) { return node->output()->type().shape.has_value(); };
  if (!x.type().shape || !std::ranges::all_of(m.nodes(), has_rank)) return {};
  const Shape& to = m.root().output()->type().dims();
  if (std::ranges::none_of(m.nodes(), [](const Node* node) { return node->is("Transpose"); }))
    return reshaped(x, to, m);

  Arrangement arrangement(x.type().dims());
  for (auto node = m.nodes().rbegin(); node != m.nodes().rend(); ++node) {
    const Type& type = (*node)->output()->type();
    if ((*node)->is("Transpose")) {
      arrangement.transpose(permutation((*node)->attributes(), type.rank()));
    } else if (!arrangement.reshape(type.dims())) {
      return {};
    }
  }
  if (const Expr only_view = arrangement.is_in_order() ? reshaped(x, to, m) : Expr())
    return only_view;
  if (const std::optional<Ints> order = arrangement.result_axis_order()) {
    const Shape between = Arrangement::picked(to, *order);
    Ints inverse(order->size());
    for (int64_t i = 0; i < std::ssize(inverse); ++i) inverse[(*order)[i]] = i;
    const bool is_short = most_nodes > 1 || between == x.type().dims();
    if (const Expr first = is_short ? reshaped(x, between, m) : Expr())
      return transpose(first, inverse);
  }
  const std::optional<Ints> order = arrangement.input_axis_order();
  if (!order || (most_nodes < 2 && Arrangement::picked(x.type().dims(), *order) != to)) return {};
  return reshaped(transpose(x, *order), to, m);
}

Rewrite merge_chain(const Match& m) {
  const Expr result = shortest(m, m.nodes().size() - 1);
  return result ? result : Rewrite();
}

Rewrite fix_target(const Match& m) {
  const Type& to = m.root().output()->type();
  if (m["shape"]->constant() || !to.shape) return {};
  const Expr result = reshaped(m["x"], to.dims(), m);
  const bool is_fixed =
      result && (result.value() == m["x"].value() || result->producer()->input(1)->constant());
  return is_fixed ? result : Rewrite();
}

bool holds_every(DType narrow, DType wide) {
  if (!is_numeric(narrow) || !is_numeric(wide)) return false;
  if (narrow == DType::boolean) return true;
  const auto is_signed = [](DType dtype) { return round_to(dtype, -1) < 0; };
  return is_float(narrow) == is_float(wide) && bits(wide) > bits(narrow) &&
         (is_signed(wide) || !is_signed(narrow));
}

Rewrite merge_casts(const Match& m) {
  const DType to = m.root().output()->dtype();
  return is_numeric(to) && holds_every(m["x"]->dtype(), m["inner"]->dtype()) ? cast(m["x"], to)
                                                                             : Rewrite();
}

}  // namespace

std::vector<Rule> layout_rules() {
  const Pat x = var("x");
  const auto step = [](const Pat& p, const char* shape) {
    return view(p, shape) || Transpose(p).with_any("perm");
  };
  const Pat chain = step(step(x || step(x || step(x, "1"), "2"), "3"), "4");
  return {{"layout_chain", chain, merge_chain},
          {"constant_target", op("Reshape", {x, var("shape")}).with_any("allowzero"), fix_target},
          {"cast_chain", Cast(Cast(x).with_any("to").as("inner")).with_any("to"), merge_casts}};
}

Pass merge_layouts() {
  return rule_pass("merge_layouts", "Cancel and merge chains of Reshape, Transpose and Cast",
                   layout_rules(), {"identities", "resolve_shapes"});
}

}  // namespace solder::passes
