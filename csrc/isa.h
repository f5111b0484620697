// Vector code under cpu/ is compiled once per instruction set, into the namespace g2n2::G2N2_ISA.
#pragma once

namespace g2n2 {

enum class Isa { baseline, avx2, avx512 };

}  // namespace g2n2

// Declares the same things in every instruction set's namespace.
#define G2N2_DECLARE_PER_ISA(...)    \
  namespace baseline { __VA_ARGS__ } \
  namespace avx2 { __VA_ARGS__ }     \
  namespace avx512 { __VA_ARGS__ }

// The copy of `name` that was built for `isa`.
#ifdef G2N2_X86
#define G2N2_FOR_ISA(isa, name) \
  ((isa) == g2n2::Isa::avx512 ? g2n2::avx512::name : (isa) == g2n2::Isa::avx2 ? g2n2::avx2::name : g2n2::baseline::name)
#else
#define G2N2_FOR_ISA(isa, name) ((void)(isa), g2n2::baseline::name)
#endif
