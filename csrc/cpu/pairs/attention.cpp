// Pair attention. A slab is one head of one graph, and one vector's worth of one index; slabs share no results.
//
// Forward, vectors run along j, and backward along l. Then neither pass adds lanes together, and the backward pass
// finds all four gradients at once. Both add a score's terms in one order, so they see the same scores to the bit.
#include "exponential.h"
#include "team.h"

namespace g2n2::G2N2_BUILD {
namespace {

// A weight's draw is the product of a key of the pair (i, l) and one of (l, j). See backends/dropout.py.
struct Dropout {
  std::uint32_t seed = 0, threshold;
  Real gain;
  Index heads;
  bool is_on;

  Dropout(const AttentionShape& shape, const Real* bytes)
      : threshold(shape.threshold), gain(shape.gain), heads(shape.heads), is_on(bytes) {
    for (int k = 0; is_on && k < 4; ++k) seed |= std::uint32_t(std::llrint(std::trunc(bytes[k])) & 255) << 8 * k;
  }

  Unsigned key(Index row, Index head, bool is_second) const {
    std::uint32_t x = std::uint32_t((row * heads + head) * 2 + is_second) * 0x9E3779B1u + seed;
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return (x ^ x >> 16) | 1;
  }

  Bits keys(Index first_row, Index step, Index head, bool is_second) const {
    Bits found;
    for (int lane = 0; lane < LANES; ++lane) found[lane] = key(first_row + lane * step, head, is_second);
    return found;
  }

  G2N2_INLINE Vec factor(Bits draws) const { return (draws & 0xFFFFFFFFu) < threshold ? Vec{} : splat(gain); }
};

struct Slab {
  Index n, first_pair, head;
  Range lanes;
};

struct Pass {
  Batch batch;
  AttentionInputs inputs;
  Dropout dropout;
  Index C, heads, depth = C / heads, rows = batch.real_pairs(), largest = largest_size(batch);
  Real scale = 1 / std::sqrt(double(depth)), scale_for_exp2 = LOG2_E / std::sqrt(double(depth));
  double cost = total_cost();
  Index threads = threads_for(batch, cost * (4 * depth + 16));

  double total_cost() const {
    double total = 0;
    for (Index graph = 0; graph < batch.graphs; ++graph) {
      const Index n = batch.size(graph);
      total += heads * ceil_div(n, LANES) * slab_cost(n);
    }
    return total;
  }

  static double slab_cost(Index n) { return n * (n + 8.0); }

  template <class Visit>
  void for_each_slab(Team team, Visit visit) const {
    double before = 0;
    for (Index graph = 0; graph < batch.graphs; ++graph) {
      const Index n = batch.size(graph);
      for (Index first = 0; first < n; first += LANES)
        for (Index head = 0; head < heads; ++head, before += slab_cost(n))
          if (least((before + slab_cost(n) / 2) * team.size / cost, team.size - 1) == team.rank)
            visit(Slab{n, batch.pair_ptr[graph], head, {first, least(first + LANES, n)}});
    }
  }

  // A slab's part of line `line` of an n×n matrix, with a lane in each row. Lines are rows, or else columns.
  Matrix part(Real* tensor, const Slab& slab, Index line, bool of_columns) const {
    const Index line_step = of_columns ? 1 : slab.n, lane_step = of_columns ? slab.n : 1;
    const Index row = slab.first_pair + line * line_step + slab.lanes.begin * lane_step;
    return {tensor + row * C + slab.head * depth, lane_step * C};
  }

  // The same, and fetches a later line's part: a part's rows lie too far apart for the processor to foresee them.
  Matrix part_in_order(Real* tensor, const Slab& slab, Index line, bool of_columns) const {
    if (line + 2 < slab.n) prefetch(slab.lanes.size(), depth, part(tensor, slab, line + 2, of_columns));
    return part(tensor, slab, line, of_columns);
  }

  void to_vectors(const Slab& slab, ConstMatrix from, Vec* to, Index step) const {
    transpose_padded(slab.lanes.size(), depth, from, {reinterpret_cast<Real*>(to), step * LANES});
  }

  void from_vectors(const Slab& slab, const Vec* from, Index step, Matrix to) const {
    transpose(depth, slab.lanes.size(), {reinterpret_cast<const Real*>(from), step * LANES}, to);
  }

  // Calls visit(row, head, place) for this thread's rows. Places go head by head, so that a slab reads them in order.
  template <class Visit>
  void for_each_head_of_a_row(Team team, Visit visit) const {
    for_each_piece(team.share(rows), 32, 1, [&](Range piece) {
      for (Index head = 0; head < heads; ++head)
        for (Index row = piece.begin; row < piece.end; ++row) visit(row, head, head * rows + row);
    });
  }
};

struct Forward : Pass {
  static constexpr int ROWS = 4, CHANNELS = REGISTERS / 8;  // of a block of the result

