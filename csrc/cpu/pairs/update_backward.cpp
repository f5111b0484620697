#include "gelu.h"
#include "update.h"

namespace g2n2::G2N2_BUILD {
namespace {

// One thread's sums of weight gradients, in one block.
struct Sums {
  Matrix hidden, lift, hadamard, product;  // shaped like the plan's
  Matrix output;                           // [H, O]
  Matrix norm;                             // [H, 2 LANES]: the scale's and the shift's, lane by lane
  Real* block;
  Index size = 0;

  Sums(Scratch& scratch, const UpdatePlan& plan) {
    const Index C = plan.C, H = plan.H;
    const struct {
      Matrix& matrix;
      Index rows, columns;
    } parts[] = {{hidden, H, plan.joined},
                 {lift, plan.shape.has_lift * H, plan.D},
                 {hadamard, plan.shape.has_hadamard * 2 * C, C},
                 {product, plan.shape.has_product * 2 * C, C},
                 {output, H, plan.O},
                 {norm, H, 2 * LANES}};
    for (const auto& part : parts) size += part.rows * round_up(part.columns, LANES);
    Real* next = block = scratch.take<Real>(size);
    for (const auto& part : parts) {
      part.matrix = {next, round_up(part.columns, LANES)};
      next = part.matrix[part.rows];
    }
  }
};

struct Worker {
  Matrix joined, projected, activated, grad_hidden;  // [·, tile]
  Matrix by_rows;                                    // [tile, ·]
  Real* spare;
  Sums sums;
};

// Whether a weight gradient is summed with vectors along its columns. If they would be too empty, they run along the
// tile.
constexpr bool fills_vectors(Index width) { return width >= LANES && 5 * width >= 4 * round_up(width, LANES); }

struct Backward : UpdatePlan {
  const Real *grad, *x;
  UpdateWeights weights;
  Saved saved;
  Real *grad_rows, *grad_x;
  Matrix output_transposed, hidden_transposed, hadamard_transposed, product_transposed;

  // total[m, n] += left[m, tile] right[n, tile]ᵀ. `right_rows` is rightᵀ, where that exists already.
  static void add_gradient(Matrix total, Index m, Index n, const Tile& tile, ConstMatrix left, ConstMatrix right,
                           ConstMatrix right_rows, const Worker& worker, Upcoming upcoming = {}) {
    if (!fills_vectors(n)) return add_dots(m, n, tile.padded, left, right, total);
    if (!right_rows.data || n % LANES) {
      const Matrix aligned{worker.by_rows.data, spread_stride(n)};
      transpose_padded(n, tile.count, right, aligned);
      right_rows = aligned;
    }
    gemm(m, round_up(n, LANES), tile.count, left, right_rows, total, {total, upcoming});
  }

  // Takes a strip's gradient back through GELU and LayerNorm, and recomputes the GELU's values.
  template <int COUNT>
  G2N2_NOINLINE void activate_backward(const Strip<COUNT> strip, Matrix gradient, Matrix activated,
                                       Matrix norm_sums) const {
    const Index width = H;
    const Real *kept = saved.hidden, *norm_scale = weights.norm_scale, *norm_shift = weights.norm_shift;
    const auto normal = [&](int i, Index h) { return strip.read(kept + strip.place(i, h, width), i); };
    Vec overlap[COUNT] = {};
    for (Index h = 0; h < width; ++h) {
      const Real gain = norm_scale[h], shift = norm_shift[h];
      Vec inputs[COUNT], for_scale = load(norm_sums[h]), for_shift = load(norm_sums[h] + LANES);
      Gelu activations[COUNT];
      G2N2_UNROLLED(i, COUNT) inputs[i] = normal(i, h) * gain + shift;
      strip.fetch_next(kept, h, width);
      gelu(inputs, activations);
      G2N2_UNROLLED(i, COUNT) {
        const Vec grad_shift = load(gradient[h] + i * LANES) * activations[i].slope, part = grad_shift * normal(i, h);
        store(activated[h] + i * LANES, activations[i].value);
        store(gradient[h] + i * LANES, grad_shift * gain);
        for_scale += part, for_shift += grad_shift, overlap[i] += part * gain;
      }
      store(norm_sums[h], for_scale), store(norm_sums[h] + LANES, for_shift);
    }
    Vec scale[COUNT];
    G2N2_UNROLLED(i, COUNT) {
      overlap[i] /= Real(width);
      scale[i] = strip.read(saved.statistics + strip.place(i, 0, 1), i);
    }
    for (Index h = width - 1; h >= 0; --h)  // the last rows are still in L1
      G2N2_UNROLLED(i, COUNT)
        store(gradient[h] + i * LANES, (load(gradient[h] + i * LANES) - overlap[i] * normal(i, h)) * scale[i]);
  }

