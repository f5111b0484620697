"""From a data set's labels and attributes to a model's numbers, and back. A checkpoint keeps this."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data.graphs import Graphs
from g2n2_ext.data.molecules import describe_label

MAX_LABEL_KINDS = 1024  # each is an input channel, and the first layer's weights grow with their square


@dataclass(frozen=True)
class Features:
    """Labels become one-hot channels, which are all zero for an unknown one. Attributes are standardised."""

    vocabularies: list[list[int]]  # the sorted values of each column of labels
    mean: list[float]  # of each column of attributes
    scale: list[float]

    @classmethod
    def fit(
        cls, unit: str, labels: Tensor | None, attributes: Tensor | None, training: Tensor, origin: str = "files"
    ) -> Self:
        """Scales come from the rows where `training` is true.

        So do vocabularies, except for files, whose labels are a data set's fixed list. PyG's sets hold one-hot labels
        as real numbers, and standardising a rare one would make it huge, so their columns of 0 and 1 stay as they are.
        """
        if labels is not None and origin != "files" and training.any():
            labels = labels[training]
        vocabularies = [] if labels is None else [column.unique().tolist() for column in labels.T]
        if (kinds := sum(map(len, vocabularies))) > MAX_LABEL_KINDS:
            raise ValueError(
                f"there are {kinds:,} kinds of {unit} labels; the limit is {MAX_LABEL_KINDS:,}: "
                f"store measurements as {unit} attributes"
            )
        if attributes is None:
            return cls(vocabularies, [], [])
        seen = attributes[training].double() if training.any() else attributes.new_zeros(1, attributes.shape[1])
        constant, is_flag = (seen == seen[0]).all(0), ((seen == 0) | (seen == 1)).all(0) & (origin == "pyg")
        mean, scale = seen.mean(0).masked_fill(is_flag, 0), seen.std(0, correction=0).masked_fill(constant | is_flag, 1)
        return cls(vocabularies, mean.tolist(), scale.tolist())

    @classmethod
    def fit_targets(cls, graphs: Graphs, names: list[str], training: Tensor) -> Self:
        """Each target is scaled by the training graphs that have it. Binary ones stay as they are."""
        mean: list[float] = []
        scale: list[float] = []
        for name in names:
            values = graphs.targets[name][:, None]
            if not (known := training & ~values[:, 0].isnan()).any():
                raise ValueError(f"no training graph of {graphs.name} has a value of {name}")
            one = cls([], [0.0], [1.0]) if graphs.binary else cls.fit("graph", None, values, known)
            mean, scale = mean + one.mean, scale + one.scale
        return cls([], mean, scale)

    @property
    def width(self) -> int:
        return sum(map(len, self.vocabularies)) + len(self.mean)

    def encode(self, unit: str, rows: int, labels: Tensor | None, attributes: Tensor | None) -> Tensor:
        """`[rows, width]`. A table that the model was trained without is left out."""
        channels = [torch.zeros(rows, 0)]
        if not rows:
            return torch.zeros(0, self.width)
        if self.vocabularies:
            labels = _require(f"{unit} labels", labels, len(self.vocabularies))
            for column, vocabulary in zip(labels.T, self.vocabularies, strict=True):
                channels.append((column[:, None] == torch.tensor(vocabulary)).float())
        if self.mean:
            attributes = _require(f"{unit} attributes", attributes, len(self.mean))
            channels.append(((attributes - _doubles(self.mean)) / _doubles(self.scale)).float())
        return torch.cat(channels, 1)

    def unknown(self, labels: Tensor | None, owners: Tensor) -> list[list[int]]:
        """`[graph, column, label]` for each label outside the vocabularies. `owners` holds each row's graph."""
        found = []
        for column, vocabulary in enumerate(self.vocabularies if labels is not None else ()):
            values = cast(Tensor, labels)[:, column]
            if (outside := ~torch.isin(values, torch.tensor(vocabulary))).any():
                found += (
                    torch.stack([owners, torch.full_like(owners, column), values], 1)[outside].unique(dim=0).tolist()
                )
        return found

    def restore(self, standardised: Tensor) -> Tensor:
        """Attributes in their own units again, as float64."""
        return standardised.double() * _doubles(self.scale) + _doubles(self.mean)

    def describe(self, unit: str) -> list[str]:
        kinds = " + ".join(str(len(vocabulary)) for vocabulary in self.vocabularies)
        labels = [f"{unit} labels ({kinds} kinds, one-hot)"] if kinds else []
        return labels + ([f"{unit} attributes ({len(self.mean)}, standardised)"] if self.mean else [])


