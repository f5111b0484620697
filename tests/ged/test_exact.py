import _thread
import io
import math
import random

import networkx as nx
import pytest
import torch
from hypothesis import given, settings

from benchmarks.edit_program import program_distance
from g2n2_ext.ged import EditCosts, Interrupted, edit_distance
from g2n2_ext.ged.benchmark_data import load_benchmark
from g2n2_ext.ged.exact import Searches
from tests.ged.cases import any_costs, brute_force, molecules, path_cost, random_graph, shuffled, small_pairs

COSTS = {
    "unit": EditCosts(),
    "decimal": EditCosts(0.7, 1.1, 0.3, 0.1, 0.2, 0.25),
    "irrational": EditCosts(math.pi / 3, math.e / 2, 2**0.5, 1 / math.e, math.pi, lambda old, new: math.sin(old + 1)),
    "dear substitution": EditCosts(node_substitute=3, edge_substitute=5),
    "free edits": EditCosts(node_insert=0, node_substitute=0, edge_delete=0),
    "wide": EditCosts(node_substitute=0.001, edge_delete=100),
}


def hard_pair():
    """No search ends on these in hours."""
    return nx.random_regular_graph(3, 60, seed=0), nx.random_regular_graph(3, 60, seed=1)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(small_pairs, any_costs)
def test_the_search_alone_agrees_with_brute_force(pair, costs):
    result = edit_distance(pair[:1], pair[1:], "atom", "bond", costs, exact=True, starts=0)
    assert result.lower == result.upper
    assert result.upper.item() == pytest.approx(brute_force(*pair, "atom", "bond", costs), rel=1e-14)


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("name", COSTS)
def test_agrees_with_an_integer_program(name, directed, device):
    rng, arguments = random.Random(1), ("atom", "bond", COSTS[name])
    gs, hs = (
        [random_graph(rng.randint(6, 9), 0.2 if directed else 0.3, rng, directed) for _ in range(4)] for _ in "gh"
    )
    truth = [program_distance(g, h, *arguments) for g, h in zip(gs, hs, strict=True)]
    result = edit_distance(gs, hs, *arguments, exact=True, starts=0, device=device)
    assert result.lower.equal(result.upper) and result.upper.tolist() == pytest.approx(truth, abs=1e-6)
    paths = [path_cost(*pair, *arguments) for pair in zip(gs, hs, result.mappings, strict=True)]
    assert paths == pytest.approx(result.upper.tolist(), rel=1e-14)


def test_published_distances_are_proven(data_folder):
    rng = random.Random(0)
    for name in "AIDS700nef", "LINUX", "IMDBMulti":  # IMDB's cliques are full of interchangeable nodes
        data = load_benchmark(data_folder / "ged" / f"{name}.npz")
        first, second = rng.choices(data.test, k=300), rng.choices(data.train, k=300)
        result = edit_distance(data.pick(first), data.pick(second), data.node_label, exact=True, starts=0)
        assert result.lower.tolist() == result.upper.tolist() == data.distances[first, second].tolist()


def test_the_distance_depends_on_no_order_thread_count_or_memory(monkeypatch):
    gs, hs = molecules(12, range(16, 24), 0), molecules(12, range(16, 24), 1)
    truth, threads = edit_distance(gs, hs, "label", exact=True).upper, torch.get_num_threads()
    monkeypatch.setattr("g2n2_ext.ged.exact.COPY_BYTES", 0)  # every branch builds its relaxation again
    torch.set_num_threads(3)
    try:
        again = edit_distance(map(shuffled, gs), map(shuffled, hs), "label", exact=True, starts=0)
    finally:
        torch.set_num_threads(threads)
    assert again.lower.equal(truth) and again.upper.equal(truth)


