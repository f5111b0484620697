"""Node regression for the training loop."""

import numpy as np
import torch
from torch import Tensor, nn

from g2n2_ext.data import Encoding, Graphs, Split
from g2n2_ext.data.encoding import Features
from g2n2_ext.data.resident import Batch
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.settings import Settings
from g2n2_ext.train.task import Task
from spectral.models import Recipe
from spectral.signals import Grid

# An epoch shows the one training signal at each of these amplitudes. A filter is linear, so its target scales alike,
# and a network cannot score by memorising where a node lies.
AMPLITUDES = np.concatenate([np.linspace(0.5, 1.5, 10), -np.linspace(0.5, 1.5, 10)])
INPUT_DEVIATION = 0.3  # small enough for the activations to start out nearly linear


class FilterTask(Task):
    """Graphs are copies of the grid: the training signal at each amplitude, then the validation and the test signal."""

    capturable = False  # PyG's ChebConv waits for the device

    def __init__(self, grid: Grid, which: str, recipe: Recipe, settings: Settings, ranks: Ranks) -> None:
        self.grid, self.recipe = grid, recipe
        self.inputs = INPUT_DEVIATION * self._per_graph(grid.signals)
        self.targets = self._per_graph(grid.filtered[which]).to(ranks.device)
        self._scored = torch.from_numpy(grid.scored.nonzero()[0]).to(ranks.device)
        count, nodes = self.inputs.shape
        edges = torch.from_numpy(np.stack(grid.adjacency.nonzero()))
        edge_index = torch.cat([edges + graph * nodes for graph in range(count)], 1)
        graphs = Graphs(grid.name, torch.full((count,), nodes), edge_index, node_attributes=self.inputs.view(-1, 1))
        as_given, nothing = Features([], [0.0], [1.0]), Features([], [], [])
        encoding = Encoding(as_given, nothing, False, False, [], [], nothing)
        super().__init__(graphs, Split(*np.split(np.arange(count), [count - 2, count - 1])), settings, ranks, encoding)

    def _per_graph(self, signals: np.ndarray) -> Tensor:
        seen = signals[0, self.grid.scored]
        train, *others = (signals - seen.mean()) / seen.std()
        return torch.from_numpy(np.vstack([AMPLITUDES[:, None] * train, *others])).float()

    def new_model(self) -> nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.settings.seed)
            return self.recipe.build(self.grid, self.settings)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The mean squared error on the scored nodes."""
        return (model(batch)[:, 0] - self.targets[batch.graphs].flatten())[self._scored].square().mean()

    @torch.no_grad()
    def predict(self, model: nn.Module, graph: int) -> Tensor:
        (row,), (extent,) = self.data.plan([np.array([graph])])
        return model(self.data.collate(row, extent))[:, 0]

    def score(self, model: nn.Module, graphs: np.ndarray) -> dict[str, float]:
        graph = int(graphs[len(graphs) // 4])  # one amplitude is enough to score the training signal
        return self._scores(self.predict(model, graph), graph)

    def constant_guess(self) -> dict[str, float]:
        return self._scores(torch.zeros_like(self.targets[0]), int(self.split.test[0]))

    def _scores(self, prediction: Tensor, graph: int) -> dict[str, float]:
        target = self.targets[graph, self._scored].double()
        error = (prediction[self._scored] - target).square().mean()
        return {"loss": float(error), "r2": float(1 - error / target.var(correction=0))}
