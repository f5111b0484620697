"""Models that go deep or serve as encoders, and the G²N² layer that keeps a signal's amplitude."""

from functools import partial

import networkx as nx
import pytest
import torch
from torch_geometric.data import Batch, Data

from g2n2_ext import PairLayout, pair_transpose, to_pairs
from g2n2_ext.grammar import GrammarModel
from g2n2_ext.nn import G2N2, PPGN, EdgeTransformer, G2N2Layer
from tests.nn.test_models import edges_of, random_graph

models = pytest.mark.parametrize(
    "kind", [G2N2, PPGN, EdgeTransformer, partial(GrammarModel, "g2n2"), partial(GrammarModel, "gnnml1")]
)


def gradient_norm(model, *inputs):
    gradients = torch.autograd.grad(model(*inputs).sum(), model.parameters())
    return torch.cat([gradient.flatten() for gradient in gradients]).norm()


@models
@pytest.mark.parametrize("options", [{"residual": True}, {"residual": True, "norm": "graph"}, {"norm": "layer"}])
def test_padding_and_a_nan_batch_mate_change_nothing(kind, options):
    model, graphs = kind(3, 8, 3, 4, level="node", **options).double(), [random_graph(n) for n in (5, 1, 4)]
    graphs[-1].x[:] = torch.nan
    data, layout = Batch.from_data_list(graphs), PairLayout.with_capacity(4, 12, 60, 6).refill_([5, 1, 4])
    padded = model(torch.cat([data.x, torch.full((2, 3), torch.nan)]), data.edge_index, layout=layout)
    torch.testing.assert_close(padded[:6], torch.cat([model(graph) for graph in graphs[:2]]))
    assert not padded[10:].any()


@models
def test_a_residual_layer_of_no_weight_passes_its_input_on(kind):
    model, layout = kind(0, 8, 3, 4, residual=True), PairLayout.from_sizes([5])
    for join in model.joins[2]:
        torch.nn.init.zeros_(join.weight)
    _, first, second, third = model.states(None, to_pairs(edges_of(nx.path_graph(5)), layout), layout)
    torch.testing.assert_close(third, second, rtol=0, atol=0)
    assert any(not torch.equal(a, b) for a, b in zip(first, second, strict=True) if a is not None)


@pytest.mark.parametrize("kind", [G2N2, PPGN])
def test_a_residual_models_first_gradient_hardly_grows_with_depth(kind):
    inputs = 10 * torch.rand(60, 3), edges_of(nx.path_graph(60))
    shallow, deep = (gradient_norm(kind(3, 16, layers, 1, residual=True), *inputs) for layers in (3, 12))
    assert deep < 10 * shallow


@pytest.mark.parametrize("options", [{"residual": True}, {"norm": "layer"}, {"norm": "graph"}])
def test_a_norm_keeps_a_deep_ppgn_finite_on_raw_features(options):
    inputs = torch.tensor([[6.0, 120, 1500]]).repeat(60, 1), edges_of(nx.path_graph(60))
    assert not gradient_norm(PPGN(3, 16, 10, 1), *inputs).isfinite()
    assert gradient_norm(PPGN(3, 16, 10, 1, **options), *inputs) < 1e5


@pytest.mark.parametrize("kind", [G2N2, PPGN])
@pytest.mark.parametrize("norm", ["none", "layer", "graph"])
def test_a_residual_model_runs_under_autocast(kind, norm, device):
    model, data = kind(3, 8, 3, 4, residual=True, norm=norm).to(device), random_graph(6).to(device)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        lowered = model(data)
    lowered.sum().backward()
    assert (lowered - model(data)).norm() < 0.1 * model(data).norm()


def labelled_batch():
    graphs = [random_graph(n) for n in (5, 3)]
    return Batch.from_data_list(
        [Data(torch.randint(3, (g.num_nodes, 2)), g.edge_index, g.edge_index.sum(0) % 4) for g in graphs]
    )


