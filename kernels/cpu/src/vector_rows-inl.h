// Norms, softmax, element-wise ops and optimizers. Included once for each instruction set.
#if defined(SOLDER_VECTOR_ROWS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SOLDER_VECTOR_ROWS_INL
#undef SOLDER_VECTOR_ROWS_INL
#else
#define SOLDER_VECTOR_ROWS_INL
#endif

#include "vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace solder::cpu::HWY_NAMESPACE {

HWY_FLATTEN inline double sum(const float* x, int64_t count) {
  return total(count, [&](auto at) HWY_ATTR { return at.load(x); });
}

HWY_FLATTEN inline float greatest(const float* x, int64_t count) {
  V top = splat(-HUGE_VAL);
  for_vectors(count, [&](auto at) HWY_ATTR { top = greater_of(top, at.within(at.load(x), top)); });
  return hn::AllFalse(kFloats, hn::IsNaN(top)) ? hn::ReduceMax(kFloats, top) : NAN;
}

/// Maps a row to mean 0 and variance 1. The mean is kept as a first guess and a correction, so a
/// mean that dwarfs the spread costs no digits.
struct Standardizer {
  V guess, correction, inverse;

  HWY_INLINE explicit Standardizer(const NormRow& row) {
    const auto n = static_cast<double>(row.count);
    guess = correction = splat(0);
    if (row.centres) {
      guess = splat(sum(row.x, row.count) / n);
      correction =
          splat(total(row.count, [&](auto at) HWY_ATTR { return at.load(row.x) - guess; }) / n);
    }
    const double squares = total(row.count, [&](auto at) HWY_ATTR {
      const V centred = at.load(row.x) - guess - correction;
      return centred * centred;
    });
    inverse = splat(1 / std::sqrt(squares / n + row.epsilon));
  }
  HWY_INLINE V operator()(V x) const { return (x - guess - correction) * inverse; }
};

HWY_FLATTEN inline void layer_norm(const NormRow& row, const float* shift, float* y) {
  const Standardizer unit(row);
  for_vectors(row.count, [&](auto at) HWY_ATTR {
    at.store(
        hn::MulAdd(unit(at.load(row.x)), at.load(row.scale), shift ? at.load(shift) : splat(0)), y);
  });
}

// With u the standardized row and g = dy·scale: dx = (g - mean(g) - u·mean(g·u)) / deviation.
HWY_FLATTEN inline void layer_norm_grad(const NormRow& row, const float* dy, const float* addend,
                                        float addend_scale, float* dx, float* dscale,
                                        float* dshift) {
  const Standardizer unit(row);
  const auto n = static_cast<double>(row.count);
  const auto g = [&](auto at) HWY_ATTR { return at.load(dy) * at.load(row.scale); };
  const V mean_g = splat(row.centres ? total(row.count, g) / n : 0);
  const V mean_gu =
      splat(total(row.count, [&](auto at) HWY_ATTR { return g(at) * unit(at.load(row.x)); }) / n);
  for_vectors(row.count, [&](auto at) HWY_ATTR {
    const V u = unit(at.load(row.x));
    at.store(hn::MulAdd(at.load(dy), u, at.load(dscale)), dscale);
    at.store(at.load(dy) + at.load(dshift), dshift);
    const V centred = hn::NegMulAdd(u, mean_gu, g(at) - mean_g);
    at.store(hn::MulAdd(centred, unit.inverse,
                        addend ? at.load(addend) * splat(addend_scale) : splat(0)),
             dx);
  });
}

HWY_FLATTEN inline void softmax(const float* x, int64_t count, float* y) {
  V top = splat(-HUGE_VAL);
  for_vectors(count, [&](auto at) HWY_ATTR { top = hn::Max(top, at.within(at.load(x), top)); });
  top = hn::MaxOfLanes(kFloats, top);
  const V inverse = splat(1 / total(count, [&](auto at) HWY_ATTR {
                            const V power = bounded_exp(at.load(x) - top);
                            at.store(power, y);
                            return power;
                          }));
  for_vectors(count, [&](auto at) HWY_ATTR { at.store(at.load(y) * inverse, y); });
}

