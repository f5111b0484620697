"""The workloads of `g2n2 bench` under pytest-benchmark: `pytest benchmarks/test_layers.py -k "mutag and cpu"`."""

import functools

import pytest
import torch

from g2n2_ext.bench.harness import skip_reason
from g2n2_ext.bench.layers import LayerProblem
from g2n2_ext.bench.machine import PRECISIONS, use_precision
from g2n2_ext.bench.measure import capture, peak_memory, synchronize
from g2n2_ext.bench.plain import BASELINES
from g2n2_ext.bench.workloads import WORKLOADS

SETTINGS = [("cpu", "float32"), *(("cuda", precision) for precision in PRECISIONS if torch.cuda.is_available())]
RUNS = [
    (workload.name, device, precision, contender, mode)
    for device, precision in SETTINGS
    for workload in WORKLOADS.values()
    for contender in ("ours", *BASELINES)
    for mode in (("eager", "replay") if device == "cuda" else ("eager",))
]


@functools.lru_cache(maxsize=1)
def build_case(workload, device, precision):
    return LayerProblem(WORKLOADS[workload], torch.device(device), precision).case()


@pytest.mark.parametrize(("workload", "device", "precision", "name", "mode"), RUNS)
def test_forward_and_backward(benchmark, workload, device, precision, name, mode):
    with use_precision(precision):
        case = build_case(workload, device, precision)
        contender = next(contender for contender in case.contenders if contender.name.startswith(name))
        if reason := skip_reason(contender, case.device):
            pytest.skip(reason)
        step = contender.prepare()
        result = step()
        benchmark.extra_info["peak_memory"] = peak_memory(step, case.device)
        if mode == "replay":
            step, result = capture(step)
            step()
        assert not case.yardstick.faults(contender.answer(result), contender.least_tolerance)
        benchmark.group = f"{case.name}, {device}, {mode}"
        benchmark(lambda: (step(), synchronize(case.device)))
