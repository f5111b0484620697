// Exponentials to the accuracy of a Real.
#pragma once

#include <limits>

#include "simd.h"

namespace g2n2::G2N2_BUILD {

constexpr int FRACTION_BITS = std::numeric_limits<Real>::digits - 1;
constexpr Real ROUNDER = 1.5 * (1ull << FRACTION_BITS);  // adding it leaves the nearest integer in the low bits

constexpr Real LOG2_E = 1.4426950408889634;

// Chebyshev fits of 2^f on [-1/2, 1/2]. Highest powers come first.
#ifdef G2N2_FLOAT64
constexpr Real POWER[] = {
    4.4558179083360645e-10, 7.074194297288521e-09,  1.0178057087733941e-07, 1.3215432535912375e-06,
    1.5252733841556773e-05, 0.00015403530463724353, 0.001333355814640647,   0.009618129107587256,
    0.055504108664821625,   0.24022650695910158,    0.6931471805599453,     1.0};
#else
constexpr Real POWER[] = {0.001327647f, 0.009675541f, 0.055507133f, 0.2402212f, 0.69314697f, 1.0000001f};
#endif

template <int COUNT>
G2N2_INLINE Vec polynomial(const Real (&coefficients)[COUNT], Vec x) {
  Vec sum = splat(coefficients[0]);
  G2N2_UNROLLED(i, COUNT - 1) sum = sum * x + coefficients[i + 1];
  return sum;
}

// 2^x for x in [-126, 0].
G2N2_INLINE Vec exp2(Vec x) {
  const Vec rounded = x + ROUNDER;
  return Vec(Bits(polynomial(POWER, x - (rounded - ROUNDER))) + (Bits(rounded) << FRACTION_BITS));
}

// 2^x for any x up to 0, or NaN. Tiny results are zero, because their products would be denormal, and so slow.
G2N2_INLINE Vec exp2_or_zero(Vec x) {
  constexpr int BIAS = std::numeric_limits<Real>::max_exponent - 1;
  const Vec rounded = x + (ROUNDER + BIAS);
  const Vec power = polynomial(POWER, x - (rounded - (ROUNDER + BIAS))) * Vec(Bits(rounded) << FRACTION_BITS);
  return x < Real(-0.75 * BIAS) ? Vec{} : power;
}

struct Sigmoid {
  Vec value, complement;  // they add up to 1, and each is accurate when it is small
};

G2N2_INLINE Sigmoid sigmoid(Vec x) {
  const Vec tail = exp2_or_zero(Vec(Bits(x) | ~(~Unsigned{} >> 1)) * LOG2_E);
  const Vec larger = 1 / (1 + tail), smaller = tail * larger;
  return {x < 0 ? smaller : larger, x < 0 ? larger : smaller};
}

}  // namespace g2n2::G2N2_BUILD
