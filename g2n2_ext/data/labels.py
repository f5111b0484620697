"""What counts as a label, and when two labels from files are the same."""

import math
import re
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

if TYPE_CHECKING:
    import networkx as nx

Kind = Literal["node", "edge"]
LabelKey = Hashable | list[Hashable]  # an attribute, or a list of them, whose values form a tuple

# A leading zero marks a code, such as 007, which is no number.
NUMERAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_TRUTHS = {"true": True, "false": False}


def typed_value(text: str) -> str | float | bool:
    """The value of text whose type the file does not declare: a number, a Boolean, or else the text."""
    if not NUMERAL.fullmatch(text):
        return _TRUTHS.get(text.lower(), text)
    if text.lstrip("+-").isdigit():
        return int(text)
    return float(text) if math.isfinite(float(text)) else text


def spelling(label: Hashable) -> Hashable:
    """What labels from files are compared by.

    Each number has one spelling, such as "1" for 1 and 1.0, and equals the string that spells it so. Two different
    strings are never equal.
    """
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return str(label) if isinstance(label, int | float) else label


def declared_defaults(graph: "nx.Graph", kind: Kind) -> Mapping[Hashable, Any]:
    """networkx's own GraphML reader keeps the defaults beside the graph."""
    return graph.graph.get(f"{kind}_default", {})


def node_labels(graph: "nx.Graph", key: LabelKey, name: str) -> dict[Hashable, Hashable]:
    """Each node's label, which is None without a `key`. Errors call the graph `name`."""
    return dict(_labels(graph.nodes(data=True), graph, "node", key, name))


def edge_labels(graph: "nx.Graph", key: LabelKey, name: str) -> dict[Any, Hashable]:
    """The same for each edge `(u, v)`. Of parallel edges, all are checked and the last is kept."""
    return dict(_labels((((u, v), data) for u, v, data in graph.edges(data=True)), graph, "edge", key, name))


def read_label(data: Mapping[Hashable, Any], key: LabelKey, defaults: Mapping[Hashable, Any]) -> Any:
    """The label among a node's or an edge's attributes. A missing one raises KeyError."""
    if isinstance(key, list):
        return tuple(read_label(data, part, defaults) for part in key)
    return data[key] if key in data else defaults[key]


def label_attributes(key: LabelKey, label: Any) -> dict[Hashable, Any]:
    """The attributes that hold this label."""
    if isinstance(key, list):
        return dict(zip(key, label, strict=True))
    return {} if key is None else {key: label}


def _labels(
    items: Iterable[tuple[Any, dict]], graph: "nx.Graph", kind: Kind, key: LabelKey, name: str
) -> Iterable[tuple[Any, Hashable]]:
    defaults = declared_defaults(graph, kind)
    for item, data in items:
        try:
            label = None if key is None else read_label(data, key, defaults)
        except KeyError as error:
            known = ", ".join(map(repr, data)) or "none"
            raise ValueError(
                f"{name}: {kind} {item!r} has no label {error.args[0]!r} (its attributes: {known})"
            ) from None
        if not _can_be_label(label):
            raise ValueError(
                f"{name}: {kind} {item!r} has the label {label!r}; labels must be hashable and not NaN or tensors"
            )
        yield item, label


def _can_be_label(value: Any) -> bool:
    if isinstance(value, tuple):  # it equals itself even if it holds NaN
        return all(map(_can_be_label, value))
    try:
        hash(value)
        return not isinstance(value, Tensor) and bool(value == value)  # a tensor hashes by identity
    except TypeError:
        return False


class UnseenLabelWarning(UserWarning):
    """A graph has a label that a model was not trained with."""


class Vocabulary:
    """Numbers the labels under one key. With `key=None` all are alike.

    It grows, unless it is given its labels. Then all others share the next number, with a warning.
    """

    def __init__(self, key: LabelKey, labels: Iterable[Hashable] | None = None) -> None:
        self.key, self.closed = key, labels is not None
        self.numbers = {label: number for number, label in enumerate(labels or ())}

    def encode(self, labels: Iterable[Hashable], name: str) -> list[int]:
        if not self.closed:
            return [self.numbers.setdefault(label, len(self.numbers)) for label in labels]
        labels = list(labels)
        if unseen := list(dict.fromkeys(label for label in labels if label not in self.numbers)):
            listed = ", ".join(map(repr, unseen[:10])) + (", …" if len(unseen) > 10 else "")
            message = (
                f"{name} has the {self.key!r} label {listed}, which was not seen in training and counts as unknown"
            )
            warnings.warn(message, UnseenLabelWarning, stacklevel=2)
        return [self.numbers.get(label, len(self.numbers)) for label in labels]
