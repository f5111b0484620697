import pytest
import torch

from g2n2_ext import PairLayout, pair_matmul
from g2n2_ext.backends import buffers
from g2n2_ext.backends.buffers import SMALLEST, new_result

LIKE = torch.zeros(1)


@pytest.fixture(autouse=True)
def idle(monkeypatch):
    monkeypatch.setattr(buffers, "_idle", {})
    return buffers._idle


def test_memory_is_reused_only_once_nothing_refers_to_it():
    first = new_result(LIKE, SMALLEST, 2)
    start, holders = first.data_ptr(), [first[5:], first.numpy(), first.untyped_storage(), first.detach()]
    del first
    while holders:
        assert new_result(LIKE, SMALLEST, 2).data_ptr() != start
        holders.pop()
    assert new_result(LIKE, SMALLEST + 9, 2).data_ptr() == start


def test_a_result_is_an_ordinary_tensor_that_holds_nothing_of_earlier_ones():
    layout = PairLayout.from_sizes([200])
    a = torch.randn(layout.num_pairs, 4, requires_grad=True)
    out = pair_matmul(a, a, layout)
    assert out.nbytes >= SMALLEST and out.untyped_storage().nbytes() == out.nbytes
    (expected,) = torch.autograd.grad(pair_matmul(a, a, layout).relu().sum(), a)
    assert torch.equal(torch.autograd.grad(out.relu_().sum(), a)[0], expected)


def test_idle_memory_is_bounded_in_size_and_in_age(idle, monkeypatch):
    monkeypatch.setattr(buffers, "MOST_IDLE", 20 * SMALLEST)
    results = [new_result(LIKE, SMALLEST) for _ in range(10)]
    results.clear()
    assert 15 * SMALLEST < sum(block.size for block in idle.values()) <= 20 * SMALLEST
    for _ in range(buffers.LONGEST_WAIT + 1):
        new_result(LIKE, SMALLEST // 4)
    assert len(idle) == 1