HWY_FLATTEN inline void softmax_grad(const float* y, int64_t count, float* d) {
  const V mean = splat(total(count, [&](auto at) HWY_ATTR { return at.load(d) * at.load(y); }));
  for_vectors(count, [&](auto at) HWY_ATTR { at.store(at.load(y) * (at.load(d) - mean), d); });
}

HWY_FLATTEN inline void unary(Unary op, const float* x, int64_t count, float* y) {
  const auto map = [&](auto f) HWY_ATTR {
    for_vectors(count, [&](auto at) HWY_ATTR { at.store(f(at.load(x)), y); });
  };
  const auto ranged = [&](double low, double high, auto fast, float (*exact)(float)) HWY_ATTR {
    map([&](V v) HWY_ATTR { return within(v, low, high, fast, exact); });
  };
  switch (op) {
    case Unary::relu:
      return map([](V v) HWY_ATTR { return activate<Activation::relu>(v, v).value; });
    case Unary::floor: return map([](V v) HWY_ATTR { return hn::Floor(v); });
    case Unary::ceil: return map([](V v) HWY_ATTR { return hn::Ceil(v); });
    case Unary::round: return map([](V v) HWY_ATTR { return hn::Round(v); });
    case Unary::log:
      return ranged(FLT_MIN, FLT_MAX, [](V v) HWY_ATTR { return hn::Log(kFloats, v); }, logf);
    case Unary::sin:
      return ranged(-1000.0, 1000.0, [](V v) HWY_ATTR { return hn::Sin(kFloats, v); }, sinf);
    case Unary::cos:
      return ranged(-1000.0, 1000.0, [](V v) HWY_ATTR { return hn::Cos(kFloats, v); }, cosf);
    case Unary::sinh:
      return ranged(-87, 87, [](V v) HWY_ATTR { return hn::Sinh(kFloats, v); }, sinhf);
    case Unary::cosh: return ranged(-87, 87, [](V v) HWY_ATTR { return cosh(v); }, coshf);
    case Unary::asin:
      return ranged(-1, 1, [](V v) HWY_ATTR { return hn::Asin(kFloats, v); }, asinf);
    case Unary::acos:
      return ranged(-1, 1, [](V v) HWY_ATTR { return hn::Acos(kFloats, v); }, acosf);
    case Unary::atan:
      return ranged(-FLT_MAX, FLT_MAX, [](V v) HWY_ATTR { return hn::Atan(kFloats, v); }, atanf);
    case Unary::neg: return map([](V v) HWY_ATTR { return hn::Neg(v); });
    case Unary::abs: return map([](V v) HWY_ATTR { return hn::Abs(v); });
    case Unary::sqrt: return map([](V v) HWY_ATTR { return hn::Sqrt(v); });
    case Unary::reciprocal: return map([](V v) HWY_ATTR { return splat(1) / v; });
    case Unary::exp: return map([](V v) HWY_ATTR { return exp(v); });
    case Unary::tanh: return map([](V v) HWY_ATTR { return tanh(v); });
    case Unary::sigmoid: return map([](V v) HWY_ATTR { return sigmoid(v); });
    case Unary::erf: return map([](V v) HWY_ATTR { return erf(v); });
  }
}

/// Calls `map` with the op's function.
template <class Map>
HWY_INLINE void with_binary(Binary op, Map map) {
  switch (op) {
    case Binary::add: return map([](V p, V q) HWY_ATTR { return p + q; });
    case Binary::sub: return map([](V p, V q) HWY_ATTR { return p - q; });
    case Binary::mul: return map([](V p, V q) HWY_ATTR { return p * q; });
    case Binary::min:
      return map([](V p, V q) HWY_ATTR { return keep_nan(p, hn::IfThenElse(p < q, p, q)); });
    case Binary::max:
      return map([](V p, V q) HWY_ATTR { return keep_nan(p, hn::IfThenElse(p > q, p, q)); });
    case Binary::div: return map([](V p, V q) HWY_ATTR { return p / q; });
  }
}

