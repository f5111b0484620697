"""The training loop: epochs, validation, the choice of an epoch, and checkpoints."""

import math
import time
from pathlib import Path
from typing import Any

from g2n2_ext.train.checkpoint import Checkpoint, CheckpointWriter
from g2n2_ext.train.settings import Settings
from g2n2_ext.train.task import Task
from g2n2_ext.train.trainer import Trainer, host_copy

History = list[dict[str, float]]


class Observer:
    """Hears how a run goes. This one stays silent."""

    def started(self, fit: "Fit") -> None:
        pass

    def stepped(self, done: int, steps: int) -> None:
        pass

    def finished_epoch(self, fit: "Fit") -> None:
        pass


def chosen_epoch(history: History) -> int:
    """The epoch, counting from 1, with the best validation accuracy, and among those the lowest validation loss."""
    ranking = [(-epoch.get("valid_accuracy", 0), epoch["valid_loss"]) for epoch in history]
    return ranking.index(min(ranking)) + 1


def next_learning_rate(settings: Settings, history: History) -> float:
    """The rate decays whenever more than `patience` epochs in a row bring no new lowest validation loss."""
    rate, lowest, waited = settings.learning_rate, math.inf, 0
    for epoch in history:
        waited = 0 if epoch["valid_loss"] < lowest else waited + 1
        lowest = min(lowest, epoch["valid_loss"])
        if waited > settings.patience:
            rate, waited = rate * settings.decay, 0
    return rate


class Fit:
    """One model trained on one task, from the start or from an `earlier` checkpoint of the same run."""

    def __init__(self, task: Task, earlier: Checkpoint | None = None) -> None:
        self.task, self.settings, self.trainer = task, task.settings, Trainer(task)
        self.history: History = list(earlier.history) if earlier else []
        self._chosen_weights = earlier.weights if earlier else {}
        self._fingerprint = task.graphs.fingerprint()
        if earlier:
            self.trainer.restore(earlier.trainer)

    def run(self, path: Path, observer: Observer) -> dict[str, Any]:
        """Train the remaining epochs, keeping a checkpoint at `path`, and score the chosen one."""
        observer.started(self)
        with CheckpointWriter(path) as writer:
            while len(self.history) < self.settings.epochs:
                self.run_epoch(writer, observer)
        return self._results()

    def run_epoch(self, writer: CheckpointWriter, observer: Observer) -> None:
        start, done = time.perf_counter(), len(self.history)
        rate = next_learning_rate(self.settings, self.history)
        self.trainer.learning_rate.fill_(rate)
        record = {"learning_rate": rate, "train_loss": float(self.trainer.run_epoch(done, observer.stepped))}
        # Test scores by epoch serve only to report the papers' looser rules beside ours.
        for part in ("valid", "test") if self.settings.folds else ("valid",):
            scores = self.task.score(self.trainer.averaged, getattr(self.task.split, part))
            record |= {f"{part}_{name}": value for name, value in scores.items() if value is not None}
        if not all(map(math.isfinite, record.values())):
            kept = f"{writer.path} keeps the run up to epoch {done}" if done else "nothing was saved"
            raise ValueError(f"the loss turned NaN or infinite in epoch {done + 1}; {kept}. Try a lower learning rate")
        self.history = [*self.history, record | {"seconds": time.perf_counter() - start}]
        if chosen_epoch(self.history) == done + 1:
            self._chosen_weights = host_copy(self.trainer.averaged.state_dict())
        if self.task.ranks.leads:
            encoding, state = self.task.encoding, self.trainer.state()
            writer.offer(
                Checkpoint(self.settings, encoding, self._chosen_weights, self._fingerprint, self.history, state)
            )
        observer.finished_epoch(self)

    def _results(self) -> dict[str, Any]:
        model, parts = self.trainer.averaged, self.task.split._asdict()
        model.load_state_dict(self._chosen_weights)
        return {part: self.task.score(model, graphs) | {"graphs": len(graphs)} for part, graphs in parts.items()} | {
            "constant_guess": self.task.constant_guess(),
            "chosen_epoch": chosen_epoch(self.history),
            "history": self.history,
        }
