"""A run's folder: it has one writer, and an earlier run stays whole until its replacement is finished."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from g2n2_ext.files import locked
from g2n2_ext.train.checkpoint import MODEL

METRICS, CURVE, TEST_PLOT = "metrics.json", "learning_curve.png", "test_predictions.png"
REPLACEMENT = "replacement.partial"  # the subfolder in which --overwrite trains
_INCOMING = ".replacement.finished"  # its name while its files move up
_RUNS = Path("runs")


def _numbered_folders(name: str) -> dict[int, Path]:
    """runs/NAME, runs/NAME-2 and so on, as far as they exist."""
    matches = (re.fullmatch(rf"{re.escape(name)}(?:-([1-9][0-9]*))?", path.name) for path in _RUNS.glob("*"))
    return {int(match[1] or 1): _RUNS / match[0] for match in matches if match}


def new_folder(name: str) -> Path:
    """Creates the next of the numbered folders. Of two runs that start together, only one can create it."""
    _RUNS.mkdir(exist_ok=True)
    for number in itertools.count(max(_numbered_folders(name), default=0) + 1):
        folder = _RUNS / (name if number == 1 else f"{name}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def latest_folder(name: str) -> Path | None:
    return max(_numbered_folders(name).items(), default=(0, None))[1]


def earlier_checkpoints(folder: Path) -> list[Path]:
    return [*folder.glob(MODEL), *sorted(folder.glob(f"fold-*/{MODEL}"))]


def resumed_checkpoint(folder: Path, overwrite: bool) -> Path | None:
    """The one whose settings a resumed run keeps."""
    return next(iter(earlier_checkpoints(folder / REPLACEMENT if overwrite else folder)), None)


def _run_files(folder: Path) -> list[Path]:
    return [*earlier_checkpoints(folder), *folder.glob(METRICS), *folder.glob(CURVE), *folder.glob(TEST_PLOT)]


@contextlib.contextmanager
def own_folder(folder: Path, resume: bool, overwrite: bool) -> Iterator[Path]:
    """Locks `folder`, and gives the folder to train in. A replacement moves up if the block ends without an error."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, but --out must name a folder")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / ".lock", folder):
        _move_up(folder)  # a kill may have cut it short
        working = _working_folder(folder, resume, overwrite)
        working.mkdir(exist_ok=True)
        try:
            yield working
        finally:
            _remove_empty([*working.glob("fold-*"), folder / REPLACEMENT])
        if working != folder:
            successors = {folder / path.relative_to(working) for path in _run_files(working)}
            for stale in set(_run_files(folder)) - successors:
                stale.unlink()
            _remove_empty(list(folder.glob("fold-*")))
            working.rename(folder / _INCOMING)
            _move_up(folder)


def _working_folder(folder: Path, resume: bool, overwrite: bool) -> Path:
    replacement = folder / REPLACEMENT
    unfinished = earlier_checkpoints(replacement)
    if resume and overwrite:
        if not unfinished:
            raise ValueError(f"{folder} holds no unfinished replacement, so choose either --resume or --overwrite")
        return replacement
    if resume and unfinished:
        raise ValueError(
            f"{folder} holds a run and its unfinished replacement: add --overwrite to go on with the replacement, "
            f"or delete {replacement} to go on with the earlier run"
        )
    if not (_run_files(folder) or unfinished):
        return folder
    if overwrite:
        shutil.rmtree(replacement, ignore_errors=not replacement.exists())
        return replacement
    if not resume:
        raise ValueError(f"{folder} holds an earlier run: add --resume or --overwrite, or choose another --out")
    if not earlier_checkpoints(folder):
        raise ValueError(f"{folder} holds results but no {MODEL} to resume from")
    return folder


def _move_up(folder: Path) -> None:
    """Only renames, so that it can be repeated after a kill."""
    incoming = folder / _INCOMING
    for path in _run_files(incoming):
        target = folder / path.relative_to(incoming)
        target.parent.mkdir(exist_ok=True)
        path.replace(target)
    shutil.rmtree(incoming, ignore_errors=True)


def _remove_empty(folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


@contextlib.contextmanager
def fresh_folder(name: str) -> Iterator[Path]:
    """A `new_folder`, which is removed again if the run leaves nothing in it."""
    folder = new_folder(name)
    try:
        yield folder
    finally:
        _remove_empty([folder])
