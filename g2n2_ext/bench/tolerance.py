"""The one tolerance of the tests and the benchmarks.

A tensor's largest error is at most 4× that of plain PyTorch in the same tensor, or 4 ulps of its largest value. Both
errors are against float64. No tensor borrows another's allowance.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from g2n2_ext.bench.measure import relative_errors

Compute = Callable[[Sequence[Tensor]], Sequence[Tensor]]  # from the inputs to outputs and gradients

FACTOR = 4
TF32_ULP = 2**-10
NUDGE = 0.01


class Yardstick(NamedTuple):
    expected: list[Tensor]  # in float64
    tolerances: list[float]  # for each tensor, as a share of its largest value

    def faults(self, found: Sequence[Tensor], least_tolerance: float = 0.0) -> list[str]:
        """A line for each tensor that is outside its tolerance."""
        checks = zip(relative_errors(found, self.expected), self.tolerances, strict=True)
        return [
            f"tensor {place} has error {error:.2e}, above {limit:.2e}"
            for place, (error, limit) in enumerate(checks)
            if error > max(limit, least_tolerance)
        ]


def yardstick(
    plain: Compute, exact: Compute, inputs: Sequence[Tensor], dtype: torch.dtype | None = None, nudge: float = NUDGE
) -> Yardstick:
    """The right answer on `inputs`, and how far from it each tensor may be.

    One ill-conditioned row can decide an error, and then two plain forms differ fivefold by luck. So plain PyTorch's
    error is its worst on the inputs and on two copies that round differently, each against its own float64 result.

    Args:
        plain: plain PyTorch at the precision under test.
        exact: the same function in float64. It is given float64 inputs.
        dtype: the type that is computed in, if autocast makes it differ from that of the inputs.
        nudge: the copies are this much larger than the inputs, and twice this much.
    """
    dtype = dtype or inputs[0].dtype
    tries = []
    for scale in (1 + 2 * nudge, 1 + nudge, 1):
        nudged = [tensor.detach() * scale for tensor in inputs]
        expected = [tensor.detach() for tensor in exact([tensor.double() for tensor in nudged])]
        tries.append(relative_errors(plain([_rounded_anew(tensor) for tensor in nudged]), expected))
    plain_errors = [max(errors) for errors in zip(*tries, strict=True)]
    if math.inf in plain_errors:
        raise ValueError(f"plain PyTorch overflows in {dtype}")
    floors = [_ulp(dtype) if tensor.any() else 0.0 for tensor in expected]
    return Yardstick(expected, [FACTOR * max(pair) for pair in zip(plain_errors, floors, strict=True)])


def backward_gain(dtype: torch.dtype) -> float:
    """What `plain` multiplies its upstream gradients by, and divides the results by.

    In float64 its long sums would otherwise round just as those of `exact` do, and show no error.
    """
    return 1.1 if dtype == torch.float64 else 1.0


def serial_sum_tolerance(dtype: torch.dtype, terms: int) -> float:
    """For a bias gradient that is summed term after term, as by torch's convolutions and our float64 kernel.

    Plain PyTorch sums it pairwise, to about an ulp, so its error is no measure of that order's.
    """
    return FACTOR * torch.finfo(torch.promote_types(dtype, torch.float32)).eps * terms**0.5


def _ulp(dtype: torch.dtype) -> float:
    allows_tf32 = dtype == torch.float32 and torch.get_float32_matmul_precision() != "highest"
    return TF32_ULP if allows_tf32 else torch.finfo(dtype).eps


def _rounded_anew(tensor: Tensor) -> Tensor:
    """float64 has no wider type to show its error. An ulp's change of the inputs makes it round differently."""
    if tensor.dtype != torch.float64:
        return tensor
    return tensor.nextafter(torch.full_like(tensor, math.inf).copysign(torch.randn_like(tensor)))
