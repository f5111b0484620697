// Pairs times node features. For node i, mixed[c, d] = Σ_j pairs[i, j, c] x[j, d] is one small matrix product.
#include "team.h"

namespace g2n2::G2N2_BUILD {
namespace {

struct Operands {
  const Batch& batch;
  const Real *pairs, *x;
  Index C, D;

  double pair_cost() const { return C * ceil_div(D, LANES) + 2.0; }
  Index threads(double node_cost = 0) const {
    return threads_for(batch, batch.real_pairs() * pair_cost() + batch.real_nodes() * (node_cost + 100));
  }
  Range nodes(Team team, double node_cost = 0) const {
    return share_nodes(batch, team, (node_cost + 100) / pair_cost());
  }
};

// One thread's products. Vectors run along the channels, or along j where few channels meet a long matrix row.
class Mixer : Operands {
 public:
  Mixer(Scratch& scratch, const Operands& operands, Index largest) : Operands(operands) {
    spare_ = take_matrix(scratch, D, C);
    for (Matrix* strip : {&x_strip_, &pairs_strip_, &grad_strip_, &sum_strip_})
      *strip = take_matrix(scratch, is_narrow(largest) * most(C, D), largest);
  }

  void mix(const NodeRow& row, Real* mixed) {
    if (is_narrow(row.size)) {
      Real sums[8 * 8] = {};
      add_dots(C, D, round_up(row.size, LANES), pairs_strip(row), x_strip(row), {sums, 8});
      return copy(C, D, {sums, 8}, {mixed, D});
    }
    prefetch(1, least(row.size * C, 64 * LINE), pairs_of(row).from(row.size));
    gemm(C, D, row.size, transposed(pairs_of(row)), x_of(row), {mixed, D});
  }

  void grad_pairs(const NodeRow& row, const Real* grad_mixed, const Real* added, Real* out) {
    const Index at = row.first_pair * C, next = least(row.size * C, 64 * LINE);
    if (is_narrow(row.size)) {
      gemm(C, round_up(row.size, LANES), D, ConstMatrix{grad_mixed, D}, x_strip(row), grad_strip_);
      transpose(C, row.size, grad_strip_, {out + at, C});
      if (added) add_to(out + at, added + at, row.size * C);
      return;
    }
    transpose_padded(C, D, {grad_mixed, D}, spare_);
    prefetch(1, next, {out + at + row.size * C, 0});
    if (added) prefetch(1, next, {added + at + row.size * C, 0});
    gemm(row.size, C, D, x_of(row), spare_, {out + at, C}, {{added ? added + at : nullptr, C}});
  }

  // This row's part of the gradient of its graph's x. `total` is whole after the row that `ends` a run of rows.
  void add_grad_x(const NodeRow& row, const Real* grad_mixed, Matrix total, bool starts, bool ends) {
    if (!is_narrow(row.size))
      return gemm(row.size, D, C, pairs_of(row), {grad_mixed, D}, total, {starts ? Matrix{} : total});
    gemm(D, round_up(row.size, LANES), C, transposed({grad_mixed, D}), pairs_strip(row), sum_strip_,
         {starts ? Matrix{} : sum_strip_});
    if (ends) transpose(D, row.size, sum_strip_, total);
  }

 private:
  bool is_narrow(Index n) const { return most(C, D) <= NARROW && n >= 24 + 12 * most(C, D); }
  ConstMatrix pairs_of(const NodeRow& row) const { return {pairs + row.first_pair * C, C}; }
  ConstMatrix x_of(const NodeRow& row) const { return {x + row.first_node * D, D}; }

  ConstMatrix pairs_strip(const NodeRow& row) {
    if (std::exchange(held_node_, row.node) != row.node) transpose_padded(row.size, C, pairs_of(row), pairs_strip_);
    return pairs_strip_;
  }

  ConstMatrix x_strip(const NodeRow& row) {
    if (std::exchange(held_graph_, row.first_node) != row.first_node)
      transpose_padded(row.size, D, x_of(row), x_strip_);
    return x_strip_;
  }

