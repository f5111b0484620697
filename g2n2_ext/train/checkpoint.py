"""What `model.pt` holds, and the model that it describes."""

import functools
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from g2n2_ext.data import Encoding
from g2n2_ext.nn import G2N2, PPGN, EdgeTransformer
from g2n2_ext.nn.model import PairModel
from g2n2_ext.train.checkpoint_file import load_checkpoint, save_checkpoint
from g2n2_ext.train.settings import Settings

FORMAT, VERSION = "g2n2 train", 3
MODEL = "model.pt"  # a checkpoint's name in a run's folder
WRITING_SHARE = 0.05  # of the run's time, at most


def build_model(settings: Settings, encoding: Encoding) -> PairModel:
    """A new model on the CPU, whose weights depend on the seed alone."""
    build: Callable[..., PairModel] = PPGN if settings.model == "ppgn" else G2N2
    if settings.model == "edge-transformer":
        build = functools.partial(EdgeTransformer, heads=settings.attention_heads)
    if settings.grammar is not None:
        from g2n2_ext.grammar import GrammarModel, parse_grammar

        build = functools.partial(GrammarModel, parse_grammar(settings.grammar))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        return build(
            encoding.node_channels,
            settings.width,
            settings.layers,
            encoding.out_channels,
            edge_dim=encoding.edges.width or None,
            reduce=settings.reduce,
            pair_channels=settings.pair_width,
            distances=encoding.distances,
            directed=encoding.directed,
            head_channels=settings.head,
            residual=settings.residual,
            norm=settings.norm,
        )


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    encoding: Encoding
    weights: dict[str, Tensor]  # of the epoch chosen so far
    fingerprint: str  # of the data set
    history: list[dict[str, float]]  # an entry per finished epoch
    trainer: dict[str, Any]  # the last epoch's weights and optimiser state, to resume from

    def save(self, path: Path) -> None:
        content = vars(self) | {"settings": asdict(self.settings), "encoding": asdict(self.encoding)}
        save_checkpoint(path, FORMAT, VERSION, content)

    @classmethod
    def load(cls, path: Path | str) -> Self:
        saved = load_checkpoint(Path(path), FORMAT, VERSION)
        try:
            if saved["version"] == 1:  # a resumed run must keep its splits
                saved["settings"] |= {"rotate_validation": False}
            settings, encoding = Settings(**saved["settings"]), Encoding.from_dict(saved["encoding"])
            return cls(settings, encoding, saved["weights"], saved["fingerprint"], saved["history"], saved["trainer"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} is a damaged checkpoint: {error!r}") from error

    def model(self) -> PairModel:
        """The chosen epoch's model, on the CPU and in evaluation mode."""
        model = build_model(self.settings, self.encoding)
        try:
            model.load_state_dict(self.weights)
        except (RuntimeError, TypeError) as error:
            raise ValueError("the checkpoint is damaged: its weights do not fit its settings") from error
        return model.eval()


class CheckpointWriter:
    """Saves every epoch, unless epochs are so short that writing would slow the run. The last is saved on any exit."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unsaved: Checkpoint | None = None
        self._due = 0.0

    def offer(self, checkpoint: Checkpoint) -> None:
        self._unsaved = checkpoint
        if (start := time.monotonic()) >= self._due:
            self._flush()
            self._due = start + (time.monotonic() - start) / WRITING_SHARE

    def _flush(self) -> None:
        if self._unsaved is not None:
            self._unsaved.save(self.path)
            self._unsaved = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._flush()
