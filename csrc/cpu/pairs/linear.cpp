// A linear map with a bias and an optional ReLU, on one tensor of pairs or two side by side.
//
// Vectors run along the channels. If all tensors are narrow, tiles are transposed and vectors run along the rows.
#include "team.h"

namespace g2n2::G2N2_BUILD {
namespace {

struct Input {
  ConstMatrix values;  // the stride is the width, and 0 if there is no such input
  Matrix grad;
  Index first_column;  // in the weight

  Index width() const { return values.stride; }
};

struct Map {
  Input parts[2];
  Index outputs;
  Index inputs = parts[0].width() + parts[1].width();
  bool narrow = most(outputs, most(parts[0].width(), parts[1].width())) <= NARROW;
  // Few enough rows to stay in cache between the products that read them, and enough to pay for packing weights.
  Index tile_rows = narrow || inputs + outputs > 256 ? 240 : 120;

  Index threads(const Batch& batch) const {
    return threads_for(batch, batch.real_pairs() * (inputs + 4.0) * ceil_div(outputs, LANES));
  }

  template <class Visit>
  void for_each_tile(const Batch& batch, Team team, Visit visit) const {
    for_each_piece(team.share(batch.real_pairs()), tile_rows, narrow ? LANES : 6, visit);
  }

  // A transposed tile of a narrow map, and no room otherwise.
  Matrix take_tile(Scratch& scratch, Index channels) const {
    return take_matrix(scratch, narrow * channels, tile_rows);
  }

  // Room for the transposed inputs, above a row of ones that meets the bias.
  Matrix take_joined(Scratch& scratch) const {
    const Matrix joined = take_tile(scratch, inputs + 1);
    for (Index row = 0; narrow && row < tile_rows; ++row) joined[inputs][row] = 1;
    return joined;
  }

  void join(Range tile, Matrix joined) const {
    for (const Input& part : parts)
      transpose_padded(tile.size(), part.width(), part.values.from(tile.begin), joined.from(part.first_column));
  }
};

G2N2_INLINE Vec through_relu(Vec grad, Vec activated) { return activated <= 0 ? Vec{} : grad; }

// Applies the ReLU's mask, if there was one, and adds each column's sum to `bias`. A few rows at a time, so that
// memory is read nearly in order and float32 sums stay short.
void mask_and_sum(Index rows, Index columns, ConstMatrix grad, ConstMatrix activated, Matrix masked, double* bias) {
  constexpr Index BAND = 24;
  for (Index first = 0; first < rows; first += BAND) {
    for (Index column = 0; column < columns; column += LANES) {
      const Lanes lanes(columns - column);
      Vec sum{};
      for (Index row = first; row < least(first + BAND, rows); ++row) {
        Vec value = lanes.load(grad[row] + column);
        prefetch(grad[row + BAND] + column);
        if (activated.data) {
          prefetch(activated[row + BAND] + column);
          value = through_relu(value, lanes.load(activated[row] + column));
          store(masked[row] + column, value);
        }
        sum += value;
      }
      for (int lane = 0; lane < LANES; ++lane) bias[column + lane] += sum[lane];
    }
  }
}

struct Backward : Map {
  ConstMatrix grad, activated, weight;

  struct Worker {
    Matrix masked;
    Matrix joined, grad_output, grad_joined;  // transposed tiles
    Matrix grad_weight;                       // [outputs, inputs], and a column for a tile's share of the bias
    double* grad_bias;
  };

  void run_wide(Range tile, const Worker& worker) const {
    const Index rows = tile.size();
    const ConstMatrix incoming = grad.from(tile.begin);
    mask_and_sum(rows, outputs, incoming, activated.data ? activated.from(tile.begin) : activated, worker.masked,
                 worker.grad_bias);
    const ConstMatrix masked = activated.data ? worker.masked : incoming;
    for (const Input& part : parts) {
      const ConstMatrix values = part.values.from(tile.begin);
      const Matrix total = worker.grad_weight.from(0, part.first_column);
      gemm(rows, part.width(), outputs, masked, weight.from(0, part.first_column), part.grad.from(tile.begin),
           {{}, {values.data, rows * part.width()}});
      gemm(outputs, part.width(), rows, transposed(masked), values, total, {total, {incoming[rows], rows * outputs}});
    }
  }

