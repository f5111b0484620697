"""The TU text format, from a folder, a zip or a name in the TU collection.

PyG's reader is not used: it drops isolated last nodes and self-loops, adds up the labels of a repeated edge, and
forgets the labels' values, which a checkpoint needs.
"""

import contextlib
import dataclasses
import io
import math
import re
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from g2n2_ext.data.graphs import Graphs

_EDGES_SUFFIX = "_a.txt"
_EXACT_INTEGERS = 2**53


def read_tu(path: Path | str) -> Graphs:
    """The one data set in a folder or zip. Graph attributes, if present, are the targets, as in PyG."""
    path = Path(path)
    if path.is_dir():
        for pattern in ("*", "*/*", "*/*/*"):  # the nearest level that has one, as in ROOT/NAME/raw/
            names = [file.relative_to(path).as_posix() for file in path.glob(pattern)]
            if _edge_files(names):
                break
        return _read(path, names, lambda name: (path / name).read_bytes())
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"{path} is neither a folder nor an intact zip file") from error

    def unpack(name: str) -> bytes:
        try:
            return archive.read(name)
        except Exception as error:  # damage, encryption and each compression method have exceptions of their own
            raise ValueError(f"cannot unpack {name} from {path}: {error}") from error

    with archive:
        return _read(path, archive.namelist(), unpack)


def fetch_tu(name: str, root: Path) -> Path:
    """`root/name/raw`, where PyG's `TUDataset` keeps its text files. It downloads them if they are not there."""
    raw = root / name / "raw"
    if (raw / f"{name}_A.txt").exists():
        return raw
    from torch_geometric.datasets import TUDataset

    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:  # an interrupted download leaves nothing behind
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                downloaded = Path(TUDataset(scratch, name).raw_dir)
        except Exception as error:  # fsspec and aiohttp raise many kinds
            raise OSError(
                f"{name} is not a file or folder, and downloading a TU data set of that name failed ({error}): "
                f"give the path of its zip, or put its text files in {raw}"
            ) from error
        raw.parent.mkdir(exist_ok=True)
        downloaded.replace(raw)
    return raw


def _edge_files(names: list[str]) -> list[str]:
    visible = (name for name in names if not PurePosixPath(name).name.startswith("."))  # macOS adds ._ twins
    return sorted(name for name in visible if name.lower().endswith(_EDGES_SUFFIX))


def _read(origin: Path, names: list[str], read_bytes: Callable[[str], bytes]) -> Graphs:
    found = _edge_files(names)
    if len(found) != 1:
        problem = f"several data sets ({', '.join(found)})" if found else "no file named NAME_A.txt"
        raise ValueError(f"{origin} should hold one data set in TU format, but has {problem}")
    prefix = found[0][: -len(_EDGES_SUFFIX)]
    dataset = PurePosixPath(found[0]).name[: -len(_EDGES_SUFFIX)] or "graphs"
    spelled = {name.lower(): name for name in names}

    def table(part: str, columns: int | None = None) -> Tensor | None:
        name = spelled.get(f"{prefix}_{part}.txt".lower())
        if name is None:
            return None
        return _parse(str(origin / name), read_bytes(name), not part.endswith("attributes"), columns)

    edges, indicator = table("A", 2), table("graph_indicator", 1)
    if edges is None or indicator is None:
        raise ValueError(f"{origin} has no {dataset}_graph_indicator.txt")
    values = table("graph_attributes")
    classes = table("graph_labels", 1) if values is None else None
    answers = classes if values is None else values
    graphs = Graphs(
        dataset,
        _sizes(f"{dataset}_graph_indicator.txt", indicator[:, 0], 0 if answers is None else len(answers)),
        edges.T - 1,
        node_labels=table("node_labels"),
        node_attributes=table("node_attributes"),
        edge_labels=table("edge_labels"),
        edge_attributes=table("edge_attributes"),
        classes=None if classes is None else classes[:, 0],
        targets={} if values is None else {f"target_{k + 1}": column for k, column in enumerate(values.T)},
    )
    return _without_repeated_edges(graphs)


