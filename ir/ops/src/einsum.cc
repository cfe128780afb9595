// Einsum, as matrix products from left to right.
#include <algorithm>
#include <ranges>

#include "common.h"

namespace solder::ops {
namespace {

/// A tensor with a letter for each axis. Digits stand for the axes of an ellipsis, from the right.
struct Term {
  Expr x;
  std::string labels;

  Term arranged(const std::string& order) const {
    Ints axes;
    for (const char label : order) axes.push_back(static_cast<int64_t>(labels.find(label)));
    return {transpose(x, axes), order};
  }
};

bool has(const std::string& labels, char label) { return labels.find(label) != std::string::npos; }

template <class Keep>
std::string those(std::string labels, Keep keep) {
  std::erase_if(labels, [&](char label) { return !keep(label); });
  return labels;
}

std::string expanded(std::string labels, int64_t ellipsis_rank) {
  constexpr std::string_view kDigits = "9876543210";
  const size_t dots = labels.find("...");
  if (dots == std::string::npos) return labels;
  if (ellipsis_rank < 0 || ellipsis_rank > std::ssize(kDigits))
    fail("'{}' does not fit its operand", labels);
  return labels.replace(dots, 3, kDigits.substr(kDigits.size() - ellipsis_rank));
}

/// Takes the diagonal of each repeated label, and sums over the labels that are not `needed`.
Term simplified(Term term, const std::string& needed) {
  for (int64_t axis = term.x.rank() - 1; axis >= 0; --axis) {
    const auto first = static_cast<int64_t>(term.labels.find(term.labels[axis]));
    if (first == axis && has(needed, term.labels[axis])) continue;
    if (first != axis) {
      const auto index = [&](int64_t along) {
        return along_axis(positions(size_of(term.x, along)), along, term.x.rank());
      };
      term.x = where(equal(index(first), index(axis)), term.x, term.x.scalar(0));
    }
    term.x = reduce("ReduceSum", term.x, {axis}, false);
    term.labels.erase(axis, 1);
  }
  return term;
}

/// The axes of `term` in the order `layout`, with ones for those it lacks, and then `summed` as
/// one.
Expr as_rows(const Term& term, const std::string& layout, const std::string& summed) {
  const std::string kept = those(layout, [&](char label) { return has(term.labels, label); });
  Expr x = term.arranged(kept + summed).x;
  Expr depth = x.ints({1});
  for (int64_t axis = std::ssize(kept); axis < x.rank(); ++axis)
    depth = depth * sizes_of(x, axis, axis + 1);
  if (summed.size() != 1) x = emit("Reshape", {x, concat({x.ints(Ints(kept.size())), depth})});
  Ints missing;
  for (int64_t axis = 0; axis < std::ssize(layout); ++axis) {
    if (!has(kept, layout[axis])) missing.push_back(axis);
  }
  return unsqueeze(x, missing);
}

Term contracted(Term a, Term b, const std::string& needed) {
  const std::string summed = those(a.labels, [&](char label) { return !has(needed, label); });
  // A product does not broadcast along the axis that it sums over.
  for (const char label : summed) {
    const auto axis = [&](const Term& term) {
      return static_cast<int64_t>(term.labels.find(label));
    };
    if (a.x.type().dim(axis(a)) == b.x.type().dim(axis(b))) continue;
    for (const auto& [one, other] : {std::pair(&a, &b), {&b, &a}}) {
      const Expr size = sizes_of(other->x, axis(*other), axis(*other) + 1);
      one->x = emit("Expand",
                    {one->x, concat({size, size.ints(Ints(one->x.rank() - axis(*one) - 1, 1))})});
    }
  }
  std::string outer = those(a.labels, [&](char label) { return has(needed, label); }) +
                      those(b.labels, [&](char label) { return !has(a.labels, label); });
  // The last axis that each has to itself is a side of the product. Else a placeholder is.
  const auto take_side = [&](const Term& other, char placeholder) {
    const std::string own = those(outer, [&](char label) { return !has(other.labels, label); });
    if (own.empty()) return placeholder;
    std::erase(outer, own.back());
    return own.back();
  };
  const char row = take_side(b, '<');
  const char column = take_side(a, '>');
  Term result{
      matmul(as_rows(a, outer + row, summed), transposed(as_rows(b, outer + column, summed))),
      outer + row + column};
  return simplified(result, needed);
}

Exprs decompose_einsum(const Call& c) {
  const std::string equation =
      those(c.attributes.as<attr::Einsum>().equation, [](char letter) { return letter != ' '; });
  const size_t arrow = equation.find("->");
  std::vector<Term> terms;
  std::string all;
  for (const auto part : std::views::split(std::string_view(equation).substr(0, arrow), ',')) {
    if (terms.size() == c.x.size() || !c.x[terms.size()])
      fail("'{}' has too many operands", equation);
    const Expr x = c.x[terms.size()];
    all +=
        terms.emplace_back(x, expanded({part.begin(), part.end()}, x.rank() + 3 - std::ssize(part)))
            .labels;
    if (std::ssize(terms.back().labels) != x.rank())
      fail("'{}' does not fit {}", equation, x.type());
  }
  if (terms.empty() && c.x[0].rank() == 0) return {c.x[0]};
  if (terms.size() < c.x.size() && c.x[terms.size()]) fail("'{}' has too few operands", equation);

  std::string once =
      those(all, [&](char label) { return label > '9' && std::ranges::count(all, label) == 1; });
  std::ranges::sort(once);
  const std::string result =
      expanded(arrow == std::string::npos ? "..." + once : equation.substr(arrow + 2),
               std::ssize(those("0123456789", [&](char digit) { return has(all, digit); })));
  const auto needed_after = [&](size_t i) {
    std::string labels = result;
    while (++i < terms.size()) labels += terms[i].labels;
    return labels;
  };
  Term total = simplified(terms[0], needed_after(0));
  for (size_t i = 1; i < terms.size(); ++i)
    total =
        contracted(total, simplified(terms[i], total.labels + needed_after(i)), needed_after(i));
  if (!std::ranges::is_permutation(total.labels, result))
    fail("the result of '{}' is not made of its labels", equation);
  return {total.arranged(result).x};
}

}  // namespace

void register_einsum(Registry& registry) {
  register_composite(registry, {.name = "Einsum",
                                .inputs = {"x..."},
                                .decompose = decompose_einsum,
                                .precision = kDecomposesNarrow});
}

}  // namespace solder::ops
