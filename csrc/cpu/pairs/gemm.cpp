// The matrix product: a block of the output in registers, a panel of b in L1, and rows of a from L2.
#include "matrix.h"

namespace g2n2::G2N2_BUILD {
namespace {

constexpr int PANEL_VECTORS = REGISTERS / 8;
constexpr int PANEL_WIDTH = PANEL_VECTORS * LANES;
constexpr int PANEL_DEPTH = REGISTERS == 32 ? 128 : 256;  // at most 32 KiB of b
constexpr int SLAB_ROWS = 512;                        // of a, which then stay in L2
constexpr int MOST_BLOCK_ROWS = 8;
constexpr int block_rows(int vectors) { return vectors == PANEL_VECTORS ? 6 : MOST_BLOCK_ROWS; }

G2N2_INLINE void prefetch_later_rows(const Factor& a, Index rows, Index depth) {
  if (a.column_stride == 1)
    prefetch(rows, depth, {a.from(2 * rows).data, a.row_stride});
  else
    prefetch(depth, 1, {a.from(2 * LINE).data, a.column_stride});
}

template <int ROWS, int VECTORS, bool RAGGED>
void multiply_blocks(Panel& panel, Index blocks) {
  const Lanes tail(panel.width - (VECTORS - 1) * LANES);
  const auto read = [tail](const Real* row, int v) {
    return RAGGED && v == VECTORS - 1 ? tail.load(row + v * LANES) : load(row + v * LANES);
  };
  for (; blocks > 0; --blocks) {
    if (panel.fetch_a) prefetch_later_rows(panel.a, ROWS, panel.depth);
    if (panel.fetch_out) prefetch(ROWS, VECTORS * LANES + 1, panel.out);

    Vec sum[ROWS][VECTORS];
    G2N2_UNROLLED(r, ROWS)
      G2N2_UNROLLED(v, VECTORS) sum[r][v] = Vec{};
    const Real *a = panel.a.data, *b = panel.b.data;
    const char* upcoming = panel.upcoming;
    const Index a_row = panel.a.row_stride, a_step = panel.a.column_stride, b_step = panel.b.stride;
    for (Index k = panel.depth; k > 0; --k, a += a_step, b += b_step) {
      Vec right[VECTORS];
      G2N2_UNROLLED(v, VECTORS) right[v] = read(b, v);
      if (2 * VECTORS > PANEL_VECTORS) prefetch(upcoming += panel.upcoming_step);  // narrow blocks have no spare load
      G2N2_UNROLLED(r, ROWS) {
        const Vec left = splat(a[r * a_row]);
        G2N2_UNROLLED(v, VECTORS) sum[r][v] += left * right[v];
      }
    }
    panel.upcoming = upcoming;
    panel.a.data += ROWS * a_row;

    if (const Real* addend = panel.addend.data) {
      G2N2_UNROLLED(r, ROWS) {
        G2N2_UNROLLED(v, VECTORS) sum[r][v] += read(addend, v);
        addend += panel.addend.stride;
      }
      panel.addend.data = addend;
    }
    if (panel.relu) {
      G2N2_UNROLLED(r, ROWS) {
        G2N2_UNROLLED(v, VECTORS) sum[r][v] = at_least(sum[r][v], Vec{});
      }
    }
    Real* out = panel.out.data;
    const Index out_step = panel.out.stride;
    G2N2_UNROLLED(r, ROWS) {
      G2N2_UNROLLED(v, VECTORS - RAGGED) store(out + v * LANES, sum[r][v]);
      if (RAGGED) tail.store(out + (VECTORS - 1) * LANES, sum[r][VECTORS - 1]);
      out += out_step;
    }
    panel.out.data = out;
  }
}

struct BlockTable {
  void (*at[2][PANEL_VECTORS][MOST_BLOCK_ROWS])(Panel&, Index) = {};

  template <int... I>
  constexpr BlockTable(Sequence<I...>) {
    (add<I / MOST_BLOCK_ROWS + 1, I % MOST_BLOCK_ROWS + 1>(), ...);
  }