  void lift_backward(const Group& group, const Tile& tile, const Worker& worker) const {
    const Range nodes = diagonal_nodes(group, tile);
    if (nodes.size() == 0) return;
    for (Index i = 0; i < nodes.size(); ++i) {
      const Matrix column = worker.grad_hidden.from(0, batch.diagonal[nodes.begin + i] - tile.first);
      Real* lifted = worker.by_rows[i];
      for (Index h = 0, width = H; h < width; ++h) lifted[h] = *column[h];
    }
    gemm(nodes.size(), D, H, worker.by_rows, lift, {grad_x + nodes.begin * D, D});
    gemm(H, D, nodes.size(), transposed(worker.by_rows), {x + nodes.begin * D, D}, worker.sums.lift,
         {worker.sums.lift});
  }

  // Until the product's part is known, a tile's gradient waits in its own rows of grad_rows, still transposed.
  Matrix waiting(const Tile& tile) const { return {grad_rows + tile.first * C, tile.count}; }

  // Everything but the product, for which it fills `planes` with both factors and the gradient.
  void run_tile(const Group& group, const Tile& tile, Matrix planes, const Worker& worker) const {
    const Sums& sums = worker.sums;
    const ConstMatrix incoming{grad + tile.first * O, O}, input = rows.from(tile.first);
    const Matrix grad_output = worker.joined, grad_hidden = worker.grad_hidden;
    transpose_padded(tile.count, O, incoming, grad_output);
    gemm(H, tile.padded, O, output_transposed, grad_output, grad_hidden);
    for_each_strip(tile, [&](auto strip) {
      activate_backward(strip, grad_hidden.from(0, strip.offset), worker.activated.from(0, strip.offset), sums.norm);
    });
    add_gradient(sums.output, H, O, tile, worker.activated, grad_output, incoming, worker);
    if (shape.has_lift) lift_backward(group, tile, worker);

    join(tile, shape.has_product ? saved_product(saved, group) : Matrix{}, worker.projected, worker.joined);
    if (shape.has_product) gemm(2 * C, tile.padded, C, product, worker.joined, planes.from(0, tile.offset));
    add_gradient(sums.hidden, H, joined, tile, grad_hidden, worker.joined, joined == C ? input : ConstMatrix{}, worker,
                 after(tile, grad, O));

    const Matrix grad_direct = worker.activated;
    gemm(direct, tile.padded, H, hidden_transposed, grad_hidden, grad_direct);
    if (shape.has_product) {
      gemm(C, tile.padded, H, hidden_transposed.from(direct), grad_hidden, planes.from(2 * C, tile.offset),
           {{}, {waiting(tile).data, tile.count * C}});
    }
    if (shape.has_hadamard) {
      const Matrix projected = worker.projected;
      for (Index c = 0; c < C; ++c) {
        for (Index r = 0; r < tile.padded; r += LANES) {
          const Vec term = load(grad_direct[C + c] + r), left = load(projected[c] + r);
          store(projected[c] + r, term * load(projected[C + c] + r));
          store(projected[C + c] + r, term * left);
        }
      }
      gemm(C, tile.padded, 2 * C, hadamard_transposed, projected, grad_direct, {grad_direct});
      add_gradient(sums.hadamard, 2 * C, C, tile, projected, worker.joined, input, worker);
    }
    if (shape.has_product)
      copy(C, tile.count, grad_direct, waiting(tile));
    else
      transpose(C, tile.count, grad_direct, {grad_rows + tile.first * C, C});
  }

  // Adds what reaches the rows through the product's factors.
  void finish_tile(const Tile& tile, ConstMatrix planes, const Worker& worker) const {
    const ConstMatrix grad_factors = planes.from(0, tile.offset);
    prefetch(2 * C, tile_rows, grad_factors.from(0, tile.count));
    gemm(C, tile.count, 2 * C, product_transposed, grad_factors, worker.activated,
         {waiting(tile), after(tile, grad_rows, C)});
    transpose(C, tile.count, worker.activated, {grad_rows + tile.first * C, C});
    if (C % LANES) load_rows(tile, worker.joined);
    add_gradient(worker.sums.product, 2 * C, C, tile, grad_factors, worker.joined, rows.from(tile.first), worker,
                 after(tile, rows.data, C));
  }

