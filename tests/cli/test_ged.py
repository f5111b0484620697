import json
import random
from pathlib import Path

import networkx as nx
import pytest
from matplotlib.colors import to_hex
from typer.testing import CliRunner

from g2n2_ext.cli import app
from g2n2_ext.ged import edit_path
from g2n2_ext.ged.drawing import COLOURS, draw_matching
from g2n2_ext.ged.generate import training_graphs


def ged(command):
    return CliRunner().invoke(app, ["ged", *command.split()], catch_exceptions=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ring = nx.cycle_graph("abc")
    nx.set_node_attributes(ring, {"a": "C", "b": "C", "c": "$\\bad$"}, "atom")
    nx.set_edge_attributes(ring, 1, "label")
    nx.write_graphml(ring, "ring.graphml")
    Path("ring.csv").write_text("x,y,1\ny,z,1.0\nz,x,2\n")
    Path("odd.txt").write_text("x y\ny y\n\x1bc\n")
    Path("twice.txt").write_text("a b\na b\n")
    Path("empty.g6").write_text("?\n")
    nx.write_graphml(nx.DiGraph([(0, 1)]), "arrow.graphml")
    graphs = training_graphs(20, random.Random(0))
    Path("many.g6").write_bytes(b"".join(nx.to_graph6_bytes(graph, header=False) for graph in graphs))
    nx.write_graph6(graphs[4], "fifth.g6")


def test_compare_lists_the_edits_and_compares_numbers_across_formats():
    result = ged("compare ring.graphml ring.csv --edge-label label --edge-substitute 0.5")
    assert "edit distance: 0.5, proven" in result.stdout
    assert result.stdout.count("substitute edge") == 1 and "(1 → 2), cost 0.5" in result.stdout
    assert "node attributes (atom) are ignored" in result.stderr


def test_compare_keeps_loops_and_lone_nodes_and_escapes_names():
    result = json.loads(ged("compare odd.txt empty.g6 --json --draw odd.png").stdout)
    assert result["lower"] == result["upper"] == len(result["edits"]) == 5
    assert "\x1b" not in ged("compare odd.txt empty.g6").stdout


@pytest.mark.parametrize("pair", ["ring.graphml ring.graphml --node-label atom", "empty.g6 empty.g6"])
def test_compare_draws(pair):
    assert "no edits are needed" in ged(f"compare {pair} --draw out.svg").stdout
    assert "<svg" in Path("out.svg").read_text()


def test_the_picture_aligns_matched_nodes_and_colours_edits():
    g, h, mapping = nx.path_graph(2), nx.path_graph("xyz"), {0: "z", 1: "y"}
    left, right = (axes.collections[-1] for axes in draw_matching(g, h, mapping, edit_path(g, h, mapping)).axes)
    assert (left.get_offsets() == right.get_offsets()[[2, 1]]).all()
    assert [to_hex(colour) for colour in right.get_facecolors()] == [COLOURS[a] for a in ("insert", "keep", "keep")]


@pytest.mark.parametrize("source", ["--graphs 12", "many.g6"])
def test_train_then_search(source):
    assert "held-out graphs: rmse" in ged(f"train {source} --steps 3").stdout
    (answer,) = json.loads(ged("search fifth.g6 many.g6 -k 3 --bounds --json").stdout)
    assert len(answer["hits"]) == 3
    assert answer["hits"][0] == {"graph": "many.g6:5", "distance": 0, "lower": 0, "upper": 0}
    assert "many.g6:5" in ged("search fifth.g6 many.g6 --radius 0").stdout


def test_search_names_the_file_with_an_unseen_label():
    ged("train --graphs 12 --steps 1 --node-label atom")
    with pytest.raises(ValueError, match="ring.graphml has the 'atom' label .* not seen in training"):
        ged("search ring.graphml ring.graphml")


@pytest.mark.parametrize(
    "command, message",
    [
        ("compare arrow.graphml ring.csv", "arrow.graphml is a directed graph"),
        ("compare ring.csv twice.txt", "twice.txt is a multigraph"),
        ("compare many.g6 ring.csv", "20 graphs"),
        ("compare ring.graphml ring.csv --node-label atom", "ring.csv: node 'x' has no label 'atom'"),
        ("compare ring.csv ring.csv --draw ring.csv", "--draw needs"),
        ("compare ring.csv ring.csv --node-insert -1", "node_insert"),
        ("compare ring.csv ring.csv --device tpu", "no device"),
        ("train --out ring.csv", "--overwrite"),
        ("train --out nowhere/model.pt", "cannot write"),
        ("train ring.csv", "at least 3 graphs"),
        ("train --encoder gcn", "encoder must"),
        ("search ring.csv many.g6", "g2n2 ged train"),
        ("search ring.csv many.g6 --model ring.csv", "not a GNOME checkpoint"),
        ("search ring.csv many.g6 -k 1 --radius 1", "not both"),
    ],
)
def test_bad_input_is_named(command, message):
    with pytest.raises((ValueError, OSError), match=message):
        ged(command)


def test_a_graph_too_large_to_learn_from_is_named(monkeypatch):
    monkeypatch.setattr("g2n2_ext.ged.learned.free_memory", lambda device: 2**27)
    for size in 1000, 2049:
        nx.write_sparse6(nx.path_graph(size), f"{size}.s6")
    with pytest.raises(ValueError, match="2049.s6 has 2,049 nodes; the limit for an edit distance"):
        ged("train many.g6 2049.s6")
    with pytest.raises(ValueError, match="1000.s6 has 1,000 nodes, so the g2n2 encoder needs about"):
        ged("train many.g6 1000.s6 --encoder g2n2")
    ged("train many.g6 --encoder g2n2 --steps 1")
    with pytest.raises(ValueError, match="1000.s6 has 1,000 nodes, so the g2n2 encoder needs about"):
        ged("search fifth.g6 1000.s6")
