"""The Triton back end: `g2n2_ext.backends.contract.Kernels` for float32, bfloat16 and float16."""

from types import SimpleNamespace

from g2n2_ext.backends.from_parts import FromParts
from g2n2_ext.kernels import messages, updates
from g2n2_ext.kernels.linears import linear, linear_backward
from g2n2_ext.kernels.messages import aggregate, matvec, matvec_grad_pairs, matvec_grad_x
from g2n2_ext.kernels.pooling import pool, pool_backward
from g2n2_ext.kernels.products import matmul

_whole = FromParts(
    SimpleNamespace(
        matmul=matmul, linear=linear, linear_backward=linear_backward, aggregate=aggregate,
        aggregate_backward=messages.aggregate_backward, update=updates.update, update_backward=updates.update_backward,
    )
)  # fmt: skip
aggregate_backward = _whole.aggregate_backward
update = _whole.update
update_backward = _whole.update_backward
update_saved_size = _whole.update_saved_size
g2n2_layer = _whole.g2n2_layer
g2n2_layer_backward = _whole.g2n2_layer_backward
g2n2_layer_saved_size = _whole.g2n2_layer_saved_size
ppgn_layer = _whole.ppgn_layer
ppgn_layer_backward = _whole.ppgn_layer_backward
ppgn_layer_saved_size = _whole.ppgn_layer_saved_size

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
