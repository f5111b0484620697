"""graph6 and sparse6, which have a graph on each line."""

import re

import networkx as nx
import torch
from networkx.readwrite.graph6 import data_to_n

from g2n2_ext.memory import SMALL, free_memory, shortage

_BYTES_A_NODE = 1000  # networkx's dicts, in the two copies that its sparse6 reader makes


def parse_nauty(text: str) -> list[nx.Graph]:
    """Nodes are 0 to n − 1. As in nauty, a line that starts with a colon is sparse6."""
    lines = enumerate(map(str.strip, text.split("\n")), start=1)
    return [_graph(number, line) for number, line in lines if line and line[0] not in "#%"]


def _graph(number: int, line: str) -> nx.Graph:
    line = line.removeprefix(">>graph6<<").removeprefix(">>sparse6<<")
    kind = "sparse6" if line.startswith(":") else "graph6"
    if not re.fullmatch(r":?[?-~]+", line):  # networkx reads characters below "?" as bits
        raise ValueError(f"line {number} is not {kind}, which has only the characters ? to ~")
    try:
        if kind == "graph6":
            return nx.from_graph6_bytes(line.encode())
        nodes, _ = data_to_n([ord(character) - 63 for character in line[1:9]])  # a few bytes can ask for 2³⁶ nodes
        if nodes * _BYTES_A_NODE <= SMALL or nodes * _BYTES_A_NODE <= (free := free_memory(torch.device("cpu"))):
            return nx.from_sparse6_bytes(line.encode())
    except (nx.NetworkXError, ValueError, IndexError) as error:
        raise ValueError(f"line {number} is not {kind}: its length does not fit its node count") from error
    raise ValueError(f"line {number} has {nodes:,} nodes, which {shortage(nodes * _BYTES_A_NODE, free)}")
