"""`g2n2 train` as one call, for PyG graphs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from g2n2_ext.data.pyg import from_pyg
from g2n2_ext.devices import choose_device
from g2n2_ext.train.checkpoint import Checkpoint
from g2n2_ext.train.folder import resumed_checkpoint
from g2n2_ext.train.loop import Observer
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.run import train_run
from g2n2_ext.train.settings import Settings


def fit(
    dataset: Iterable[Any],
    out: Path | str,
    *,
    split: Sequence[str] | None = None,
    device: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    observer: Observer | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train on a sequence of PyG `Data`, fill the folder `out`, and return what its `metrics.json` holds.

    Args:
        split: "train", "valid" or "test" for each graph. By default the split is random, 80/10/10.
        settings: fields of `Settings`, such as `epochs`, `layers` or `task`. A resumed run keeps those left out.
    """
    earlier = resumed_checkpoint(Path(out), overwrite) if resume else None
    given: dict[str, Any] = {name: tuple(one) if isinstance(one, list) else one for name, one in settings.items()}
    chosen = replace(Checkpoint.load(earlier).settings if earlier else Settings(), **given)
    graphs, ranks = from_pyg(dataset, chosen.task, split), Ranks(choose_device(device))
    return train_run(graphs, chosen, Path(out), ranks, resume=resume, overwrite=overwrite, observer=observer)
