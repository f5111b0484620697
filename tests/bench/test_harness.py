import json
import math
import time

import pytest
import torch

from g2n2_ext.bench import (
    Case,
    Comparison,
    Contender,
    Measurement,
    compare,
    print_summary,
    print_table,
    save_chart,
    save_json,
)
from g2n2_ext.bench.measure import Timing, peak_memory, relative_error, time_step
from g2n2_ext.bench.tolerance import Yardstick, yardstick


def doubling(device, *contenders):
    return Case("double", "[bold]2 $x^$", device, contenders, Yardstick([torch.full((4,), 2.0).double()], [1e-6]))


def test_only_right_answers_are_timed(device):
    x = torch.ones(4, device=device)
    case = doubling(
        device,
        Contender("right", lambda: lambda: [x + x], ours=True, capturable=True),
        Contender("off", lambda: lambda: [x * 2.001]),
        Contender("nan", lambda: lambda: [x * math.nan]),
        Contender("raises", lambda: 1 / 0),
        Contender("huge", pytest.fail, memory=2**60),
        Contender("absent", pytest.fail, skip="not installed"),
    )
    comparison = compare(case, seconds=0)
    right, *others = comparison.measurements
    assert list(right.timings) == (["eager", "replay"] if device.type == "cuda" else ["eager"])
    assert [entry.status for entry in others] == ["wrong", "wrong", "failed", "skipped", "skipped"]
    assert not any(entry.timings for entry in others)
    assert len(comparison.faults) == 3 and comparison.speed_up() is None


def test_error_is_that_of_the_worst_tensor():
    ones = torch.ones(4)
    assert relative_error([ones, ones * 3], [ones, ones * 2]) == 0.5
    assert relative_error([ones], [ones * 0]) == 1
    assert relative_error([ones[:1]], [ones]) == math.inf


def test_each_tensor_has_a_tolerance_of_its_own():
    def compute(inputs):
        (x,) = inputs
        return [x * 2, (x + 1e4) - 1e4, x * 0]

    x = torch.randn(100)
    right, (exact, cancelled, zeros) = yardstick(compute, compute, [x]), compute([x])
    assert right.tolerances[0] == 4 * 2**-23 and 1e-4 < right.tolerances[1] < 1e-2
    assert not right.faults([exact, cancelled * 1.0001, zeros])
    assert [line[:8] for line in right.faults([exact * 1.0001, cancelled, zeros + 1e-9])] == ["tensor 0", "tensor 2"]


def test_peak_memory_counts_what_is_alive_at_once(device):
    def step():
        for _ in range(3):
            pair = [torch.empty(2**16, device=device) for _ in range(2)]
            del pair

    assert peak_memory(step, device) == 2 * 4 * 2**16


def test_time_is_per_call(monkeypatch):
    calls = []
    monkeypatch.setattr(time, "perf_counter", lambda: len(calls) / 1024)
    assert time_step(lambda: calls.append(1), torch.device("cpu"), 0.1)[:2] == (1 / 1024, 0)


def test_reports_hold_the_speed_up_over_the_fastest_baseline(tmp_path, capsys):
    def comparison(name, *times):
        entries = [
            Measurement(f"[red]$c_{k}^$", k == 0, error=0, memory=2**20, timings={"eager": Timing(seconds, 0.1, 5)})
            for k, seconds in enumerate(times)
        ]
        return Comparison(name, "[bold] $x^$", entries, best_seconds=0.25, pairs=1024)

    comparisons = [comparison("a", 1, 9, 2), comparison("b", 1, 8, 20)]
    print_table(comparisons[0])
    print_summary(comparisons)
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("[bold] $x^$", "[red]$c_1^$", "9.00×", "25.0%", "geometric mean: 4.00×"))
    save_json(comparisons, tmp_path / "out.json")
    assert [case["speed_up"]["eager"] for case in json.loads((tmp_path / "out.json").read_text())["cases"]] == [2, 8]
    save_chart(comparisons, tmp_path / "out.png")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
