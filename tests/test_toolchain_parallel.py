"""Wrappers that change where a module's parameters live: FSDP2 and DataParallel."""

import copy

import pytest
import torch
import torch.distributed as dist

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
