"""The GELU between layers. On a CPU, torch's compiles a kernel for each new shape, and so for nearly every batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from g2n2_ext.backends.cpu import CpuKernels
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.base import cpu_backend
from g2n2_ext.ops.checks import Shape
from g2n2_ext.ops.fused import FusedOp


def gelu(features: Tensor, layout: PairLayout) -> Tensor:
    backend = not torch.compiler.is_compiling() and cpu_backend(features)  # a compiler can fuse torch's own
    return GELU.apply(backend, layout, features) if backend else F.gelu(features)


class Gelu(FusedOp):
    is_cpu_only = True

    def check(self, layout: PairLayout, features: Tensor) -> None:
        if features.dim() != 2 or features.device != layout.device:
            raise ValueError(
                f"features must be a matrix on {layout.device}, not {list(features.shape)} on {features.device}"
            )

    def result_shapes(self, layout: PairLayout, features: Tensor) -> list[Shape]:
        return [features.shape]

    def formula(self, layout: PairLayout, features: Tensor) -> Tensor:
        return F.gelu(features)

    def forward(self, kernels: CpuKernels, layout: PairLayout, features: Tensor) -> Tensor:
        return kernels.activate(features, None, layout)

    def backward(self, kernels: CpuKernels, layout: PairLayout, features: Tensor, grad: Tensor) -> tuple[Tensor]:
        return (kernels.activate(features, grad, layout),)


GELU = Gelu("gelu")