  Real *out, *saved;  // `saved` is [heads, rows, 2]: the largest score, and 1 / the sum of the exponentials
  Real *queries, *lefts;  // [heads, rows, depth]

  struct Worker {
    Vec *keys, *rights;  // [n, depth]
    Vec *weights;        // [n, ROWS]
    Vec *results;        // [depth, ROWS]
    Bits* dropout_keys;  // [n]
  };

  G2N2_NOINLINE void run_rows(const Slab& slab, Index first, const Worker& worker) const {
    const Index n = slab.n, d = depth, start = slab.head * rows + slab.first_pair;
    Index line[ROWS];  // past the edge, the last row repeats
    Vec top[ROWS], total[ROWS] = {};
    G2N2_UNROLLED(r, ROWS) line[r] = least(first + r, n - 1) * n, top[r] = splat(std::numeric_limits<Real>::lowest());
    Vec* const weights = worker.weights;

    for (Index l = 0; l < n; ++l) {
      const Real* query = queries + (start + l) * d;
      const Vec* key = worker.keys + l * d;
      Vec score[ROWS] = {};
      for (Index c = 0; c < d; ++c) G2N2_UNROLLED(r, ROWS) score[r] += query[line[r] * d + c] * key[c];
      G2N2_UNROLLED(r, ROWS) weights[l * ROWS + r] = score[r], top[r] = at_least(score[r], top[r]);
    }
    const Real sharpness = scale_for_exp2;
    for (Index band = 0; band < n; band += BAND) {
      Vec sum[ROWS] = {};
      for (Index l = band; l < least(band + BAND, n); ++l)
        G2N2_UNROLLED(r, ROWS)
          sum[r] += weights[l * ROWS + r] = exp2_or_zero((weights[l * ROWS + r] - top[r]) * sharpness);
      G2N2_UNROLLED(r, ROWS) total[r] += sum[r];
    }
    for (Index l = 0; dropout.is_on && l < n; ++l)
      G2N2_UNROLLED(r, ROWS) {
        const Unsigned key = dropout.key(slab.first_pair + line[r] + l, slab.head, false);
        weights[l * ROWS + r] *= dropout.factor(key * worker.dropout_keys[l]);
      }
    Vec inverse[ROWS];
    G2N2_UNROLLED(r, ROWS) inverse[r] = 1 / total[r];

    Index c = 0;
    for (; c + CHANNELS <= d; c += CHANNELS) mix<CHANNELS>(n, lefts + start * d, line, c, inverse, worker);
    for (; c < d; ++c) mix<1>(n, lefts + start * d, line, c, inverse, worker);
    for (int r = 0; r < least(ROWS, n - first); ++r) {
      from_vectors(slab, worker.results + r, ROWS, part_in_order(out, slab, first + r, false));
      if (!saved) continue;
      Real* kept = saved + 2 * (start + line[r] + slab.lanes.begin);
      for (int lane = 0; lane < slab.lanes.size(); ++lane)
        kept[2 * lane] = top[r][lane], kept[2 * lane + 1] = inverse[r][lane];
    }
  }

  template <int COUNT>
  G2N2_NOINLINE void mix(Index n, const Real* left, const Index (&line)[ROWS], Index first, const Vec (&inverse)[ROWS],
                         const Worker& worker) const {
    const Index d = depth;
    Vec* results = worker.results + first * ROWS;
    for (Index band = 0; band < n; band += BAND) {
      Vec sum[COUNT][ROWS] = {};
      for (Index l = band; l < least(band + BAND, n); ++l) {
        const Vec* right = worker.rights + l * d + first;
        G2N2_UNROLLED(r, ROWS) {
          const Vec weight = worker.weights[l * ROWS + r];
          G2N2_UNROLLED(c, COUNT) sum[c][r] += (weight * left[(line[r] + l) * d + first + c]) * right[c];
        }
      }
      G2N2_UNROLLED(c, COUNT)
        G2N2_UNROLLED(r, ROWS) results[c * ROWS + r] = sum[c][r] * inverse[r] + (band ? results[c * ROWS + r] : Vec{});
    }
  }

  void run(const Slab& slab, const Worker& worker) const {
    for (Index l = 0; l < slab.n; ++l) {
      to_vectors(slab, part_in_order(inputs.key, slab, l, false), worker.keys + l * depth, 1);
      to_vectors(slab, part_in_order(inputs.right, slab, l, false), worker.rights + l * depth, 1);
      if (dropout.is_on)
        worker.dropout_keys[l] = dropout.keys(slab.first_pair + l * slab.n + slab.lanes.begin, 1, slab.head, true);
    }
    for (Index first = 0; first < slab.n; first += ROWS) run_rows(slab, first, worker);
  }

