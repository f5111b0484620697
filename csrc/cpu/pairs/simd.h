// One vector of float32 or float64 numbers, as wide as the instruction set allows, and what plain C++ lacks.
#pragma once

#include <cmath>
#include <type_traits>
#include <utility>

#include "pairs.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define G2N2_INLINE inline __attribute__((always_inline))
#define G2N2_NOINLINE __attribute__((noinline))  // gives a hot loop all the registers
// A loop that must unroll, so that the arrays it indexes can live in registers.
#define G2N2_UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); ++i)

namespace g2n2::G2N2_BUILD {

#if defined(__AVX512F__)
constexpr int LANES = 64 / sizeof(Real), REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 32 / sizeof(Real), REGISTERS = 16;
#else
constexpr int LANES = 4, REGISTERS = 16;  // of doubles too, because transposes work on squares of 4
#endif
constexpr int LINE = 64 / sizeof(Real);  // numbers in a cache line

typedef Real Vec __attribute__((vector_size(sizeof(Real) * LANES)));
typedef Real UnalignedVec __attribute__((vector_size(sizeof(Vec)), aligned(sizeof(Real))));
using Unsigned = std::conditional_t<sizeof(Real) == 4, std::uint32_t, std::uint64_t>;
typedef Unsigned Bits __attribute__((vector_size(sizeof(Vec))));

// The x86 intrinsic of that name for a Real.
#ifdef G2N2_FLOAT64
#define G2N2_X86_OP(name) name##_pd
#else
#define G2N2_X86_OP(name) name##_ps
#endif

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a < b ? b : a; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// A row stride of an odd number of cache lines, which spreads a column over all cache sets.
constexpr Index spread_stride(Index width) { return (ceil_div(width, LINE) | 1) * LINE; }

G2N2_INLINE Vec splat(Real value) { return value - Vec{}; }
G2N2_INLINE Vec load(const Real* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
G2N2_INLINE void store(Real* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
G2N2_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// The first `count` lanes (at least 1; more than LANES means all). Other lanes load as zero, and touch no memory.
struct Lanes {
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)  // the sanitizer does not see masked accesses
  __mmask16 mask;
  explicit Lanes(Index count) : mask((1u << least(count, LANES)) - 1) {}
  G2N2_INLINE Vec load(const Real* from) const { return G2N2_X86_OP(_mm512_maskz_loadu)(mask, from); }
  G2N2_INLINE void store(Real* to, Vec value) const { G2N2_X86_OP(_mm512_mask_storeu)(to, mask, value); }
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  __m256i mask;
  bool all;  // masked stores are slow on AMD
  explicit Lanes(Index count)
      : mask(_mm256_cmpgt_epi32(_mm256_set1_epi32(least(count, LANES) * (8 / LANES)),
                                _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))),
        all(count >= LANES) {}
  G2N2_INLINE Vec load(const Real* from) const { return G2N2_X86_OP(_mm256_maskload)(from, mask); }
  G2N2_INLINE void store(Real* to, Vec value) const {
    all ? G2N2_BUILD::store(to, value) : G2N2_X86_OP(_mm256_maskstore)(to, mask, value);
  }
#else
  Index count;
  explicit Lanes(Index count) : count(count) {}
  Vec load(const Real* from) const {
    if (count >= LANES) return G2N2_BUILD::load(from);
    Vec value{};
    for (int lane = 0; lane < LANES - 1; ++lane) value[lane] = lane < count ? from[lane] : 0;
    return value;
  }
  void store(Real* to, Vec value) const {
    if (count >= LANES) return G2N2_BUILD::store(to, value);
    for (int lane = 0; lane < LANES - 1; ++lane)
      if (lane < count) to[lane] = value[lane];
  }
#endif
};

// Both pass a NaN in `value` on.
#if defined(__AVX512F__)
G2N2_INLINE Vec at_least(Vec value, Vec bound) { return G2N2_X86_OP(_mm512_maskz_max)(-1, bound, value); }
G2N2_INLINE Vec at_most(Vec value, Vec bound) { return G2N2_X86_OP(_mm512_maskz_min)(-1, bound, value); }
#else
G2N2_INLINE Vec at_least(Vec value, Vec bound) { return bound > value ? bound : value; }
G2N2_INLINE Vec at_most(Vec value, Vec bound) { return bound < value ? bound : value; }
#endif

#if defined(__AVX512F__)
G2N2_INLINE Vec root(Vec value) { return G2N2_X86_OP(_mm512_maskz_sqrt)(-1, value); }
#elif defined(__AVX2__)
G2N2_INLINE Vec root(Vec value) { return G2N2_X86_OP(_mm256_sqrt)(value); }
#else
G2N2_INLINE Vec root(Vec value) {
  for (int lane = 0; lane < LANES; ++lane) value[lane] = std::sqrt(value[lane]);
  return value;
}
#endif

template <int... I>
using Sequence = std::integer_sequence<int, I...>;
template <int COUNT>
constexpr auto up_to = std::make_integer_sequence<int, COUNT>();

// Lane i of the result is lane Pattern::at(i) of a and b joined.
template <class Pattern, int... LANE>
G2N2_INLINE Vec shuffle(Vec a, Vec b, Sequence<LANE...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(LANE)...);
#else
  return __builtin_shuffle(a, b, Bits{Pattern::at(LANE)...});
#endif
}

// Within each run of SPAN lanes, takes pieces of PIECE lanes from a and b in turn, out of the run's lower or upper
// half.
template <int PIECE, int SPAN, bool UPPER>
struct Zip {
  static constexpr unsigned at(int lane) {
    const int piece = lane % SPAN / PIECE;
    return piece % 2 * LANES + lane / SPAN * SPAN + UPPER * SPAN / 2 + piece / 2 * PIECE + lane % PIECE;
  }
};

template <int PIECE, int SPAN = 2 * PIECE>
G2N2_INLINE void zip(Vec& a, Vec& b) {
  const Vec lower = shuffle<Zip<PIECE, SPAN, false>>(a, b, up_to<LANES>);
  b = shuffle<Zip<PIECE, SPAN, true>>(a, b, up_to<LANES>);
  a = lower;
}

inline void fill_zero(Real* to, Index count) {
  if (count > 0) __builtin_memset(to, 0, count * sizeof(Real));
}

}  // namespace g2n2::G2N2_BUILD
