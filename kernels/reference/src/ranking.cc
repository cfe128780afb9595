// Kernels that depend on the order of the elements along an axis.
#include <cmath>
#include <numeric>

#include "elements.h"
#include "solder/ir/op_attributes.h"

namespace solder::reference {
namespace {

/// NaN counts as the largest, and as equal to itself.
template <class T>
std::pair<bool, T> rank_of(T value) {
  const bool is_nan = std::isnan(value);
  return {is_nan, is_nan ? 0 : value};
}

template <class T>
Kernel top_k(KernelContext& context) {
  const int64_t axis = context.attributes().as<attr::Axis>().axis;
  const AxisSplit in = AxisSplit::of(context.input_sizes(0), axis);
  const AxisSplit out = AxisSplit::of(context.output_sizes(context.node().output(0) ? 0 : 1), axis);
  return [=, x = Reader<T>(context, 0), y = Writer(context), places = Writer(context, 1),
          order = context.scratch<int64_t>(in.length),
          largest = context.attributes().as<attr::TopK>().largest] {
    for (int64_t line = 0; line < in.outer * in.inner; ++line) {
      // Of equals, the earlier comes first.
      const auto key = [&](int64_t i) { return rank_of(x[in.offset(line, i)]); };
      int64_t* first = order.get();
      std::iota(first, first + in.length, 0);
      std::partial_sort(first, first + out.length, first + in.length, [&](int64_t a, int64_t b) {
        return key(a) == key(b) ? a < b : (key(a) > key(b)) == largest;
      });
      for (int64_t i = 0; i < out.length; ++i) {
        y.set(out.offset(line, i), x[in.offset(line, first[i])]);
        places.set(out.offset(line, i), first[i]);
      }
    }
  };
}

template <class T>
Kernel running(KernelContext& context) {
  return [s = running_split(context), x = Reader<T>(context, 0), y = Writer(context),
          adds = context.node().is("CumSum"),
          exclusive = context.attributes().as<attr::Running>().exclusive,
          reverse = context.attributes().as<attr::Running>().reverse] {
    for (int64_t line = 0; line < s.outer * s.inner; ++line) {
      T total = adds ? 0 : 1;
      for (int64_t i = 0; i < s.length; ++i) {
        const int64_t at = s.offset(line, reverse ? s.length - 1 - i : i);
        const T next = adds ? plus(total, x[at]) : times(total, x[at]);
        y.set(at, exclusive ? total : next);
        total = next;
      }
    }
  };
}

Kernel nonzero(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  const Ints sizes = context.input_sizes(0);
  return [=, x = Reader<double>(context, 0), y = Writer(context), strides = dense_strides(sizes),
          count = context.output_sizes()[1]] {
    for (int64_t i = 0, found = 0; found < count; ++i) {
      if (x[i] == 0) continue;
      for (int64_t axis = 0; axis < std::ssize(sizes); ++axis)
        y.set(axis * count + found, i / strides[axis] % sizes[axis]);
      ++found;
    }
  };
}

template <class T>
Kernel distinct_slices(KernelContext& context) {
  struct Group {
    int64_t first, begin, end;  // Its first slice, and its stretch of the order.
  };
  const AxisSplit s =
      AxisSplit::of(context.input_sizes(0), context.attributes().as<attr::Axis>().axis);
  return [s, x = Reader<T>(context, 0), firsts = Writer(context), inverse = Writer(context, 1),
          counts = Writer(context, 2), is_sorted = context.attributes().flag("sorted"),
          orders = context.scratch<int64_t>(s.length), found = context.scratch<Group>(s.length)] {
    const auto compare = [&](int64_t a, int64_t b) {
      for (int64_t line = 0; line < s.outer * s.inner; ++line) {
        const auto left = rank_of(x[s.offset(line, a)]), right = rank_of(x[s.offset(line, b)]);
        if (left != right) return left < right ? -1 : 1;
      }
      return 0;
    };
    int64_t* order = orders.get();
    std::iota(order, order + s.length, 0);
    std::sort(order, order + s.length, [&](int64_t a, int64_t b) {
      const int sign = compare(a, b);
      return sign != 0 ? sign < 0 : a < b;
    });
    Group* groups = found.get();
    int64_t count = 0;
    for (int64_t i = 0; i < s.length; ++i) {
      if (i == 0 || compare(order[i - 1], order[i]) != 0) groups[count++] = {order[i], i, i};
      ++groups[count - 1].end;
    }
    if (!is_sorted) std::ranges::sort(groups, groups + count, {}, &Group::first);
    for (int64_t k = 0; k < s.length; ++k) {
      const Group group = k < count ? groups[k] : Group{-1, 0, 0};
      firsts.set(k, group.first);
      counts.set(k, group.end - group.begin);
      for (int64_t i = group.begin; i < group.end; ++i) inverse.set(order[i], k);
    }
  };
}

}  // namespace

void add_ranking_kernels(KernelTable& table) {
  table.add("TopK",
            by_number_kind([]<class T>(KernelContext& context, T) { return top_k<T>(context); }));
  for (const char* op : {"CumSum", "CumProd"})
    table.add(
        op, by_number_kind([]<class T>(KernelContext& context, T) { return running<T>(context); }));
  table.add("NonZero", nonzero);
  table.add("DistinctSlices", by_number_kind([]<class T>(KernelContext& context, T) {
              return distinct_slices<T>(context);
            }));
}

}  // namespace solder::reference
