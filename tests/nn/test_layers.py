"""The layers against what the authors' code computes."""

import copy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from g2n2_ext import PairLayout, use_backend
from g2n2_ext.native import INSTRUCTION_SETS
from g2n2_ext.nn import G2N2Layer, PPGNLayer
from tests.targets import assert_matches, assert_within_tolerance, outputs_and_gradients

CASES = ["g2n2_layer_a", "g2n2_layer_b", "ppgn_block"]


def load(name):
    with np.load(Path(__file__).parents[1] / "cases" / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(arrays[key]) for key in arrays}


def run_published_case(case, device, dtype):
    """Outputs and gradients under the names that the case gives them."""
    given = {key: value.to(device, dtype) for key, value in case.items() if value.is_floating_point()}
    state = {key.removeprefix("param/"): value for key, value in given.items() if key.startswith("param/")}
    inputs = {key: value.clone().requires_grad_() for key, value in given.items() if key.startswith("in/")}
    if "sizes" in case:
        layer, layout = G2N2Layer.from_published(state), PairLayout.from_sizes(case["sizes"], device)
        found = dict(zip(("out/x", "out/pairs"), layer(inputs["in/x"], inputs["in/pairs"], layout), strict=True))
    else:
        layer, layout = PPGNLayer.from_published(state), PairLayout.from_sizes([6] * 3, device)
        found = {"out/dense": layout.to_dense(layer(layout.from_dense(inputs["in/dense"]), layout))}
    torch.autograd.backward(list(found.values()), [given[f"grad/{key}"] for key in found])
    found |= {f"grad/{key}": value.grad for key, value in inputs.items()}
    found |= {f"grad/param/{key}": value.grad for key, value in layer.named_parameters()}
    assert set(found) == {key for key in case if key.startswith(("out/", "grad/in/", "grad/param/"))}
    return {key: value.detach().cpu() for key, value in found.items()}


@pytest.mark.parametrize("name", CASES)
def test_published_case_in_float64(name, device):
    case = load(name)
    for key, value in run_published_case(case, device, torch.float64).items():
        torch.testing.assert_close(value, case[key], rtol=0, atol=1e-9, msg=key)


@pytest.mark.parametrize("name", CASES)
def test_published_case(name, target):
    """The test above holds the float64 result to the authors'."""
    case = load(name)
    keys = [key for key in case if key.startswith(("in/", "param/", "grad/out/"))]

    def run(tensors):
        given = case | dict(zip(keys, tensors, strict=True))
        return list(run_published_case(given, target.device, tensors[0].dtype).values())

    inputs = [case[key].to(target.dtype) for key in keys]
    assert_within_tolerance(run(inputs), run, run, inputs)


def test_relabelling_nodes_permutes_the_result(target):
    layer, layout, order = G2N2Layer(3, 4, 5, 6), target.layout([7]), torch.randperm(7)
    back = order.argsort()

    def permute(pairs, nodes):
        return pairs.view(7, 7, -1)[nodes][:, nodes].flatten(0, 1)

    def relabelled(x, pairs):
        x, pairs = layer.to(x)(x[order], permute(pairs, order), layout)
        return x[back], permute(pairs, back)

    assert_matches(
        relabelled, lambda x, pairs: layer.to(x)(x, pairs, layout), [target.randn(7, 3), target.randn(49, 5)]
    )


@pytest.mark.parametrize("used", [0, 1], ids=["x", "pairs"])
def test_one_output_alone(used, target):
    layer, layout = G2N2Layer(3, 4, 5, 6), target.layout([4, 2])

    def one_output(x, pairs):
        return layer.to(x)(x, pairs, layout)[used]

    assert_matches(one_output, one_output, [target.randn(6, 3), target.randn(20, 5)])


def test_bad_input_is_named():
    layout = PairLayout.from_sizes([2])
    with pytest.raises(ValueError, match="^pairs must have 5 channels, not 4"):
        G2N2Layer(3, 4, 5, 6)(torch.ones(2, 3), torch.ones(4, 4), layout)
    with pytest.raises(TypeError, match="is torch.float32, but x is torch.float64"):
        G2N2Layer(3, 4, 5, 6)(torch.ones(2, 3).double(), torch.ones(4, 5).double(), layout)
    with pytest.raises(ValueError, match="^pair_in must be a positive integer"):
        PPGNLayer(0, 4)
    with pytest.raises(ValueError, match="lacks L5.weight"):
        G2N2Layer.from_published(PPGNLayer(2, 2).state_dict())


