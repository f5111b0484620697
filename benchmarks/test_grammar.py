"""The layer translated from r-G_L3 beside `G2N2Layer`, forward and backward: `pytest benchmarks/test_grammar.py`."""

import pytest
import torch

from g2n2_ext import PairLayout
from g2n2_ext.bench.measure import relative_error, synchronize
from g2n2_ext.bench.workloads import WORKLOADS
from g2n2_ext.grammar import GrammarLayer, load_grammar, reduce_grammar
from g2n2_ext.nn import G2N2Layer


@pytest.mark.parametrize("contender", ["G2N2Layer", "GrammarLayer"])
@pytest.mark.parametrize("name", ["qm9", "mutag"])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_translated_layer(benchmark, device, name, contender):
    torch.manual_seed(0)
    workload, layout = WORKLOADS[name], PairLayout.from_sizes(WORKLOADS[name].sizes, device)
    nodes, width = workload.node_width, workload.pair_width
    original = G2N2Layer(nodes, nodes, width, width).to(device)
    translated = GrammarLayer.from_g2n2(original, reduce_grammar(load_grammar("L3")).grammar)
    x = torch.randn(layout.num_nodes, nodes, device=device, requires_grad=True)
    pairs = torch.randn(layout.num_pairs, width, device=device, requires_grad=True)
    upstream = torch.randn_like(x), torch.randn_like(pairs)
    sources = [x, pairs, *(original if contender == "G2N2Layer" else translated).parameters()]

    def step():
        if contender == "G2N2Layer":
            outputs = original(x, pairs, layout)
        else:
            values = translated({"Vc": x, "M": pairs}, layout)
            outputs = values["Vc"], values["M"]
        torch.autograd.grad(outputs, sources, upstream)
        synchronize(layout.device)
        return outputs

    benchmark.group = f"{name}, {device}"
    outputs = benchmark(step)
    with torch.no_grad():
        assert relative_error(outputs, original(x, pairs, layout)) < 1e-6
