"""Every layer and model behind one way of calling them, for the toolchain tests."""

import copy
from typing import NamedTuple

import pytest
import torch

from g2n2_ext import PairLayout, nn
from g2n2_ext.bench.measure import relative_error
from tests.targets import assert_within_tolerance

WIDTH = 16
SIZES = (5, 1, 9, 3)
BUILDERS = {
    "G2N2Layer": lambda: nn.G2N2Layer(WIDTH, WIDTH, WIDTH, WIDTH),
    "PPGNLayer": lambda: nn.PPGNLayer(WIDTH, WIDTH),
    "EdgeAttention": lambda: nn.EdgeAttention(WIDTH, 2),
    "TriangleMultiplication": lambda: nn.TriangleMultiplication(WIDTH),
    "G2N2": lambda **options: nn.G2N2(WIDTH, WIDTH, 2, 3, edge_dim=2, **options),
    "PPGN": lambda **options: nn.PPGN(WIDTH, WIDTH, 2, 3, edge_dim=2, **options),
    "EdgeTransformer": lambda **options: nn.EdgeTransformer(WIDTH, WIDTH, 2, 3, edge_dim=2, heads=2, **options),
}
LAYERS, MODELS = list(BUILDERS)[:4], list(BUILDERS)[4:]
every_kind = pytest.mark.parametrize("kind", BUILDERS)


class Batch(NamedTuple):
    """`features` are a layer's inputs, or a model's `x` and `edge_attr`. A model with no edges here takes pairs."""

    features: list[torch.Tensor]
    layout: PairLayout
    edge_index: torch.Tensor | None = None

    def to(self, dtype):
        return self._replace(features=[tensor.detach().to(dtype).requires_grad_() for tensor in self.features])


def build(kind, device, **options):
    module = BUILDERS[kind](**options)
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if name.endswith("bias"):  # zero biases would hide padding that leaks
                parameter.normal_(std=0.1)
    return module.to(device)


def feature_rows(kind, layout):
    return [layout.num_nodes, layout.num_pairs] if kind in ("G2N2Layer", *MODELS) else [layout.num_pairs]


def draw(kind, device, sizes=SIZES, edges=True):
    layout = PairLayout.from_sizes(sizes, device)
    shapes, edge_index = [(count, WIDTH) for count in feature_rows(kind, layout)], None
    if kind in MODELS and edges:
        ends = layout.pair_nodes()
        edge_index = ends[:, ends.sum(0) % 3 == 1]
        shapes[1] = (edge_index.shape[1], 2)
    elif kind in MODELS:
        shapes[1] = (layout.num_pairs, 4)
    return Batch([torch.randn(shape, device=device, requires_grad=True) for shape in shapes], layout, edge_index)


def run(module, batch, **options):
    """The outputs, as a list."""
    if batch.edge_index is not None:
        out = module(batch.features[0], batch.edge_index, batch.features[1], layout=batch.layout, **options)
    else:
        out = getattr(module, "from_pairs", module)(*batch.features, batch.layout)
    return list(out) if isinstance(out, tuple) else [out]


def loss(outputs):
    """Gives every entry an upstream gradient of its own, which depends neither on the outputs nor on later rows."""
    wide = [out.to(torch.promote_types(out.dtype, torch.float32)).flatten() for out in outputs]
    return sum((out * torch.arange(len(out), device=out.device).remainder(97).sin()).sum() for out in wide)


def step(module, batch, forward=run):
    """The outputs, then the gradients of the features and of the parameters that need one."""
    outputs = forward(module, batch)
    leaves = [tensor for tensor in (*batch.features, *module.parameters()) if tensor.requires_grad]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(loss(outputs), leaves)]


def assert_accurate(compute, module, batch, dtype=torch.float32, exact=step):
    """Each tensor of `compute(module, batch)` is within the derived tolerance. `dtype` is what it computes in."""

    def on_features(function, module):
        return lambda features: function(module, batch._replace(features=[f.requires_grad_() for f in features]))

    plain, in_float64 = on_features(compute, module), on_features(exact, copy.deepcopy(module).double())
    right = assert_within_tolerance(compute(module, batch), plain, in_float64, batch.features, dtype)
    assert max(right.tolerances) < 2, "plain PyTorch must be right too, or there is no yardstick"


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_same_but_for_rounding(found, expected):
    assert relative_error(found, expected) < 100 * torch.finfo(expected[0].dtype).eps
