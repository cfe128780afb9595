#include "random_region.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace solder::test {
namespace {

/// A value, with its sizes in this run and what is known of its numbers.
struct Known {
  Expr x;
  Ints sizes;
  double bound = 2;  ///< Of their magnitude.
  int fraction = 2;  ///< The binary places that they may have, while they are exact.
  double error = 0;

  DType dtype() const { return x->dtype(); }
  int64_t rank() const { return std::ssize(sizes); }
};

class RegionMaker {
 public:
  RegionMaker(RandomRegion& result, uint64_t seed)
      : result_(result), builder_(result.graph), random_(seed) {
    Ints sizes(1 + below(4));
    for (int64_t& size : sizes) size = one_of<int64_t>({1, 2, 3, 4, 5, 8});
    sizes[chance(4) ? below(sizes.size()) : sizes.size() - 1] =
        one_of<int64_t>({1, 2, 7, 8, 16, 24, 33, 64, 100, 264, 1032, 1500});
    while (element_count(sizes) > 20000)
      sizes[std::ranges::find_if(sizes, [](int64_t n) { return n > 1; }) - sizes.begin()] /= 2;
    if (chance(2)) dynamic_size_ = sizes[below(sizes.size())];
    values_ = {input(any_type(), sizes)};
    for (size_t steps = 2 + below(8); steps > 0; --steps) {
      const Known from = chance(4) ? values_[below(values_.size())] : values_.back();
      const Known next = step(from);
      if (next.x.value() != from.x.value() && next.bound < 20000 &&
          element_count(next.sizes) < 50000)
        values_.push_back(rounded(next));
    }
    for (const Known& value : values_) {
      if (&value != &values_.back() && (&value == values_.data() || !chance(4))) continue;
      const std::string name = str("y{}", result.allowed.size());
      result.graph.add_output(name, value.x.value());
      result.allowed[name] = value.error;
    }
    remove_dead_code(result.graph);
  }

 private:
  int64_t below(size_t count) { return static_cast<int64_t>(random_() % count); }
  bool chance(int one_in) { return below(one_in) == 0; }
  template <class T>
  T one_of(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }
  DType any_type() {
    using enum DType;
    return chance(4) ? one_of<DType>({int8, uint8, int16, uint16, int32, uint32, int64, boolean})
                     : one_of<DType>({float32, float32, float16, bfloat16});
  }

  Known input(DType dtype, const Ints& sizes) {
    Tensor tensor(dtype, sizes);
    for (int64_t i = 0; i < tensor.size(); ++i)
      tensor.set(i, is_float(dtype) ? static_cast<double>(below(17) - 8) / 4
                                    : static_cast<double>(below(3)));
    if (!values_.empty() && chance(4)) return {builder_(result_.graph.add_literal(tensor)), sizes};
    Shape shape = to_shape(sizes);
    std::ranges::replace(shape, Dim(dynamic_size_), Dim::named("N"));
    const std::string name = str("x{}", result_.inputs.size());
    result_.inputs[name] = tensor;
    return {builder_(result_.graph.add_input(name, {dtype, shape})), sizes};
  }

  /// Something of that type that broadcasts to `a`: an earlier value, or a new input.
  Known partner(const Known& a) {
    for (int tries = 0; tries < 4; ++tries) {
      const Known& b = values_[below(values_.size())];
      const auto fits = [](int64_t own, int64_t all) { return own == all || own == 1; };
      if (b.dtype() == a.dtype() && b.rank() <= a.rank() &&
          std::equal(b.sizes.rbegin(), b.sizes.rend(), a.sizes.rbegin(), fits) && !chance(3))
        return b;
    }
    Ints sizes(a.sizes.begin() + (chance(2) ? 0 : below(a.rank() + 1)), a.sizes.end());
    for (int64_t& size : sizes) size = chance(4) ? 1 : size;
    return input(a.dtype(), sizes);
  }

