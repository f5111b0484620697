"""Nearest graphs under the true edit distance, without a model."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor

from g2n2_ext.data.labels import LabelKey
from g2n2_ext.forks import use_one_thread_if_forked
from g2n2_ext.ged.block import Goal
from g2n2_ext.ged.costs import EditCosts, check_not_negative
from g2n2_ext.ged.packed import name_graphs, segment_owners
from g2n2_ext.ged.pairs import GraphSet, Pairs
from g2n2_ext.ged.problem import ROUNDING
from g2n2_ext.ged.progress import progress_bar
from g2n2_ext.ged.stages import Effort, Interrupted, bound_pairs

FIRST_BATCH, LARGEST_BATCH = 32, 1024
STARTS = 16  # most graphs only have to be ruled out, which no upper bound helps with


class EditNeighbors(NamedTuple):
    """Positions in the collection and their distances, nearest first; equal distances in the collection's order.

    `undecided` holds the graphs whose search met the time limit, and which might be nearer than they appear. Those
    among `indices` have their upper bound as their distance. If it is empty, the result is that of a full scan.
    """

    indices: Tensor
    distances: Tensor
    undecided: Tensor
    matched: int  # how many graphs the counts of labels and degrees could not rule out


class EditIndex:
    """A collection, read once, to search by the distance from a query to its graphs.

    `node_label`, `edge_label` and `costs` are as in `edit_distance`. Errors use the `names`.
    """

    def __init__(
        self,
        graphs: Iterable[nx.Graph],
        node_label: LabelKey = None,
        edge_label: LabelKey = None,
        costs: EditCosts | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> None:
        use_one_thread_if_forked()
        named = name_graphs(graphs, "graphs")
        self._names = [name for name, _ in named] if names is None else list(names)
        if len(self._names) != len(named):
            raise ValueError(f"there are {len(self._names):,} names for {len(named):,} graphs")
        self._keys, self._costs = (node_label, edge_label), costs or EditCosts()
        self._graphs = GraphSet.read([*zip(self._names, (graph for _, graph in named), strict=True)], *self._keys)

    def __len__(self) -> int:
        return len(self._names)

    def nearest(
        self, query: nx.Graph, k: int = 1, *, time_limit: float | None = None, progress: bool = True
    ) -> EditNeighbors:
        """The k nearest graphs, or all if there are fewer. `time_limit` is in seconds for each graph."""
        if k < 1:
            raise ValueError(f"k must be at least 1, not {k}")
        return self._search(query, k, math.inf, time_limit, progress)

    def within(
        self, query: nx.Graph, radius: float, *, time_limit: float | None = None, progress: bool = True
    ) -> EditNeighbors:
        """Every graph at a distance of at most `radius`."""
        return self._search(query, len(self) + 1, check_not_negative("radius", radius), time_limit, progress)

    def _search(self, query: nx.Graph, k: int, radius: float, time_limit: float | None, show: bool) -> EditNeighbors:
        use_one_thread_if_forked()
        seconds = math.inf if time_limit is None else check_not_negative("time_limit", time_limit)
        graphs = self._graphs.followed_by(GraphSet.read([("query", query)], *self._keys))
        if len(self) and graphs.directed != self._graphs.directed:
            directed, other = ("query", self._names[0]) if graphs.directed else (self._names[0], "query")
            raise ValueError(f"{directed} is a directed graph, but {other} is undirected")
        lower = _counting_bounds(graphs, self._costs)
        upper, searched = torch.full_like(lower, torch.inf), torch.zeros_like(lower, dtype=torch.bool)

        def reach() -> float:
            """The greatest distance that the answer can still hold, with room for rounding."""
            return (float(upper.kthvalue(k).values) if k <= len(upper) else radius) * (1 + ROUNDING)

        def bound(batch: Tensor, effort: Effort) -> None:
            names = [f"the query with {self._names[graph]}" for graph in batch.tolist()]
            pairs = Pairs(graphs, torch.full_like(batch, len(self)), batch, self._costs, names)
            try:
                found = bound_pairs(pairs, effort, torch.device("cpu"), lambda count: None)
            except Interrupted:  # one batch's bounds are no answer
                raise KeyboardInterrupt from None
            upper[batch] = torch.minimum(upper[batch], found.upper)
            lower[batch] = torch.where(found.lower == found.upper, upper[batch], found.lower.maximum(lower[batch]))

        with progress_bar("graphs", len(self), show) as advance:
            order, length, settled = lower.argsort(stable=True), max(FIRST_BATCH, 2 * k), 0
            if k <= len(self):  # Quick upper bounds give a reach, so that no far graph is searched to its end.
                bound(order[:length], Effort(STARTS))
            while len(waiting := order[((lower < upper) & (lower <= reach()) & ~searched)[order]]):
                advance(len(self) - len(waiting) - settled)
                settled, batch = len(self) - len(waiting), waiting[: min(length, LARGEST_BATCH)]
                bound(batch, Effort(STARTS, seconds=seconds, goal=Goal(ceiling=reach())))
                searched[batch], length = True, 2 * length
        distances, indices = upper.sort(stable=True)
        count = min(k, int((distances <= reach()).sum()))
        undecided = ((lower < upper) & (lower <= reach())).nonzero()[:, 0]
        return EditNeighbors(indices[:count], distances[:count], undecided, int((searched | upper.isfinite()).sum()))


def _counting_bounds(graphs: GraphSet, costs: EditCosts) -> Tensor:
    """`[B - 1]`, lower bounds on the distance from the last graph to each other one, from labels and degrees alone."""
    packed, count = graphs.packed, len(graphs.packed)
    node_owners, edge_owners = segment_owners(packed.ptr), segment_owners(packed.edge_ptr)

    def shared(owners: Tensor, values: Tensor) -> Tensor:
        """How much of the last graph's multiset of values each graph has."""
        wanted, wanted_counts = values[owners == count - 1].unique(return_counts=True)
        useful = torch.isin(values, wanted)
        codes, counts = (owners[useful] * len(wanted) + torch.searchsorted(wanted, values[useful])).unique(
            return_counts=True
        )
        common = torch.minimum(counts, wanted_counts[codes % max(1, len(wanted))])
        return owners.new_zeros(count).index_add_(0, codes // max(1, len(wanted)), common)

    def least_cost(prices: tuple, totals: Tensor, kept: Tensor, same: Tensor) -> Tensor:
        """At most `kept` items are kept, and at most `same` with their label."""
        insert, delete, substitute = prices
        change = 0 if callable(substitute) else min(substitute, insert + delete)
        fates = (delete, totals[-1] - kept), (insert, totals - kept), (change, (kept - same).clamp(min=0))
        return torch.stack([torch.where(number > 0, price * number.double(), 0) for price, number in fates]).sum(0)

    sizes, arcs = packed.ptr.diff(), packed.edge_ptr.diff()
    nodes = least_cost(costs.of("node"), sizes, sizes.clamp(max=sizes[-1]), shared(node_owners, packed.x))
    # A node's t-th arc can be kept only at a node that has a t-th arc. Arcs are sorted by their tails.
    tails = packed.ptr[edge_owners] + packed.ends[:, 0]
    kept = shared(edge_owners, torch.arange(len(tails)) - torch.searchsorted(tails, tails))
    edges = least_cost(costs.of("edge"), arcs, kept, shared(edge_owners, packed.edge_attr))
    return (nodes + edges / (1 if graphs.directed else 2))[:-1] * (1 - ROUNDING)
