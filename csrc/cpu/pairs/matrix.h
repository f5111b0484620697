// Dense matrix routines on one thread. Every kernel's arithmetic goes through these.
#pragma once

#include "simd.h"

namespace g2n2::G2N2_BUILD {

// Rows of contiguous numbers.
struct Matrix {
  Real* data = nullptr;
  Index stride = 0;

  Real* operator[](Index row) const { return data + row * stride; }
  Matrix from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

struct ConstMatrix {
  const Real* data = nullptr;
  Index stride = 0;

  ConstMatrix() = default;
  ConstMatrix(const Real* data, Index stride) : data(data), stride(stride) {}
  ConstMatrix(Matrix matrix) : data(matrix.data), stride(matrix.stride) {}
  const Real* operator[](Index row) const { return data + row * stride; }
  ConstMatrix from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
};

// The left factor of a product is read one number at a time, so it can have any strides.
struct Factor {
  const Real* data;
  Index row_stride, column_stride;

  Factor(const Real* data, Index rows, Index columns) : data(data), row_stride(rows), column_stride(columns) {}
  Factor(ConstMatrix matrix) : Factor(matrix.data, matrix.stride, 1) {}
  Factor(Matrix matrix) : Factor(matrix.data, matrix.stride, 1) {}
  Factor from(Index row) const { return {data + row * row_stride, row_stride, column_stride}; }
};

inline Factor transposed(ConstMatrix matrix) { return {matrix.data, 1, matrix.stride}; }

// Memory that is needed soon. A product fetches it bit by bit, behind its arithmetic.
struct Upcoming {
  const Real* data = nullptr;
  Index count = 0;
};

struct GemmOptions {
  ConstMatrix addend = {};  // may be the output itself; stride 0 makes it a bias
  Upcoming upcoming = {};
  bool relu = false;
};

// The product of some rows of a with some columns of b. The pointers move down as rows are done.
struct Panel {
  Factor a;
  ConstMatrix b, addend;
  Matrix out;
  Index depth, width;
  bool relu, fetch_a, fetch_out;
  const char* upcoming;
  Index upcoming_step;
};

void run_gemm(Panel& whole, Index m, Index upcoming_count);

// out[m, n] = a[m, k] b[k, n]. Vectors run along n. Inline, so that the caller writes the Panel in place: copying
// freshly stored structs with wide loads stalls for as long as a tiny product takes.
G2N2_INLINE void gemm(Index m, Index n, Index k, Factor a, ConstMatrix b, Matrix out, GemmOptions options = {}) {
  const auto* upcoming = reinterpret_cast<const char*>(options.upcoming.count > 0 ? options.upcoming.data : b.data);
  Panel whole{a, b, options.addend, out, k, n, options.relu, false, false, upcoming, 0};
  run_gemm(whole, m, options.upcoming.count);
}

// out[m, n] += a[m, k] b[n, k]ᵀ. Vectors run along k, which is a multiple of LANES. Rows of `out` need room for n
// rounded up to 4.
void add_dots(Index m, Index n, Index k, ConstMatrix a, ConstMatrix b, Matrix out);

// Gapless rows up to this width transpose in a few shuffles.
constexpr int NARROW = LANES == 16 ? 7 : 4;

// out[columns, rows] = in[rows, columns]ᵀ.
void transpose(Index rows, Index columns, ConstMatrix in, Matrix out);

// The same, and fills each row of `out` with zeros up to a multiple of LANES.
void transpose_padded(Index rows, Index columns, ConstMatrix in, Matrix out);

inline void copy(Index rows, Index columns, ConstMatrix in, Matrix out) {
  const Index whole = columns / LANES * LANES;
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < whole; column += LANES) store(out[row] + column, load(in[row] + column));
    if (whole < columns) Lanes(columns - whole).store(out[row] + whole, Lanes(columns - whole).load(in[row] + whole));
  }
}

// The same, and fills each row of `out` with zeros up to a multiple of LANES.
inline void copy_padded(Index rows, Index columns, ConstMatrix in, Matrix out) {
  for (Index row = 0; row < rows; ++row)
    for (Index column = 0; column < columns; column += LANES)
      store(out[row] + column, Lanes(columns - column).load(in[row] + column));
}

inline void add_to(Real* total, const Real* part, Index count) {
  for (Index i = 0; i < count; ++i) total[i] += part[i];
}

G2N2_INLINE void prefetch(Index rows, Index columns, ConstMatrix matrix) {
  for (Index row = 0; row < rows; ++row)
    for (Index column = 0; column < columns; column += LINE) prefetch(matrix[row] + column);
}

}  // namespace g2n2::G2N2_BUILD
