"""Scores a layer's step, forward and backward, as an H100 would replay it.

python -m benchmarks.gpu_model.layer [--dtype float32|tf32|bfloat16] [--table] [workload ...]
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu_model
from benchmarks.gpu_model.absent_gpu import compiling_only
from g2n2_ext import PairLayout
from g2n2_ext.nn import G2N2Layer, PPGNLayer

# Graph sizes, widths, and the fastest baseline's replay time in float32, measured on an H100.
WORKLOADS = json.loads(Path(__file__).with_name("workloads.json").read_text())
MEASURED_OVER_MODEL = 1.27  # typical of the validation in docs/gpu-model.md
DTYPES = {"float32": torch.float32, "tf32": torch.float32, "bfloat16": torch.bfloat16}


def build_step(workload: Mapping[str, Any], precision: str) -> tuple[Callable[[], object], list[torch.Tensor]]:
    """A step, and the tensors that it differentiates: the features, then the weights.

    A workload without `node_width` is a PPGN layer's. `node_inputs` and `pair_inputs` are by default those widths.
    """
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    layout = PairLayout.from_sizes([int(size) for size in workload["sizes"].split()])
    pair_width, node_width = workload["pair_width"], workload.get("node_width")
    pair_inputs, node_inputs = workload.get("pair_inputs", pair_width), workload.get("node_inputs", node_width)
    shapes = [(layout.num_nodes, node_inputs)] * bool(node_width) + [(layout.num_pairs, pair_inputs)]
    widths = [(layout.num_nodes, node_width)] * bool(node_width) + [(layout.num_pairs, pair_width)]
    layer = (
        G2N2Layer(node_inputs, node_width, pair_inputs, pair_width)
        if node_width
        else PPGNLayer(pair_inputs, pair_width)
    )
    inputs = [torch.empty(shape, dtype=DTYPES[precision], requires_grad=True) for shape in shapes]
    seeds = [torch.empty(shape, dtype=DTYPES[precision]) for shape in widths]
    leaves = [*inputs, *layer.to(DTYPES[precision]).parameters()]
    return lambda: torch.autograd.grad(layer(*inputs, layout), leaves, seeds), leaves


def record(step: Callable[[], object]) -> list[gpu_model.Launch | gpu_model.TorchOp]:
    launches: list[gpu_model.Launch | gpu_model.TorchOp] = []
    with compiling_only(90, lambda compiled, launch: launches.append(launch)):
        step()  # what a layout or a plan computes only once is no part of a replay
        with gpu_model.recording() as launches:
            step()
    if not any(isinstance(launch, gpu_model.Launch) for launch in launches):
        raise RuntimeError("no kernel was recorded, so the step did not take the Triton back end")
    return launches


def add_workload_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--ppgn", action="store_true", help="a PPGN layer in place of the G²N² layer")
    parser.add_argument("--sizes", help="graph sizes in place of the workload's, such as '20 31 9'")
    for name in ("node-width", "pair-width", "node-inputs", "pair-inputs"):
        parser.add_argument(f"--{name}", type=int, help="in place of the workload's")


def chosen_workload(name: str, options: argparse.Namespace) -> dict[str, Any]:
    """The measured baseline stays only if the workload is the measured one."""
    fields = "sizes", "node_width", "pair_width", "node_inputs", "pair_inputs"
    changes = {field: getattr(options, field) for field in fields if getattr(options, field)}
    changes |= {"node_width": None} if options.ppgn else {}
    return WORKLOADS[name] | changes | ({"baseline_us": None} if changes or options.dtype != "float32" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    add_workload_options(parser)
    parser.add_argument("--table", action="store_true", help="show every launch")
    parser.add_argument("--seed", type=int, default=0, help="of the sample of blocks")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload is called {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")

    estimates, baselines = {}, {}
    for name in options.workloads or WORKLOADS:
        workload = chosen_workload(name, options)
        estimates[name] = gpu_model.estimate(record(build_step(workload, options.dtype)[0]), options.seed)
        baselines[name] = workload["baseline_us"]
        if options.table or not estimates[name].reliable:
            print(f"\n{name}")
            gpu_model.report(estimates[name])
    print(f"\nModelled, not measured: {options.dtype} on an H100")
    _print_summary(estimates, baselines if all(baselines.values()) else {})
    sys.exit(0 if all(found.reliable for found in estimates.values()) else "!!! some estimates are UNRELIABLE")


def _print_summary(estimates: dict[str, gpu_model.Estimate], baselines: dict[str, float]) -> None:
    def line(name: str, launches: object, us: float, baseline: float | None, reliable: bool) -> None:
        scaled = us * MEASURED_OVER_MODEL
        comparison = f"{baseline:13.0f}{baseline / scaled:9.2f}x" if baseline else ""
        print(f"{name:15}{launches:>9}{us:10.0f}{scaled:10.0f}{comparison}{'' if reliable else '  UNRELIABLE'}")

    heading = f"{'':15}{'launches':>9}{'model µs':>10}{f'x{MEASURED_OVER_MODEL}':>10}"
    print(heading + f"{'baseline µs':>13}{'speed-up':>10}" * bool(baselines))
    for name, found in estimates.items():
        line(name, len(found.rows), found.total_us, baselines.get(name), found.reliable)
    us = statistics.geometric_mean(found.total_us for found in estimates.values())
    baseline = statistics.geometric_mean(baselines.values()) if baselines else None
    line("geometric mean", "", us, baseline, all(found.reliable for found in estimates.values()))


if __name__ == "__main__":
    main()
