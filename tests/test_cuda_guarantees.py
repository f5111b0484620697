"""Every public op on a side stream, in a replay, repeated, without a sync, and past 2³¹ elements.

tests/test_toolchain_cuda.py does this for the layers and models. What needs no GPU also runs on the CPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import g2n2_ext as ext
from g2n2_ext.bench.machine import PRECISIONS, use_precision
from g2n2_ext.bench.measure import capture, relative_error
from g2n2_ext.memory import free_memory

WIDTH, HIDDEN = 16, 32
SIZES = (40, 1, 0, 17, 5)


class Op(NamedTuple):
    function: Callable  # of the layout and the inputs
    shapes: list[tuple]  # of the inputs, where "P" and "N" stand for the numbers of pairs and nodes

    def draw(self, layout, dtype=torch.float32):
        rows = {"P": layout.num_pairs, "N": layout.num_nodes}
        inputs = []
        for first, *rest in self.shapes:
            tensor = torch.randn(rows.get(first, first), *rest, device=layout.device, dtype=dtype)
            inputs.append((tensor if first in rows else tensor / WIDTH**0.5).requires_grad_())
        return inputs

    def step(self, layout, inputs):
        """The result, and the gradients of half its sum of squares."""
        out = self.function(layout, *inputs)
        return [out.detach(), *torch.autograd.grad(out, inputs, out.detach())]


def pair_update(layout, pairs, hidden, norm_scale, norm_shift, output, *four):
    return ext.pair_update(pairs, layout, hidden, norm_scale, norm_shift, output, hadamard=four[:2], product=four[2:])


def assignment_total(layout, pairs):
    """A problem for each graph, of at most its size. Its costs come from the first pairs of the batch."""
    size = layout.sizes.clamp(max=WIDTH)
    cost = pairs[:WIDTH] * pairs[WIDTH : WIDTH + layout.num_graphs, None]
    return ext.linear_assignment(cost, size, size, check=False).total


PAIRS, NODES, SQUARE = ("P", WIDTH), ("N", WIDTH), (WIDTH, WIDTH)
MLP_TAIL = [(HIDDEN,), (HIDDEN,), (WIDTH, HIDDEN)]
PAIR_OPS = {
    "pair_matmul": Op(lambda layout, a, b: ext.pair_matmul(a, b, layout), [PAIRS, PAIRS]),
    "pair_matvec": Op(lambda layout, pairs, x: ext.pair_matvec(pairs, x, layout), [PAIRS, NODES]),
    "pair_aggregate": Op(lambda layout, *given: ext.pair_aggregate(*given, layout), [PAIRS, NODES, (WIDTH, *SQUARE)]),
    "pair_update": Op(pair_update, [PAIRS, (HIDDEN, 3 * WIDTH), *MLP_TAIL, *[SQUARE] * 4]),
    "node_update": Op(lambda layout, x, *w: ext.node_update(x, layout, *w), [NODES, (HIDDEN, WIDTH), *MLP_TAIL]),
    "pair_linear": Op(lambda layout, pairs, *w: ext.pair_linear(pairs, layout, *w), [PAIRS, SQUARE, (WIDTH,)]),
    "pair_attention": Op(lambda layout, *given: ext.pair_attention(*given, layout, heads=2), [PAIRS] * 4),
    "pair_norm": Op(lambda layout, pairs, other: other * ext.pair_norm(pairs, layout), [PAIRS, PAIRS]),
    "node_norm": Op(lambda layout, x, other: other * ext.node_norm(x, layout), [NODES, NODES]),
    "pair_pool": Op(lambda layout, pairs: ext.pair_pool(pairs, layout, reduce="mean"), [PAIRS]),
    "node_pool": Op(lambda layout, x: ext.node_pool(x, layout, reduce="max"), [NODES]),
    "pair_diag": Op(lambda layout, x: ext.pair_diag(x, layout), [NODES]),
    "pair_transpose": Op(lambda layout, pairs: ext.pair_transpose(pairs, layout), [PAIRS]),
    "pair_distances": Op(lambda layout, pos: ext.pair_distances(pos, layout), [("N", 3)]),
}
OPS = PAIR_OPS | {
    "linear_assignment": Op(assignment_total, [PAIRS]),
    "matching_distance": Op(lambda layout, a, b: ext.matching_distance(a, layout, b, layout), [NODES, NODES]),
    "matching_cdist": Op(lambda layout, a, b: ext.matching_cdist(a, layout, b, layout), [NODES, NODES]),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_every_public_op_is_here():
    assert set(OPS) == {name for name in ext.__all__ if name.startswith(("pair_", "node_", "linear_", "matching_"))}


@each_op
@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
def test_repeats_are_equal_bit_for_bit(op, precision, device):
    layout = ext.PairLayout.from_sizes(SIZES * (40 if device.type == "cuda" else 1), device)
    inputs = [(tensor / 8).detach().requires_grad_() for tensor in op.draw(layout, PRECISIONS[precision])]
    with use_precision(precision):
        first = op.step(layout, inputs)
        for _ in range(3):
            assert_equal(op.step(layout, inputs), first)


@each_op
def test_a_replay_serves_new_batches(op, device):
    """Padding rows hold NaN. On a CPU the fixed-capacity step is called again, in place of a replay."""
    fixed = ext.PairLayout.with_capacity(len(SIZES), nodes=70, pairs=2000, max_size=40, device=device)
    buffers, sizes = op.draw(fixed), torch.zeros(len(SIZES), dtype=torch.long, device=device)

    def fixed_step():
        return op.step(fixed.refill_(sizes, check=False), buffers)

    replay, results = capture(fixed_step) if device.type == "cuda" else (None, None)
    for new_sizes in SIZES, (2, 3, 1, 0, 4), (14,) * 5:
        layout = ext.PairLayout.from_sizes(new_sizes, device)
        inputs = op.draw(layout)
        sizes.copy_(layout.sizes)
        for buffer, tensor in zip(buffers, inputs, strict=True):
            buffer.detach().fill_(torch.nan)[: len(tensor)] = tensor.detach()
        if replay:
            replay()
        expected = op.step(layout, inputs)
        real = [found[: len(wanted)] for found, wanted in zip(results or fixed_step(), expected, strict=True)]
        assert relative_error(real, expected) < 100 * torch.finfo(torch.float32).eps


@pytest.mark.cuda
@each_op
def test_kernels_run_on_the_current_stream(op):
    layout = ext.PairLayout.from_sizes(SIZES, "cuda")
    inputs, busy = op.draw(layout), torch.ones(8192, 8192, device="cuda")
    expected, late = op.step(layout, inputs), [torch.full_like(tensor, torch.nan) for tensor in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):  # a kernel on another stream would start before the inputs are filled
            busy @ busy
        filled = [buffer.copy_(tensor.detach()).requires_grad_() for buffer, tensor in zip(late, inputs, strict=True)]
        found = op.step(layout, filled)
    torch.cuda.synchronize()
    assert_equal(found, expected)


@pytest.mark.cuda
@each_op
def test_a_step_never_waits_for_the_device(op):
    layout = ext.PairLayout.from_sizes(SIZES, "cuda")
    inputs = op.draw(layout)
    expected = op.step(layout, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = op.step(layout, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(found, expected)


@pytest.mark.parametrize("name", [name for name, op in PAIR_OPS.items() if PAIRS in op.shapes] + ["pair_diag"])
def test_more_than_two_billion_elements(name, device):
    """The last graph of a large batch gets what it gets alone. A CPU only tries the test out, on three graphs."""
    op, size, dtype = OPS[name], 32, torch.bfloat16
    graphs = 2**31 // (size * size * WIDTH) + 2 if device.type == "cuda" else 3
    if device.type == "cuda" and free_memory(device) < 70 * 2**30:
        pytest.skip("needs 70 GiB of free GPU memory")
    large, single = (ext.PairLayout.from_sizes([size] * count, device) for count in (graphs, 1))
    rows = {"P": size * size, "N": size}
    inputs = op.draw(large, dtype)
    alone = [
        tensor[-rows.get(shape[0], len(tensor)) :].detach().clone().requires_grad_()
        for tensor, shape in zip(inputs, op.shapes, strict=True)
    ]
    count = 1 + sum(shape[0] in rows for shape in op.shapes)  # the weights' gradients are sums over the whole batch
    expected = op.step(single, alone)[:count]
    try:
        found = [ours[-len(wanted) :].clone() for ours, wanted in zip(op.step(large, inputs), expected, strict=False)]
    finally:
        inputs.clear()
        torch.cuda.empty_cache()
    assert relative_error(found, expected) <= 4 * torch.finfo(dtype).eps
