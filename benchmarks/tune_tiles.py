"""Times candidate tiles for every Triton kernel on this GPU, and rewrites kernels/tile_table.py with the winners.

python -m benchmarks.tune_tiles --log tiles.jsonl

Trial k runs whole layers with the k-th candidate of every kernel, under the profiler. Trials compile in parallel and
take turns on the GPU. A candidate can win only if it hardly spills, is compiled rightly, and leaves shared memory
to spare, since other widths of its kind may need more.
"""

import copy
import functools
import json
import multiprocessing
import os
import time
from collections import defaultdict
from pathlib import Path

import torch
import triton
import typer
from torch.profiler import ProfilerActivity, profile

import g2n2_ext as ext
from g2n2_ext.bench.measure import relative_error
from g2n2_ext.bench.workloads import WORKLOADS
from g2n2_ext.kernels import tile_table, tiles
from tests.kernels.machine_code import inspect

MOST_SHARED, MOST_SPILL, REPEATS = 99 * 1024, 256, 4

# In the order of tiles.COLUMNS, then warps and stages.
CANDIDATES = {
    "projection": "64,64,64,4,1 64,64,32,4,3 128,64,64,8,1 64,32,64,4,3 128,32,64,4,1 64,32,32,4,1 128,64,32,4,3 "
    "128,32,64,8,3 32,32,32,1,1 256,32,32,4,1 64,32,32,2,1 64,64,16,4,3",
    "projection_backward": "64,64,64,4,1 64,64,32,4,3 128,64,64,8,1 64,64,32,4,1 128,64,32,8,3 64,64,32,4,2 "
    "64,64,16,4,3 128,64,32,8,1 32,32,32,1,1 256,32,32,4,1 64,32,32,2,1 128,64,32,4,1",
    "mlp": "64,32,32,64,4,3 64,32,64,64,4,3 128,32,32,64,8,3 64,32,128,64,4,1 128,32,64,64,8,2 64,64,64,64,4,2 "
    "64,64,32,64,4,2 64,32,128,64,4,2 32,32,32,32,1,1 16,32,256,64,8,1 64,32,32,64,4,2 128,32,32,64,4,3",
    "mlp_backward": "64,64,32,32,32,4,3 64,64,32,16,64,4,3 128,64,32,16,64,8,2 64,64,64,32,64,4,1 128,64,64,32,64,8,1 "
    "128,32,32,32,32,8,2 64,64,32,16,64,4,2 64,64,64,32,32,4,2 32,32,32,32,32,1,1 16,32,256,64,64,8,1 "
    "64,64,32,32,32,4,2 64,32,128,32,64,4,1",
    "sums": "32,64,64,0,8,4,3 32,128,32,0,8,4,3 32,128,64,0,16,8,2 32,64,32,0,16,4,3 64,64,32,0,16,4,1 "
    "32,128,32,0,16,4,1 32,64,64,0,24,4,1 32,128,32,0,8,4,2 32,32,32,0,32,1,1 16,64,32,0,16,2,3 32,32,32,1,32,1,2 "
    "16,128,32,0,16,4,4",
    "linear": "128,32,64,4,2 128,32,64,8,3 64,32,64,4,3 128,16,128,8,3 64,64,64,4,1 128,32,128,8,1",
    "planar": "32,16,0,1,1 64,32,0,4,3 64,32,0,4,1 32,32,0,1,1 128,16,0,8,3 64,16,0,2,1 32,16,0,1,3 64,16,0,4,3 "
    "32,16,1,1,1 128,16,0,8,1 32,16,0,2,2 128,32,0,8,1",
    "row_major": "8,32,1,1 8,64,2,1 4,64,1,1 8,32,1,3 8,128,4,1 4,128,1,1",
    "matvec": "16,64,64,1,2,2 16,64,64,1,1,1 16,64,64,0,2,3 32,64,64,1,1,3 16,64,64,1,2,3 16,64,64,1,4,3 "
    "32,64,64,0,2,3 64,64,64,1,2,3 64,32,32,0,1,3 16,64,64,1,1,2 128,32,32,0,2,2 16,32,32,1,1,1",
    "grad_pairs": "32,64,32,0,2,1 16,64,32,0,1,1 64,64,64,0,4,3 128,64,64,0,4,1 32,32,32,0,1,1 64,64,32,0,4,1 "
    "32,32,16,0,1,1 128,64,32,0,4,1 128,32,32,0,2,2 128,64,64,0,8,2 64,32,32,0,1,1 32,32,32,0,2,2",
    "grad_x": "16,64,64,0,4,3 16,64,32,0,4,4 16,128,32,0,4,3 32,32,32,0,2,3 16,64,32,0,2,4 16,32,32,0,1,4 "
    "16,128,16,0,2,3 16,64,64,0,8,4 16,256,16,0,2,3 32,64,32,0,2,3 16,64,16,0,2,5 32,32,64,0,2,4",
}
# Workloads that share kernels, the dtype, and the trials worth their time.
TRIALS = [
    (("32x128", "4x96"), "float32", range(12)),
    (("qm9-1024", "qm9"), "float32", range(12)),
    (("1x900",), "float32", (0, 1, 2, 4, 6, 8, 9, 10, 11)),
    (("mutag", "proteins"), "float32", (0, 1, 3, 6, 8, 9, 10)),
    (("32x128", "4x96"), "bfloat16", (0, 1, 4, 7)),
    (("qm9-1024", "qm9"), "bfloat16", (0, 1, 4, 7)),
    (("ppgn-qm9-64", "ppgn-qm9-400"), "float32", range(6)),
]
SHARED_ROWS = {"planar_backward": "planar", "finish": "sums", "linear_backward": "linear"}


