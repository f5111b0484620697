"""A sequence of PyG `Data` as a data set."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.data.graphs import Graphs
from g2n2_ext.data.targets import PARTS, as_answers


def from_pyg(
    dataset: Iterable[Any], task: str | None = None, split: Sequence[str] | None = None, *, with_answers: bool = True
) -> Graphs:
    """Integer `x` and `edge_attr` become labels, and real ones attributes. `pos` gives distances, and `y` the targets.

    Args:
        task: "regression", "binary" or "classes". By default one integer means classes, and else the values decide.
        split: "train", "valid" or "test" for each graph.
    """
    if hasattr(dataset, "edge_index") and hasattr(dataset, "to_dict"):
        raise TypeError("dataset must be a sequence of PyG Data, not one Data or Batch: use [data] or to_data_list()")
    if not (graphs := list(dataset)):
        raise ValueError("dataset has no graphs")
    for number, graph in enumerate(graphs):
        edges = getattr(graph, "edge_index", None)
        if not isinstance(edges, Tensor) or edges.dim() != 2 or len(edges) != 2 or edges.is_floating_point():
            raise TypeError(f"dataset[{number}] must be a PyG Data with an integer edge_index of shape [2, E]")
    sizes = torch.tensor([graph.num_nodes for graph in graphs])
    edge_counts = [graph.edge_index.shape[1] for graph in graphs]
    shifts = (sizes.cumsum(0) - sizes).repeat_interleave(torch.tensor(edge_counts))
    edge_index = torch.cat([graph.edge_index.cpu().long() for graph in graphs], 1) + shifts

    fields: dict[str, Any] = {"positions": _joined(graphs, "pos", sizes.tolist())}
    if fields["positions"] is not None:
        if (dimensions := fields["positions"].shape[1]) > 3:
            raise ValueError(f"pos must have at most 3 columns, not {dimensions}")
        fields["positions"] = torch.nn.functional.pad(fields["positions"], (0, 3 - dimensions))
    for unit, name, counts in (("node", "x", sizes.tolist()), ("edge", "edge_attr", edge_counts)):
        if (table := _joined(graphs, name, counts)) is not None:
            fields |= (
                {f"{unit}_attributes": table.double()}
                if table.is_floating_point()
                else {f"{unit}_labels": table.long()}
            )
    if with_answers and (y := _joined(graphs, "y", None)) is not None:
        is_class = y.shape[1] == 1 and not y.is_floating_point()
        names = ["y"] if y.shape[1] == 1 else [f"y{column}" for column in range(y.shape[1])]
        columns = dict(zip(names, y.double().T.contiguous().numpy(), strict=True))
        is_binary = bool(((y == 0) | (y == 1) | y.isnan()).all())
        fields |= as_answers(columns, task or ("classes" if is_class else "binary" if is_binary else "regression"))
    if split is not None:
        if len(split) != len(graphs) or not set(split) <= PARTS.keys():
            raise ValueError(f"split must hold 'train', 'valid' or 'test' for each of the {len(graphs):,} graphs")
        fields["parts"] = torch.tensor([PARTS[part] for part in split])
    return Graphs("dataset", sizes, edge_index, origin="pyg", **fields)


def _joined(graphs: list[Any], name: str, counts: list[int] | None) -> Tensor | None:
    """An attribute of all graphs as one table: of `counts` rows for each, or else of one row for each."""
    values = [getattr(graph, name, None) for graph in graphs]
    if all(value is None for value in values):
        return None
    tables: list[Tensor] = []
    for number, value in enumerate(values):
        if (rows := 1 if counts is None else counts[number]) == 0:  # an empty table's width and dtype mean nothing
            continue
        if value is None:
            raise ValueError(f"dataset[{number}] has no {name}, but other graphs do")
        value = torch.as_tensor(value).detach().cpu()
        if counts is not None and value.shape[:1] != (rows,):
            raise ValueError(f"dataset[{number}].{name} must have {rows} rows, not shape {list(value.shape)}")
        tables.append(value.reshape(rows, -1))
        if (width := tables[-1].shape[1]) != (first := tables[0].shape[1]):
            raise ValueError(f"dataset[{number}].{name} has {width} columns, but earlier graphs have {first}")
    return torch.cat(tables) if tables and tables[0].shape[1] else None
