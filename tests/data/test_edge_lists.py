"""An edge list is read as the graph that its writer meant, or refused with the cause and the remedy."""

import networkx as nx
import numpy as np
import pytest

from g2n2_ext.data.graph_files import read_graph

TRIANGLE = "a,b\nb,c\nc,a\n"


@pytest.fixture
def read(tmp_path):
    def read(text, suffix=".txt", **options):
        (tmp_path / f"g{suffix}").write_bytes(text.encode())
        return read_graph(tmp_path / f"g{suffix}", **options)

    return read


def edges(graph):
    return sorted("-".join(edge if graph.is_directed() else sorted(edge)) for edge in graph.edges())


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
@pytest.mark.parametrize(
    "text",
    [
        TRIANGLE,
        *(f"{header}\n{TRIANGLE}" for header in ("source_id,target_id", '"V1","V2"', "From Node,To Node", "id_1,id_2")),
        f"My roads in 2024\n\nsource,target\n{TRIANGLE}",
        f"sep=;\nsource;target\n{TRIANGLE.replace(',', ';')}",
        "source_name,source,target\nx,a,b\ny,b,c\nz,c,a\n",
        ",0,1\n0,a,b\n1,b,c\n2,c,a\n",
        "\tsource\ttarget\n0\ta\tb\n1\tb\tc\n2\tc\ta\n",
        '"","from","to"\n"1","a","b"\n"2","b","c"\n"3","c","a"\n',
        "source\ttarget\na b\nb\tc\nc a\n",
        "a|b\nb | c\nc|a\n",
        "a, b\nb ,c\nc,\ta\n",
        '"a" , "b"\n"b" , "c"\n"c" , "a"\n',
        "a b;\nb c;\nc a;\n",
        "\ta\t\tb\n\tb\t\tc\n\tc\t\ta\n",
        "#source target\na b #first edge\n#c d\nb c # second, too\n% and\nc a\n",
        "a,b # first\nb,c\nc,a\n",
        "a b 1\nb c\nc a 2.5\n",
        "a b single\nb c double\nc a single\n",
    ],
)
def test_a_triangle_however_it_is_written(read, text, suffix):
    graph = read(text, suffix)
    assert type(graph) is nx.Graph and len(graph) == 3 and edges(graph) == ["a-b", "a-c", "b-c"]