  Matrix spare_, x_strip_, pairs_strip_, grad_strip_, sum_strip_;  // [D, C], and [C or D, n]
  Index held_node_ = -1, held_graph_ = -1;                         // a graph goes by its first node
};

// A thread works on its own copy of one of these, so that no two write to one cache line.
const Mixer* take_mixers(Scratch& scratch, const Operands& operands, Index threads) {
  const Index largest = largest_size(operands.batch);
  return per_thread(scratch, threads, [&] { return Mixer(scratch, operands, largest); });
}

// The gradient of x sums over a graph's nodes. A thread that starts inside a graph sums that graph apart.
class NodeGradient {
 public:
  NodeGradient(Scratch& scratch, const Operands& operands, Index threads, Real* out) : operands_(operands), out_(out) {
    const Index largest = largest_size(operands.batch);
    parts_ = per_thread(scratch, threads, [&] { return Part{scratch.take<Real>(largest * operands.D), {0, 0}}; });
  }

  // Call for each of this thread's `nodes`, in order.
  void add(Team team, Mixer& mixer, Range nodes, const NodeRow& row, const Real* grad_mixed) const {
    const Index D = operands_.D, end = row.first_node + row.size;
    Matrix total{out_ + row.first_node * D, D};
    if (row.first_node < nodes.begin) {
      total.data = parts_[team.rank].sum;
      parts_[team.rank].nodes = {row.first_node, end};
    }
    mixer.add_grad_x(row, grad_mixed, total, row.node == most(row.first_node, nodes.begin),
                     row.node + 1 == least(end, nodes.end));
  }

  // Call once all threads are done.
  void finish(Index threads) const {
    const Index D = operands_.D;
    for (const Part* part = parts_; part < parts_ + threads; ++part)
      add_to(out_ + part->nodes.begin * D, part->sum, part->nodes.size() * D);
    Team{}.zero_spare(out_, operands_.batch.real_nodes(), operands_.batch.nodes, D);
  }

 private:
  struct Part {
    Real* sum;
    Range nodes;
  };