@dataclass(frozen=True)
class Encoding:
    nodes: Features
    edges: Features
    distances: bool
    directed: bool
    classes: list[int]  # empty in a regression
    target_names: list[str]  # empty in a classification
    targets: Features
    binary: bool = False  # the fields from here on are those of `Graphs`
    class_column: str = "class"
    class_names: list[str] = field(default_factory=list)  # in the order of `classes`
    origin: str = "files"

    @classmethod
    def fit(cls, graphs: Graphs, train: np.ndarray, targets: Sequence[str] = ()) -> Self:
        """Use every input that `graphs` has, with scales from the graphs in `train` alone. No `targets` means all."""
        if graphs.classes is None and not graphs.targets:
            raise ValueError(f"{graphs.name} has no graph labels or graph attributes to learn")
        classes = [] if graphs.classes is None else graphs.classes.unique().tolist()
        if len(classes) == 1:
            raise ValueError(f"every graph of {graphs.name} has the class {classes[0]}, so there is nothing to learn")
        available = [] if classes else list(graphs.targets)
        # The reader of a table has already chosen its columns.
        names = available if graphs.origin == "smiles" else list(dict.fromkeys(targets)) or available
        if unknown := [name for name in names if name not in available]:
            remedy = f"choose from {', '.join(available)}" if available else "it is a classification task"
            raise ValueError(f"{graphs.name} has no target {unknown[0]!r}: {remedy}")
        training = torch.zeros(len(graphs), dtype=torch.bool).index_fill(0, torch.from_numpy(train), True)
        of_nodes = training[graphs.batch]
        return cls(
            Features.fit("node", graphs.node_labels, graphs.node_attributes, of_nodes, graphs.origin),
            Features.fit(
                "edge", graphs.edge_labels, graphs.edge_attributes, of_nodes[graphs.edge_index[0]], graphs.origin
            ),
            graphs.positions is not None,
            _is_directed(graphs.edge_index, graphs.edge_labels, graphs.edge_attributes),
            classes,
            names,
            Features.fit_targets(graphs, names, training),
            graphs.binary,
            graphs.class_column,
            [graphs.class_names[label] for label in classes] if graphs.class_names else [],
            graphs.origin,
        )

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        features: dict[str, Any] = {part: Features(**saved[part]) for part in ("nodes", "edges", "targets")}
        return cls(**saved | features)

    @property
    def node_channels(self) -> int:
        return self.nodes.width or 1

    @property
    def out_channels(self) -> int:
        return len(self.classes or self.target_names)

    @property
    def metric(self) -> str:
        return "accuracy" if self.classes else "roc_auc" if self.binary else "mae"

    @property
    def class_labels(self) -> list[str]:
        """The classes as the data set spells them."""
        return self.class_names or list(map(str, self.classes))

    def unseen_labels(self, graphs: Graphs) -> dict[int, list[str]]:
        """For each graph with labels that the model does not know, those labels in words."""
        batch = graphs.batch
        found: dict[int, list[str]] = {}
        for unit, features, labels, owners in (
            ("node", self.nodes, graphs.node_labels, batch),
            ("edge", self.edges, graphs.edge_labels, batch[graphs.edge_index[0]]),
        ):
            for graph, column, label in features.unknown(labels, owners):
                words = describe_label(unit, column, label) if self.origin == "smiles" else f"{unit} label {label}"
                found.setdefault(graph, []).append(words)
        return found

    def node_features(self, graphs: Graphs) -> Tensor:
        """`[N, node_channels]`; ones where nodes have no features."""
        x = self.nodes.encode("node", int(graphs.sizes.sum()), graphs.node_labels, graphs.node_attributes)
        return x if self.nodes.width else torch.ones(len(x), 1)

    def edge_features(self, graphs: Graphs) -> Tensor:
        """`[E, edges.width]`."""
        features = self.edges.encode("edge", graphs.edge_index.shape[1], graphs.edge_labels, graphs.edge_attributes)
        labels = graphs.edge_labels if self.edges.vocabularies else None
        attributes = graphs.edge_attributes if self.edges.mean else None
        if not self.directed and _is_directed(graphs.edge_index, labels, attributes):
            raise ValueError(f"{graphs.name} has directed edges, but the model was trained on undirected graphs")
        return features

    def positions(self, graphs: Graphs) -> Tensor | None:
        return _require("positions", graphs.positions, 3).float() if self.distances else None

    def answers(self, graphs: Graphs) -> Tensor | None:
        """Class numbers `[G]` or standardised targets `[G, T]`, if `graphs` has them."""
        if self.classes:
            return None if graphs.classes is None else _look_up("graph label", graphs.classes, self.classes)
        table = _target_table(graphs, self.target_names)
        return None if table is None else self.targets.encode("graph", len(graphs), None, table)

    def describe_inputs(self) -> str:
        parts = ["directed edges" if self.directed else "undirected edges"]
        parts += self.nodes.describe("node") + self.edges.describe("edge")
        if self.distances:
            parts.append("distances between all nodes")
        return ", ".join(parts) if len(parts) > 1 else f"{parts[0]} alone, with no labels or attributes"

    def describe_task(self) -> str:
        if self.classes:
            column = "graph label" if self.origin == "files" else self.class_column
            return f"classification by {column} ({', '.join(self.class_labels)})"
        return f"{'binary classification' if self.binary else 'regression'} of {', '.join(self.target_names)}"


