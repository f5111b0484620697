"""Each command in a new process, beside a process that only imports the libraries that the command needs."""

import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import networkx as nx

from g2n2_ext.ged.generate import molecule_like

GRAPHS = {"tiny": 10, "usual": 200, "10×usual": 2000}
REPEATS = 2  # of the runs whose difference is the start-up
WITH_BYTECODE = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # as an installed package has
FIGURES = "matplotlib.figure, matplotlib.backends.backend_agg"
OPTIMISER = "torch._dynamo"  # which making any torch optimiser imports
GRADIENTS = "torch.fx.experimental.symbolic_shapes"  # which torch.autograd.grad imports
# What each imports besides typer and torch, and its arguments. DATA is a folder of COUNT generated graphs.
COMMANDS = {
    "info": ("", ""),
    "train": (f"rich.progress, {FIGURES}, {OPTIMISER}", "DATA/tu --epochs 1 --out DATA/run --overwrite"),
    "predict": ("rich.progress", "DATA/run DATA/tu"),
    "bench": (
        f"rich.table, {GRADIENTS}",
        "--sizes COUNTx10 --node-width 4 --pair-width 4 --baselines none --seconds 0",
    ),
    "wl": ("networkx", "DATA/graphs.g6"),
    "grammar show": ("lark", "L3"),
    "grammar reduce": ("lark", "L3"),
    "grammar eval": ("lark, networkx", "tr(A^3)/6 DATA/graphs.g6"),
    "grammar witness": ("lark, networkx", "DATA/graphs.g6 --pair 0 1"),
    "ged compare": ("networkx", "DATA/first.g6 DATA/second.g6"),
    "ged train": (
        "networkx, scipy.sparse, scipy.stats, torch_geometric",
        "DATA/graphs.g6 --graphs 10 --steps 1 --out DATA/gnome.pt --overwrite",
    ),
    "ged search": ("networkx, scipy.sparse, torch_geometric", "DATA/first.g6 DATA/graphs.g6 --model DATA/gnome.pt"),
}


def write_inputs(folder: Path, count: int, rng: random.Random) -> None:
    graphs = [molecule_like(rng.randint(8, 24), rng) for _ in range(count)]
    (folder / "tu").mkdir(parents=True)
    (folder / "graphs.g6").write_bytes(b"".join(nx.to_graph6_bytes(graph, header=False) for graph in graphs))
    for name in ("first", "second"):
        nx.write_graph6(molecule_like(round(3 * count**0.5), rng), folder / f"{name}.g6")
    tables = {
        "A": [f"{u + 1}, {v + 1}" for u, v in nx.disjoint_union_all(graphs).to_directed().edges],
        "graph_indicator": [number for number, graph in enumerate(graphs, 1) for _ in graph],
        "graph_labels": [number % 2 for number in range(count)],
    }
    for name, lines in tables.items():
        (folder / "tu" / f"drawn_{name}.txt").write_text("".join(f"{line}\n" for line in lines))


def seconds_of(*arguments: str) -> float:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=WITH_BYTECODE)
    if done.returncode:
        raise ValueError(f"{' '.join(arguments)} failed: {done.stderr.strip().splitlines()[-1]}")
    return time.perf_counter() - start


def time_commands(folder: Path, seed: int) -> Iterator[tuple[str, float, list[float]]]:
    """Each command's name, the seconds of its imports alone, and its seconds on each size of input that it takes."""
    rng, imports = random.Random(seed), {}
    for size, count in GRAPHS.items():
        write_inputs(folder / size, count, rng)
    for name, (libraries, arguments) in COMMANDS.items():
        if libraries not in imports:
            code = f"import typer, torch, {libraries}".rstrip(", ")
            imports[libraries] = min(seconds_of("-c", code) for _ in range(REPEATS))
        times = []
        for size, count in GRAPHS.items() if "DATA" in arguments or "COUNT" in arguments else [("tiny", 0)]:
            words = [
                word.replace("COUNT", str(count)).replace("DATA", str(folder / size)) for word in arguments.split()
            ]
            runs = REPEATS if size == "tiny" else 1
            times.append(min(seconds_of("-m", "g2n2_ext", *name.split(), *words) for _ in range(runs)))
        yield name, imports[libraries], times
