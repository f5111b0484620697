"""Small data sets for the tests of reading, training and the command."""

import sys

import torch

from g2n2_ext.data import Graphs

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def random_graphs(sizes, *, seed=0, regression=False, directed=False, positions=False):
    """Labelled graphs whose class or targets follow from their node labels."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.tensor(sizes, dtype=torch.long)
    batch = torch.repeat_interleave(sizes)
    chosen = (torch.rand(len(batch), len(batch), generator=generator) < 0.4) & (batch[:, None] == batch)
    edges = (chosen if directed else chosen.triu(1) | chosen.triu(1).T).nonzero().T
    labels = torch.randint(3, (len(batch),), generator=generator)
    share = torch.zeros(len(sizes)).index_add(0, batch, labels.float()) / sizes.clamp(min=1)
    return Graphs(
        "toy",
        sizes,
        edges,
        node_labels=labels[:, None] * 10 - 5,
        node_attributes=torch.randn(len(batch), 1, generator=generator, dtype=torch.float64),
        edge_labels=(edges.sum(0) % 2)[:, None],
        positions=torch.randn(len(batch), 3, generator=generator) if positions else None,
        classes=None if regression else (share > 1).long() * 2 - 1,
        targets={"target_1": 1000 + 50 * share.double(), "target_2": share.double()} if regression else {},
    )


def write_tu(graphs, folder):
    tables = {
        "A": graphs.edge_index.T + 1,
        "graph_indicator": graphs.batch[:, None] + 1,
        "node_labels": graphs.node_labels,
        "node_attributes": graphs.node_attributes,
        "edge_labels": graphs.edge_labels,
        "edge_attributes": graphs.edge_attributes,
        "graph_labels": None if graphs.classes is None else graphs.classes[:, None],
        "graph_attributes": torch.stack(list(graphs.targets.values()), 1) if graphs.targets else None,
    }
    folder.mkdir(parents=True, exist_ok=True)
    for part, table in tables.items():
        if table is not None:
            lines = (", ".join(map(str, row)) + "\n" for row in table.tolist())
            (folder / f"{graphs.name}_{part}.txt").write_text("".join(lines))
    return folder
