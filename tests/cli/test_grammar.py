import networkx as nx
import pytest
from typer.testing import CliRunner

from g2n2_ext.cli import app
from g2n2_ext.grammar import load_grammar, parse_grammar
from tests.graph_pairs import HEXAGON, TRIANGLES


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "both.g6").write_bytes(
        b"".join(nx.to_graph6_bytes(graph, header=False) for graph in (HEXAGON, TRIANGLES))
    )
    nx.write_graphml(HEXAGON, "hexagon.graphml")
    (tmp_path / "path.csv").write_text("source,target,bond\na,b,1\nb,c,1\n")
    (tmp_path / "other.csv").write_text("source,target,bond\na,b,1\nc,b,2\n")


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.splitlines()


def test_show():
    assert run("grammar", "show", "gnnml1") == ["Vc -> diag(Vc) Vc | A Vc | 1"]
    assert run("grammar", "show", "gnnml1", "--size", "6", "--ascii") == ["  4  1' 1", "  6  1' A 1"]
    tree = run("grammar", "show", "g2n2", "--derive", "1' A 1")
    assert tree == ["Vc -> M Vc   gives A 1", "├─ M -> A", "└─ Vc -> 1"]


def test_the_output_of_reduce_is_a_grammar_file():
    lines = run("grammar", "reduce", "L3", "--ascii")
    assert lines[0].startswith("# 1. Scalars commute") and "".join(lines).isascii()
    assert set(parse_grammar("\n".join(lines)).rules()) == set(load_grammar("g2n2").rules())
    assert "Aᵀ Vc" in run("grammar", "reduce", "L1", "--directed")[-1]


def test_eval():
    assert run("grammar", "eval", "1' C3 1 / 6", "both.g6") == ["both.g6:1\t0", "both.g6:2\t2"]
    assert run("grammar", "eval", "J = A; -tr(J J) / 8", "path.csv") == ["path.csv\t-0.5"]
    assert run("grammar", "eval", "A 1", "path.csv", "--directed") == ["path.csv", "  a\t1", "  b\t1", "  c\t0"]
    assert run("grammar", "eval", "P2", "path.csv")[1] == "  a\t0\t0\t1"
    with pytest.raises(ValueError, match="P2 only counts in simple undirected graphs"):
        run("grammar", "eval", "P2", "path.csv", "--directed")


def test_witness():
    sentence, *values = run("grammar", "witness", "both.g6")
    assert values == [f"  {line}" for line in run("grammar", "eval", sentence, "both.g6")]
    assert run("grammar", "witness", "both.g6", "--grammar", "L1")[0].startswith("Proved")
    assert run("grammar", "witness", "both.g6", "--grammar", "gcn")[0].startswith("None up to size 14")
    assert run("grammar", "witness", "both.g6:1", "hexagon.graphml")[0].startswith("Proved")
    with pytest.raises(ValueError, match="choose two as in FILE:1 FILE:2"):
        run("grammar", "witness", "both.g6", "path.csv")
    with pytest.raises(ValueError, match="holds 2 graph.s., counted from 1"):
        run("grammar", "witness", "both.g6:0", "both.g6:2")


def test_wl():
    assert run("wl", "both.g6", "hexagon.graphml") == [
        "1-WL: 3 of 3 pairs confused; 3 graphs in 1 class(es)",
        "  same: both.g6:1, both.g6:2, hexagon.graphml",
        "3-WL: 1 of 3 pairs confused; 3 graphs in 2 class(es)",
        "  same: both.g6:1, hexagon.graphml",
    ]
    for options, confused in (([], 1), (["--edge-label", "bond"], 0), (["--directed"], 0)):
        assert run("wl", "path.csv", "other.csv", "-k", "2", *options)[0].startswith(f"2-WL: {confused} of 1")
    with pytest.raises(ValueError, match="at least two"):
        run("wl", "path.csv")