  void run_group(const Group& group, Team crew, Matrix planes, const Worker& worker) const {
    for_each_tile(group, crew, [&](const Tile& tile) { run_tile(group, tile, planes, worker); });
    if (!shape.has_product) return;
    crew.wait();
    multiply_planes_backward(batch, group, crew, C, planes.from(2 * C), planes, planes.from(C), worker.spare);
    crew.wait();
    for_each_tile(group, crew, [&](const Tile& tile) { finish_tile(tile, planes, worker); });
  }

  // From the gradients of the plan's weights to those of the caller's.
  void write_gradients(Scratch& scratch, const Sums& sums, const UpdateWeights& out) const {
    const Index F = shape.lifted;
    const Matrix grad_hidden{out.hidden, joined + F};
    copy(H, direct, sums.hidden, grad_hidden);
    copy(H, joined - direct, sums.hidden.from(0, direct), grad_hidden.from(0, direct + F));
    if (shape.has_lift) {
      gemm(H, F, D, sums.lift, take_transposed(scratch, F, D, {weights.lift, D}), grad_hidden.from(0, direct));
      gemm(F, D, H, transposed(hidden_lift), sums.lift, {out.lift, D});
    }
    center_columns(H, joined + F, grad_hidden);
    transpose(H, O, sums.output, {out.output, H});
    for (Index h = 0; h < H; ++h) {
      double scale = 0, shift = 0;
      for (int lane = 0; lane < LANES; ++lane) scale += sums.norm[h][lane], shift += sums.norm[h][LANES + lane];
      out.norm_scale[h] = scale, out.norm_shift[h] = shift;
    }
    const auto unstack = [&](Matrix both, Real* upper, Real* lower) {
      copy(C, C, both, {upper, C});
      copy(C, C, both.from(C), {lower, C});
    };
    if (shape.has_hadamard) unstack(sums.hadamard, out.hadamard_left, out.hadamard_right);
    if (shape.has_product) unstack(sums.product, out.product_left, out.product_right);
  }
};

}  // namespace

void update_backward(Batch batch, UpdateShape shape, const Real* grad, const Real* rows, const Real* x,
                     UpdateWeights weights, Real* kept, Real* grad_rows, Real* grad_x, UpdateWeights grad_weights) {
  Scratch scratch;
  const Saved saved(kept, batch, shape);
  Backward pass{{scratch, batch, shape, rows, weights}, grad, x, weights, saved, grad_rows, grad_x, {}, {}, {}, {}};
  const Index C = pass.C, H = pass.H, O = pass.O;
  pass.output_transposed = take_transposed(scratch, O, H, {weights.output, H});
  pass.hidden_transposed = take_transposed(scratch, H, pass.joined, pass.hidden);
  if (shape.has_hadamard) pass.hadamard_transposed = take_transposed(scratch, 2 * C, C, pass.hadamard);
  if (shape.has_product) pass.product_transposed = take_transposed(scratch, 2 * C, C, pass.product);
  const Index spare = shape.has_product ? product_spare(batch) : 0;
  const Worker* workers = per_thread(scratch, pass.threads, [&] {
    return Worker{pass.take_tile(scratch, most(pass.joined, O)),
                  pass.take_tile(scratch, shape.has_hadamard * 2 * C),
                  pass.take_tile(scratch, most(H, pass.direct)),
                  pass.take_tile(scratch, H),
                  take_matrix(scratch, pass.tile_rows, most(most(H, O), pass.joined)),
                  scratch.take<Real>(spare),
                  Sums(scratch, pass)};
  });
  const Planes planes(scratch, pass.groups, pass.threads, shape.has_product * 3 * C);
  expect_output(grad_rows, pass.allocated_rows * C);

  in_parallel(pass.threads, [&](Team team) {
    const Worker& worker = workers[team.rank];
    fill_zero(worker.sums.block, worker.sums.size);
    pass.groups.for_each(
        team, [&](const Group& group, Team crew) { pass.run_group(group, crew, planes.of(group, team), worker); });
    team.zero_spare(grad_rows, pass.real_rows, pass.allocated_rows, C);
    if (shape.has_lift) team.zero_spare(grad_x, batch.real_nodes(), batch.nodes, pass.D);
    team.sum(worker.sums.size, [&](Index rank) { return workers[rank].sums.block; });
  });
  pass.write_gradients(scratch, workers[0].sums, grad_weights);
}

}  // namespace g2n2::G2N2_BUILD