def _doubles(values: list[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _target_table(graphs: Graphs, names: list[str]) -> Tensor | None:
    if not names or not set(names) <= set(graphs.targets):
        return None
    return torch.stack([graphs.targets[name] for name in names], 1).double()


def _require(what: str, table: Tensor | None, columns: int) -> Tensor:
    if table is None or table.shape[1] != columns:
        found = "none" if table is None else table.shape[1]
        raise ValueError(f"the model was trained with {columns} column(s) of {what}, but the data set has {found}")
    return table


def _look_up(what: str, values: Tensor, vocabulary: list[int]) -> Tensor:
    known = torch.tensor(vocabulary, dtype=torch.long)
    unknown = values[~torch.isin(values, known)].unique().tolist()
    if unknown:
        listed = ", ".join(map(str, unknown[:10])) + ", ..." * (len(unknown) > 10)
        raise ValueError(f"the model was not trained with the {what}(s) {listed}")
    return torch.searchsorted(known, values.contiguous())


def _is_directed(edge_index: Tensor, labels: Tensor | None, attributes: Tensor | None) -> bool:
    """Whether reversing every edge changes the graph, labels and attributes included."""
    source, target = edge_index.numpy()
    features = [column for table in (labels, attributes) if table is not None for column in table.numpy().T]
    nodes = source.max(initial=0) + target.max(initial=0) + 1
    forward, backward = [*features, source * nodes + target], [*features, target * nodes + source]
    order, reverse_order = np.lexsort(forward), np.lexsort(backward)
    return any((a[order] != b[reverse_order]).any() for a, b in zip(forward, backward, strict=True))
