import itertools
import random

import mpmath
import networkx as nx
import pytest

from g2n2_ext import wl
from g2n2_ext.data.graph_files import read_graphs
from g2n2_ext.grammar import (
    MatlangError,
    batch_of,
    derive,
    evaluate,
    find_witness,
    load_grammar,
    parse,
    sentences,
    witness,
)
from g2n2_ext.grammar.enclosure import encloser
from tests.graph_pairs import HEXAGON, ROOK, SHRIKHANDE, TRIANGLES, cfi_pair, shuffled

THEOREMS = [("gnnml1", "L1", 1), ("g2n2", "L3", 3)]


def check_theorem(pairs, preset, language, k):
    grammar, outcomes = load_grammar(language), set()
    reduced = load_grammar(preset)
    for place, (g, h) in enumerate(pairs):
        found = find_witness(g, h, reduced if place else grammar)
        assert found.proved
        assert (found.sentence is not None) == wl.distinguishes(g, h, k)
        outcomes.add(found.sentence is None)
        if found.sentence is not None:
            derive(grammar, found.sentence)
            assert tuple(evaluate(found.sentence, *batch_of([g, h])).tolist()) == found.values
            assert found.values[0] != found.values[1]
    assert outcomes == {False, True}


@pytest.mark.parametrize(("preset", "language", "k"), THEOREMS)
def test_a_witness_exists_exactly_where_wl_separates(preset, language, k):
    by_degrees = {}
    for graph in nx.graph_atlas_g()[:209]:
        by_degrees.setdefault(tuple(sorted(degree for _, degree in graph.degree)), []).append(graph)
    pairs = [pair for group in by_degrees.values() for pair in itertools.combinations(group, 2)]
    pairs += [(graph, shuffled(graph)) for graph in (nx.Graph(), nx.path_graph(9), nx.gnp_random_graph(9, 0.4, seed=1))]
    pairs += [(SHRIKHANDE, ROOK), (nx.Graph(), nx.empty_graph(1)), (HEXAGON, nx.cycle_graph(7))]
    pairs += [cfi_pair(nx.complete_graph(3)), cfi_pair(nx.complete_graph(4))]
    check_theorem(pairs, preset, language, k)


@pytest.mark.parametrize(("preset", "language", "k"), THEOREMS)
def test_the_theorems_on_graph8c_and_sr25(data_folder, preset, language, k):
    graphs, regular = (read_graphs(data_folder / "graph6" / name) for name in ("graph8c.g6", "sr251256.g6"))
    members = {}
    for graph, number in zip(graphs, wl.classes(graphs), strict=True):
        members.setdefault(number, []).append(graph)
    pairs = [pair for group in members.values() for pair in itertools.combinations(group, 2)]
    assert len(pairs) == 312
    pairs += [random.Random(seed).sample(graphs, 2) for seed in range(20)] + list(itertools.pairwise(regular))
    check_theorem(pairs, preset, language, k)


def test_the_witness_is_a_shortest_sentence_of_the_reduced_grammar():
    found = find_witness(HEXAGON, TRIANGLES, "L3")
    batch = batch_of([HEXAGON, TRIANGLES])
    assert all(evaluate(s, *batch).diff() == 0 for s in sentences(load_grammar("g2n2"), found.sentence.size - 1))


def test_other_grammars_are_searched_up_to_a_size():
    assert find_witness(HEXAGON, TRIANGLES, "gcn", 20) == (None, None, False, 20)
    assert str(find_witness(nx.path_graph(4), nx.star_graph(3), "gcn").sentence) == "1ᵀ C 1"
    assert find_witness(HEXAGON, TRIANGLES, "product,trace").values == (0, 12)
    assert find_witness(HEXAGON, TRIANGLES, "V -> sign(A A + A) V | 1").values == (30, 18)
    assert not find_witness(nx.path_graph(4), shuffled(nx.path_graph(4)), "ppgn").proved


def test_agreeing_modulo_the_prime_is_no_proof(monkeypatch):
    monkeypatch.setattr(witness, "PRIME", 3)
    assert find_witness(nx.empty_graph(1), nx.empty_graph(4), "L1").values == (1, 4)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="directed"):
        find_witness(HEXAGON, nx.DiGraph(HEXAGON))
    with pytest.raises(ValueError, match="33 nodes; the limit .* is 32"):
        find_witness(HEXAGON, nx.path_graph(33))
    with pytest.raises(MatlangError, match="f stands for any function"):
        find_witness(HEXAGON, TRIANGLES, "V -> f(A V) | 1")


@pytest.mark.parametrize(
    "grammar",
    [
        "Vc -> A Vc | exp(Vc) | sin(Vc) | 1",
        "s = sqrt(A 1); z = A (s / 3) - (A s) / 3; V -> sign(z) | A V | 1",
        "V -> A V | exp(V) | sign(sin(V)) | V / 3 | 1",
    ],
)
def test_rounding_is_no_difference(grammar):
    for seed in range(2):
        graph = nx.connected_watts_strogatz_graph(14, 6, 0.5, seed=seed)
        assert find_witness(graph, shuffled(graph), grammar, 13).sentence is None
    assert find_witness(nx.path_graph(4), nx.star_graph(3), grammar, 20).proved


def test_an_enclosure_holds_the_true_value():
    text = "1' sin(exp(A A 1 / 3)) + tr(sigmoid(A) tanh(A / 7)) - 1' log(sqrt(A 1) + cos(1)) + 0.1 (1' sign(A / 3) 1)"
    ball = encloser(nx.to_numpy_array(nx.complete_graph(7)))(parse(text))
    with mpmath.workdps(60):
        true = 7 * mpmath.sin(mpmath.exp(12)) + 42 * mpmath.tanh(mpmath.mpf(1) / 7) / (1 + mpmath.exp(-1))
        true += mpmath.mpf(42) / 10 - 7 * mpmath.log(mpmath.sqrt(6) + mpmath.cos(1))
        assert abs(true - ball.middle.item()) <= ball.radius.item() < 1e-6


def test_definitions_that_square_each_other_meet_a_limit():
    squares = "B0 = A\n" + "".join(f"B{k + 1} = B{k} B{k}\n" for k in range(30))
    with pytest.raises(MatlangError, match="the limit for a witness is 2,000"):
        find_witness(HEXAGON, TRIANGLES, squares + "V -> B30 V | 1")
    assert find_witness(HEXAGON, TRIANGLES, squares + "V -> sin(B30 V) | 1").sentence is None
