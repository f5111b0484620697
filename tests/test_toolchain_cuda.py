"""Streams, CUDA graphs, repeatability and 64-bit offsets. What needs no GPU also runs on the CPU."""

import pytest
import torch

from g2n2_ext import PairLayout, nn
from g2n2_ext.bench.measure import capture, relative_error
from g2n2_ext.memory import free_memory
from tests.subjects import (
    MODELS,
    Batch,
    assert_equal,
    assert_same_but_for_rounding,
    build,
    draw,
    every_kind,
    feature_rows,
    loss,
    run,
    step,
)


@every_kind
def test_one_fixed_capacity_step_serves_new_batches(kind, device):
    """On a GPU the step is a replayed CUDA graph."""
    module, graphs = build(kind, device), 4
    layout = PairLayout.with_capacity(graphs, nodes=60, pairs=1800, max_size=40, device=device)
    room = feature_rows(kind, layout)
    widths = [tensor.shape[1] for tensor in draw(kind, device, edges=False).features]
    buffers = [torch.zeros(shape, device=device, requires_grad=True) for shape in zip(room, widths, strict=True)]
    sizes = torch.zeros(graphs, dtype=torch.long, device=device)

    def fixed_step():
        return step(module, Batch(buffers, layout.refill_(sizes, check=False)))

    replay, results = capture(fixed_step) if device.type == "cuda" else (None, None)
    for new_sizes in ([5, 1, 9, 3], [40, 2, 10, 8], [2, 0, 3, 0], [15, 15, 15, 15]):
        batch = draw(kind, device, new_sizes, edges=False)
        sizes.copy_(batch.layout.sizes)
        for buffer, tensor in zip(buffers, batch.features, strict=True):
            buffer.detach().fill_(torch.nan)[: len(tensor)] = tensor.detach()
        if replay:
            replay()
        found, expected = results or fixed_step(), step(module, batch)
        real, spare = zip(*(a.tensor_split([len(b)]) for a, b in zip(found, expected, strict=True)), strict=True)
        assert_same_but_for_rounding(real, expected)
        assert not any(rows.any() for rows in spare)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_repeats_are_equal_bit_for_bit(kind, dtype, device):
    module, batch = build(kind, device).to(dtype), draw(kind, device, [70, *range(1, 30)]).to(dtype)
    first = step(module, batch)
    for _ in range(3):
        assert_equal(step(module, batch), first)


@pytest.mark.cuda
@every_kind
def test_kernels_run_on_the_current_stream(kind):
    module, batch = build(kind, "cuda"), draw(kind, "cuda", edges=False)
    expected, busy = step(module, batch), torch.ones(8192, 8192, device="cuda")
    late = [torch.full_like(tensor, torch.nan).requires_grad_() for tensor in batch.features]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(4):  # a kernel on another stream would start before the inputs are filled
            busy @ busy
        for buffer, tensor in zip(late, batch.features, strict=True):
            buffer.detach().copy_(tensor.detach())
        found = step(module, batch._replace(features=late))
    torch.cuda.synchronize()
    assert_equal(found, expected)


@pytest.mark.cuda
@every_kind
def test_a_training_step_never_waits_for_the_device(kind):
    module, batch = build(kind, "cuda"), draw(kind, "cuda")
    optimiser, before = torch.optim.Adam(module.parameters(), fused=True), loss(run(module, batch)).item()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss(run(module, batch, **({"check": False} if kind in MODELS else {}))).backward()
        optimiser.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss(run(module, batch)).item() != before


@pytest.mark.cuda
@pytest.mark.parametrize("model", ["g2n2", "ppgn"])
def test_tensors_of_more_than_two_billion_elements(model):
    if free_memory(torch.device("cuda")) < 70 * 2**30:
        pytest.skip("needs 70 GiB of free GPU memory")
    size, width = 32, 32
    graphs = 2**31 // (size * size * width) + 2
    layer = nn.G2N2Layer(width, width, width, width) if model == "g2n2" else nn.PPGNLayer(width, width, depth=1)
    layer.to("cuda", torch.bfloat16)
    rows = [size, size * size] if model == "g2n2" else [size * size]
    features = [torch.randn(graphs * count, width, device="cuda", dtype=torch.bfloat16) for count in rows]

    def last_graph(count):
        """Its outputs and input gradients, in a batch of the last `count` graphs."""
        inputs = [tensor[-count * n :].detach().requires_grad_() for tensor, n in zip(features, rows, strict=True)]
        outputs = run(layer, Batch(inputs, PairLayout.from_sizes([size] * count, "cuda")))
        grads = torch.autograd.grad(outputs, inputs, [tensor.detach() for tensor in inputs])
        return [tensor[-n:].detach().clone() for tensor, n in zip([*outputs, *grads], rows * 2, strict=True)]

    try:
        assert relative_error(last_graph(graphs), last_graph(1)) <= 4 * torch.finfo(torch.bfloat16).eps
    finally:
        features.clear()
        torch.cuda.empty_cache()
