"""k-WL on a whole collection at once.

1-WL and 2-WL both equal colour refinement, which runs on the edges. For k ≥ 3, k-WL equals the folklore test on
(k − 1)-tuples, which needs n times less memory and is one matrix product a round at k = 3.

A multiset of colours is compared through a polynomial at a fresh random point, modulo a prime. Equal multisets always
agree, and colours are exact numbers that never merge, so "distinguished" is always right. Unequal multisets agree with
chance at most degree / range (Schwartz and Zippel), so refinement stops only after enough rounds in a row without a
change to bring that below 2⁻⁶⁴. With fewer than 2³² partitions on the way, a wrong "same" has a chance below 2.4e-10.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from g2n2_ext.data.conversion import to_arrays
from g2n2_ext.data.labels import Vocabulary
from g2n2_ext.forks import use_one_thread_if_forked
from g2n2_ext.layout import Device
from g2n2_ext.memory import SMALL, free_memory, shortage
from g2n2_ext.wl.colours import TypedGraphs, typed_graphs

if TYPE_CHECKING:
    import networkx as nx

MAX_TUPLES = 2**27
_BYTES_A_TUPLE = 72  # measured, at the sort of a round: colours, signatures, and the copies and orders of `unique`
_PRIME = 2**31 - 1


def distinguishes(
    g: "nx.Graph",
    h: "nx.Graph",
    k: int = 1,
    *,
    node_label: Hashable | None = None,
    edge_label: Hashable | None = None,
    device: Device = None,
) -> bool:
    """Whether k-WL tells two graphs apart; see `classes`."""
    return classes([g, h], k, node_label=node_label, edge_label=edge_label, device=device) == [0, 1]


def classes(
    graphs: Iterable["nx.Graph"],
    k: int = 1,
    *,
    node_label: Hashable | None = None,
    edge_label: Hashable | None = None,
    device: Device = None,
    names: Sequence[str] | None = None,
) -> list[int]:
    """A number for each graph, equal where k-WL confuses two, and counted from 0 in order of appearance.

    The labels name attributes. Directions, parallel edges and self-loops all count, and an undirected edge equals one
    each way. For k ≥ 3, one graph's k-tuples may number `MAX_TUPLES`, and the (k − 1)-tuples of all graphs of one
    size that 1-WL confuses must fit in memory. Errors call the graphs by their `names`.
    """
    use_one_thread_if_forked()
    if not isinstance(k, int) or k < 1:
        raise ValueError(f"k must be an integer of at least 1, not {k!r}")
    if hasattr(graphs, "adjacency"):
        raise TypeError("graphs must be a collection of graphs, not one graph")
    graphs = list(graphs)
    if k > 2:
        _check_tuples(list(map(len, graphs)), k, names)
    if not graphs:
        return []
    kinds = {type(graph): graph for graph in graphs}.values()
    simple = not any(graph.is_directed() or graph.is_multigraph() for graph in kinds)
    typed = typed_graphs(to_arrays(graphs, Vocabulary(node_label), Vocabulary(edge_label), names), simple, device)
    random = _Random(typed.sizes.device)
    everything = _Nodes(typed, random)
    found = _refine(everything, _ranks(typed.sizes), random)
    if k > 2:  # k-WL refines 1-WL, so only the graphs that are still confused need tuples
        confused = found.bincount()[found] > 1
        _check_memory(typed.sizes, confused, k, names)
        for size in typed.sizes[confused].unique().tolist():
            if size > 2:
                chosen = confused & (typed.sizes == size)
                tuples = _Tuples(typed, chosen, size, min(k, size) - 1, random)
                found[chosen] = _refine(tuples, _ranks(found[chosen]), random) + found.max() + 1
    numbers: dict[int, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in found.tolist()]


def confused_pairs(found: Sequence[int]) -> int:
    """How many pairs of graphs share a class, given the result of `classes`."""
    return sum(math.comb(members, 2) for members in Counter(found).values())


def _name(position: int, names: Sequence[str] | None) -> str:
    return names[position] if names else f"graphs[{position}]"


def _check_tuples(sizes: list[int], k: int, names: Sequence[str] | None) -> None:
    size = max(sizes, default=0)
    length = min(k, size)  # n-WL already decides isomorphism
    if length > 27 or size**length > MAX_TUPLES:
        raise ValueError(
            f"{k}-WL on the {size:,} nodes of {_name(sizes.index(size), names)} has {size}^{length} tuples; "
            "the limit is 2^27: lower k, or leave that graph out"
        )


def _check_memory(sizes: Tensor, confused: Tensor, k: int, names: Sequence[str] | None) -> None:
    for size, count in Counter(sizes[confused].tolist()).items():
        each = _BYTES_A_TUPLE * size ** max(min(k, size) - 1, 0)
        if count * each > SMALL and count * each > (free := free_memory(sizes.device)):
            first = _name(int((confused & (sizes == size)).nonzero()[0]), names)
            fewer = f", or compare at most {free // each:,} of them at a time" if free >= 2 * each else ""
            raise ValueError(
                f"{k}-WL on {count:,} graphs of {size} nodes that 1-WL confuses, such as {first}, "
                f"{shortage(count * each, free)}: lower k{fewer}"
            )


class _Random:
    """Draws that no input can have been fitted to, and that leave torch's global state alone."""

    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device)
        self.generator.seed()

    def per_colour(self, colours: Tensor, below: int = _PRIME, dtype: torch.dtype = torch.long) -> Tensor:
        count = int(colours.max()) + 1 if colours.numel() else 0
        table = torch.randint(below, (count,), generator=self.generator, dtype=dtype, device=colours.device)
        return table.take(colours)


