"""A new plan's trial: its kernels on a small ragged batch, against the reference in float64.

It catches what a compiler or a GPU that we have never met gets wrong, which is errors of order one. The tests hold the
kernels to far less.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from g2n2_ext.kernels.launching.building import Built, Unusable, rows_of
from g2n2_ext.kernels.launching.plan import leaves, map_leaves
from g2n2_ext.kernels.launching.source import write_function
from g2n2_ext.layout import PairLayout
from g2n2_ext.torch_internals import current_stream

SIZES = (5, 0, 1, 37, 12)
PROGRAMS_AT_ONCE = 3  # so few that each goes round its loop several times
# A value next to a ReLU's kink may fall on either side, which moves a gradient of this batch by up to about 1%.
LEAST_TOLERANCE, TIMES_PLAIN_ERROR = 0.02, 4


def shapes(named: Mapping[str, Any], units: Mapping[str, str]) -> list[tuple[int, ...]]:
    """Those of a call's tensors, without the number of rows that the batch decides."""
    tensors = [(name, leaf) for name, value in named.items() for leaf in leaves(value) if isinstance(leaf, Tensor)]
    return [tuple(tensor.shape[name in units :]) for name, tensor in tensors]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def small_call(named: Mapping[str, Any], units: Mapping[str, str]) -> dict[str, Any]:
    """The call with seeded values in place of the caller's, which may be anything. No global generator moves."""
    device, generator = named["layout"].device, torch.Generator().manual_seed(0)
    layout = PairLayout.from_sizes(SIZES, device)

    def drawn(name: str, value: Any) -> Any:
        if not _is_float(value):  # such as an option, or the seed of a dropout
            return layout if name == "layout" else value
        shape = (rows_of(units[name], layout, named), *value.shape[1:]) if name in units else value.shape
        scale = 1 if name in units else (value.numel() // len(value)) ** -0.5
        return (torch.randn(shape, generator=generator, device="cpu") * scale).to(device, value.dtype)

    return {name: map_leaves(lambda leaf, name=name: drawn(name, leaf), value) for name, value in named.items()}  # type: ignore[misc]


def run(built: Built, layout: PairLayout, tensors: Sequence[Tensor]) -> Any:
    bound = [each._replace(capacity=PROGRAMS_AT_ONCE) for each in built.bound]
    function, device = write_function(built.plan, built.arguments, built.results, bound), layout.device
    stream = current_stream(device.index) if device.type == "cuda" else 0
    return function(stream, layout, layout.num_nodes, layout.num_pairs, *tensors)


def compare(found: Any, reference: Callable, call: Mapping[str, Any], precision: str) -> None:
    """Raises `Unusable` unless each tensor that was found is about as close to the exact one as plain PyTorch's."""
    wide = map_leaves(lambda leaf: leaf.double() if _is_float(leaf) else leaf, tuple(call.values()))
    results = zip(leaves(found), leaves(reference(*call.values())), leaves(reference(*wide)), strict=False)
    for place, (ours, plain, exact) in enumerate(results):
        if exact is None:
            continue
        size, error, plain_error = (float(each.norm()) for each in (exact, ours - exact, plain - exact))
        least = LEAST_TOLERANCE * (4 if precision == "bfloat16" else 1)
        if not error <= max(least * max(size, 1e-3), TIMES_PLAIN_ERROR * plain_error):
            raise Unusable(f"in a trial in {precision} its result {place}, of norm {size:.3g}, was off by {error:.3g}")
