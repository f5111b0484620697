"""Each back end's whole layers against the reference's, and the reference wherever a back end may call it."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from g2n2_ext import PairLayout
from g2n2_ext.backends import instruction_set, load, reference
from g2n2_ext.backends.contract import G2N2Weights, PPGNWeights
from g2n2_ext.precision import cast

LAYOUTS = {
    "ragged": PairLayout.from_sizes([3, 0, 1, 6]),
    "padded": PairLayout.with_capacity(5, 13, 70, 7).refill_([3, 0, 1, 6]),
    "no-nodes": PairLayout.from_sizes([0, 0]),
    "no-graphs": PairLayout.from_sizes([]),
}


def every_pass(kernels, layout, dtype=torch.float64):
    """The results of each forward and backward pass, on seeded inputs."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shapes):
        return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]

    nodes, rows = layout.num_nodes, layout.num_pairs
    x, pairs, grad_x, grad = draw((nodes, 2), (rows, 3), (nodes, 6), (rows, 5))
    w = G2N2Weights(*draw((7, 13), 7, 7, (5, 7), *[(3, 3)] * 4, (4, 2), (5, 2, 2), (9, 2), 9, 9, (6, 9)))
    p = PPGNWeights(*draw(*[(5, 3, 1, 1), 5, (5, 5, 1, 1), 5] * 2, (5, 8, 1, 1), 5))

    new_x, new_pairs, saved = kernels.g2n2_layer(x, pairs, w, layout, True)
    assert saved.shape == (kernels.g2n2_layer_saved_size(x, pairs, w, layout),)
    found = [new_x, new_pairs]
    for grads in ((grad_x, grad), (None, grad), (grad_x, None)):
        found.append(kernels.g2n2_layer_backward(*grads, x, pairs, w, new_pairs, saved, layout))
    out, saved = kernels.ppgn_layer(pairs, p, layout, True)
    assert saved.shape == (kernels.ppgn_layer_saved_size(pairs, p, layout),)
    found += [out, kernels.ppgn_layer_backward(grad, pairs, p, saved, layout)]
    out, saved = kernels.update(pairs, x, w.on_pairs, layout, True, True)
    assert saved.shape == (kernels.update_saved_size(pairs, x, w.on_pairs, layout),)
    found += [out, kernels.update_backward(grad, pairs, x, w.on_pairs, saved, layout, True)]
    out = kernels.linear(pairs, grad, p.skip_weight, p.skip_bias, layout, True)
    found += [out, kernels.linear_backward(grad, pairs, grad, p.skip_weight, out, layout)]
    found += [kernels.aggregate(grad, x, w.mixing, layout), kernels.aggregate_backward(x, grad, x, w.mixing, layout)]
    pooled = kernels.pool(pairs, layout, True, "max")
    found += [pooled, kernels.pool_backward(grad_x, pairs, pooled, layout, True, "max")]

    *inferred, nothing = kernels.g2n2_layer(x, pairs, w, layout, False)
    ppgn_inferred, ppgn_nothing = kernels.ppgn_layer(pairs, p, layout, False)
    assert nothing.shape == ppgn_nothing.shape == (0,)
    return tree_leaves([found, inferred, ppgn_inferred])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_cpu_kernels_agree_with_the_reference(layout):
    torch.testing.assert_close(every_pass(load(instruction_set()), layout), every_pass(reference, layout))


def inside_an_op(function):
    found = []

    @torch.library.custom_op("g2n2_ext_tests::call", mutates_args=())
    def call(tensor: torch.Tensor) -> torch.Tensor:
        found.append(function())
        return tensor.clone()

    call(torch.ones(1, requires_grad=True))
    return found[0]


def inside_a_checkpoint(function):
    found = []

    def block(tensor):
        found.append(None if found else function())  # only the first time, as a back end checks a new plan
        return tensor.sin()

    checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    return found[0]


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("where", [lambda function: function(), inside_an_op])
def test_the_reference_ignores_the_callers_modes(mode, where):
    expected = every_pass(reference, LAYOUTS["padded"], torch.float32)
    with mode():
        found = where(lambda: every_pass(reference, LAYOUTS["padded"], torch.float32))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_reference_hides_its_graph_from_checkpointing():
    found = inside_a_checkpoint(lambda: every_pass(reference, LAYOUTS["ragged"]))
    torch.testing.assert_close(found, every_pass(reference, LAYOUTS["ragged"]), rtol=0, atol=0)


def test_the_reference_takes_float32_weights_with_half_features():
    layout = LAYOUTS["ragged"]
    pairs = torch.randn(layout.num_pairs, 2).bfloat16()
    weights = PPGNWeights(*map(torch.randn, [*[(2, 2), (2,)] * 4, (2, 4), (2,)]))
    out, saved = reference.ppgn_layer(pairs, weights, layout, True)
    assert torch.equal(out, reference.ppgn_layer(pairs, cast(weights, torch.bfloat16), layout, True)[0])
    grad_pairs, grad_weights = reference.ppgn_layer_backward(out, pairs, weights, saved, layout)
    assert grad_pairs.dtype == torch.bfloat16 and {grad.dtype for grad in grad_weights} == {torch.float32}
