// Triangle multiplication. As in the update, a tile of rows is transposed, so that vectors run along the rows.
//
// The saved buffer has one [3C, rows] block for each group: the two factors and their product.
#include "exponential.h"
#include "product.h"

namespace g2n2::G2N2_BUILD {
namespace {

constexpr Index TILE_ROWS = 128;

struct Tile {
  Index first, offset;  // its first row in the batch, and in its group
  Index count, padded = round_up(count, LANES);
};

// A tile on its way through a LayerNorm.
struct Normed {
  Matrix normal, scaled;  // [C, tile], before and after the scale and the shift
  Real* inverse;          // [tile], 1 / deviation
};

struct Pass {
  Batch batch;
  const Real* pairs;
  TriangleWeights weights;
  Index C;
  bool incoming;
  Real eps;
  Groups groups;
  Index threads = threads_for(batch, groups.cost() * C / LANES);

  Pass(Scratch& scratch, Batch batch, const Real* pairs, TriangleWeights weights, Index C, bool incoming, Real eps)
      : batch(batch), pairs(pairs), weights(weights), C(C), incoming(incoming), eps(eps),
        groups(scratch, batch, 6 * C + 64) {
    groups.plan(scratch, threads);
  }

  Matrix take_tile(Scratch& scratch, Index channels) const { return take_matrix(scratch, channels, TILE_ROWS); }

  Normed take_normed(Scratch& scratch) const {
    return {take_tile(scratch, C), take_tile(scratch, C), scratch.take<Real>(TILE_ROWS)};
  }

  Matrix planes_in(Real* saved, const Group& group) const {
    return {saved + group.rows.begin * 3 * C, group.rows.size()};
  }

  template <class Visit>
  void for_each_tile(const Group& group, Team crew, Visit visit) const {
    for_each_piece(crew.share(group.rows.size(), LINE), TILE_ROWS, LANES,
                   [&](Range piece) { visit(Tile{group.rows.begin + piece.begin, piece.begin, piece.size()}); });
  }

  // Calls visit(channel, first row, lanes) for each vector of a tile.
  template <class Visit>
  G2N2_INLINE static void for_each_vector(Index channels, const Tile& tile, Visit visit) {
    const Index whole = tile.count / LANES * LANES;
    for (Index c = 0; c < channels; ++c) {
      for (Index at = 0; at < whole; at += LANES) visit(c, at, Lanes(LANES));
      if (whole < tile.count) visit(c, whole, Lanes(tile.count - whole));
    }
  }

  // The mean of term(c) over the channels. Four sums take turns, which is faster and rounds less.
  template <class Term>
  G2N2_INLINE Vec mean_of(Term term) const {
    Vec sum[4] = {};
    Index c = 0;
    for (; c + 4 <= C; c += 4) G2N2_UNROLLED(k, 4) sum[k] += term(c + k);
    for (; c < C; ++c) sum[0] += term(c);
    return ((sum[0] + sum[1]) + (sum[2] + sum[3])) / Real(C);
  }

  // From the values in `normed.normal`. A row whose squares could overflow is scaled by a power of two first.
  G2N2_NOINLINE void normalise(const Tile& tile, const Normed normed, const Real* scale, const Real* shift) const {
    constexpr int EXPONENT = std::numeric_limits<Real>::max_exponent;
    const Real huge = std::ldexp(Real(1), EXPONENT - 24), tiny = std::ldexp(Real(1), -EXPONENT * 5 / 8);
    const Index channels = C;
    for (Index at = 0; at < tile.padded; at += LANES) {
      const Matrix values = normed.normal.from(0, at), scaled = normed.scaled.from(0, at);
      const Vec mean = mean_of([&](Index c) { return load(values[c]); });
      const auto variance_at = [&](Vec shrink) {
        return mean_of([&](Index c) {
          const Vec centred = (load(values[c]) - mean) * shrink;
          return centred * centred;
        });
      };
      const Vec variance = variance_at(splat(1));
      Vec inverse = 1 / root(variance + eps);
      int overflows = 0;
      for (int lane = 0; lane < LANES; ++lane) overflows += variance[lane] > huge;
      if (overflows) inverse = variance > huge ? tiny / root(variance_at(splat(tiny))) : inverse;
      store(normed.inverse + at, inverse);
      for (Index c = 0; c < channels; ++c) {
        const Vec normal = (load(values[c]) - mean) * inverse;
        store(values[c], normal), store(scaled[c], normal * scale[c] + shift[c]);
      }
    }
  }

