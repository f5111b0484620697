"""What `g2n2 train` prints."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from g2n2_ext.backends import backend_name
from g2n2_ext.data.molecule_table import NO_LABEL, MoleculeTable
from g2n2_ext.memory import is_out_of_memory
from g2n2_ext.text import printable
from g2n2_ext.train.folder import REPLACEMENT, earlier_checkpoints
from g2n2_ext.train.loop import Fit, Observer, chosen_epoch

SCORES = ("accuracy", "roc_auc", "average_precision", "mae", "rmse", "r2")  # a task's main one comes first
MOST_LINES = 20  # of those left out for one reason


def plain_console(**options: Any) -> Console:
    """Names and paths come from users, so nothing printed is markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, **options)


def show(metric: str, value: float | None) -> str:
    return "undefined" if value is None else f"{value:.1%}" if metric == "accuracy" else f"{value:.4g}"


def _how_to_go_on(folder: Path, overwrite: bool) -> str:
    repeat = f"to go on, repeat the command with --resume --out {printable(folder)}"
    if earlier_checkpoints(folder / REPLACEMENT):
        return f"the earlier run is unchanged; {repeat}"
    return (
        f"to go on with what {printable(folder)} holds, put --resume in place of --overwrite" if overwrite else repeat
    )


class TrainingProgress(Observer):
    """A line per epoch, and on a terminal a bar for the steps."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self.bar = Progress(console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal)
        self._task = self.bar.add_task("steps", total=None)
        self._fold = 0

    @contextmanager
    def watching(self, folder: Path, overwrite: bool) -> Iterator[None]:
        """Shows the bar, and says what to do after Ctrl-C or when memory runs out."""
        try:
            with self.bar:
                yield
        except KeyboardInterrupt:
            self.console.print(f"stopped; {_how_to_go_on(folder, overwrite)}")
            raise
        except (MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise ValueError("out of memory: lower --max-pairs, --batch-size or --width") from error
            raise

    def read_table(self, table: MoleculeTable) -> None:
        unused = f"; columns not used: {printable(', '.join(table.unused))}" if table.unused else ""
        self.console.print(f"table   split {printable(table.split)}{unused}")
        unlabelled = [str(line) for line, reason in table.left_out.items() if reason == NO_LABEL]
        broken = {line: reason for line, reason in table.left_out.items() if reason != NO_LABEL}
        if unlabelled:
            lines = ", ".join(unlabelled[:MOST_LINES]) + ", ..." * (len(unlabelled) > MOST_LINES)
            self.console.print(f"        {len(unlabelled):,} row(s) without a label are left out: line {lines}")
        if broken:
            self.console.print(f"        {len(broken):,} row(s) cannot be parsed, and are left out:")
            for line in list(broken)[:MOST_LINES]:
                self.console.print(f"          line {line}: {printable(broken[line])}")
            if rest := list(broken)[MOST_LINES:]:
                self.console.print(f"          also line {', '.join(map(str, rest))}")

    def started(self, fit: Fit) -> None:
        settings, say = fit.settings, self.console.print
        if not self._fold:
            graphs, ranks = fit.task.graphs, fit.task.ranks
            sizes, device = graphs.sizes, ranks.device
            weights = sum(weight.numel() for weight in fit.trainer.model.parameters())
            processes = f", {ranks.count} processes" if ranks.count > 1 else ""
            say(f"data    {printable(graphs.name)}: {len(sizes):,} graphs of {sizes.min()} to {sizes.max()} nodes")
            say(f"inputs  {fit.task.encoding.describe_inputs()}")
            say(f"task    {printable(fit.task.encoding.describe_task())}")
            say(f"model   {settings.model}, {settings.layers} layers of width {settings.width}, {weights:,} weights")
            say(f"device  {device}, {backend_name(device, torch.float32)} back end{processes}")
        self._fold += 1
        parts = ", ".join(f"{len(graphs):,} {part}" for part, graphs in fit.task.split._asdict().items())
        say(f"fold    {self._fold} of {settings.folds}: {parts}" if settings.folds else f"split   {parts}")
        if fit.history:
            say(f"resuming after epoch {len(fit.history)}")

    def stepped(self, done: int, steps: int) -> None:
        if done == 1:
            self.bar.reset(self._task, total=steps)
        self.bar.advance(self._task)

    def finished_epoch(self, fit: Fit) -> None:
        epoch, last, metric = len(fit.history), fit.history[-1], fit.task.encoding.metric
        self.console.print(
            f"epoch {epoch:>{len(str(fit.settings.epochs))}}/{fit.settings.epochs}"
            f"  train loss {last['train_loss']:.4f}  valid loss {last['valid_loss']:.4f}"
            f"  valid {metric} {show(metric, last.get(f'valid_{metric}'))}  {last['seconds']:.2f} s"
            + "  *"
            * (chosen_epoch(fit.history) == epoch)
        )

    def summarise(self, metrics: dict[str, Any], folder: Path) -> None:
        names, say = [name for name in SCORES if name in metrics["test"]], self.console.print
        metric, parts, targets = names[0], ("train", "valid", "test"), metrics["data"]["targets"]

        def figure(scores: dict[str, float], name: str = metric) -> str:
            spread = scores.get(f"{name}_std")
            return show(name, scores[name]) + ("" if spread is None else f" ± {show(name, spread)}")

        if "folds" in metrics:
            say(f"mean of {len(metrics['folds'])} folds, each at the epoch chosen on its validation data")
        else:
            say(f"epoch {metrics['chosen_epoch']} was best on validation data")
        for name in names:
            say(f"{name}: " + ", ".join(f"{part} {figure(metrics[part], name)}" for part in parts))
            for target in targets if len(targets) > 1 and name == metric else []:
                say(f"  {printable(target)}: test {figure(metrics['test'], f'{metric}_{target}')}")
        for part in parts:
            if any(name.startswith("roc_auc") and value is None for name, value in metrics[part].items()):
                say(f"ROC-AUC is undefined where the {part} part has only one class; means leave such targets out")
        say(f"a constant guess gets {figure(metrics['constant_guess'])} on the test data")
        for rule, scores in metrics.get("chosen_on_test_data", {}).items():
            say(f"optimistic, chosen on test data ({rule.replace('_', ' ')}): {figure(scores)}")
        say(f"saved in {printable(folder)}")
