"""Output files: claimed before the work starts, and replaced whole or not at all."""

import errno
import fcntl
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # some cluster file systems are mounted without them


def write_atomically(path: Path, content: bytes | Iterable[bytes]) -> None:
    """Replace `path`. After a kill, Ctrl-C or a full disk it holds either its old content or all of the new.

    A symbolic link stays, and its target is replaced. A pipe or a device is written to.
    """
    pieces = [content] if isinstance(content, bytes) else content
    try:
        if _is_stream(path):
            with path.open("ab") as stream:
                stream.writelines(pieces)
        else:
            _replace(Path(os.path.realpath(path)), pieces)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def _is_stream(path: Path) -> bool:
    # /dev/stdout leads to an ordinary file when the shell redirects it, but that file is not ours to replace.
    descriptor = os.path.abspath(path).startswith(("/dev/fd/", "/dev/stdout", "/dev/stderr"))
    return descriptor or path.is_fifo() or path.is_char_device()


def _replace(path: Path, pieces: Iterable[bytes]) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            if path.is_file():
                shutil.copymode(path, partial)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, f"{json.dumps(content, indent=2, allow_nan=False)}\n".encode())


def save_figure(figure: "Figure", path: Path) -> None:
    """Write atomically, in the format that the suffix names."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:] or "png", dpi=130)
    write_atomically(path, buffer.getvalue())


@contextmanager
def claim_output(path: Path | None, overwrite: bool) -> Iterator[None]:
    """Check, before any work, that a command may write this file, and keep other commands off it meanwhile."""
    if path is None or _is_stream(path):
        yield
        return
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    with locked(target.with_name(f".{target.name}.lock"), path):
        if target.exists() and not overwrite:
            raise ValueError(f"{path} exists: add --overwrite, or choose another name")
        yield


@contextmanager
def locked(lock_file: Path, guarded: Path) -> Iterator[None]:
    """Be the only writer of `guarded`, or raise ValueError. The system frees the lock of a process that is killed."""
    while True:
        try:
            file = lock_file.open("ab")
        except OSError as error:
            raise OSError(f"cannot write {guarded}: {error.strerror}") from error
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another command is writing {guarded}: wait, or choose another name") from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            if os.fstat(file.fileno()).st_nlink:  # else the last holder has just deleted it, and we start again
                try:
                    yield
                finally:
                    lock_file.unlink(missing_ok=True)
                return
