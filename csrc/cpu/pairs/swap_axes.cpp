// Moves the channels of dense batches from first to last, or back.
#include "team.h"

namespace g2n2::G2N2_BUILD {

void swap_axes(Batch batch, const Real* in, Real* out, Index rows, Index columns) {
  constexpr Index SIDE = 64;  // a block's two copies stay in L1
  const Index size = rows * columns, across = ceil_div(columns, SIDE), blocks = ceil_div(rows, SIDE) * across;
  expect_output(out, batch.graphs * size);
  in_parallel(threads_for(batch, 4.0 * batch.graphs * size / LANES), [&](Team team) {
    const Range mine = team.share(batch.graphs * blocks);
    for (Index item = mine.begin; item < mine.end; ++item) {
      const Index graph = item / blocks, row = item % blocks / across * SIDE, column = item % across * SIDE;
      // Blocks jump about, so if matrices are small, each fetches its share of the next graph's two, in order.
      if (size <= 32 << 10 && graph + 1 < batch.graphs) {
        const Range ahead = split(size, blocks, item % blocks, LINE);
        const Index at = (graph + 1) * size + ahead.begin;
        prefetch(1, ahead.size(), {in + at, 0}), prefetch(1, ahead.size(), {out + at, 0});
      }
      transpose(least(SIDE, rows - row), least(SIDE, columns - column),
                ConstMatrix{in + graph * size, columns}.from(row, column),
                Matrix{out + graph * size, rows}.from(column, row));
    }
  });
}

}  // namespace g2n2::G2N2_BUILD
