"""Precisions, autograd's modes, copying, workers and threads."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.autograd.functional import hessian, jacobian
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from g2n2_ext.bench.measure import peak_memory
from tests.subjects import (
    LAYERS,
    MODELS,
    assert_accurate,
    assert_equal,
    assert_same_but_for_rounding,
    build,
    draw,
    every_kind,
    loss,
    run,
    step,
)

half_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def test_importing_the_package_loads_no_library_but_torch():
    code = "import sys, torch; known = set(sys.modules); import g2n2_ext; print(*set(sys.modules) - known)"
    added = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True).split()
    assert {name.split(".")[0] for name in added} - sys.stdlib_module_names == {"g2n2_ext"}


@every_kind
@half_types
def test_autocast(kind, dtype, device):
    def forward(module, batch):
        with torch.autocast(device.type, dtype):
            outputs = run(module, batch)
        assert {out.dtype for out in outputs} == {dtype}
        return outputs

    assert_accurate(lambda *args: step(*args, forward), build(kind, device), draw(kind, device), dtype)


@every_kind
@half_types
def test_half_precision_modules(kind, dtype, device):
    # In 8 bits, luck decides which entry is a maximum: plain PyTorch's own error then varies tenfold with the seed.
    options = {"reduce": "mean"} if kind == "PPGN" else {}
    module, batch = build(kind, device, **options).to(dtype), draw(kind, device).to(dtype)
    assert {tensor.dtype for tensor in step(module, batch)} == {dtype}
    assert_accurate(step, module, batch, dtype)


@every_kind
def test_double_matches_finite_differences_and_float(kind, device):
    module, batch = build(kind, device), draw(kind, device)
    assert_accurate(step, module, batch)
    module.double()

    def function(*features):
        return tuple(run(module, batch._replace(features=features)))

    assert torch.autograd.gradcheck(function, batch.to(torch.float64).features, fast_mode=True, nondet_tol=1e-12)


@every_kind
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_inference_gives_the_same_and_saves_nothing(kind, mode, device):
    module, batch = build(kind, device), draw(kind, device, [12] * 8)
    expected = run(module, batch)
    training = peak_memory(lambda: run(module, batch), device)
    with mode():
        outputs = run(module, batch)
        assert peak_memory(lambda: run(module, batch), device) < training
    assert not any(out.requires_grad for out in outputs)
    assert_same_but_for_rounding(outputs, [out.detach() for out in expected])


@every_kind
def test_a_layout_made_during_inference_serves_training(kind, device):
    module, batch = build(kind, device), draw(kind, device)
    with torch.inference_mode():
        layout = draw(kind, device).layout
    assert_equal(step(module, batch._replace(layout=layout)), step(module, batch))


@every_kind
@pytest.mark.parametrize("frozen", ["parameters", "features", "every other"])
def test_freezing_leaves_the_other_gradients(kind, frozen, device):
    module, batch = build(kind, device), draw(kind, device)
    leaves = [*batch.features, *module.parameters()]
    everything = step(module, batch)[-len(leaves) :]
    for tensor in {"parameters": module.parameters(), "features": batch.features, "every other": leaves[::2]}[frozen]:
        tensor.requires_grad_(False)
    loss(run(module, batch)).backward()
    expected = [grad if leaf.requires_grad else None for leaf, grad in zip(leaves, everything, strict=True)]
    assert_equal([leaf.grad for leaf in leaves], expected)


@pytest.mark.parametrize("kind", LAYERS)
def test_second_derivatives(kind, device):
    def penalty(module, batch):
        energy = loss([out.square() for out in run(module, batch)])
        return torch.autograd.grad(energy, batch.features, create_graph=True)

    def compute(module, batch):
        return step(module, batch, penalty)

    assert_accurate(compute, build(kind, device), draw(kind, device), exact=compute)


@pytest.mark.parametrize("kind", MODELS)
def test_training_on_forces(kind, device):
    module, batch = build(kind, device, distances=True), draw(kind, device)
    positions = torch.randn(batch.layout.num_nodes, 3, device=device)

    def forces(module, batch, pos=None):
        pos = positions.to(batch.features[0]).clone().requires_grad_() if pos is None else pos
        (energy,) = run(module, batch, pos=pos)
        return [*torch.autograd.grad(energy.sum(), pos, create_graph=True), energy]

    def compute(module, batch):
        return step(module, batch, forces)

    assert_accurate(compute, module, batch, exact=compute)
    module, batch, pos = module.double(), batch.to(torch.float64), positions.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda pos: forces(module, batch, pos)[0], pos, fast_mode=True, nondet_tol=1e-12)


@every_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kind, reentrant, device):
    module, batch = build(kind, device), draw(kind, device)
    leaves = [*batch.features, *module.parameters()]
    expected = step(module, batch)[-len(leaves) :]

    def function(*features):
        return tuple(run(module, batch._replace(features=features)))

    loss(checkpoint(function, *batch.features, use_reentrant=reentrant)).backward()
    assert_equal([leaf.grad for leaf in leaves], expected)


def saved_and_loaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@every_kind
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), saved_and_loaded])
def test_copies_are_equal_and_independent(kind, clone, device):
    module, batch = build(kind, device), draw(kind, device)
    expected = step(module, batch)
    twin, twin_batch = clone((module, batch))
    module.reset_parameters()
    assert_equal(step(twin, twin_batch), expected)


class Collate:
    """Builds a batch, its layout included, and runs a module on it, all in the worker."""

    def __init__(self, kind, module):
        self.kind, self.module = kind, module

    def __call__(self, sizes):
        batch = draw(self.kind, "cpu", sizes)
        return batch, step(self.module, batch)


@every_kind
def test_dataloader_workers(kind):
    module, threads = build(kind, "cpu"), torch.get_num_threads()
    torch.set_num_threads(2)  # a thread pool that was used before the fork must not hang the workers
    try:
        step(module, draw(kind, "cpu", [24] * 8))
        loader = DataLoader(range(16, 28), 4, num_workers=2, collate_fn=Collate(kind, module), timeout=60)
        results = list(loader)
        torch.set_num_threads(1)  # as in a worker, because torch's own sums round otherwise on two
        expected = [step(module, batch) for batch, _ in results]
    finally:
        torch.set_num_threads(threads)
    assert len(results) == 3
    for (_, found), wanted in zip(results, expected, strict=True):
        assert_same_but_for_rounding(found, wanted)


@every_kind
def test_python_threads_share_a_module(kind, device):
    module = build(kind, device)
    batches = [draw(kind, device, [size, 30 - size, 7]) for size in range(1, 25, 2)]
    expected = [step(module, batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for found, alone in zip(pool.map(lambda batch: step(module, batch), batches), expected, strict=True):
            assert_same_but_for_rounding(found, alone)


@every_kind
@pytest.mark.parametrize("profiled", ["forward", "backward"])
def test_checkpointing_with_a_profiler_around_one_pass(kind, profiled, device):
    module, batch = build(kind, device), draw(kind, device)
    leaves = [*batch.features, *module.parameters()]
    with torch.autograd.profiler.profile(enabled=profiled == "forward"):
        total = loss(checkpoint(run, module, batch, use_reentrant=False))
    with torch.autograd.profiler.profile(enabled=profiled == "backward"):
        found = torch.autograd.grad(total, leaves)
    assert_equal(list(found), step(module, batch)[-len(leaves) :])


@pytest.mark.parametrize("kind", LAYERS)
def test_a_backward_pass_inside_autocast_keeps_its_precision(kind, target):
    if target.backend == "reference":
        pytest.skip("plain PyTorch's backward pass follows autocast")
    module, batch = build(kind, target.device).to(target.dtype), draw(kind, target.device, [3, 2]).to(target.dtype)
    leaves, total = [*batch.features, *module.parameters()], loss(run(module, batch))
    expected = torch.autograd.grad(total, leaves, retain_graph=True)
    with torch.autocast(target.device, torch.bfloat16):
        assert_equal(torch.autograd.grad(total, leaves), expected)
        assert torch.is_autocast_enabled(target.device)


@every_kind
def test_vectorised_jacobians_and_hessians_equal_the_looped_ones(kind, device):
    module, batch = build(kind, device).double(), draw(kind, device, [2, 1]).to(torch.float64)

    def function(*features):
        return tuple(out[:, :2] for out in run(module, batch._replace(features=features)))

    def energy(first):
        return loss([out.square() for out in function(first, *batch.features[1:])])

    for derivative, of, inputs in ((jacobian, function, tuple(batch.features)), (hessian, energy, batch.features[0])):
        torch.testing.assert_close(derivative(of, inputs, vectorize=True), derivative(of, inputs))
