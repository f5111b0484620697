import subprocess
import sys

import networkx as nx
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from g2n2_ext import PairLayout, to_pairs
from g2n2_ext.nn import G2N2, PPGN

models = pytest.mark.parametrize("kind", [G2N2, PPGN])
levels = pytest.mark.parametrize("level", ["graph", "node", "edge", "pair"])


def edges_of(graph):
    return torch.tensor(list(graph.to_directed().edges), dtype=torch.long).view(-1, 2).T


def random_graph(n):
    edges = edges_of(nx.gnp_random_graph(n, 0.5, seed=n))
    return Data(x=torch.randn(n, 3), edge_index=edges, edge_attr=torch.randn(edges.shape[1], 2), pos=torch.randn(n, 3))


def build(kind, **options):
    model = kind(3, 8, 2, 4, edge_dim=2, distances=True, **options)
    for name, parameter in model.named_parameters():  # zero biases would hide padding that leaks
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def apply(model, data):
    return model(data.x, data.edge_index, data.edge_attr, data.batch, pos=data.pos)


@models
@levels
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_a_batch_gives_what_its_graphs_give_alone_even_beside_nan(kind, level, reduce, device):
    model = build(kind, level=level, reduce=reduce).to(device)
    graphs = [random_graph(n).to(device) for n in (5, 1, 3, 8)]
    graphs[-1].x[:] = torch.nan
    alone = torch.cat([apply(model, graph) for graph in graphs[:-1]])
    rows = {"graph": 3, "node": 9, "edge": sum(graph.num_edges for graph in graphs[:-1]), "pair": 35}[level]
    assert alone.shape == (rows, 4)
    torch.testing.assert_close(apply(model, Batch.from_data_list(graphs))[:rows], alone, rtol=1e-4, atol=1e-4)


@models
@levels
def test_every_parameter_and_input_gets_a_gradient(kind, level):
    model, data = build(kind, level=level), random_graph(6)
    inputs = [tensor.requires_grad_() for tensor in (data.x, data.edge_attr, data.pos)]
    apply(model, data).square().sum().backward()
    assert all(tensor.grad.isfinite().all() and tensor.grad.any() for tensor in [*inputs, *model.parameters()])


@models
@levels
def test_a_fixed_capacity_layout_changes_nothing(kind, level):
    model, data = build(kind, level=level).double(), Batch.from_data_list([random_graph(n) for n in (4, 6)])
    data = data.apply(torch.Tensor.double, "x", "edge_attr", "pos")
    exact = apply(model, data)
    layout = PairLayout.with_capacity(2, 13, 60, 7).refill_([4, 6])
    x, pos = (torch.cat([t, t.new_full((3, 3), torch.nan)]) for t in (data.x, data.pos))
    padded = model(x, data.edge_index, data.edge_attr, layout=layout, pos=pos)
    torch.testing.assert_close(padded[: len(exact)], exact)
    assert not padded[len(exact) :].any()
    torch.testing.assert_close(*[torch.autograd.grad(out.sum(), model.parameters()) for out in (padded, exact)])


@models
def test_it_separates_graphs_that_message_passing_confuses(kind):
    model = kind(0, 8, 3, 4).double()
    hexagon, triangles = nx.cycle_graph(6), nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))
    shuffled = nx.relabel_nodes(hexagon, dict(enumerate([3, 0, 4, 2, 5, 1])))
    first, same, other = (model(None, edges_of(graph)) for graph in (hexagon, shuffled, triangles))
    torch.testing.assert_close(first, same, rtol=1e-10, atol=1e-12)
    assert (first - other).abs().max() > 1e-6


@models
def test_direction_is_kept_or_refused(kind):
    outward = torch.tensor([[0, 0], [1, 2]])
    with pytest.raises(ValueError, match="directed=True"):
        kind(0, 8, 2, 4)(None, outward)
    model = kind(0, 8, 2, 4, directed=True).double()
    assert (model(None, outward) - model(None, outward.flip(0))).abs().max() > 1e-6


def test_an_antisymmetric_attribute_reaches_the_output():
    model, edges = G2N2(0, 8, 2, 4, edge_dim=1, level="edge"), torch.tensor([[0, 1], [1, 0]])
    forth, back = model(None, edges, torch.tensor([1.0, -1.0]))
    assert (forth - back).abs().max() > 1e-4


