import pytest
import torch
import torch.nn.functional as F

from g2n2_ext import PairLayout, node_norm, pair_norm, pair_pool, spread_graphs, spread_nodes
from tests import formulas

SIZES = [3, 0, 1, 5]
SQUARES = [n * n for n in SIZES]


def standardised(rows, counts, per_channel):
    graphs = [graph.T if per_channel else graph.flatten() for graph in rows.split(counts) if len(graph)]
    normed = [F.layer_norm(graph, graph.shape[-1:]) for graph in graphs]
    return torch.cat([graph.T if per_channel else graph.view(-1, rows.shape[1]) for graph in normed])


def transposed(pairs):
    return torch.cat([block.transpose(0, 1).flatten(0, 1) for block in formulas.blocks(pairs, SIZES)])


# Each has the unit of its input's rows, the op, and its definition.
CASES = {
    "rows": ("nodes", spread_nodes, lambda x: torch.cat([g.repeat_interleave(len(g), 0) for g in x.split(SIZES)])),
    "columns": (
        "nodes",
        lambda x, layout: spread_nodes(x, layout, by="column"),
        lambda x: torch.cat([graph.repeat(len(graph), 1) for graph in x.split(SIZES)]),
    ),
    "graphs": ("graphs", spread_graphs, lambda v: torch.cat([v[k].expand(n, -1) for k, n in enumerate(SQUARES)])),
    "pool": (
        "pairs",
        lambda pairs, layout: pair_pool(pairs, layout, "node", "max", by="column"),
        lambda pairs: formulas.pool(transposed(pairs), SIZES, "node", "max"),
    ),
    "pair norm": ("pairs", pair_norm, lambda pairs: standardised(pairs, SQUARES, True)),
    "node norm": ("nodes", node_norm, lambda x: standardised(x, SIZES, True)),
    "whole graph": (
        "pairs",
        lambda pairs, layout: pair_norm(pairs, layout, per_channel=False),
        lambda pairs: standardised(pairs, SQUARES, False),
    ),
}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_follow_the_definition(name, padded, device):
    (unit, op, definition), exact = CASES[name], PairLayout.from_sizes(SIZES, device)
    layout = PairLayout.with_capacity(5, 12, 40, 6, device).refill_(SIZES) if padded else exact
    count, room = getattr(exact, f"num_{unit}"), getattr(layout, f"num_{unit}")
    given = torch.randn(room, 3, dtype=torch.float64, device=device)
    given[count:] = torch.nan
    found, expected = op(given.requires_grad_(), layout), definition(given[:count])
    expected = F.pad(expected, (0, 0, 0, len(found) - len(expected)))
    upstream = torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*[torch.autograd.grad(out, given, upstream) for out in (found, expected)])


def test_a_norm_neither_overflows_in_float16_nor_spreads_nan():
    layout, pairs = PairLayout.from_sizes([2, 4]), 1000 * torch.randn(20, 2).half()
    pairs[0] = torch.nan
    torch.testing.assert_close(pair_norm(pairs, layout)[4:], standardised(pairs[4:].float(), [16], True).half())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layout: spread_nodes(torch.ones(2, 1), layout, by="source"), "^by must be"),
        (lambda layout: pair_pool(torch.ones(4, 1), layout, by="rows"), "^by must be"),
        (lambda layout: spread_graphs(torch.ones(2, 1), layout), "^values must .* a row per graph"),
        (lambda layout: pair_norm(torch.ones(2, 1), layout), "^pairs must"),
        (lambda layout: node_norm(torch.ones(2, 1), layout, eps=0), "^eps must be positive"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(PairLayout.from_sizes([2]))
