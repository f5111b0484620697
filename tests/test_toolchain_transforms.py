"""torch.compile, torch.func, and submodules that were hooked or replaced."""

import copy
import random

import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrize, prune

from tests.subjects import BUILDERS, LAYERS, assert_same_but_for_rounding, build, draw, every_kind, loss, run, step


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("kind", "backend"), [*((k, "aot_eager") for k in BUILDERS), *((k, "inductor") for k in LAYERS)]
)
def test_compiles_as_one_graph(kind, backend, device, fresh_compiler):
    module, batch = build(kind, device), draw(kind, device)
    compiled = torch.compile(module, backend=backend, fullgraph=True)
    assert_same_but_for_rounding(step(compiled, batch), step(module, batch))


@pytest.mark.parametrize("kind", LAYERS)
def test_fifty_batches_compile_at_most_twice(kind, device, fresh_compiler):
    module, counter, rng = build(kind, device), CompileCounterWithBackend("aot_eager"), random.Random(0)
    compiled = torch.compile(module, backend=counter, dynamic=True, fullgraph=True)
    # Coincidences that tempt a compiler to specialise: as many nodes as channels, as graphs, or as pairs.
    batches = [[8, 8], [2, 2], [1, 1], [1, 1, 1], [4, 0], [70, 1]]
    batches += [[rng.randint(1, 20) for _ in range(rng.randint(2, 9))] for _ in range(50 - len(batches))]
    for sizes in batches:
        batch = draw(kind, device, sizes)
        assert_same_but_for_rounding(step(compiled, batch), step(module, batch))
    assert 1 <= counter.frame_count <= 2


def with_weights(module, batch):
    """The loss as a function of the parameters and the features."""

    def function(weights, *features):
        def call(*args, **kwargs):
            return func.functional_call(module, weights, args, kwargs)

        return loss(run(call, batch._replace(features=features)))

    return function


@every_kind
def test_func_grad_and_jvp_agree_with_autograd(kind, device):
    module, other, batch = build(kind, device), build(kind, device), draw(kind, device)
    weights, count = dict(other.named_parameters()), len(batch.features)
    expected = step(other, batch)[-count - len(weights) :]
    function = with_weights(module, batch)
    for_weights, *for_features = func.grad(function, tuple(range(count + 1)))(weights, *batch.features)
    assert_same_but_for_rounding([*for_features, *for_weights.values()], expected)
    _, slope = func.jvp(lambda *features: function(weights, *features), (*batch.features,), (*expected[:count],))
    assert_same_but_for_rounding([slope], [sum(grad.square().sum() for grad in expected[:count])])


@every_kind
def test_vmap_runs_an_ensemble(kind, device):
    members, batch = [build(kind, device).double() for _ in range(3)], draw(kind, device).to(torch.float64)
    weights, _ = func.stack_module_state(members)
    losses = func.vmap(lambda weights: with_weights(members[0], batch)(weights, *batch.features))(weights)
    torch.testing.assert_close(losses, torch.stack([loss(run(member, batch)) for member in members]))


def weighted_parts(module):
    return {name: part for name, part in module.named_modules() if isinstance(part, torch.nn.Linear | torch.nn.Conv2d)}


@every_kind
def test_a_hook_on_any_submodule_takes_effect(kind, device):
    module, batch = build(kind, device), draw(kind, device)
    before = loss(run(module, batch))
    for name, part in module.named_modules():
        if not isinstance(part, torch.nn.ModuleList) and name != "edge_mask":  # neither is ever called
            with part.register_forward_hook(lambda _, __, out: (-out[0], out[1]) if type(out) is tuple else 1 - out):
                assert not torch.isclose(loss(run(module, batch)), before), name


@every_kind
def test_a_global_hook_sees_every_weighted_submodule(kind):
    module, seen = build(kind, "cpu"), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda part, *_: seen.add(part)):
        run(module, draw(kind, "cpu"))
    assert seen >= set(weighted_parts(module).values())


class LowRank(torch.nn.Module):
    """LoRA as adapter libraries write it: the wrapper passes the base's `weight` and `bias` through."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.up, self.down = (torch.randn(size, 2).to(base.weight) / 8 for size in base.weight.shape[:2])

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, rows):
        return self.base(rows) + torch.einsum("ri...,ik,ok->ro...", rows, self.down, self.up)


class Doubling(torch.nn.Module):
    def forward(self, weight):
        return 2 * weight


def adapt(module, name, part):
    module.set_submodule(name, adapter := LowRank(part))
    return part.weight + (adapter.up @ adapter.down.T).view_as(part.weight)


def prune_then_train(module, name, part):
    prune.l1_unstructured(part, "weight", 0.5)
    part.weight_orig.mul_(2)  # `part.weight` is now stale, until pruning's hook runs
    return part.weight_orig * part.weight_mask


def reparametrize(module, name, part):
    return parametrize.register_parametrization(part, "weight", Doubling()).weight


@every_kind
@pytest.mark.parametrize("change", [adapt, prune_then_train, reparametrize])
@torch.no_grad()
def test_changing_any_submodule_equals_changing_its_weight(kind, change, device):
    module, batch = build(kind, device), draw(kind, device)
    for name in weighted_parts(module):
        changed, merged = copy.deepcopy(module), copy.deepcopy(module)
        merged.get_submodule(name).weight.copy_(change(changed, name, changed.get_submodule(name)))
        assert_same_but_for_rounding(run(changed, batch), run(merged, batch))
