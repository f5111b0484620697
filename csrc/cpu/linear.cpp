// A linear map with a bias and an optional ReLU, on one tensor of pairs or two side by side.
#include "team.h"

namespace g2n2::G2N2_ISA {
namespace {

// Rows at a time: few enough to stay in L2 between the products that read them, and enough to pay for packing weights.
Index rows_per_tile(Index inputs, Index outputs) { return inputs + outputs > 256 ? 240 : 120; }

Index threads_for_linear(const Batch& batch, Index inputs, Index outputs) {
  return threads_for(batch, batch.real_pairs() * (inputs + 4.0) * ceil_div(outputs, LANES));
}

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
          value = lanes.load(activated[row] + column) <= 0 ? Vec{} : value;
          store(masked[row] + column, value);
        }
        sum += value;
      }
      for (int lane = 0; lane < LANES; ++lane) bias[column + lane] += sum[lane];
    }
  }
}

}  // namespace

void linear(Batch batch, const float* first, const float* second, const float* weight, const float* bias, float* out,
            Index first_width, Index second_width, Index outputs, bool relu) {
  Scratch scratch;
  const Index inputs = first_width + second_width, tile_rows = rows_per_tile(inputs, outputs);
  const Matrix weight_transposed = take_transposed(scratch, outputs, inputs, {weight, inputs});
  expect_output(out, batch.pairs * outputs);
  in_parallel(threads_for_linear(batch, inputs, outputs), [&](Team team) {
    for_each_piece(team.share(batch.real_pairs()), tile_rows, 6, [&](Range tile) {
      const Index rows = tile.size();
      const Matrix result{out + tile.begin * outputs, outputs};
      const ConstMatrix left{first + tile.begin * first_width, first_width};
      gemm(rows, outputs, first_width, left, weight_transposed, result,
           {{bias, 0}, {left[rows], rows * first_width}, relu && !second_width});
      if (!second_width) return;
      const ConstMatrix right{second + tile.begin * second_width, second_width};
      gemm(rows, outputs, second_width, right, weight_transposed.from(first_width), result,
           {result, {right[rows], rows * second_width}, relu});
    });
    team.zero_spare(out, batch.real_pairs(), batch.pairs, outputs);
  });
}

void linear_backward(Batch batch, const float* grad, const float* first, const float* second, const float* weight,
                     const float* activated, float* grad_first, float* grad_second, float* grad_weight,
                     float* grad_bias, Index first_width, Index second_width, Index outputs) {
  struct Input {
    const float* values;
    float* grad;
    Index width, first_column;
  };
  struct Worker {
    Matrix masked, grad_weight;
    double* grad_bias;
  };
  Scratch scratch;
  const Input parts[] = {{first, grad_first, first_width, 0}, {second, grad_second, second_width, first_width}};
  const Index inputs = first_width + second_width, tile_rows = rows_per_tile(inputs, outputs);
  const Index threads = threads_for_linear(batch, 2 * inputs, outputs), padded_outputs = round_up(outputs, LANES);
  const Worker* workers = per_thread(scratch, threads, [&] {
    const Worker worker{take_matrix(scratch, activated ? tile_rows : 0, outputs), take_matrix(scratch, outputs, inputs),
                        scratch.take<double>(padded_outputs)};
    for (Index o = 0; o < padded_outputs; ++o) worker.grad_bias[o] = 0;
    return worker;
  });
  for (const Input& input : parts) expect_output(input.grad, batch.pairs * input.width);

  in_parallel(threads, [&](Team team) {
    const Worker& worker = workers[team.rank];
    const Index sum_size = outputs * worker.grad_weight.stride;
    fill_zero(worker.grad_weight.data, sum_size);
    for_each_piece(team.share(batch.real_pairs()), tile_rows, 6, [&](Range tile) {
      const Index rows = tile.size(), at = tile.begin * outputs;
      const ConstMatrix incoming{grad + at, outputs}, mask{activated ? activated + at : nullptr, outputs};
      mask_and_sum(rows, outputs, incoming, mask, worker.masked, worker.grad_bias);
      const ConstMatrix masked = activated ? worker.masked : incoming;
      for (const Input& input : parts) {
        if (!input.width) continue;
        const ConstMatrix values{input.values + tile.begin * input.width, input.width};
        const Matrix total = worker.grad_weight.from(0, input.first_column);
        gemm(rows, input.width, outputs, masked, {weight + input.first_column, inputs},
             {input.grad + tile.begin * input.width, input.width}, {{}, {values.data, rows * input.width}});
        gemm(outputs, input.width, rows, transposed(masked), values, total, {total, {incoming[rows], rows * outputs}});
      }
    });
    for (const Input& input : parts) team.zero_spare(input.grad, batch.real_pairs(), batch.pairs, input.width);
    team.sum(sum_size, [&](Index rank) { return workers[rank].grad_weight.data; });
  });
  copy(outputs, inputs, workers[0].grad_weight, {grad_weight, inputs});
  for (Index o = 0; o < outputs; ++o) {
    double sum = 0;
    for (Index rank = 0; rank < threads; ++rank) sum += workers[rank].grad_bias[o];
    grad_bias[o] = sum;
  }
}

}  // namespace g2n2::G2N2_ISA
