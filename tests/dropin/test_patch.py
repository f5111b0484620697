import copy

import pytest
import torch
from torch import nn

from g2n2_ext import PairLayout, dropin
from tests.dropin import published
from tests.dropin.test_dense import INCOMING, OUTGOING, EdgeAttention, Triangle

SIZES = [5, 2, 4]
NODES = torch.arange(6) < torch.tensor(SIZES)[:, None]
PAIRS = NODES[:, :, None] & NODES[:, None]


def run_ppgn(layers, dense):
    return layers(dense.permute(0, 3, 1, 2) * PAIRS[:, None])


def run_g2n2(layers, dense):
    layout = PairLayout.from_sizes(SIZES)
    x, pairs, ends = dense[:, 0][NODES], dense[PAIRS], layout.pair_nodes()
    for layer in layers:
        x, pairs = layer(x, torch.cat([ends[:1], ends]), None, pairs, None, None, layout.sizes)
    return torch.cat([x.flatten(), pairs.flatten()])


def run_attention(layers, dense):
    for layer in layers:
        dense = dense + layer(dense, dense, dense, ~(PAIRS[:, :, :, None] & PAIRS[:, None]))
    return dense[PAIRS]


def run_triangles(layers, dense):
    for layer in layers:
        dense = dense + layer(dense, PAIRS.double(), use_kernels=False)
    return dense


class FastEdgeAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.num_heads, self.d_k, self.dropout = heads, width // heads, nn.Dropout(0)
        self.qlin, self.klin, self.v1lin, self.v2lin, self.olin = (nn.Linear(width, width, False) for _ in range(5))

    linears = property(lambda self: [self.qlin, self.klin, self.v1lin, self.v2lin, self.olin])
    forward = EdgeAttention.forward


def with_eps(triangle):
    triangle.norm_out.eps = 1e-3
    return triangle


SHAPES = {
    "attention": (lambda: [EdgeAttention(8, 2, 0.2), FastEdgeAttention(8, 4)], run_attention),
    "triangles": (lambda: [Triangle(8, OUTGOING), with_eps(Triangle(8, INCOMING))], run_triangles),
    "ppgn": (lambda: [published.RegularBlock(8, 5), published.RegularBlock(5, 3, depth=3)], run_ppgn),
    "g2n2": (lambda: [published.G2N2Layer(8, 5, 8, 7), published.G2N2Layer(5, 3, 7, 2, eps=1e-3)], run_g2n2),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_patched_model_keeps_its_parameters_and_its_numbers(shape, capsys):
    build, run = SHAPES[shape]
    model = nn.ModuleDict({"blocks": nn.Sequential(*build())}).double().eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    original, parameters, seed = copy.deepcopy(model), dict(model.named_parameters()), torch.get_rng_state()

    assert list(dropin.patch(model)) == ["blocks.0", "blocks.1"]
    assert "blocks.0, blocks.1" in capsys.readouterr().err
    assert torch.equal(torch.get_rng_state(), seed)
    assert all(type(layer).__module__.startswith("g2n2_ext.dropin") and not layer.training for layer in model.blocks)
    assert model.state_dict().keys() == parameters.keys()
    assert all(model.get_parameter(name) is parameter for name, parameter in parameters.items())

    dense, results = torch.randn(3, 6, 6, 8, dtype=torch.float64, requires_grad=True), []
    for each in (model, original):
        out = run(each.blocks, dense)
        results.append([out, *torch.autograd.grad(out.sin().sum(), [dense, *map(each.get_parameter, parameters)])])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def test_zero_weights_do_not_hide_a_triangles_direction_and_dropout_is_kept():
    model = nn.Sequential(Triangle(8, INCOMING), Triangle(8, OUTGOING), EdgeAttention(8, 2, 0.25))
    nn.init.zeros_(model[0].p_out.weight)
    kinds = ["TriangleMultiplicationIncoming", "TriangleMultiplicationOutgoing", "EdgeAttention"]
    assert list(dropin.patch(model).values()) == kinds
    assert model[2].dropout == 0.25 and model[2].training and not model[0].p_out.weight.any()


def test_a_shared_layer_stays_shared_and_keeps_its_attributes():
    block = published.RegularBlock(4, 4).requires_grad_(False)
    model = nn.Sequential(block, nn.ReLU(), block)
    assert dropin.patch(model, verbose=False) == {"0": "RegularBlock", "2": "RegularBlock"}
    assert model[0] is model[2] and model[0].out_features == 4
    assert not any(parameter.requires_grad for parameter in model.parameters())


class ScaledBlock(published.RegularBlock):
    def product(self, dense):
        return super().product(dense) / dense.shape[2]


class MaskedBlock(published.RegularBlock):
    def forward(self, dense, mask):
        return super().forward(dense) * mask


def with_another_parameter():
    block = published.RegularBlock(4, 4)
    block.gain = nn.Parameter(torch.ones(1))
    return block


def hooked():
    block = published.RegularBlock(4, 4)
    block.mlp1.register_forward_hook(lambda *arguments: None)
    return block


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: ScaledBlock(4, 4), "computes something else"),
        (lambda: MaskedBlock(4, 4), "other parameters or arguments.*mask"),
        (with_another_parameter, "other parameters or arguments.*gain"),
        (hooked, "hooks"),
    ],
)
def test_a_fork_with_the_published_names_is_left(build, cause):
    model = nn.Sequential(fork := build(), published.RegularBlock(4, 4))
    with pytest.warns(UserWarning, match=f"0 looks like PPGN's RegularBlock, but .*{cause}"):
        assert list(dropin.patch(model)) == ["1"]
    with pytest.raises(ValueError, match=f"no layer to swap.*{cause}"):
        dropin.patch(model)
    assert model[0] is fork


def test_nothing_to_swap_is_an_error():
    with pytest.raises(ValueError, match="no layer to swap in Linear: it knows .*RegularBlock"):
        dropin.patch(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="wrap it"):
        dropin.patch(published.RegularBlock(2, 2))
