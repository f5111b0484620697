"""The edits that a node mapping stands for."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

import networkx as nx

from g2n2_ext.data.labels import Kind, LabelKey, edge_labels, label_attributes, node_labels
from g2n2_ext.ged.costs import EditCosts
from g2n2_ext.ged.packed import are_directed

NodeMapping = Mapping[Hashable, Hashable | None]


class Edit(NamedTuple):
    """One edit. `target` is a node or a pair of nodes: named as in h for an insertion, and otherwise as in g."""

    action: Literal["delete", "substitute", "insert"]
    kind: Kind
    target: Any
    old: Hashable
    new: Hashable
    cost: float


def edit_path(
    g: nx.Graph,
    h: nx.Graph,
    mapping: NodeMapping,
    node_label: LabelKey = None,
    edge_label: LabelKey = None,
    costs: EditCosts | None = None,
) -> list[Edit]:
    """The edits that turn g into h under a mapping, in an order that works: deletions, substitutions, insertions."""
    directed = are_directed([("g", g), ("h", h)])
    images = [image for image in mapping.values() if image is not None]
    if mapping.keys() != set(g) or len(set(images)) != len(images) or not all(image in h for image in images):
        raise ValueError("mapping must send every node of g to a node of h, no two to the same one, or to None")
    costs = costs or EditCosts()
    g_nodes, h_nodes = node_labels(g, node_label, "g"), node_labels(h, node_label, "h")
    g_edges, h_edges = edge_labels(g, edge_label, "g"), edge_labels(h, edge_label, "h")
    deleted, substituted = [], []

    for (u, v), old in g_edges.items():
        ends = mapping[u], mapping[v]
        image = ends if ends in h_edges else ends[::-1] if not directed and ends[::-1] in h_edges else None
        if image is None or costs.substitution("edge", old, h_edges[image]) > costs.edge_delete + costs.edge_insert:
            deleted.append(Edit("delete", "edge", (u, v), old, None, costs.edge_delete))
        elif old != (new := h_edges.pop(image)):
            substituted.append(Edit("substitute", "edge", (u, v), old, new, costs.substitution("edge", old, new)))
    for node, old in g_nodes.items():
        if mapping[node] is None:
            deleted.append(Edit("delete", "node", node, old, None, costs.node_delete))
        elif old != (new := h_nodes.pop(mapping[node])):
            substituted.append(Edit("substitute", "node", node, old, new, costs.substitution("node", old, new)))
    return [  # what is left of h has no original
        *deleted,
        *substituted,
        *(Edit("insert", "node", node, None, new, costs.node_insert) for node, new in h_nodes.items()),
        *(Edit("insert", "edge", edge, None, new, costs.edge_insert) for edge, new in h_edges.items()),
    ]


def apply_edits(
    g: nx.Graph, edits: Iterable[Edit], mapping: NodeMapping, node_label: LabelKey = None, edge_label: LabelKey = None
) -> nx.Graph:
    """A copy of g after the edits, with its nodes renamed by the mapping. For a whole edit path, that is h."""
    graph, keys = g.copy(), {"node": node_label, "edge": edge_label}
    edits = list(edits)
    for edit in edits:
        if edit.action == "substitute":
            (graph.nodes if edit.kind == "node" else graph.edges)[edit.target].update(
                label_attributes(keys[edit.kind], edit.new)
            )
        elif edit.action == "delete" and edit.kind == "edge":
            graph.remove_edge(*edit.target)
        elif edit.action == "delete":
            graph.remove_node(edit.target)
    graph = nx.relabel_nodes(graph, {node: image for node, image in mapping.items() if image is not None})
    for edit in edits:
        if edit.action == "insert":
            labels = label_attributes(keys[edit.kind], edit.new)
            if edit.kind == "node":
                graph.add_nodes_from([(edit.target, labels)])
            else:
                graph.add_edges_from([(*edit.target, labels)])
    return graph
