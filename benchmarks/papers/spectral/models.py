"""The table's networks. Each maps a batch of one grid to `[n, 1]`."""

import dataclasses
import functools
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from g2n2_ext.data.resident import Batch
from g2n2_ext.nn import G2N2, PPGN
from g2n2_ext.nn.model import PairModel
from g2n2_ext.train.evaluation import batch_outputs
from g2n2_ext.train.settings import Settings
from spectral.signals import Grid


class PairNetwork(nn.Module):
    def __init__(self, kind: Callable[..., PairModel], grid: Grid, settings: Settings) -> None:
        super().__init__()
        shape = {"pair_channels": settings.pair_width, "head_channels": settings.head, "activation": False}
        self.model = kind(1, settings.width, settings.layers, 1, level="node", reduce=settings.reduce, **shape)

    def forward(self, batch: Batch) -> Tensor:
        return batch_outputs(self.model, batch)


class ChebNet(nn.Module):
    ORDER = 7

    def __init__(self, grid: Grid, settings: Settings) -> None:
        from torch_geometric.nn import ChebConv

        super().__init__()
        widths = [1] + [settings.width] * settings.layers
        self.layers = nn.ModuleList(ChebConv(*ends, self.ORDER) for ends in pairwise(widths))
        self.head = nn.Linear(settings.width, 1)
        self.register_buffer("edge_index", torch.from_numpy(np.stack(grid.adjacency.nonzero())), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        x = batch.x
        for layer in self.layers:
            x = layer(x, self.edge_index, lambda_max=2.0).relu()  # a grid is bipartite
        return self.head(x)


class GNNML3(nn.Module):
    """Balcilar et al. (ICML 2021): x' = [ReLU(Σ_s C_s x W_s), tanh(L(x)) ⊙ tanh(L'(x))], with fixed supports C_s."""

    CENTRES, SHARPNESS, HOPS = 10, 10, 16

    def __init__(self, grid: Grid, settings: Settings) -> None:
        super().__init__()
        frequencies, identity = grid.spectrum[0], np.eye(len(grid.adjacency))
        near = np.linalg.matrix_power(grid.adjacency + identity, self.HOPS) > 0
        centres = np.linspace(frequencies.min(), frequencies.max(), self.CENTRES)
        bands = [near * grid.operator(np.exp(-self.SHARPNESS * (frequencies - centre) ** 2)) for centre in centres]
        self.register_buffer("supports", torch.from_numpy(np.stack([*bands, identity], 1)).float(), persistent=False)
        convolved, gated = settings.width, settings.width // 2
        inputs = [1] + [convolved + gated] * (settings.layers - 1)
        self.mixes = nn.ModuleList(nn.Linear((self.CENTRES + 1) * width, convolved) for width in inputs)
        self.gates = nn.ModuleList(nn.Linear(width, 2 * gated) for width in inputs)
        self.head = nn.Linear(convolved + gated, 1)

    def forward(self, batch: Batch) -> Tensor:
        x = batch.x
        for mix, gate in zip(self.mixes, self.gates, strict=True):
            left, right = gate(x).tanh().chunk(2, 1)
            x = torch.cat([mix((self.supports @ x).flatten(1)).relu(), left * right], 1)
        return self.head(x)


@dataclasses.dataclass(frozen=True)
class Recipe:
    title: str
    build: Callable[[Grid, Settings], nn.Module]
    settings: Settings
    published: tuple[float, float, float]  # R² on low-, high- and band-pass


def _settings(**changes: object) -> Settings:
    return Settings(**{"batch_size": 1, "epochs": 250, "decay": 0.6, "patience": 1, "head": ()} | changes)


def _pair_network(kind: Callable[..., PairModel]) -> Callable[[Grid, Settings], nn.Module]:
    return lambda grid, settings: PairNetwork(kind, grid, settings)


_G2N2_PUBLISHED = (0.9996, 0.9994, 0.8206)
RECIPES = {
    "chebnet": Recipe("ChebNet", ChebNet, _settings(layers=3, width=64, learning_rate=2e-3), (0.9995, 0.9901, 0.8217)),
    "gnnml3": Recipe("GNNML3", GNNML3, _settings(layers=3, width=32, learning_rate=2e-3), (0.9995, 0.9909, 0.8189)),
    "ppgn": Recipe(
        "PPGN",
        _pair_network(PPGN),
        _settings(model="ppgn", layers=2, width=8, head=(32,), reduce="sum", learning_rate=2e-3),
        (0.9991, 0.9925, 0.1041),
    ),
    "g2n2": Recipe(
        "G²N²",
        _pair_network(functools.partial(G2N2, keep_amplitude=True, lift=False)),
        _settings(layers=4, width=2, pair_width=4, reduce="mean", learning_rate=1e-2),
        _G2N2_PUBLISHED,
    ),
    # The unchanged layer, in the shape that the authors' script gives it.
    "g2n2-plain": Recipe(
        "G²N², plain layer",
        _pair_network(G2N2),
        _settings(layers=5, width=2, pair_width=4, head=(128, 64), reduce="sum", learning_rate=5e-3),
        _G2N2_PUBLISHED,
    ),
}
