// What several built-in passes match or build.
#include <algorithm>

#include "builtin.h"

namespace solder::passes {
namespace {

/// In Reshape's notation. A -1 beside a size that may be 0 would not say what is meant.
std::optional<Ints> constant_target(const Shape& from, const Shape& to) {
  Ints target;
  for (const Dim& size : to) {
    if (size == 0) return std::nullopt;
    const bool is_copied = target.size() < from.size() && from[target.size()] == size;
    target.push_back(size.is_static() ? size.value() : (is_copied ? 0 : -1));
  }
  const auto free = std::ranges::count(target, -1);
  if (free > 1 || (free == 1 && std::ranges::count(target, 0) > 0)) return std::nullopt;
  return target;
}

}  // namespace

std::vector<std::string> cleaning_passes() {
  return {"fold_constants", "identities", "resolve_shapes", "merge_layouts",
          "common_subexpressions"};
}

Expr with_trailing_shape(Expr x, const Shape& trailing) {
  if (!x.type().shape || x.rank() < std::ssize(trailing)) return {};
  const Shape& shape = x.type().dims();
  if (shape == trailing) return x;
  const auto split = shape.end() - std::ssize(trailing);
  const bool fits = std::all_of(shape.begin(), split, [](const Dim& dim) { return dim == 1; }) &&
                    std::equal(split, shape.end(), trailing.begin());
  const std::optional<Ints> sizes = to_ints(trailing);
  return fits && sizes && element_count(*sizes) > 0 ? emit("Reshape", {x, x.ints(*sizes)}) : Expr();
}

Pat view(const Pat& x, const std::string& shape) {
  const auto of = [&](const char* name) {
    return op(name, {x, maybe_var(shape)}).with_any_attributes();
  };
  return of("Reshape") || of("Flatten") || of("Squeeze") || of("Unsqueeze");
}

Expr reshaped(Expr x, const Shape& to, const Match& m) {
  if (!x.type().shape) return {};
  if (x.type().dims() == to) return x;
  if (const std::optional<Ints> target = constant_target(x.type().dims(), to))
    return reshape(x, *target);
  if (x.builder().graph().header().opset < 14)
    return {};  // There, a size of 0 cannot mean just that.

  const auto entry_for = [&](const Dim& size) {
    if (size.is_static()) return x.ints({size.value()});
    for (const Node* node : m.nodes()) {
      if (!node->is("Reshape") || !node->input(1)->type().contents) continue;
      const Shape& given = *node->input(1)->type().contents;
      const int64_t at = std::ranges::find(given, size) - given.begin();
      if (at < std::ssize(given)) return slice(x.builder()(node->input(1)), 0, at, at + 1);
    }
    return Expr();
  };
  Exprs entries;
  for (const Dim& size : to) {
    if (!entries.emplace_back(entry_for(size))) return {};
  }
  return emit("Reshape", {x, concat(entries)}, {{"allowzero", 1}});
}

Expr typed_as_root(const Match& m, Expr y) {
  const Type& type = m.root().output()->type();
  if (!contradict(type, y.type())) y.builder().graph().set_type(y.value(), type);
  return y;
}

float as_float32(const Match& m, const std::string& name) {
  const double number = m.number(name);
  if (round_to(DType::float32, number) != number) fail("its {} does not fit float32", name);
  return static_cast<float>(number);
}

Pat maybe_cast(const Pat& x) { return Cast(x).with_any("to") || x; }

void check_casts(const Match& m, DType dtype) {
  for (const Node* node : m.nodes()) {
    const DType to = node->output()->dtype();
    if (node->is("Cast") && to != dtype && !(is_float(to) && bits(to) > bits(dtype)))
      fail("it rounds to {} on the way", to);
  }
}

}  // namespace solder::passes