def layer_step(workload, dtype):
    """Forward and backward of a layer, as a function of the dtype that it runs in."""
    layout, d, c = ext.PairLayout.from_sizes(workload.sizes, "cuda"), workload.node_width, workload.pair_width
    layer = (ext.nn.G2N2Layer(d, d, c, c) if d else ext.nn.PPGNLayer(c, c)).to("cuda", dtype)
    shapes = [(layout.num_nodes, d)] * bool(d) + [(layout.num_pairs, c)]
    inputs = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]

    def prepare(dtype):
        own, leaves = copy.deepcopy(layer).to(dtype), [x.to(dtype).detach().requires_grad_() for x in inputs]
        return lambda: torch.autograd.grad(own(*leaves, layout), [*leaves, *own.parameters()], leaves)

    return prepare


def run_trial(trial):
    """A record for each launch of each workload: its kernel, its row of the table, its resources and its time."""
    names, dtype_name, k = trial
    for kernel, rows in tile_table.TABLE.items():
        candidates = CANDIDATES[kernel].split()
        rows.update(dict.fromkeys(rows, tuple(map(int, candidates[k % len(candidates)].split(",")))))
    choose, run, kinds, launches, records = tiles.choose, triton.JITFunction.run, {}, [], []

    inspected = functools.cache(inspect)

    def noting_choose(kernel, kind, *args, **widths):
        kinds[kernel] = kind
        return choose(kernel, kind, *args, **widths)

    def noting_run(self, *args, **kwargs):
        kernel = self.__name__.strip("_").removesuffix("_kernel")
        kernel = SHARED_ROWS.get(kernel, kernel)
        found = {"name": self.__name__, "kernel": kernel, "kind": kinds.get(kernel), "microseconds": None}
        try:
            compiled = run(self, *args, **kwargs)
            launches.append(found | inspected(compiled))
        except triton.OutOfResources:
            launches.append(found)

    tiles.choose, triton.JITFunction.run, dtype = noting_choose, noting_run, getattr(torch, dtype_name)
    try:
        for name in names:
            prepare = layer_step(WORKLOADS[name], dtype)
            step = prepare(dtype)
            launches.clear()
            answer, own = step(), list(launches)
            ran = [launch for launch in own if "shared" in launch]
            with GPU_TURN:
                if len(ran) == len(own) and WORKLOADS[name].pairs < 50_000:
                    with ext.use_backend("reference"):
                        error = relative_error(answer, prepare(torch.float64)())
                    if error > (0.2 if dtype == torch.bfloat16 else 1e-4 if WORKLOADS[name].node_width else 1e-2):
                        raise RuntimeError(f"{name} is wrong by {error:.1e}")
                with profile(activities=[ProfilerActivity.CUDA]) as profiled:
                    for _ in range(REPEATS):
                        step()
                    torch.cuda.synchronize()
            ours = {launch["name"] for launch in ran}
            events = sorted((e for e in profiled.events() if e.name in ours), key=lambda e: e.time_range.start)
            if len(events) != REPEATS * len(ran):
                raise RuntimeError(f"the profiler missed launches of {name}")
            for place, launch in enumerate(ran):
                launch["microseconds"] = min(event.time_range.elapsed_us() for event in events[place :: len(ran)])
            records += [launch | {"workload": f"{name} {dtype_name}", "trial": k} for launch in own]
    except Exception as error:  # whatever stops one trial, the others still count
        print(f"{trial} failed: {str(error)[:200]}", flush=True)
        return []
    return records