@pytest.mark.parametrize("way", ["direct", "dispatcher", "second derivative", "batched"])
def test_the_node_side_gets_no_gradient_from_the_pairs_alone(way, target):
    layer, layout = G2N2Layer(3, 4, 5, 6).to(target.device, target.dtype), target.layout([3, 2])
    with torch.autograd.profiler.profile(enabled=way == "dispatcher"):
        pairs = layer(target.randn(5, 3), target.randn(13, 5), layout)[1]
        seed = torch.ones_like(pairs)[None] if way == "batched" else torch.ones_like(pairs)
        options = {"create_graph": way == "second derivative", "is_grads_batched": way == "batched"}
        grads = torch.autograd.grad(pairs, list(layer.parameters()), seed, allow_unused=True, **options)
    for (name, _), grad in zip(layer.named_parameters(), grads, strict=True):
        assert (grad is None) == name.startswith(("mlp_node", "agg")), name


@pytest.mark.parametrize("backend", ["reference", *INSTRUCTION_SETS])
@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("size", [1e9, 1e12, 1e17])
def test_huge_inputs_give_the_right_values(size, hooked, backend):
    """The squares in LayerNorm overflow float32. One graph stays small, to share vectors with the huge ones."""
    layer, layout = G2N2Layer(3, 4, 5, 6), PairLayout.from_sizes([4, 2, 3])
    if hooked:
        layer.L1.register_forward_hook(lambda *_: None)
    x, pairs = torch.randn(9, 3), torch.randn(29, 5) * size
    pairs[16:20] /= size
    with use_backend(backend):
        found = outputs_and_gradients(partial(layer, layout=layout), [x, pairs])
    exact = outputs_and_gradients(partial(layer.double(), layout=layout), [x.double(), pairs.double()])
    for ours, right in zip(found, exact, strict=True):
        assert ((ours - right).norm(dim=1) <= 1e-3 * right.norm(dim=1)).all()


def test_huge_inputs_in_float64():
    layer, layout, x = G2N2Layer(3, 4, 5, 6).double(), PairLayout.from_sizes([3]), torch.randn(3, 3).double()
    pairs = torch.randn(9, 5).double()
    for backend in ("reference", *INSTRUCTION_SETS):
        with use_backend(backend):  # the quadratic terms outweigh the rest at either size
            torch.testing.assert_close(layer(x, pairs * 1e100, layout), layer(x, pairs * 1e20, layout))


def test_a_grouped_convolution_takes_effect():
    layer, layout, pairs = PPGNLayer(4, 6), PairLayout.from_sizes([3, 2]), torch.randn(13, 4)
    for name, conv in list(layer.named_modules()):
        if isinstance(conv, torch.nn.Conv2d):
            grouped, dense = copy.deepcopy(layer), copy.deepcopy(layer)
            grouped.set_submodule(name, new := torch.nn.Conv2d(conv.in_channels, 6, 1, groups=2))
            weight = torch.block_diag(*new.weight.flatten(1).chunk(2))[:, :, None, None]
            dense.get_submodule(name).load_state_dict({"weight": weight, "bias": new.bias})
            torch.testing.assert_close(grouped(pairs, layout), dense(pairs, layout))


@pytest.mark.parametrize("options", [{"kernel_size": 3, "padding": 1}, {"stride": 2}, {"padding": 1}], ids=str)
def test_a_convolution_that_would_mix_pairs_is_refused(options):
    layer = PPGNLayer(4, 4)
    layer.mlp1.convs[1] = torch.nn.Conv2d(4, 4, **{"kernel_size": 1} | options)
    with pytest.raises(ValueError, match="only 1×1 convolutions"):
        layer(torch.ones(4, 4), PairLayout.from_sizes([2]))


def test_submodules_of_other_widths_take_effect():
    layout, x, pairs = PairLayout.from_sizes([3, 2]), torch.randn(5, 3), torch.randn(13, 5)
    layer = G2N2Layer(3, 4, 5, 6)
    narrow = copy.deepcopy(layer)  # its Hadamard term lacks the last of 5 channels
    with torch.no_grad():
        layer.L1.weight[4] = 0
    for name in ("L1", "L2"):
        narrow.get_submodule(name).weight = torch.nn.Parameter(layer.get_submodule(name).weight[:4])
    narrow.mlp_edge[0].weight = torch.nn.Parameter(layer.mlp_edge[0].weight[:, torch.arange(20) != 9])
    torch.testing.assert_close(narrow(x, pairs, layout), layer(x, pairs, layout))
