import json
import random
from pathlib import Path

import networkx as nx
import pytest
from matplotlib.colors import to_hex
from typer.testing import CliRunner

from g2n2_ext.cli import app
from g2n2_ext.ged import EditCosts, edit_distance, edit_path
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


def test_compare_proves_by_default_and_says_when_it_has_not():
    nx.write_graph6(nx.disjoint_union(nx.cycle_graph(6), nx.cycle_graph(7)), "two.g6")
    nx.write_graph6(nx.cycle_graph(13), "one.g6")
    for options in "", "--exact":
        assert "edit distance: 4, proven" in ged(f"compare one.g6 two.g6 --starts 0 {options}").stdout
    quick = ged("compare one.g6 two.g6 --starts 0 --time-limit 0")
    assert "at least 0" in quick.stdout and "--exact searches" in quick.stderr
    assert "at most 3: no" in ged("compare one.g6 two.g6 --threshold 3").stdout
    assert json.loads(ged("compare one.g6 two.g6 --threshold 4 --json").stdout)["within_threshold"] is True
    assert "at most 3: undecided" in ged("compare one.g6 two.g6 --threshold 3 --starts 0 --time-limit 0").stdout


def test_compare_prints_its_bounds_after_ctrl_c(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("g2n2_ext.ged.stages.swap_nodes", interrupt)
    result = ged("compare ring.csv fifth.g6")
    assert "edit distance: " in result.stdout and result.exit_code != 0


def test_compare_takes_directions():
    Path("cycle.txt").write_text("a b\nb c\nc a\n")
    Path("order.txt").write_text("a b\nb c\na c\n")
    assert "edit distance: 0, proven" in ged("compare cycle.txt order.txt").stdout
    listing = ged("compare cycle.txt order.txt --directed --draw out.png").stdout
    assert "edit distance: 2, proven" in listing and "delete edge c → a" in listing


def test_compare_measures_between_points():
    for name, x, y in ("a.graphml", 1, 2), ("b.graphml", "1.75", "3"):
        graph = nx.Graph()
        graph.add_node(0, x=x, y=y)
        nx.write_graphml(graph, name)
    command = "compare a.graphml b.graphml --node-label x --node-label y"
    assert "edit distance: 1.25, proven" in ged(f"{command} --node-substitute euclidean").stdout
    assert "edit distance: 1, proven" in ged(command).stdout


def test_search_needs_no_model():
    graphs = nx.read_graph6("many.g6")
    scan = edit_distance([graphs[4]] * 20, graphs, costs=EditCosts(edge_insert=0.5), exact=True).upper
    (answer,) = json.loads(ged("search fifth.g6 many.g6 -k 3 --edge-insert 0.5 --json").stdout)
    nearest = scan.argsort(stable=True)[:3].tolist()
    assert answer["hits"] == [{"graph": f"many.g6:{place + 1}", "distance": scan[place]} for place in nearest]
    assert answer["undecided"] == []
    assert f"{(scan <= 3).sum()} found" in ged("search fifth.g6 many.g6 --radius 3 --edge-insert 0.5").stdout


def test_train_on_exact_targets():
    assert "190 of 190 distances are proven\n" in ged("train many.g6 --steps 1 --exact").stdout


@pytest.mark.parametrize("source", ["--graphs 12", "many.g6"])
def test_train_then_search(source):
    assert "held-out graphs: rmse" in ged(f"train {source} --steps 3").stdout
    (answer,) = json.loads(ged("search fifth.g6 many.g6 --model gnome.pt -k 3 --bounds --json").stdout)
    assert len(answer["hits"]) == 3
    assert answer["hits"][0] == {"graph": "many.g6:5", "distance": 0, "lower": 0, "upper": 0}
    assert "many.g6:5" in ged("search fifth.g6 many.g6 --model gnome.pt --radius 0").stdout


def test_search_names_the_file_with_an_unseen_label():
    ged("train --graphs 12 --steps 1 --node-label atom")
    result = ged("search ring.graphml ring.graphml --model gnome.pt")
    assert result.output.count("ring.graphml has the 'atom' label") == 1 and "0.000  ring.graphml" in result.stdout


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
        ("train --node-label x --node-label y", "one node label"),
        ("compare ring.csv ring.csv --node-substitute cheap", "number, inf or euclidean"),
        ("compare ring.csv ring.csv --node-substitute euclidean", "needs a --node-label"),
        ("search ring.csv many.g6 --model gnome.pt", "g2n2 ged train"),
        ("search ring.csv many.g6 --bounds", "need a --model"),
        ("search ring.csv many.g6 --model ring.csv --edge-insert 2", "its own labels and costs"),
        ("search arrow.graphml many.g6", "arrow.graphml is a directed graph, but many.g6:1 is undirected"),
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
        ged("search fifth.g6 1000.s6 --model gnome.pt")
