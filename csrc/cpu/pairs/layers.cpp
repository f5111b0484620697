// Whole layers in one call, because on small graphs a call from Python costs more than a kernel.
#include "team.h"

namespace g2n2::G2N2_BUILD {
namespace {

void add(const Batch& batch, Real* total, const Real* part, Index count) {
  in_parallel(threads_for(batch, double(count) / LANES), [&](Team team) {
    const Range mine = team.share(count, LINE);
    add_to(total + mine.begin, part + mine.begin, mine.size());
  });
}

// Cuts a buffer into consecutive parts, each with a row for every pair or node. A null buffer gives null parts.
class Parts {
 public:
  explicit Parts(Real* buffer) : next_(buffer) {}

  Real* take(Index rows, Index width) {
    return next_ ? std::exchange(next_, next_ + aligned_rows(rows) * width) : nullptr;
  }

  // For a part of a saved buffer, whose every number must be set. The kernel that fills the part sets the rest.
  Real* take_cleared(Index rows, Index width) {
    Real* part = take(rows, width);
    if (part) fill_zero(part + rows * width, (aligned_rows(rows) - rows) * width);
    return part;
  }

 private:
  Real* next_;
};

// One of a PPGN layer's two MLPs.
void run_mlp(const Batch& batch, const Real* pairs, const PairMlpOf<Real>& mlp, Real* hidden, Real* out, Index C,
             Index O) {
  linear(batch, pairs, nullptr, mlp.inner_weight, mlp.inner_bias, hidden, C, 0, O, true);
  linear(batch, hidden, nullptr, mlp.outer_weight, mlp.outer_bias, out, O, 0, O, true);
}

}  // namespace

void g2n2_layer(Batch batch, G2N2Shape shape, const Real* x, const Real* pairs, G2N2Weights weights, Real* new_x,
                Real* new_pairs, Real* saved, Real* workspace, Real eps) {
  const UpdateShape on_pairs = shape.on_pairs(), on_nodes = shape.on_nodes();
  const Index O = shape.output, D = shape.node_channels;
  Parts kept(saved);
  Real* pairs_saved = kept.take(batch.pairs, on_pairs.saved_width());
  Real* nodes_saved = kept.take(batch.nodes, on_nodes.saved_width());
  Real* messages = saved ? kept.take_cleared(batch.nodes, D) : workspace;

  update(batch, on_pairs, pairs, x, weights.on_pairs, pairs_saved, new_pairs, eps);
  aggregate(batch, new_pairs, x, weights.mixing, messages, O, D, D);
  update(batch, on_nodes, messages, nullptr, weights.on_nodes(), nodes_saved, new_x, eps);
}

void g2n2_layer_backward(Batch batch, G2N2Shape shape, const Real* grad_new_x, const Real* grad_new_pairs,
                         const Real* x, const Real* pairs, G2N2Weights weights, const Real* new_pairs, Real* saved,
                         Real* grad_x, Real* grad_pairs, G2N2Weights grad_weights, Real* workspace) {
  const UpdateShape on_pairs = shape.on_pairs(), on_nodes = shape.on_nodes();
  const Index O = shape.output, D = shape.node_channels;
  Parts kept(saved), spare(workspace);
  Real* pairs_saved = kept.take(batch.pairs, on_pairs.saved_width());
  if (!grad_weights.mixing) {  // the new x was not used
    return update_backward(batch, on_pairs, grad_new_pairs, pairs, x, weights.on_pairs, pairs_saved, grad_pairs, grad_x,
                           grad_weights.on_pairs);
  }
  Real* nodes_saved = kept.take(batch.nodes, on_nodes.saved_width());
  const Real* messages = kept.take(batch.nodes, D);
  Real* grad_updated = spare.take(batch.pairs, O);
  Real* grad_messages = spare.take(batch.nodes, D);
  Real* through_lift = grad_messages;  // which has been read by then

  update_backward(batch, on_nodes, grad_new_x, messages, nullptr, weights.on_nodes(), nodes_saved, grad_messages,
                  nullptr, grad_weights.on_nodes());
  aggregate_backward(batch, grad_messages, grad_new_pairs, new_pairs, x, weights.mixing, grad_updated, grad_x,
                     grad_weights.mixing, O, D, D);
  update_backward(batch, on_pairs, grad_updated, pairs, x, weights.on_pairs, pairs_saved, grad_pairs, through_lift,
                  grad_weights.on_pairs);
  add(batch, grad_x, through_lift, batch.nodes * D);
}

void ppgn_layer(Batch batch, const Real* pairs, PPGNWeights weights, Real* out, Real* saved, Real* workspace, Index C,
                Index O) {
  Parts parts(saved ? saved : workspace);
  const auto take = [&] { return parts.take_cleared(batch.pairs, O); };
  // With nothing to save, two buffers and `out` hold the five values in turn.
  Real* left_hidden = take();
  Real* left = saved ? take() : out;
  Real* right_hidden = saved ? take() : left_hidden;
  Real* right = take();
  Real* product = saved ? take() : left_hidden;

  run_mlp(batch, pairs, weights.left, left_hidden, left, C, O);
  run_mlp(batch, pairs, weights.right, right_hidden, right, C, O);
  matmul(batch, left, right, product, O, false, false);
  linear(batch, pairs, product, weights.skip_weight, weights.skip_bias, out, C, O, O, false);
}

void ppgn_layer_backward(Batch batch, const Real* grad, const Real* pairs, PPGNWeights weights, Real* saved,
                         Real* grad_pairs, PPGNWeights grad_weights, Real* workspace, Index C, Index O) {
  Parts kept(saved), spare(workspace);
  const auto take = [&] { return kept.take(batch.pairs, O); };
  const Real *left_hidden = take(), *left = take(), *right_hidden = take(), *right = take(), *product = take();
  Real* grad_product = spare.take(batch.pairs, O);
  Real* grad_hidden = spare.take(batch.pairs, O);
  Real* grad_factor = spare.take(batch.pairs, most(C, O));
  Real* through_mlp = grad_factor;  // which has been read by then

  const auto mlp_backward = [&](const PairMlpOf<Real>& mlp, const Real* hidden, const Real* factor,
                                const PairMlpOf<Real>& grads) {
    linear_backward(batch, grad_factor, hidden, nullptr, mlp.outer_weight, factor, grad_hidden, nullptr,
                    grads.outer_weight, grads.outer_bias, O, 0, O);
    linear_backward(batch, grad_hidden, pairs, nullptr, mlp.inner_weight, hidden, through_mlp, nullptr,
                    grads.inner_weight, grads.inner_bias, C, 0, O);
    add(batch, grad_pairs, through_mlp, batch.pairs * C);
  };
  linear_backward(batch, grad, pairs, product, weights.skip_weight, nullptr, grad_pairs, grad_product,
                  grad_weights.skip_weight, grad_weights.skip_bias, C, O, O);
  matmul(batch, grad_product, right, grad_factor, O, false, true);
  mlp_backward(weights.left, left_hidden, left, grad_weights.left);
  matmul(batch, left, grad_product, grad_factor, O, true, false);
  mlp_backward(weights.right, right_hidden, right, grad_weights.right);
}

}  // namespace g2n2::G2N2_BUILD
