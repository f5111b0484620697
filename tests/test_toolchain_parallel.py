"""Wrappers that change where a module's parameters live: FSDP2 and DataParallel."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch_geometric.data import Batch, Data

from g2n2_ext import nn
from g2n2_ext.grammar import GrammarModel
from tests.subjects import MODELS, assert_equal, build, draw, every_kind, loss, run, step


@pytest.fixture(scope="module")
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("level", ["graph", "edge"])
def test_fsdp2_in_bfloat16_equals_a_bfloat16_model(kind, level, mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, batch = build(kind, "cpu", level=level), draw(kind, "cpu")
    plain = copy.deepcopy(model).bfloat16()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    found, expected = run(model, batch), run(plain, batch.to(torch.bfloat16))
    assert_equal(found, expected)
    for outputs in (found, expected):
        loss(outputs).backward()
    assert_equal([p.grad.full_tensor() for p in model.parameters()], [p.grad.float() for p in plain.parameters()])


ON_PYG_BATCHES = {
    "G2N2": lambda: nn.G2N2(3, 8, 2, 4, edge_dim=2),
    "PPGN": lambda: nn.PPGN(3, 8, 2, 4, edge_dim=2),
    "GrammarModel": lambda: GrammarModel("g2n2", 3, 8, 2, 4, edge_dim=2),
    "GNOME-gin": lambda: nn.GNOME(3, 8, 2, 4, edge_dim=2),
    "GNOME-g2n2": lambda: nn.GNOME(3, 8, 2, 4, edge_dim=2, encoder="g2n2"),
}


@pytest.mark.parametrize("kind", ON_PYG_BATCHES)
def test_fsdp2_in_bfloat16_takes_a_float32_pyg_batch(kind, mesh):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    def draw_batch(sizes):
        edge_index = torch.tensor([[0, 1], [1, 0]])
        return Batch.from_data_list([Data(torch.randn(n, 3), edge_index, torch.randn(2, 2)) for n in sizes])

    model = ON_PYG_BATCHES[kind]()
    batches = [draw_batch([3, 2]), draw_batch([2, 4])][: 2 if isinstance(model, nn.GNOME) else 1]
    plain = copy.deepcopy(model).bfloat16()
    for module in (*getattr(getattr(model, "encoder", model), "layers", ()), model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    found = model(*batches)
    expected = plain(*[batch.clone().apply(torch.Tensor.bfloat16, "x", "edge_attr") for batch in batches])
    assert_equal(found, expected)
    for out in (found, expected):
        loss([out]).backward()
    assert_equal([p.grad.full_tensor() for p in model.parameters()], [p.grad.float() for p in plain.parameters()])


def replicate(module):
    """What DataParallel makes for each GPU: a copy with no parameters, whose weights are plain attributes."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = None if child is None else replicate(child)
    for name, parameter in module._parameters.items():
        if parameter is None:
            replica._parameters[name] = None
        else:
            setattr(replica, name, parameter.clone())
    return replica


@every_kind
def test_a_replica_of_data_parallel_gives_the_same(kind, device):
    module, batch = build(kind, device), draw(kind, device)
    assert not list(replicate(module).parameters())
    assert_equal(step(module, batch, lambda module, batch: run(replicate(module), batch)), step(module, batch))
