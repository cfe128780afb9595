#include "solder/ir/type.h"

#include <algorithm>
#include <limits>

#include "solder/ir/error.h"
#include "symbol.h"

namespace solder {
namespace {

using Symbol = Dim::Symbol;

/// `function` of two sizes or more, worked out as far as they allow.
Dim applied(std::string_view function, const Shape& x) {
  if (function == Symbol::kSum) return x[0] + x[1];
  if (function == Symbol::kQuotient) return x[0] / x[1];
  if (function == Symbol::kSmaller) return smaller(x[0], x[1]);
  if (function == Symbol::kUnlessZero) return Symbol::unless_zero(x[0], x[1]);
  Dim result = 1;
  for (const Dim& size : x) result = broadcast(result, size);
  return result;
}

bool includes(const Shape& all, const Shape& some) {
  return std::ranges::all_of(some, [&](const Dim& size) { return std::ranges::count(all, size); });
}

/// Whether `size` leaves the broadcast of `members` as it is, or else makes it fail.
bool is_absorbed(const Dim& size, const Shape& members) {
  const auto is_among = [&](const Dim& x) { return includes(members, Symbol::members(x)); };
  // A table cut to S rows has min(S, rows) of them.
  const auto is_cut = [&](const Dim& x, const Dim& rows) {
    return is_among(x) && rows.is_static() && rows.value() > 0;
  };
  if (const auto x = Symbol::operands_of(Symbol::kSmaller, size); !x.empty())
    return is_cut(x[0], x[1]) || is_cut(x[1], x[0]);
  const auto x = Symbol::operands_of(Symbol::kUnlessZero, size);
  return !x.empty() && is_among(x[0]);
}

}  // namespace

Dim::Dim(Symbol symbol) : symbols_{std::make_shared<const Symbol>(std::move(symbol))} {}

Dim Dim::named(std::string name) { return Dim(Symbol{.name = name, .label = std::move(name)}); }
Dim Dim::unknown() { return Dim(Symbol{}); }
Dim Dim::unknown_integer() { return Dim(Symbol{.is_size = false}); }

Dim Dim::function(std::string name, const Dim& operand) {
  Symbol symbol{std::move(name), {operand}};
  for (const auto& inner : operand.symbols_) symbol.depth = std::max(symbol.depth, inner->depth);
  return Dim(std::move(symbol));
}

Dim Symbol::declared(std::string label, bool is_positive) {
  return Dim(Symbol{.is_positive = is_positive, .label = std::move(label)});
}

Dim Symbol::derived(Symbol symbol) {
  constexpr int kMaxDepth = 4;  // Comparing takes time exponential in the depth.
  for (const Dim& operand : symbol.operands) {
    symbol.is_size = symbol.is_size && operand.is_size();
    for (const auto& inner : operand.symbols_)
      symbol.depth = std::max(symbol.depth, inner->depth + 1);
  }
  symbol.is_positive = symbol.is_positive && symbol.is_size;
  if (symbol.depth <= kMaxDepth) return Dim(std::move(symbol));
  return Dim(Symbol{.is_size = symbol.is_size, .is_positive = symbol.is_positive});
}

Dim Symbol::unless_zero(const Dim& size, const Dim& copied) {
  if (size == 0) return copied;
  if (copied == 0) return size;
  const auto zero_makers = [](const Dim& product) {
    Shape all;
    for (const Dim& factor : factors(product))
      std::ranges::remove_copy_if(members(factor), std::back_inserter(all), is_never_zero);
    return all;
  };
  if (includes(zero_makers(copied), zero_makers(size))) return size;
  return derived(
      {.name = kUnlessZero, .operands = {size, copied}, .is_positive = is_never_zero(copied)});
}

Dim Symbol::exact_quotient(const Dim& whole, const Dim& part) {
  Dim quotient = whole / part;
  if (operands_of(kQuotient, quotient).empty() || !is_never_zero(whole)) return quotient;
  return derived({.name = kQuotient, .operands = {whole, part}, .is_positive = true});
}

bool Symbol::is_never_zero(const Dim& size) {
  return size.factor_ != 0 && std::ranges::all_of(size.symbols_, &Symbol::is_positive);
}

Shape Symbol::members(const Dim& size) {
  const std::span<const Dim> operands = operands_of(kBroadcast, size);
  return operands.empty() ? Shape{size} : Shape(operands.begin(), operands.end());
}

Shape Symbol::factors(const Dim& size) {
  Shape all;
  for (const auto& symbol : size.symbols_) all.emplace_back(1).symbols_ = {symbol};
  return all;
}

std::span<const Dim> Symbol::operands_of(std::string_view function, const Dim& size) {
  if (size.factor_ != 1 || size.symbols_.size() != 1 || size.symbols_[0]->name != function)
    return {};
  return size.symbols_[0]->operands;
}

void Symbol::for_each_leaf(const Dim& size, const std::function<void(const Dim&)>& visit) {
  for (const Dim& factor : factors(size)) {
    const Shape& operands = factor.symbols_[0]->operands;
    if (operands.empty()) visit(factor);
    for (const Dim& operand : operands) for_each_leaf(operand, visit);
  }
}

Dim Symbol::replaced(const Dim& size, const std::function<Dim(const Dim&)>& change) {
  Dim result = size.factor_;
  for (Dim factor : factors(size)) {
    const Symbol& symbol = *factor.symbols_[0];
    Shape operands = symbol.operands;
    for (Dim& operand : operands) operand = replaced(operand, change);
    if (operands != symbol.operands) {
      factor = operands.size() == 1 ? Dim::function(symbol.name, operands[0])
                                    : applied(symbol.name, operands);
    }
    result = result * (factor.is_static() ? factor : change(factor));
  }
  return result;
}

bool Symbol::same(const std::shared_ptr<const Symbol>& a, const std::shared_ptr<const Symbol>& b) {
  if (a == b) return true;
  if (a->name.empty() || a->name != b->name) return false;
  return a->name == kQuotient || a->name == kUnlessZero || a->operands.size() == 1
             ? a->operands == b->operands
             : std::ranges::is_permutation(a->operands, b->operands);
}

int64_t Dim::value() const {
  if (!is_static()) fail("size {} is not known", *this);
  return factor_;
}

std::string Dim::name() const {
  return factor_ == 1 && symbols_.size() == 1 ? symbols_[0]->label : "";
}

bool Dim::is_size() const {
  return factor_ >= 0 && std::ranges::all_of(symbols_, [](const auto& s) { return s->is_size; });
}

int64_t Dim::evaluate(const std::function<int64_t(const Dim&)>& size_of) const {
  Dim result = factor_;
  for (const Dim& factor : Symbol::factors(*this)) {
    const Symbol& symbol = *factor.symbols_[0];
    if (symbol.operands.size() < 2) {
      result = result * size_of(factor);
      continue;
    }
    Shape operands = symbol.operands;
    for (Dim& operand : operands) operand = operand.evaluate(size_of);
    result = result * applied(symbol.name, operands);
  }
  return result.value();
}

bool Dim::operator==(const Dim& other) const {
  if (factor_ != other.factor_ || symbols_.size() != other.symbols_.size()) return false;
  return symbols_.size() == 1 ? Symbol::same(symbols_[0], other.symbols_[0])
                              : std::ranges::is_permutation(symbols_, other.symbols_, Symbol::same);
}

size_t Dim::Hash::operator()(const Dim& dim) const {
  size_t hash = dim.factor_;
  for (const auto& symbol : dim.symbols_) {
    hash += symbol->name.empty() ? std::hash<const void*>()(symbol.get())
                                 : std::hash<std::string>()(symbol->name);
    for (const Dim& operand : symbol->operands) hash += 31 * (*this)(operand);
  }
  return hash;
}

Dim operator*(const Dim& a, const Dim& b) {
  constexpr size_t kMaxSymbols = 16;
  Dim result;
  if (__builtin_mul_overflow(a.factor_, b.factor_, &result.factor_) ||
      a.symbols_.size() + b.symbols_.size() > kMaxSymbols) {
    return Dim::unknown_integer();
  }
  if (result.factor_ == 0) return result;
  result.symbols_ = a.symbols_;
  result.symbols_.insert(result.symbols_.end(), b.symbols_.begin(), b.symbols_.end());
  return result;
}

Dim operator+(const Dim& a, const Dim& b) {
  if (a == 0) return b;
  if (b == 0) return a;
  // (past + length) - past, as the positions after a cache have it.
  if (const std::span terms = Symbol::operands_of(Symbol::kSum, a); terms.size() == 2) {
    if (terms[0] * -1 == b) return terms[1];
    if (terms[1] * -1 == b) return terms[0];
  }
  if (!std::ranges::is_permutation(a.symbols_, b.symbols_, Symbol::same)) {
    return Symbol::derived({.name = Symbol::kSum,
                            .operands = {a, b},
                            .is_positive = Symbol::is_never_zero(a) || Symbol::is_never_zero(b)});
  }
  Dim result = a;
  if (__builtin_add_overflow(a.factor_, b.factor_, &result.factor_)) return Dim::unknown_integer();
  return result.factor_ == 0 ? Dim(0) : result;
}

Dim operator/(const Dim& a, const Dim& b) {
  if (b == 0 || a.factor_ == std::numeric_limits<int64_t>::min()) return Dim::unknown_integer();
  if (a == 0 || (a.is_static() && b.is_static())) return a.factor_ / b.factor_;
  Dim result = a;
  bool exact = a.factor_ % b.factor_ == 0;
  for (const auto& divisor : b.symbols_) {
    const auto found = std::ranges::find_if(
        result.symbols_, [&](const auto& symbol) { return Symbol::same(symbol, divisor); });
    exact = exact && found != result.symbols_.end();
    if (exact) result.symbols_.erase(found);
  }
  if (!exact) return Symbol::derived({.name = Symbol::kQuotient, .operands = {a, b}});
  result.factor_ /= b.factor_;
  return result;
}

Dim smaller(const Dim& a, const Dim& b) {
  if (a.is_static() && b.is_static()) return std::min(a.factor_, b.factor_);
  if (a == b || b == 0) return b;
  if (a == 0) return a;
  return Symbol::derived({.name = Symbol::kSmaller,
                          .operands = {a, b},
                          .is_positive = Symbol::is_never_zero(a) && Symbol::is_never_zero(b)});
}

Dim broadcast(const Dim& a, const Dim& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (contradict(a, b)) fail("sizes {} and {} do not broadcast", a, b);
  if (a.is_static() || b.is_static()) return a.is_static() ? a : b;
  Shape all = Symbol::members(a);
  for (const Dim& member : Symbol::members(b)) {
    if (std::ranges::count(all, member) == 0) all.push_back(member);
  }
  Shape members;
  std::ranges::remove_copy_if(all, std::back_inserter(members),
                              [&](const Dim& member) { return is_absorbed(member, all); });
  if (members.size() == 1) return members[0];
  const std::string name = members[0].name();
  const bool is_named = std::ranges::count(members, name, &Dim::name) == std::ssize(members);
  return Symbol::derived({.name = Symbol::kBroadcast,
                          .operands = members,
                          .is_positive = std::ranges::all_of(members, Symbol::is_never_zero),
                          .label = is_named ? name : ""});
}

std::string to_string(const Dim& dim) {
  std::vector<std::string> parts;
  if (dim.factor_ != 1 || dim.is_static()) parts.push_back(std::to_string(dim.factor_));
  for (const auto& symbol : dim.symbols_) {
    const Shape& operands = symbol->operands;
    if (!operands.empty() && symbol->label.empty()) {
      const std::string list = to_string(operands);
      parts.push_back(str("{}({})", symbol->name, list.substr(1, list.size() - 2)));
    } else {
      parts.push_back(symbol->label.empty() ? "?" : symbol->label);
    }
  }
  return join(parts, "*");
}

Shape to_shape(std::span<const int64_t> sizes) { return {sizes.begin(), sizes.end()}; }

std::optional<Ints> to_ints(const Shape& shape) {
  Ints values;
  values.reserve(shape.size());
  for (const Dim& dim : shape) {
    if (!dim.is_static()) return std::nullopt;
    values.push_back(dim.value());
  }
  return values;
}

Dim product(std::span<const Dim> dims) {
  Dim result = 1;
  for (const Dim& dim : dims) result = result * dim;
  return result;
}

Shape broadcast(const Shape& a, const Shape& b) {
  const bool a_is_longer = a.size() >= b.size();
  Shape result = a_is_longer ? a : b;
  const Shape& shorter = a_is_longer ? b : a;
  const size_t offset = result.size() - shorter.size();
  for (size_t i = 0; i < shorter.size(); ++i) {
    result[offset + i] = broadcast(result[offset + i], shorter[i]);
  }
  return result;
}

std::string to_string(const Shape& shape) {
  std::vector<std::string> parts;
  for (const Dim& dim : shape) parts.push_back(to_string(dim));
  return "[" + join(parts, ",") + "]";
}

Type Type::of(const Tensor& tensor) {
  Type type{tensor.dtype(), to_shape(tensor.sizes())};
  const bool tracked =
      type.dtype == DType::int64 || type.dtype == DType::int32 || type.dtype == DType::boolean;
  if (tracked && tensor.sizes().size() <= 1 && tensor.size() <= kMaxContents) {
    Shape& contents = type.contents.emplace();
    for (int64_t i = 0; i < tensor.size(); ++i) contents.emplace_back(tensor.int_at(i));
  }
  return type;
}

const Shape& Type::dims() const {
  if (!shape) fail("the rank of a {} tensor is not known", dtype);
  return *shape;
}

const Dim& Type::dim(int64_t axis) const { return dims()[wrap_axis(axis, rank())]; }

Ints Type::sizes() const {
  std::optional<Ints> values = to_ints(dims());
  if (!values) fail("shape {} is not fully known", dims());
  return *std::move(values);
}

bool provably_same(const Type& a, const Type& b) {
  return a.dtype != DType::undefined && a.dtype == b.dtype && a.shape && a.shape == b.shape;
}

bool contradict(const Type& a, const Type& b) {
  if (a.dtype != DType::undefined && b.dtype != DType::undefined && a.dtype != b.dtype) return true;
  const auto agree = [](const Dim& x, const Dim& y) { return !contradict(x, y); };
  return a.shape && b.shape && !std::ranges::equal(*a.shape, *b.shape, agree);
}

std::string to_string(const Type& type) {
  if (!type.shape) return to_string(type.dtype) + "[...]";
  return to_string(type.dtype) + (type.shape->empty() ? "" : to_string(*type.shape));
}

int64_t wrap_axis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for rank {}", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

}  // namespace solder
