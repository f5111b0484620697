import itertools
from collections import Counter

import networkx as nx
import numpy as np
import pytest
import torch

from g2n2_ext import PairLayout
from g2n2_ext.grammar import (
    MatlangError,
    Shape,
    batch_of,
    cycle_counts,
    evaluate,
    evaluate_all,
    operations,
    parse,
    path_counts,
)
from g2n2_ext.grammar.expression import FUNCTIONS
from g2n2_ext.grammar.identities import canonical
from tests.grammar.random_expressions import dense_value, random_expression

RAGGED = [nx.gnp_random_graph(size, 0.5, seed=size, directed=True) for size in (4, 0, 1, 6, 3)]
RAGGED.append(nx.MultiGraph([("a", "b"), ("a", "b"), ("b", "b")]))


def test_random_expressions_equal_dense_algebra(device):
    expressions = [random_expression(seed) for seed in range(150)]
    values = evaluate_all(expressions, *batch_of(RAGGED, device))
    for expression, value in zip(expressions, values, strict=True):
        expected = [dense_value(expression, nx.to_numpy_array(graph)).ravel() for graph in RAGGED]
        assert value.tolist() == np.concatenate(expected).tolist(), expression


def test_canonical_forms_keep_the_value():
    expressions = [random_expression(seed) for seed in range(300)]
    before, after = (evaluate_all(each, *batch_of(RAGGED)) for each in (expressions, list(map(canonical, expressions))))
    assert all(map(torch.equal, before, after))


def test_functions_and_named_inputs(device):
    layout, adjacency = batch_of(RAGGED, device)
    x = torch.rand(layout.num_nodes, dtype=torch.float64, device=device)
    for function in FUNCTIONS:
        value = evaluate(parse(f"{function}(x)", {"x": Shape.COLUMN}), layout, adjacency, x=x)
        assert torch.equal(value, getattr(torch, function)(x))


def test_spare_rows_of_a_fixed_capacity_layout_add_nothing(device):
    layout, adjacency = batch_of(RAGGED, device)
    roomy = PairLayout.with_capacity(8, 30, 100, 7, device).refill_(layout.sizes)
    padded = torch.nn.functional.pad(adjacency.double(), (0, 100 - len(adjacency)), value=torch.nan)
    text = "1ᵀ (cos(A) + 1 1ᵀ) exp(A 1) + tr(cos(A))"
    torch.testing.assert_close(evaluate(text, roomy, padded)[:6], evaluate(text, layout, adjacency))


def test_repeated_subexpressions_are_computed_once(monkeypatch):
    calls, product = [], operations.pair_matmul
    monkeypatch.setattr(operations, "pair_matmul", lambda *arguments: calls.append(1) or product(*arguments))
    text = "B0 = A;" + "".join(f"B{i + 1} = sign(B{i} B{i} + B{i});" for i in range(30)) + "1ᵀ B30 1"
    assert evaluate(text, *batch_of([nx.path_graph(5)])).item() == 25
    assert len(calls) == 30
    with pytest.raises(MatlangError, match="limit for printing"):
        str(parse(text))


def test_integers_are_exact_or_refused(device):
    batch = batch_of([nx.path_graph(2), nx.complete_graph(4)], device)
    assert [int(value) for value in evaluate("tr(A^33)", *batch)] == [0, 3**33 - 3]
    assert evaluate("tr(A^33) + tr(A^32)", *batch)[1].item() == 3**33 + 3**32
    for text in (
        "tr(A^34)",
        "tr(A^33) + tr(A^33)",
        "square(A^20)",
        "tr(A^20 / 1.0) * tr(A^20)",
        "A^30 (A^30 - A^30 + 81 A)",
    ):
        with pytest.raises(MatlangError, match=r"could pass 2\^53 in graph 1"):
            evaluate(text, *batch)
    with pytest.raises(MatlangError, match=r"2\^53"):
        evaluate("A", batch[0], batch[1] * (2**53 + 1))
    assert evaluate("2 exp(tr(A^4))", *batch)[1].item() == pytest.approx(2 * np.exp(84))


def test_sums_that_pass_the_limit_and_cancel_are_refused():
    layout, adjacency = batch_of([nx.empty_graph(5)])
    x = torch.tensor([2**52, 2**52, 1, -(2**52), -(2**52)])
    with pytest.raises(MatlangError, match=r"2\^53"):
        evaluate(parse("1ᵀ x", {"x": Shape.COLUMN}), layout, adjacency, x=x)


def test_bad_inputs_are_named():
    layout, adjacency = batch_of([nx.path_graph(3)])
    with pytest.raises(MatlangError, match=r"matrix A must be real, of shape \[9\]"):
        evaluate("A", layout, adjacency.view(3, 3))
    with pytest.raises(MatlangError, match="x has no value"):
        evaluate(parse("x", {"x": Shape.ROW}), layout, adjacency)
    with pytest.raises(MatlangError, match="f stands for any function"):
        evaluate("f(A)", layout, adjacency)
    with pytest.raises(ValueError, match="lengths 3 to 6"):
        cycle_counts(7)


SIMPLE = [nx.gnp_random_graph(seed % 10, 0.3 + seed / 60, seed=seed) for seed in range(30)]


@pytest.mark.parametrize("length", [3, 4, 5, 6])
def test_cycle_counts_equal_networkx(device, length):
    cycles = [[cycle for cycle in nx.simple_cycles(graph, length) if len(cycle) == length] for graph in SIMPLE]
    nodes = [Counter(itertools.chain(*found)) for found in cycles]
    edges = [Counter(frozenset(edge) for cycle in found for edge in nx.utils.pairwise(cycle, True)) for found in cycles]
    expected = {
        "graph": list(map(len, cycles)),
        "node": [count[u] for graph, count in zip(SIMPLE, nodes, strict=True) for u in graph],
        "edge": [count[frozenset((u, v))] for g, count in zip(SIMPLE, edges, strict=True) for u in g for v in g],
    }
    for level, counts in expected.items():
        assert evaluate(cycle_counts(length, level), *batch_of(SIMPLE, device)).tolist() == counts


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5])
def test_path_counts_equal_networkx(length):
    graphs = SIMPLE[:18]
    expected = [
        sum(len(path) == length + 1 for path in nx.all_simple_paths(g, u, v, length))
        for g in graphs
        for u in g
        for v in g
    ]
    assert evaluate(path_counts(length), *batch_of(graphs)).tolist() == expected
