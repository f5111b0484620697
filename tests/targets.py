"""Where one test body runs, and the derived tolerance that it is held to."""

import importlib.util
from functools import partial
from typing import NamedTuple

import pytest
import torch

from g2n2_ext import PairLayout, use_backend
from g2n2_ext.bench.tolerance import backward_gain, yardstick
from g2n2_ext.native import INSTRUCTION_SETS


class Target(NamedTuple):
    backend: str
    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    precision: str = "highest"

    @property
    def interpreted(self):
        return self.backend == "triton" and self.device == "cpu"

    def layout(self, sizes):
        return PairLayout.from_sizes(sizes, self.device)

    def randn(self, *shape, scale=1.0):
        return (torch.randn(shape) * scale).to(self.device, self.dtype)


def _targets():
    yield from (Target(name) for name in ("reference", *INSTRUCTION_SETS))
    yield from (Target(name, dtype=torch.float64) for name in INSTRUCTION_SETS)
    if torch.cuda.is_available():
        yield Target("reference", "cuda")
        yield from (Target("triton", "cuda", dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16))
        yield Target("triton", "cuda", precision="high")
    elif importlib.util.find_spec("triton"):  # the interpreter's bfloat16 is wrong
        yield from (Target("triton", "cpu", dtype) for dtype in (torch.float32, torch.float16))


TARGETS = [
    pytest.param(
        target,
        id=f"{target.backend}-{target.device}-{str(target.dtype)[6:]}-{target.precision}",
        marks=[pytest.mark.cuda] * (target.device == "cuda"),
    )
    for target in _targets()
]


def outputs_and_gradients(function, inputs, gain=1):
    """Results, then the inputs' gradients under a seeded upstream gradient that every dtype holds exactly.

    The backward pass runs at `gain` times that, which changes only how its sums round.
    """
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    results = function(*inputs)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(result.shape, generator=generator).bfloat16().to(result) for result in results]
    gradients = torch.autograd.grad(results, inputs, [seed * gain for seed in seeds])
    return [result.detach() for result in results] + [gradient / gain for gradient in gradients]


def assert_within_tolerance(found, plain, exact, inputs, dtype=None):
    """`found` is within the tolerance that `plain(inputs)` and `exact(inputs)` set, on the reference back end."""
    with use_backend("reference"):
        right = yardstick(plain, exact, inputs, dtype)
    faults = right.faults(found)
    assert not faults, "; ".join(faults)
    return right


def assert_matches(function, formula, inputs):
    """`function` computes the plain-PyTorch `formula`, and its gradients, within the derived tolerance."""
    ours, exact = outputs_and_gradients(function, inputs), partial(outputs_and_gradients, formula)
    assert {tensor.dtype for tensor in ours} == {inputs[0].dtype}
    assert_within_tolerance(ours, partial(exact, gain=backward_gain(inputs[0].dtype)), exact, inputs)