HWY_FLATTEN inline void binary(Binary op, const float* a, int64_t a_step, const float* b,
                               int64_t b_step, int64_t count, float* y) {
  with_binary(op, [&](auto f) HWY_ATTR {
    for_vectors(count, [&](auto at) HWY_ATTR {
      at.store(
          f(a_step ? at.load(a) : hn::Set(kFloats, *a), b_step ? at.load(b) : hn::Set(kFloats, *b)),
          y);
    });
  });
}

template <class At>
HWY_INLINE V load(const Repeated& operand, At at) {
  return operand.step ? at.load(operand.x) : hn::Set(kFloats, *operand.x);
}

HWY_FLATTEN inline void less(const Repeated& a, const Repeated& b, bool or_equal, int64_t count,
                             float* y) {
  for_vectors(count, [=](auto at) HWY_ATTR {
    at.store(hn::IfThenElseZero(or_equal ? load(a, at) <= load(b, at) : load(a, at) < load(b, at),
                                splat(1)),
             y);
  });
}

HWY_FLATTEN inline void select(const Repeated& test, const Repeated& yes, const Repeated& no,
                               int64_t count, float* y) {
  for_vectors(count, [=](auto at) HWY_ATTR {
    at.store(hn::IfThenElse(load(test, at) != splat(0), load(yes, at), load(no, at)), y);
  });
}

HWY_FLATTEN inline void with_scalars(std::span<const WithScalar> steps, const float* x,
                                     int64_t count, float* y) {
  constexpr int kAtOnce = 8;
  int64_t done = 0;
  for (; done + kAtOnce * kLanes <= count; done += kAtOnce * kLanes) {
    V v[kAtOnce];
    HWY_UNROLL(8)
    for (int i = 0; i < kAtOnce; ++i) v[i] = hn::LoadU(kFloats, x + done + i * kLanes);
    for (const WithScalar& step : steps) {
      with_binary(step.op, [&](auto f) HWY_ATTR {
        HWY_UNROLL(8)
        for (int i = 0; i < kAtOnce; ++i) v[i] = f(v[i], hn::Set(kFloats, step.right));
      });
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kAtOnce; ++i) hn::StoreU(v[i], kFloats, y + done + i * kLanes);
  }
  for_vectors(count - done, [&](auto at) HWY_ATTR {
    V v = at.load(x + done);
    for (const WithScalar& step : steps)
      with_binary(step.op, [&](auto f) HWY_ATTR { v = f(v, hn::Set(kFloats, step.right)); });
    at.store(v, y + done);
  });
}

HWY_FLATTEN inline void activation_grad(Activation activation, const float* dy, const float* x,
                                        int64_t count, float* dx) {
  with_activation(activation, [&](auto kind) HWY_ATTR {
    for_vectors(count, [&](auto at) HWY_ATTR {
      at.store(by_slope(at.load(dy),
                        activate<decltype(kind)::value>(at.load(x), splat(activation.alpha)).slope),
               dx);
    });
  });
}

HWY_FLATTEN inline void sgd(const float* w, const float* g, float rate, int64_t count,
                            float* next) {
  for_vectors(count, [&](auto at) HWY_ATTR {
    at.store(hn::NegMulAdd(splat(rate), at.load(g), at.load(w)), next);
  });
}

HWY_FLATTEN inline void adamw(const AdamWStep& step, const float* g, const float* const* state,
                              int64_t count, float* const* next) {
  const AdamWStep s = step;
  for_vectors(count, [&](auto at) HWY_ATTR {
    const V gradient = at.load(g);
    const V m = hn::MulAdd(splat(s.beta1), at.load(state[1]), splat(1 - s.beta1) * gradient);
    const V v =
        hn::MulAdd(splat(s.beta2), at.load(state[2]), splat(1 - s.beta2) * gradient * gradient);
    const V spread = hn::Sqrt(v * splat(s.v_correction)) + splat(s.epsilon);
    at.store(hn::NegMulAdd(splat(s.step_size), m / spread, at.load(state[0]) * splat(s.keep)),
             next[0]);
    at.store(m, next[1]);
    at.store(v, next[2]);
  });
}

}  // namespace solder::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
