// The exact GELU, x Φ(x), and its slope, to the accuracy of a Real.
#pragma once

#include "exponential.h"

namespace g2n2::G2N2_BUILD {

struct Gelu {
  Vec value, slope;
};

// All versions find the tail Φ(-|x|). Then `left_slope` is the slope at -|x|.
G2N2_INLINE Gelu gelu_from_tail(Vec x, Vec size, Vec tail, Vec left_slope) {
  return {at_least(x, Vec{}) - size * tail, x < 0 ? left_slope : 1 - left_slope};
}

G2N2_INLINE Vec size_up_to(Vec x, Real bound) { return at_most(Vec(Bits(x) & (~Unsigned{} >> 1)), splat(bound)); }

#if defined(__AVX512F__) && !defined(G2N2_FLOAT64)

// A register is a table of 16, so the tail is a quintic in |x| - middle on each of 16 pieces. A quintic starts at
// Φ(-middle), and its derivative meets the tail's at the piece's five Chebyshev points. The last piece is zero.
constexpr Vec PIECE_MIDDLES = {0, 0.31, 0.63, 0.96, 1.3, 1.64, 2, 2.37, 2.75, 3.15, 3.57, 4, 4.46, 4.94, 5.45, 6};
constexpr Vec PIECE_COEFFICIENTS[6] = {
    {0.5, 0.378280491, 0.264347285, 0.168527603, 0.0968004838, 0.0505025834, 0.0227501318, 0.00889404304, 0.00297976332,
     0.000816352316, 0.00017849062, 3.16712431e-05, 4.09798258e-06, 3.90612854e-07, 2.51849102e-08, 0},
    {-0.39894229, -0.38022634, -0.32713297, -0.25164434, -0.1713686, -0.1039611, -0.053990971, -0.024055578,
     -0.009093564, -0.0027942567, -0.00068138231, -0.00013382919, -1.9120824e-05, -2.0031953e-06, -1.4158084e-07, 0},
    {-8.8789939e-08, 0.058933757, 0.10304485, 0.1207877, 0.11138934, 0.085249089, 0.053992342, 0.028506748, 0.012503808,
     0.0044006831, 0.0012159463, 0.00026747191, 4.2567535e-05, 4.9297901e-06, 3.8285259e-07, 0},
    {0.06649331, 0.05727971, 0.032881249, 0.0032887589, -0.019706665, -0.029274294, -0.026995076, -0.01851031,
     -0.0099461079, -0.0041555148, -0.0013336639, -0.00033461425, -6.0171606e-05, -7.8101693e-06, -6.7763409e-07, 0},
    {-3.5899149e-05, -0.014155064, -0.022197161, -0.020805817, -0.012143341, -0.0022687889, 0.0044159456, 0.0061659333,
     0.0047454815, 0.0025521121, 0.0010019051, 0.00029761097, 6.2625477e-05, 9.4164243e-06, 9.4514849e-07, 0},
    {-0.0098125935, -0.0076395497, -0.0020842149, 0.0034827371, 0.0060713505, 0.0050722668, 0.0022442637,
     -0.00015979973, -0.0011143021, -0.00097005808, -0.00050878333, -0.00018262569, -4.5658217e-05, -7.7881905e-06,
     -8.6528541e-07, 0},
};

// Several vectors take each step in turn: one alone is a long chain that leaves the processor waiting.
template <int COUNT>
G2N2_INLINE void gelu(const Vec (&x)[COUNT], Gelu (&out)[COUNT]) {
  Vec size[COUNT], offset[COUNT], derivative[COUNT], tail[COUNT];
  Bits piece[COUNT];
  const auto look_up = [&](Vec table, int i) -> Vec {
    return _mm512_maskz_permutexvar_ps(-1, __m512i(piece[i]), table);
  };
  G2N2_UNROLLED(i, COUNT) size[i] = size_up_to(x[i], 6);
  G2N2_UNROLLED(i, COUNT) piece[i] = Bits(size[i] * (3.25f - 0.125f * size[i]) + ROUNDER);
  G2N2_UNROLLED(i, COUNT) offset[i] = size[i] - look_up(PIECE_MIDDLES, i);
  G2N2_UNROLLED(i, COUNT) {
    derivative[i] = look_up(PIECE_COEFFICIENTS[5], i);
    tail[i] = derivative[i] * offset[i] + look_up(PIECE_COEFFICIENTS[4], i);
  }
  G2N2_UNROLLED(step, 4)
    G2N2_UNROLLED(i, COUNT) {
      derivative[i] = derivative[i] * offset[i] + tail[i];
      tail[i] = tail[i] * offset[i] + look_up(PIECE_COEFFICIENTS[3 - step], i);
    }
  G2N2_UNROLLED(i, COUNT) out[i] = gelu_from_tail(x[i], size[i], tail[i], tail[i] + size[i] * derivative[i]);
}

#else

// The tail is exp(-x² / 2) times a polynomial in 1 / (1 + SQUEEZE |x|) - CENTRE. Highest powers come first.
#ifdef G2N2_FLOAT64
// A Chebyshev fit of that polynomial for |x| up to 9, within 4e-18.
constexpr Real SQUEEZE = 0.25, CENTRE = 0.65625;
constexpr Real RATIO[] = {0.001149198377810694,   -0.0023559328470410482, -0.0004645066967744409, 0.004959266857808303,
                          -0.0030374067867778797, -0.0063335893799491136, 0.009629603809966657,   0.005847128835738487,
                          -0.02128153070985889,   -0.003783976954463067,  0.04595714019944439,    0.007109236152905548,
                          -0.11066837353957308,   -0.07917065379451785,   0.2523907531769313,     0.7054721467959261,
                          0.9492101560681312,     0.8492388351857937,     0.5466398338569578,     0.1623146067652496};
#else
// Abramowitz and Stegun 7.1.26.
constexpr Real SQUEEZE = 0.23164189f, CENTRE = 0;
constexpr Real RATIO[] = {0.5307027145f, -0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f, 0};
#endif

template <int COUNT>
G2N2_INLINE void gelu(const Vec (&x)[COUNT], Gelu (&out)[COUNT]) {
  G2N2_UNROLLED(i, COUNT) {
    const Vec size = size_up_to(x[i], 9), bell = exp2(size * size * Real(-0.7213475204444817));
    const Vec ratio = polynomial(RATIO, 1 / (1 + SQUEEZE * size) - CENTRE);
    out[i] = gelu_from_tail(x[i], size, bell * ratio, bell * (ratio - Real(0.3989422804014327) * size));
  }
}

#endif

}  // namespace g2n2::G2N2_BUILD
