import networkx as nx
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch_geometric.data import Batch, Data

from g2n2_ext.nn import GNOME


def data(graph, channels=None, edge_dim=None):
    edge_index = torch.tensor(list(graph.to_directed().edges), dtype=torch.long).view(-1, 2).T
    x = torch.randn(len(graph), channels) if channels else None
    edge_attr = torch.randn(edge_dim).expand(edge_index.shape[1], -1) if edge_dim else None
    return Data(x=x, edge_index=edge_index, edge_attr=edge_attr, num_nodes=len(graph))


def batch(sizes, edge_dim=None):
    return Batch.from_data_list([data(nx.gnp_random_graph(size, 0.5, seed=size), 3, edge_dim) for size in sizes])


@pytest.mark.parametrize("encoder", ["gin", "g2n2"])
@pytest.mark.parametrize("p, edge_dim", [(1, None), (2, 2)])
def test_distance_is_the_optimal_assignment(encoder, p, edge_dim, device):
    model = GNOME(3, 8, 2, 5, edge_dim, encoder=encoder, p=p).to(device)
    first, second = batch([4, 0, 6, 1, 0], edge_dim).to(device), batch([7, 3, 6, 0, 0], edge_dim).to(device)
    expected = []
    for pair in zip(first.to_data_list(), second.to_data_list(), strict=True):
        size = max(graph.num_nodes for graph in pair)
        padded = [torch.nn.functional.pad(model.embed(g)[0], (0, 0, 0, size - g.num_nodes)) for g in pair]
        cost = (padded[0][:, None] - padded[1]).norm(p, dim=2).detach().cpu()
        expected.append(cost[linear_sum_assignment(cost)].sum())
    distances = model(first, second)
    torch.testing.assert_close(distances.cpu(), torch.stack(expected), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(model.cdist(first, second).diagonal(), distances)
    distances.sum().backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_g2n2_separates_what_gin_cannot():
    hexagon, triangles = data(nx.cycle_graph(6)), data(nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3)))
    relabelled = data(nx.Graph([(0, 3), (3, 1), (1, 5), (5, 2), (2, 4), (4, 0)]))
    gin, g2n2 = GNOME(1).double(), GNOME(1, 8, encoder="g2n2").double()
    assert gin(hexagon, triangles) < 1e-10
    assert g2n2(hexagon, relabelled) < 1e-10
    assert g2n2(hexagon, triangles) > 1e-3


def test_any_module_can_encode():
    class Features(torch.nn.Module):
        def forward(self, x, edge_index, edge_attr, layout):
            return x

    no_edges = torch.zeros(2, 0, dtype=torch.long)
    first, second = (Data(torch.tensor(x), no_edges) for x in ([[3.0, 4], [9, 9]], [[9.0, 8]]))
    assert GNOME(2, encoder=Features())(first, second).item() == 5 + 1
    featureless = (Data(edge_index=no_edges, num_nodes=count) for count in (3, 1))
    assert GNOME(4, encoder=Features())(*featureless).item() == 2 * 2


@pytest.mark.parametrize("options", [{"p": 3}, {"encoder": "gcn"}, {"num_layers": 0}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        GNOME(3, **options)


@pytest.mark.parametrize(
    "model, message", [({"in_channels": 4}, "x .* 3"), ({"in_channels": 3, "edge_dim": 2}, "edge_attr")]
)
def test_graphs_that_do_not_fit_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        GNOME(**model).cdist(batch([3]))
