// Vectors of float64 with the few operations that the assignment solver needs and GCC's vector extensions lack.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#define G2N2_INLINE inline __attribute__((always_inline))

namespace g2n2::G2N2_ISA {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 8;
#elif defined(__AVX2__)
constexpr int kLanes = 4;
#else
constexpr int kLanes = 2;
#endif

typedef double Doubles __attribute__((vector_size(8 * kLanes), may_alias));
typedef int64_t Longs __attribute__((vector_size(8 * kLanes), may_alias));
constexpr auto kEachLane = std::make_index_sequence<kLanes>();

constexpr int vectors_for(int count) { return (count + kLanes - 1) / kLanes; }

G2N2_INLINE Doubles splat(double value) { return value - Doubles{}; }

template <size_t... Lane>
constexpr Longs lane_numbers(std::index_sequence<Lane...>) {
  return Longs{Lane...};
}
constexpr Longs kLaneNumbers = lane_numbers(kEachLane);

G2N2_INLINE Doubles load(const double* from) {
  Doubles values;
  std::memcpy(&values, from, sizeof values);
  return values;
}

G2N2_INLINE Doubles load(const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xff, _mm256_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  return Doubles{from[0], from[1]};
#endif
}

// The first `count` values, 1 to kLanes of them, then zeros. Nothing past them is read.
template <class T>
G2N2_INLINE Doubles load_first(const T* from, int count) {
#if defined(__AVX512F__)
  const __mmask8 mask = (1u << count) - 1;
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd(mask, from);
  else return _mm512_maskz_cvtps_pd(0xff, _mm256_maskz_loadu_ps(mask, from));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(from, __m256i(kLaneNumbers < count));
  else return _mm256_cvtps_pd(_mm_maskload_ps(from, _mm_cmpgt_epi32(_mm_set1_epi32(count), _mm_setr_epi32(0, 1, 2, 3))));
#else
  return Doubles{from[0], count > 1 ? from[1] : 0.0};
#endif
}

// `b` where either is NaN.
G2N2_INLINE Doubles lesser(Doubles a, Doubles b) {
#if defined(__AVX512F__)
  return _mm512_maskz_min_pd(0xff, a, b);
#elif defined(__AVX2__)
  return _mm256_min_pd(a, b);
#elif defined(__SSE2__)
  return _mm_min_pd(a, b);
#else
  return a < b ? a : b;
#endif
}

// Bit k says whether lane k of `a` is at most that of `b`.
G2N2_INLINE uint64_t at_most(Doubles a, Doubles b) {
#if defined(__AVX512F__)
  return _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_pd(Doubles(a <= b));
#elif defined(__SSE2__)
  return _mm_movemask_pd(Doubles(a <= b));
#else
  return (a[0] <= b[0]) | (a[1] <= b[1]) << 1;
#endif
}

// Lanes picked from `a` followed by `b`.
template <size_t... Pick>
G2N2_INLINE Doubles shuffle(Doubles a, Doubles b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick...);
#else
  return __builtin_shuffle(a, b, Longs{Pick...});
#endif
}

// The least lane, in every lane.
template <int Step = 1, size_t... Lane>
G2N2_INLINE Doubles least(Doubles values, std::index_sequence<Lane...> lanes) {
  if constexpr (Step == kLanes) return values;
  else return least<2 * Step>(lesser(values, shuffle<(Lane ^ Step)...>(values, values)), lanes);
}
G2N2_INLINE Doubles least(Doubles values) { return least(values, kEachLane); }

template <int Step = 1, size_t... Lane>
G2N2_INLINE void transpose(Doubles (&tile)[kLanes], std::index_sequence<Lane...> lanes) {
  if constexpr (Step < kLanes) {
#pragma GCC unroll 8
    for (int i = 0; i < kLanes; ++i) {
      if (i & Step) continue;
      const Doubles a = tile[i], b = tile[i + Step];
      tile[i] = shuffle<(Lane & Step ? kLanes + Lane - Step : Lane)...>(a, b);
      tile[i + Step] = shuffle<(Lane & Step ? kLanes + Lane : Lane + Step)...>(a, b);
    }
    transpose<2 * Step>(tile, lanes);
  }
}

}  // namespace
}  // namespace g2n2::G2N2_ISA
