"""GML. networkx's reader takes igraph's 1e-05 for 1 and a key `e`, and refuses parallel edges and UTF-8."""

import functools
from collections import defaultdict
from typing import Any

from lark import Lark, Transformer, UnexpectedInput
from networkx.readwrite.gml import LIST_START_VALUE, unescape

from g2n2_ext.data.formats.listing import Attributes, Listing

_SYNTAX = r"""
block: (KEY value)*
?value: "[" block "]" | NUMBER -> number | STRING -> string | KEY -> word
KEY: /[A-Za-z_][\w.]*/
NUMBER.2: /[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|INF|Inf|NAN|NaN)(?![\w.])/
STRING: /"[^"]*"/
%ignore /\s+|#[^\n]*/
"""

Block = dict[str, list[Any]]  # a key may be repeated


class _Values(Transformer):
    def block(self, children: list) -> Block:
        block = defaultdict(list)
        for key, value in zip(children[::2], children[1::2], strict=True):
            block[str(key)].append(value)
        return dict(block)

    def number(self, children: list[str]) -> float:
        return int(children[0]) if children[0].lstrip("+-").isdigit() else float(children[0])

    def string(self, children: list[str]) -> str:
        return unescape(children[0][1:-1])

    def word(self, children: list[str]) -> str:
        return str(children[0])


@functools.cache
def _parser() -> Lark:
    return Lark(_SYNTAX, start="block", parser="lalr", transformer=_Values())


def parse_gml(text: str) -> list[Listing]:
    """Nodes are named by their `label` if each has its own, as networkx writes them, and else by their `id`."""
    try:
        document: Any = _parser().parse(text)
    except UnexpectedInput as error:
        token = getattr(error, "token", None)
        ended = token is not None and token.type == "$END"
        cause = "the file ends before a value or a ]" if ended else "expected a key and its value"
        raise ValueError(f"not GML: line {error.line}, column {error.column}: {cause}") from None
    return [_graph(block) for block in _blocks(document, "graph")]


def _blocks(owner: Block, key: str) -> list[Block]:
    """Takes them out of their owner. Some writers capitalise these keys."""
    blocks = [block for spelled in list(owner) if spelled.lower() == key for block in owner.pop(spelled)]
    if not all(isinstance(block, dict) for block in blocks):
        raise ValueError(f"not GML: every {key} must be followed by [ ... ]")
    return blocks


def _attributes(block: Block) -> Attributes:
    attributes = {}
    for key, values in block.items():
        plain = [_attributes(value) if isinstance(value, dict) else value for value in values]
        attributes[key] = plain[0] if len(plain) == 1 else tuple(value for value in plain if value != LIST_START_VALUE)
    return attributes


def _take(attributes: Attributes, owner: str, key: str) -> Any:
    if not isinstance(attributes.get(key), int | float | str):
        raise ValueError(f"every GML {owner} needs one {key}")
    return attributes.pop(key)


def _graph(block: Block) -> Listing:
    nodes, edges = (list(map(_attributes, _blocks(block, key))) for key in ("node", "edge"))
    attributes = _attributes(block)
    if (directed := attributes.pop("directed", 0)) not in (0, 1):
        raise ValueError(f"directed must be 0 or 1, not {directed!r}")
    keyed = attributes.pop("multigraph", 0)
    listing = Listing(bool(directed), attributes=attributes)
    for node in nodes:
        listing.add_node(_take(node, "node", "id"), node)
    for edge in edges:
        if keyed:  # networkx numbers parallel edges
            edge.pop("key", None)
        listing.add_edge(_take(edge, "edge", "source"), _take(edge, "edge", "target"), edge, listing.directed)
    listing.check_ends()

    names = {node: data["label"] for node, data in listing.nodes.items() if isinstance(data.get("label"), str)}
    if len(set(names.values())) == len(listing.nodes):
        listing.nodes = {names[node]: data for node, data in listing.nodes.items()}
        for listed in listing.arcs, listing.edges:
            listed[:] = [(names[source], names[target], data) for source, target, data in listed]
    return listing
