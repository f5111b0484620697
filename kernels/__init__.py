"""The Triton back end: `g2n2_ext.backends.contract.Kernels` for float32, bfloat16 and float16."""

from g2n2_ext.kernels.linears import linear, linear_backward
from g2n2_ext.kernels.messages import aggregate, aggregate_backward, matvec, matvec_grad_pairs, matvec_grad_x
from g2n2_ext.kernels.pooling import pool, pool_backward
from g2n2_ext.kernels.products import matmul
from g2n2_ext.kernels.updates import update, update_backward

__all__ = [
    "aggregate",
    "aggregate_backward",
    "linear",
    "linear_backward",
    "matmul",
    "matvec",
    "matvec_grad_pairs",
    "matvec_grad_x",
    "pool",
    "pool_backward",
    "update",
    "update_backward",
]
