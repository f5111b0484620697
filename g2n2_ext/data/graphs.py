"""A data set as it comes from its files: all graphs in a few flat tensors."""

import hashlib
from dataclasses import dataclass, field

import torch
from torch import Tensor

from g2n2_ext.offsets import MAX_NODES


@dataclass(frozen=True)
class Graphs:
    """G graphs with N nodes and E directed edges in all. Nodes are numbered from 0, graph after graph.

    Labels are integer categories and attributes are real numbers; each may have several columns.
    """

    name: str
    sizes: Tensor  # [G]
    edge_index: Tensor  # [2, E]
    node_labels: Tensor | None = None  # [N, columns]
    node_attributes: Tensor | None = None  # [N, columns]
    edge_labels: Tensor | None = None  # [E, columns]
    edge_attributes: Tensor | None = None  # [E, columns]
    positions: Tensor | None = None  # [N, 3]
    classes: Tensor | None = None  # [G]
    targets: dict[str, Tensor] = field(default_factory=dict)  # by name, each [G], with NaN where one is missing
    binary: bool = False  # whether the targets are 0 or 1, and so are no regression
    class_column: str = "class"
    class_names: tuple[str, ...] = ()  # by class, if the classes were words
    parts: Tensor | None = None  # [G], a given split: 0 to train, 1 to validate and 2 to test on
    origin: str = "files"  # or "smiles" or "pyg"; it decides what the columns of labels mean

    def __post_init__(self) -> None:
        if not len(self) or self.sizes.min() < 0:
            raise ValueError(f"{self.name}: sizes must hold at least one graph, and no negative size")
        if (largest := int(self.sizes.max())) > MAX_NODES:
            number = int(self.sizes.argmax()) + 1
            raise ValueError(f"{self.name}: graph {number} has {largest:,} nodes; the limit is {MAX_NODES:,}")
        if self.edge_index.dim() != 2 or len(self.edge_index) != 2:
            raise ValueError(f"{self.name}: edge_index must have shape [2, E], not {list(self.edge_index.shape)}")
        counts = {"node": int(self.sizes.sum()), "edge": self.edge_index.shape[1], "graph": len(self)}
        for what, unit, tensor in self._tables():
            if len(tensor) != counts[unit]:
                raise ValueError(f"{self.name} has {counts[unit]:,} {unit}s, but {len(tensor):,} rows of {what}")
            may_lack = tensor is self.targets.get(what)
            if not (tensor.float().isfinite() | (tensor.isnan() & may_lack)).all():
                raise ValueError(f"{self.name}: a value of {what} is not finite in float32")
        self._refuse_edges(((self.edge_index < 0) | (self.edge_index >= counts["node"])).any(0), "names a missing node")
        source_graph, target_graph = self.batch[self.edge_index]
        self._refuse_edges(source_graph != target_graph, "joins two graphs")

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def batch(self) -> Tensor:
        """`[N]`, the graph of each node."""
        return torch.repeat_interleave(self.sizes)

    def fingerprint(self) -> str:
        """A hash of the content, which does not depend on the name or on how it was stored."""
        digest = hashlib.sha256()
        for what, _, tensor in [("sizes", "", self.sizes), ("edges", "", self.edge_index), *self._tables()]:
            digest.update(what.encode() + tensor.numpy().tobytes())
        return digest.hexdigest()

    def _tables(self) -> list[tuple[str, str, Tensor]]:
        tables = [
            ("node labels", "node", self.node_labels),
            ("node attributes", "node", self.node_attributes),
            ("positions", "node", self.positions),
            ("edge labels", "edge", self.edge_labels),
            ("edge attributes", "edge", self.edge_attributes),
            ("graph labels", "graph", self.classes),
            ("the split", "graph", self.parts),
            *((name, "graph", values) for name, values in self.targets.items()),
        ]
        return [(what, unit, tensor) for what, unit, tensor in tables if tensor is not None]

    def _refuse_edges(self, bad: Tensor, cause: str) -> None:
        if bad.any():
            edge = int(bad.nonzero()[0])
            source, target = (self.edge_index[:, edge] + 1).tolist()
            raise ValueError(f"{self.name}: edge {edge + 1} ({source} → {target}, counting from 1) {cause}")