  void load_input(const Tile& tile, const Normed& input) const {
    transpose_padded(tile.count, C, {pairs + tile.first * C, C}, input.normal);
    normalise(tile, input, weights.in_scale, weights.in_shift);
  }

  // The rows of a [P, C] tensor that come after this tile.
  Upcoming after(const Tile& tile, const Real* tensor) const {
    const Index next = tile.first + tile.count;
    return {tensor + next * C, least(TILE_ROWS, batch.real_pairs() - next) * C};
  }

  void map(const Tile& tile, const Real* weight, Index outputs, ConstMatrix in, Matrix out, Upcoming next = {}) const {
    gemm(outputs, tile.padded, C, ConstMatrix{weight, C}, in, out, {{}, next});
  }

  // Fills `mapped` [2C, tile] with the result's values above its gates' logits.
  void map_result(const Tile& tile, ConstMatrix planes, const Normed& input, const Normed& product, Matrix mapped,
                  Upcoming next) const {
    load_input(tile, input);
    map(tile, weights.out_gates, C, input.scaled, mapped.from(C), after(tile, pairs));
    copy_padded(C, tile.count, planes.from(2 * C, tile.offset), product.normal);
    normalise(tile, product, weights.out_scale, weights.out_shift);
    map(tile, weights.out_values, C, product.scaled, mapped, next);
  }
};

struct Forward : Pass {
  using Pass::Pass;

  struct Worker {
    Normed input, product;
    Matrix mapped;  // [4C, tile]
    Real* spare;
  };

  G2N2_NOINLINE static void gate(const Tile tile, Index channels, ConstMatrix mapped, Matrix to) {
    for_each_vector(channels, tile, [&](Index c, Index at, Lanes lanes) {
      lanes.store(to[c] + at, load(mapped[c] + at) * sigmoid(load(mapped[channels + c] + at)).value);
    });
  }

  void run(const Group& group, Team crew, Matrix planes, Real* out, const Worker& worker) const {
    const Matrix mapped = worker.mapped;
    for_each_tile(group, crew, [&](const Tile& tile) {
      load_input(tile, worker.input);
      map(tile, weights.in_values, 2 * C, worker.input.scaled, mapped, after(tile, pairs));
      map(tile, weights.in_gates, 2 * C, worker.input.scaled, mapped.from(2 * C));
      gate(tile, 2 * C, mapped, planes.from(0, tile.offset));
    });
    crew.wait();
    multiply_planes(batch, group, crew, C, planes, planes.from(C), planes.from(2 * C), incoming, !incoming,
                    worker.spare);
    crew.wait();
    for_each_tile(group, crew, [&](const Tile& tile) {
      Real* result = out + tile.first * C;
      map_result(tile, planes, worker.input, worker.product, mapped, {result, tile.count * C});
      gate(tile, C, mapped, mapped);
      transpose(C, tile.count, mapped, {result, C});
    });
  }
};

struct Backward : Pass {
  using Pass::Pass;

  // A thread's sums for the weights' gradients are the rows of one matrix of width C, in units of C rows.
  enum { IN_VALUES = 0, IN_GATES = 2, OUT_GATES = 4, OUT_VALUES = 5, MAPS = 6 };
  enum { IN_SCALE, IN_SHIFT, OUT_SCALE, OUT_SHIFT, NORMS };

  struct Worker {
    Normed input, product;
    Matrix mapped;  // [5C, tile]
    Matrix grad;    // [C, tile]
    Matrix sums;    // [MAPS C, C]
    double* norm_sums;  // [NORMS, C]
    Real* spare;
  };

