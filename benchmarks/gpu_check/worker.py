"""What the stages run in processes of their own: python -m benchmarks.gpu_check.worker --help"""

import contextlib
import hashlib
import json
import os
import statistics
import subprocess
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import typer
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_check.jobs import ROOT
from benchmarks.gpu_check.workloads import workloads
from g2n2_ext import bench, use_backend
from g2n2_ext.bench.harness import skip_reason
from g2n2_ext.bench.layers import LayerProblem
from g2n2_ext.bench.machine import describe_machine, use_precision
from g2n2_ext.bench.measure import Step, capture, peak_memory, relative_errors, synchronize, time_step
from g2n2_ext.bench.workloads import Workload, parse_sizes
from g2n2_ext.cli import run_app
from g2n2_ext.devices import choose_device, first_line
from g2n2_ext.files import write_json

TIMING_SECONDS = 0.2
PROFILED_STEPS = 7
LAUNCH_FACTS = ("grid", "block", "registers per thread", "shared memory")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def choose(context: typer.Context, dry_run: bool = False) -> None:
    context.obj = choose_device("cpu" if dry_run else "cuda")
    context.with_resource(use_backend("triton"))  # so that a kernel that fails cannot hide behind a fallback


def _problem(context: typer.Context, name: str, precision: str) -> LayerProblem:
    context.with_resource(use_precision(precision))
    entry = workloads(dry_run=context.obj.type == "cpu")[name]
    sizes = parse_sizes(entry["sizes"])
    workload = Workload(name, f"{len(sizes):,} graph(s)", sizes, entry["node_width"], entry["pair_width"])
    return LayerProblem(workload, context.obj, precision)


@app.command()
def machine(result: Path, commit: str = "") -> None:
    """Record the hardware, the versions, the commit, and a digest of each kernel file."""
    if not commit and (ROOT / ".git").exists():
        commit = subprocess.check_output(["git", "describe", "--always", "--dirty", "--abbrev=40"], text=True).strip()
    sources = sorted([*ROOT.glob("kernels/**/*.py"), *ROOT.glob("csrc/cuda/*")])
    digests = {str(path.relative_to(ROOT)): hashlib.sha256(path.read_bytes()).hexdigest() for path in sources}
    facts = describe_machine() | {"CUDA": torch.version.cuda, "commit": commit or None}
    write_json(result, facts | {"sha256": digests})
    print(f"GPU {facts['GPU']}, torch {facts['torch']}, Triton {facts['triton']}, CUDA solver {facts['CUDA solver']}")


@app.command()
def step(context: typer.Context, name: str, precision: str, contender: str = "ours", profiled: bool = False) -> None:
    """Run one step, which fills the compilers' caches. With --profiled, run a second for Nsight Compute."""
    problem = _problem(context, name, precision)
    (chosen,) = (entry for entry in problem.contenders([contender]) if entry.name == contender)
    if reason := skip_reason(chosen, problem.device):
        print(f"skipped: {reason}")
        return
    run = chosen.prepare()
    run()
    synchronize(problem.device)
    if profiled and problem.device.type == "cuda":
        with torch.cuda.profiler.profile():
            run()
            synchronize(problem.device)


