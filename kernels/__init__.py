"""The Triton back end: `g2n2_ext.backends.contract.Kernels` for float32, bfloat16 and float16.

jobs/       the Triton code, as a few pieces that all ops share
passes/     which jobs each op launches, forward and backward
launching/  launch plans: how a pass is compiled, checked and called
"""

from g2n2_ext.kernels.passes.attention import attention, attention_backward, attention_saved_size
from g2n2_ext.kernels.passes.g2n2 import (
    g2n2_layer,
    g2n2_layer_backward,
    g2n2_layer_saved_size,
    update,
    update_backward,
    update_saved_size,
)
from g2n2_ext.kernels.passes.ppgn import linear, linear_backward, ppgn_layer, ppgn_layer_backward, ppgn_layer_saved_size
from g2n2_ext.kernels.passes.primitives import (
    aggregate,
    aggregate_backward,
    matmul,
    matvec,
    matvec_grad_pairs,
    matvec_grad_x,
    pool,
    pool_backward,
)
from g2n2_ext.kernels.passes.triangle import triangle, triangle_backward, triangle_saved_size

__all__ = [
    "aggregate",
    "aggregate_backward",
    "g2n2_layer",
    "g2n2_layer_backward",
    "g2n2_layer_saved_size",
    "linear",
    "linear_backward",
    "matmul",
    "matvec",
    "matvec_grad_pairs",
    "matvec_grad_x",
    "pool",
    "pool_backward",
    "ppgn_layer",
    "ppgn_layer_backward",
    "ppgn_layer_saved_size",
    "attention",
    "attention_backward",
    "attention_saved_size",
    "triangle",
    "triangle_backward",
    "triangle_saved_size",
    "update",
    "update_backward",
    "update_saved_size",
]
