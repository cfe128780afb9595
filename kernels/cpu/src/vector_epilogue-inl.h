// Bias, activation, dropout and residual in one pass. Included once for each instruction set.
#if defined(SOLDER_VECTOR_EPILOGUE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SOLDER_VECTOR_EPILOGUE_INL
#undef SOLDER_VECTOR_EPILOGUE_INL
#else
#define SOLDER_VECTOR_EPILOGUE_INL
#endif

#include <utility>

#include "vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace solder::cpu::HWY_NAMESPACE {

using Words = hn::RebindToUnsigned<Floats>;
using W = hn::Vec<Words>;
inline constexpr Words kWords;
inline constexpr hn::Rebind<uint8_t, Floats> kBytes;

/// `DropoutRule::words` for `count` groups from `first` on, rounded up to whole vectors.
HWY_FLATTEN inline void draw(const DropoutRule& rule, const RandomState& state, uint64_t first,
                             int64_t count, uint32_t* words) {
#if HWY_TARGET == HWY_SCALAR
  for (int64_t i = 0; i < count; ++i)
    std::copy_n(rule.words(state, first + i).word, 4, words + 4 * i);
#else
  // Each word is the low half of a 64-bit lane, so one multiplication gives both halves of a
  // product.
  constexpr hn::Repartition<uint64_t, Floats> kPairs;
  using Pairs = hn::Vec<decltype(kPairs)>;
  constexpr int kSets = 2;
  const auto all = [&](uint64_t value) HWY_ATTR { return hn::Set(kPairs, value); };
  const auto times = [](Pairs x, uint32_t by) HWY_ATTR {
    return hn::MulEven(hn::BitCast(kWords, x), hn::Set(kWords, by));
  };
  const auto joined = [&](Pairs low, Pairs high) HWY_ATTR {
    return hn::BitCast(kPairs, hn::OddEven(hn::BitCast(kWords, hn::ShiftLeft<32>(high)),
                                           hn::BitCast(kWords, low)));
  };
  Pairs keys[Philox::kRounds][2];
  for (uint64_t round = 0; round < Philox::kRounds; ++round) {
    keys[round][0] = all(state.seed + round * Philox::kKeyStep0);
    keys[round][1] = all((state.seed >> 32) + round * Philox::kKeyStep1);
  }
  for (int64_t group = 0; group < count; group += kLanes) {
    Pairs x[kSets][4];
    each<kSets>([&](int i) HWY_ATTR {
      x[i][0] = all(first + group + i * kLanes / 2) + hn::Iota(kPairs, 0);
      x[i][1] = hn::ShiftRight<32>(x[i][0]);
      x[i][2] = all(rule.stream);
      x[i][3] = all(state.step);
    });
    HWY_UNROLL(10)
    for (int round = 0; round < Philox::kRounds; ++round) {
      each<kSets>([&](int i) HWY_ATTR {
        const Pairs a = times(x[i][0], Philox::kMultiplier0);
        const Pairs b = times(x[i][2], Philox::kMultiplier1);
        // Not std::exchange: unless inlined, it passes vectors as the baseline instruction set
        // does.
        x[i][0] = hn::Xor(hn::ShiftRight<32>(b), hn::Xor(x[i][1], keys[round][0]));
        x[i][2] = hn::Xor(hn::ShiftRight<32>(a), hn::Xor(x[i][3], keys[round][1]));
        x[i][1] = b;
        x[i][3] = a;
      });
    }
    each<kSets>([&](int i) HWY_ATTR {
      hn::StoreInterleaved2(
          joined(x[i][0], x[i][1]), joined(x[i][2], x[i][3]), kPairs,
          reinterpret_cast<uint64_t*>(words + 4 * group + int64_t{2} * i * kLanes));
    });
  }
#endif
}

