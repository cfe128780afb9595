// Ops that compute each element from the elements at the same place.
#include <cmath>
#include <numbers>

#include "common.h"

namespace solder::ops {
namespace {

/// Computes one entry of the contents from those of the inputs.
using EntryRule = Dim (*)(const Shape& x);

std::optional<Shape> broadcast_contents(const Signature& call, const Type& type, EntryRule rule) {
  std::optional<Shape> result = entries(type);
  if (!rule || !result || !is_integral(type.dtype)) return std::nullopt;
  std::vector<Shape> operands;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const std::optional<Shape> known = entries(call[i]);
    if (!known || !is_integral(call[i].dtype)) return std::nullopt;
    operands.push_back(*known);
  }
  for (size_t i = 0; i < result->size(); ++i) {
    Shape column;
    for (const Shape& operand : operands) column.push_back(operand[operand.size() == 1 ? 0 : i]);
    (*result)[i] = rule(column);
  }
  return result;
}

Types broadcast_type(const Signature& call, DType dtype, EntryRule rule = nullptr) {
  Type type{dtype, Shape{}};
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (!call.value(i)) continue;
    if (!call[i].shape) return {Type{dtype}};
    type.shape = broadcast(type.dims(), call[i].dims());
  }
  return {with_contents(type, broadcast_contents(call, type, rule))};
}

auto arithmetic(EntryRule rule = nullptr) {
  return [rule](const Signature& call) { return broadcast_type(call, common_dtype(call), rule); };
}

auto predicate(EntryRule rule = nullptr) {
  return [rule](const Signature& call) {
    common_dtype(call);
    return broadcast_type(call, DType::boolean, rule);
  };
}

Dim equal_entries(const Shape& x) {
  const auto size_and_negative = [](const Dim& a, const Dim& b) {
    return a.is_size() && b.is_static() && b.value() < 0;
  };
  if (x[0] == x[1]) return 1;
  const bool differ =
      contradict(x[0], x[1]) || size_and_negative(x[0], x[1]) || size_and_negative(x[1], x[0]);
  return differ ? Dim(0) : Dim::unknown();
}

Dim negated_entry(const Shape& x) {
  return x[0].is_static() ? Dim(x[0] == 0 ? 1 : 0) : Dim::unknown();
}

/// The two kinds of Mod agree where nothing is negative.
Dim remainder_entry(const Shape& x) {
  const bool is_plain =
      x[0].is_static() && x[1].is_static() && x[0].value() >= 0 && x[1].value() > 0;
  return is_plain ? Dim(x[0].value() % x[1].value()) : Dim::unknown_integer();
}

Dim select_entry(const Shape& x) {
  if (!x[0].is_static()) return Dim::unknown_integer();
  return x[0] == 0 ? x[2] : x[1];
}

Types cast_type(const Signature& call, DType to) {
  std::optional<Shape> contents = call[0].contents;
  // The dynamo exporter spells a range's start and step as floats.
  const std::optional<double> number =
      is_float(call[0].dtype) ? call.value(0)->scalar() : std::nullopt;
  if (number && std::abs(*number) <= INT32_MAX && *number == std::trunc(*number))
    contents = Shape{static_cast<int64_t>(*number)};
  if (to == DType::boolean && call[0].dtype != to) contents.reset();
  return {with_contents({to, call[0].shape}, contents)};
}

Types infer_bit_cast(const Signature& call) {
  const DType from = call[0].dtype, to = dtype_attribute(call.attributes, "to", DType::undefined);
  if (from != DType::undefined && bits(from) != bits(to))
    fail("{} and {} differ in width", from, to);
  return {{to, call[0].shape}};
}

/// The gradient of a broadcasting op, from that for input `i` at the result's shape.
auto partials(Expr (*partial)(const GradCall& c, Expr dy, size_t i)) {
  return [partial](const GradCall& c) {
    Exprs dx(c.x.size());
    for (size_t i = 0; i < dx.size(); ++i) {
      if (c.wanted[i]) dx[i] = unbroadcast(partial(c, c.dy[0], i), c.x[i]);
    }
    return dx;
  };
}

Expr only_where(Expr condition, Expr dy) { return where(condition, dy, dy.scalar(0)); }

Expr pass_along(const GradCall& /*c*/, Expr dy, size_t /*i*/) { return dy; }