class _Colouring(Protocol):
    colours: Tensor
    miss_chance: float  # that one round's signatures agree on two unequal multisets

    def signatures(self) -> Tensor:
        """For each of `colours`, a number below the prime for the multiset around it."""

    def graph_sums(self, values: Tensor) -> Tensor:
        """`[B]`, from a value for each of `colours`."""

    def keep(self, graphs: Tensor) -> None:
        """Forget the graphs outside a `[B]` mask."""


def _refine(colouring: _Colouring, found: Tensor, random: _Random) -> Tensor:
    """Split the graphs' classes until they and the colours are stable. A graph alone in its class drops out."""
    result, active = found.clone(), torch.arange(len(found), device=found.device)
    quiet, next_class = 0, len(found)
    while quiet < 64 / -math.log2(colouring.miss_chance):
        shared = found.bincount()[found] > 1
        if not shared.any():
            break
        if not shared.all():
            colouring.keep(shared)
            found, active = found[shared], active[shared]
        quiet += 1
        if (colours := _split(colouring.colours, colouring.signatures())) is not None:
            colouring.colours, quiet = colours, 0
        histograms = colouring.graph_sums(random.per_colour(colouring.colours)) % _PRIME
        if (finer := _split(found, histograms)) is not None:
            found, quiet = finer, 0
            result[active] = found + next_class
            next_class += len(found)
    return _ranks(result)


def _split(colours: Tensor, signatures: Tensor) -> Tensor | None:
    """New colours for the pairs (colour, signature), or None if no colour splits. It overwrites `signatures`."""
    if not colours.numel():
        return None
    one_each = signatures.new_empty(int(colours.max()) + 1).scatter_(0, colours.flatten(), signatures.flatten())
    return None if one_each.take(colours).equal(signatures) else _ranks(signatures.add_(colours, alpha=_PRIME))


def _ranks(values: Tensor) -> Tensor:
    return values.unique(return_inverse=True)[1]


class _Nodes:
    """Colour refinement: a node sees the multiset of (edge type, neighbour's colour)."""

    miss_chance = 2 / _PRIME

    def __init__(self, typed: TypedGraphs, random: _Random) -> None:
        self.sizes, self.colours, self.source, self.target, self.edge_type = typed
        self.random, self.typed_edges = random, bool(self.edge_type.any())
        self.graph = torch.repeat_interleave(self.sizes)

    def signatures(self) -> Tensor:
        messages = self.random.per_colour(self.colours).index_select(0, self.target)
        if self.typed_edges:
            messages = messages * self.random.per_colour(self.edge_type) % _PRIME
        return torch.zeros_like(self.colours).index_add_(0, self.source, messages).remainder_(_PRIME)

    def graph_sums(self, values: Tensor) -> Tensor:
        return torch.zeros_like(self.sizes).scatter_add_(0, self.graph, values)

    def keep(self, graphs: Tensor) -> None:
        nodes = graphs.index_select(0, self.graph)
        place, edges = nodes.cumsum(0, dtype=torch.int32) - 1, nodes.index_select(0, self.source).nonzero()[:, 0]
        self.source, self.target = (place.index_select(0, e.index_select(0, edges)) for e in (self.source, self.target))
        self.sizes, self.colours = self.sizes[graphs], self.colours[nodes]
        self.edge_type = self.edge_type.index_select(0, edges) if self.typed_edges else self.edge_type[: len(edges)]
        self.graph = torch.repeat_interleave(self.sizes)


class _Tuples:
    """The folklore test on graphs of one size, `[B, n, ..., n]`: a tuple sees the multiset, over nodes w, of the
    colours that it takes with w in its first place, its second place, and so on."""

    def __init__(self, typed: TypedGraphs, chosen: Tensor, size: int, length: int, random: _Random) -> None:
        nodes = _Nodes(typed, random)
        nodes.keep(chosen)
        pairs = torch.diag_embed(2 * nodes.colours.view(-1, size) + 1)  # odd for nodes, even for edges, 0 for neither
        pairs.view(-1, size)[nodes.source, nodes.target % size] = 2 * nodes.edge_type + 2
        self.colours = pairs.new_zeros(len(pairs), *[size] * length)
        index = [torch.arange(size, device=pairs.device).view(-1, *[1] * later) for later in reversed(range(length))]
        types, bound = int(pairs.max()) + 1, 1
        for first, second in itertools.combinations_with_replacement(index, 2):
            if bound * types >= 2**63:
                self.colours, bound = _ranks(self.colours), self.colours.numel()
            self.colours = self.colours * types + pairs[:, *torch.broadcast_tensors(first, second, index[0])[:2]]
            bound *= types
        self.colours = _ranks(self.colours)
        self.size, self.length, self.random = size, length, random
        self.range = 2 ** ((53 - size.bit_length()) // length)  # so that float64 sums of products are exact
        self.miss_chance = length / self.range

    def signatures(self) -> Tensor:
        values = [self.random.per_colour(self.colours, self.range, torch.float64) for _ in range(self.length)]
        if self.length == 2:
            total = values[1] @ values[0]
        else:
            total = torch.zeros_like(values[0])
            for node in range(self.size):
                *slices, last = (value.narrow(place, node, 1) for place, value in enumerate(values, start=1))
                total.addcmul_(math.prod(slices[1:], start=slices[0]), last)
        return total.long() % _PRIME

    def graph_sums(self, values: Tensor) -> Tensor:
        return values.flatten(1).sum(1)

    def keep(self, graphs: Tensor) -> None:
        self.colours = self.colours[graphs]
