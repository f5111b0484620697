import networkx as nx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from g2n2_ext.data.graph_files import read_graph, read_graphs

GRAPHML = """<graphml {namespace}>
<key id="a" for="node" attr.name="atom" attr.type="string"><default>C</default></key>
<key id="b" for="edge" attr.name="bond" attr.type="int"><default>1</default></key>
<key id="c" for="all" attr.name="seen" attr.type="boolean"><default>false</default></key>
<graph edgedefault="undirected">
<node id="x"/><node id="y"><data key="a">O</data></node>
<edge id="e" source="x" target="y"/>{more}
</graph></graphml>"""


@pytest.fixture
def saved(tmp_path):
    def save(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize("namespace", ["", 'xmlns="http://graphml.graphdrawing.org/xmlns"'])
def test_graphml_defaults_become_attributes(saved, namespace):
    graph = read_graph(saved("g.GraphML", GRAPHML.format(namespace=namespace, more="")))
    assert dict(graph.nodes(data=True)) == {"x": {"atom": "C", "seen": False}, "y": {"atom": "O", "seen": False}}
    assert list(graph.edges(data=True)) == [("x", "y", {"bond": 1, "seen": False})]


def test_graphml_keeps_parallel_edges_that_share_an_id(saved):
    text = GRAPHML.format(namespace="", more='<edge id="e" source="x" target="y"/>')
    assert read_graph(saved("g.graphml", text)).number_of_edges() == 2


def test_graph6_with_header_blank_lines_and_crlf(saved):
    path = saved("g.g6", "\ufeff>>graph6<<Bw\r\n\r\n  C~ \r\n")
    assert [(len(graph), graph.size()) for graph in read_graphs(path)] == [(3, 3), (4, 6)]
    with pytest.raises(ValueError, match="holds 2 graphs"):
        read_graph(path)


@pytest.mark.parametrize(
    "text",
    [
        "0 1\n1 2\n3\n",
        "\ufeff# a path\r\n\r\n0\t1\r\n1   2  # last\r\n3",
        'Source,Target\n"0", "1"\n1,2\n,\n3,\n',
        ",target,,source\n,1,,0\n,2,,1\n,,,3\n",
        "0;1\n1;2\n3\n",
        "0 1 {}\n1 2 {}\n3\n",
        "0 1\n1 0\n2 1\n1 2\n3\n",
    ],
)
def test_edge_list_forms(saved, text):
    graph = read_graph(saved("g.txt", text))
    assert type(graph) is nx.Graph
    assert nx.to_dict_of_dicts(graph) == {"0": {"1": {}}, "1": {"0": {}, "2": {}}, "2": {"1": {}}, "3": {}}


@pytest.mark.parametrize("text", ["node1 node2\nnode3 node4\n", "source a\nsource target\n"])
def test_nodes_named_like_columns_keep_their_line(saved, text):
    assert read_graph(saved("g.txt", text)).size() == 2


def test_edge_list_labels_repeats_and_direction(saved):
    assert read_graph(saved("g.txt", "C# F# x\n")).edges["C#", "F#"] == {"label": "x"}
    assert read_graph(saved("g.csv", "from,to,bond\nNew York,Oslo,2\n")).edges["New York", "Oslo"] == {"bond": 2}
    graph = read_graph(saved("g.txt", "a {'atom': 'C'}\na b {'bond': 2, 'key': 1}\na b {'key': 1}\n"))
    assert graph.nodes["a"] == {"atom": "C"}
    assert [bond for *_, bond in graph.edges(data="bond")] == [2, None]
    assert set(read_graph(saved("g.txt", "a b\nb a\nb c\n"), directed=True).edges) == {
        ("a", "b"),
        ("b", "a"),
        ("b", "c"),
    }


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("g.png", "", "must end in"),
        ("g.g6", "\n", "holds no graph"),
        ("g.g6", "Bw\nB0\n", "line 2 is not graph6"),
        ("g.g6", "Bww\n", "line 1 is not graph6"),
        ("g.txt", "0 1\n".encode("utf-16"), "not UTF-8"),
        ("g.txt", "My graph\n0 1\n1 2\n", "line 1 may be a title"),
        ("g.csv", "c,d\nsource,target\na,b\n", "line 2 names the columns"),
        ("g.txt", "0 1\n1 2 3 4\n", "line 2 has 4 fields"),
        ("g.csv", "0,1\n1 2\n", "line 2 lacks"),
        ("g.csv", "0,1\n,2\n", "line 2 has an empty node name"),
        ("g.txt", "0 1\n1 0\n1 2\n", "line 3 has no equal reverse"),
        ("g.csv", 'a,"b\nc"\n', "line 1: a quoted field"),
        ("g.csv", "source,target\nsource,a\n", "line 1 may name the columns or be an edge"),
        ("g.txt", "0 1 {oops\n", "line 1: the attributes"),
        ("g.s6", ":~~~~~~~~\n", "line 1 has 68,719,476,735 nodes, which needs about"),
        ("g.gml", "graph [\nnode [ id 0 ]\n5 ]", "not GML: line 3"),
        ("g.gml", "graph [ node [ id 0 ]", "the file ends before"),
        ("g.gml", "graph [ node [ label 0 ] ]", "node needs one id"),
        ("g.gml", "graph [ node [ id 0 x 1 ] node [ id 0 x 2 ] ]", "two different nodes have the id 0"),
        ("g.xml", "<html/>", "outermost element is <html>"),
        ("g.gxl", "<gxl><graph><rel/></graph></gxl>", "hyperedges"),
        ("g.graphml", "<graphml><graph>", "not GraphML"),
        ("g.graphml", "<graphml><graph><edge source='a'/></graph></graphml>", "needs source and target"),
        ("g.graphml", "<graphml><graph><node id='a'><graph/></node></graph></graphml>", "nested"),
    ],
)
def test_bad_files_name_the_cause(saved, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        read_graphs(saved(name, text))


@settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["g.txt", "g.g6", "g.s6", "g.gml", "g.graphml"]), st.text() | st.text("01a ,;\t\n\"{}':#~?"))
def test_any_text_gives_graphs_or_our_error(saved, name, text):
    try:
        assert all(isinstance(graph, nx.Graph) for graph in read_graphs(saved(name, text)))
    except ValueError as error:
        assert name in str(error)


