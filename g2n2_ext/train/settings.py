"""Everything that decides a run's result, apart from the data."""

import math
from dataclasses import dataclass, replace
from typing import Self

MODELS = ("g2n2", "ppgn", "edge-transformer", "grammar")
REDUCTIONS = ("sum", "mean", "max")
NORMS = ("none", "layer", "graph")
TASKS, SPLITS = ("regression", "binary", "classes"), ("random", "scaffold")
TABLE_SETTINGS = ("task", "smiles", "split", "split_column")
MAX_WIDTH, MAX_HEAD_WIDTH, MAX_LAYERS = 1024, 16_384, 64  # a G²N² layer has width³ weights


@dataclass(frozen=True)
class Settings:
    model: str = "g2n2"
    grammar: str | None = None  # the text, for model="grammar"
    layers: int = 3
    width: int = 32
    pair_width: int | None = None  # the same as `width` if None
    head: tuple[int, ...] = (256, 128)
    reduce: str | None = None  # None leaves it to `for_task`
    residual: bool = False
    norm: str | None = None  # None leaves it to the model
    attention_heads: int = 8  # for model="edge-transformer"
    epochs: int = 30
    batch_size: int = 32
    max_pairs: int = 2**19
    learning_rate: float = 1e-3
    decay: float = 0.9
    patience: int = 4
    seed: int = 0
    folds: int | None = None
    rotate_validation: bool = True  # see `split_graphs`
    targets: tuple[str, ...] = ()  # all of them if empty
    task: str | None = None  # None leaves it to the targets' values
    smiles: str | None = None  # a table's column of molecules
    split: str | None = None  # None takes a table's split column if it has one
    split_column: str | None = None

    def __post_init__(self) -> None:
        named = {"model": MODELS, "reduce": REDUCTIONS, "norm": NORMS, "task": TASKS, "split": SPLITS}
        for name, choices in named.items():
            if getattr(self, name) not in (*choices, None):
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if (self.model == "grammar") != (self.grammar is not None):
            raise ValueError("give either --model g2n2, ppgn or edge-transformer, or --grammar FILE")
        if self.split_column and self.split:
            raise ValueError("give either --split or --split-column")
        if self.folds and (self.split_column or self.split == "scaffold"):
            raise ValueError("--folds draws its own random splits: leave out --split-column and --split scaffold")
        ranges = [
            ("layers", self.layers, 1, MAX_LAYERS),
            ("width", self.width, 1, MAX_WIDTH),
            ("pair width", self.pair_width, 1, MAX_WIDTH),
            *(("a head width", width, 1, MAX_HEAD_WIDTH) for width in self.head),
            ("attention heads", self.attention_heads, 1, MAX_WIDTH),
            ("epochs", self.epochs, 1, math.inf),
            ("batch size", self.batch_size, 1, math.inf),
            ("max pairs", self.max_pairs, 1, math.inf),
            ("decay", self.decay, 0.01, 1),
            ("patience", self.patience, 0, math.inf),
            ("seed", self.seed, 0, 2**63 - 1),
            ("folds", self.folds, 2, math.inf),
        ]
        for name, value, low, high in ranges:
            if value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high:,}"
                raise ValueError(f"{name} must be {allowed}, not {value}")
        if not self.suits_heads(width := self.pair_width or self.width):
            raise ValueError(f"{self.attention_heads} --attention-heads do not divide the width of the pairs, {width}")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning rate must be positive and finite, not {self.learning_rate}")

    def suits_heads(self, pair_width: int) -> bool:
        return self.model != "edge-transformer" or pair_width % self.attention_heads == 0

    def for_task(self, classification: bool) -> Self:
        """With the pooling settled, so that a checkpoint records it.

        Regression targets often grow with the graph, which suits sums. For classes, one large graph's sum can swamp
        a batch: the training loss on PROTEINS was twice that with means.
        """
        default = "max" if self.model == "ppgn" else "mean" if classification else "sum"
        return replace(self, reduce=self.reduce or default)