Expr power_partial(const GradCall& c, Expr dy, size_t i) {
  const Expr x = c.x[0];
  const Expr power = cast(c.x[1], x->dtype());
  // 0 to the power of -1, and the logarithm of 0, would turn a zero slope into NaN.
  const auto one_for_zero = [](Expr test, Expr value) {
    return where(emit("Equal", {test, test.scalar(0)}), test.scalar(1), value);
  };
  if (i == 0) return dy * power * emit("Pow", {x, one_for_zero(power, power - 1)});
  return cast(dy * c.y[0] * emit("Log", {one_for_zero(x, x)}), c.x[1]->dtype());
}

// Operands that tie share the gradient equally.
Expr extremum_partial(const GradCall& c, Expr dy, size_t i) {
  Exprs wins;
  for (const Expr& x : c.x) wins.push_back(cast(emit("Equal", {x, c.y[0]}), dy->dtype()));
  return dy * wins[i] / emit("Sum", wins);
}

void register_unary(Registry& registry) {
  using Slope = Expr (*)(Expr dy, Expr x, Expr y);
  const auto unary = [&](const char* name, Scalar scalar, PrecisionClass precision, Slope slope) {
    register_op(
        registry,
        {.name = name,
         .infer = like_input,
         .gradient = [slope](const GradCall& c) { return Exprs{slope(c.dy[0], c.x[0], c.y[0])}; },
         .kind = OpKind::map,
         .precision = precision,
         .scalar = scalar});
  };
  unary("Neg", Scalar::neg, kFollowingArithmetic, [](Expr dy, Expr, Expr) { return -dy; });
  unary("Abs", Scalar::abs, kArithmetic,
        [](Expr dy, Expr x, Expr) { return dy * emit("Sign", {x}); });
  unary("Reciprocal", Scalar::reciprocal, {}, [](Expr dy, Expr, Expr y) { return -(dy * y * y); });
  unary("Sqrt", Scalar::sqrt, {}, [](Expr dy, Expr, Expr y) { return dy / (y + y); });
  unary("Exp", Scalar::exp, {}, [](Expr dy, Expr, Expr y) { return dy * y; });
  unary("Log", Scalar::log, {}, [](Expr dy, Expr x, Expr) { return dy / x; });
  unary("Sin", Scalar::sin, kBounded, [](Expr dy, Expr x, Expr) { return dy * emit("Cos", {x}); });
  unary("Cos", Scalar::cos, kBounded,
        [](Expr dy, Expr x, Expr) { return -(dy * emit("Sin", {x})); });
  unary("Tanh", Scalar::tanh, kFollowsBounded,
        [](Expr dy, Expr, Expr y) { return dy * (1 - y * y); });
  unary("Sigmoid", Scalar::sigmoid, kFollowsBounded,
        [](Expr dy, Expr, Expr y) { return dy * y * (1 - y); });
  unary("Erf", Scalar::erf, kFollowsBounded, [](Expr dy, Expr x, Expr) {
    return dy * emit("Exp", {-(x * x)}) * (2 * std::numbers::inv_sqrtpi);
  });
  unary("Relu", Scalar::relu, kFollows,
        [](Expr dy, Expr, Expr y) { return only_where(emit("Greater", {y, y.scalar(0)}), dy); });
  unary("Tan", Scalar::tan, {}, [](Expr dy, Expr, Expr y) { return dy * (1 + y * y); });
  unary("Asin", Scalar::asin, {},
        [](Expr dy, Expr x, Expr) { return dy / emit("Sqrt", {1 - x * x}); });
  unary("Acos", Scalar::acos, {},
        [](Expr dy, Expr x, Expr) { return -dy / emit("Sqrt", {1 - x * x}); });
  unary("Atan", Scalar::atan, {}, [](Expr dy, Expr x, Expr) { return dy / (1 + x * x); });
  unary("Sinh", Scalar::sinh, {}, [](Expr dy, Expr x, Expr) { return dy * emit("Cosh", {x}); });
  unary("Cosh", Scalar::cosh, {}, [](Expr dy, Expr x, Expr) { return dy * emit("Sinh", {x}); });
  unary("Asinh", Scalar::asinh, {},
        [](Expr dy, Expr x, Expr) { return dy / emit("Sqrt", {x * x + 1}); });
  unary("Acosh", Scalar::acosh, {},
        [](Expr dy, Expr x, Expr) { return dy / emit("Sqrt", {x * x - 1}); });
  unary("Atanh", Scalar::atanh, {}, [](Expr dy, Expr x, Expr) { return dy / (1 - x * x); });
  const Slope level = [](Expr, Expr x, Expr) { return full_like(x, 0); };
  unary("Sign", Scalar::sign, {}, level);
  unary("Floor", Scalar::floor, {}, level);
  unary("Ceil", Scalar::ceil, {}, level);
  unary("Round", Scalar::round, {}, level);
  const auto test = [&](const char* name, Scalar scalar, EntryRule rule = nullptr) {
    register_op(registry,
                {.name = name, .infer = predicate(rule), .kind = OpKind::map, .scalar = scalar});
  };
  test("Not", Scalar::logical_not, negated_entry);
  test("IsNaN", Scalar::is_nan);
}