  // Takes `grad` back through a LayerNorm in place, and adds to the sums for its scale and then its shift.
  G2N2_NOINLINE void through_norm(const Tile& tile, const Normed normed, const Real* scale, Matrix grad,
                                  double* sums) const {
    const Index channels = C, padded = tile.padded;
    for (Index c = 0; c < channels; ++c) {
      Vec for_scale{}, for_shift{};
      for (Index at = 0; at < padded; at += LANES) {
        const Vec value = load(grad[c] + at);
        for_scale += value * load(normed.normal[c] + at), for_shift += value;
        store(grad[c] + at, value * scale[c]);
      }
      double totals[2] = {};
      for (int lane = 0; lane < LANES; ++lane) totals[0] += for_scale[lane], totals[1] += for_shift[lane];
      sums[c] += totals[0], sums[channels + c] += totals[1];
    }
    for (Index at = 0; at < padded; at += LANES) {
      const Matrix values = grad.from(0, at), normal = normed.normal.from(0, at);
      const Vec mean = mean_of([&](Index c) { return load(values[c]); }), inverse = load(normed.inverse + at);
      const Vec along = mean_of([&](Index c) { return load(values[c]) * load(normal[c]); });
      for (Index c = 0; c < channels; ++c) store(values[c], (load(values[c]) - mean - along * load(normal[c])) * inverse);
    }
  }

  // Replaces the logits in the lower half of `mapped` by their gradient, and puts that of the values above them.
  // `forward` holds the values, or if IS_GATED their products with the gates.
  template <bool IS_GATED>
  G2N2_NOINLINE static void through_gate(const Tile tile, Index channels, ConstMatrix grad, ConstMatrix forward,
                                         Matrix mapped) {
    for_each_vector(channels, tile, [&](Index c, Index at, Lanes lanes) {
      const Sigmoid gate = sigmoid(load(mapped[channels + c] + at));
      const Vec given = lanes.load(grad[c] + at), grad_value = given * gate.value;
      const Vec grad_logit = (IS_GATED ? given : grad_value) * lanes.load(forward[c] + at) * gate.complement;
      store(mapped[c] + at, grad_value), store(mapped[channels + c] + at, grad_logit);
    });
  }

