"""Which device a command runs on."""

import functools
import os
import warnings

import torch


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@functools.cache
def warn_once(message: str) -> None:
    """Python's own filter forgets a warning whenever a library changes the filters."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)


@functools.cache
def gpu_obstacle(index: int) -> str | None:
    """Why a GPU that torch lists cannot run torch's own kernels, as with an old driver."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except (RuntimeError, AssertionError) as error:  # a torch without CUDA asserts
        return f"cuda:{index} cannot start: {first_line(error)}"
    return None


def choose_device(name: str | None = None) -> torch.device:
    """The named device, or else this rank's GPU if every rank on this machine has one that starts, or else the CPU."""
    count = torch.cuda.device_count()
    if name == "cpu" or (name is None and count < int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        return torch.device("cpu")
    wanted = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name in (None, "cuda") else name
    listed = [f"cuda:{index}" for index in range(count)]
    if wanted not in listed:
        raise ValueError(f"there is no device {wanted!r}; this machine has {', '.join(['cpu', *listed])}")
    if (obstacle := gpu_obstacle(listed.index(wanted))) is None:
        return torch.device(wanted)
    if name is not None:
        raise ValueError(obstacle)
    warn_once(f"running on the CPU, because {obstacle}")
    return torch.device("cpu")