@models
def test_labels_are_embedded(kind):
    model, data = kind(6, 8, 2, 4, edge_dim=2, node_kinds=(7, 3), edge_kinds=4), labelled_batch()
    plain = kind(6, 8, 2, 4, edge_dim=2)
    plain.load_state_dict(model.state_dict(), strict=False)
    (first, second), (bonds,) = model.node_embedding.columns, model.edge_embedding.columns
    x = (first(data.x[:, 0]) + second(data.x[:, 1])) / 2**0.5
    torch.testing.assert_close(model(data), plain(x, data.edge_index, bonds(data.edge_attr), data.batch))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.full((8, 2), 3)}, ValueError, "^x has the label 3 in column 1, but node_kinds allows 0 to 2"),
        ({"x": torch.ones(8, 2)}, TypeError, "^x must hold integers"),
        ({"x": torch.ones(8).long()}, ValueError, "^x has 1 columns, but node_kinds has 2"),
        ({"x": torch.ones(7, 2).long()}, ValueError, r"^x must have shape \[8,"),
        ({"edge_attr": None}, ValueError, "^edge_attr is missing"),
    ],
)
def test_bad_labels_are_named(change, error, message):
    with pytest.raises(error, match=message):
        G2N2(6, 8, 2, 4, edge_dim=2, node_kinds=(7, 3), edge_kinds=4)(labelled_batch().update(change))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "batch"}, "^norm must be one of"),
        ({"symmetric": True}, "needs the level"),
        ({"edge_kinds": 4}, "needs edge_dim"),
        ({"node_kinds": (3, 0)}, "^node_kinds must be a positive"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        G2N2(3, 8, 2, 4, **options)


@pytest.mark.parametrize(("level", "rows"), [("graph", 1), ("node", 5), ("pair", 25)])
def test_without_out_channels_a_model_gives_embeddings(level, rows):
    model = G2N2(3, 8, 2, None, level=level)
    assert model(random_graph(5)).shape == (rows, 8) and not len(model.head)


@pytest.mark.parametrize("kind", [G2N2, PPGN])
def test_symmetric_outputs_are_the_mean_of_both_orders(kind):
    x, edges, layout = torch.randn(4, 3), torch.tensor([[0, 1, 1], [1, 0, 3]]), PairLayout.from_sizes([4])
    plain = kind(3, 8, 2, 4, level="pair", directed=True)
    expected = (plain(x, edges) + pair_transpose(plain(x, edges), layout)) / 2
    for level, rows in (("pair", slice(None)), ("edge", layout.edge_rows(edges))):
        model = kind(3, 8, 2, 4, level=level, directed=True, symmetric=True)
        model.load_state_dict(plain.state_dict())
        torch.testing.assert_close(model(x, edges), expected[rows])


def test_the_options_compile_as_one_graph():
    torch.compiler.reset()
    options = {"node_kinds": (7, 3), "edge_kinds": 4, "residual": True, "norm": "graph", "keep_amplitude": True}
    model, data = G2N2(6, 8, 2, None, 2, "edge", symmetric=True, **options), labelled_batch()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(data.x, data.edge_index, data.edge_attr, data.batch), model(data))


def test_the_fused_layer_that_keeps_amplitude_equals_its_submodules():
    layer, layout = G2N2Layer(2, 3, 4, 5, keep_amplitude=True).double(), PairLayout.from_sizes([4, 3])
    inputs = torch.randn(7, 2).double(), torch.randn(25, 4).double(), layout

    def results():
        x, pairs = layer(*inputs)
        return x, pairs, torch.autograd.grad(x.sin().sum(), [p for p in layer.parameters() if p.requires_grad])

    assert layer._fused_weights() is not None
    fused = results()
    layer.L1.register_forward_hook(lambda *arguments: None)
    torch.testing.assert_close(fused, results(), rtol=1e-9, atol=1e-9)


def test_keeping_amplitude_without_a_lift_makes_a_local_and_nearly_linear_filter():
    layer, layout = G2N2Layer(2, 3, 2, 4, keep_amplitude=True, lift=False).double(), PairLayout.from_sizes([6])
    layer.reset_parameters()
    x, pairs = 1e-4 * torch.randn(6, 2).double(), to_pairs(edges_of(nx.path_graph(6)), layout).double()
    (once, filters), (twice, same) = layer(x, pairs, layout), layer(2 * x, pairs, layout)
    assert torch.equal(filters, same) and not filters.view(6, 6, 4)[0, 3:].any()
    assert (twice - 2 * once).norm() < 0.01 * twice.norm()
    assert not layer.L5.weight.requires_grad and not layer.mlp_edge[1].bias.requires_grad
