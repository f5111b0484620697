"""A data set that stays on the training device, where a batch is a few gathers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from g2n2_ext.data.encoding import Encoding
from g2n2_ext.data.graphs import Graphs
from g2n2_ext.layout import PairLayout


class Batch(NamedTuple):
    x: Tensor  # [N, D]
    pairs: Tensor  # [P, 2 + F], as `to_pairs` gives
    pos: Tensor | None  # [N, 3]
    layout: PairLayout
    graphs: Tensor  # [B], numbers in the data set


class Extent(NamedTuple):
    """The room that a batch takes. Entries are the rows of pairs that are not zero."""

    graphs: int
    nodes: int
    pairs: int
    max_size: int
    entries: int

    def fits(self, capacity: "Extent") -> bool:
        return all(need <= room for need, room in zip(self, capacity, strict=True))


class Plan(NamedTuple):
    """A pass's batches, sent to the device in one copy."""

    graphs: Tensor  # [steps, width], each row filled up with the data set's `filler`
    extents: list[Extent]


class ResidentGraphs:
    """Encoded graphs on one device. Memory grows with nodes and edges; pairs exist only in batches.

    Attributes:
        filler: the number of an extra graph without nodes, which brings batches to a fixed length.
        answers: class numbers `[G + 1]` or standardised targets `[G + 1, T]`, if the data set has them.
    """

    def __init__(self, graphs: Graphs, encoding: Encoding, device: torch.device | str = "cpu") -> None:
        self.device, self.filler = torch.device(device), len(graphs)
        sizes = pad(graphs.sizes, (0, 1))
        entry_counts, entry_rows, entry_values = _entries(graphs, sizes, encoding.edge_features(graphs))
        self.host_sizes, self._host_entry_counts = sizes.numpy(), entry_counts.numpy()
        self._table = torch.stack([sizes, _starts(sizes), entry_counts, _starts(entry_counts)]).to(device)
        self._entry_rows, self._entry_values = self._store(entry_rows), self._store(entry_values)
        self._x = self._store(encoding.node_features(graphs))
        pos, answers = encoding.positions(graphs), encoding.answers(graphs)
        self._pos = None if pos is None else self._store(pos)
        self.answers = None if answers is None else self._store(answers)

    def _store(self, rows: Tensor) -> Tensor:
        """On the device, with a last row of zeros that spare places of a batch can read."""
        return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])]).to(self.device)

    def plan(self, batches: Sequence[np.ndarray], min_width: int = 1) -> Plan:
        """Work out on the host how large each batch is. An empty batch holds the filler."""
        counts = np.array([len(batch) for batch in batches])
        graphs = np.full((len(batches), max(counts.max(), min_width)), self.filler)
        graphs[np.arange(graphs.shape[1]) < counts[:, None]] = np.concatenate(batches)
        sizes, entries = self.host_sizes[graphs], self._host_entry_counts[graphs]
        extents = np.stack([counts, sizes.sum(1), np.square(sizes).sum(1), sizes.max(1), entries.sum(1)], 1).clip(1)
        host = torch.from_numpy(graphs)
        on_device = host.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else host
        return Plan(on_device.to(self.device), [Extent(*row) for row in extents.tolist()])

    def collate(self, graphs: Tensor, extent: Extent, layout: PairLayout | None = None) -> Batch:
        """The batch of one row of a plan, without waiting for the device.

        A fixed-capacity `layout` is refilled; `extent` is then its capacity, and shapes do not depend on `graphs`.
        """
        graphs = graphs[: extent.graphs]
        sizes, first_node, entry_counts, first_entry = self._table.index_select(1, graphs)
        if layout is None and self.device.type == "cpu":
            layout = PairLayout.from_sizes(sizes)
        else:
            layout = (layout or PairLayout.with_capacity(*extent[:4], self.device)).refill_(sizes, check=False)
        nodes = self._places(first_node - layout.ptr[:-1], layout.batch, len(self._x))

        ends = entry_counts.cumsum(0)
        slots = torch.arange(extent.entries, device=self.device)
        owner = torch.searchsorted(ends, slots, right=True)  # B for a spare slot
        entries = self._places(pad(first_entry + entry_counts - ends, (0, 1)), owner, len(self._entry_rows))
        rows = layout.pair_ptr.index_select(0, owner) + self._entry_rows.index_select(0, entries)
        rows = torch.where(owner < len(graphs), rows, layout.num_pairs)  # spare slots go to a row that is cut off
        pairs = self._entry_values.new_zeros(layout.num_pairs + 1, self._entry_values.shape[1])
        pairs.index_copy_(0, rows, self._entry_values.index_select(0, entries))

        pos = None if self._pos is None else self._pos.index_select(0, nodes)
        return Batch(self._x.index_select(0, nodes), pairs[:-1], pos, layout, graphs)

    def _places(self, shift: Tensor, owner: Tensor, stored: int) -> Tensor:
        """Where the batch's items are stored, given each one's graph and each graph's shift."""
        return (torch.arange(len(owner), device=self.device) + shift.index_select(0, owner)).clamp_(max=stored - 1)


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _entries(graphs: Graphs, sizes: Tensor, edge_features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The non-zero rows of all graphs' pairs: their number per graph, their places in the n×n block, their values."""
    batch = graphs.batch
    nodes = torch.arange(len(batch))
    source, target = torch.cat([nodes.expand(2, -1), graphs.edge_index], 1)
    keys, entry = torch.unique(source * len(nodes) + target, return_inverse=True)
    values = torch.zeros(len(keys), 2 + edge_features.shape[1])
    values[entry[: len(nodes)], 0] = 1
    values[:, 1:].index_add_(0, entry[len(nodes) :], pad(edge_features, (1, 0), value=1))
    source, target = keys // len(nodes), keys % len(nodes)
    graph = batch[source]
    first = _starts(sizes)[graph]
    return graph.bincount(minlength=len(sizes)), (source - first) * sizes[graph] + target - first, values
