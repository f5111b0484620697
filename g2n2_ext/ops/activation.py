"""The GELU between layers. On a CPU, torch's compiles a kernel for each new shape, and so for nearly every batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.plan import cpu_backend
from g2n2_ext.ops.registry import PairOp


def gelu(features: Tensor, layout: PairLayout) -> Tensor:
    backend = not torch.compiler.is_compiling() and cpu_backend(features)  # a compiler can fuse torch's own
    return GELU(backend, layout, features) if backend else F.gelu(features)


GELU = PairOp(
    "gelu",
    "Tensor features",
    "Tensor",
    run=lambda kernels, layout, features: kernels.activate(features, None, layout),
    fake=lambda layout, features: features.new_empty(features.shape),
)
GELU_BACKWARD = PairOp(
    "gelu_backward",
    "Tensor grad, Tensor features",
    "Tensor",
    run=lambda kernels, layout, grad, features: kernels.activate(features, grad, layout),
    fake=lambda layout, grad, features: features.new_empty(features.shape),
)
GELU.register_backward(
    lambda backend, layout, grads, arguments, *_: [GELU_BACKWARD(backend, layout, *grads, *arguments)],
    composed=lambda layout, features: F.gelu(features),
)
