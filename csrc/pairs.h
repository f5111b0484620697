// The float32 CPU kernels of the pair ops. g2n2_ext/backends/contract.py says what each computes.
#pragma once

#include <cstdint>

#include "isa.h"

namespace g2n2 {

using Index = std::int64_t;

// A PairLayout, and the threads that may work on it.
struct Batch {
  const Index *ptr, *pair_ptr, *diagonal;
  Index graphs, nodes, pairs;  // as allocated: a fixed-capacity layout has spare nodes and pairs
  Index threads;

  Index size(Index graph) const { return ptr[graph + 1] - ptr[graph]; }
  Index real_nodes() const { return ptr[graphs]; }
  Index real_pairs() const { return pair_ptr[graphs]; }
};

// UpdateWeights, or their gradients.
struct UpdateWeights {
  float *hidden, *norm_scale, *norm_shift, *output;
  float *hadamard_left, *hadamard_right, *product_left, *product_right, *lift;
};

struct UpdateShape {
  Index channels, hidden, output, lifted, node_channels;  // C, H, O, F, D
  bool of_pairs, has_hadamard, has_product, has_lift;
};

struct Saved {
  float *hidden, *statistics, *product;
  bool keep;
};

enum class Reduce { sum, mean, max };

// clang-format off
G2N2_DECLARE_PER_ISA(
  void matmul(Batch, const float* a, const float* b, float* out, Index channels, bool transpose_a, bool transpose_b);
  void matvec(Batch, const float* pairs, const float* x, float* out, Index channels, Index node_channels);
  void matvec_grad_pairs(Batch, const float* grad, const float* x, float* out, Index channels, Index node_channels);
  void matvec_grad_x(Batch, const float* grad, const float* pairs, float* out, Index channels, Index node_channels);
  void swap_axes(Batch, const float* in, float* out, Index rows, Index columns);
  void pool(Batch, const float* rows, float* out, Index channels, bool of_pairs, Reduce);
  void pool_backward(Batch, const float* grad, const float* rows, const float* pooled, float* out, Index channels,
                     bool of_pairs, Reduce);
  void update(Batch, UpdateShape, const float* rows, const float* x, UpdateWeights, Saved, float* out, float eps);
  void update_backward(Batch, UpdateShape, const float* grad, const float* rows, const float* x, UpdateWeights, Saved,
                       float* grad_rows, float* grad_x, UpdateWeights grad_weights);
  void aggregate(Batch, const float* pairs, const float* x, const float* weight, float* out, Index channels,
                 Index node_channels, Index outputs);
  void aggregate_backward(Batch, const float* grad, const float* added, const float* pairs, const float* x,
                          const float* weight, float* grad_pairs, float* grad_x, float* grad_weight, Index channels,
                          Index node_channels, Index outputs);
  void linear(Batch, const float* first, const float* second, const float* weight, const float* bias, float* out,
              Index first_width, Index second_width, Index outputs, bool relu);
  void linear_backward(Batch, const float* grad, const float* first, const float* second, const float* weight,
                       const float* activated, float* grad_first, float* grad_second, float* grad_weight,
                       float* grad_bias, Index first_width, Index second_width, Index outputs);
)
// clang-format on

}  // namespace g2n2
