import networkx as nx
import pytest
import torch
import torch.nn.functional as F
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from g2n2_ext import PairLayout, pair_diag, wl
from g2n2_ext.data.graph_files import read_graphs
from g2n2_ext.grammar import PRESETS, GrammarLayer, GrammarModel, batch_of, load_grammar, reduce_grammar
from g2n2_ext.nn import G2N2
from tests.graph_pairs import HEXAGON, ROOK, SHRIKHANDE, TRIANGLES, shuffled

GRAPHS = [nx.gnp_random_graph(size, 0.6, seed=size) for size in (4, 0, 1, 6)]
GRAMMARS = [
    *PRESETS,
    str(reduce_grammar(load_grammar("L2"), directed=True).grammar),
    "V -> A V / 2 | V (1ᵀ V) | f(V + U) | tr(M) V | A 1; U -> (Vᵀ M)ᵀ | M M U; M -> N | tanh(M) | U Vᵀ; N -> A A | Aᵀ",
]


def pairs_of(graphs, device=None, dtype=torch.float64):
    layout, adjacency = batch_of(graphs, device)
    identity = pair_diag(torch.ones(layout.num_nodes, 1, dtype=dtype, device=device), layout)
    return torch.cat([identity, adjacency[:, None]], 1), layout


def edges_of(graphs, device):
    pairs, layout = pairs_of(graphs, device)
    return layout.pair_nodes()[:, pairs[:, 1] > 0], layout


def embed(model, graphs):
    with torch.no_grad():
        chunks = (graphs[first : first + 1024] for first in range(0, len(graphs), 1024))
        return torch.cat([model.from_pairs(None, *pairs_of(chunk)) for chunk in chunks])


def same(a, b):
    return (a - b).norm(dim=-1) <= 1e-10 * a.norm(dim=-1)


@pytest.mark.parametrize("level", ["graph", "node", "edge", "pair"])
@pytest.mark.parametrize("grammar", GRAMMARS, ids=range(len(GRAMMARS)))
def test_float32_follows_float64_and_every_weight_learns(device, grammar, level):
    edge_index, layout = edges_of(GRAPHS, device)
    model = GrammarModel(grammar, 3, 4, 2, 2, edge_dim=2, level=level, distances=True, directed=True).to(device)
    x, pos = torch.randn(2, layout.num_nodes, 3, device=device)
    attributes = torch.randn(edge_index.shape[1], 2, device=device)
    output = model(x, edge_index, attributes, layout=layout, pos=pos)
    assert output.shape == ({"graph": 4, "node": 11, "edge": len(attributes), "pair": 53}[level], 2)
    output.square().sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.layers.parameters())
    exact = model.double()(x.double(), edge_index, attributes.double(), layout=layout, pos=pos.double())
    assert (output - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize("grammar", GRAMMARS, ids=range(len(GRAMMARS)))
def test_output_ignores_node_order_batch_mates_and_spare_rows(grammar):
    model = GrammarModel(grammar, 0, 4, 2, 3).double()
    together = embed(model, GRAPHS)
    assert same(together, torch.cat([embed(model, [shuffled(graph)]) for graph in GRAPHS])).all()
    pairs, layout = pairs_of(GRAPHS)
    roomy = PairLayout.with_capacity(5, 20, 80, 8).refill_(layout.sizes)
    assert same(together, model.from_pairs(None, F.pad(pairs, (0, 0, 0, 27), value=torch.nan), roomy)[:4]).all()


def test_the_g2n2_preset_is_the_g2n2_model():
    original, translated = G2N2(0, 4, 2, 3).double(), GrammarModel("g2n2", 0, 4, 2, 3).double()
    translated.layers = torch.nn.ModuleList(map(GrammarLayer.from_g2n2, original.layers))
    translated.load_state_dict({k: v for k, v in original.state_dict().items() if "layers" not in k}, strict=False)
    assert torch.equal(embed(translated, GRAPHS), embed(original, GRAPHS))


def test_the_gcn_support_is_that_of_pyg():
    edge_index, layout = edges_of(GRAPHS, None)
    support = GrammarLayer("gcn", 1, 1).fixed_values(pairs_of(GRAPHS)[0][:, 1:], layout)["C"][:, 0]
    edges, weights = gcn_norm(edge_index, num_nodes=layout.num_nodes, dtype=torch.float64)
    torch.testing.assert_close(support, torch.zeros_like(support).index_add(0, layout.edge_rows(edges), weights))


@pytest.mark.parametrize(
    ("preset", "sees_triangles"), [("gcn", False), ("gnnml1", False), ("ppgn", True), ("g2n2", True)]
)
def test_untrained_presets_have_the_power_of_their_grammars(preset, sees_triangles):
    model = GrammarModel(preset, 0, 8, 3, 8).double()
    first = embed(model, [nx.path_graph(4), HEXAGON, SHRIKHANDE])
    assert same(first, embed(model, [nx.star_graph(3), TRIANGLES, ROOK])).tolist() == [False, not sees_triangles, True]


def confused(outputs):
    """The pairs of rows that are the same. Such rows are close in their first channel, so sorting by it finds them."""
    order, found = outputs[:, 0].argsort(), set()
    ordered, reach = outputs[order], 1e-10 * outputs.norm(dim=1).max()
    for shift in range(1, len(outputs)):
        if (ordered[shift:, 0] - ordered[:-shift, 0]).min() > reach:
            break
        for place in same(ordered[shift:], ordered[:-shift]).nonzero()[:, 0]:
            found.add(frozenset((int(order[place]), int(order[place + shift]))))
    return found


def test_untrained_networks_agree_with_wl_on_graph8c_and_sr25(data_folder):
    graphs, regular = (read_graphs(data_folder / "graph6" / name) for name in ("graph8c.g6", "sr251256.g6"))
    g2n2, gnnml1 = (GrammarModel(preset, 0, 8, 4, 8).double() for preset in ("g2n2", "gnnml1"))
    outputs = embed(g2n2, graphs)
    assert same(outputs[::50], embed(g2n2, list(map(shuffled, graphs[::50])))).all()
    assert confused(outputs) == set()
    assert len(confused(embed(g2n2, regular))) == 105
    found = wl.classes(graphs, 1)
    assert sum(found[u] == found[v] for u, v in confused(embed(gnnml1, graphs))) == wl.confused_pairs(found) == 312


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_compile_whole_and_follow_autocast(device, preset):
    model, batch = GrammarModel(preset, 0, 8, 1, 3).to(device), pairs_of(GRAPHS, device, torch.float32)
    expected = model.from_pairs(None, *batch)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model.from_pairs, backend="eager", fullgraph=True)(None, *batch), expected)
    with torch.autocast(device.type, torch.bfloat16):
        output = model.from_pairs(None, *batch)
    assert output.dtype == torch.bfloat16
    assert (output - expected).norm() < 0.05 * expected.norm()
