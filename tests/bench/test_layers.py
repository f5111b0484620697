import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from g2n2_ext.bench import compare
from g2n2_ext.bench.layers import LayerProblem
from g2n2_ext.bench.machine import use_precision
from g2n2_ext.bench.measure import peak_memory
from g2n2_ext.bench.plain import PLAIN
from g2n2_ext.bench.workloads import WORKLOADS, Workload, parse_sizes

CPU = torch.device("cpu")
EAGER = ["dense", "packed", "looped"]


def contender(workload, name, device=CPU):
    contenders = LayerProblem(workload, device, "float32").contenders()
    return next(contender for contender in contenders if contender.name == name)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float64", "autocast"])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("model", ["g2n2", "ppgn", "attention", "triangle"])
def test_every_contender_gives_the_float64_answer(device, model, precision, training):
    workload = Workload("small", "", (5, 1, 9), 6, 8, model, layers=2, dropin=True)
    with use_precision(precision):
        comparison = compare(LayerProblem(workload, device, precision, training).case(EAGER), seconds=0)
    assert [entry.note for entry in comparison.measurements] == [""] * (2 + len(PLAIN[model]))
    assert comparison.speed_up() > 0


@pytest.mark.parametrize(("model", "name"), [("g2n2", "looped"), ("ppgn", "dense"), ("triangle", "looped")])
def test_flops_are_those_that_torch_counts(model, name):
    workload = Workload("small", "", (7, 7), 6, 4, model, layers=2)
    step = contender(workload, name).prepare()
    with FlopCounterMode(display=False) as counter:
        step()
    assert counter.get_total_flops() == workload.flops


@pytest.mark.parametrize(("model", "name"), [(model, name) for model in PLAIN for name in PLAIN[model]])
@pytest.mark.parametrize("layers", [1, 3])
def test_memory_estimate_is_a_close_upper_bound(model, name, layers):
    baseline = contender(Workload("skewed", "", (40, 9, 12, 20), 16, 16, model, layers), name)
    peak = peak_memory(baseline.prepare(), CPU)
    assert peak < baseline.memory < 2.5 * peak


def test_three_layers_take_a_third_of_the_packed_memory_and_grow_linearly(device):
    small = WORKLOADS["stack-128"]
    large = dataclasses.replace(small, sizes=small.sizes * 2)
    ours, packed, doubled = (
        peak_memory(contender(workload, name, device).prepare(), device)
        for workload, name in ((small, "ours"), (small, "packed"), (large, "ours"))
    )
    assert ours <= packed / 3
    assert doubled <= 2.05 * ours


@pytest.mark.parametrize("sizes", [(5,), (2, 3), (20, 9)])
def test_at_width_1_cancelling_gradients_neither_fail_nor_blunt_the_check(sizes):
    case = LayerProblem(Workload("narrow", "", sizes, 1, 1), CPU, "float32").case(EAGER)
    assert not compare(case, seconds=0).faults and max(case.yardstick.tolerances[:2]) < 0.01


def test_no_flipped_relu_blunts_the_check_of_a_ppgn():
    case = LayerProblem(Workload("ppgn", "", (18,) * 16, 0, 64, "ppgn", layers=2), CPU, "float32").case(EAGER)
    assert not compare(case, seconds=0, brief=True).faults and max(case.yardstick.tolerances) < 2e-5


def test_a_workload_too_large_to_check_is_refused_before_allocating():
    with pytest.raises(ValueError, match="float64 needs about"):
        LayerProblem(Workload("huge", "", (16_000,) * 8, 512, 512), CPU, "float32")


def test_sizes_can_repeat():
    assert parse_sizes("2x3, 4 1X5") == (3, 3, 4, 5)
