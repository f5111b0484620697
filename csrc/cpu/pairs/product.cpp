#include "product.h"

namespace g2n2::G2N2_BUILD {
namespace {

constexpr Index MOST_LINES = 512;  // of a matrix, transposed at a time

// Calls visit(channel, offset in the plane, n, lines) on this thread's share of each graph's C·n rows or columns.
template <class Visit>
void for_each_matrix(const Batch& batch, const Group& group, Team crew, Index channels, Visit visit) {
  for (Index graph = group.graphs.begin; graph < group.graphs.end; ++graph) {
    const Index n = batch.size(graph), offset = batch.pair_ptr[graph] - group.rows.begin;
    if (n == 0) continue;
    const Index padded = round_up(n, LANES);
    const Range mine = crew.share(channels * padded, LANES);
    for (Index channel = mine.begin / padded; channel * padded < mine.end; ++channel) {
      const Range lines{most(mine.begin - channel * padded, 0), least(mine.end - channel * padded, n)};
      if (lines.size() > MOST_LINES)
        for_each_piece(lines, MOST_LINES, LANES, [&](Range piece) { visit(channel, offset, n, piece); });
      else if (lines.size() > 0)
        visit(channel, offset, n, lines);
    }
  }
}

Matrix transpose_lines(const Real* matrix, Index n, Range lines, Real* spare) {
  const Matrix out{spare, spread_stride(lines.size())};
  transpose_padded(lines.size(), n, {matrix + lines.begin * n, n}, out);
  return out;
}

// The next channel's matrix, if it is small enough to wait in L2.
Upcoming next_matrix(ConstMatrix planes, Index channel, Index offset, Index n) {
  return n >= 48 && n <= 192 ? Upcoming{planes[channel + 1] + offset, n * n} : Upcoming{};
}

// One graph's product with vectors along the channels, which needs no transposing. It reads each number of a and b
// n / 4 times, so it serves only graphs that stay in cache.
// Its loads jump about, so it fetches the `ahead` numbers that follow each matrix, in order, as it goes.
void multiply_across_channels(Index n, Index channels, Range vectors, const Real* a, const Real* b, Real* out,
                              bool transpose_a, bool transpose_b, Index ahead) {
  constexpr int ROWS = REGISTERS == 32 ? 4 : 3, COLUMNS = REGISTERS == 32 ? 5 : 3;
  const Index wide = n * channels;
  const Index a_row = transpose_a ? channels : wide, a_step = transpose_a ? wide : channels;
  const Index b_column = transpose_b ? wide : channels, b_step = transpose_b ? channels : wide;
  Index fetched = n * wide;
  const Index fetch_end = fetched + ahead;
  for (Index i = 0; i < n; i += ROWS) {
    for (Index channel = vectors.begin; channel < vectors.end; channel += LANES) {
      const Lanes lanes(channels - channel);
      for (Index j = 0; j < n; j += COLUMNS) {
        Index left[ROWS], right[COLUMNS];  // past the edge, the last row or column repeats
        G2N2_UNROLLED(r, ROWS) left[r] = least(i + r, n - 1) * a_row;
        G2N2_UNROLLED(c, COLUMNS) right[c] = least(j + c, n - 1) * b_column;
        Vec sum[ROWS][COLUMNS];
        G2N2_UNROLLED(r, ROWS)
          G2N2_UNROLLED(c, COLUMNS) sum[r][c] = Vec{};
        const Real *from_a = a + channel, *from_b = b + channel;
        for (Index k = n; k > 0; --k, from_a += a_step, from_b += b_step) {
          if (fetched < fetch_end)
            prefetch(a + fetched), prefetch(b + fetched), prefetch(out + fetched), fetched += LINE;
          Vec column[COLUMNS];
          G2N2_UNROLLED(c, COLUMNS) column[c] = lanes.load(from_b + right[c]);
          G2N2_UNROLLED(r, ROWS) {
            const Vec row = lanes.load(from_a + left[r]);
            G2N2_UNROLLED(c, COLUMNS) sum[r][c] += row * column[c];
          }
        }
        G2N2_UNROLLED(r, ROWS)
          G2N2_UNROLLED(c, COLUMNS) {
            if (i + r < n && j + c < n) lanes.store(out + (i + r) * wide + (j + c) * channels + channel, sum[r][c]);
          }
      }
    }
  }
}

}  // namespace

Index product_spare(const Batch& batch) {
  const Index largest = largest_size(batch);
  return largest * spread_stride(least(largest, MOST_LINES));
}

void multiply_planes(const Batch& batch, const Group& group, Team crew, Index channels, ConstMatrix a, ConstMatrix b,
                     Matrix out, bool transpose_a, bool transpose_b, Real* spare) {
  for_each_matrix(batch, group, crew, channels, [&](Index channel, Index offset, Index n, Range lines) {
    const ConstMatrix left{a[channel] + offset, n}, right{b[channel] + offset, n};
    const Factor factor = transpose_a ? transposed(left) : left;
    const Matrix result{out[channel] + offset, n};
    const GemmOptions options{{}, next_matrix(b, channel, offset, n)};
    if (transpose_b)
      gemm(n, lines.size(), n, factor, transpose_lines(right.data, n, lines, spare), result.from(0, lines.begin),
           options);
    else
      gemm(lines.size(), n, n, factor.from(lines.begin), right, result.from(lines.begin), options);
  });
}

// Columns k of a and rows k of b meet only each other and `grad`, so a thread can overwrite the ones it has.
void multiply_planes_backward(const Batch& batch, const Group& group, Team crew, Index channels, ConstMatrix grad,
                              Matrix a, Matrix b, Real* spare) {
  for_each_matrix(batch, group, crew, channels, [&](Index channel, Index offset, Index n, Range lines) {
    const ConstMatrix incoming{grad[channel] + offset, n};
    const Matrix left{a[channel] + offset + lines.begin, n}, right{b[channel] + offset, n};
    const Matrix right_transposed = transpose_lines(right.data, n, lines, spare);
    gemm(lines.size(), n, n, transposed(left), incoming, right.from(lines.begin),
         {{}, next_matrix(b, channel, offset, n)});
    gemm(n, lines.size(), n, incoming, right_transposed, left, {{}, next_matrix(grad, channel, offset, n)});
  });
}

void matmul(Batch batch, const Real* a, const Real* b, Real* out, Index channels, bool transpose_a,
            bool transpose_b) {
  Scratch scratch;
  Groups groups(scratch, batch, 32);
  const Index threads = threads_for(batch, groups.cost() * channels / LANES);
  groups.plan(scratch, threads);
  const Planes all_planes(scratch, groups, threads, 3 * channels);
  const Index spare_size = transpose_b ? product_spare(batch) : 0;
  Real* spare = scratch.take<Real>(threads * spare_size);
  expect_output(out, batch.pairs * channels);
  const Index small = 2 * channels >= LANES ? 40 : 8;  // the largest graph that is multiplied across channels

  in_parallel(threads, [&](Team team) {
    groups.for_each(team, [&](const Group& group, Team crew) {
      if (group.rows.size() <= small * small * group.graphs.size() && group.rows.size() <= 40 * 40) {
        for (Index graph = group.graphs.begin; graph < group.graphs.end; ++graph) {
          const Index at = batch.pair_ptr[graph] * channels;
          const Index next = graph + 1 < batch.graphs ? batch.size(graph + 1) : 0;
          multiply_across_channels(batch.size(graph), channels, crew.share(channels, LANES), a + at, b + at, out + at,
                                   transpose_a, transpose_b, next * next * channels);
        }
        return;
      }
      const Matrix left = all_planes.of(group, team), right = left.from(channels), result = right.from(channels);
      const Range mine = crew.share(group.rows.size(), LINE);
      const Index at = (group.rows.begin + mine.begin) * channels;
      transpose(mine.size(), channels, {a + at, channels}, left.from(0, mine.begin));
      transpose(mine.size(), channels, {b + at, channels}, right.from(0, mine.begin));
      crew.wait();
      multiply_planes(batch, group, crew, channels, left, right, result, transpose_a, transpose_b,
                      spare + team.rank * spare_size);
      crew.wait();
      for_each_piece({0, mine.size()}, 4 * LINE, LINE, [&](Range piece) {
        transpose(channels, piece.size(), result.from(0, mine.begin + piece.begin),
                  {out + at + piece.begin * channels, channels});
      });
    });
    team.zero_spare(out, batch.real_pairs(), batch.pairs, channels);
  });
}

}  // namespace g2n2::G2N2_BUILD