  const Operands& operands_;
  Real* out_;
  Part* parts_;
};

constexpr Index BLOCK_NODES = 48;  // that share one pass over the weight
constexpr Index PIECE_ROWS = 64;   // of the weight, which stay in cache for all their uses

// With one block of nodes and a weight that outgrows the nearest caches, the time goes to moving the weight. Then the
// threads share its rows, and each row is read once.
bool is_bound_by_weight(const Operands& operands, Index E) {
  const Index nodes = operands.batch.real_nodes();
  return 0 < nodes && nodes <= BLOCK_NODES && operands.C * operands.D * E >= 64 << 10;
}

void aggregate_by_weight_rows(Scratch& scratch, const Operands& operands, Index threads, ConstMatrix weight, Real* out,
                              Index E) {
  const Batch& batch = operands.batch;
  const Index N = batch.real_nodes(), rows = operands.C * operands.D;
  const Matrix mixed = take_matrix(scratch, N, rows);
  Index made = 0;
  Real* const* sums = per_thread(scratch, threads, [&] { return made++ ? scratch.take<Real>(N * E) : out; });
  const Mixer* mixers = take_mixers(scratch, operands, threads);
  in_parallel(threads, [&](Team team) {
    Mixer mixer = mixers[team.rank];
    const Matrix sum{sums[team.rank], E};
    for_each_node(batch, operands.nodes(team), [&](const NodeRow& row) { mixer.mix(row, mixed[row.node]); });
    team.wait();
    const Range part = team.share(rows, LINE);
    gemm(N, E, part.size(), mixed.from(0, part.begin), weight.from(part.begin), sum);
    team.zero_spare(out, N, batch.nodes, E);
    team.sum(N * E, [&](Index rank) { return sums[rank]; });
  });
}

void aggregate_backward_by_weight_rows(Scratch& scratch, const Operands& operands, Index threads, ConstMatrix grad,
                                       const Real* added, ConstMatrix weight, Real* grad_pairs,
                                       const NodeGradient& gradient, Matrix grad_weight, Index E) {
  const Batch& batch = operands.batch;
  const Index N = batch.real_nodes(), rows = operands.C * operands.D;
  const Matrix mixed = take_matrix(scratch, N, rows);  // first its value, then its gradient
  const Matrix* pieces = per_thread(scratch, threads, [&] { return take_matrix(scratch, E, PIECE_ROWS); });
  const Mixer* mixers = take_mixers(scratch, operands, threads);
  in_parallel(threads, [&](Team team) {
    Mixer mixer = mixers[team.rank];
    const Range nodes = operands.nodes(team);
    for_each_node(batch, nodes, [&](const NodeRow& row) { mixer.mix(row, mixed[row.node]); });
    team.wait();
    for_each_piece(team.share(rows, LINE), PIECE_ROWS, LINE, [&](Range piece) {
      const Matrix columns = mixed.from(0, piece.begin);
      const Upcoming its_weights{weight[piece.begin], piece.size() * E};
      gemm(piece.size(), E, N, transposed(columns), grad, grad_weight.from(piece.begin), {{}, its_weights});
      transpose(piece.size(), E, weight.from(piece.begin), pieces[team.rank]);
      gemm(N, piece.size(), E, grad, pieces[team.rank], columns);
    });
    team.wait();
    for_each_node(batch, nodes, [&](const NodeRow& row) {
      mixer.grad_pairs(row, mixed[row.node], added, grad_pairs);
      gradient.add(team, mixer, nodes, row, mixed[row.node]);
    });
    team.zero_spare(grad_pairs, batch.real_pairs(), batch.pairs, operands.C);
  });
  gradient.finish(threads);
}

}  // namespace

void matvec(Batch batch, const Real* pairs, const Real* x, Real* out, Index C, Index D) {
  Scratch scratch;
  const Operands operands{batch, pairs, x, C, D};
  const Index threads = operands.threads();
  expect_output(out, batch.nodes * C * D);
  const Mixer* mixers = take_mixers(scratch, operands, threads);
  in_parallel(threads, [&](Team team) {
    Mixer mixer = mixers[team.rank];
    for_each_node(batch, operands.nodes(team), [&](const NodeRow& row) { mixer.mix(row, out + row.node * C * D); });
    team.zero_spare(out, batch.real_nodes(), batch.nodes, C * D);
  });
}

void matvec_grad_pairs(Batch batch, const Real* grad, const Real* x, Real* out, Index C, Index D) {
  Scratch scratch;
  const Operands operands{batch, nullptr, x, C, D};
  const Index threads = operands.threads();
  expect_output(out, batch.pairs * C);
  const Mixer* mixers = take_mixers(scratch, operands, threads);
  in_parallel(threads, [&](Team team) {
    Mixer mixer = mixers[team.rank];
    for_each_node(batch, operands.nodes(team), [&](const NodeRow& row) {
      mixer.grad_pairs(row, grad + row.node * C * D, nullptr, out);
    });
    team.zero_spare(out, batch.real_pairs(), batch.pairs, C);
  });
}

void matvec_grad_x(Batch batch, const Real* grad, const Real* pairs, Real* out, Index C, Index D) {
  Scratch scratch;
  const Operands operands{batch, pairs, nullptr, C, D};
  const Index threads = operands.threads();
  const NodeGradient gradient(scratch, operands, threads, out);
  const Mixer* mixers = take_mixers(scratch, operands, threads);
  in_parallel(threads, [&](Team team) {
    Mixer mixer = mixers[team.rank];
    const Range nodes = operands.nodes(team);
    for_each_node(batch, nodes,
                  [&](const NodeRow& row) { gradient.add(team, mixer, nodes, row, grad + row.node * C * D); });
  });
  gradient.finish(threads);
}

void aggregate(Batch batch, const Real* pairs, const Real* x, const Real* weight, Real* out, Index C, Index D,
               Index E) {
  Scratch scratch;
  const Operands operands{batch, pairs, x, C, D};
  const double node_cost = C * D * ceil_div(E, LANES);
  const Index threads = operands.threads(node_cost), block_nodes = least(BLOCK_NODES, batch.real_nodes());
  if (is_bound_by_weight(operands, E)) return aggregate_by_weight_rows(scratch, operands, threads, {weight, E}, out, E);
  const Matrix* blocks = per_thread(scratch, threads, [&] { return take_matrix(scratch, block_nodes, C * D); });
  const Mixer* mixers = take_mixers(scratch, operands, threads);
  in_parallel(threads, [&](Team team) {
    Mixer mixer = mixers[team.rank];
    const Matrix mixed = blocks[team.rank];
    for_each_piece(operands.nodes(team, node_cost), BLOCK_NODES, 1, [&](Range block) {
      for_each_node(batch, block, [&](const NodeRow& row) { mixer.mix(row, mixed[row.node - block.begin]); });
      gemm(block.size(), E, C * D, mixed, {weight, E}, {out + block.begin * E, E});
    });
    team.zero_spare(out, batch.real_nodes(), batch.nodes, E);
  });
}

void aggregate_backward(Batch batch, const Real* grad, const Real* added, const Real* pairs, const Real* x,
                        const Real* weight, Real* grad_pairs, Real* grad_x, Real* grad_weight, Index C, Index D,
                        Index E) {
  struct Worker {
    Matrix mixed, grad_weight;
  };
  Scratch scratch;
  const Operands operands{batch, pairs, x, C, D};
  const double node_cost = C * D * ceil_div(E, LANES);
  const Index threads = operands.threads(node_cost), block_nodes = least(BLOCK_NODES, batch.real_nodes());
  const NodeGradient gradient(scratch, operands, threads, grad_x);
  expect_output(grad_pairs, batch.pairs * C), expect_output(grad_weight, C * D * E);
  if (is_bound_by_weight(operands, E))
    return aggregate_backward_by_weight_rows(scratch, operands, threads, {grad, E}, added, {weight, E}, grad_pairs,
                                             gradient, {grad_weight, E}, E);
  const Matrix weight_transposed = take_matrix(scratch, E, C * D);
  Index made = 0;
  const Worker* workers = per_thread(scratch, threads, [&] {
    Real* sum = made++ ? scratch.take<Real>(C * D * E) : grad_weight;
    return Worker{take_matrix(scratch, block_nodes, C * D), {sum, E}};
  });

  const Mixer* mixers = take_mixers(scratch, operands, threads);
  in_parallel(threads, [&](Team team) {
    Mixer mixer = mixers[team.rank];
    const Worker& worker = workers[team.rank];
    const Range part = team.share(C * D, LINE), nodes = operands.nodes(team, node_cost * 2 / 3);
    transpose(part.size(), E, {weight + part.begin * E, E}, weight_transposed.from(0, part.begin));
    if (nodes.size() == 0) fill_zero(worker.grad_weight.data, C * D * E);
    team.wait();
    for_each_piece(nodes, BLOCK_NODES, 1, [&](Range block) {
      const ConstMatrix incoming{grad + block.begin * E, E};
      gemm(block.size(), C * D, E, incoming, weight_transposed, worker.mixed);
      for_each_node(batch, block, [&](const NodeRow& row) {
        Real* mixed = worker.mixed[row.node - block.begin];  // first its gradient, then its value
        mixer.grad_pairs(row, mixed, added, grad_pairs);
        gradient.add(team, mixer, nodes, row, mixed);
        mixer.mix(row, mixed);
      });
      const Matrix so_far = block.begin == nodes.begin ? Matrix{} : worker.grad_weight;
      gemm(C * D, E, block.size(), transposed(worker.mixed), incoming, worker.grad_weight, {so_far});
    });
    team.zero_spare(grad_pairs, batch.real_pairs(), batch.pairs, C);
    team.sum(C * D * E, [&](Index rank) { return workers[rank].grad_weight.data; });
  });
  gradient.finish(threads);
}

}  // namespace g2n2::G2N2_BUILD