  void run_narrow(Range tile, const Worker& worker) const {
    const Index rows = tile.size(), padded = round_up(rows, LANES);
    ConstMatrix masked = grad.from(tile.begin);
    if (activated.data) {
      const Real* mask = activated[tile.begin];
      for (Index i = 0, count = rows * outputs; i < count; i += LANES) {
        const Lanes lanes(count - i);
        lanes.store(worker.masked.data + i, through_relu(lanes.load(masked.data + i), lanes.load(mask + i)));
      }
      masked.data = worker.masked.data;
    }
    transpose_padded(rows, outputs, masked, worker.grad_output);
    gemm(inputs, padded, outputs, transposed(weight), worker.grad_output, worker.grad_joined);
    for (const Input& part : parts)
      transpose(part.width(), rows, worker.grad_joined.from(part.first_column), part.grad.from(tile.begin));
    join(tile, worker.joined);
    add_dots(outputs, inputs + 1, padded, worker.grad_output, worker.joined, worker.grad_weight);
    for (Index o = 0; o < outputs; ++o) worker.grad_bias[o] += std::exchange(worker.grad_weight[o][inputs], 0);
  }
};

}  // namespace

void linear(Batch batch, const Real* first, const Real* second, const Real* weight, const Real* bias, Real* out,
            Index first_width, Index second_width, Index outputs, bool relu) {
  struct Tiles {
    Matrix joined, output;
  };
  Scratch scratch;
  const Map map{{{{first, first_width}, {}, 0}, {{second, second_width}, {}, first_width}}, outputs};
  const Index inputs = map.inputs, threads = map.threads(batch);
  const Matrix coefficients = take_matrix(scratch, inputs + 1, outputs);  // weightᵀ above the bias
  transpose_padded(outputs, inputs, {weight, inputs}, coefficients);
  copy(1, outputs, {bias, 0}, coefficients.from(inputs));
  const Tiles* tiles =
      per_thread(scratch, threads, [&] { return Tiles{map.take_joined(scratch), map.take_tile(scratch, outputs)}; });
  expect_output(out, batch.pairs * outputs);

  in_parallel(threads, [&](Team team) {
    map.for_each_tile(batch, team, [&](Range tile) {
      const Index rows = tile.size();
      const Matrix result{out + tile.begin * outputs, outputs};
      if (map.narrow) {
        const auto [joined, output] = tiles[team.rank];
        map.join(tile, joined);
        gemm(outputs, round_up(rows, LANES), inputs + 1, transposed(coefficients), joined, output, {{}, {}, relu});
        return transpose(outputs, rows, output, result);
      }
      for (Index i = 0, last = second_width > 0; i <= last; ++i) {
        const Input& part = map.parts[i];
        gemm(rows, outputs, part.width(), part.values.from(tile.begin), coefficients.from(part.first_column), result,
             {i ? result : ConstMatrix{bias, 0}, {part.values[tile.end], rows * part.width()}, relu && i == last});
      }
    });
    team.zero_spare(out, batch.real_pairs(), batch.pairs, outputs);
  });
}

void linear_backward(Batch batch, const Real* grad, const Real* first, const Real* second, const Real* weight,
                     const Real* activated, Real* grad_first, Real* grad_second, Real* grad_weight,
                     Real* grad_bias, Index first_width, Index second_width, Index outputs) {
  Scratch scratch;
  const Input left{{first, first_width}, {grad_first, first_width}, 0};
  const Input right{{second, second_width}, {grad_second, second_width}, first_width};
  const Index inputs = first_width + second_width, padded_outputs = round_up(outputs, LANES);
  const Backward pass{{{left, right}, outputs}, {grad, outputs}, {activated, outputs}, {weight, inputs}};
  const Index threads = pass.threads(batch);
  const Backward::Worker* workers = per_thread(scratch, threads, [&] {
    const Backward::Worker worker{take_matrix(scratch, activated ? pass.tile_rows : 0, outputs),
                                  pass.take_joined(scratch),
                                  pass.take_tile(scratch, outputs),
                                  pass.take_tile(scratch, inputs),
                                  take_matrix(scratch, outputs, inputs + pass.narrow),
                                  scratch.take<double>(padded_outputs)};
    for (Index o = 0; o < padded_outputs; ++o) worker.grad_bias[o] = 0;
    return worker;
  });
  for (const Input& part : pass.parts) expect_output(part.grad.data, batch.pairs * part.width());

  in_parallel(threads, [&](Team team) {
    const Backward::Worker& worker = workers[team.rank];
    const Index sum_size = outputs * worker.grad_weight.stride;
    fill_zero(worker.grad_weight.data, sum_size);
    pass.for_each_tile(batch, team,
                       [&](Range tile) { pass.narrow ? pass.run_narrow(tile, worker) : pass.run_wide(tile, worker); });
    for (const Input& part : pass.parts) team.zero_spare(part.grad.data, batch.real_pairs(), batch.pairs, part.width());
    team.sum(sum_size, [&](Index rank) { return workers[rank].grad_weight.data; });
  });
  copy(outputs, inputs, workers[0].grad_weight, {grad_weight, inputs});
  for (Index o = 0; o < outputs; ++o) {
    double sum = 0;
    for (Index rank = 0; rank < threads; ++rank) sum += workers[rank].grad_bias[o];
    grad_bias[o] = sum;
  }
}

}  // namespace g2n2::G2N2_BUILD
