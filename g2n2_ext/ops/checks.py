"""The checks of dtypes and weights that all pair ops share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from g2n2_ext.backends import FLOATS
from g2n2_ext.torch_internals import likeness_test

Shape = tuple[int, ...]

# For each op and input width a model has a few kinds of calls: in and out of autocast, frozen or not.
MOST_WIDTHS, MOST_KINDS = 256, 8


class WeightShapeError(ValueError):
    """A weight does not fit the op's inputs or its other weights. A layer then calls its submodules instead."""


class Checked(NamedTuple):
    """What a call needs to know of its features and weights, once they have passed their checks."""

    dtypes: frozenset[torch.dtype]
    # The features share a half type and all weights are float32, which kernels that compute in half types can load.
    is_mixed_precision: bool
    has_float32_weights: bool
    requires_grad: bool
    are_ordinary: bool  # so the dispatcher may be skipped
    are_contiguous: bool


def free_size(name: str, weight: Tensor, dims: int = 2, axis: int = 0) -> int:
    """A size that the caller chooses through a weight's shape."""
    if weight.dim() != dims or weight.shape[axis] == 0:
        raise WeightShapeError(f"{name} must have {dims} dimensions, none empty, not shape {list(weight.shape)}")
    return weight.shape[axis]


def check_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {tensor.dtype}")


def check_feature(name: str, feature: Tensor) -> None:
    check_float(name, feature)
    if feature.shape[1] == 0:
        raise ValueError(f"{name} must have at least one channel")


def mixed_dtypes(names: Sequence[str], tensors: Sequence[Tensor | None]) -> TypeError:
    """The error for tensors that may not differ in dtype from the first, and do."""
    (first, dtype), *others = [(name, t.dtype) for name, t in zip(names, tensors, strict=True) if t is not None]
    name, other = next((name, other) for name, other in others if other != dtype)
    return TypeError(f"{name} is {other}, but {first} is {dtype}")


def check_weights(
    weights: Any, optional: Sequence[str], find_shapes: Callable[[], Sequence[Shape]], device: torch.device
) -> None:
    """Each field of the named tuple must be a float tensor of its shape on `device`, or None if it is `optional`."""
    for name, weight in zip(weights._fields, weights, strict=True):
        if not isinstance(weight, Tensor) and not (weight is None and name in optional):
            raise TypeError(f"{name} must be a tensor, not {type(weight).__name__}")
    for name, weight, shape in zip(weights._fields, weights, find_shapes(), strict=True):
        if weight is None:
            continue
        if weight.shape != shape:
            raise WeightShapeError(f"{name} must have shape {list(shape)} for these inputs, not {list(weight.shape)}")
        if weight.device != device:
            raise ValueError(f"{name} is on {weight.device}, but the layout is on {device}")
        check_float(name, weight)


def summarise(features: Sequence[Tensor], weights: Sequence[Tensor], are_ordinary: bool) -> Checked:
    tensors = *features, *weights
    has_float32_weights = all([weight.dtype == torch.float32 for weight in weights])
    share_half_type = all([feature.dtype == features[0].dtype for feature in features]) and features[0].itemsize < 4
    return Checked(
        dtypes=frozenset([tensor.dtype for tensor in tensors]),
        is_mixed_precision=has_float32_weights and share_half_type,
        has_float32_weights=has_float32_weights,
        requires_grad=any([tensor.requires_grad for tensor in tensors]),
        are_ordinary=are_ordinary,
        are_contiguous=are_ordinary and all([tensor.is_contiguous() for tensor in tensors]),
    )


class KnownCalls:
    """Remembers the kinds of tensors that passed an op's checks, which take longer than a small kernel does.

    Two calls are of a kind if they differ only in their values and in how many rows their features have.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, list[tuple[Callable[..., bool], Checked]]] = {}

    def find(self, key: Hashable, tensors: Sequence[Tensor]) -> Checked | None:
        """`key` tells which optional tensors were left out. Anything else in it only shortens the search."""
        for is_like, checked in self._known.get(key, ()):
            if is_like(*tensors):
                return checked
        return None

    def add(self, key: Hashable, features: Sequence[Tensor], weights: Sequence[Tensor], checked: Checked) -> None:
        # A feature of one row is contiguous at any stride, and so says nothing of longer ones.
        is_typical = checked.are_contiguous and all([feature.shape[0] > 1 for feature in features])
        if is_typical and (is_like := likeness_test(features, weights)):
            if len(self._known) >= MOST_WIDTHS:
                self._known.clear()
            # A new list, because another thread may be reading the old one.
            self._known[key] = [(is_like, checked), *self._known.get(key, ())][:MOST_KINDS]
