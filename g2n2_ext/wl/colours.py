"""The node and edge types that refinement starts from, which all the graphs share."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data.conversion import GraphArrays
from g2n2_ext.layout import Device


class TypedGraphs(NamedTuple):
    """Graph after graph. A node's type covers its label, loops and degree. Two adjacent nodes have an edge each way,
    whose type covers the labels and numbers of the edges between them, in each direction."""

    sizes: Tensor  # [B]
    node_type: Tensor  # [N]
    source: Tensor  # [E] int32
    target: Tensor  # [E] int32
    edge_type: Tensor  # [E]


def typed_graphs(arrays: GraphArrays, simple: bool, device: Device) -> TypedGraphs:
    """`simple` says that no graph is directed or has parallel edges, so that an edge's label is its type."""
    nodes, node_type = len(arrays.degrees), arrays.node_label
    source, target, edge_type = (arrays.source, arrays.target, arrays.edge_label) if simple else _links(arrays)
    if (loop := source == target).any():
        node_type[source[loop]] += (edge_type[loop] + 1) * nodes
        node_type = _ranks(node_type)
        source, target, edge_type = source[~loop], target[~loop], edge_type[~loop]
    # The first round would find the degrees, at the price of a sort.
    node_type = _ranks(node_type * (len(arrays.source) + 1) + arrays.degrees) if node_type.any() else arrays.degrees
    parts = arrays.sizes, node_type, source, target, edge_type
    return TypedGraphs(*(torch.as_tensor(array, device=device) for array in parts))


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]


def _links(arrays: GraphArrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An edge each way between adjacent nodes, typed by the multisets of the labels that go out and that come in."""
    nodes = len(arrays.degrees)
    source, target = arrays.source.astype(np.int64), arrays.target.astype(np.int64)
    pairs, places = np.unique(np.concatenate([source * nodes + target, target * nodes + source]), return_inverse=True)
    pair_of_arc = places[: len(source)]
    order = np.lexsort([arrays.edge_label, pair_of_arc])
    labels, ends = arrays.edge_label[order].tolist(), np.bincount(pair_of_arc, minlength=len(pairs)).cumsum().tolist()
    numbers: dict[tuple, int] = {}
    multisets = (tuple(labels[start:end]) for start, end in zip([0, *ends], ends, strict=False))
    outgoing = np.fromiter((numbers.setdefault(multiset, len(numbers)) for multiset in multisets), np.int64)
    source, target = np.divmod(pairs, max(nodes, 1))
    incoming = outgoing[pairs.searchsorted(target * nodes + source)]
    return source.astype(np.int32), target.astype(np.int32), _ranks(outgoing * len(numbers) + incoming)