def test_pair_attr_joins_the_pairs():
    model, layout = G2N2(0, 8, 2, 4, pair_dim=2), PairLayout.from_sizes([3, 0])
    edges, extra = torch.tensor([[0, 1], [1, 0]]), torch.randn(9, 2)
    joined = torch.cat([to_pairs(edges, layout), extra], 1)
    assert torch.equal(model(None, edges, layout=layout, pair_attr=extra), model.from_pairs(None, joined, layout))


@models
def test_reset_parameters_draws_every_matrix_again(kind):
    model = build(kind, level="pair")
    before = [parameter.clone() for parameter in model.parameters()]
    model.reset_parameters()
    assert not any(torch.equal(a, b) for a, b in zip(before, model.parameters(), strict=True) if a.dim() > 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(5, 3, dtype=torch.long)}, TypeError, "^x must be floating point"),
        ({"x": torch.ones(5, 2)}, ValueError, "^x must have 3 channels"),
        ({"edge_attr": None}, ValueError, "^edge_attr has 0 channels, but edge_dim is 2"),
        ({"pos": None}, ValueError, "^pos is missing"),
        ({"batch": torch.tensor([1, 0, 0, 0, 0])}, ValueError, "^batch must be sorted"),
        ({"pair_attr": torch.ones(25, 1)}, ValueError, "^pair_attr must have 0 channels"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        build(G2N2)(**random_graph(5).to_dict() | change)


@models
@pytest.mark.parametrize("level", ["graph", "pair"])
def test_a_plain_pyg_batch_compiles_as_one_graph(kind, level):
    torch.compiler.reset()
    model = build(kind, level=level)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in ((5, 1, 7), (4, 9, 2, 6)):
        data = Batch.from_data_list([random_graph(n) for n in sizes])
        outputs = apply(compiled, data), apply(model, data)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*[torch.autograd.grad(out.sum(), model.parameters()) for out in outputs])
    data.batch = data.batch.flip(0)
    with pytest.raises(ValueError, match="^batch must be sorted"):
        apply(compiled, data)


@models
def test_trailing_empty_graphs_keep_their_rows(kind):
    model, graphs = build(kind), [random_graph(n) for n in (3, 2, 0)]
    data = Batch.from_data_list(graphs)
    expected = torch.cat([model(graph) for graph in graphs])
    assert expected.shape == (3, 4)
    torch.testing.assert_close(model(data), expected)
    torch.testing.assert_close(
        model(data.x, data.edge_index, data.edge_attr, data.batch, batch_size=3, pos=data.pos), expected
    )


@models
def test_a_model_reads_from_a_batch_what_it_was_built_for(kind):
    model, data = kind(0, 8, 2, 4), Batch.from_data_list([random_graph(n) for n in (4, 3)])
    assert torch.equal(model(data), model(None, data.edge_index, None, data.batch))
    isolated = Data(edge_index=torch.tensor([[0, 1], [1, 0]]), num_nodes=3)
    assert torch.equal(model(isolated), model(torch.ones(3, 1), isolated.edge_index))


@models
@levels
def test_an_edge_mask_scales_each_edge(kind, level):
    model, data = build(kind, level=level), random_graph(6)
    whole, kept = model(data), (data.edge_index != 0).all(0)
    set_masks(model, torch.ones(data.num_edges), data.edge_index, apply_sigmoid=False)
    torch.testing.assert_close(model(data), whole)
    set_masks(model, torch.where(kept, 99.0, -99.0), data.edge_index)
    masked = model(data)
    clear_masks(model)
    torch.testing.assert_close(masked[kept] if level == "edge" else masked, model(data.edge_subgraph(kept)))
    assert torch.equal(model(data), whole)


EXPLAIN = """
import torch, g2n2_ext
model = g2n2_ext.nn.G2N2(3, 8, 2, 4)
names = list(model.state_dict())
from torch_geometric.explain import Explainer, GNNExplainer

config = {"mode": "regression", "task_level": "graph", "return_type": "raw"}
explainer = Explainer(model, GNNExplainer(epochs=3), "phenomenon", config, edge_mask_type="object")
found = explainer(torch.randn(3, 3), torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]), target=torch.ones(1, 4))
assert found.edge_mask.shape == (4,) and found.edge_mask.all() and list(model.state_dict()) == names
"""


def test_gnn_explainer_finds_an_edge_mask_though_pyg_is_imported_after_the_model_is_built(pytestconfig):
    subprocess.run([sys.executable, "-c", EXPLAIN], cwd=pytestconfig.rootpath, check=True)
