"""What the shared tests of the ops do not reach in attention and triangle multiplication."""

from functools import partial

import pytest
import torch

import g2n2_ext as ext
from g2n2_ext import PairLayout, use_backend
from tests.ops import cases
from tests.ops.test_pair_ops import check
from tests.targets import Target, assert_matches


@pytest.mark.parametrize("name", ["attention", "triangle", "triangle-incoming"])
def test_a_large_graph_among_small_ones(name, target):
    check((cases.EACH_OP | cases.MORE_WIDTHS)[name], target, [2, 13, 5] if target.interpreted else [2, 70, 5, 33])


def test_triangle_multiplication_on_planes(target):
    if target.interpreted and target.dtype != torch.float32:
        pytest.skip("too slow in the interpreter")
    check(cases.triangle(5, incoming=True), target, [50])


def test_large_scores_do_not_overflow(target):
    sizes, case = [5, 3], cases.attention(4, 1)
    inputs = case.inputs(target, target.layout(sizes))
    inputs[0][:, 0], inputs[1][:, 0] = 128, -64  # every score is near -4096
    assert_matches(partial(case.op, target.layout(sizes)), partial(case.formula, sizes), inputs)

    query, key, left, right = (tensor.requires_grad_() for tensor in case.inputs(target, target.layout(sizes)))
    large = 1e4 if target.dtype == torch.float16 else 1e15
    out = ext.pair_attention(query * large, key * large, left, right, target.layout(sizes), 1)
    hardest = case.formula(sizes, (query * large).double(), (key * large).double(), left.double(), right.double())
    torch.testing.assert_close(out, hardest.to(out.dtype))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), (left, right)))


def test_dropout_follows_the_seed_on_every_back_end(target):
    layout = target.layout([5, 0, 2] if target.interpreted else [5, 0, 21])

    def dropped(*inputs, seed=3):
        torch.manual_seed(seed)
        return ext.pair_attention(*inputs, layout, 2, dropout=0.3)

    inputs = cases.attention(6, 2).inputs(target, layout)
    assert_matches(dropped, dropped, inputs)  # the second runs on the reference
    assert torch.equal(dropped(*inputs), dropped(*inputs))
    assert not torch.equal(dropped(*inputs), dropped(*inputs, seed=4))


def test_dropout_removes_weights_independently_at_its_rate():
    n, heads, rate = 24, 2, 0.25
    layout = PairLayout.from_sizes([n])
    zeros, marks = torch.zeros(n * n, heads * n), torch.eye(n).repeat(n, heads)  # channel l of a head shows weight l
    weights = torch.stack([ext.pair_attention(zeros, zeros, marks, zeros + n, layout, heads, rate) for _ in range(4)])
    kept = (weights > 0).view(4, n, n, heads, n).double()
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / (1 - rate)]))
    noise = (kept - (1 - rate)) / (rate * (1 - rate)) ** 0.5
    neighbours = [noise * noise.roll(1, axis) for axis in range(5)]
    for values in (noise, *neighbours, neighbours[1] * neighbours[1].roll(1, 2)):
        assert abs(values.mean()) < 5 * (2 / values.numel()) ** 0.5


def test_dropout_has_second_derivatives():
    layout = PairLayout.from_sizes([3, 2])

    def dropped(*inputs):
        torch.manual_seed(0)
        return ext.pair_attention(*inputs, layout, 2, dropout=0.5)

    inputs = [torch.randn(13, 4, dtype=torch.float64, requires_grad=True) for _ in range(4)]
    assert torch.autograd.gradcheck(dropped, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(dropped, inputs, fast_mode=True)


def test_a_huge_row_does_not_overflow_triangle_multiplication():
    layout, layer = PairLayout.from_sizes([4]), ext.nn.TriangleMultiplication(8)
    pairs = torch.randn(16, 8)
    pairs[3] *= 1e25
    with use_backend("reference"):
        expected = layer(pairs, layout)
    torch.testing.assert_close(layer(pairs, layout), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 4}, "4 heads do not divide 6 channels"),
        ({"heads": 0}, "heads must be a positive integer"),
        ({"heads": 2.0}, "heads must be a positive integer"),
        ({"heads": 2, "dropout": 1}, r"dropout must lie in \[0, 1\)"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ext.pair_attention(*torch.ones(4, 4, 6), PairLayout.from_sizes([2]), **options)
    with pytest.raises(ValueError, match=message):
        ext.nn.EdgeAttention(6, **options)


@pytest.mark.parametrize("name", ["attention", "triangle", "triangle-incoming"])
def test_three_threads_share_a_graph(name):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check((cases.EACH_OP | cases.MORE_WIDTHS)[name], Target("any"), [45, 3])
    finally:
        torch.set_num_threads(before)