  static constexpr Index BAND = 64;  // short sums round less
};

struct Backward : Pass {
  static constexpr int ROWS = REGISTERS / 8, COLUMNS = 2;  // of a block of (i, j)
  // What a slab holds for each line and channel. A row i has the query and left, and a column j the key and right.
  enum { SCORED, MIXED, GRAD_SCORED, GRAD_MIXED, PARTS };
  // What follows the gradient's channels in `incoming`. EXPECTED is the mean of the weights' gradients over l.
  enum { TOP, INVERSE, EXPECTED, EXTRAS };

  AttentionInputs grads;
  Real* incoming;  // [heads, rows, depth + EXTRAS]

  struct Side {
    Vec* vectors;  // for each line, [depth, PARTS]
    Bits* dropout_keys;
  };
  struct Worker {
    Side rows, columns;
  };

  // In vectors. The spare one keeps a block's lines from sharing their low address bits, which stalls loads.
  Index line_size() const { return depth * PARTS + 1; }

  template <int I, int J>
  G2N2_INLINE void run_block(const Slab& slab, Index i, Index j, const Worker& worker) const {
    const Index d = depth, width = d + EXTRAS, line = line_size(), down = slab.n * width;
    const Real* grad = incoming + (slab.head * rows + slab.first_pair + i * slab.n + j) * width;
    Vec *const of_rows = worker.rows.vectors + i * line, *const of_columns = worker.columns.vectors + j * line;
    Vec score[I][J] = {}, slope[I][J] = {};
    for (Index c = 0; c < d; ++c) {
      const Vec *row = of_rows + c * PARTS, *column = of_columns + c * PARTS;
      G2N2_UNROLLED(r, I)
        G2N2_UNROLLED(s, J) {
          score[r][s] += row[r * line + SCORED] * column[s * line + SCORED];
          slope[r][s] += (grad[r * down + s * width + c] * row[r * line + MIXED]) * column[s * line + MIXED];
        }
    }
    Vec weight[I][J], grad_score[I][J];
    G2N2_UNROLLED(r, I)
      G2N2_UNROLLED(s, J) {
        const Real* extras = grad + r * down + s * width + d;
        const Vec share = exp2_or_zero(at_most((score[r][s] - extras[TOP]) * scale_for_exp2, Vec{})) * extras[INVERSE];
        weight[r][s] = share;
        if (dropout.is_on) {
          const Vec factor = dropout.factor(worker.rows.dropout_keys[i + r] * worker.columns.dropout_keys[j + s]);
          weight[r][s] *= factor, slope[r][s] *= factor;
        }
        grad_score[r][s] = (share * scale) * (slope[r][s] - extras[EXPECTED]);
      }
    for (Index c = 0; c < d; ++c) {
      Vec *row = of_rows + c * PARTS, *column = of_columns + c * PARTS;
      Vec key[J], right[J], grad_key[J] = {}, grad_right[J] = {};
      G2N2_UNROLLED(s, J) key[s] = column[s * line + SCORED], right[s] = column[s * line + MIXED];
      G2N2_UNROLLED(r, I) {
        const Vec query = row[r * line + SCORED], left = row[r * line + MIXED];
        Vec grad_query = row[r * line + GRAD_SCORED], grad_left = row[r * line + GRAD_MIXED];
        G2N2_UNROLLED(s, J) {
          const Vec weighted = weight[r][s] * grad[r * down + s * width + c];
          grad_query += grad_score[r][s] * key[s], grad_key[s] += grad_score[r][s] * query;
          grad_left += weighted * right[s], grad_right[s] += weighted * left;
        }
        row[r * line + GRAD_SCORED] = grad_query, row[r * line + GRAD_MIXED] = grad_left;
      }
      G2N2_UNROLLED(s, J) column[s * line + GRAD_SCORED] += grad_key[s], column[s * line + GRAD_MIXED] += grad_right[s];
    }
  }

  template <int I>
  G2N2_NOINLINE void run_rows(const Slab& slab, Index i, const Worker& worker) const {
    Index j = 0;
    for (; j + COLUMNS <= slab.n; j += COLUMNS) run_block<I, COLUMNS>(slab, i, j, worker);
    for (; j < slab.n; ++j) run_block<I, 1>(slab, i, j, worker);
  }

  void load_side(const Slab& slab, Real* scored, Real* mixed, bool of_columns, Side side) const {
    for (Index line = 0; line < slab.n; ++line) {
      Vec* vectors = side.vectors + line * line_size();
      to_vectors(slab, part_in_order(scored, slab, line, of_columns), vectors + SCORED, PARTS);
      to_vectors(slab, part_in_order(mixed, slab, line, of_columns), vectors + MIXED, PARTS);
      for (Index c = 0; c < depth; ++c) vectors[c * PARTS + GRAD_SCORED] = vectors[c * PARTS + GRAD_MIXED] = Vec{};
      if (!dropout.is_on) continue;
      const Index first = of_columns ? slab.lanes.begin * slab.n + line : line * slab.n + slab.lanes.begin;
      side.dropout_keys[line] = dropout.keys(slab.first_pair + first, of_columns ? slab.n : 1, slab.head, of_columns);
    }
  }