@pytest.mark.parametrize("name", ["unit", "decimal", "irrational"])
def test_every_budget_gives_true_bounds(name):
    gs, hs, costs = molecules(10, range(18, 25), 2), molecules(10, range(18, 25), 3), COSTS[name]
    truth = edit_distance(gs, hs, "label", costs=costs, exact=True).upper
    for options in {"starts": 16}, {"starts": 32}, {"starts": 0, "time_limit": 0.001}:
        result = edit_distance(gs, hs, "label", costs=costs, **options)
        assert (result.lower <= truth * (1 + 1e-14)).all() and (result.upper >= truth * (1 - 1e-14)).all()


def test_the_default_is_nearly_always_the_optimum_on_molecules():
    gs, hs = molecules(40, range(18, 29), 4), molecules(40, range(18, 29), 5)
    truth = edit_distance(gs, hs, "label", exact=True).upper
    assert (edit_distance(gs, hs, "label").upper == truth).double().mean() >= 0.9


@pytest.mark.parametrize("name", ["unit", "decimal", "irrational"])
def test_a_threshold_is_decided(name):
    gs, hs, costs = molecules(20, range(10, 15), 6), molecules(20, range(10, 15), 7), COSTS[name]
    truth = edit_distance(gs, hs, "label", costs=costs, exact=True).upper
    for threshold in 0, truth.median().item() + 1e-9, truth.median().item() - 1e-9, truth.median().floor(), math.inf:
        result = edit_distance(gs, hs, "label", costs=costs, threshold=threshold, starts=0)
        assert (result.upper <= threshold).equal(truth <= threshold)
        assert (result.lower > threshold).equal(truth > threshold)
        assert (result.lower <= truth * (1 + 1e-14)).all()


def test_a_threshold_or_a_time_limit_ends_a_hopeless_search():
    g, h = hard_pair()
    assert edit_distance([g], [h], threshold=120, starts=0).upper <= 120
    assert edit_distance([g], [h], threshold=0, starts=0).lower > 0
    result = edit_distance([g], [h], time_limit=0.05, starts=0)
    assert result.lower < result.upper == path_cost(g, h, result.mappings[0])


def test_ctrl_c_keeps_the_pairs_that_are_done(monkeypatch):
    start, (g, h) = Searches.start, hard_pair()

    def interrupt_the_hard_pair(searches, block, *arguments):
        if block.problems.size == len(g):
            searches.wait_while(lambda: True)
        start(searches, block, *arguments)
        if block.problems.size == len(g):
            _thread.interrupt_main()

    gs, hs = molecules(3, [12], 8), molecules(3, [12], 9)
    truth = edit_distance(gs, hs, exact=True).upper
    monkeypatch.setattr(Searches, "start", interrupt_the_hard_pair)
    with pytest.raises(Interrupted) as caught:
        edit_distance([*gs, g, nx.path_graph(70)], [*hs, h, nx.Graph()], exact=True, starts=0)
    result = caught.value.result
    assert result.lower[:3].equal(truth) and result.upper[:3].equal(truth)
    assert result.lower[3] < result.upper[3] == path_cost(g, h, result.mappings[3])
    assert (result.lower[4], result.upper[4], result.mappings[4]) == (0, math.inf, {})


def test_a_program_too_large_for_memory_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("g2n2_ext.ged.stages.free_memory", lambda device: 2**27)
    (g, h), small = hard_pair(), nx.path_graph(3)
    with pytest.raises(ValueError, match="pair 1 is too large for an exact distance: its program of 41,400 variables"):
        edit_distance([small, g], [small, h], exact=True, starts=0)
    assert edit_distance([g], [shuffled(g)], exact=True).upper == 0  # which needs no program


def test_the_bar_appears_on_a_terminal_alone(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    for stream, options, shown in (
        (Terminal, {}, True),
        (Terminal, {"progress": False}, False),
        (io.StringIO, {}, False),
    ):
        monkeypatch.setattr("sys.stderr", output := stream())
        edit_distance(molecules(3, [8], 0), molecules(3, [8], 1), exact=True, starts=0, **options)
        assert ("3/3" in output.getvalue()) == shown
