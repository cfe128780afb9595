// What every generated kernel starts with. It includes nothing, since NVRTC has no headers.
//
// A kernel goes through a matrix. A team of kTeam threads takes a row, or a strip of it, and each
// thread takes chunks of kWidth columns. A block has kTeams teams, and walks down the rows. A map
// is one long row in many strips. The text before this one defines those numbers, and these:
//
//   Index      an integer that holds every offset
//   kHeld      how many chunks of a row a thread keeps in registers, or 0 if it reads them anew
//   kParts     how many tensors one launch can take, each with kPointers and kNumbers of its own

#define INLINE static __device__ __forceinline__
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

using Long = long long;
using Word = unsigned long long;
constexpr int kThreads = kTeam * kTeams;

// Arguments

struct Part {
  void* memory[kPointers];
  Long first_block, lines, strips, rows, columns;
  Long number[kNumbers];
};
struct Arguments {
  Part parts[kParts];
};

INLINE const Part& my_part(const Arguments& a) {
  int low = 0;
  for (int high = kParts; high - low > 1;) {
    const int middle = (low + high) / 2;
    (a.parts[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  return a.parts[low];
}

struct Place {
  Index block, line, strip;
  int team, lane;
  Index column, step;  // Of this thread's first chunk, and from one of its chunks to the next.
};

INLINE Place my_place(const Part& p) {
  const unsigned block = blockIdx.x - static_cast<unsigned>(p.first_block);
  const unsigned strips = kHasStrips ? static_cast<unsigned>(p.strips) : 1;
  const Index strip = block % strips;
  const int lane = threadIdx.x % kTeam;
  return {static_cast<Index>(block),
          static_cast<Index>(block / strips),
          strip,
          static_cast<int>(threadIdx.x / kTeam),
          lane,
          (strip * kTeam + lane) * kWidth,
          static_cast<Index>(strips) * kTeam * kWidth};
}

// A team that has run out of rows still takes part in shuffles and barriers.
#define EACH_ROW                                                                                \
  for (Index top = at.line * kTeams, rows = p.rows; top < rows; top += Index(p.lines) * kTeams) \
    if (const bool is_live = top + at.team < rows; true)                                        \
      if (const Index row = is_live ? top + at.team : rows - 1, end = is_live ? columns : 0; true)
#define EACH_HELD_CHUNK                                           \
  EACH(k, kHeld)                                                  \
  if (const Index column = at.column + k * at.step; column < end) \
    if (const int count = columns_from(column, columns); true)
#define EACH_CHUNK                                                \
  for (Index column = at.column; column < end; column += at.step) \
    if (const int k = 0, count = columns_from(column, columns); true)

INLINE int columns_from(Index column, Index columns) {
  return kHasWholeChunks || columns - column >= kWidth ? kWidth
                                                       : static_cast<int>(columns - column);
}

// Indices are never negative, and unsigned division is shorter.
INLINE Index over(Index index, Index size) { return Index(Unsigned(index) / Unsigned(size)); }
INLINE Index modulo(Index index, Index size) { return Index(Unsigned(index) % Unsigned(size)); }

// Elements in memory and in registers

struct Half {
  unsigned short bits;
};
struct Brain {
  unsigned short bits;
};
struct Flag {
  unsigned char bits;
};
// These are only stored.
struct E4M3 {
  unsigned char bits;
};
struct E5M2 {
  unsigned char bits;
};

#ifdef __CUDACC_RTC__
INLINE float from_half(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
INLINE unsigned short to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
INLINE unsigned short to_brain(float x) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
INLINE unsigned char to_e4m3(float x) {
  unsigned short bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
INLINE unsigned char to_e5m2(float x) {
  unsigned short bits;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

INLINE float get(float x) { return x; }
INLINE float get(Half x) { return from_half(x.bits); }
INLINE float get(Brain x) { return __uint_as_float(static_cast<unsigned>(x.bits) << 16); }
INLINE bool get(Flag x) { return x.bits != 0; }
template <class T>
INLINE Long get(T x) {
  return x;
}

template <class T, class From>
INLINE void put(T& to, From x) {
  to = static_cast<T>(x);
}
template <class From>
INLINE void put(Half& to, From x) {
  to.bits = to_half(static_cast<float>(x));
}
template <class From>
INLINE void put(Brain& to, From x) {
  to.bits = to_brain(static_cast<float>(x));
}
template <class From>
INLINE void put(Flag& to, From x) {
  to.bits = x != From(0);
}
INLINE void put(E4M3& to, float x) { to.bits = to_e4m3(x); }
INLINE void put(E5M2& to, float x) { to.bits = to_e5m2(x); }

/// `x`, as a T holds it.
template <class T, class From>
INLINE auto as(From x) {
  T held;
  put(held, x);
  return get(held);
}

template <class T>
struct alignas(kWidth * sizeof(T) < 16 ? kWidth * sizeof(T) : 16) Chunk {
  T at[kWidth];
};

// Through CUDA's own vectors, or the compiler may split the access.
template <class T>
INLINE void copy_chunk(void* to, const void* from) {
  if constexpr (sizeof(Chunk<T>) == 8) {
    *static_cast<uint2*>(to) = *static_cast<const uint2*>(from);
  } else {
    EACH(i, int(sizeof(Chunk<T>) / 16))
    static_cast<uint4*>(to)[i] = static_cast<const uint4*>(from)[i];
  }
}

template <class T, class Element>
INLINE Chunk<T> gather(int count, Element element) {
  Chunk<T> chunk{};
  EACH(i, kWidth) if (i < count) chunk.at[i] = element(i);
  return chunk;
}
template <class T>
INLINE Chunk<T> spread(T x) {
  Chunk<T> chunk;
  EACH(i, kWidth) chunk.at[i] = x;
  return chunk;
}
template <class T>
INLINE Chunk<T> load(const T* from, int count) {
  Chunk<T> chunk{};
  if (count == kWidth) {
    copy_chunk<T>(&chunk, from);
  } else {
    EACH(i, kWidth) if (i < count) chunk.at[i] = from[i];
  }
  return chunk;
}
template <class T>
INLINE void store(T* to, const Chunk<T>& chunk, int count) {
  if (count == kWidth) return copy_chunk<T>(to, &chunk);
  EACH(i, kWidth) if (i < count) to[i] = chunk.at[i];
}

// Arithmetic. Integers wrap, and NaN wins.

INLINE float plus(float a, float b) { return a + b; }
INLINE float minus(float a, float b) { return a - b; }
INLINE float times(float a, float b) { return a * b; }
INLINE float negated(float a) { return -a; }
INLINE float magnitude(float a) { return fabsf(a); }
INLINE Long plus(Long a, Long b) { return Word(a) + Word(b); }
INLINE Long minus(Long a, Long b) { return Word(a) - Word(b); }
INLINE Long times(Long a, Long b) { return Word(a) * Word(b); }
INLINE Long negated(Long a) { return minus(Long(0), a); }
INLINE Long magnitude(Long a) { return a < 0 ? negated(a) : a; }
template <class T>
INLINE T least(T a, T b) {
  return a < b || a != a ? a : b;
}
template <class T>
INLINE T greatest(T a, T b) {
  return a > b || a != a ? a : b;
}

/// As normal_tail.h has it.
INLINE float normal_cdf(float x) {
  const float terms[] = {TAIL_TERMS};
  const float t = __fdividef(1, fmaf(TAIL_SLOPE, fabsf(x), 1));
  float sum = 0;
  EACH(k, int(sizeof terms / sizeof *terms)) sum = fmaf(sum, t, terms[k]);
  const float tail = exp2f(x * x * -0.72134752F) * t * sum;
  return x < 0 ? tail : 1 - tail;
}

/// As `ScaleRule::scale` has it.
INLINE float scale_of(float scale, float newest, float top, Long kept_bits, const void* measured) {
  if (newest != 0) return scale;
  const float amax = *static_cast<const float*>(measured);
  if (!(amax > 0 && amax <= 0x1.fffffep127F)) return scale;
  const float quotient = least(greatest(top / amax, 0x1p-126F), 0x1p126F);
  return __uint_as_float(__float_as_uint(quotient) & unsigned(kept_bits));
}

// Dropout, as `DropoutRule` has it. `rule` is its first element, its stream and its threshold.

INLINE uint4 random_words(const void* state, const Long* rule, Word group) {
  const Word seed = static_cast<const Word*>(state)[0];
  const Word step = static_cast<const Word*>(state)[1];
  uint4 x = {unsigned(group), unsigned(group >> 32), unsigned(rule[1]), unsigned(step)};
  EACH(round, 10) {
    const Word a = Word(0xD2511F53) * x.x;
    const Word b = Word(0xCD9E8D57) * x.z;
    x = {unsigned(b >> 32) ^ x.y ^ (unsigned(seed) + round * 0x9E3779B9U), unsigned(b),
         unsigned(a >> 32) ^ x.w ^ (unsigned(seed >> 32) + round * 0xBB67AE85U), unsigned(a)};
  }
  return x;
}

INLINE Flag keeps(const void* state, const Long* rule, Index offset) {
  const Word index = rule[0] + offset;
  const uint4 x = random_words(state, rule, index / 4);
  const unsigned word = index % 4 < 2 ? (index % 2 == 0 ? x.x : x.y) : (index % 2 == 0 ? x.z : x.w);
  return {word >= unsigned(rule[2])};
}

/// The first element starts a group of four.
INLINE Chunk<Flag> draw(const void* state, const Long* rule, Index offset) {
  Chunk<Flag> chunk{};
  EACH(group, kWidth / 4) {
    const uint4 x = random_words(state, rule, Word(rule[0] + offset) / 4 + group);
    const unsigned words[] = {x.x, x.y, x.z, x.w};
    EACH(i, 4) chunk.at[(4 * group + i) % kWidth].bits = words[i] >= unsigned(rule[2]);
  }
  return chunk;
}

// Filters, as `Filter` has them. Each gives kCount results that are neighbours along its inner
// axis.

/// Where one result is, and what it takes. A table has the inner size, and then for each of three
/// axes its input, its output and where its starts are. A start is where an output's taps are, each
/// an index and a weight.
struct Window {
  const int* table;
  const int* starts[3];
  Index outer, inner, spot;  // The last counts along the three axes.

  __device__ __forceinline__ Window(const void* filter, Index offset)
      : table(static_cast<const int*>(filter)), outer(over(offset, table[0])) {
    inner = offset - outer * table[0];
    spot = outer;
    EACH(k, 3) {
      const int* axis = table + 7 - 3 * k;
      starts[2 - k] = table + axis[2] + modulo(outer, axis[1]);
      outer = over(outer, axis[1]);
    }
    spot -= outer * outputs();
  }
  __device__ __forceinline__ Index inputs() const { return Index(table[1]) * table[4] * table[7]; }
  __device__ __forceinline__ Index outputs() const { return Index(table[2]) * table[5] * table[8]; }
  /// Of result i, as if the inner axis came before the three.
  __device__ __forceinline__ Long plane(int i) const { return Long(outer) * table[0] + inner + i; }

  /// Calls `take(offset, weight, spot)` for each tap.
  template <class Take>
  __device__ __forceinline__ void each(Take take) const {
    const auto weight = [&](int tap) { return __uint_as_float(table[tap + 1]); };
    for (int a = starts[0][0]; a < starts[0][1]; a += 2) {
      for (int b = starts[1][0]; b < starts[1][1]; b += 2) {
        for (int c = starts[2][0]; c < starts[2][1]; c += 2) {
          const Index at = (Index(table[a]) * table[4] + table[b]) * table[7] + table[c];
          take((outer * inputs() + at) * table[0] + inner, weight(a) * weight(b) * weight(c), at);
        }
      }
    }
  }
};

template <int kCount, class T>
INLINE Chunk<T> fetch(const T* from) {
  if constexpr (kCount == 1) return spread(*from);
  return load(from, kWidth);
}

template <int kCount, class T>
INLINE Chunk<float> weighted_sum(const T* x, const void* filter, Index offset) {
  Chunk<float> y{};
  Window(filter, offset).each([&](Index at, float weight, Index) {
    const Chunk<T> c = fetch<kCount>(x + at);
    EACH(i, kCount) y.at[i] = fmaf(weight, get(c.at[i]), y.at[i]);
  });
  return y;
}

template <int kCount, class T>
INLINE Chunk<float> window_max(const T* x, const void* filter, Index offset) {
  Chunk<float> y = spread(__uint_as_float(0xff800000));
  Window(filter, offset).each([&](Index at, float, Index) {
    const Chunk<T> c = fetch<kCount>(x + at);
    EACH(i, kCount) y.at[i] = greatest(y.at[i], get(c.at[i]));
  });
  return y;
}

/// That of the last NaN, or else of the first greatest element.
template <int kCount, class T>
INLINE Chunk<Long> window_place(const T* x, const void* filter, Index offset) {
  const Window window(filter, offset);
  Chunk<float> best{};
  Chunk<Long> y = spread(Long(-1));
  window.each([&](Index at, float, Index spot) {
    const Chunk<T> c = fetch<kCount>(x + at);
    EACH(i, kCount) {
      if (const float v = get(c.at[i]); v > best.at[i] || v != v || y.at[i] < 0) {
        best.at[i] = v;
        y.at[i] = window.plane(i) * window.inputs() + spot;
      }
    }
  });
  return y;
}

template <int kCount, class T>
INLINE Chunk<float> routed_sum(const T* x, const Long* places, const void* filter, Index offset) {
  const Window window(filter, offset);
  Chunk<float> y{};
  window.each([&](Index at, float, Index) {
    const Chunk<T> c = fetch<kCount>(x + at);
    const Chunk<Long> goal = fetch<kCount>(places + at);
    EACH(i, kCount) {
      if (goal.at[i] == window.plane(i) * window.outputs() + window.spot) y.at[i] += get(c.at[i]);
    }
  });
  return y;
}

// Reductions, each in a fixed order. All threads of the block must call them.

/// Combines `x` over each group of kGroup threads, all of which get the result.
template <int kGroup, class Combine>
INLINE float combined(float x, Combine combine) {
  EACH(k, 5) if (1 << k < kGroup) x = combine(x, __shfl_xor_sync(~0U, x, 1 << k));
  if constexpr (kGroup > 32) {
    __shared__ float of_warp[kThreads / 32];
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
    __syncthreads();
    const int first = threadIdx.x / kGroup * (kGroup / 32);
    x = of_warp[first];
    EACH(k, kGroup / 32 - 1) x = combine(x, of_warp[first + k + 1]);
    __syncthreads();
  }
  return x;
}
#define COMBINED(group, function, x) \
  combined<group>(x, [](float a, float b) { return function(a, b); })

/// Each thread gives kValues numbers, `give(k, i, which)`, for each of its columns. For each column
/// one thread then calls `leave(column, of)`, where `of(team, which)` is what that team gave.
template <int kCount, int kValues, class Give, class Leave>
INLINE void join_teams(const Place& at, Index columns, Give give, Leave leave) {
  __shared__ float given[kValues][kTeams][kWidth][kTeam];
  EACH(k, kCount) {
    EACH(i, kWidth) EACH(which, kValues) given[which][at.team][i][at.lane] = give(k, i, which);
    __syncthreads();
    for (int i = at.team; i < kWidth; i += kTeams) {
      if (const Index column = at.column + k * at.step + i; column < columns)
        leave(column, [&](int team, int which) { return given[which][team][i][at.lane]; });
    }
    __syncthreads();
  }
}

/// Adds up the teams' sums of their columns, and leaves them as this block's line.
template <int kCount>
INLINE void leave_line(const float (&sums)[kCount][kWidth], const Place& at, Index columns,
                       void* lines) {
  const auto give = [&](int k, int i, int) { return sums[k][i]; };
  join_teams<kCount, 1>(at, columns, give, [&](Index column, auto of) {
    float sum = 0;
    for (int team = 0; team < kTeams; ++team) sum += of(team, 0);
    static_cast<float*>(lines)[Long(at.line) * columns + column] = sum;
  });
}

/// Welford's step. `share` is one over the number of terms, this one included.
INLINE void take_moments(float& mean, float& squares, float x, float share) {
  const float step = x - mean;
  mean = fmaf(step, share, mean);
  squares = fmaf(step, x - mean, squares);
}

/// Merges the teams' moments, and leaves this block's lines of counts, means and squared distances.
template <int kCount>
INLINE void leave_moments(const float (&means)[kCount][kWidth],
                          const float (&squares)[kCount][kWidth], int seen, const Place& at,
                          Index columns, void* lines) {
  const auto give = [&](int k, int i, int which) {
    return which == 0 ? float(seen) : (which == 1 ? means[k][i] : squares[k][i]);
  };
  join_teams<kCount, 3>(at, columns, give, [&](Index column, auto of) {
    float count = 0;
    float mean = 0;
    float sum = 0;
    for (int team = 0; team < kTeams && of(team, 0) > 0; ++team) {
      const float step = of(team, 1) - mean;
      const float share = of(team, 0) / (count + of(team, 0));
      sum += of(team, 2) + step * share * count * step;
      mean = fmaf(step, share, mean);
      count += of(team, 0);
    }
    float* const line = static_cast<float*>(lines) + 3 * Long(at.line) * columns + column;
    line[0] = count;
    line[columns] = mean;
    line[2 * Long(columns)] = sum;
  });
}

INLINE void leave_total(float total, const Place& at, void* lines) {
  if (threadIdx.x == 0) static_cast<float*>(lines)[at.block] = total;
}

#ifdef __CUDACC_RTC__
#define KERNEL \
  extern "C" __global__ void __launch_bounds__(kThreads) run(const __grid_constant__ Arguments a)
#endif