void register_arithmetic(Registry& registry) {
  const auto binary = [&](OpDef def) {
    def.inputs = {"a", "b"};
    def.kind = OpKind::map;
    register_op(registry, std::move(def));
  };
  binary(
      {.name = "Add",
       .infer = arithmetic([](const Shape& x) { return x[0] + x[1]; }),
       .gradient = partials(pass_along),
       .commutative = true,
       .precision = {.choice = kFollows.choice, .is_arithmetic = true, .decomposes_narrow = true},
       .scalar = Scalar::add});
  binary({.name = "Sub",
          .infer = arithmetic([](const Shape& x) { return x[0] - x[1]; }),
          .gradient = partials([](const GradCall&, Expr dy, size_t i) { return i ? -dy : dy; }),
          .precision = kFollowingArithmetic,
          .scalar = Scalar::sub});
  binary(
      {.name = "Mul",
       .infer = arithmetic([](const Shape& x) { return x[0] * x[1]; }),
       .gradient = partials([](const GradCall& c, Expr dy, size_t i) { return dy * c.x[1 - i]; }),
       .commutative = true,
       .precision = {.choice = kFollows.choice, .is_arithmetic = true, .decomposes_narrow = true},
       .scalar = Scalar::mul});
  binary({.name = "Div",
          .infer = arithmetic([](const Shape& x) { return x[0] / x[1]; }),
          .gradient = partials([](const GradCall& c, Expr dy, size_t i) {
            return (i ? -(dy * c.y[0]) : dy) / c.x[1];
          }),
          .precision = kArithmetic,
          .scalar = Scalar::div});
  binary({.name = "Pow",
          .infer = [](const Signature& call) { return broadcast_type(call, call[0].dtype); },
          .gradient = partials(power_partial),
          .scalar = Scalar::pow});
  binary({.name = "Mod",
          .defaults = Attributes::defaults<attr::Mod>(),
          .infer = arithmetic(remainder_entry),
          .gradient = partials([](const GradCall& c, Expr dy, size_t i) {
            return i ? dy * emit("Round", {(c.y[0] - c.x[0]) / c.x[1]}) : dy;
          })});
  binary({.name = "BitShift", .infer = arithmetic()});
  for (const char* name : {"BitwiseAnd", "BitwiseOr", "BitwiseXor"})
    binary({.name = name, .since = 18, .infer = arithmetic(), .commutative = true});
  register_op(registry,
              {.name = "BitwiseNot", .since = 18, .infer = like_input, .kind = OpKind::map});
  binary({.name = "Equal",
          .infer = predicate(equal_entries),
          .commutative = true,
          .scalar = Scalar::equal});
  for (const auto& [name, scalar] : {std::pair("And", Scalar::logical_and),
                                     {"Or", Scalar::logical_or},
                                     {"Xor", Scalar::unequal}})
    binary({.name = name, .infer = predicate(), .commutative = true, .scalar = scalar});
  for (const auto& [name, scalar] : {std::pair("Less", Scalar::less),
                                     {"LessOrEqual", Scalar::less_or_equal},
                                     {"Greater", Scalar::greater},
                                     {"GreaterOrEqual", Scalar::greater_or_equal}})
    binary({.name = name, .infer = predicate(), .scalar = scalar});
  const auto variadic = [&](const char* name, Scalar scalar, PrecisionClass precision,
                            auto partial) {
    register_op(registry, {.name = name,
                           .inputs = {"x..."},
                           .infer = arithmetic(),
                           .gradient = partials(partial),
                           .kind = OpKind::map,
                           .precision = precision,
                           .scalar = scalar});
  };
  variadic("Sum", Scalar::add, kFollowingArithmetic, pass_along);
  variadic("Min", Scalar::min, kArithmetic, extremum_partial);
  variadic("Max", Scalar::max, kArithmetic, extremum_partial);
}

