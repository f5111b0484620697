"""`edit_distance`: a lower bound, an upper bound, and the mapping that proves the upper one."""

import math
from collections.abc import Iterable

import networkx as nx
import torch

from g2n2_ext.data.labels import LabelKey
from g2n2_ext.devices import warn_once
from g2n2_ext.forks import use_one_thread_if_forked
from g2n2_ext.ged.block import Goal
from g2n2_ext.ged.costs import EditCosts, check_not_negative
from g2n2_ext.ged.packed import check_same_length, name_graphs
from g2n2_ext.ged.pairs import GraphSet, Pairs
from g2n2_ext.ged.progress import progress_bar
from g2n2_ext.ged.stages import EditDistances, Effort, bound_pairs
from g2n2_ext.layout import Device


def edit_distance(
    gs: Iterable[nx.Graph],
    hs: Iterable[nx.Graph],
    node_label: LabelKey = None,
    edge_label: LabelKey = None,
    costs: EditCosts | None = None,
    *,
    exact: bool = False,
    time_limit: float | None = None,
    threshold: float | None = None,
    starts: int | None = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
) -> EditDistances:
    """Bound or prove the edit distance from each `gs[b]` to `hs[b]`.

    The graphs are all directed or all undirected, and have no parallel edges. Ctrl-C raises `Interrupted`, which holds
    the bounds so far.

    Args:
        node_label, edge_label: the attribute that holds the labels, or a list of attributes, whose values then form a
            tuple. By default all nodes, and all edges, are alike.
        costs: by default 1 for each edit.
        exact: search until `lower` equals `upper`. `time_limit` and `threshold` imply it.
        time_limit: seconds for each pair's search, after which it returns the bounds that it has.
        threshold: stop a pair's search once `upper <= threshold` or `lower > threshold`.
        starts: the effort before that search. By default 128, falling to 8 between 32 and 512 nodes.
        seed: the same seed gives a pair the same result, whatever else is in the lists.
        device: where the local search runs, by default on the CPU.
        progress: show a bar on a terminal during an exact search.

    Example:
        result = edit_distance([nx.path_graph(4)], [nx.cycle_graph(4)])
        result.lower, result.upper, result.mappings   # [1.], [1.], [{0: 0, 1: 1, 2: 2, 3: 3}]
    """
    use_one_thread_if_forked()
    named_gs, named_hs = name_graphs(gs, "gs"), name_graphs(hs, "hs")
    check_same_length(named_gs, named_hs)
    if starts is not None and starts < 0:
        raise ValueError(f"starts must be at least 0, not {starts}")
    seconds = math.inf if time_limit is None else check_not_negative("time_limit", time_limit)
    goal = Goal() if threshold is None else Goal(*[check_not_negative("threshold", threshold)] * 2)
    exact = exact or time_limit is not None or threshold is not None
    device = torch.device("cpu" if device is None else device)
    if device.type == "mps":
        warn_once("edit_distance runs on the CPU, because mps has no float64")
        device = torch.device("cpu")

    distinct: dict[int, tuple[str, nx.Graph]] = {}  # a graph that is in many pairs is read once
    for name, graph in named_gs + named_hs:
        distinct.setdefault(id(graph), (name, graph))
    place = {key: position for position, key in enumerate(distinct)}
    first, second = (torch.tensor([place[id(g)] for _, g in side], dtype=torch.long) for side in (named_gs, named_hs))
    pairs = Pairs(GraphSet.read(list(distinct.values()), node_label, edge_label), first, second, costs or EditCosts())
    with progress_bar("edit distances", len(pairs), progress and exact) as advance:
        return bound_pairs(pairs, Effort(starts, seed, seconds if exact else 0, goal), device, advance)
