// The matrix routines that move numbers between lanes.
#include "matrix.h"

namespace g2n2::G2N2_BUILD {
namespace {

template <int PIECE>
G2N2_INLINE void zip_rows(Vec (&rows)[LANES]) {
  if constexpr (PIECE < LANES) {
    G2N2_UNROLLED(r, LANES)
      if (!(r & PIECE)) zip<PIECE>(rows[r], rows[r + PIECE]);
    zip_rows<2 * PIECE>(rows);
  }
}

G2N2_INLINE void transpose_square(Vec (&rows)[LANES]) {
  G2N2_UNROLLED(quad, LANES / 4) {
    const int r = 4 * quad;
    zip<1, 4>(rows[r], rows[r + 2]), zip<1, 4>(rows[r + 1], rows[r + 3]);
    zip<1, 4>(rows[r], rows[r + 1]), zip<1, 4>(rows[r + 2], rows[r + 3]);
  }
  zip_rows<4>(rows);
}

// Up to ROWS × COLUMNS numbers. The bounds let the compiler drop the shuffles that a thin block does not need.
template <int ROWS, int COLUMNS>
G2N2_INLINE void transpose_block(Index rows, Index columns, ConstMatrix in, Matrix out, bool padded) {
  const Lanes read(columns), written(padded ? LANES : rows);
  Vec block[LANES];
  G2N2_UNROLLED(r, LANES) block[r] = r < ROWS && r < rows ? read.load(in[r]) : Vec{};
  transpose_square(block);
  G2N2_UNROLLED(c, COLUMNS)
    if (c < columns) written.store(out[c], block[c]);
}

void transpose_blocks(Index rows, Index columns, ConstMatrix in, Matrix out, bool padded) {
  constexpr int THIN = 4;
  for (Index row = 0; row < rows; row += LANES) {
    for (Index column = 0; column < columns; column += LANES) {
      const Index height = rows - row, width = columns - column;
      const ConstMatrix from = in.from(row, column);
      const Matrix to = out.from(column, row);
      if (height >= LANES && width >= LANES)
        transpose_block<LANES, LANES>(LANES, LANES, from, to, true);
      else if (width <= THIN)
        transpose_block<LANES, THIN>(height, width, from, to, padded);
      else if (height <= THIN)
        transpose_block<THIN, LANES>(height, width, from, to, padded);
      else
        transpose_block<LANES, LANES>(height, width, from, to, padded);
    }
  }
}

// LANES gapless rows of WIDTH numbers fill WIDTH vectors, and so does their transpose. This is the shuffle that takes
// what vector TARGET of one needs from vector SOURCE of the other.
template <int WIDTH, bool TO_ROWS, int TARGET, int SOURCE>
struct Regroup {
  static constexpr unsigned at(int lane) {
    const int place = TARGET * LANES + lane;
    const int from = TO_ROWS ? place % WIDTH * LANES + place / WIDTH : lane * WIDTH + TARGET;
    return from / LANES == SOURCE ? LANES + from % LANES : SOURCE == 1 && from < LANES ? from : lane;
  }
};

template <int WIDTH, bool TO_ROWS, int TARGET, int... I>
G2N2_INLINE Vec regroup(const Vec (&vectors)[WIDTH], Sequence<I...>) {
  Vec result = vectors[0];
  ((result = shuffle<Regroup<WIDTH, TO_ROWS, TARGET, I + 1>>(result, vectors[I + 1], up_to<LANES>)), ...);
  return result;
}

template <int WIDTH, bool TO_ROWS, int... I>
G2N2_INLINE void transpose_narrow(Index count, ConstMatrix in, Matrix out, Sequence<I...>) {
  for (Index at = 0; at < count; at += LANES) {
    const Vec vectors[] = {load(TO_ROWS ? in[I] + at : in.data + at * WIDTH + I * LANES)...};
    (store(TO_ROWS ? out.data + at * WIDTH + I * LANES : out[I] + at,
           regroup<WIDTH, TO_ROWS, I>(vectors, up_to<WIDTH - 1>)),
     ...);
  }
}

template <bool TO_ROWS, int... I>
void transpose_narrow(Index count, Index width, ConstMatrix in, Matrix out, Sequence<I...>) {
  ((width == I + 1 ? transpose_narrow<I + 1, TO_ROWS>(count, in, out, up_to<I + 1>) : void()), ...);
}

void transpose_any(Index rows, Index columns, ConstMatrix in, Matrix out, bool padded) {
  if (columns <= NARROW && in.stride == columns && rows >= LANES) {
    const Index whole = rows / LANES * LANES;
    transpose_narrow<false>(whole, columns, in, out, up_to<NARROW>);
    rows -= whole, in = in.from(whole), out = out.from(0, whole);
  } else if (rows <= NARROW && out.stride == rows && columns >= LANES && !padded) {
    const Index whole = columns / LANES * LANES;
    transpose_narrow<true>(whole, rows, in, out, up_to<NARROW>);
    columns -= whole, in = in.from(0, whole), out = out.from(whole);
  }
  transpose_blocks(rows, columns, in, out, padded);
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <int COUNT = LANES>
G2N2_INLINE Vec sum_each(Vec (&vectors)[LANES]) {
  if constexpr (COUNT == 1) {
    return vectors[0];
  } else {
    G2N2_UNROLLED(i, COUNT / 2) {
      zip<COUNT / 2>(vectors[i], vectors[i + COUNT / 2]);
      vectors[i] += vectors[i + COUNT / 2];
    }
    return sum_each<COUNT / 2>(vectors);
  }
}

}  // namespace

void transpose(Index rows, Index columns, ConstMatrix in, Matrix out) { transpose_any(rows, columns, in, out, false); }

void transpose_padded(Index rows, Index columns, ConstMatrix in, Matrix out) {
  transpose_any(rows, columns, in, out, true);
}

void add_dots(Index m, Index n, Index k, ConstMatrix a, ConstMatrix b, Matrix out) {
  constexpr int COLUMNS = 4, ROWS = LANES / COLUMNS;
  typedef Real Quad __attribute__((vector_size(sizeof(Real) * COLUMNS), aligned(sizeof(Real))));
  for (Index row = 0; row < m; row += ROWS) {
    for (Index column = 0; column < n; column += COLUMNS) {
      const Real *left[ROWS], *right[COLUMNS];  // past the edge, the last row repeats
      G2N2_UNROLLED(r, ROWS) left[r] = a[least(row + r, m - 1)];
      G2N2_UNROLLED(c, COLUMNS) right[c] = b[least(column + c, n - 1)];
      Vec sum[LANES];
      G2N2_UNROLLED(i, LANES) sum[i] = Vec{};
      for (Index at = 0; at < k; at += LANES) {
        G2N2_UNROLLED(i, LANES) sum[i] += load(left[i / COLUMNS] + at) * load(right[i % COLUMNS] + at);
      }
      Quad dots[ROWS];
      const Vec all = sum_each(sum);
      __builtin_memcpy(dots, &all, sizeof all);
      G2N2_UNROLLED(r, ROWS)
        if (row + r < m) *reinterpret_cast<Quad*>(out[row + r] + column) += dots[r];
    }
  }
}

}  // namespace g2n2::G2N2_BUILD
