"""What splitting a number into pieces, and half types, could get wrong."""

from functools import partial

import pytest
import torch

from g2n2_ext import node_update, pair_linear, pair_matmul, use_backend
from g2n2_ext.bench.machine import use_precision
from tests.ops import cases
from tests.targets import TARGETS, outputs_and_gradients

pytest.importorskip("triton")
ON_TRITON = [target for target in TARGETS if target.values[0].backend == "triton"]


def on(dtype):
    return pytest.mark.parametrize("target", [t for t in ON_TRITON if t.values[0].dtype == dtype], indirect=True)


@on(torch.float32)
@pytest.mark.filterwarnings("ignore:invalid value")  # NumPy, in the interpreter
@pytest.mark.parametrize("precision", ["float32", "tf32"])
@pytest.mark.parametrize(("name", "size"), [("linear-joined", 4), ("matvec", 4), ("matmul", 4), ("matmul", 50)])
def test_an_infinite_input_gives_the_infinities_of_plain_pytorch(name, size, precision, target):
    case, layout = cases.EACH_OP[name], target.layout([size])
    inputs = case.inputs(target, layout)
    inputs[0][1, 0], inputs[0][-1, 1] = torch.inf, -torch.inf
    with use_precision(precision):
        found = outputs_and_gradients(partial(case.op, layout), inputs)
    exact = outputs_and_gradients(partial(case.formula, [size]), [tensor.double() for tensor in inputs])
    assert exact[0].isinf().any()
    for ours, right in zip(found, exact, strict=True):
        torch.testing.assert_close(ours.double(), right, rtol=1e-3, atol=1e-3, equal_nan=True)


@on(torch.float32)
def test_tf32_rounds_its_operands_and_so_shrinks_nothing(target):
    """Cutting positive operands to 10 bits makes their products 7e-4 too small."""
    layout = target.layout([50])
    a, b, weight = (torch.rand(shape, device=target.device) for shape in ((2500, 2), (2500, 2), (16, 2)))
    products = (lambda a, b: pair_matmul(a, b, layout)), (lambda a, w: pair_linear(a, layout, w, 0 * w[:, 0]))
    for op, inputs in zip(products, ((a, b), (a, weight)), strict=True):
        with use_precision("tf32"):
            found = op(*inputs)
        exact = op(*[tensor.double() for tensor in inputs])
        assert abs((found / exact).mean() - 1) < 2e-5


@on(torch.float16)
@pytest.mark.parametrize("hidden", [64, 200, 300], ids=["narrow", "in-registers", "in-memory"])
def test_layer_norm_subtracts_the_mean_gradient_before_it_is_rounded(hidden, target):
    """All hidden units get nearly one gradient, 100× larger than what the subtraction leaves of it."""
    layout = target.layout([20])
    scale, shift = torch.ones(hidden), torch.full((hidden,), 10.0)  # GELU's slope is 1 there
    weights = torch.randn(hidden, 8), scale, shift, 1 + 0.01 * torch.randn(1, hidden)
    inputs = [tensor.to(target.device, target.dtype) for tensor in (torch.randn(20, 8), *weights)]

    def update(x, *weights):
        return node_update(x, layout, *weights)

    found = outputs_and_gradients(update, inputs)[1]
    with use_backend("reference"):
        exact = outputs_and_gradients(update, [t.double() for t in inputs])[1]
    assert (found - exact).norm() < 2 * torch.finfo(torch.float16).eps * exact.norm()
