"""Finds a mapping between isomorphic graphs, where symmetry leaves a local search without a gradient to follow.

Colours are refined on both graphs at once. Where a colour still has several nodes, one is pinned to each candidate in
turn. Colours are 64-bit hashes: a collision could hide an isomorphism, but what is returned has been checked.
"""

from collections import defaultdict

import numpy as np
import torch

from g2n2_ext.ged.block import Block

BUDGET = 2**28  # arcs read in one pair, which is a few seconds' work
CALL_OVERHEAD = 4000  # of a few NumPy calls, in arcs
PIN = np.uint64(0x9E3779B97F4A7C15)


class _OutOfBudget(Exception):
    pass


class _Budget:
    def __init__(self) -> None:
        self._left = BUDGET

    def spend(self, arcs: int) -> None:
        self._left -= arcs + CALL_OVERHEAD
        if self._left < 0:
            raise _OutOfBudget


def match_isomorphic(block: Block) -> None:
    """Offer an isomorphism for each open pair that has one."""
    problems, active = block.problems, block.open_pairs()
    for pair in active[block.lower[active] == 0, None]:
        nodes = torch.cat([problems.g_nodes[pair], problems.h_nodes[pair]]).cpu().numpy()
        edges = torch.cat([problems.g_edges[pair], problems.h_edges[pair]]).cpu().numpy()
        loops = torch.cat([problems.g_loops[pair], problems.h_loops[pair]]).cpu().numpy()
        if (images := find_isomorphism(nodes * (loops.max() + 1) + loops, edges)) is not None:
            block.offer(pair, torch.from_numpy(images)[None].to(pair.device))


def find_isomorphism(nodes: np.ndarray, edges: np.ndarray) -> np.ndarray | None:
    """`[n]`, each node's image, from two graphs' label numbers `[2, n]` and `[2, n, n]`, where 0 is no edge.

    None if there is no isomorphism, or none was found within the budget.
    """
    try:
        graphs = _TwoGraphs(edges, _Budget())
        colours = graphs.refine(_mix(nodes.astype(np.uint64)))
        return None if colours is None else graphs.match(colours)
    except (_OutOfBudget, RecursionError):
        return None


def _without_usual_edges(edges: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """Where most pairs of two colours have one kind of edge, that kind and no edge change places.

    This keeps the isomorphisms, and parts what only a hub, a pinned node or a complement held together.
    """
    values, sizes = np.unique(colours[0], return_counts=True)
    classes, labels = values.searchsorted(colours), int(edges[0].max()) + 1
    tails, heads = edges[0].nonzero()
    codes = (classes[0, tails] * len(values) + classes[0, heads]) * labels + edges[0, tails, heads]
    codes, counts = np.unique(codes, return_counts=True)
    first, second, label = np.unravel_index(codes, (len(values), len(values), labels))
    most = 2 * counts > sizes[first] * (sizes[second] - (first == second))
    if not most.any():
        return edges
    table = np.zeros((len(values), len(values)), edges.dtype)
    table[first[most], second[most]] = label[most]
    usual = table[classes[:, :, None], classes[:, None]] * ~np.eye(edges.shape[1], dtype=bool)
    return np.where(edges == usual, 0, np.where(edges == 0, usual, edges))


def _components(edges: np.ndarray) -> list[np.ndarray]:
    import scipy.sparse.csgraph  # most calls never get here

    count, owners = scipy.sparse.csgraph.connected_components(scipy.sparse.csr_array(edges), directed=False)
    return np.split(owners.argsort(kind="stable"), np.bincount(owners, minlength=count).cumsum()[:-1])


def _mix(values: np.ndarray) -> np.ndarray:
    """A bijection of uint64 that leaves no linear relation between its results."""
    for odd in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
        values = (values ^ (values >> np.uint64(29))) * np.uint64(odd)
    return values ^ (values >> np.uint64(32))


class _TwoGraphs:
    """Two graphs of n nodes, whose colours are `[2, n]` uint64."""

    def __init__(self, edges: np.ndarray, budget: _Budget) -> None:
        self._edges, self._budget, size = edges, budget, edges.shape[1]
        # Every node gets a loop, so that none has an empty run of arcs.
        side, tail, head = np.nonzero(edges | edges.transpose(0, 2, 1) | np.eye(size, dtype=edges.dtype))
        forward, backward = edges[side, tail, head].astype(np.uint64), edges[side, head, tail].astype(np.uint64)
        self._kinds, self._heads = _mix(_mix(forward) + backward + PIN), side * size + head
        self._first_arcs = np.searchsorted(side * size + tail, np.arange(2 * size))

    def refine(self, colours: np.ndarray) -> np.ndarray | None:
        """Stable colours, or None once the graphs differ in them."""
        classes = 0
        while True:
            self._budget.spend(len(self._heads))
            ours, theirs = np.sort(colours)
            if (ours != theirs).any():
                return None
            if classes == (classes := 1 + int(np.count_nonzero(ours[1:] != ours[:-1]))):
                return colours
            seen = _mix(colours.take(self._heads) + self._kinds)
            colours = np.add.reduceat(seen, self._first_arcs).reshape(2, -1)

    def match(self, colours: np.ndarray) -> np.ndarray | None:
        """`[n]`, an isomorphism that keeps these stable colours."""
        self._budget.spend(self._edges.size + 8 * CALL_OVERHEAD)
        ours, theirs = colours.argsort(kind="stable")
        images = theirs[ours.argsort()]  # right as soon as the nodes of each colour are interchangeable
        if np.array_equal(self._edges[0], self._edges[1][np.ix_(images, images)]):
            return images
        edges = _without_usual_edges(self._edges, colours)
        if len(parts := _components(edges[0])) > 1:
            return self._match_parts(edges, colours, parts)
        _, first, counts = np.unique(colours[0], return_index=True, return_counts=True)
        node = first[counts.argmax()]  # a node of the largest class splits the most others
        for image in np.flatnonzero(colours[1] == colours[0, node]) if counts.max() > 1 else []:
            pinned = colours.copy()
            pinned[[0, 1], [node, image]] ^= PIN
            if (stable := self.refine(pinned)) is not None and (found := self.match(stable)) is not None:
                return found
        return None

    def _match_parts(self, edges: np.ndarray, colours: np.ndarray, parts: list[np.ndarray]) -> np.ndarray | None:
        """Components are matched one by one, or a late failure would retry every symmetry of the earlier ones."""
        candidates, images = defaultdict(list), np.empty(edges.shape[1], np.int64)
        for other in _components(edges[1]):
            candidates[np.sort(colours[1, other]).tobytes()].append(other)
        for part in parts:
            alike = candidates[np.sort(colours[0, part]).tobytes()]
            for place, other in enumerate(alike):
                both = _TwoGraphs(
                    np.stack([edges[0][np.ix_(part, part)], edges[1][np.ix_(other, other)]]), self._budget
                )
                if (found := both.match(np.stack([colours[0, part], colours[1, other]]))) is not None:
                    images[part] = alike.pop(place)[found]
                    break
            else:
                return None
        return images
