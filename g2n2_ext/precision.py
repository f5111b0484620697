"""Casts, and keeping autocast out of internal products."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn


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


def weight_dtype(modules: Iterable[nn.Module]) -> torch.dtype:
    """That of the first floating-point weight in these modules, or else the default. A replica of `DataParallel` has
    no parameters, only attributes."""
    for module in modules:
        weight = getattr(module, "weight", None)
        for tensor in [weight] if isinstance(weight, Tensor) else module.parameters(recurse=False):
            if tensor.is_floating_point():
                return tensor.dtype
    return torch.get_default_dtype()


def cast_features(features: Any, dtype: torch.dtype) -> Any:
    """A floating-point tensor in `dtype`. Anything else stays as it is, for a later check to name."""
    return cast(features, dtype) if isinstance(features, Tensor) and features.is_floating_point() else features
