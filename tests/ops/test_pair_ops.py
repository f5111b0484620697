"""Every pair op against its formula, on every back end."""

from functools import partial

import pytest
import torch

import g2n2_ext as ext
from g2n2_ext import PairLayout
from tests import formulas
from tests.ops import cases
from tests.ops.cases import each_op
from tests.ops.recording import record_every_op
from tests.targets import Target, assert_matches, outputs_and_gradients

SIZES = [3, 0, 1, 6, 2, 0]
EVERY_CASE = cases.EACH_OP | cases.MORE_WIDTHS
CPU_PATHS = [
    "pool-1-max",
    "pool-5-mean",
    "matvec-1-1",
    "aggregate-7",
    "transpose-1",
    "transpose-19",
    "distances",
]  # that large graphs reach


def check(case, target, sizes, arrange=lambda tensor: tensor):
    layout = target.layout(sizes)
    inputs = [arrange(tensor) for tensor in case.inputs(target, layout)]
    assert_matches(partial(case.op, layout), partial(case.formula, sizes), inputs)


@pytest.mark.parametrize("case", EVERY_CASE.values(), ids=EVERY_CASE)
def test_values_and_gradients(case, target):
    check(case, target, SIZES)


@pytest.mark.parametrize("name", ["matmul", "matvec", "aggregate", "pool-graph-max", "update", "linear", *CPU_PATHS])
def test_a_large_graph_among_small_ones(name, target):
    check(EVERY_CASE[name], target, [2, 35, 5] if target.interpreted else [2, 150, 5, 33, 70])


@pytest.mark.parametrize("name", ["matmul-35", "aggregate-32", "update-32", "update-67", "linear-joined"])
def test_many_graphs(name, target):
    if target.interpreted:
        pytest.skip("too slow in the interpreter")
    check(EVERY_CASE[name], target, torch.randint(0, 30, (300 if target.device == "cuda" else 24,)).tolist())


@each_op
def test_sliced_inputs(case, target):
    check(case, target, [3, 2], lambda tensor: torch.stack([tensor, tensor], -1)[..., 1])


@each_op
def test_stride_zero_upstream_gradient(case, target):
    layout = target.layout([3, 2])
    inputs = [tensor.requires_grad_() for tensor in case.inputs(target, layout)]
    out = case.op(layout, *inputs)
    expanded = torch.autograd.grad(out.sum(), inputs, retain_graph=True)
    assert all(map(torch.equal, expanded, torch.autograd.grad(out, inputs, torch.ones_like(out))))


@each_op
@pytest.mark.parametrize("sizes", [[], [0, 0]], ids=["no-graphs", "empty-graphs"])
def test_empty_batches(case, target, sizes):
    layout = target.layout(sizes)
    out, *gradients = outputs_and_gradients(partial(case.op, layout), case.inputs(target, layout))
    assert len(out) == (len(sizes) if case.result == "B" else 0)
    assert not any(tensor.any() for tensor in (out, *gradients))


@each_op
def test_a_nan_graph_leaves_its_batch_mates_alone(case, target):
    layout = target.layout([3, 4, 2])
    middle = {"P": slice(9, 25), "N": slice(3, 7), "B": slice(1, 2)}
    units = [case.result, *[shape[0] for shape in case.shapes]]
    inputs = case.inputs(target, layout)
    clean = outputs_and_gradients(partial(case.op, layout), inputs)
    for tensor, unit in zip(inputs, units[1:], strict=True):
        if unit in middle:
            tensor[middle[unit]] = torch.nan
    spoilt = outputs_and_gradients(partial(case.op, layout), inputs)
    assert spoilt[0][middle[case.result]].isnan().any()
    for before, after, unit in zip(clean, spoilt, units, strict=True):
        if unit in middle:
            after[middle[unit]] = before[middle[unit]]
            assert torch.equal(before, after)


@each_op
def test_spare_rows_are_not_read_and_come_out_as_zero(case, target):
    sizes = [3, 1, 4]
    layout = PairLayout.with_capacity(graphs=4, nodes=11, pairs=170, max_size=6, device=target.device)
    layout.refill_([6, 5]).refill_(sizes)
    spare = {"P": 170 - 26, "N": 11 - 8, "B": 1}

    def extend(tensor, unit, value):
        return torch.cat([tensor, tensor.new_full((spare.get(unit, 0), *tensor.shape[1:]), value)])

    def check_spare_gradient(unit, grad):
        assert not grad[-spare[unit] :].any()

    def padded(*inputs):
        extended = [extend(tensor, shape[0], torch.nan) for tensor, shape in zip(inputs, case.shapes, strict=True)]
        for tensor, shape in zip(extended, case.shapes, strict=True):
            if shape[0] in spare:
                tensor.register_hook(partial(check_spare_gradient, shape[0]))
        out, count = case.op(layout, *extended), spare[case.result]
        assert not out[-count:].any()
        out.register_hook(lambda grad: extend(grad[:-count], case.result, torch.nan))
        return out[:-count]

    assert_matches(padded, partial(case.formula, sizes), case.inputs(target, target.layout(sizes)))


@each_op
def test_two_runs_agree_bit_for_bit(case, target):
    layout = target.layout([3, 2] if target.interpreted else [20, 7, 41] * 4)
    inputs = case.inputs(target, layout)
    first, second = (outputs_and_gradients(partial(case.op, layout), inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))
    with torch.no_grad():
        assert torch.equal(case.op(layout, *inputs), first[0])


def test_ties_share_the_gradient_of_a_maximum(target):
    pairs = torch.zeros(9, 1, dtype=target.dtype, device=target.device, requires_grad=True)
    ext.pair_pool(pairs, target.layout([3]), "node", "max")[:, 1].sum().backward()
    assert pairs.grad.flatten().tolist() == [0, 0.5, 0.5, 0.5, 0, 0.5, 0.5, 0.5, 0]


def test_layer_norm_survives_a_large_mean(target):
    case, layout = cases.node_update(4, 48, 3), target.layout([9])
    inputs = case.inputs(target, layout)
    inputs[1] += 30
    assert_matches(partial(case.op, layout), lambda *tensors: formulas.mlp(*tensors), inputs)


@each_op
def test_gradcheck(case):
    layout = PairLayout.from_sizes([2, 0, 3])
    inputs = [tensor.requires_grad_() for tensor in case.inputs(Target("reference", dtype=torch.float64), layout)]
    assert torch.autograd.gradcheck(partial(case.op, layout), inputs, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(partial(case.op, layout), inputs, fast_mode=True)


def test_opcheck(device):
    calls = record_every_op(device)
    assert len(calls) == (29 if device.type == "cpu" else 24)
    for op, args in calls.items():
        differentiable = "backward" not in op.name()
        args = [
            a.detach().requires_grad_(differentiable and a.is_floating_point()) if isinstance(a, torch.Tensor) else a
            for a in args
        ]
        torch.library.opcheck(op, args)
