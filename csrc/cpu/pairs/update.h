// What the two passes of the fused update share.
//
// A tile is a few dozen rows, transposed so that vectors run along the rows. So every width fills the vectors,
// LayerNorm sums no lanes, and the n×n matrices of one channel are contiguous. Lanes past a tile's last row hold zeros.
#pragma once

#include "product.h"

namespace g2n2::G2N2_BUILD {

// The parts of an update's saved buffer, or null pointers if nothing is kept.
struct Saved {
  Real* hidden = nullptr;      // the normalised values, as one [H, rows] block for each vector of rows
  Real* statistics = nullptr;  // 1 / deviation for each row
  Real* product = nullptr;     // one [C, rows] block for each group
  bool keep;

  Saved(Real* buffer, const Batch& batch, const UpdateShape& shape) : keep(buffer) {
    const Index rows = aligned_rows(shape.of_pairs ? batch.pairs : batch.nodes);
    if (keep) hidden = buffer, statistics = hidden + rows * shape.hidden, product = statistics + rows;
  }
};

struct Tile {
  Index first;   // its first row in the batch
  Index offset;  // and in its group
  Index count;
  Index padded;  // the count, rounded up to whole vectors
};

// COUNT vectors of a tile's rows, of which only the last may be partly filled, and their saved values.
template <int COUNT>
struct Strip {
  Index first, offset;  // its first row in the batch, and in the tile
  Index last_count;
  Lanes last_lanes{last_count};

  // Vector i of hidden channel h, in Saved.hidden. With one channel, the place in Saved.statistics.
  Index place(int i, Index h, Index channels) const {
    return (first + i * LANES) * channels + h * (i < COUNT - 1 ? LANES : last_count);
  }
  // Called for each channel h, this fetches the saved values of the strip after this one.
  G2N2_INLINE void fetch_next(const Real* kept, Index h, Index channels) const {
    constexpr int ROWS = COUNT * LANES;
    for (int at = 0; at < ROWS; at += LINE) prefetch(kept + (first + ROWS) * channels + h * ROWS + at);
  }
  G2N2_INLINE Vec read(const Real* from, int i) const { return i < COUNT - 1 ? load(from) : last_lanes.load(from); }
  G2N2_INLINE void write(Real* to, int i, Vec value) const {
    i < COUNT - 1 ? store(to, value) : last_lanes.store(to, value);
  }
};

template <int COUNT = REGISTERS / 8, class Visit>
void for_each_strip(const Tile& tile, Visit visit, Index offset = 0) {
  for (; tile.padded - offset >= COUNT * LANES; offset += COUNT * LANES)
    visit(Strip<COUNT>{tile.first + offset, offset, least(LANES, tile.count - offset - (COUNT - 1) * LANES)});
  if constexpr (COUNT > 1) for_each_strip<COUNT - 1>(tile, visit, offset);
}

class UpdatePlan {
 public:
  UpdatePlan(Scratch& scratch, const Batch& batch, const UpdateShape& shape, const Real* rows,
             const UpdateWeights& weights);

  const Batch batch;
  const UpdateShape shape;
  const Index C, H, O, D;
  const Index direct;  // the width of [rows, Hadamard term]
  const Index joined;  // and of [rows, Hadamard term, product]
  const Index tile_rows, real_rows, allocated_rows;
  const ConstMatrix rows;
  Groups groups;
  const Index threads;

  // The hidden map less the mean of its rows, so that the hidden values have mean zero.
  Matrix hidden;       // [H, joined]
  Matrix hidden_lift;  // [H, F], the columns of the lifted term
  Matrix lift;         // [H, D], those columns times L5
  Matrix hadamard;     // [2C, C], L1 above L2
  Matrix product;      // [2C, C], L3 above L4

  Matrix take_tile(Scratch& scratch, Index channels) const { return take_matrix(scratch, channels, tile_rows); }

  template <class Visit>
  void for_each_tile(const Group& group, Team crew, Visit visit) const {
    for_each_piece(crew.share(group.rows.size(), LINE), tile_rows, LANES, [&](Range piece) {
      visit(Tile{group.rows.begin + piece.begin, piece.begin, piece.size(), round_up(piece.size(), LANES)});
    });
  }

  // The rows of a [R, width] tensor that come after this tile.
  Upcoming after(const Tile& tile, const Real* tensor, Index width) const {
    const Index next = tile.first + tile.count;
    return {tensor + next * width, least(tile_rows, real_rows - next) * width};
  }

  Matrix saved_product(const Saved& saved, const Group& group) const {
    return {saved.product + group.rows.begin * C, group.rows.size()};
  }

  void load_rows(const Tile& tile, Matrix to) const { transpose_padded(tile.count, C, rows.from(tile.first), to); }

  // Fills `to` [joined, tile], and `projected` [2C, tile] with the factors of the Hadamard term.
  void join(const Tile& tile, ConstMatrix product_planes, Matrix projected, Matrix to) const;

  // The nodes whose pair (i, i) is in the tile.
  Range diagonal_nodes(const Group& group, const Tile& tile) const;
};

// Subtracts from each column its mean.
void center_columns(Index rows, Index columns, Matrix matrix);

}  // namespace g2n2::G2N2_BUILD
