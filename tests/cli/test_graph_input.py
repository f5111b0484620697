"""Every command names graphs, reads folders and compares labels in the same way."""

import json
from pathlib import Path

import networkx as nx
import pytest
from typer.testing import CliRunner

from g2n2_ext.cli import app
from g2n2_ext.grammar import per_graph


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set").mkdir()
    Path("set/many.g6").write_bytes(b"".join(nx.to_graph6_bytes(nx.cycle_graph(size)) for size in (3, 4, 5)))
    nx.write_gml(nx.cycle_graph(5), "set/ring.gml")
    Path("set/README.txt").write_text("Some rings, of three to five nodes.\n")
    Path("set/train.cxl").write_text("<GraphCollection/>")


def test_a_printed_name_is_an_argument_of_every_command():
    result = run("wl set -k 1")
    assert "same: set/many.g6:3, set/ring.gml" in result.stdout and "set/README.txt, set/train.cxl" in result.stderr
    assert "1 of 1 pairs" in run("wl set/many.g6:3 set/ring.gml").stdout
    assert "edit distance: 0, proven" in run("ged compare set/many.g6:3 set/ring.gml").stdout
    assert run("grammar witness set/many.g6:3 set/ring.gml").stdout.startswith("Proved")
    assert run("grammar eval tr(A^2) set/many.g6:3").stdout == "set/many.g6:3\t10\n"
    assert len(run("grammar eval tr(A) set").stdout.splitlines()) == 4
    run("ged train set --steps 1")
    hits = json.loads(run("ged search set/many.g6:3 set --model gnome.pt -k 2 --json").stdout)[0]["hits"]
    assert [hit["graph"] for hit in hits] == ["set/many.g6:3", "set/ring.gml"]


def written(label, name):
    """A string in a list stands for the text of an edge list; anything else is declared in GraphML."""
    if isinstance(label, list):
        Path(f"{name}.txt").write_text(f"a b {label[0]}\n")
        return f"{name}.txt"
    nx.write_graphml(nx.Graph([(0, 1, {"label": label})]), f"{name}.graphml")
    return f"{name}.graphml"


@pytest.mark.parametrize(
    "first, second, same",
    [
        *((label, ["1"], True) for label in ("1", 1, 1.0, ["1.0"])),
        ("01", ["01"], True),
        ("1", 1.0, True),
        ("0.5", ["0.50"], True),
        (True, ["true"], True),
        (["01"], ["1"], False),
        ("01", 1, False),
        ("1.1", "1.10", False),
        ("1", "1.0", False),
        (True, 1, False),
        (["9007199254740993"], ["9007199254740992"], False),
    ],
)
def test_one_rule_for_labels(first, second, same):
    arguments = f"{written(first, 'g')} {written(second, 'h')} --edge-label label"
    assert json.loads(run(f"ged compare {arguments} --json").stdout)["upper"] == (not same)
    assert run(f"wl {arguments} -k 1").stdout.startswith(f"1-WL: {int(same)} of 1")


@pytest.mark.parametrize("command", ["ged compare", "grammar witness"])
def test_a_directed_file_needs_undirected(command):
    nx.write_graphml(nx.cycle_graph(5).to_directed(), "arcs.graphml")
    with pytest.raises(ValueError, match="arcs.graphml is a directed graph.*; add --undirected"):
        run(f"{command} arcs.graphml set/ring.gml")
    printed = run(f"{command} arcs.graphml set/ring.gml --undirected").stdout
    assert "edit distance: 0, proven" in printed or printed.startswith("Proved")


def test_the_reading_options_reach_the_reader():
    Path("tags.txt").write_text("who/whom\n#a/#b\n#b/c\n")
    assert run("grammar eval tr(A^2) tags.txt --header --separator / --no-comments").stdout == "tags.txt\t4\n"


def test_names_are_escaped():
    Path("\x1bc.g6").write_text("Bw\nBw\n")
    for command in "wl", "grammar eval A":
        assert "\\x1bc.g6:2" in (printed := run(f"{command} \x1bc.g6").stdout) and "\x1b" not in printed


def test_a_drawing_replaces_a_file_only_with_overwrite():
    Path("out.svg").write_text("mine")
    with pytest.raises(ValueError, match="out.svg exists: add --overwrite"):
        run("ged compare set/ring.gml set/ring.gml --draw out.svg")
    assert Path("out.svg").read_text() == "mine"
    run("ged compare set/ring.gml set/ring.gml --draw out.svg --overwrite")
    assert "<svg" in Path("out.svg").read_text()


def test_a_forbidden_edit_is_reported():
    command = "ged compare set/many.g6:2 set/many.g6:1 --node-delete inf"
    assert "infinite, proven" in run(command).stdout
    assert json.loads(run(f"{command} --json").stdout)["upper"] is None


def test_eval_names_the_graph_that_is_too_large_or_inexact(monkeypatch):
    whole = run("grammar eval A^2 set").stdout
    monkeypatch.setattr(per_graph, "SMALL", 1)
    assert run("grammar eval A^2 set").stdout == whole
    with pytest.raises(ValueError, match="2\\^53 in graph set/many.g6:1"):
        run("grammar eval tr(A^60) set")
    monkeypatch.setattr(per_graph, "free_memory", lambda device: 1000)
    with pytest.raises(ValueError, match="set/many.g6:3 has 5 nodes, .* leave out graphs of more than [34] nodes"):
        run("grammar eval A^2 set")


def test_names_that_differ_in_case_get_a_note():
    Path("towns.txt").write_text("Oslo Rome\nROME Oslo\n")
    result = run("grammar eval tr(A^2) towns.txt")
    assert result.stdout == "towns.txt\t4\n" and "'Rome' and 'ROME' count as two nodes" in result.stderr
