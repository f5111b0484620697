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
        ("g.csv", "Roads\nsource,target\na,b\n", "line 2 names the columns"),
        ("g.txt", "0 1\n1 2 3 4\n", "line 2 has 4 fields"),
        ("g.csv", "0,1\n1 2\n", "line 2 lacks"),
        ("g.csv", "0,1\n,2\n", "line 2 has an empty node name"),
        ("g.txt", "0 1\n1 0\n1 2\n", "line 3 has no equal reverse"),
        ("g.csv", 'a,"b\nc"\n', "line 1: a quoted field"),
        ("g.csv", "source,target\nsource,a\n", "line 1 may name the columns or be an edge"),
        ("g.txt", "0 1 {oops\n", "line 1: the attributes"),
        ("g.graphml", "<graphml><graph>", "not GraphML"),
        ("g.graphml", "<graphml><graph><edge source='a'/></graph></graphml>", "needs source and target"),
        ("g.graphml", "<graphml><graph><node id='a'><graph/></node></graph></graphml>", "nested"),
    ],
)
def test_bad_files_name_the_cause(saved, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        read_graphs(saved(name, text))


@settings(deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["g.txt", "g.g6", "g.graphml"]), st.text() | st.text("01a ,;\t\n\"{}':#~?"))
def test_any_text_gives_graphs_or_our_error(saved, name, text):
    try:
        assert all(isinstance(graph, nx.Graph) for graph in read_graphs(saved(name, text)))
    except ValueError as error:
        assert name in str(error)
