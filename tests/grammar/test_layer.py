import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from g2n2_ext import PairLayout
from g2n2_ext.grammar import GrammarLayer, MatlangError, load_grammar, parse_grammar, reduce_grammar
from g2n2_ext.nn import G2N2Layer

SIZES = [3, 0, 5, 1]


def inputs(layout, dtype, **widths):
    rows = {key: layout.num_pairs if key in "MN" else layout.num_nodes for key in widths}
    return {
        key: torch.randn(rows[key], widths[key], dtype=dtype, device=layout.device, requires_grad=True)
        for key in widths
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_reduced_l3_is_the_g2n2_layer(device, dtype):
    layout = PairLayout.from_sizes(SIZES, device)
    original = G2N2Layer(7, 4, 3, 6).to(device, dtype)
    translated = GrammarLayer.from_g2n2(original, reduce_grammar(load_grammar("L3")).grammar)
    values = inputs(layout, dtype, Vc=7, M=3)
    result = translated(values, layout)
    ours, theirs = (result["Vc"], result["M"]), original(*values.values(), layout)
    upstream = list(map(torch.randn_like, theirs))
    assert all(map(torch.equal, ours, theirs))
    grads = [torch.autograd.grad(outputs, list(values.values()), upstream) for outputs in (ours, theirs)]
    assert all(map(torch.equal, *grads))


def test_reduced_l3_runs_the_same_ops_as_the_g2n2_layer():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            calls[-1].append(op)
            return op(*arguments, **options or {})

    layout, original, calls = PairLayout.from_sizes(SIZES), G2N2Layer(8, 8, 8, 8), []
    translated = GrammarLayer.from_g2n2(original, "P -> A | P P | diag(u) | P ⊙ P; u -> 1 | P u")
    x, pairs = inputs(layout, torch.float32, Vc=8, M=8).values()
    for run in (lambda: original(x, pairs, layout), lambda: translated({"u": x, "P": pairs}, layout)):
        calls.append([])
        with Recorder():
            run()
    assert calls[0] == calls[1] != []


@pytest.mark.parametrize("name", ["g2n2", "ppgn"])
def test_term_by_term_equals_fused(device, name):
    layout = PairLayout.from_sizes(SIZES, device)
    widths = {"Vc": 5, "M": 3} if name == "g2n2" else {"M": 3}
    fused = GrammarLayer(name, widths, 4).to(device, torch.float64)
    hooked, called = copy.deepcopy(fused), []
    hooked.matrices[0].terms[0].operands[0].map.register_forward_hook(lambda *_: called.append(1))
    values = inputs(layout, torch.float64, **widths)
    torch.testing.assert_close(hooked(values, layout), fused(values, layout))
    assert called == [1]


def test_terms_follow_their_formulas(device):
    grammar = parse_grammar("V -> diag(V) V | Aᵀ V | M 1 | 1; M -> Mᵀ | V Vᵀ | A M | A")
    layer = GrammarLayer(grammar, {"V": 2, "M": 3}, 4, edge_channels=2).to(device, torch.float64)
    layout = PairLayout.from_sizes([5], device)
    values = inputs(layout, torch.float64, V=2, M=3, N=2)
    edges = values.pop("N")
    result = layer(values | layer.fixed_values(edges, layout), layout)

    x, m, a = values["V"], values["M"].view(5, 5, 3), edges.view(5, 5, 2)
    (matrix,), (column,) = layer.matrices, layer.columns
    maps = [module for module in matrix.terms.modules() if isinstance(module, torch.nn.Linear)]
    outer, product = maps[1](x)[:, None] * maps[2](x), torch.einsum("ikc,kjc->ijc", maps[3](a), maps[4](m))
    new = matrix.mlp(torch.cat([m, maps[0](m).transpose(0, 1), outer, product], 2))
    torch.testing.assert_close(result["M"], new.flatten(0, 1))
    left, right = (operand.map(x) for operand in column.terms[0].operands)
    messages = torch.einsum("jic,jd,cde->ie", a, x, column.terms[1].mix.weight)
    sums = new.sum(1) @ column.terms[2].mix.weight[:, 0]
    torch.testing.assert_close(result["V"], column.mlp(torch.cat([x, left * right, messages, sums], 1)))


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ("L3", "the rule S -> S ⊙ S has no translation: S is a scalar; reduce"),
        ("V -> log(A V) | 1", r"the rule V -> log\(A V\) has no translation"),
        ("C = f(A); V -> C V | 1", "the rule V -> C V has no translation"),
    ],
)
def test_a_rule_without_translation_is_named(grammar, message):
    with pytest.raises(MatlangError, match=message):
        GrammarLayer(grammar, 2, 2)


def test_bad_arguments_are_named():
    layout = PairLayout.from_sizes(SIZES)
    with pytest.raises(ValueError, match="a width for each of Vc, M"):
        GrammarLayer("g2n2", {"V": 2}, 2)
    with pytest.raises(ValueError, match="not r-G_L3"):
        GrammarLayer.from_g2n2(G2N2Layer(2, 2, 2, 2), "gnnml1")
    with pytest.raises(ValueError, match="values lacks 'A'"):
        GrammarLayer("gnnml1", 2, 2)(inputs(layout, torch.float32, Vc=2), layout)
    with pytest.raises(ValueError, match="M must have 2 channels"):
        GrammarLayer("g2n2", 2, 2)(inputs(layout, torch.float32, Vc=2, M=3), layout)
