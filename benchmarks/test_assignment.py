"""The solver's workloads under pytest-benchmark: `pytest benchmarks/test_assignment.py -k "uniform and cpu"`."""

import functools

import pytest
import torch

from g2n2_ext.bench.assignment import WORKLOADS
from g2n2_ext.bench.measure import synchronize

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@functools.lru_cache(maxsize=1)
def build_case(workload, device):
    return WORKLOADS[workload].case(torch.device(device))


@pytest.mark.parametrize(
    ("workload", "device", "name"),
    [(key, d, name) for d in DEVICES for key, workload in WORKLOADS.items() for name in workload.contenders(d)],
)
def test_solver(benchmark, workload, device, name):
    case = build_case(workload, device)
    contender = next(contender for contender in case.contenders if contender.name == name)
    if contender.skip:
        pytest.skip(contender.skip)
    step = contender.prepare()
    assert not case.yardstick.faults(contender.answer(step()))
    benchmark.group = f"{case.name}, {device}"
    benchmark(lambda: (step(), synchronize(case.device)))
