"""The drop-ins on `[B, n, n, C]` against dense layers with the published names and calls, written from the formulas."""

import pytest
import torch
from torch import nn

from g2n2_ext import dropin

NODES = torch.arange(6) < torch.tensor([5, 0, 2, 4])[:, None]
PAIRS = NODES[:, :, None] & NODES[:, None]
TRIPLES = ~(PAIRS[:, :, :, None] & PAIRS[:, None])


class EdgeAttention(nn.Module):
    def __init__(self, embed_dim, num_heads, dropout):
        super().__init__()
        self.num_heads, self.d_k = num_heads, embed_dim // num_heads
        self.linears = nn.ModuleList(nn.Linear(embed_dim, embed_dim, bias=False) for _ in range(5))
        self.dropout = nn.Dropout(dropout)

    def forward(self, query, key, value, mask=None):
        inputs = query, key, value, value
        q, k, left, right = (self.linears[m](x).unflatten(3, (self.num_heads, -1)) for m, x in enumerate(inputs))
        scores = torch.einsum("bilhd,bljhd->biljh", q, k) / self.d_k**0.5
        weights = self.dropout((scores if mask is None else scores.masked_fill(mask[..., None], -1e9)).softmax(2))
        return self.linears[4](torch.einsum("biljh,bilhd,bljhd->bijhd", weights, left, right).flatten(3))


class Triangle(nn.Module):
    def __init__(self, dim, formula):
        super().__init__()
        self.formula, self.norm_in, self.norm_out = formula, nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.p_in, self.g_in, self.p_out, self.g_out = (nn.Linear(dim, k * dim, bias=False) for k in (2, 2, 1, 1))

    def forward(self, x, mask, use_kernels=False):
        z = self.norm_in(x)
        a, b = (self.p_in(z) * self.g_in(z).sigmoid() * mask[..., None]).chunk(2, 3)
        return self.p_out(self.norm_out(torch.einsum(self.formula, a, b))) * self.g_out(z).sigmoid()


OUTGOING, INCOMING = "bikc,bjkc->bijc", "bkic,bkjc->bijc"
# The published layer, its drop-in, and a call. The published attention leaves an average of anything in the padding.
CASES = {
    "attention": (
        lambda: EdgeAttention(6, 2, 0.2),
        lambda: dropin.EdgeAttention(6, 2, 0.2),
        lambda layer, x: layer(x, x.sin(), x.cos(), TRIPLES) * PAIRS[..., None],
    ),
    "attention-unmasked": (
        lambda: EdgeAttention(6, 3, 0.0),
        lambda: dropin.EdgeAttention(6, 3, 0.0),
        lambda layer, x: layer(x, x, x),
    ),
    "outgoing": (
        lambda: Triangle(6, OUTGOING),
        lambda: dropin.TriangleMultiplicationOutgoing(6),
        lambda layer, x: layer(x, PAIRS.double(), use_kernels=False),
    ),
    "incoming": (
        lambda: Triangle(6, INCOMING),
        lambda: dropin.TriangleMultiplicationIncoming(6),
        lambda layer, x: layer(x, PAIRS),
    ),
    "incoming-full": (
        lambda: Triangle(6, INCOMING),
        lambda: dropin.TriangleMultiplicationIncoming(6),
        lambda layer, x: layer(x, torch.ones(4, 6, 6)),
    ),
}


def randomised(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    return layer.double().eval()


def assert_same(ours, theirs, call):
    dense, results = torch.randn(4, 6, 6, 6, dtype=torch.float64, requires_grad=True), []
    for layer in ours, theirs:
        out, leaves = call(layer, dense), map(layer.get_parameter, theirs.state_dict())
        results.append([out, *torch.autograd.grad(out.sin().sum(), [dense, *leaves])])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("published", "drop_in", "call"), CASES.values(), ids=CASES)
def test_a_drop_in_takes_the_state_dict_and_gives_the_numbers(published, drop_in, call):
    theirs, ours = randomised(published()), drop_in().double().eval()
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours, theirs, call)


@pytest.mark.parametrize(("published", "drop_in", "call"), CASES.values(), ids=CASES)
def test_patch_finds_the_drop_in_and_keeps_the_numbers(published, drop_in, call):
    model = nn.Sequential(theirs := randomised(published()))
    assert dropin.patch(model, verbose=False) == {"0": type(drop_in()).__name__}
    assert getattr(model[0], "dropout", None) == getattr(drop_in(), "dropout", None)
    assert_same(model[0], theirs, call)


def test_patch_keeps_the_eps_of_a_triangle_module():
    published, _, call = CASES["outgoing"]
    model = nn.Sequential(theirs := randomised(published()))
    theirs.norm_out.eps = 1e-3
    dropin.patch(model, verbose=False)
    assert_same(model[0], theirs, call)


def test_attention_drops_out_only_in_training():
    layer, x = dropin.EdgeAttention(6, 2, 0.5), torch.randn(1, 5, 5, 6)
    assert not torch.equal(layer(x, x, x), layer(x, x, x))
    assert torch.equal(layer.eval()(x, x, x), layer(x, x, x))


def test_a_new_triangle_module_adds_nothing_yet():
    assert not dropin.TriangleMultiplicationOutgoing(6)(torch.randn(4, 6, 6, 6), PAIRS).any()


def test_masks_and_shapes_of_other_forms_are_refused():
    attention, triangle = dropin.EdgeAttention(6, 2, 0.0), dropin.TriangleMultiplicationOutgoing(6)
    x, sparse = torch.randn(4, 6, 6, 6), TRIPLES.clone()
    sparse[0, 0, 1, 2] = True
    for mask in ~TRIPLES, sparse, TRIPLES.flip(1, 2, 3):
        with pytest.raises(ValueError, match="exactly the triples that touch padding"):
            attention(x, x, x, mask)
    with pytest.raises(ValueError, match=r"mask must be boolean and of shape \[4, 6, 6, 6\]"):
        attention(x, x, x, PAIRS)
    with pytest.raises(ValueError, match="key must have the shape of query"):
        attention(x, x[:2], x)
    with pytest.raises(ValueError, match="all pairs of its first nodes"):
        triangle(x, PAIRS.triu())
    with pytest.raises(ValueError, match=r"x must have shape \[B, n, n, 6\]"):
        triangle(torch.randn(4, 6, 5, 5), PAIRS)
