"""Integer labels, such as the kinds of atoms and bonds, as features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from g2n2_ext.nn.fusion import check_widths
from g2n2_ext.offsets import as_integers
from g2n2_ext.torch_internals import assert_async


class LabelEmbedding(nn.Module):
    """The sum of an embedding for each column of labels. Errors call the labels `name`, and their counts `option`."""

    def __init__(self, kinds: int | Sequence[int], channels: int, name: str, option: str) -> None:
        super().__init__()
        kinds = list(kinds) if isinstance(kinds, Sequence) else [kinds]
        for count in kinds or [0]:
            check_widths(**{option: count})
        self.name, self.option, self.kinds = name, option, kinds
        self.columns = nn.ModuleList(nn.Embedding(count, channels) for count in kinds)

    def forward(self, labels: Tensor | None, check: bool = True) -> Tensor:
        """`[rows, channels]` from `[rows]` or `[rows, columns]`. With `check=False` a bad label gives some row."""
        if labels is None:
            raise ValueError(f"{self.name} is missing, but {self.option} is {self.kinds}")
        labels = as_integers(self.name, labels[:, None] if labels.dim() == 1 else labels, dims=2)
        if labels.shape[1] != len(self.kinds):
            raise ValueError(f"{self.name} has {labels.shape[1]} columns, but {self.option} has {len(self.kinds)}")
        known = torch.stack([labels[:, column].clamp(0, count - 1) for column, count in enumerate(self.kinds)], 1)
        if check and torch.compiler.is_compiling():
            assert_async((known == labels).all(), f"{self.name} has a label outside the range of {self.option}")
        elif check and not torch.equal(known, labels):
            row, column = (known != labels).nonzero()[0].tolist()
            raise ValueError(
                f"{self.name} has the label {int(labels[row, column])} in column {column}, "
                f"but {self.option} allows 0 to {self.kinds[column] - 1}"
            )
        first, *others = (embed(known[:, column]) for column, embed in enumerate(self.columns))
        return sum(others, first) * len(self.kinds) ** -0.5  # the variance starts at 1, however many columns there are
