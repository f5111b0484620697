"""The file around any checkpoint: a format name, a version, and checks against damage."""

import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from g2n2_ext.files import write_atomically

_ZIP_MAGIC = b"PK\x03\x04"


def save_checkpoint(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    """Save tensors and plain values under a format's name and version."""
    buffer = io.BytesIO()  # torch.save would report a full disk as an obscure RuntimeError
    torch.save({"format": kind, "version": version, **content}, buffer)
    write_atomically(path, buffer.getvalue())


def load_checkpoint(path: Path, kind: str, version: int) -> dict[str, Any]:
    """What `save_checkpoint` saved, on the CPU, running no code from the file. `version` is the newest understood."""
    foreign = f"{path} is not a {kind} checkpoint"
    with path.open("rb") as file:
        if not _ZIP_MAGIC.startswith(file.read(len(_ZIP_MAGIC))):
            raise ValueError(foreign)
        try:
            intact = zipfile.ZipFile(file).testzip() is None  # torch.load does not look at the checksums
        except Exception:  # damaged headers fail in many ways
            intact = False
        if not intact:
            raise ValueError(f"{path} is truncated or damaged")
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # so do other programs' archives and pickles
            raise ValueError(foreign) from error
    if not isinstance(content, dict) or content.get("format") != kind or not isinstance(content.get("version"), int):
        raise ValueError(foreign)
    if content["version"] > version:
        raise ValueError(
            f"{path} has the newer format version {content['version']}, and this release reads up to {version}: "
            "upgrade g2n2_ext"
        )
    return content
