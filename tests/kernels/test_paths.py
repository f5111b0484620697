"""Paths that only large inputs take, brought down to sizes that the interpreter can run."""

from functools import partial

import pytest

from g2n2_ext import PairLayout
from tests.ops import cases
from tests.targets import TARGETS, assert_matches

pytest.importorskip("triton")
pytestmark = pytest.mark.parametrize("target", [t for t in TARGETS if t.values[0].backend == "triton"], indirect=True)


def test_backward_in_chunks_of_rows(target, monkeypatch):
    monkeypatch.setattr("g2n2_ext.kernels.updates.CHUNK_ELEMENTS", 1)
    case, sizes = cases.EACH_OP["update"], [20, 3, 13]
    layout = PairLayout.with_capacity(3, 36, 1000, 20, target.device).refill_(sizes)  # the last chunk is all spare

    def padded(pairs, *rest):
        return case.op(layout, pairs.repeat(2, 1)[:1000], *rest)[: len(pairs)]

    assert_matches(padded, partial(case.formula, sizes), case.inputs(target, target.layout(sizes)))


def test_matmul_through_planes(target, monkeypatch):
    monkeypatch.setattr("g2n2_ext.kernels.products.ROW_MAJOR_UP_TO", 0)
    case, sizes = cases.EACH_OP["matmul"], [3, 0, 70, 1]
    layout = target.layout(sizes)
    assert_matches(partial(case.op, layout), partial(case.formula, sizes), case.inputs(target, layout))


@pytest.mark.parametrize("name", ["update", "linear-joined"])
def test_prepared_weights(name, target, monkeypatch):
    monkeypatch.setattr("g2n2_ext.kernels.tiles.repays_preparing", lambda rows: True)
    case, sizes = cases.EACH_OP[name], [3, 0, 5]
    layout = target.layout(sizes)
    assert_matches(partial(case.op, layout), partial(case.formula, sizes), case.inputs(target, layout))