def winners(records):
    """For each row of the table, the candidate with the least time, as a share of each workload's whole time."""
    whole, times = defaultdict(lambda: defaultdict(float)), defaultdict(lambda: defaultdict(lambda: defaultdict(float)))
    for record in records:
        fits = record["microseconds"] and record["shared"] <= MOST_SHARED and record["spill"] <= MOST_SPILL
        fits = fits and not record["miscompiled"]
        whole[record["workload"]][record["trial"]] += record["microseconds"] or torch.inf
        row = times[record["kernel"], record["kind"]]
        row[record["trial"]][record["workload"]] += record["microseconds"] if fits else torch.inf
    for (kernel, kind), row in times.items():
        # A row that all dtypes share is decided in float32.
        workloads = {name for trial in row.values() for name in trial if ("bfloat16" in name) == ("half" in str(kind))}
        cost = {
            k: sum(t.get(name, torch.inf) / min(whole[name].values()) for name in workloads) for k, t in row.items()
        }
        if kind is not None and min(cost.values()) < torch.inf:
            candidates = CANDIDATES[kernel].split()
            yield kernel, kind, tuple(map(int, candidates[min(cost, key=cost.get) % len(candidates)].split(",")))


def write_table(table):
    lines = [f'"""{tile_table.__doc__}"""', "", "TABLE: dict[str, dict[str, tuple[int, ...]]] = {"]
    for kernel, rows in table.items():
        lines += [f'    "{kernel}": {{', *(f'        "{kind}": {row},' for kind, row in rows.items()), "    },"]
    Path(tile_table.__file__).write_text("\n".join([*lines, "}", ""]))


def main(log: Path | None = None, processes: int = os.cpu_count() or 1, seconds: float = 300) -> None:
    """A trial that has not ended `seconds` after the start is left out."""
    trials, records = [(names, dtype, k) for names, dtype, ks in TRIALS for k in ks], []
    with FORK.Pool(processes, maxtasksperchild=1) as pool:
        jobs = [pool.apply_async(run_trial, [trial], callback=records.extend) for trial in trials]
        deadline = time.monotonic() + seconds
        for job in jobs:
            job.wait(max(0, deadline - time.monotonic()))
    if log:
        log.write_text("".join(json.dumps(record) + "\n" for record in records))
    for kernel, kind, row in winners(records):
        tile_table.TABLE[kernel][kind] = row
    write_table(tile_table.TABLE)
    print(f"{sum(job.ready() for job in jobs)} of {len(trials)} trials ended; wrote {tile_table.__file__}")


FORK = multiprocessing.get_context("fork")  # this process never touches the GPU, so its children can
GPU_TURN = FORK.Lock()

if __name__ == "__main__":
    typer.run(main)
