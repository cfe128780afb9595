#include <cmath>
#include <numbers>

#include "elements.h"
#include "solder/ir/op_attributes.h"

namespace solder::reference {
namespace {

template <class T>
Kernel map(KernelContext& context, T (*f)(T)) {
  return [x = Reader<T>(context, 0), y = Writer(context), f,
          count = element_count(context.output_sizes())] {
    for (int64_t i = 0; i < count; ++i) y.set(i, f(x[i]));
  };
}

/// Combines any number of broadcast inputs from left to right.
template <class T>
Kernel fold(KernelContext& context, T (*f)(T, T)) {
  std::vector<Reader<T>> x;
  for (size_t i = 0; i < context.node().inputs().size(); ++i) x.emplace_back(context, i);
  return [x, y = Writer(context), f, loops = broadcast_loops(context).merged(),
          offsets = context.scratch<int64_t>(std::ssize(x))] {
    for_rows(loops, [&](int64_t first, int64_t length) {
      for (size_t k = 0; k < x.size(); ++k)
        offsets.get()[k] = offset_of(first, loops.sizes, loops.strides[k]);
      for (int64_t i = 0; i < length; ++i) {
        const auto operand = [&](size_t k) {
          return x[k][offsets.get()[k] + i * loops.strides[k].back()];
        };
        T result = operand(0);
        for (size_t k = 1; k < x.size(); ++k) result = f(result, operand(k));
        y.set(first + i, result);
      }
    });
  };
}

template <class T>
T negated(T x) {
  return times(x, T{-1});
}

double quotient(double a, double b) { return a / b; }
int64_t quotient(int64_t a, int64_t b) {
  if (b == 0) fail("integer division by zero");
  return b == -1 ? negated(a) : a / b;
}

double truncated_remainder(double a, double b) { return std::fmod(a, b); }
int64_t truncated_remainder(int64_t a, int64_t b) {
  return plus(a, negated(times(quotient(a, b), b)));
}

template <class T>
T floored_remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

double power(double a, double b) { return std::pow(a, b); }
int64_t power(int64_t a, int64_t b) {
  if (b < 0) return a == 1 || a == -1 ? power(a, b & 1) : 0;
  return b == 0 ? 1 : times(power(times(a, a), b / 2), b % 2 ? a : 1);
}

template <bool kLeft>
int64_t shifted(int64_t x, int64_t by) {
  const auto word = static_cast<uint64_t>(x);
  return by < 0 || by >= 64 ? 0 : static_cast<int64_t>(kLeft ? word << by : word >> by);
}

double gelu(double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }
double gelu_tanh(double x) {
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

Kernel dropout(KernelContext& context) {
  if (!is_all_numeric(context.node())) return {};
  return [x = Reader<double>(context, 0), y = Writer(context), mask = Writer(context, 1),
          random = context.random(), rule = dropout_rule(context),
          count = element_count(context.input_sizes(0))] {
    for (int64_t i = 0; i < count; ++i) {
      const double kept = rule.keeps(*random.get(), i) ? 1 : 0;
      y.set(i, x[i] * kept * rule.scale);
      mask.set(i, kept);
    }
  };
}

}  // namespace

void add_elementwise_kernels(KernelTable& table) {
  const auto real = [&](const char* op, double (*f)(double)) {
    table.add(op, [f](KernelContext& context) {
      return is_all_numeric(context.node()) ? map(context, f) : Kernel();
    });
  };
  real("Sqrt", [](double x) { return std::sqrt(x); });
  real("Exp", [](double x) { return std::exp(x); });
  real("Log", [](double x) { return std::log(x); });
  real("Sin", [](double x) { return std::sin(x); });
  real("Cos", [](double x) { return std::cos(x); });
  real("Tanh", [](double x) { return std::tanh(x); });
  real("Erf", [](double x) { return std::erf(x); });
  real("Tan", [](double x) { return std::tan(x); });
  real("Asin", [](double x) { return std::asin(x); });
  real("Acos", [](double x) { return std::acos(x); });
  real("Atan", [](double x) { return std::atan(x); });
  real("Sinh", [](double x) { return std::sinh(x); });
  real("Cosh", [](double x) { return std::cosh(x); });
  real("Asinh", [](double x) { return std::asinh(x); });
  real("Acosh", [](double x) { return std::acosh(x); });
  real("Atanh", [](double x) { return std::atanh(x); });
  real("Round", [](double x) { return std::nearbyint(x); });
  real("Floor", [](double x) { return std::floor(x); });
  real("Ceil", [](double x) { return std::ceil(x); });
  real("Reciprocal", [](double x) { return 1 / x; });
  real("Sigmoid", [](double x) { return 1 / (1 + std::exp(-x)); });
  real("IsNaN", [](double x) -> double { return std::isnan(x); });
  table.add("Gelu", [](KernelContext& context) {
    return map(context,
               context.attributes().as<attr::Gelu>().approximate == "tanh" ? gelu_tanh : gelu);
  });
  table.add("Dropout", dropout);

  const auto unary = [&](const char* op, auto f) {
    table.add(
        op, by_number_kind([f]<class T>(KernelContext& context, T) { return map<T>(context, f); }));
  };
  unary("Neg", []<class T>(T x) -> T { return negated(x); });
  unary("Abs", []<class T>(T x) -> T { return std::signbit(x) ? negated(x) : x; });
  unary("Sign", []<class T>(T x) -> T { return least<T>(x, 0) < 0 ? -1 : (x > 0 ? 1 : x); });
  unary("Relu", []<class T>(T x) -> T { return x < 0 ? 0 : x; });
  unary("Not", []<class T>(T x) -> T { return x == 0; });

  const auto binary = [&](const char* op, auto f) {
    table.add(op, by_number_kind(
                      [f]<class T>(KernelContext& context, T) { return fold<T>(context, f); }));
  };
  for (const char* op : {"Add", "Sum"})
    binary(op, []<class T>(T a, T b) -> T { return plus(a, b); });
  binary("Sub", []<class T>(T a, T b) -> T { return plus(a, negated(b)); });
  binary("Mul", []<class T>(T a, T b) -> T { return times(a, b); });
  binary("Div", []<class T>(T a, T b) -> T { return quotient(a, b); });
  binary("Pow", []<class T>(T a, T b) -> T { return power(a, b); });
  binary("Min", []<class T>(T a, T b) -> T { return least(a, b); });
  binary("Max", []<class T>(T a, T b) -> T { return greatest(a, b); });
  binary("And", []<class T>(T a, T b) -> T { return a != 0 && b != 0; });
  binary("Or", []<class T>(T a, T b) -> T { return a != 0 || b != 0; });
  binary("Xor", []<class T>(T a, T b) -> T { return a != b; });
  binary("Equal", []<class T>(T a, T b) -> T { return a == b; });
  binary("Less", []<class T>(T a, T b) -> T { return a < b; });
  binary("LessOrEqual", []<class T>(T a, T b) -> T { return a <= b; });
  binary("Greater", []<class T>(T a, T b) -> T { return a > b; });
  binary("GreaterOrEqual", []<class T>(T a, T b) -> T { return a >= b; });
  const auto bitwise = [&](const char* op, int64_t (*f)(int64_t, int64_t)) {
    table.add(op, [f](KernelContext& context) { return fold(context, f); });
  };
  bitwise("BitwiseAnd", [](int64_t a, int64_t b) { return a & b; });
  bitwise("BitwiseOr", [](int64_t a, int64_t b) { return a | b; });
  bitwise("BitwiseXor", [](int64_t a, int64_t b) { return a ^ b; });
  table.add("BitwiseNot", [](KernelContext& context) {
    return map<int64_t>(context, [](int64_t x) { return ~x; });
  });
  table.add("BitShift", [](KernelContext& context) {
    return fold(context, context.attributes().as<attr::BitShift>().direction == "LEFT"
                             ? shifted<true>
                             : shifted<false>);
  });
  table.add("Mod", by_number_kind([]<class T>(KernelContext& context, T) {
              return context.attributes().as<attr::Mod>().fmod
                         ? fold<T>(context, truncated_remainder)
                         : fold<T>(context, floored_remainder<T>);
            }));
}

}  // namespace solder::reference
