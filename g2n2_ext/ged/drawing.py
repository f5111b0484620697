"""A picture of two graphs and the edits between them."""

from collections.abc import Hashable, Sequence
from typing import Any

import networkx as nx
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from g2n2_ext.data.labels import edge_labels, node_labels
from g2n2_ext.ged.edits import Edit, NodeMapping
from g2n2_ext.text import printable

COLOURS = {"keep": "#c4c9cf", "substitute": "#e69f00", "delete": "#e8705a", "insert": "#56b4e9"}
MAX_NAMED_NODES = 80  # in a larger graph the text would hide the picture


def draw_matching(
    g: nx.Graph,
    h: nx.Graph,
    mapping: NodeMapping,
    edits: Sequence[Edit],
    node_label: Hashable = None,
    edge_label: Hashable = None,
    titles: tuple[str, str] = ("g", "h"),
) -> Figure:
    """Both graphs side by side, matched nodes in the same place, and edits in colour."""
    originals = {image: node for node, image in mapping.items() if image is not None}
    g_places = {node: ("g", node) for node in g}
    h_places = {node: ("g", originals[node]) if node in originals else ("h", node) for node in h}
    union = nx.Graph()
    for graph, places in (g, g_places), (h, h_places):
        union.add_nodes_from(places.values())
        union.add_edges_from((places[u], places[v]) for u, v in graph.edges)
    neat = 0 < len(union) <= 300 and nx.is_connected(union)
    positions = nx.kamada_kawai_layout(union) if neat else nx.spring_layout(union, seed=0)

    g_actions: dict[tuple, str] = {}
    h_actions: dict[tuple, str] = {}
    for edit in edits:
        ends = edit.target if edit.kind == "edge" else [edit.target]
        if edit.action != "insert":
            g_actions[edit.kind, frozenset(ends)] = edit.action
        if edit.action != "delete":
            h_actions[edit.kind, frozenset(ends if edit.action == "insert" else map(mapping.get, ends))] = edit.action

    figure = Figure(figsize=(11, 6), layout="constrained")
    figure.suptitle(f"Edit path of cost {sum(edit.cost for edit in edits):.10g}; matched nodes are in the same place")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, graph, places, actions, title in zip(
        panels, (g, h), (g_places, h_places), (g_actions, h_actions), titles, strict=True
    ):
        axes.set_title(printable(title), parse_math=False)
        _draw_graph(axes, graph, {node: positions[places[node]] for node in graph}, actions, node_label, edge_label)
    handles = [Patch(color=colour, label=action) for action, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def _draw_graph(
    axes: Axes, graph: nx.Graph, at: dict, actions: dict, node_label: Hashable, edge_label: Hashable
) -> None:
    def colour(kind: str, *ends: Hashable) -> str:
        return COLOURS[actions.get((kind, frozenset(ends)), "keep")]

    def write(text: Hashable, point: tuple[float, float], rise: float = 0, **style: Any) -> None:
        if text is not None and len(graph) <= MAX_NAMED_NODES:
            style |= {"textcoords": "offset points", "ha": "center", "va": "center", "parse_math": False}
            axes.annotate(printable(text), point, (0, rise), **style)

    area = min(420, 9000 / max(1, len(graph)))
    lines = [(at[u], at[v]) for u, v in graph.edges]
    axes.add_collection(LineCollection(lines, colors=[colour("edge", *e) for e in graph.edges], linewidths=2, zorder=0))
    for (u, v), label in edge_labels(graph, edge_label, "graph").items():
        if u == v:  # a ring around the node
            axes.scatter(
                at[u][0], at[u][1], s=2.2 * area, facecolors="none", edgecolors=colour("edge", u), linewidths=2
            )
        write(label, (at[u] + at[v]) / 2, -(area**0.5) if u == v else 0, fontsize=8)
    xs, ys = ([at[node][axis] for node in graph] for axis in (0, 1))
    axes.scatter(xs, ys, s=area, c=[colour("node", node) for node in graph])
    for node, label in node_labels(graph, node_label, "graph").items():
        write(node if node_label is None else label, at[node], fontsize=9)
        write(None if node_label is None else node, at[node], area**0.5 / 2 + 9, fontsize=7, color="dimgrey")
    axes.margins(0.1)
    axes.set_axis_off()
