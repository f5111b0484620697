// Pairs times node features. For node i, mixed[c, d] = Σ_j pairs[i, j, c] x[j, d] is one small matrix product.
#include "team.h"

namespace g2n2::G2N2_ISA {
namespace {

struct Mixer {
  const Batch& batch;
  const float *pairs, *x;
  Index C, D;

  double pair_cost() const { return C * ceil_div(D, LANES) + 2.0; }
  Index threads(double node_cost = 0) const {
    return threads_for(batch, batch.real_pairs() * pair_cost() + batch.real_nodes() * (node_cost + 100));
  }
  Range nodes(Team team, double node_cost = 0) const {
    return share_nodes(batch, team, (node_cost + 100) / pair_cost());
  }

  ConstMatrix pairs_of(const NodeRow& row) const { return {pairs + row.first_pair * C, C}; }
  ConstMatrix x_of(const NodeRow& row) const { return {x + row.first_node * D, D}; }

  void mix(const NodeRow& row, float* mixed) const {
    prefetch(1, least(row.size * C, 64 * LINE), pairs_of(row).from(row.size));
    gemm(C, D, row.size, transposed(pairs_of(row)), x_of(row), {mixed, D});
  }

  // `spare` is [D, C].
  void grad_pairs(const NodeRow& row, const float* grad_mixed, Matrix spare, const float* added, float* out) const {
    transpose_padded(C, D, {grad_mixed, D}, spare);
    const Index at = row.first_pair * C, next = least(row.size * C, 64 * LINE);
    prefetch(1, next, {out + at + row.size * C, 0});
    if (added) prefetch(1, next, {added + at + row.size * C, 0});
    gemm(row.size, C, D, x_of(row), spare, {out + at, C}, {{added ? added + at : nullptr, C}});
  }
};

// The gradient of x sums over a graph's nodes. A thread that starts inside a graph sums that graph apart.
class NodeGradient {
 public:
  NodeGradient(Scratch& scratch, const Mixer& mixer, Index threads, float* out) : mixer_(mixer), out_(out) {
    Index largest = 0;
    for (Index graph = 0; graph < mixer.batch.graphs; ++graph) largest = most(largest, mixer.batch.size(graph));
    parts_ = per_thread(scratch, threads, [&] { return Part{scratch.take(largest * mixer.D), {0, 0}}; });
  }

  // Call for each of this thread's `nodes`, in order.
  void add(Team team, Range nodes, const NodeRow& row, const float* grad_mixed) const {
    const Index D = mixer_.D;
    Matrix total{out_ + row.first_node * D, D};
    if (row.first_node < nodes.begin) {
      total.data = parts_[team.rank].sum;
      parts_[team.rank].nodes = {row.first_node, row.first_node + row.size};
    }
    const bool starts = row.node == most(row.first_node, nodes.begin);
    gemm(row.size, D, mixer_.C, mixer_.pairs_of(row), {grad_mixed, D}, total, {starts ? Matrix{} : total});
  }

  // Call once all threads are done.
  void finish(Index threads) const {
    const Index D = mixer_.D;
    for (const Part* part = parts_; part < parts_ + threads; ++part)
      add_to(out_ + part->nodes.begin * D, part->sum, part->nodes.size() * D);
    Team{}.zero_spare(out_, mixer_.batch.real_nodes(), mixer_.batch.nodes, D);
  }

 private:
  struct Part {
    float* sum;
    Range nodes;
  };

