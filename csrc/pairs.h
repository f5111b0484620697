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

  // The numbers that an update saves for each row: the hidden values, one statistic, and the product.
  Index saved_width() const { return hidden + 1 + has_product * channels; }
};

// The weights of contract.G2N2Weights, or their gradients.
template <class Real>
struct G2N2WeightsOf {
  UpdateWeightsOf<Real> on_pairs;
  Real *mixing, *node_hidden, *node_norm_scale, *node_norm_shift, *node_output;

  UpdateWeightsOf<Real> on_nodes() const { return {node_hidden, node_norm_scale, node_norm_shift, node_output}; }
};

struct G2N2Shape {
  Index channels, hidden, output, lifted, node_channels, node_hidden, node_output;  // C, H, O, F, D, G, E

  UpdateShape on_pairs() const { return {channels, hidden, output, lifted, node_channels, true, true, true, true}; }
  UpdateShape on_nodes() const { return {node_channels, node_hidden, node_output}; }
};

template <class Real>
struct PairMlpOf {
  Real *inner_weight, *inner_bias, *outer_weight, *outer_bias;
};

// The weights of contract.PPGNWeights, or their gradients.
template <class Real>
struct PPGNWeightsOf {
  PairMlpOf<Real> left, right;
  Real *skip_weight, *skip_bias;
};

// The weights of contract.TriangleWeights, or their gradients.
template <class Real>
struct TriangleWeightsOf {
  Real *in_scale, *in_shift, *in_values, *in_gates, *out_scale, *out_shift, *out_values, *out_gates;
};

// The four inputs of pair attention, or their gradients.
template <class Real>
struct AttentionInputsOf {
  Real *query, *key, *left, *right;
};

struct AttentionShape {
  Index channels, heads;
  Index threshold;  // dropout removes a weight whose 32-bit draw is below this
  double gain;      // and multiplies the others by this
};

// Each part of a saved buffer or a workspace has room for this many rows, so that the next starts on a cache line.
// backends/cpu.py sizes those buffers.
constexpr Index aligned_rows(Index rows) { return (rows + 15) / 16 * 16; }

enum class Reduce { sum, mean, max };

// clang-format off
#define G2N2_DECLARE_PER_BUILD(...) G2N2_DECLARE_PER_ISA( \
  namespace f32 { using Real = float; __VA_ARGS__ }       \
  namespace f64 { using Real = double; __VA_ARGS__ })

G2N2_DECLARE_PER_BUILD(
  using UpdateWeights = UpdateWeightsOf<Real>;
  using G2N2Weights = G2N2WeightsOf<Real>;
  using PPGNWeights = PPGNWeightsOf<Real>;
  using TriangleWeights = TriangleWeightsOf<Real>;
  using AttentionInputs = AttentionInputsOf<Real>;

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
  // A forward pass keeps nothing if `saved` is null.
  void update(Batch, UpdateShape, const Real* rows, const Real* x, UpdateWeights, Real* saved, Real* out, Real eps);
  void update_backward(Batch, UpdateShape, const Real* grad, const Real* rows, const Real* x, UpdateWeights,
                       Real* saved, Real* grad_rows, Real* grad_x, UpdateWeights grad_weights);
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
  // A layer's forward pass needs a workspace only if `saved` is null.
  void g2n2_layer(Batch, G2N2Shape, const Real* x, const Real* pairs, G2N2Weights, Real* new_x, Real* new_pairs,
                  Real* saved, Real* workspace, Real eps);
  void g2n2_layer_backward(Batch, G2N2Shape, const Real* grad_new_x, const Real* grad_new_pairs, const Real* x,
                           const Real* pairs, G2N2Weights, const Real* new_pairs, Real* saved, Real* grad_x,
                           Real* grad_pairs, G2N2Weights grad_weights, Real* workspace);
  void ppgn_layer(Batch, const Real* pairs, PPGNWeights, Real* out, Real* saved, Real* workspace, Index channels,
                  Index outputs);
  void ppgn_layer_backward(Batch, const Real* grad, const Real* pairs, PPGNWeights, Real* saved, Real* grad_pairs,
                           PPGNWeights grad_weights, Real* workspace, Index channels, Index outputs);
  // `seed` is null without dropout.
  void attention(Batch, AttentionShape, AttentionInputs, const Real* seed, Real* out, Real* saved);
  void attention_backward(Batch, AttentionShape, AttentionInputs, const Real* seed, const Real* grad, const Real* out,
                          const Real* saved, AttentionInputs grads);
  void triangle(Batch, const Real* pairs, TriangleWeights, Real* out, Real* saved, Index channels, bool incoming,
                Real eps);
  void triangle_backward(Batch, const Real* grad, const Real* pairs, TriangleWeights, Real* saved, Real* grad_pairs,
                         TriangleWeights grad_weights, Index channels, bool incoming, Real eps);
)
// clang-format on

}  // namespace g2n2
