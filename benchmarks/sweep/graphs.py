"""Assignment, matching, GNOME, edit distance, k-WL and MATLANG, beside the libraries that users have."""

import copy
import dataclasses
import itertools
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from benchmarks.sweep.cells import SHAPES, VARIANTS, Cell, Feature
from benchmarks.sweep.tensors import CPU, Inputs, function_form, module_form
from g2n2_ext import PairLayout, grammar, matching_cdist, matching_distance, wl
from g2n2_ext.bench import Case, Contender
from g2n2_ext.bench.assignment import SolverWorkload, scipy_distance
from g2n2_ext.bench.tolerance import Yardstick
from g2n2_ext.ged import edit_distance
from g2n2_ext.ged.generate import molecule_like, plant_edits
from g2n2_ext.nn import GNOME

MOST_COMPARED = 6  # graphs on the second side of an all-pairs call
EXACT_EDIT_NODES = 5  # networkx takes seconds a pair from about 8. Tiny batches get two more


def solver_case(dropin: bool) -> Callable[[Cell], Case]:
    def case(cell: Cell) -> Case:
        rng, rows = random.Random(cell.seed), max(cell.sizes)
        count = max(1, cell.pairs // rows**2)
        costs, cols = rng.choice(["uniform", "points", "digits"]), rng.choice([rows, rng.randint(1, 2 * rows)])
        return SolverWorkload(costs, count, rows, cols, dropin).case(CPU)

    return case


def looped_distances(h1: Tensor, sizes1: Sequence[int], h2: Tensor, sizes2: Sequence[int], all_pairs: bool) -> Tensor:
    lefts, rights = h1.split(list(sizes1)), h2.split(list(sizes2))
    pairs = [(a, b) for a in lefts for b in rights] if all_pairs else zip(lefts, rights, strict=True)
    return torch.stack([scipy_distance(a, b) for a, b in pairs])


def matching_case(all_pairs: bool) -> Callable[[Cell], Case]:
    def case(cell: Cell) -> Case:
        # With one or two channels many matchings tie, and their gradients differ.
        given, others = Inputs(cell), cell.sizes[::-1][: MOST_COMPARED if all_pairs else None]
        op, second, width = (
            matching_cdist if all_pairs else matching_distance,
            PairLayout.from_sizes(others),
            2 + given.C,
        )
        functions = {
            "ours": lambda h1, h2: op(h1, given.layout, h2, second).flatten(),
            "cdist and scipy": lambda h1, h2: looped_distances(h1, cell.sizes, h2, others, all_pairs),
        }
        inputs = [given.nodes(width), torch.randn(sum(others), width)]
        return given.case(
            inputs, {name: function_form(function) for name, function in functions.items()}, non_smooth=True
        )

    return case


def gnome_case(cell: Cell) -> Case:
    """The peer is the same encoder with a solver call for each pair, as in the published code."""
    from torch_geometric.data import Data

    given = Inputs(cell)
    model = GNOME(given.D, 2 + given.C, 3, 2 + given.C, head_channels=4 * given.C + 8)
    sides = [given, Inputs(dataclasses.replace(cell, sizes=tuple(size + 1 for size in cell.sizes[::-1])))]
    edges = [side.edge_index() for side in sides]

    def batches(inputs: Sequence[Tensor]) -> list[Data]:
        return [Data(x, ends, ptr=side.layout.ptr) for x, ends, side in zip(inputs, edges, sides, strict=True)]

    def looped(model: GNOME, *inputs: Tensor) -> Tensor:
        h1, h2 = (model.embed(batch)[0] for batch in batches(inputs))
        return looped_distances(h1, cell.sizes, h2, sides[1].cell.sizes, all_pairs=False)

    calls = {"ours": lambda model, *inputs: model(*batches(inputs)), "cdist and scipy": looped}
    forms = {name: module_form(lambda: copy.deepcopy(model), call) for name, call in calls.items()}
    return given.case([side.nodes() for side in sides], forms, non_smooth=True)


def exact_case(cell: Cell, steps: dict[str, Callable[[], Any]], answer: Callable[[Any], Any]) -> Case:
    """Whole numbers, on which ours must equal the last peer."""

    def as_tensors(result: Any) -> list[Tensor]:
        return [torch.as_tensor(answer(result), dtype=torch.float64)]

    contenders = [Contender(name, lambda step=step: step, as_tensors, name == "ours") for name, step in steps.items()]
    expected = as_tensors([*steps.values()][-1]())
    return Case(cell.feature.name, str(cell), CPU, contenders, Yardstick(expected, [0.0] * len(expected)))


def molecules(cell: Cell) -> list[nx.Graph]:
    rng = random.Random(cell.seed)
    return [molecule_like(size, rng) for size in cell.sizes]


def refine_pairs(graphs: Sequence[nx.Graph]) -> list[Any]:
    """3-WL as a NumPy user writes it: a colour is a hash, and a round multiplies two matrices of hashed colours."""

    def mix(values: np.ndarray, salt: int) -> np.ndarray:
        values = (values + np.uint64(salt)) * np.uint64(0x9E3779B97F4A7C15)
        return (values ^ values >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(1) | np.uint64(1)

    found = []
    for graph in graphs:
        colours, count = (nx.to_numpy_array(graph) + 2 * np.eye(len(graph))).astype(np.uint64), 0
        while count < (count := len(np.unique(colours))):
            colours = mix(colours, 1) + mix(colours, 2) @ mix(colours, 3)
        found.append(np.sort(colours, axis=None).tobytes())
    return found


def wl_case(k: int) -> Callable[[Cell], Case]:
    def hashes(graphs: Sequence[nx.Graph], rounds: int = 3) -> list[str]:
        with warnings.catch_warnings(action="ignore"):
            return [nx.weisfeiler_lehman_graph_hash(graph, iterations=rounds) for graph in graphs]

    def case(cell: Cell) -> Case:
        graphs, rng = molecules(cell), random.Random(0)
        graphs += [plant_edits(graph, 0, rng)[0] for graph in graphs[::2]]  # copies, which must be refined to the end
        peer = {"numpy": lambda: refine_pairs(graphs)}
        if k == 1:  # networkx needs to be told how many rounds; it gets its default of 3, or more if that is wrong
            classes = len(set(wl.classes(graphs, 1)))
            rounds = next(r for r in itertools.count(3) if len(set(hashes(graphs, r))) == classes)
            peer = {"networkx": lambda: hashes(graphs, rounds)}
        return exact_case(cell, {"ours": lambda: wl.classes(graphs, k)} | peer, wl.confused_pairs)

    return case


def edit_distance_case(cell: Cell) -> Case:
    limit = EXACT_EDIT_NODES + 2 * (len(cell.sizes) < 10)
    cell = dataclasses.replace(cell, sizes=tuple(min(size, limit) for size in cell.sizes))
    gs = molecules(cell)
    hs = molecules(dataclasses.replace(cell, seed=cell.seed + 1))
    steps = {
        "ours": lambda: edit_distance(gs, hs, "label").upper,
        "networkx": lambda: [nx.graph_edit_distance(g, h, node_match=dict.__eq__) for g, h in zip(gs, hs, strict=True)],
    }
    return exact_case(cell, steps, lambda distances: distances)


def evaluate_case(cell: Cell) -> Case:
    graphs, sentence = molecules(cell), grammar.parse("1ᵀ ((A A) ⊙ (A A A)) 1")
    layout, adjacency = grammar.batch_of(graphs)
    matrices = [nx.to_numpy_array(graph) for graph in graphs]
    steps = {
        "ours": lambda: grammar.evaluate(sentence, layout, adjacency),
        "numpy": lambda: [((square := a @ a) * (square @ a)).sum() for a in matrices],
    }
    return exact_case(cell, steps, lambda values: values)


NO_WIDTHS = tuple(shape for shape in SHAPES if shape != "wide")
ON_GRAPHS: dict[str, Any] = {"variants": VARIANTS[:1], "trains": False, "has_widths": False}
FEATURES = [
    Feature("linear_assignment", "graphs", solver_case(False), NO_WIDTHS, **ON_GRAPHS | {"variants": VARIANTS[:2]}),
    Feature("dropin.linear_sum_assignment", "graphs", solver_case(True), NO_WIDTHS, **ON_GRAPHS),
    Feature("matching_distance", "graphs", matching_case(False), variants=VARIANTS[:3]),
    Feature("matching_cdist", "graphs", matching_case(True), (*SHAPES[:4], "wide"), VARIANTS[:3]),
    Feature("GNOME", "graphs", gnome_case, SHAPES[:-1], VARIANTS[:3]),
    Feature("edit_distance", "graphs", edit_distance_case, SHAPES[:4], **ON_GRAPHS),
    Feature("wl.classes, k = 1", "graphs", wl_case(1), NO_WIDTHS, **ON_GRAPHS),
    Feature("wl.classes, k = 3", "graphs", wl_case(3), NO_WIDTHS[:-1], **ON_GRAPHS),
    Feature("grammar.evaluate", "graphs", evaluate_case, NO_WIDTHS, **ON_GRAPHS),
]
