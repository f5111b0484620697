// Each graph's transpose, and the distances between its nodes.
#include "team.h"

namespace g2n2::G2N2_BUILD {
namespace {

// Calls visit(row, count) on this thread's nodes, in runs of up to `limit` from one graph that start at `row`.
template <class Visit>
void for_each_run(const Batch& batch, Team team, Index limit, Visit visit) {
  const Range nodes = share_nodes(batch, team, 8);
  Index done = nodes.begin;
  for_each_node(batch, nodes, [&](const NodeRow& row) {
    if (row.node < done) return;
    done = least(row.node + limit, least(row.first_node + row.size, nodes.end));
    visit(row, done - row.node);
  });
}

// Where the pair (0, i) of a node's graph is: the top of its column.
Index first_of_column(const NodeRow& row) { return row.first_pair - (row.node - row.first_node) * (row.size - 1); }

// One thread's copy of a graph's positions as [dimensions, n], so that vectors run along the nodes.
struct Positions {
  ConstMatrix given;
  Matrix across, spare;
  Index held = -1;

  ConstMatrix of(const NodeRow& row) {
    if (std::exchange(held, row.first_node) != row.first_node)
      transpose_padded(row.size, given.stride, given.from(row.first_node), across);
    return across;
  }
};

const Positions* take_positions(Scratch& scratch, const Batch& batch, Index threads, ConstMatrix pos,
                                Index spare_rows) {
  const Index largest = largest_size(batch);
  return per_thread(scratch, threads, [&] {
    return Positions{pos, take_matrix(scratch, pos.stride, largest), take_matrix(scratch, spare_rows, largest)};
  });
}

}  // namespace

void transpose_pairs(Batch batch, const Real* in, Real* out, Index C) {
  expect_output(out, batch.pairs * C);
  in_parallel(threads_for(batch, 4.0 * batch.real_pairs() * ceil_div(C, LANES)), [&](Team team) {
    for_each_run(batch, team, LINE, [&](const NodeRow& row, Index count) {
      const Index n = row.size;
      const ConstMatrix columns{in + first_of_column(row) * C, n * C};
      const Matrix rows{out + row.first_pair * C, n * C};
      if (C == 1) return transpose(n, count, columns, rows);
      for (Index j = 0; j < n; ++j) copy(count, C, {columns[j], C}, rows.from(0, j * C));
    });
    team.zero_spare(out, batch.real_pairs(), batch.pairs, C);
  });
}

void distances(Batch batch, const Real* pos, Real* out, Index dimensions) {
  Scratch scratch;
  const Index threads = threads_for(batch, batch.real_pairs() * (dimensions + 8.0) / 4);
  const Positions* all = take_positions(scratch, batch, threads, {pos, dimensions}, 0);
  expect_output(out, batch.pairs);
  in_parallel(threads, [&](Team team) {
    Positions positions = all[team.rank];
    for_each_node(batch, share_nodes(batch, team, 8), [&](const NodeRow& row) {
      const ConstMatrix others = positions.of(row);
      for (Index j = 0; j < row.size; j += LANES) {
        Vec squared{};
        for (Index d = 0; d < dimensions; ++d) {
          const Vec gap = pos[row.node * dimensions + d] - load(others[d] + j);
          squared += gap * gap;
        }
        Lanes(row.size - j).store(out + row.first_pair + j, root(squared));
      }
    });
    team.zero_spare(out, batch.real_pairs(), batch.pairs, 1);
  });
}

// Node i gets Σ_j (grad[i, j] + grad[j, i]) (pos_i - pos_j) / found[i, j], without the j at distance 0.
void distances_backward(Batch batch, const Real* grad, const Real* found, const Real* pos, Real* out,
                        Index dimensions) {
  Scratch scratch;
  const Index threads = threads_for(batch, batch.real_pairs() * (dimensions + 8.0) / 4);
  const Positions* all = take_positions(scratch, batch, threads, {pos, dimensions}, LINE);
  in_parallel(threads, [&](Team team) {
    Positions positions = all[team.rank];
    for_each_run(batch, team, LINE, [&](const NodeRow& row, Index count) {
      const Index n = row.size;
      const ConstMatrix others = positions.of(row);
      transpose_padded(n, count, {grad + first_of_column(row), n}, positions.spare);
      for (Index i = 0, at = row.first_pair; i < count; ++i, at += n) {
        Real* weights = positions.spare[i];
        for (Index j = 0; j < n; j += LANES) {
          const Lanes lanes(n - j);
          const Vec length = lanes.load(found + at + j);
          store(weights + j, length == 0 ? Vec{} : (load(weights + j) + lanes.load(grad + at + j)) / length);
        }
        for (Index d = 0, place = (row.node + i) * dimensions; d < dimensions; ++d, ++place) {
          Vec sum{};
          for (Index j = 0; j < n; j += LANES) sum += load(weights + j) * (pos[place] - load(others[d] + j));
          Real total = 0;
          for (int lane = 0; lane < LANES; ++lane) total += sum[lane];
          out[place] = total;
        }
      }
    });
    team.zero_spare(out, batch.real_nodes(), batch.nodes, dimensions);
  });
}

}  // namespace g2n2::G2N2_BUILD
