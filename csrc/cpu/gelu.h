// The exact GELU, x Φ(x), and its slope, to float32 accuracy.
#pragma once

#include "simd.h"

namespace g2n2::G2N2_ISA {

struct Gelu {
  Vec value, slope;
};

// 2^x for x in [-126, 0].
G2N2_INLINE Vec exp2(Vec x) {
  constexpr float ROUNDER = 12582912.f;  // 1.5 · 2²³: adding it leaves the nearest integer in the low bits
  const Vec rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
  const Vec power = ((((0.001327647f * f + 0.009675541f) * f + 0.055507133f) * f + 0.2402212f) * f + 0.69314697f) * f + 1.0000001f;
  return Vec(Bits(power) + (Bits(rounded) << 23));
}

// Abramowitz and Stegun 7.1.26 gives Φ(-|x|).
G2N2_INLINE Gelu gelu(Vec x) {
  const Vec size = at_most(Vec(Bits(x) & 0x7fffffffu), splat(9));
  const Vec bell = exp2(size * size * -0.72134752f), t = 1 / (1 + 0.23164189f * size);
  const Vec ratio = ((((0.5307027145f * t - 0.7265760135f) * t + 0.7107068705f) * t - 0.142248368f) * t + 0.127414796f) * t;
  const Vec left_slope = bell * (ratio - 0.39894228f * size);
  return {at_least(x, Vec{}) - size * bell * ratio, x < 0 ? left_slope : 1 - left_slope};
}

}  // namespace g2n2::G2N2_ISA