  /// Exact numbers round alike on every device. Others may round either way.
  static Known rounded(Known a) {
    if (!is_float(a.dtype())) return a;
    if (a.error == 0 && std::ldexp(a.bound, a.fraction) < 0x1p24) {
      a.bound *= 1.01;
      return a;
    }
    const double unit =
        a.dtype() == DType::float32 ? 0x1p-21 : (a.dtype() == DType::float16 ? 0x1p-10 : 0x1p-7);
    a.error += unit * (a.bound + a.error);
    return a;
  }
  static Known inexact(Known a, Expr x, double bound, double error) {
    return {x, std::move(a.sizes), bound, 0, error + 2e-6 * bound};
  }

  Known step(const Known& a) {
    const int64_t kind = below(20);
    if (kind < 2) return converted(a);
    if (kind < 7) return viewed(a);
    if (kind < 9) return compared(a);
    if (a.dtype() == DType::boolean) return converted(a);
    if (kind < 14) return combined(a);
    if (kind < 16 || !is_float(a.dtype())) return mapped(a);
    return reduced(a);
  }

  Known converted(Known a) {
    const DType to = any_type();
    const bool may_wrap = is_float(to) && is_integral(a.dtype()) && a.dtype() != DType::boolean;
    if (is_float(a.dtype()) && is_integral(to) && (to != DType::boolean || a.error > 0)) return a;
    a.x = cast(may_wrap ? emit("Min", {a.x, a.x.scalar(100)}) : a.x, to);
    if (may_wrap) a = {emit("Max", {a.x, a.x.scalar(-100)}), a.sizes, 100, 0};
    return a;
  }

  Known viewed(Known a) {
    const int64_t axis = a.rank() > 0 ? below(a.rank()) : 0;
    switch (a.rank() > 0 ? below(6) : 5) {
      case 0: {
        Ints order(a.rank());
        std::iota(order.begin(), order.end(), 0);
        std::swap(order[axis], order[below(a.rank())]);
        a.x = transpose(a.x, order);
        std::ranges::transform(order, a.sizes.begin(),
                               [sizes = a.sizes](int64_t k) { return sizes[k]; });
        return a;
      }
      case 1: {
        const int64_t step = one_of<int64_t>({1, 1, 1, 2, -1});
        const int64_t first =
            step < 0 ? a.sizes[axis] - 1 : (chance(2) ? a.sizes[axis] / 2 : below(a.sizes[axis]));
        a.x = emit("Slice", {a.x, a.x.ints({first}), a.x.ints({step * 99999}), a.x.ints({axis}),
                             a.x.ints({step})});
        if (step > 0) a.sizes[axis] = (a.sizes[axis] - first + step - 1) / step;
        return a;
      }
      case 2: {
        const int64_t count = element_count(a.sizes);
        const int64_t part = std::gcd(count, one_of<int64_t>({2, 3, 8, 12, a.sizes.back()}));
        a.sizes = chance(2) ? Ints{count / part, part} : Ints{part, count / part};
        a.x = reshape(a.x, {-1, a.sizes[1]});
        return a;
      }
      case 3:
      case 4: {
        Known b = partner(a);
        if (b.sizes != a.sizes) b = a;
        const int64_t some = 1 + below(b.sizes[axis]);
        const Expr other = chance(2) ? slice(b.x, axis, 0, some) : b.x;
        a.sizes[axis] += other.value() == b.x.value() ? b.sizes[axis] : some;
        return either(a, b, chance(2) ? concat({a.x, other}, axis) : concat({other, a.x}, axis));
      }
      default:
        a.sizes.insert(a.sizes.begin() + axis, 3);
        a.x = emit("Expand", {unsqueeze(a.x, {axis}), a.x.ints(a.sizes)});
        return a;
    }
  }
  static Known either(const Known& a, const Known& b, Expr x) {
    return {x, a.sizes, std::max(a.bound, b.bound), std::max(a.fraction, b.fraction),
            std::max(a.error, b.error)};
  }

  Known compared(const Known& a) {
    const Known b = partner(a);
    if (a.error > 0 || b.error > 0) return a;
    const char* op =
        a.dtype() == DType::boolean
            ? one_of<const char*>({"And", "Or", "Xor"})
            : one_of<const char*>({"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"});
    const Expr test = emit(op, {a.x, b.x});
    if (chance(3)) return {chance(2) ? test : emit("Not", {test}), a.sizes};
    const Known c = partner(a);
    return either(a, c, where(test, c.x, a.x));
  }

