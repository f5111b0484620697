"""Each CPU kernel of a G²N² layer beside the least time that its arithmetic and its memory traffic allow.

python -m benchmarks.roofline qm9 1x900
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any
from unittest import mock

import torch
import typer
from torch import Tensor

from g2n2_ext import PairLayout, node_update, pair_update
from g2n2_ext.backends.cpu import CpuKernels
from g2n2_ext.bench.layers import LayerProblem
from g2n2_ext.bench.machine import peak_flops
from g2n2_ext.bench.measure import time_step
from g2n2_ext.bench.report import print_rows
from g2n2_ext.bench.workloads import Workload, select_workloads
from g2n2_ext.cli import run_app
from g2n2_ext.nn import G2N2Layer

CPU = torch.device("cpu")
KERNELS = ("update", "aggregate", "update_backward", "aggregate_backward")
app = typer.Typer(add_completion=False)


def needs(workload: Workload) -> dict[str, tuple[int, int]]:
    """Each kernel's multiply-adds in products, without recomputation, and the numbers that it reads and writes."""
    c, d, nodes, pairs = workload.pair_width, workload.node_width, sum(workload.sizes), workload.pairs
    update = 20 * c * c * pairs + c * sum(n**3 for n in workload.sizes) + 4 * c * d * nodes
    aggregate, node_update = c * d * (pairs + d * nodes), 8 * d * d * nodes
    return {
        "pair update": (update, 7 * c * pairs),  # its input, output, hidden tensor and product
        "aggregate": (aggregate, c * pairs),
        "node update": (node_update, 6 * d * nodes),
        "node update_backward": (2 * node_update, 7 * d * nodes),
        "aggregate_backward": (2 * aggregate, 3 * c * pairs),
        "pair update_backward": (2 * update, 8 * c * pairs),
    }


def in_three_ops(layer: Any, x: Tensor, pairs: Tensor, layout: PairLayout) -> tuple[Tensor, Tensor]:
    """The layer calls the same kernels, but from C++, where they cannot be timed one by one."""
    hadamard, product = (layer.L1.weight, layer.L2.weight), (layer.L3.weight, layer.L4.weight)
    pairs = pair_update(
        pairs, layout, *layer.mlp_edge.parameters(), hadamard=hadamard, product=product, x=x, lift=layer.L5.weight
    )
    return node_update(layer.agg(pairs, x, layout), layout, *layer.mlp_node.parameters()), pairs


def kernel_seconds(workload: Workload, seconds: float) -> tuple[float, dict[str, float]]:
    """The median time of a step, and of each kernel within it."""
    times: dict[str, list[float]] = defaultdict(list)

    def timed(name: str) -> Callable[..., Any]:
        kernel = getattr(CpuKernels, name)

        def run(*arguments: Any, **options: bool) -> Any:
            start, result = time.perf_counter(), kernel(*arguments, **options)
            unit = "" if "aggregate" in name else "pair " if options["of_pairs"] else "node "
            times[unit + name].append(time.perf_counter() - start)
            return result

        return run

    step = LayerProblem(workload, CPU, "float32").contenders([])[0].prepare()
    whole = time_step(step, CPU, seconds).seconds
    with (
        mock.patch.object(G2N2Layer, "forward", in_three_ops),
        mock.patch.multiple(CpuKernels, **{name: timed(name) for name in KERNELS}),
    ):
        time_step(step, CPU, seconds)
    return whole, {name: statistics.median(each) for name, each in times.items()}


@app.command()
def main(
    names: Annotated[list[str] | None, typer.Argument(show_default="headline")] = None, seconds: float = 1
) -> None:
    source, target = torch.ones(2, 2**25)
    bandwidth = 2 * source.nbytes / time_step(lambda: target.copy_(source), CPU, 0).seconds
    rate = peak_flops(CPU, "float32")
    print(f"{rate / 1e9:.0f} GFLOP/s in a large product, {bandwidth / 1e9:.0f} GB/s in a large copy")
    for workload in select_workloads(names or ["headline"]):
        whole, each = kernel_seconds(workload, seconds)
        rows = []
        for name, (terms, numbers) in needs(workload).items():
            bounds = {"arithmetic ms": 2 * terms / rate, "memory ms": 4 * numbers / bandwidth}
            figures = {key: f"{1e3 * value:.3g}" for key, value in ({"ms": each[name]} | bounds).items()}
            rows.append({"": name, **figures, "lost": f"{(each[name] - max(bounds.values())) / whole:.0%}"})
        rest = f"Python and autograd: {1 - sum(each.values()) / whole:.0%} of {1e3 * whole:.3g} ms"
        print_rows(f"{workload.name}: {workload}", rows, [rest])


if __name__ == "__main__":
    run_app(app)
