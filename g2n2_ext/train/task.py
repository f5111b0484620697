"""What a run learns. The loop knows nothing else of models, losses or scores."""

import numpy as np
from torch import Tensor, nn

from g2n2_ext.data import Encoding, Graphs, ResidentGraphs, Split
from g2n2_ext.data.resident import Batch
from g2n2_ext.train.checkpoint import build_model
from g2n2_ext.train.evaluation import batch_outputs, comparison, constant_output, graph_losses, model_outputs, score
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.settings import Settings


class Task:
    """A class or some targets for each graph. A subclass can replace the model, the loss and the scores."""

    capturable = True  # whether `loss` never waits for the device

    def __init__(
        self, graphs: Graphs, split: Split, settings: Settings, ranks: Ranks, encoding: Encoding | None = None
    ) -> None:
        self.graphs, self.split, self.settings, self.ranks = graphs, split, settings, ranks
        self.encoding = encoding or Encoding.fit(graphs, split.train, settings.targets)
        self.data = ResidentGraphs(graphs, self.encoding, ranks.device)

    def new_model(self) -> nn.Module:
        return build_model(self.settings, self.encoding)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Summed over the batch's real graphs."""
        losses = graph_losses(
            batch_outputs(model, batch), self._answers.index_select(0, batch.graphs), self.encoding.binary
        )
        return (losses * (batch.graphs != self.data.filler)).sum()

    def score(self, model: nn.Module, graphs: np.ndarray) -> dict[str, float]:
        """`loss` and the task's own measures, on the graphs of these numbers."""
        outputs = model_outputs(model, self.data, graphs, self.settings, self.ranks)
        return score(outputs, self._answers.cpu()[graphs], self.encoding)

    def test_comparison(self, model: nn.Module) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """`evaluation.comparison` on the test graphs."""
        outputs = model_outputs(model, self.data, self.split.test, self.settings, self.ranks)
        return comparison(outputs, self._answers.cpu()[self.split.test], self.encoding)

    def constant_guess(self) -> dict[str, float]:
        """The test scores of the best answer that ignores the graph."""
        answers, test = self._answers.cpu(), self.split.test
        guess = constant_output(answers[self.split.train], self.encoding)
        return score(guess.expand(len(test), -1), answers[test], self.encoding)

    @property
    def _answers(self) -> Tensor:
        if self.data.answers is None:
            raise ValueError(f"{self.graphs.name} has no classes or targets to train on")
        return self.data.answers