Exprs decompose_is_inf(const Call& c) {
  // NaN equals nothing.
  const auto is = [&](const char* flag, double infinity) {
    return equal(c.x[0], c.x[0].scalar(c.attributes.flag(flag) ? infinity : std::nan("")));
  };
  return {emit("Or", {is("detect_negative", -HUGE_VAL), is("detect_positive", HUGE_VAL)})};
}

}  // namespace

void register_elementwise(Registry& registry) {
  register_op(registry, {.name = "IsInf",
                         .defaults = {{"detect_negative", 1}, {"detect_positive", 1}},
                         .infer = predicate(),
                         .decompose = decompose_is_inf,
                         .differentiable = false,
                         .kind = OpKind::map});
  register_op(registry, {.name = "Mean",
                         .inputs = {"x..."},
                         .infer = arithmetic(),
                         .decompose =
                             [](const Call& c) {
                               return Exprs{emit("Sum", c.x) / static_cast<double>(c.x.size())};
                             },
                         .kind = OpKind::map});
  register_unary(registry);
  register_arithmetic(registry);

  register_op(registry, {.name = "Where",
                         .inputs = {"condition", "a", "b"},
                         .infer =
                             [](const Signature& call) {
                               require_type(call, 0, {DType::boolean});
                               return broadcast_type(call, common_dtype(call, 1), select_entry);
                             },
                         .gradient = partials([](const GradCall& c, Expr dy, size_t i) {
                           return only_where(i == 1 ? c.x[0] : emit("Not", {c.x[0]}), dy);
                         }),
                         .kind = OpKind::map,
                         .precision = kFollows,
                         .scalar = Scalar::where});
  register_op(registry, {.name = "Clip",
                         .inputs = {"x", "min?", "max?"},
                         .infer = arithmetic(),
                         .decompose =
                             [](const Call& c) {
                               const Expr raised = c.x[1] ? emit("Max", {c.x[0], c.x[1]}) : c.x[0];
                               return Exprs{c.x[2] ? emit("Min", {raised, c.x[2]}) : raised};
                             },
                         .gradient = partials([](const GradCall& c, Expr dy, size_t i) {
                           const Expr unchanged = emit("Equal", {c.x[0], c.y[0]});
                           // As in PyTorch, none passes at a bound.
                           for (const Expr& bound : i == 0 ? Exprs{c.x[1], c.x[2]} : Exprs()) {
                             if (bound) dy = where(equal(c.x[0], bound), dy.scalar(0), dy);
                           }
                           if (i == 0) return only_where(unchanged, dy);
                           const Expr on_bound = emit("Equal", {c.x[i], c.y[0]});
                           return only_where(emit("And", {on_bound, emit("Not", {unchanged})}), dy);
                         }),
                         .kind = OpKind::map,
                         .precision = kArithmetic});

  const Attributes rounding = Attributes::defaults<attr::Rounding>();
  register_op(registry,
              {.name = "Cast",
               .defaults = rounding,
               .infer =
                   [](const Signature& call) {
                     const int64_t to = call.attributes.as<attr::Cast>().to;
                     if (!std::in_range<uint8_t>(to)) fail("{} is not an element type", to);
                     return cast_type(call, static_cast<DType>(to));
                   },
               .gradient = [](const GradCall& c) { return Exprs{cast(c.dy[0], c.x[0]->dtype())}; },
               .kind = OpKind::map,
               .scalar = Scalar::copy});
  register_op(registry,
              {.name = "CastLike",
               .since = 15,
               .inputs = {"x", "like"},
               .defaults = rounding,
               .infer = [](const Signature& call) { return cast_type(call, call[1].dtype); },
               .decompose =
                   [](const Call& c) {
                     Attributes attributes = c.attributes;
                     attributes.set("to", static_cast<int>(c.x[1]->dtype()));
                     return Exprs{emit("Cast", {c.x[0]}, attributes)};
                   },
               .type_inputs = {1},
               .kind = OpKind::map});
  register_op(registry, {.name = "BitCast", .since = 26, .infer = infer_bit_cast});
}

}  // namespace solder::ops