@app.command()
def measure(context: typer.Context, name: str, precision: str, result: Path) -> None:
    """Time our step and each of its kernels, then check it. A wrong step's times still calibrate the cost model."""
    problem = _problem(context, name, precision)
    (ours,), device = problem.contenders([]), problem.device
    eager, faults = ours.prepare(), list[str]()
    found: dict[str, Any] = {"workload": name, "precision": precision, "faults": faults}

    @contextlib.contextmanager
    def part(label: str) -> Iterator[None]:
        """One that raises is a fault, and the later parts still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            faults.append(f"{label}: {first_line(error)}")
        write_json(result, found)

    def microseconds(run: Step) -> float:
        return round(1e6 * time_step(run, device, TIMING_SECONDS, enough=TIMING_SECONDS).seconds, 1)

    answers, profiled = {"eager": ours.answer(eager())}, eager
    with part("eager"):
        found |= {"eager_us": microseconds(eager), "peak_bytes": peak_memory(eager, device)}
    if device.type == "cuda":
        with part("replay"):
            replay, refilled = capture(eager)
            found["replay_us"] = microseconds(replay)
            answers["replay"], profiled = ours.answer(refilled), replay  # in a replay, no kernel waits for the host
    with part("profile"):  # after the timings, since the profiler slows later launches
        found["kernels"] = kernel_times(profiled, device) or kernel_times(eager, device)
        if not found["kernels"]:
            raise ValueError("the profiler saw no launches")
    with part("check"):
        right = problem.case([]).yardstick
        found["tolerances"] = [f"{limit:.2e}" for limit in right.tolerances]  # as text, since JSON has no infinity
        for mode, answer in answers.items():
            found[f"{mode}_errors"] = [f"{error:.2e}" for error in relative_errors(answer, right.expected)]
            faults += [f"{mode}: {fault}" for fault in right.faults(answer)]

    times = [f"{mode} {found[key]:,.0f} µs" for mode in answers if (key := f"{mode}_us") in found]
    summary = ", ".join([*times, f"{len(found.get('kernels', []))} launches", *faults])
    if faults:
        raise ValueError(summary)
    print(summary)


def kernel_times(run: Step, device: torch.device) -> list[dict[str, Any]]:
    """A step's launches in order, each with its median time. Without a GPU, our ops stand in for the kernels."""
    on_gpu = device.type == "cuda"
    traces = []
    for _ in range(PROFILED_STEPS if on_gpu else 1):
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            run()
            synchronize(device)
        with tempfile.TemporaryDirectory() as folder:
            profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
            traces.append(json.loads(Path(path).read_text())["traceEvents"])
    cache = Path(os.environ.get("TRITON_CACHE_DIR", Path.home() / ".triton/cache"))
    return median_launches(traces, triton_kernels={cubin.stem for cubin in cache.glob("*/*.cubin")})


def median_launches(traces: Sequence[list[dict[str, Any]]], triton_kernels: set[str]) -> list[dict[str, Any]]:
    """From one Chrome trace a step. The profiler can lose events, so only the traces with the most are used."""

    def is_ours(event: dict[str, Any]) -> bool:
        return event["name"] in triton_kernels or event["name"].startswith("g2n2_ext::")

    def is_launch(event: dict[str, Any]) -> bool:
        category = event.get("cat")
        return category in ("kernel", "gpu_memcpy", "gpu_memset") or (category == "cpu_op" and is_ours(event))

    steps = [sorted(filter(is_launch, trace), key=lambda event: event["ts"]) for trace in traces]
    complete = [launches for launches in steps if len(launches) == max(map(len, steps))]
    return [
        {"name": events[0]["name"], "ours": is_ours(events[0]), "us": statistics.median(e["dur"] for e in events)}
        | {fact: value for fact, value in events[0].get("args", {}).items() if fact in LAUNCH_FACTS}
        for events in zip(*complete, strict=True)
    ]


@app.command()
def compare(context: typer.Context, name: str, precision: str, result: Path, baselines: list[str]) -> None:
    """Ours beside these baselines, eager and replayed."""
    problem = _problem(context, name, precision)
    comparison = bench.compare(problem.case(baselines), TIMING_SECONDS, brief=problem.device.type == "cpu")
    bench.save_json([comparison], result)
    bench.print_table(comparison)
    if comparison.faults:
        raise ValueError("; ".join(comparison.faults))
    rivals = {mode: rival for mode in comparison.modes if (rival := comparison.fastest_baseline(mode))}
    print(", ".join(f"{mode} {comparison.speed_up(mode) or 0:.2f}× {rival.name}" for mode, rival in rivals.items()))


if __name__ == "__main__":
    run_app(app)
