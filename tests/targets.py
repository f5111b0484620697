"""Where one test body runs, and the derived tolerance that it is held to."""

import importlib.util
from typing import NamedTuple

import pytest
import torch

from g2n2_ext import PairLayout, use_backend
from g2n2_ext.bench.measure import an_ulp_away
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


def rounded_anew(tensor):
    """float64 has no wider type to show its error. An ulp's change of the inputs makes it round differently."""
    return an_ulp_away(tensor) if tensor.dtype == torch.float64 else tensor


def largest_error(found, exact):
    return (found.double() - exact).abs().max().item() if exact.numel() else 0.0


def assert_within_tolerance(ours, exact, plain_error, name):
    """Our error is at most 4× that of plain PyTorch at the same dtype, or 4 ulps of the largest value."""
    assert ours.shape == exact.shape, name
    ulp = torch.finfo(ours.dtype).eps if torch.get_float32_matmul_precision() == "highest" else 2**-10  # TF32's
    error, allowed = largest_error(ours, exact), 4 * max(plain_error, ulp * largest_error(0 * exact, exact))
    assert error <= allowed, f"{name}: error {error:.3g}, plain PyTorch {plain_error:.3g}, allowed {allowed:.3g}"


def assert_matches(function, formula, inputs):
    """`function` computes the plain-PyTorch `formula`, and its gradients, within the derived tolerance.

    One ill-conditioned row can decide an error, and then two plain forms differ fivefold by luck. So plain PyTorch's
    error is measured on the inputs and on two copies that round differently, each against its own float64 result.
    """
    ours = outputs_and_gradients(function, inputs)
    plain_errors, gain = [], 1.1 if inputs[0].dtype == torch.float64 else 1
    with use_backend("reference"):
        for nudge in (1.02, 1.01, 1):
            nudged = [tensor * nudge for tensor in inputs]
            exact = outputs_and_gradients(formula, [tensor.double() for tensor in nudged])
            plain = outputs_and_gradients(formula, map(rounded_anew, nudged), gain)
            plain_errors.append(list(map(largest_error, plain, exact)))
    for place, errors in enumerate(zip(*plain_errors, strict=True)):
        assert ours[place].dtype == inputs[0].dtype
        assert_within_tolerance(ours[place], exact[place], max(errors), f"tensor {place}")