  Known combined(const Known& a) {
    const Known b = partner(a);
    const Exprs x = chance(2) ? Exprs{a.x, b.x} : Exprs{b.x, a.x};
    Known y = either(a, b, {});
    switch (below(6)) {
      case 0: y.x = emit(one_of<const char*>({"Min", "Max"}), x); return y;
      case 1:
      case 2:
        return {emit("Mul", x), a.sizes, a.bound * b.bound, a.fraction + b.fraction,
                a.error * (b.bound + b.error) + b.error * a.bound};
      case 3:
        if (is_float(a.dtype())) {
          const Known divisor =
              rounded({emit("Abs", {b.x}) + 1, b.sizes, b.bound + 1, b.fraction, b.error});
          return inexact(a, a.x / divisor.x, a.bound,
                         a.error + divisor.error * (a.bound + a.error));
        }
        [[fallthrough]];
      default:
        return {emit(one_of<const char*>({"Add", "Sub"}), x), a.sizes, a.bound + b.bound,
                y.fraction, a.error + b.error};
    }
  }

  Known mapped(Known a) {
    if (is_float(a.dtype()) && chance(2))
      return inexact(a, emit(one_of<const char*>({"Tanh", "Sigmoid", "Sin", "Cos", "Erf"}), {a.x}),
                     1, 1.2 * a.error);
    if (is_float(a.dtype()) && chance(3)) {
      const Expr on = a.x.literal(Tensor::scalar(DType::boolean, 1));
      const Exprs y = emit("Dropout", {a.x, a.x.literal(Tensor::scalar(DType::float32, 0.5)), on},
                           {}, {true, true});
      if (chance(2)) values_.push_back({y[1], a.sizes});
      return {y[0], a.sizes, 2 * a.bound, a.fraction, 2 * a.error};
    }
    const bool is_exact_real = is_float(a.dtype()) && a.error == 0;
    a.x = emit(is_exact_real && chance(2) ? one_of<const char*>({"Floor", "Ceil", "Round", "Sign"})
                                          : one_of<const char*>({"Neg", "Abs", "Relu"}),
               {a.x});
    a.bound += 1;
    return a;
  }

  Known reduced(Known a) {
    if (a.rank() == 0) return a;
    const int64_t chosen = chance(2) ? a.rank() - 1 : below(a.rank());
    if (chance(4)) {
      const bool takes_logarithm = chance(2);
      const Expr y = emit(takes_logarithm ? "LogSoftmax" : "Softmax", {a.x}, {{"axis", chosen}});
      return inexact(a, y, takes_logarithm ? 2 * a.bound + 10 : 1, 2 * a.error + 1e-5);
    }
    Ints axes = {chosen};
    if (chance(3)) {
      axes.resize(1 + below(a.rank()));
      std::iota(axes.begin(), axes.end(), chance(2) ? 0 : a.rank() - std::ssize(axes));
    }
    const bool keeps_axes = !chance(3);
    const std::string op =
        one_of<const char*>({"ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"});
    Known y = a;
    y.x = emit(op, {a.x, a.x.ints(axes)}, {{"keepdims", keeps_axes}});
    for (const int64_t axis : axes) y.sizes[axis] = keeps_axes ? 1 : 0;
    std::erase(y.sizes, 0);
    const auto terms =
        static_cast<double>(element_count(a.sizes)) / static_cast<double>(element_count(y.sizes));
    if (op == "ReduceMean") y = inexact(y, y.x, a.bound, a.error + 1e-5 * a.bound);
    if (op == "ReduceSum") y = {y.x, y.sizes, a.bound * terms, a.fraction, a.error * terms};
    if (!keeps_axes || chance(2) || y.bound > 9000) return y;
    y = rounded(y);
    return {a.x - y.x, a.sizes, a.bound + y.bound, a.fraction, a.error + y.error};
  }

  RandomRegion& result_;
  Builder builder_;
  std::mt19937_64 random_;
  int64_t dynamic_size_ = 0;
  std::vector<Known> values_;
};

}  // namespace

RandomRegion::RandomRegion(uint64_t seed) { const RegionMaker maker(*this, seed); }

}  // namespace solder::test
