"""The baselines by name, eager or compiled, as functions and as a model's layers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from g2n2_ext.bench import baselines
from g2n2_ext.bench.baselines import Index
from g2n2_ext.nn import EdgeAttention, G2N2Layer

State = Sequence[Tensor]  # what a layer takes and returns: (x, pairs), for G²N², or else (pairs,)
Layer = Callable[..., State]

PLAIN: dict[str, dict[str, Layer]] = {
    "g2n2": {"dense": baselines.g2n2_dense, "packed": baselines.g2n2_packed, "looped": baselines.g2n2_looped},
    "ppgn": {"dense": baselines.ppgn_dense, "packed": baselines.ppgn_packed, "looped": baselines.ppgn_looped},
    "attention": {"dense": baselines.attention_dense, "looped": baselines.attention_looped},
    "triangle": {
        "dense": baselines.triangle_dense,
        "packed": baselines.triangle_packed,
        "looped": baselines.triangle_looped,
    },
}
BASELINES = tuple(name + suffix for suffix in ("", "-compiled") for name in PLAIN["g2n2"])
DYNAMIC = ("packed-dynamic", "looped-dynamic")  # G²N² with its per-pair MLP compiled once, for all shapes


def plain_layer(model: str, name: str) -> Layer:
    """The baseline of that name in BASELINES or DYNAMIC, called as `layer(weights, index, *state)`."""
    kind, _, compilation = name.partition("-")
    if compilation == "dynamic":
        return functools.partial(PLAIN[model][kind], mlp=_dynamic_mlp())
    return torch.compile(PLAIN[model][kind], dynamic=False, fullgraph=True) if compilation else PLAIN[model][kind]


@functools.cache
def _dynamic_mlp() -> Callable[..., Tensor]:
    return torch.compile(baselines.pair_mlp, dynamic=True, fullgraph=True)


class PlainLayer(nn.Module):
    """Stands in for one of our layers in a model: its parameters, run by a baseline that is not dense."""

    def __init__(self, layer: nn.Module, name: str, index: Index) -> None:
        super().__init__()
        self.layer, self.index, self.weights = layer, index, dict(layer.named_parameters())
        model = "g2n2" if isinstance(layer, G2N2Layer) else "attention" if isinstance(layer, EdgeAttention) else "ppgn"
        self.function = plain_layer(model, name)

    def forward(self, *state: Any) -> Any:
        results = self.function(self.weights, self.index, *state[:-1])
        return results if results[1:] else results[0]
