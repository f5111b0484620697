// The CPU kernels of the pair ops. g2n2_ext/backends/contract.py says what each computes.
// Each file in cpu/pairs/ is compiled for float32 and float64, into the namespace g2n2::G2N2_BUILD, such as avx2::f64.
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
template <class Real>
struct UpdateWeightsOf {
  Real *hidden, *norm_scale, *norm_shift, *output;
  Real *hadamard_left, *hadamard_right, *product_left, *product_right, *lift;
};

struct UpdateShape {
  Index channels, hidden, output, lifted, node_channels;  // C, H, O, F, D
  bool of_pairs, has_hadamard, has_product, has_lift;
};

template <class Real>
struct SavedOf {
  Real *hidden, *statistics, *product;
  bool keep;
};

enum class Reduce { sum, mean, max };

// clang-format off
#define G2N2_DECLARE_PER_BUILD(...) G2N2_DECLARE_PER_ISA( \
  namespace f32 { using Real = float; __VA_ARGS__ }       \
  namespace f64 { using Real = double; __VA_ARGS__ })

G2N2_DECLARE_PER_BUILD(
  using UpdateWeights = UpdateWeightsOf<Real>;
  using Saved = SavedOf<Real>;

  void matmul(Batch, const Real* a, const Real* b, Real* out, Index channels, bool transpose_a, bool transpose_b);
  void matvec(Batch, const Real* pairs, const Real* x, Real* out, Index channels, Index node_channels);
  void matvec_grad_pairs(Batch, const Real* grad, const Real* x, Real* out, Index channels, Index node_channels);
  void matvec_grad_x(Batch, const Real* grad, const Real* pairs, Real* out, Index channels, Index node_channels);
  void swap_axes(Batch, const Real* in, Real* out, Index rows, Index columns);
  void transpose_pairs(Batch, const Real* in, Real* out, Index channels);
  void distances(Batch, const Real* pos, Real* out, Index dimensions);
  void distances_backward(Batch, const Real* grad, const Real* found, const Real* pos, Real* out, Index dimensions);
  // The GELU of `in`, or with `grad` the gradient of `in`.
  void activate(Batch, const Real* in, const Real* grad, Real* out, Index count);
  void pool(Batch, const Real* rows, Real* out, Index channels, bool of_pairs, Reduce);
  void pool_backward(Batch, const Real* grad, const Real* rows, const Real* pooled, Real* out, Index channels,
                     bool of_pairs, Reduce);
  void update(Batch, UpdateShape, const Real* rows, const Real* x, UpdateWeights, Saved, Real* out, Real eps);
  void update_backward(Batch, UpdateShape, const Real* grad, const Real* rows, const Real* x, UpdateWeights, Saved,
                       Real* grad_rows, Real* grad_x, UpdateWeights grad_weights);
  void aggregate(Batch, const Real* pairs, const Real* x, const Real* weight, Real* out, Index channels,
                 Index node_channels, Index outputs);
  void aggregate_backward(Batch, const Real* grad, const Real* added, const Real* pairs, const Real* x,
                          const Real* weight, Real* grad_pairs, Real* grad_x, Real* grad_weight, Index channels,
                          Index node_channels, Index outputs);
  void linear(Batch, const Real* first, const Real* second, const Real* weight, const Real* bias, Real* out,
              Index first_width, Index second_width, Index outputs, bool relu);
  void linear_backward(Batch, const Real* grad, const Real* first, const Real* second, const Real* weight,
                       const Real* activated, Real* grad_first, Real* grad_second, Real* grad_weight,
                       Real* grad_bias, Index first_width, Index second_width, Index outputs);
)
// clang-format on

}  // namespace g2n2
