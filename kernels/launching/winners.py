"""The tiles that `g2n2 tune` found fastest, kept in the user's cache by card and version."""

import functools
import hashlib
import json
import operator
import os
import re
import warnings
from pathlib import Path

import triton

from g2n2_ext.files import write_json
from g2n2_ext.kernels.launching.cards import Card
from g2n2_ext.kernels.launching.tiles import Tiles


@functools.cache
def _kernels_version() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]


def path_of(card: Card) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser())
    name = re.sub(r"[^\w.]+", "-", f"{card.name} triton {triton.__version__} kernels {_kernels_version()}")
    return cache / "g2n2_ext" / "tiles" / f"{name}.json"


@functools.cache
def of(card: Card) -> dict[str, Tiles]:
    """By the text of a `Situation`. Plans that are built later see changes to this dictionary."""
    path = path_of(card)
    try:
        return {
            situation: Tiles._make(map(operator.index, Tiles(**tiles)))
            for situation, tiles in json.loads(path.read_bytes()).items()
        }
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        warnings.warn(
            f"g2n2_ext cannot read {path} ({error}), and uses its default tiles. Run `g2n2 tune` again.", stacklevel=2
        )
        return {}


def save(card: Card) -> None:
    path_of(card).parent.mkdir(parents=True, exist_ok=True)
    write_json(path_of(card), {situation: tiles._asdict() for situation, tiles in sorted(of(card).items())})
