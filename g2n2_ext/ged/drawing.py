"""A picture of two graphs and the edits between them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import networkx as nx
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Patch

from g2n2_ext.data.labels import LabelKey, edge_labels, node_labels
from g2n2_ext.ged.edits import Edit, NodeMapping
from g2n2_ext.text import printable

COLOURS = {"keep": "#c4c9cf", "substitute": "#e69f00", "delete": "#e8705a", "insert": "#56b4e9"}
BEND = 0.12  # of an edge that has a reverse
MAX_NAMED_NODES = 80  # in a larger graph the text would hide the picture


def draw_matching(
    g: nx.Graph,
    h: nx.Graph,
    mapping: NodeMapping,
    edits: Sequence[Edit],
    node_label: LabelKey = None,
    edge_label: LabelKey = None,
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
            g_actions[_key(g, edit.kind, ends)] = edit.action
        if edit.action != "delete":
            h_actions[_key(h, edit.kind, ends if edit.action == "insert" else map(mapping.get, ends))] = edit.action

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


def _key(graph: nx.Graph, kind: str, ends: Iterable[Hashable]) -> tuple:
    return kind, tuple(ends) if graph.is_directed() else frozenset(ends)


def _draw_graph(
    axes: Axes, graph: nx.Graph, at: dict, actions: dict, node_label: LabelKey, edge_label: LabelKey
) -> None:
    def colour(kind: str, *ends: Hashable) -> str:
        return COLOURS[actions.get(_key(graph, kind, ends), "keep")]

    def write(text: Hashable, point: tuple[float, float], rise: float = 0, **style: Any) -> None:
        if text is not None and len(graph) <= MAX_NAMED_NODES:
            style |= {"textcoords": "offset points", "ha": "center", "va": "center", "parse_math": False}
            axes.annotate(printable(text), point, (0, rise), **style)

    area = min(420, 9000 / max(1, len(graph)))
    lines, colours = [(at[u], at[v]) for u, v in graph.edges], [colour("edge", *edge) for edge in graph.edges]
    if graph.is_directed():
        arrow = {"arrowstyle": "-|>", "mutation_scale": 0.7 * area**0.5, "shrinkB": area**0.5 / 2, "linewidth": 2}
        for (u, v), line, shade in zip(graph.edges, lines, colours, strict=True):
            if u != v:
                bend = f"arc3,rad={BEND * graph.has_edge(v, u)}"
                axes.add_patch(FancyArrowPatch(*line, color=shade, connectionstyle=bend, zorder=0, **arrow))
    else:
        axes.add_collection(LineCollection(lines, colors=colours, linewidths=2, zorder=0))
    for (u, v), label in edge_labels(graph, edge_label, "graph").items():
        if u == v:  # a ring around the node
            axes.scatter(
                at[u][0], at[u][1], s=2.2 * area, facecolors="none", edgecolors=colour("edge", u, u), linewidths=2
            )
        along = 0.7 if graph.is_directed() else 0.5  # which parts the labels of an edge and its reverse
        write(label, at[u] + along * (at[v] - at[u]), -(area**0.5) if u == v else 0, fontsize=8)
    xs, ys = ([at[node][axis] for node in graph] for axis in (0, 1))
    axes.scatter(xs, ys, s=area, c=[colour("node", node) for node in graph])
    for node, label in node_labels(graph, node_label, "graph").items():
        write(node if node_label is None else label, at[node], fontsize=9)
        write(None if node_label is None else node, at[node], area**0.5 / 2 + 9, fontsize=7, color="dimgrey")
    axes.margins(0.1)
    axes.set_axis_off()
