"""Generated graphs, to train on and to plant edits in."""

import random
from collections.abc import Hashable, Sequence

import networkx as nx

ATOMS = ("C",) * 12 + ("N",) * 3 + ("O",) * 4 + ("S",)


def molecule_like(size: int, rng: random.Random, labels: Sequence[Hashable] = ATOMS) -> nx.Graph:
    """A random tree of degree at most 4 with a few rings of 3 to 6 nodes, and a node attribute "label"."""
    graph = nx.Graph()
    for node in range(size):
        free = [other for other in graph if graph.degree[other] < 4]
        graph.add_node(node, label=rng.choice(labels))
        if free:
            graph.add_edge(node, rng.choice(free[-6:] if rng.random() < 0.8 else free))
    for node in range(size):
        if graph.degree[node] < 4 and rng.random() < 0.12:
            near = nx.single_source_shortest_path_length(graph, node, cutoff=5)
            ends = [other for other, hops in near.items() if hops >= 2 and graph.degree[other] < 4]
            if ends:
                graph.add_edge(node, rng.choices(ends, [near[end] ** 2 for end in ends])[0])
    return graph


def plant_edits(
    graph: nx.Graph, edits: int, rng: random.Random, labels: Sequence[Hashable] = ATOMS
) -> tuple[nx.Graph, dict[Hashable, Hashable | None]]:
    """A shuffled copy after that many random changes, and where each node went.

    A change relabels a node, inserts or deletes an edge, or inserts or deletes a leaf, which is two edits.
    """
    names = {node: position for position, node in enumerate(graph)}
    copy = nx.relabel_nodes(graph, names)
    for fresh in range(len(graph), len(graph) + edits):
        nodes, change = list(copy), rng.choice(("relabel", "join", "cut", "grow", "prune"))
        leaves = [node for node in nodes if copy.degree[node] == 1]
        if change == "join" and len(nodes) > 1:
            copy.add_edge(*rng.sample(nodes, 2))
        elif change == "cut" and copy.edges:
            copy.remove_edge(*rng.choice(list(copy.edges)))
        elif change == "prune" and leaves:
            copy.remove_node(rng.choice(leaves))
        elif change == "relabel" and nodes:
            data = copy.nodes[rng.choice(nodes)]
            data["label"] = rng.choice([label for label in labels if label != data.get("label")] or labels)
        else:
            copy.add_node(fresh, label=rng.choice(labels))
            copy.add_edges_from((fresh, other) for other in rng.sample(nodes, min(1, len(nodes))))
    place = {node: position for position, node in enumerate(rng.sample(list(copy), len(copy)))}
    shuffled = nx.Graph()
    shuffled.add_nodes_from((position, copy.nodes[node]) for node, position in place.items())
    shuffled.add_edges_from(sorted((*sorted((place[u], place[v])), data) for u, v, data in copy.edges(data=True)))
    return shuffled, {node: place.get(name) for node, name in names.items()}


def training_graphs(count: int, rng: random.Random, node_label: Hashable = None) -> list[nx.Graph]:
    """Graphs of about 3 to 12 nodes: molecule-like ones, random ones of any density, and near copies of both."""
    graphs: list[nx.Graph] = []
    for number in range(count):
        graph = molecule_like(rng.randint(3, 12), rng)
        if number % 3 == 1:
            graph.add_edges_from(nx.gnp_random_graph(len(graph), rng.random() ** 2, seed=rng).edges)
        elif number % 3 == 2:
            graph = plant_edits(rng.choice(graphs), rng.randint(1, 3), rng)[0]
        graphs.append(graph)
    for graph in graphs:
        for _, data in graph.nodes(data=True):
            label = data.pop("label")
            data.update({} if node_label is None else {node_label: label})
    return graphs
