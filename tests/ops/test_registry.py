"""Eager calls skip the dispatcher. What it would have noticed must still be noticed."""

import pytest
import torch

from g2n2_ext import PairLayout, pair_matmul

LAYOUT = PairLayout.from_sizes([2, 3])


def test_lazily_negated_and_lazily_zero_tensors_keep_their_values():
    a, b = torch.randn(2, 13, 4)
    assert torch.equal(pair_matmul(torch._neg_view(a), b, LAYOUT), pair_matmul(-a, b, LAYOUT))
    assert not pair_matmul(torch._efficientzerotensor(13, 4), b, LAYOUT).any()


def test_a_refill_before_the_backward_pass_is_refused():
    layout = PairLayout.with_capacity(graphs=2, nodes=5, pairs=13, max_size=3).refill_([2, 3])
    a = torch.randn(13, 4, requires_grad=True)
    out = pair_matmul(a, a, layout)
    layout.refill_([3, 2])
    with pytest.raises(RuntimeError, match="refilled between"):
        out.sum().backward()


def test_batched_upstream_gradients():
    a, seeds = torch.randn(13, 4, requires_grad=True), torch.randn(3, 13, 4)
    out = pair_matmul(a, a, LAYOUT)
    each = [torch.autograd.grad(out, a, seed, retain_graph=True)[0] for seed in seeds]
    assert torch.equal(torch.autograd.grad(out, a, seeds, is_grads_batched=True)[0], torch.stack(each))


def test_a_profile_names_the_op():
    with torch.autograd.profiler.profile() as profile:
        pair_matmul(torch.ones(13, 1), torch.ones(13, 1), LAYOUT)
    assert "g2n2_ext::pair_matmul" in {event.name for event in profile.function_events}