/// to = activation(from + bias), and its slope. `bias` and `slope` may be null.
template <Activation::Kind kActivation>
HWY_INLINE void activate_all(float alpha, const float* from, const float* bias, int64_t count,
                             float* to, float* slope) {
  const auto input = [&](auto at)
                         HWY_ATTR { return bias ? at.load(from) + at.load(bias) : at.load(from); };
  const auto keep = [&](auto at, Activated y) HWY_ATTR {
    at.store(y.value, to);
    if (slope) at.store(y.slope, slope);
  };
  constexpr int kAtOnce = 3;
  int64_t done = 0;
  for (; kActivation == Activation::gelu && done + kAtOnce * kLanes <= count;
       done += kAtOnce * kLanes) {
    V x[kAtOnce];
    Activated y[kAtOnce];
    each<kAtOnce>([&](int i) HWY_ATTR { x[i] = input(Place<true>{done + i * kLanes}); });
    gelus(x, y);
    each<kAtOnce>([&](int i) HWY_ATTR { keep(Place<true>{done + i * kLanes}, y[i]); });
  }
  for_vectors(count - done, [&](auto at) HWY_ATTR {
    at.index += done;
    keep(at, activate<kActivation>(input(at), splat(alpha)));
  });
}

/// All that follows the activation. With `bias`, there was none.
HWY_INLINE void mask_and_add(const Epilogue& epilogue, const Segment s, const float* bias,
                             const uint32_t* words, const float* from, float* to) {
  const Epilogue e = epilogue;  // A copy that no store can change stays in registers.
  const V scale = splat(e.dropout.scale);
  const W threshold = hn::Set(kWords, e.dropout.threshold);
  for_vectors(s.count, [&](auto at) HWY_ATTR {
    V y = at.load(from);
    if (bias) y += at.load(bias);
    if (e.random || e.saved_mask) {
      const auto keep = e.random
                            ? hn::Ge(at.load(kWords, words), threshold)
                            : hn::Ne(hn::PromoteTo(kWords, at.load(kBytes, e.saved_mask + s.index)),
                                     hn::Zero(kWords));
      const V multiplier = hn::IfThenElseZero(hn::RebindMask(kFloats, keep), scale);
      y *= multiplier;
      if (e.slope) at.store(at.load(e.slope + s.index) * multiplier, e.slope + s.index);
      if (e.mask)
        at.store(kBytes, hn::TruncateTo(kBytes, hn::IfThenElseZero(keep, hn::Set(kWords, 1))),
                 e.mask + s.index);
    }
    if (e.factor) y = by_slope(y, at.load(e.factor + s.index));
    if (e.scale != 1) y *= splat(e.scale);
    if (e.addend) y = hn::MulAdd(at.load(e.addend + s.index), splat(e.addend_scale), y);
    at.store(y, to);
  });
}

HWY_FLATTEN inline void finish(const Epilogue& e, const Segment& segment, const float* from,
                               float* to) {
  constexpr int64_t kChunk = 768;
  HWY_ALIGN uint32_t words[kChunk + 8 * kLanes];
  for (int64_t done = 0; done < segment.count; done += kChunk) {
    const Segment chunk{segment.index + done, segment.column + done,
                        std::min(kChunk, segment.count - done)};
    const float* bias = e.bias ? e.bias + chunk.column : nullptr;
    const float* so_far = from + done;
    if (e.activation.kind != Activation::none || e.slope) {
      with_activation(e.activation, [&](auto kind) HWY_ATTR {
        activate_all<kind()>(e.activation.alpha, so_far, std::exchange(bias, nullptr), chunk.count,
                             to + done, e.slope ? e.slope + chunk.index : nullptr);
      });
      so_far = to + done;
      if (!e.random && !e.saved_mask && !e.factor && e.scale == 1 && !e.addend) continue;
    }
    const uint64_t in_batch = e.dropout.first + chunk.index;
    const auto skipped = static_cast<int64_t>(in_batch % 4);
    if (e.random) draw(e.dropout, *e.random, in_batch / 4, (skipped + chunk.count + 3) / 4, words);
    mask_and_add(e, chunk, bias, words + skipped, so_far, to + done);
  }
}

HWY_FLATTEN inline void apply_gate(const float* gate, int64_t count, float* active, float* slope,
                                   float* gate_slope) {
  for_vectors(count, [&](auto at) HWY_ATTR {
    const V g = at.load(gate);
    const V a = at.load(active);
    at.store(a * g, active);
    if (!slope) return;
    at.store(by_slope(g, at.load(slope)), slope);
    at.store(a, gate_slope);
  });
}

}  // namespace solder::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