@pytest.mark.parametrize(
    "text, meant",
    [
        ("1,2.0\n2,3.0\n3,1.0\n", ["1-2", "1-3", "2-3"]),
        ("1 1.5\n1.5 2.0\n", ["1-1.5", "1.5-2.0"]),
        ("01 1\n1 1.1\n1.1 1.10\n", ["01-1", "1-1.1", "1.1-1.10"]),
        ('1,"1.0"\n"1.0",2\n', ["1-1.0", "1.0-2"]),
        ("Zo\u00eb a\nb Zoe\u0308\n", ["Zo\u00eb-a", "Zo\u00eb-b"]),
        ("```\na b\n```\n", ["a-b"]),
        ("#edges 2\n1 2\n2 3\n", ["1-2", "2-3"]),
        ("New York,San Diego\nSan Diego, Oslo\n", ["New York-San Diego", "Oslo-San Diego"]),
        ("a b\nc d\n", ["a-b", "c-d"]),
        ("n1,n2\nn3,n4\n", ["n1-n2", "n3-n4"]),
        ("Oslo Rome 1\nLima Bern 2\n", ["Bern-Lima", "Oslo-Rome"]),
        ("0,1\n1,2\n", ["0-1", "1-2"]),
        ("New York,Oslo\nOslo,Rome\n", ["New York-Oslo", "Oslo-Rome"]),
        ("Doe, J\tRoe, K\nRoe, K\tPoe\n", ["Doe, J-Roe, K", "Poe-Roe, K"]),
        ('"New York" Oslo\nOslo Rome\n', ["New York-Oslo", "Oslo-Rome"]),
        ('source,target\n"#ai",ml\nml,#nlp\nml,"Flat # 4"\n', ["#ai-ml", "#nlp-ml", "Flat # 4-ml"]),
        ("C# F#\nF# http://x.org/a#b\n", ["C#-F#", "F#-http://x.org/a#b"]),
        ("source target {}\n", ["source-target"]),
    ],
)
def test_names_stay_as_they_were_meant(read, text, meant):
    assert edges(read(text)) == meant


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
@pytest.mark.parametrize(
    "text, cause, options, meant",
    [
        ("u,v\n" + TRIANGLE, "line 1 may be a title, a header", {"header": True}, ["a-b", "a-c", "b-c"]),
        ("who,whom\nAda,Bob\n", "line 1 .* --header", {"header": True}, ["Ada-Bob"]),
        ("Ada Bob\nCy Di\n", "line 1 .* --no-header", {"header": False}, ["Ada-Bob", "Cy-Di"]),
        ("Graph 1\n0 1\n", "line 1 may be a title", {"header": True}, ["0-1"]),
        ("Roads\na b\n", "line 1 may be a title", {"header": True}, ["a-b"]),
        ("0,1\n" + TRIANGLE, "line 1 may number the columns", {"header": True}, ["a-b", "a-c", "b-c"]),
        ("0,1\n0,1\n1,2\n", "line 1 may number the columns", {"header": True}, ["0-1", "1-2"]),
        ("3 3\n1 2\n2 3\n3 1\n", "line 1 may count", {"header": True}, ["1-2", "1-3", "2-3"]),
        ("source,target\nsource,a\n", "--header or --no-header", {"header": True}, ["a-source"]),
        ("a -> b\nb -> c\n", "line 1: .* --separator='->'", {"separator": "->", "directed": True}, ["a-b", "b-c"]),
        ("a->b\nb->c\n", "line 1: .* --separator='->'", {"separator": "->"}, ["a-b", "b-c"]),
        ("a -- b;\nb -- c;\n", "line 1: .* --separator='--'", {"separator": "--"}, ["a-b", "b-c"]),
        ("1-2\n2-3\n", "line 1: .* no edge: .* --separator", {"separator": "-"}, ["1-2", "2-3"]),
        ("a,b;c\n", "line 1 .* ';' or ','", {"separator": ";"}, ["a,b-c"]),
        ("a,b 0.5\nb,c 1\n", "line 1 .* ',' or space", {"separator": ",", "header": False}, ["a-b 0.5", "b-c 1"]),
        ("1 2#first\n2 3\n", "line 1: '2#first' .* --no-comments", {"comments": False}, ["1-2#first", "2-3"]),
        ("source,target\n#ai,ml\nml,cs\n", "line 2 .* --no-comments", {"comments": False}, ["#ai-ml", "cs-ml"]),
        ("#ai ml {}\nml cs {}\n", "line 1 .* --no-comments", {"comments": False}, ["#ai-ml", "cs-ml"]),
        ("#ai #ml\ncs #ai\n", "line 1 .* --no-comments", {"comments": False}, ["#ai-#ml", "#ai-cs"]),
        ("a,b\nb,Flat # 4\n", "line 2: .* --no-comments", {"comments": False}, ["Flat # 4-b", "a-b"]),
        ("a b x\nb c\n", "line 1 .* --separator space", {"separator": "space"}, ["a-b", "b-c"]),
        ("a b\nb a\nb c\n", "line 3 .* --undirected", {"undirected": True}, ["a-b", "b-c"]),
    ],
)
def test_the_option_that_a_refusal_names_settles_it(read, text, suffix, cause, options, meant):
    with pytest.raises(ValueError, match=cause):
        read(text, suffix)
    assert edges(read(text, suffix, **options)) == meant


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "holds no graph"),
        ("# nothing\n\n", "holds no graph"),
        ("(0, 1)\n(1, 2)\n", "line 1: .* may be a node or an edge"),
        ("(0,1)\n(1,2)\n", "line 1: .* bracket"),
        ("[0, 1]\n[1, 2]\n", "line 1: .* bracket"),
        ("1 2;\n2 3\n", "line 1: the node '2;'"),
        ("1: 2\n2: 3\n", "line 1: the node '1:'"),
        ("1 2,\n2 3,\n", "line 1"),
        ("1 2\n2.0 3\n", "line 2: 2.0 and 2 may be one node or two"),
        ("1 2\n2E+00 3\n", "may be one node or two"),
        ("New York Oslo {}\nOslo Rome {}\n", "line 1 has 3 fields.* quotes"),
        ("Oslo New York\nOslo Rome\n", "line 1 may have a label or a name with a space"),
        ("New York Oslo\nNew York Rome\n", "line 1 may have a label or a name with a space"),
        ("Ada King E1\nAda King E2\nBo Li E1\n", "line 1 may have a label or a name with a space"),
        (",0,1,2\n0,0.0,1.0,1.0\n1,1.0,0.0,1.0\n2,1.0,1.0,0.0\n", "adjacency matrix"),
        ("0 1 2\n1 2\n2\n", "line 1 may list a node's neighbours"),
        ("0,1,1\n1,0,1\n1,1,0\n", "adjacency matrix"),
        ("%%MatrixMarket matrix coordinate pattern symmetric\n3 3 1\n2 1\n", "Matrix Market"),
        ("source,target\na,b\nsource,target\nb,c\n", "line 3 repeats the header"),
        ("source,target,w,w\na,b,1,2\n", "two columns 'w'"),
        ("source,target\na,b,1\n", "line 2 has 3 fields"),
        ("0\0 \0001\0\n", "not UTF-8"),
    ],
)
def test_other_layouts_are_refused(read, text, suffix, cause):
    with pytest.raises(ValueError, match=cause):
        read(text, suffix)