def test_graphml_as_other_programs_write_it(saved):
    text = """<graphml xmlns="http://graphml.graphdrawing.org/xmlns/graphml">
    <key id="s" for="node" attr.name="seen" attr.type="boolean"/>
    <key id="w" for="edge" attr.name="weight" attr.type="double"/>
    <key id="k" for="edge" attr.name="key" attr.type="int"/>
    <key id="y" for="node" yfiles.type="nodegraphics"/>
    <graph edgedefault="undirected"><node id="a"><data key="s"> true </data></node>
    <node id="b"><data key="y"><ShapeNode><NodeLabel>Bee</NodeLabel></ShapeNode></data></node>
    <edge source="a" target="b"><data key="w"> </data><data key="k">0</data></edge>
    <edge source="a" target="b"><data key="w"> 2.5 </data><data key="k">0</data></edge></graph></graphml>"""
    graph = read_graph(saved("g.graphml", text))
    assert dict(graph.nodes(data=True)) == {"a": {"seen": True}, "b": {"label": "Bee"}}
    assert [data for *_, data in graph.edges(data=True)] == [{"key": 0}, {"weight": 2.5, "key": 0}]


GXL = """<?xml version="1.0"?><!DOCTYPE gxl SYSTEM "http://www.gupro.de/GXL/gxl-1.0.dtd">
<gxl><graph id="m" edgeids="false" {mode}>
<node id="_1"><attr name="symbol"><string>C  </string></attr>
<attr name="x"><float>.5</float></attr></node>
<node id="_2"><attr name="symbol"><String>O</String></attr>
<attr name="at"><tup><int>1</int><bool>true</bool></tup></attr>
</node><edge from="_1" to="_2"><attr name="valence"><Integer>2</Integer></attr></edge>{more}</graph></gxl>"""


def test_gxl(saved):
    graph = read_graph(saved("g.gxl", GXL.format(mode='edgemode="undirected"', more="")))
    assert type(graph) is nx.Graph and list(graph.edges(data=True)) == [("_1", "_2", {"valence": 2})]
    assert dict(graph.nodes(data=True)) == {"_1": {"symbol": "C", "x": 0.5}, "_2": {"symbol": "O", "at": (1, True)}}
    both_ways = saved("g.xml", GXL.format(mode="", more='<edge from="_2" to="_1"/>'))
    assert type(read_graph(both_ways)) is nx.DiGraph
    assert nx.utils.graphs_equal(read_graph(both_ways, undirected=True), graph)
    with pytest.raises(ValueError, match="'_3', which is no node"):
        read_graph(saved("g.gxl", GXL.format(mode="", more='<edge from="_2" to="_3"/>')))


def test_gml_as_other_programs_write_it(saved):
    text = """Creator "igraph" # a comment
    graph [ directed 0 node [ id 0 label "Zoë" ] node [ id 1 label "Zoë" graphics [ x 1. ] ]
      edge [ source 0 target 1 weight 1e-05 ] edge [ source 1 target 0 note "two
    lines &amp; more" ] ]
    graph [ directed 1 ]"""
    graph, empty = read_graphs(saved("g.gml", text))
    assert dict(graph.nodes(data=True)) == {0: {"label": "Zoë"}, 1: {"label": "Zoë", "graphics": {"x": 1}}}
    assert [data for *_, data in graph.edges(data=True)] == [{"weight": 1e-5}, {"note": "two\n    lines & more"}]
    assert type(empty) is nx.DiGraph and not empty


def test_sparse6_keeps_loops_and_parallel_edges(saved):
    graph = nx.MultiGraph([(0, 1), (0, 1), (2, 2)])
    found, triangle = read_graphs(saved("g.s6", nx.to_sparse6_bytes(graph) + b"Bw\n"))
    assert nx.utils.graphs_equal(found, graph) and triangle.size() == 3
