"""GraphML and GXL. networkx has no GXL reader, and its GraphML reader loses edges and refuses valid values."""

from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from g2n2_ext.data.formats.listing import Attributes, Listing
from g2n2_ext.data.labels import typed_value

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_NUMBERS = dict.fromkeys(("int", "integer", "long"), int) | dict.fromkeys(("float", "double"), float)
_GXL_COLLECTIONS = ("seq", "tup", "set", "bag")


def parse_xml(path: Path, expected: str) -> list[Listing]:
    """The root element decides between the two formats; `expected` names one in errors."""
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"not {expected}: {error}") from error
    for element in root.iter():  # writers differ in the namespace, and many leave it out
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag not in ("graphml", "gxl"):
        raise ValueError(f"not {expected}: the outermost element is <{root.tag}>")
    graphs = root.findall("graph")
    if any(graph.find("./*/graph") is not None for graph in graphs):
        raise ValueError("nested graphs are not supported")
    if any(graph.find(tag) is not None for graph in graphs for tag in ("hyperedge", "rel")):
        raise ValueError("hyperedges are not supported")
    return list(map(_gxl_graph if root.tag == "gxl" else _GraphML(root).graph, graphs))


def _required(element: Element, *names: str) -> list[str]:
    if any(element.get(name) is None for name in names):
        raise ValueError(f"every <{element.tag}> needs {' and '.join(names)}")
    return [element.attrib[name] for name in names]


def _value(text: str | None, kind: str | None, name: str) -> Any:
    """Text as the type that the file declares. A blank number or Boolean is None, which stands for no value."""
    text = text or ""
    if kind == "string":
        return text
    if kind is None:
        return typed_value(text.strip())
    if not text.strip():
        return None
    try:
        if kind not in _NUMBERS:
            return _TRUTHS[text.strip().lower()] if kind in ("boolean", "bool") else text
        # Writers such as pandas turn a column of integers into 1.0, 2.0 when one is missing.
        return _NUMBERS[kind](text) if "." not in text else float(text)
    except (KeyError, ValueError):
        raise ValueError(f"{name!r} is declared as {kind}, but has the value {text!r}") from None


def _is_directed(edge: Element, name: str, default: bool) -> bool:
    directed = _value(edge.get(name), "boolean", name)
    return default if directed is None else directed


class _Key(NamedTuple):
    name: str
    kind: str | None
    domain: str
    default: Any


class _GraphML:
    def __init__(self, root: Element) -> None:
        self.keys: dict[str | None, _Key] = {}
        for key in root.findall("key"):
            name, default = key.get("attr.name", key.get("id", "")), key.find("default")
            kind = key.attrib["attr.type"].strip().lower() if "attr.type" in key.attrib else None
            value = None if default is None else _value(default.text, kind, name)
            self.keys[key.get("id")] = _Key(name, kind, key.get("for", "all"), value)
        defaults = [key for key in self.keys.values() if key.default is not None]
        self.defaults = {
            domain: {key.name: key.default for key in defaults if key.domain in (domain, "all")}
            for domain in ("graph", "node", "edge")
        }

    def graph(self, element: Element) -> Listing:
        mode = element.get("edgedefault", "undirected").strip().lower()
        if mode not in ("directed", "undirected"):
            raise ValueError(f"edgedefault must be directed or undirected, not {mode!r}")
        listing = Listing(mode == "directed", attributes=self._data(element))
        for node in element.findall("node"):
            listing.add_node(_required(node, "id")[0], self._data(node))
        for edge in element.findall("edge"):
            source, target = _required(edge, "source", "target")
            for end in source, target:  # hand-written files often leave out nodes that have no data
                if end not in listing.nodes:
                    listing.add_node(end, self.defaults["node"])
            listing.add_edge(source, target, self._data(edge), _is_directed(edge, "directed", listing.directed))
        return listing

    def _data(self, owner: Element) -> Attributes:
        attributes = dict(self.defaults[owner.tag])
        for data in owner.findall("data"):
            if (key := self.keys.get(data.get("key"))) is None:
                raise ValueError(f"<data> names the key {data.get('key')!r}, which no <key> declares")
            if len(data):
                attributes |= _yed_attributes(data, owner.tag)
            elif (value := _value(data.text, key.kind, key.name)) is not None:
                attributes[key.name] = value
        return attributes


def _yed_attributes(data: Element, domain: str) -> Attributes:
    """yEd keeps the text, the place and the shape among the elements that say how to draw a node or an edge."""
    found = {"label": data.findtext(f".//{domain}label")}
    for tag, attribute, name in (
        ("genericnode", "configuration", "shape_type"),
        ("shape", "type", "shape_type"),
        ("geometry", "x", "x"),
        ("geometry", "y", "y"),
    ):
        if (element := data.find(f".//{tag}")) is not None:
            found[name] = element.get(attribute)
    return {name: value for name, value in found.items() if value is not None}


def _gxl_graph(element: Element) -> Listing:
    mode = element.get("edgemode", "directed").strip().lower().removeprefix("default")  # as in GXL's DTD
    if mode not in ("directed", "undirected"):
        raise ValueError(f"edgemode must be directed or undirected, not {mode!r}")
    listing = Listing(mode == "directed", attributes=_gxl_attributes(element))
    for node in element.findall("node"):
        listing.add_node(_required(node, "id")[0], _gxl_attributes(node))
    for edge in element.findall("edge"):
        source, target = _required(edge, "from", "to")
        listing.add_edge(source, target, _gxl_attributes(edge), _is_directed(edge, "isdirected", listing.directed))
    listing.check_ends()
    return listing


def _gxl_attributes(owner: Element) -> Attributes:
    attributes = {}
    for attribute in owner.findall("attr"):
        (name,) = _required(attribute, "name")
        values = [_gxl_value(child, name) for child in attribute if child.tag not in ("attr", "type")]
        if values and values[0] is not None:
            attributes[name] = values[0]
    return attributes


def _gxl_value(element: Element, name: str) -> Any:
    if element.tag not in _GXL_COLLECTIONS:
        return _value((element.text or "").strip(), element.tag, name)  # the IAM sets pad symbols, as in "C  "
    members = [_gxl_value(child, name) for child in element]
    return tuple(members if element.tag in ("seq", "tup") else sorted(members, key=repr))
