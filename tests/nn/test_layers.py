"""The layers against what the authors' code computes."""

from pathlib import Path

import numpy as np
import pytest
import torch

from g2n2_ext import PairLayout
from g2n2_ext.nn import G2N2Layer, PPGNLayer
from tests.targets import assert_matches, assert_within_tolerance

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
