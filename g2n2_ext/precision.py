"""Casts, and keeping autocast out of internal products."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def is_autocast_on(device: torch.device) -> bool:
    kind = device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if is_autocast_on(device) else nullcontext()


def cast(value: Any, dtype: torch.dtype) -> Any:
    """A tensor, or a named tuple of them, in `dtype`. Anything else stays as it is."""
    if isinstance(value, tuple):
        return type(value)(*[cast(part, dtype) for part in value])
    return value.to(dtype) if isinstance(value, Tensor) and value.dtype != dtype else value