@pytest.mark.parametrize("suffix", [".txt", ".csv"])
@pytest.mark.parametrize("separator", [" ", ";", "\t"])
def test_decimal_commas(read, separator, suffix):
    graph = read("1 2 0,5\n2 3 1,250\n".replace(" ", separator), suffix)
    assert list(graph.edges(data="label")) == [("1", "2", 0.5), ("2", "3", 1.25)]


@pytest.mark.parametrize("data", [True, False])
def test_a_grid_as_networkx_writes_it(read, data):
    grid = nx.grid_2d_graph(3, 2)
    assert nx.utils.graphs_equal(read("\n".join(nx.generate_edgelist(grid, data=data))), nx.relabel_nodes(grid, str))


def test_numpy_weights_as_networkx_writes_them(read):
    graph = nx.Graph([("a", "b", {"weight": np.float64(0.5), "seen": np.True_, "note": "x # y"})])
    assert nx.utils.graphs_equal(read("\n".join(nx.generate_edgelist(graph))), graph)


def test_a_gephi_table_says_its_directions(read):
    text = "Source,Target,Type,Id,Weight\na,b,Directed,0,1.0\nb,a,Directed,1,1.0\nb,c,{},2,2.0\n"
    assert edges(read(text.format("Directed"))) == ["a-b", "b-a", "b-c"]
    merged = read(text.format("Directed"), undirected=True)
    assert list(merged.edges(data=True)) == [("a", "b", {"Weight": 1}), ("b", "c", {"Id": 2, "Weight": 2})]
    with pytest.raises(ValueError, match="is directed and .* is not: add --undirected"):
        read(text.format("Undirected"))
    assert edges(read(text.format("Undirected"), directed=True)) == ["a-b", "b-a", "b-c", "c-b"]
    assert read("source,target,type\na,b,road\n").edges["a", "b"] == {"type": "road"}


@pytest.mark.parametrize(
    "cells, values",
    [
        (["1,200.5", "2"], [1200.5, 2]),
        (["1.200,5", "0,5"], [1200.5, 0.5]),
        (["1 200,5", "1.000"], [1200.5, 1000]),
        (["1,000", "2"], ["1,000", 2]),
        (["1.000", "a,b"], [1, "a,b"]),
    ],
)
def test_a_column_shows_its_style_of_numbers(read, cells, values):
    graph = read("source;target;weight\na;b;{}\nb;c;{}\n".format(*cells))
    assert [weight for *_, weight in graph.edges(data="weight")] == values