  template <int VECTORS, int ROWS>
  constexpr void add() {
    if constexpr (ROWS <= block_rows(VECTORS)) {
      at[0][VECTORS - 1][ROWS - 1] = multiply_blocks<ROWS, VECTORS, false>;
      at[1][VECTORS - 1][ROWS - 1] = multiply_blocks<ROWS, VECTORS, true>;
    }
  }
};

constexpr BlockTable BLOCKS(up_to<PANEL_VECTORS * MOST_BLOCK_ROWS>);

// Blocks are of nearly equal height: one of a row or two would leave the FMA units waiting.
G2N2_INLINE void multiply_panel(Panel& panel, unsigned rows) {
  const unsigned vectors = ceil_div(panel.width, LANES);
  const auto& multiply = BLOCKS.at[panel.width % LANES != 0][vectors - 1];
  const unsigned blocks =
      vectors == PANEL_VECTORS ? ceil_div(rows, block_rows(PANEL_VECTORS)) : ceil_div(rows, block_rows(1));
  if (blocks == 1) return multiply[rows - 1](panel, 1);
  const unsigned height = rows / blocks, taller = rows % blocks;
  if (taller) multiply[height](panel, taller);
  multiply[height - 1](panel, blocks - taller);
}

// Whether a panel of b would split cache lines or crowd into few cache sets, and is used often enough to pay for a
// copy.
bool worth_packing(Index m, Index k, ConstMatrix b) {
  if (m < 48 || k < 16) return false;
  const bool aligned = reinterpret_cast<std::uintptr_t>(b.data) % sizeof(Vec) == 0 && b.stride % LANES == 0;
  return !aligned || !(b.stride <= PANEL_WIDTH || (b.stride == spread_stride(b.stride) && b.stride <= 512));
}

// The next piece of `left` things, such that the last piece is not a sliver.
constexpr Index next_piece(Index left, Index limit, Index unit) {
  return left <= limit ? left : left >= 2 * limit ? limit : round_up(ceil_div(left, 2), unit);
}

G2N2_NOINLINE void gemm_by_panels(Panel& panel, Index m, Index upcoming_count) {
  const Index n = panel.width, k = panel.depth;
  const Factor a = panel.a;
  const ConstMatrix b = panel.b, addend = panel.addend;
  const Matrix out = panel.out;
  const bool relu = panel.relu;
  alignas(64) Real packed[PANEL_DEPTH * PANEL_WIDTH];
  constexpr Index FAR = 32 << 10;  // numbers: a matrix this large has probably left the nearest caches
  const bool pack = worth_packing(m, k, b),
             far_a = most(m * a.row_stride, k * a.column_stride) > FAR && n > PANEL_WIDTH / 2;
  panel.fetch_out = m * out.stride > FAR;
  if (upcoming_count > 0) {
    const Index steps = most(1, ceil_div(m, block_rows(PANEL_VECTORS)) * ceil_div(n, PANEL_WIDTH) * k);
    panel.upcoming_step = least(ceil_div(upcoming_count * sizeof(Real), steps), LINE * sizeof(Real));
  }
  for (Index row = 0, rows; row < m; row += rows) {
    rows = next_piece(m - row, SLAB_ROWS, 1);
    Index done = 0;
    do {
      panel.depth = next_piece(k - done, PANEL_DEPTH, 1);
      panel.relu = relu && done + panel.depth == k;
      for (Index column = 0; column < n; column += panel.width) {
        panel.width = next_piece(n - column, PANEL_WIDTH, LANES);
        panel.a.data = a.from(row).data + done * a.column_stride;
        panel.fetch_a = far_a && column == 0;
        panel.b = b.from(done, column);
        if (pack) {
          copy_padded(panel.depth, panel.width, panel.b, {packed, PANEL_WIDTH});
          panel.b = {packed, PANEL_WIDTH};
        }
        panel.out = out.from(row, column);
        panel.addend = done ? panel.out : addend.data ? addend.from(row, column) : ConstMatrix{};
        multiply_panel(panel, rows);
      }
    } while ((done += panel.depth) < k);
  }
}

}  // namespace

void run_gemm(Panel& whole, Index m, Index upcoming_count) {
  if (m <= 0 || whole.width <= 0) return;
  if (m >= 48 || whole.width > PANEL_WIDTH || whole.depth > PANEL_DEPTH || upcoming_count > 0)
    return gemm_by_panels(whole, m, upcoming_count);
  multiply_panel(whole, m);
}

}  // namespace g2n2::G2N2_BUILD