def _sizes(file: str, indicator: Tensor, answers: int) -> Tensor:
    """Only the number of `answers`, the rows of graph labels or attributes, shows that the last graphs are empty."""
    if not len(indicator) or indicator[0] < 1 or (indicator.diff() < 0).any():
        raise ValueError(f"{file} must give each node's graph, counting from 1 and in ascending order")
    if indicator[-1] > 2 * len(indicator):  # a gap is a graph without nodes, but a typing slip must not take all memory
        raise ValueError(f"{file} names graph {int(indicator[-1]):,}, but has only {len(indicator):,} nodes")
    plausible = answers <= 2 * indicator[-1]  # more are rows of another table, which `Graphs` refuses
    return torch.bincount(indicator - 1, minlength=answers if plausible else 0)


def _without_repeated_edges(graphs: Graphs) -> Graphs:
    """Sorted edges, each once. Parallel edges that differ in a label or attribute all stay."""
    labels, attributes = graphs.edge_labels, graphs.edge_attributes
    parts = [part.double() for part in (graphs.edge_index.T, labels, attributes) if part is not None]
    rows = torch.cat(parts, 1).numpy()
    order = np.lexsort(rows.T[::-1])
    keep = torch.from_numpy(order[np.diff(rows[order], axis=0, prepend=np.nan).any(1)])
    return dataclasses.replace(
        graphs,
        edge_index=graphs.edge_index[:, keep],
        edge_labels=None if labels is None else labels[keep],
        edge_attributes=None if attributes is None else attributes[keep],
    )


def _parse(file: str, content: bytes, integers: bool, columns: int | None) -> Tensor:
    """`[rows, columns]` from numbers separated by semicolons, commas or white space."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: save it as UTF-8") from error
    separator = ";" if ";" in text else "," if "," in text else None
    unquoted = re.sub(r'" *([^",;\s]*) *"', r"\1", text)  # but "1,000" is refused, not read as two numbers
    lines = [line.strip().rstrip(",;") for line in unquoted.splitlines()]
    rows = [line for line in lines if line]

    def convert(rows: list[str], width: int) -> np.ndarray | None:
        try:
            numbers = np.loadtxt(rows, delimiter=separator, comments=None, ndmin=2) if rows else np.zeros((0, width))
        except ValueError:
            return None
        valid = np.abs(numbers) < (_EXACT_INTEGERS if integers else math.inf)
        whole = not integers or (numbers == numbers.round()).all()
        return numbers if numbers.shape[1] == width and valid.all() and whole else None

    width = columns or (len(rows[0].split(separator)) if rows else 1)
    if not integers and separator == "," and "." not in text:
        _refuse_decimal_commas(file, lines, width)
    numbers = convert(rows, width)
    if numbers is None:
        number, line = next((n, line) for n, line in enumerate(lines, 1) if line and convert([line], width) is None)
        kind = "integer" if integers else "finite number"
        expected = f"{width} {kind}{'s' * (width > 1)}" if columns or line != rows[0] else f"only {kind}s"
        raise ValueError(f"{file}, line {number}: expected {expected}, found {line[:60]!r}")
    return torch.from_numpy(numbers.astype(np.int64) if integers else numbers)


def _refuse_decimal_commas(file: str, lines: list[str], width: int) -> None:
    """In a file without a decimal point, `1,5` may be one number. Longer rows of integers, such as `0,0,1`, are not."""
    for number, line in enumerate(lines, 1):
        if re.search(r"[0-9],[0-9]", line) and (width <= 2 or re.search(r",0[0-9]|\s", line)):
            raise ValueError(
                f"{file}, line {number}: {line[:60]!r} may have a decimal comma: "
                "write decimal points, or put a space after each comma that separates two numbers"
            )
