#include "update.h"

namespace g2n2::G2N2_BUILD {
namespace {

// Narrow layers need long tiles to hide the calls' overhead, and wide ones to hide the traffic of their weights.
Index rows_per_tile(Index hidden) { return hidden <= 32 ? 256 : hidden <= 64 || hidden >= 256 ? 128 : 64; }

// Multiply-adds for one row, with the GELU counted as 40.
double row_cost(const UpdateShape& shape) {
  const double terms = shape.has_hadamard + shape.has_product, c = shape.channels;
  return 2 * terms * c * c + shape.hidden * ((1 + terms) * c + shape.output + 40.0) + 100;
}

Matrix stack(Scratch& scratch, Index size, const Real* upper, const Real* lower) {
  const Matrix both = take_matrix(scratch, 2 * size, size);
  copy_padded(size, size, {upper, size}, both);
  copy_padded(size, size, {lower, size}, both.from(size));
  return both;
}

}  // namespace

void center_columns(Index rows, Index columns, Matrix matrix) {
  for (Index column = 0; column < columns; column += LANES) {
    const Lanes lanes(columns - column);
    Vec sum{};
    for (Index row = 0; row < rows; ++row) sum += lanes.load(matrix[row] + column);
    const Vec mean = sum / Real(rows);
    for (Index row = 0; row < rows; ++row) lanes.store(matrix[row] + column, lanes.load(matrix[row] + column) - mean);
  }
}

UpdatePlan::UpdatePlan(Scratch& scratch, const Batch& batch, const UpdateShape& shape, const Real* rows,
                       const UpdateWeights& weights)
    : batch(batch),
      shape(shape),
      C(shape.channels),
      H(shape.hidden),
      O(shape.output),
      D(shape.node_channels),
      direct(C + shape.has_hadamard * C),
      joined(direct + shape.has_product * C),
      tile_rows(rows_per_tile(H)),
      real_rows(shape.of_pairs ? batch.real_pairs() : batch.real_nodes()),
      allocated_rows(shape.of_pairs ? batch.pairs : batch.nodes),
      rows(rows, C),
      groups(shape.of_pairs ? Groups(scratch, batch, row_cost(shape) / (shape.has_product ? C + 1 : 1e-3))
                            : Groups(scratch, real_rows, 64)),
      threads(threads_for(batch, real_rows * row_cost(shape) / LANES)) {
  groups.plan(scratch, threads);
  const Index F = shape.lifted;
  const ConstMatrix given{weights.hidden, joined + F};
  hidden = take_matrix(scratch, H, joined);
  copy(H, direct, given, hidden);
  copy(H, joined - direct, given.from(0, direct + F), hidden.from(0, direct));
  center_columns(H, joined, hidden);
  if (shape.has_lift) {
    hidden_lift = take_matrix(scratch, H, F);
    copy_padded(H, F, given.from(0, direct), hidden_lift);
    center_columns(H, F, hidden_lift);
    lift = take_matrix(scratch, H, D);
    gemm(H, D, F, hidden_lift, {weights.lift, D}, lift);
  }
  if (shape.has_hadamard) hadamard = stack(scratch, C, weights.hadamard_left, weights.hadamard_right);
  if (shape.has_product) product = stack(scratch, C, weights.product_left, weights.product_right);
}

void UpdatePlan::join(const Tile& tile, ConstMatrix product_planes, Matrix projected, Matrix to) const {
  load_rows(tile, to);
  if (shape.has_hadamard) {
    gemm(2 * C, tile.padded, C, hadamard, to, projected, {{}, after(tile, rows.data, C)});
    for (Index c = 0; c < C; ++c)
      for (Index r = 0; r < tile.padded; r += LANES)
        store(to[C + c] + r, load(projected[c] + r) * load(projected[C + c] + r));
  }
  if (shape.has_product) {
    copy_padded(C, tile.count, product_planes.from(0, tile.offset), to.from(direct));
    prefetch(C, tile_rows, product_planes.from(0, tile.offset + tile.count));
  }
}

Range UpdatePlan::diagonal_nodes(const Group& group, const Tile& tile) const {
  const auto first_from = [&](Index row) {
    const Range nodes{batch.ptr[group.graphs.begin], batch.ptr[group.graphs.end]};
    return first_where(nodes, [&](Index node) { return batch.diagonal[node] >= row; });
  };
  return {first_from(tile.first), first_from(tile.first + tile.count)};
}

}  // namespace g2n2::G2N2_BUILD
