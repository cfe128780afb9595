#include "solder/ir/type.h"

#include <algorithm>
#include <limits>

#include "solder/ir/error.h"

namespace solder {

struct Dim::Symbol {
  std::string name;  // Of the symbol, or of the function of `operands`. Empty if anonymous.
  Shape operands;
  bool is_size = true;
  int depth = 0;

  static bool same(const std::shared_ptr<const Symbol>& a, const std::shared_ptr<const Symbol>& b) {
    if (a == b) return true;
    if (a->name.empty() || a->name != b->name) return false;
    return a->name == "div" || a->operands.size() == 1
               ? a->operands == b->operands
               : std::ranges::is_permutation(a->operands, b->operands);
  }
};

Dim::Dim(Symbol symbol) : symbols_{std::make_shared<const Symbol>(std::move(symbol))} {}

Dim Dim::named(std::string name) { return Dim(Symbol{.name = std::move(name)}); }
Dim Dim::unknown() { return Dim(Symbol{}); }
Dim Dim::unknown_integer() { return Dim(Symbol{.is_size = false}); }

Dim Dim::function(std::string name, const Dim& operand) {
  Symbol symbol{std::move(name), {operand}};
  for (const auto& inner : operand.symbols_) symbol.depth = std::max(symbol.depth, inner->depth);
  return Dim(std::move(symbol));
}

Dim Dim::derived(const char* function, const Dim& a, const Dim& b, bool is_size) {
  constexpr int kMaxDepth = 4;  // Comparing takes time exponential in the depth.
  int depth = 1;
  for (const Dim* operand : {&a, &b}) {
    for (const auto& symbol : operand->symbols_) depth = std::max(depth, symbol->depth + 1);
  }
  if (depth > kMaxDepth) return Dim(Symbol{.is_size = is_size});
  return Dim(Symbol{function, {a, b}, is_size, depth});
}

const Dim* Dim::beside(std::string_view function, const Dim& operand) const {
  if (factor_ != 1 || symbols_.size() != 1) return nullptr;
  const Symbol& symbol = *symbols_[0];
  if (symbol.name != function || symbol.operands.empty()) return nullptr;
  if (symbol.operands[0] == operand) return &symbol.operands[1];
  return symbol.operands[1] == operand ? symbol.operands.data() : nullptr;
}

int64_t Dim::value() const {
  if (!is_static()) fail("size {} is not known", *this);
  return factor_;
}

std::string Dim::name() const {
  const bool plain = factor_ == 1 && symbols_.size() == 1 && symbols_[0]->operands.empty();
  return plain ? symbols_[0]->name : "";
}

bool Dim::is_size() const {
  return factor_ >= 0 && std::ranges::all_of(symbols_, [](const auto& s) { return s->is_size; });
}

int64_t Dim::evaluate(const std::function<int64_t(const Dim&)>& size_of) const {
  Dim result = factor_;
  for (const auto& symbol : symbols_) {
    if (symbol->operands.size() != 2) {
      Dim alone = 1;
      alone.symbols_ = {symbol};
      result = result * size_of(alone);
      continue;
    }
    const Dim a = symbol->operands[0].evaluate(size_of);
    const Dim b = symbol->operands[1].evaluate(size_of);
    const std::string& name = symbol->name;
    if (name == "sum" || name == "div") {
      result = result * (name == "sum" ? a + b : a / b);
    } else {
      result = result * (name == "min" ? smaller(a, b) : broadcast(a, b));
    }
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
  if (!std::ranges::is_permutation(a.symbols_, b.symbols_, Dim::Symbol::same)) {
    return Dim::derived("sum", a, b, a.is_size() && b.is_size());
  }
  Dim result = a;
  if (__builtin_add_overflow(a.factor_, b.factor_, &result.factor_)) return Dim::unknown_integer();
  return result.factor_ == 0 ? Dim(0) : result;
}

Dim operator/(const Dim& a, const Dim& b) {
  if (b == 0 || a.factor_ == std::numeric_limits<int64_t>::min()) return Dim::unknown_integer();
  if (a.is_static() && b.is_static()) return a.factor_ / b.factor_;
  Dim result = a;
  bool exact = a.factor_ % b.factor_ == 0;
  for (const auto& divisor : b.symbols_) {
    const auto found = std::ranges::find_if(
        result.symbols_, [&](const auto& symbol) { return Dim::Symbol::same(symbol, divisor); });
    exact = exact && found != result.symbols_.end();
    if (exact) result.symbols_.erase(found);
  }
  if (!exact) return Dim::derived("div", a, b, a.is_size() && b.is_size());
  result.factor_ /= b.factor_;
  return result;
}

Dim smaller(const Dim& a, const Dim& b) {
  if (a.is_static() && b.is_static()) return std::min(a.factor_, b.factor_);
  return a == b ? a : Dim::derived("min", a, b, true);
}

Dim broadcast(const Dim& a, const Dim& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  if (contradict(a, b)) fail("sizes {} and {} do not broadcast", a, b);
  for (const auto& [one, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    if (one->is_static() || one->beside("broadcast", *other)) return *one;
  }
  // A table cut to S rows has min(S, rows) of them, which broadcasts with S to S or not at all.
  for (const auto& [one, other] : {std::pair(&a, &b), std::pair(&b, &a)}) {
    const Dim* rows = other->beside("min", *one);
    if (rows && rows->is_static() && rows->factor_ > 0) return *one;
  }
  return Dim::derived("broadcast", a, b, true);
}

std::string to_string(const Dim& dim) {
  std::vector<std::string> parts;
  if (dim.factor_ != 1 || dim.is_static()) parts.push_back(std::to_string(dim.factor_));
  for (const auto& symbol : dim.symbols_) {
    const Shape& operands = symbol->operands;
    if (!operands.empty()) {
      const std::string list = to_string(operands);
      parts.push_back(str("{}({})", symbol->name, list.substr(1, list.size() - 2)));
    } else {
      parts.push_back(symbol->name.empty() ? "?" : symbol->name);
    }
  }
  return join(parts, "*");
}

Shape to_shape(std::span<const int64_t> sizes) { return {sizes.begin(), sizes.end()}; }

std::optional<Ints> to_ints(const Shape& shape) {
  Ints values;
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
