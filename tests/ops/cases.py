"""Each op beside its formula, with the shapes of its inputs, so that one test body serves all."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import g2n2_ext as ext
from g2n2_ext.backends.contract import TriangleWeights
from g2n2_ext.ops.activation import gelu
from g2n2_ext.ops.triangle import TRIANGLE
from tests import formulas


class Case(NamedTuple):
    op: Callable  # (layout, *inputs)
    formula: Callable  # (sizes, *inputs)
    shapes: list  # a leading "P" or "N" stands for the batch's pairs or nodes
    result: str  # "P", "N" or "B"

    def inputs(self, target, layout):
        rows = {"P": layout.num_pairs, "N": layout.num_nodes}
        return [
            target.randn(rows[shape[0]], *shape[1:])
            if shape[0] in rows
            else target.randn(*shape, scale=shape[-1] ** -0.5 if len(shape) > 1 else 1)
            for shape in self.shapes
        ]


def matmul(c, transposes=(False, False)):
    def formula(sizes, *factors):
        a, b = (formulas.transpose(f, sizes) if flag else f for f, flag in zip(factors, transposes, strict=True))
        return formulas.matmul(a, b, sizes)

    return Case(lambda layout, a, b: ext.pair_matmul(a, b, layout, *transposes), formula, [("P", c), ("P", c)], "P")


def attention(c, heads):
    return Case(
        lambda layout, *inputs: ext.pair_attention(*inputs, layout, heads),
        lambda sizes, *inputs: formulas.attention(*inputs, sizes, heads),
        [("P", c)] * 4,
        "P",
    )


def triangle(c, incoming):
    return Case(
        lambda layout, pairs, *weights: TRIANGLE(layout, pairs, TriangleWeights(*weights), incoming),
        lambda sizes, pairs, *weights: formulas.triangle(pairs, sizes, *weights, incoming),
        [("P", c), (c,), (c,), (2 * c, c), (2 * c, c), (c,), (c,), (c, c), (c, c)],
        "P",
    )


def matvec(c, d):
    return Case(
        lambda layout, *inputs: ext.pair_matvec(*inputs, layout),
        lambda sizes, *inputs: formulas.matvec(*inputs, sizes),
        [("P", c), ("N", d)],
        "N",
    )


def aggregate(c, d, e):
    return Case(
        lambda layout, *inputs: ext.pair_aggregate(*inputs, layout),
        lambda sizes, *inputs: formulas.aggregate(*inputs, sizes),
        [("P", c), ("N", d), (c, d, e)],
        "N",
    )


def pool(c, level, reduce):
    return Case(
        lambda layout, pairs: ext.pair_pool(pairs, layout, level, reduce),
        lambda sizes, pairs: formulas.pool(pairs, sizes, level, reduce),
        [("P", c)],
        "B" if level == "graph" else "N",
    )


def update(c, hidden, out, hadamard=True, product=True, lift=None):
    """`lift` is (F, D)."""

    def through(function):
        def call(batch, pairs, *rest):
            optional = iter(rest[4:])
            terms = {"hadamard": (next(optional), next(optional))} if hadamard else {}
            terms |= {"product": (next(optional), next(optional))} if product else {}
            terms |= {"x": next(optional), "lift": next(optional)} if lift else {}
            return function(pairs, batch, *rest[:4], **terms)

        return call

    joined = c * (1 + hadamard + product) + (lift[0] if lift else 0)
    shapes = [("P", c), (hidden, joined), (hidden,), (hidden,), (out, hidden), *[(c, c)] * 2 * (hadamard + product)]
    return Case(
        through(ext.pair_update), through(formulas.update), shapes + ([("N", lift[1]), lift] if lift else []), "P"
    )


def node_update(d, hidden, out):
    return Case(
        lambda layout, x, *weights: ext.node_update(x, layout, *weights),
        lambda sizes, *inputs: formulas.mlp(*inputs),
        [("N", d), (hidden, d), (hidden,), (hidden,), (out, hidden)],
        "N",
    )


def linear(c, joined, out, relu):
    return Case(
        lambda layout, pairs, w, b, second=None: ext.pair_linear(pairs, layout, w, b, joined=second, relu=relu),
        lambda sizes, *inputs: formulas.linear(*inputs, relu=relu),
        [("P", c), (out, c + joined), (out,), *[("P", joined)] * bool(joined)],
        "P",
    )


DIAG = Case(lambda layout, x: ext.pair_diag(x, layout), lambda sizes, x: formulas.diag(x, sizes), [("N", 3)], "P")


def transpose(c):
    return Case(
        lambda layout, pairs: ext.pair_transpose(pairs, layout),
        lambda sizes, pairs: formulas.transpose(pairs, sizes),
        [("P", c)],
        "P",
    )


def distances(d):
    return Case(
        lambda layout, pos: ext.pair_distances(pos, layout),
        lambda sizes, pos: torch.cat([(nodes[:, None] - nodes).norm(dim=2).view(-1, 1) for nodes in pos.split(sizes)]),
        [("N", d)],
        "P",
    )


# One of each op, at small odd widths.
EACH_OP = {
    "matmul": matmul(3),
    "matvec": matvec(3, 5),
    "aggregate": aggregate(3, 5, 2),
    "pool-graph-sum": pool(3, "graph", "sum"),
    "pool-graph-max": pool(3, "graph", "max"),
    "pool-node-mean": pool(3, "node", "mean"),
    "update": update(3, 12, 5, lift=(4, 2)),
    "node-update": node_update(3, 12, 5),
    "linear": linear(3, 0, 5, relu=True),
    "linear-joined": linear(3, 2, 5, relu=False),
    "attention": attention(6, 2),
    "triangle": triangle(7, incoming=False),
    "diag": DIAG,
    "transpose": transpose(3),
    "distances": distances(3),
    "gelu": Case(lambda layout, x: gelu(layout.mask_nodes(x), layout), lambda sizes, x: F.gelu(x), [("N", 7)], "N"),
}

each_op = pytest.mark.parametrize("case", EACH_OP.values(), ids=EACH_OP)

MORE_WIDTHS = {
    "matmul-1": matmul(1),
    "matmul-35": matmul(35),
    "matmul-transpose-a": matmul(3, (True, False)),
    "matmul-transpose-b": matmul(3, (False, True)),
    "matmul-transpose-both": matmul(3, (True, True)),
    "attention-64": attention(64, 8),
    "attention-narrow-heads": attention(3, 3),
    "attention-one-head": attention(37, 1),
    "triangle-incoming": triangle(9, incoming=True),
    "triangle-70": triangle(70, incoming=False),
    "matvec-1-1": matvec(1, 1),
    "aggregate-7": aggregate(7, 7, 3),
    "pool-1-max": pool(1, "graph", "max"),
    "pool-5-mean": pool(5, "node", "mean"),
    "transpose-1": transpose(1),
    "transpose-19": transpose(19),
    "distances-1": distances(1),
    "distances-20": distances(20),
    "matvec-33-18": matvec(33, 18),
    "matvec-1-70": matvec(1, 70),
    "aggregate-32": aggregate(32, 32, 32),
    "pool-graph-mean": pool(37, "graph", "mean"),
    "pool-node-max": pool(130, "node", "max"),
    "update-1": update(1, 4, 1, lift=(1, 1)),
    "update-32": update(32, 128, 32, lift=(32, 32)),
    "update-67": update(67, 268, 70, lift=(67, 35)),
    "update-bare": update(7, 28, 16, hadamard=False, product=False),
    "update-hadamard": update(16, 40, 6, product=False),
    "update-product": update(6, 24, 33, hadamard=False),
    "update-520": update(5, 520, 3, lift=(5, 3)),
    "node-update-64": node_update(64, 256, 64),
    "linear-64": linear(64, 0, 64, relu=True),
    "linear-wide": linear(70, 150, 150, relu=False),
}
