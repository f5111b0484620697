#include <limits>

#include "gelu.h"
#include "update.h"

namespace g2n2::G2N2_BUILD {
namespace {

struct Buffers {
  Matrix joined, projected, hidden, output;  // [·, tile]
  Matrix lifted;                             // [nodes of a tile, H]
};

G2N2_INLINE bool any_zero(Vec values) {
  int count = 0;
  for (int lane = 0; lane < LANES; ++lane) count += values[lane] == 0;
  return count;
}

struct Forward : UpdatePlan {
  const Real* x;
  UpdateWeights weights;
  Saved saved;
  Real* out;
  Real eps;
  Matrix lift_transposed;

  void add_lifted(const Group& group, const Tile& tile, const Buffers& buffers) const {
    const Range nodes = diagonal_nodes(group, tile);
    gemm(nodes.size(), H, D, ConstMatrix{x + nodes.begin * D, D}, lift_transposed, buffers.lifted);
    for (Index i = 0; i < nodes.size(); ++i) {
      const Matrix column = buffers.hidden.from(0, batch.diagonal[nodes.begin + i] - tile.first);
      const Real* lifted = buffers.lifted[i];
      for (Index h = 0, width = H; h < width; ++h) *column[h] += lifted[h];
    }
  }

  // 1 / deviation for a vector of rows whose squares overflow. The values are scaled by a power of two first.
  G2N2_NOINLINE Vec inverse_of_huge_deviation(ConstMatrix values) const {
    const Real shrink = std::ldexp(Real(1), -std::numeric_limits<Real>::max_exponent * 5 / 8);
    Vec squares{};
    for (Index h = 0; h < H; ++h) squares += (load(values[h]) * shrink) * (load(values[h]) * shrink);
    return shrink / root(squares / Real(H));
  }

  // LayerNorm and GELU in place.
  template <int COUNT>
  G2N2_NOINLINE void activate(const Strip<COUNT> strip, Matrix values) const {
    const Index width = H;
    Vec scale[COUNT] = {};
    for (Index band = 0; band < width; band += 32) {  // short sums round less
      Vec squares[COUNT] = {};
      for (Index h = band; h < least(band + 32, width); ++h)
        G2N2_UNROLLED(i, COUNT) squares[i] += load(values[h] + i * LANES) * load(values[h] + i * LANES);
      G2N2_UNROLLED(i, COUNT) scale[i] += squares[i];
    }
    Real* kept = saved.keep ? saved.hidden : nullptr;
    G2N2_UNROLLED(i, COUNT) {
      scale[i] = 1 / root(scale[i] / Real(width) + eps);
      if (any_zero(scale[i]))
        scale[i] = scale[i] == 0 ? inverse_of_huge_deviation(values.from(0, i * LANES)) : scale[i];
      if (kept) strip.write(saved.statistics + strip.place(i, 0, 1), i, scale[i]);
    }

    const Real *norm_scale = weights.norm_scale, *norm_shift = weights.norm_shift;
    for (Index h = 0; h < width; ++h) {
      const Real gain = norm_scale[h], shift = norm_shift[h];
      Vec inputs[COUNT];
      Gelu activations[COUNT];
      G2N2_UNROLLED(i, COUNT) {
        const Vec normal = load(values[h] + i * LANES) * scale[i];
        if (kept) strip.write(kept + strip.place(i, h, width), i, normal);
        inputs[i] = normal * gain + shift;
      }
      if (kept) strip.fetch_next(kept, h, width);
      gelu(inputs, activations);
      G2N2_UNROLLED(i, COUNT) store(values[h] + i * LANES, activations[i].value);
    }
  }

  void run_tile(const Group& group, const Tile& tile, ConstMatrix product_planes, const Buffers& buffers) const {
    join(tile, product_planes, buffers.projected, buffers.joined);
    gemm(H, tile.padded, joined, hidden, buffers.joined, buffers.hidden);
    if (shape.has_lift) add_lifted(group, tile, buffers);
    for_each_strip(tile, [&](auto strip) { activate(strip, buffers.hidden.from(0, strip.offset)); });
    Real* result = out + tile.first * O;
    gemm(O, tile.padded, H, ConstMatrix{weights.output, H}, buffers.hidden, buffers.output,
         {{}, {result, tile.count * O}});
    transpose(O, tile.count, buffers.output, {result, O});
  }

  void run_group(const Group& group, Team crew, Matrix planes, const Buffers& buffers) const {
    Matrix product_planes;
    if (shape.has_product) {
      for_each_tile(group, crew, [&](const Tile& tile) {
        load_rows(tile, buffers.joined);
        gemm(2 * C, tile.padded, C, product, buffers.joined, planes.from(0, tile.offset),
             {{}, after(tile, rows.data, C)});
      });
      crew.wait();
      product_planes = saved.keep ? saved_product(saved, group) : planes.from(2 * C);
      multiply_planes(batch, group, crew, C, planes, planes.from(C), product_planes);
      crew.wait();
    }
    for_each_tile(group, crew, [&](const Tile& tile) { run_tile(group, tile, product_planes, buffers); });
  }
};

}  // namespace

void update(Batch batch, UpdateShape shape, const Real* rows, const Real* x, UpdateWeights weights, Real* kept,
            Real* out, Real eps) {
  Scratch scratch;
  const Saved saved(kept, batch, shape);
  Forward pass{{scratch, batch, shape, rows, weights}, x, weights, saved, out, eps, {}};
  const Index C = pass.C, H = pass.H, O = pass.O, real = pass.real_rows, allocated = pass.allocated_rows;
  if (shape.has_lift) pass.lift_transposed = take_transposed(scratch, H, pass.D, pass.lift);
  const Buffers* buffers = per_thread(scratch, pass.threads, [&] {
    const Matrix joined = pass.take_tile(scratch, most(pass.joined, O)),
                 hidden = pass.take_tile(scratch, most(H, 2 * C));
    return Buffers{joined, hidden, hidden, joined, take_matrix(scratch, shape.has_lift * pass.tile_rows, H)};
  });
  const Planes planes(scratch, pass.groups, pass.threads, shape.has_product * (saved.keep ? 2 : 3) * C);
  expect_output(out, allocated * O);
  if (kept) expect_output(kept, allocated * shape.saved_width());

  in_parallel(pass.threads, [&](Team team) {
    pass.groups.for_each(team, [&](const Group& group, Team crew) {
      pass.run_group(group, crew, planes.of(group, team), buffers[team.rank]);
    });
    team.zero_spare(out, real, allocated, O);
    if (!saved.keep) return;
    team.zero_spare(saved.hidden, real, aligned_rows(allocated), H);
    team.zero_spare(saved.statistics, real, aligned_rows(allocated), 1);
    if (shape.has_product) team.zero_spare(saved.product, real, aligned_rows(allocated), C);
  });
}

}  // namespace g2n2::G2N2_BUILD