  void store_side(const Slab& slab, Real* scored, Real* mixed, bool of_columns, Side side) const {
    for (Index line = 0; line < slab.n; ++line) {
      const Vec* vectors = side.vectors + line * line_size();
      from_vectors(slab, vectors + GRAD_SCORED, PARTS, part_in_order(scored, slab, line, of_columns));
      from_vectors(slab, vectors + GRAD_MIXED, PARTS, part_in_order(mixed, slab, line, of_columns));
    }
  }

  void run(const Slab& slab, const Worker& worker) const {
    load_side(slab, inputs.query, inputs.left, false, worker.rows);
    load_side(slab, inputs.key, inputs.right, true, worker.columns);
    Index i = 0;
    for (; i + ROWS <= slab.n; i += ROWS) run_rows<ROWS>(slab, i, worker);
    for (; i < slab.n; ++i) run_rows<1>(slab, i, worker);
    store_side(slab, grads.query, grads.left, false, worker.rows);
    store_side(slab, grads.key, grads.right, true, worker.columns);
  }
};

}  // namespace

void attention(Batch batch, AttentionShape shape, AttentionInputs inputs, const Real* seed, Real* out, Real* saved) {
  Scratch scratch;
  const Index C = shape.channels, rows = batch.real_pairs();
  Real *queries = scratch.take<Real>(rows * C), *lefts = scratch.take<Real>(rows * C);
  const Forward pass{{batch, inputs, {shape, seed}, C, shape.heads}, out, saved, queries, lefts};
  const Index d = pass.depth, n = pass.largest;
  const Forward::Worker* workers = per_thread(scratch, pass.threads, [&] {
    return Forward::Worker{scratch.take<Vec>(n * d), scratch.take<Vec>(n * d), scratch.take<Vec>(n * Forward::ROWS),
                           scratch.take<Vec>(d * Forward::ROWS), scratch.take<Bits>(n)};
  });
  expect_output(out, batch.pairs * C);

  in_parallel(pass.threads, [&](Team team) {
    pass.for_each_head_of_a_row(team, [&](Index row, Index head, Index place) {
      copy(1, d, {inputs.query + row * C + head * d, 0}, {queries + place * d});
      copy(1, d, {inputs.left + row * C + head * d, 0}, {lefts + place * d});
    });
    team.wait();
    pass.for_each_slab(team, [&](const Slab& slab) { pass.run(slab, workers[team.rank]); });
    team.zero_spare(out, rows, batch.pairs, C);
    if (saved) team.zero_spare(saved, rows, batch.pairs, 2 * shape.heads);
  });
}

void attention_backward(Batch batch, AttentionShape shape, AttentionInputs inputs, const Real* seed, const Real* grad,
                        const Real* out, const Real* saved, AttentionInputs grads) {
  Scratch scratch;
  const Index C = shape.channels, rows = batch.real_pairs();
  Real* incoming = scratch.take<Real>(rows * (C + Backward::EXTRAS * shape.heads));
  const Backward pass{{batch, inputs, {shape, seed}, C, shape.heads}, grads, incoming};
  const Index d = pass.depth;
  const auto take_side = [&] {
    return Backward::Side{scratch.take<Vec>(pass.largest * pass.line_size()), scratch.take<Bits>(pass.largest)};
  };
  const auto* workers = per_thread(scratch, pass.threads, [&] { return Backward::Worker{take_side(), take_side()}; });
  Real* const results[] = {grads.query, grads.key, grads.left, grads.right};
  for (Real* result : results) expect_output(result, batch.pairs * C);

  in_parallel(pass.threads, [&](Team team) {
    pass.for_each_head_of_a_row(team, [&](Index row, Index head, Index place) {
      const Index at = row * C + head * d;
      Real *to = incoming + place * (d + Backward::EXTRAS), *extras = to + d;
      double expected = 0;
      for (Index c = 0; c < d; ++c) expected += double(to[c] = grad[at + c]) * out[at + c];
      extras[Backward::TOP] = saved[2 * place], extras[Backward::INVERSE] = saved[2 * place + 1];
      extras[Backward::EXPECTED] = expected;
    });
    team.wait();
    pass.for_each_slab(team, [&](const Slab& slab) { pass.run(slab, workers[team.rank]); });
    for (Real* result : results) team.zero_spare(result, rows, batch.pairs, C);
  });
}

}  // namespace g2n2::G2N2_BUILD
