"""torch.export and torch.jit.trace."""

import io

import pytest
import torch

from g2n2_ext import PairLayout, nn
from tests.subjects import LAYERS, MODELS, assert_same_but_for_rounding, build, draw, every_kind, run, step


def call_of(batch):
    """The arguments and keywords that `run` would pass."""
    if batch.edge_index is None:
        return (*batch.features, batch.layout), {}
    return (batch.features[0], batch.edge_index, batch.features[1]), {"layout": batch.layout}


@every_kind
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_an_exported_module_gives_the_same_values_and_gradients(kind, mode, device):
    module, batch = build(kind, device), draw(kind, device)
    with mode():
        exported = torch.export.export(module, *call_of(batch)).module()
    other = draw(kind, device, [9, 3, 5, 1]) if kind in LAYERS else batch  # of the same shapes
    assert_same_but_for_rounding(step(exported, other), step(module, other))


@every_kind
def test_a_saved_program_serves_batches_of_any_sizes(kind, device):
    module, examples = build(kind, device), torch.export.AdditionalInputs()
    first, second, third = (draw(kind, device, sizes) for sizes in ([5, 1, 9, 3], [4, 7], [2, 12, 0, 6, 3]))
    for batch in (first, second):
        examples.add(*call_of(batch))
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, *call_of(first), dynamic_shapes=examples), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same_but_for_rounding(run(loaded, third), run(module, third))


@pytest.mark.parametrize("kind", MODELS)
def test_strict_export(kind):
    module, batch = build(kind, "cpu"), draw(kind, "cpu")
    exported = torch.export.export(module, *call_of(batch), strict=True).module()
    assert_same_but_for_rounding(run(exported, batch), run(module, batch))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_is_refused_by_name():
    model, layer = nn.G2N2(1, 4, 1, 1).requires_grad_(False), nn.PPGNLayer(2, 2).requires_grad_(False)
    x, edges, layout = torch.ones(2, 1), torch.tensor([[0, 1], [1, 0]]), PairLayout.from_sizes([2])
    for function, inputs in (
        (model, (x, edges)),
        (lambda x, edges, batch: model(x, edges, None, batch), (x, edges, layout.batch)),
        (lambda x, edges: model(x, edges, layout=layout), (x, edges)),
        (lambda pairs: layer(pairs, layout), (torch.ones(4, 2),)),
    ):
        with pytest.raises(RuntimeError, match="^torch.jit.trace would fix the sizes"):
            torch.jit.trace(function, inputs)