  // `maps` is [C, 5C]: the maps of the normalised input, transposed. `grads` is for the gradients of `planes`.
  void run(const Group& group, Team crew, ConstMatrix maps, ConstMatrix planes, Matrix grads, const Real* grad,
           Real* grad_pairs, const Worker& worker) const {
    const Matrix mapped = worker.mapped;
    // Until a tile's gradient is known, its place holds that of the result's logits.
    const auto parked = [&](const Tile& tile) { return Matrix{grad_pairs + tile.first * C, tile.count}; };
    for_each_tile(group, crew, [&](const Tile& tile) {
      map_result(tile, planes, worker.input, worker.product, mapped, {grad + tile.first * C, tile.count * C});
      transpose_padded(tile.count, C, {grad + tile.first * C, C}, worker.grad);
      through_gate<false>(tile, C, worker.grad, mapped, mapped);
      gemm(C, tile.padded, C, transposed({weights.out_values, C}), mapped, worker.grad,
           {{}, {parked(tile).data, tile.count * C}});
      copy(C, tile.count, mapped.from(C), parked(tile));
      add_dots(C, C, tile.padded, mapped, worker.product.scaled, worker.sums.from(OUT_VALUES * C));
      through_norm(tile, worker.product, weights.out_scale, worker.grad, worker.norm_sums + OUT_SCALE * C);
      copy(C, tile.count, worker.grad, grads.from(2 * C, tile.offset));
    });
    crew.wait();
    const ConstMatrix a = planes, b = planes.from(C), of_product = grads.from(2 * C);
    if (incoming) {
      multiply_planes(batch, group, crew, C, b, of_product, grads, false, true, worker.spare);
      multiply_planes(batch, group, crew, C, a, of_product, grads.from(C));
    } else {
      multiply_planes(batch, group, crew, C, of_product, b, grads);
      multiply_planes(batch, group, crew, C, of_product, a, grads.from(C), true);
    }
    crew.wait();
    for_each_tile(group, crew, [&](const Tile& tile) {
      load_input(tile, worker.input);
      map(tile, weights.in_gates, 2 * C, worker.input.scaled, mapped.from(IN_GATES * C),
          {parked(tile).data, tile.count * C});
      through_gate<true>(tile, 2 * C, grads.from(0, tile.offset), planes.from(0, tile.offset), mapped);
      copy_padded(C, tile.count, parked(tile), mapped.from(OUT_GATES * C));
      add_dots(5 * C, C, tile.padded, mapped, worker.input.scaled, worker.sums);
      gemm(C, tile.padded, 5 * C, maps, mapped, worker.grad, {{}, after(tile, pairs)});
      through_norm(tile, worker.input, weights.in_scale, worker.grad, worker.norm_sums + IN_SCALE * C);
      transpose(C, tile.count, worker.grad, {grad_pairs + tile.first * C, C});
    });
  }
};

}  // namespace

void triangle(Batch batch, const Real* pairs, TriangleWeights weights, Real* out, Real* saved, Index C, bool incoming,
              Real eps) {
  Scratch scratch;
  const Forward pass(scratch, batch, pairs, weights, C, incoming, eps);
  const Index spare = incoming ? 0 : product_spare(batch);
  const Forward::Worker* workers = per_thread(scratch, pass.threads, [&] {
    return Forward::Worker{pass.take_normed(scratch), pass.take_normed(scratch), pass.take_tile(scratch, 4 * C),
                           scratch.take<Real>(spare)};
  });
  const Planes unsaved(scratch, pass.groups, pass.threads, saved ? 0 : 3 * C);
  expect_output(out, batch.pairs * C);
  if (saved) expect_output(saved, batch.pairs * 3 * C);

  in_parallel(pass.threads, [&](Team team) {
    pass.groups.for_each(team, [&](const Group& group, Team crew) {
      pass.run(group, crew, saved ? pass.planes_in(saved, group) : unsaved.of(group, team), out, workers[team.rank]);
    });
    team.zero_spare(out, batch.real_pairs(), batch.pairs, C);
    if (saved) team.zero_spare(saved, batch.real_pairs(), batch.pairs, 3 * C);
  });
}

void triangle_backward(Batch batch, const Real* grad, const Real* pairs, TriangleWeights weights, Real* saved,
                       Real* grad_pairs, TriangleWeights grad_weights, Index C, bool incoming, Real eps) {
  using B = Backward;
  Scratch scratch;
  const B pass(scratch, batch, pairs, weights, C, incoming, eps);
  const Index spare = incoming ? product_spare(batch) : 0;
  const B::Worker* workers = per_thread(scratch, pass.threads, [&] {
    const B::Worker worker{pass.take_normed(scratch),          pass.take_normed(scratch),
                           pass.take_tile(scratch, 5 * C),     pass.take_tile(scratch, C),
                           take_matrix(scratch, B::MAPS * C, C), scratch.take<double>(B::NORMS * C),
                           scratch.take<Real>(spare)};
    for (Index k = 0; k < B::NORMS * C; ++k) worker.norm_sums[k] = 0;
    return worker;
  });
  const Matrix maps = take_matrix(scratch, C, 5 * C);
  transpose(2 * C, C, {weights.in_values, C}, maps.from(0, B::IN_VALUES * C));
  transpose(2 * C, C, {weights.in_gates, C}, maps.from(0, B::IN_GATES * C));
  transpose(C, C, {weights.out_gates, C}, maps.from(0, B::OUT_GATES * C));
  const Planes grads(scratch, pass.groups, pass.threads, 3 * C);
  expect_output(grad_pairs, batch.pairs * C);

  in_parallel(pass.threads, [&](Team team) {
    const B::Worker& worker = workers[team.rank];
    const Index sum_size = B::MAPS * C * worker.sums.stride;
    fill_zero(worker.sums.data, sum_size);
    pass.groups.for_each(team, [&](const Group& group, Team crew) {
      pass.run(group, crew, maps, pass.planes_in(saved, group), grads.of(group, team), grad, grad_pairs, worker);
    });
    team.zero_spare(grad_pairs, batch.real_pairs(), batch.pairs, C);
    team.sum(sum_size, [&](Index rank) { return workers[rank].sums.data; });
  });
  const Matrix sums = workers[0].sums;
  copy(2 * C, C, sums.from(B::IN_VALUES * C), {grad_weights.in_values, C});
  copy(2 * C, C, sums.from(B::IN_GATES * C), {grad_weights.in_gates, C});
  copy(C, C, sums.from(B::OUT_GATES * C), {grad_weights.out_gates, C});
  copy(C, C, sums.from(B::OUT_VALUES * C), {grad_weights.out_values, C});
  Real* const of_norms[] = {grad_weights.in_scale, grad_weights.in_shift, grad_weights.out_scale, grad_weights.out_shift};
  for (Index k = 0; k < B::NORMS * C; ++k) {
    double sum = 0;
    for (Index rank = 0; rank < pass.threads; ++rank) sum += workers[rank].norm_sums[k];
    of_norms[k / C][k % C] = sum;
  }
}

}  // namespace g2n2::G2N2_BUILD
