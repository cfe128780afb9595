// Bias, activation, dropout and residual in one pass. Included once for each instruction set.
#if defined(SOLDER_VECTOR_EPILOGUE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef SOLDER_VECTOR_EPILOGUE_INL
#undef SOLDER_VECTOR_EPILOGUE_INL
#else
#define SOLDER_VECTOR_EPILOGUE_INL
#endif

#include "vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace solder::cpu::HWY_NAMESPACE {

using Words = hn::RebindToUnsigned<Floats>;
using W = hn::Vec<Words>;
inline constexpr Words kWords;
inline constexpr hn::Rebind<uint8_t, Floats> kBytes;

/// `DropoutRule::words` for `count` groups from `first` on, rounded up to whole vectors.
inline void draw(const DropoutRule& rule, const RandomState& state, uint64_t first, int64_t count,
                 uint32_t* words) {
  const auto word = [](uint64_t value)
                        HWY_ATTR { return hn::Set(kWords, static_cast<uint32_t>(value)); };
  const W m0 = word(Philox::kMultiplier0);
  const W m1 = word(Philox::kMultiplier1);
  for (int64_t i = 0; i < count; i += kLanes) {
    W x0 = word(first + i) + hn::Iota(kWords, 0);
    W x1 = word((first + i) >> 32) - hn::VecFromMask(kWords, x0 < word(first + i));  // The carry.
    W x2 = word(rule.stream);
    W x3 = word(state.step);
    HWY_UNROLL(10)
    for (uint64_t round = 0; round < Philox::kRounds; ++round) {
      const W y0 = hn::Xor3(hn::MulHigh(x2, m1), x1, word(state.seed + round * Philox::kKeyStep0));
      const W y2 =
          hn::Xor3(hn::MulHigh(x0, m0), x3, word((state.seed >> 32) + round * Philox::kKeyStep1));
      x1 = x2 * m1;
      x3 = x0 * m0;
      x0 = y0;
      x2 = y2;
    }
    hn::StoreInterleaved4(x0, x1, x2, x3, kWords, words + 4 * i);
  }
}

template <Activation::Kind kActivation>
HWY_INLINE void finish_with(const Epilogue& epilogue, const Segment s, const uint32_t* words,
                            const float* from, float* to) {
  const Epilogue e = epilogue;  // A copy that no store can change stays in registers.
  const V scale = splat(e.dropout.scale);
  const W threshold = hn::Set(kWords, e.dropout.threshold);
  for_vectors(s.count, [&](auto at) HWY_ATTR {
    V x = at.load(from);
    if (e.bias) x += at.load(e.bias + s.column);
    auto [y, slope] = activate<kActivation>(x, splat(e.activation.alpha));
    if (e.random || e.saved_mask) {
      const auto keep = e.random
                            ? hn::Ge(at.load(kWords, words), threshold)
                            : hn::Ne(hn::PromoteTo(kWords, at.load(kBytes, e.saved_mask + s.index)),
                                     hn::Zero(kWords));
      const V multiplier = hn::IfThenElseZero(hn::RebindMask(kFloats, keep), scale);
      y *= multiplier;
      slope *= multiplier;
      if (e.mask) {
        at.store(kBytes, hn::TruncateTo(kBytes, hn::IfThenElseZero(keep, hn::Set(kWords, 1))),
                 e.mask + s.index);
      }
    }
    if (e.factor) y *= at.load(e.factor + s.index);
    if (e.scale != 1) y *= splat(e.scale);
    if (e.addend) y = hn::MulAdd(at.load(e.addend + s.index), splat(e.addend_scale), y);
    if (e.slope) at.store(slope, e.slope + s.index);
    at.store(y, to);
  });
}

inline void finish(const Epilogue& epilogue, const Segment& segment, const float* from, float* to) {
  constexpr int64_t kChunk = 512;
  uint32_t words[kChunk + 4 * kLanes];
  for (int64_t done = 0; done < segment.count; done += kChunk) {
    const Segment chunk{segment.index + done, segment.column + done,
                        std::min(kChunk, segment.count - done)};
    const int64_t skipped = chunk.index % 4;
    if (epilogue.random)
      draw(epilogue.dropout, *epilogue.random, chunk.index / 4, (skipped + chunk.count + 3) / 4,
           words);
    with_activation(epilogue.activation, [&](auto activation) HWY_ATTR {
      finish_with<activation()>(epilogue, chunk, words + skipped, from + done, to + done);
    });
  }
}

inline void apply_gate(const float* gate, int64_t count, float* active, float* slope,
                       float* gate_slope) {
  for_vectors(count, [&](auto at) HWY_ATTR {
    const V g = at.load(gate);
    const V a = at.load(active);
    at.store(a * g, active);
    if (!slope) return;
    at.store(at.load(slope) * g, slope);
    at.store(a, gate_slope);
  });
}

}  // namespace solder::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