  const Mixer& mixer_;
  float* out_;
  Part* parts_;
};

constexpr Index BLOCK_NODES = 48;  // that share one pass over the weight

}  // namespace

void matvec(Batch batch, const float* pairs, const float* x, float* out, Index C, Index D) {
  const Mixer mixer{batch, pairs, x, C, D};
  expect_output(out, batch.nodes * C * D);
  in_parallel(mixer.threads(), [&](Team team) {
    for_each_node(batch, mixer.nodes(team), [&](const NodeRow& row) { mixer.mix(row, out + row.node * C * D); });
    team.zero_spare(out, batch.real_nodes(), batch.nodes, C * D);
  });
}

void matvec_grad_pairs(Batch batch, const float* grad, const float* x, float* out, Index C, Index D) {
  Scratch scratch;
  const Mixer mixer{batch, nullptr, x, C, D};
  const Index threads = mixer.threads();
  const Matrix* spares = per_thread(scratch, threads, [&] { return take_matrix(scratch, D, C); });
  expect_output(out, batch.pairs * C);
  in_parallel(threads, [&](Team team) {
    for_each_node(batch, mixer.nodes(team), [&](const NodeRow& row) {
      mixer.grad_pairs(row, grad + row.node * C * D, spares[team.rank], nullptr, out);
    });
    team.zero_spare(out, batch.real_pairs(), batch.pairs, C);
  });
}

void matvec_grad_x(Batch batch, const float* grad, const float* pairs, float* out, Index C, Index D) {
  Scratch scratch;
  const Mixer mixer{batch, pairs, nullptr, C, D};
  const Index threads = mixer.threads();
  const NodeGradient gradient(scratch, mixer, threads, out);
  in_parallel(threads, [&](Team team) {
    const Range nodes = mixer.nodes(team);
    for_each_node(batch, nodes, [&](const NodeRow& row) { gradient.add(team, nodes, row, grad + row.node * C * D); });
  });
  gradient.finish(threads);
}

void aggregate(Batch batch, const float* pairs, const float* x, const float* weight, float* out, Index C, Index D,
               Index E) {
  Scratch scratch;
  const Mixer mixer{batch, pairs, x, C, D};
  const double node_cost = C * D * ceil_div(E, LANES);
  const Index threads = mixer.threads(node_cost), block_nodes = least(BLOCK_NODES, batch.real_nodes());
  const Matrix* blocks = per_thread(scratch, threads, [&] { return take_matrix(scratch, block_nodes, C * D); });
  in_parallel(threads, [&](Team team) {
    const Matrix mixed = blocks[team.rank];
    for_each_piece(mixer.nodes(team, node_cost), BLOCK_NODES, 1, [&](Range block) {
      for_each_node(batch, block, [&](const NodeRow& row) { mixer.mix(row, mixed[row.node - block.begin]); });
      gemm(block.size(), E, C * D, mixed, {weight, E}, {out + block.begin * E, E});
    });
    team.zero_spare(out, batch.real_nodes(), batch.nodes, E);
  });
}

void aggregate_backward(Batch batch, const float* grad, const float* added, const float* pairs, const float* x,
                        const float* weight, float* grad_pairs, float* grad_x, float* grad_weight, Index C, Index D,
                        Index E) {
  struct Worker {
    Matrix mixed, spare, grad_weight;
  };
  Scratch scratch;
  const Mixer mixer{batch, pairs, x, C, D};
  const double node_cost = C * D * ceil_div(E, LANES);
  const Index threads = mixer.threads(node_cost), block_nodes = least(BLOCK_NODES, batch.real_nodes());
  const NodeGradient gradient(scratch, mixer, threads, grad_x);
  const Matrix weight_transposed = take_matrix(scratch, E, C * D);
  Index made = 0;
  const Worker* workers = per_thread(scratch, threads, [&] {
    float* sum = made++ ? scratch.take(C * D * E) : grad_weight;
    return Worker{take_matrix(scratch, block_nodes, C * D), take_matrix(scratch, D, C), {sum, E}};
  });
  expect_output(grad_pairs, batch.pairs * C), expect_output(grad_weight, C * D * E);

  in_parallel(threads, [&](Team team) {
    const Worker& worker = workers[team.rank];
    const Range part = team.share(C * D, LINE), nodes = mixer.nodes(team, node_cost * 2 / 3);
    transpose(part.size(), E, {weight + part.begin * E, E}, weight_transposed.from(0, part.begin));
    if (nodes.size() == 0) fill_zero(worker.grad_weight.data, C * D * E);
    team.wait();
    for_each_piece(nodes, BLOCK_NODES, 1, [&](Range block) {
      const ConstMatrix incoming{grad + block.begin * E, E};
      gemm(block.size(), C * D, E, incoming, weight_transposed, worker.mixed);
      for_each_node(batch, block, [&](const NodeRow& row) {
        float* mixed = worker.mixed[row.node - block.begin];  // first its gradient, then its value
        mixer.grad_pairs(row, mixed, worker.spare, added, grad_pairs);
        gradient.add(team, nodes, row, mixed);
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

}  // namespace g2n2::G2N2_ISA
