import re

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment as scipy_assignment

from g2n2_ext import linear_assignment
from g2n2_ext.dropin import linear_sum_assignment

rng = np.random.default_rng(0)
WIDE = rng.random((5, 8))
READ_ONLY = np.broadcast_to(WIDE, WIDE.shape)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("cost", [
    WIDE, WIDE.T, WIDE[::-1, ::2], WIDE.tolist(), READ_ONLY, WIDE.astype(">f8"), WIDE.astype("f4"), WIDE.astype("f2"),
    (WIDE * 1e4).astype("i2"), (WIDE * 1e6).astype("i8"), (WIDE * 1e6).astype(">u8"), (WIDE * 2.0**63).astype("i8"),
    np.frombuffer(b"\0" + WIDE.tobytes(), offset=1).reshape(5, 8), [[2**70, 1], [3, 2]], np.eye(2, dtype=bool),
    rng.random((20, 20_000)), rng.random((70_000, 3)).astype("f4"), rng.integers(2**40, size=(3, 40_000)),
    rng.random((90, 70)), np.ones((4, 4)), np.ones((3, 6)), np.ones((6, 3)), np.ones((0, 3)), np.ones((3, 0)), [[]],
])  # fmt: skip
def test_the_result_is_scipys(cost, maximize):
    result = linear_sum_assignment(cost_matrix=cost, maximize=maximize)
    assert type(result) is tuple
    for ours, theirs in zip(result, scipy_assignment(cost, maximize), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("cost", [
    [[1, np.nan]], [[1, -np.inf]], [[1, np.inf], [2, np.inf]], [1, 2], 3.0, np.ones((2, 2, 2)),
    np.ones((2, 2), complex), np.array([["a", "b"]]), np.array([[None, 1]]),
])  # fmt: skip
def test_the_errors_are_scipys(cost):
    with pytest.raises((TypeError, ValueError)) as expected:
        scipy_assignment(cost)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        linear_sum_assignment(cost)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_tensors(device, dtype):
    cost = torch.tensor([[4, 1], [2, 0], [9, 9]], device=device, dtype=dtype, requires_grad=dtype.is_floating_point)
    rows, cols = linear_sum_assignment(cost)
    assert isinstance(rows, np.ndarray) and (rows.tolist(), cols.tolist()) == ([0, 1], [1, 0])


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    "cost", [WIDE * 9, WIDE.T * 9, (WIDE * 9).astype("f4"), rng.permutation(40).reshape(5, 8), np.ones((3, 0))]
)
def test_a_cost_limit_is_that_of_linear_assignment(cost, maximize):
    for limit in 1, 2.5, 8.5, 38:
        expected = linear_assignment(torch.from_numpy(cost), maximize=maximize, cost_limit=limit)
        rows, cols = linear_sum_assignment(cost, maximize, cost_limit=limit)
        assert (cost[rows, cols] > limit if maximize else cost[rows, cols] < limit).all()
        saved = expected.total.item() - limit * len(expected.indices()[0])
        assert (cost[rows, cols].astype(float) - limit).sum() == pytest.approx(saved, abs=1e-12)
        assert expected.total.is_floating_point() == (cost.dtype.kind == "f")


def test_a_cost_limit_allows_gated_columns_but_no_nan():
    rows, cols = linear_sum_assignment([[np.inf, 3], [np.inf, 1]], cost_limit=5)
    assert (rows.tolist(), cols.tolist()) == ([1], [1])
    for cost, limit, message in (
        ([[np.nan]], 1, "invalid numeric entries"),
        ([[1]], np.nan, "cost_limit must be finite"),
    ):
        with pytest.raises(ValueError, match=message):
            linear_sum_assignment(cost, cost_limit=limit)


def test_large_integers_are_not_rounded():
    assert linear_sum_assignment(np.array([[1, 0], [0, 1]]) + 2**60)[1].tolist() == [1, 0]


def test_the_size_limit_comes_before_any_copy():
    for cost in np.broadcast_to(1, (10**6, 10**6)), torch.ones((), dtype=torch.half).expand(10**6, 10**6):
        with pytest.raises(ValueError, match="the limit is 16,777,216"):
            linear_sum_assignment(cost)
