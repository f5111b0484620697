"""An op's arguments as its methods take them, and as the flat list that autograd and the dispatcher need."""

import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

_SCHEMA_TYPES = {Tensor: "Tensor", Tensor | None: "Tensor?", bool: "bool", int: "int", float: "float", str: "str"}


def parameters_of(method: Callable) -> dict[str, Any]:
    """The annotated parameters of a method that follow its `layout`."""
    found = {name: parameter.annotation for name, parameter in inspect.signature(method).parameters.items()}
    names = list(found)
    return {name: found[name] for name in names[names.index("layout") + 1 :]}


def schema_of(parameters: dict[str, Any]) -> list[str]:
    """Their declarations for `torch.library`, with one for each of a named tuple's fields."""
    declared = []
    for name, kind in parameters.items():
        declared += (
            [f"{_SCHEMA_TYPES[kind]} {name}"] if kind in _SCHEMA_TYPES else schema_of(typing.get_type_hints(kind))
        )
    return declared


class Signature:
    """An op takes its features, then perhaps `weights`, which is a named tuple of tensors, and then its options."""

    def __init__(self, parameters: dict[str, Any]) -> None:
        self.feature_names = [name for name, kind in parameters.items() if kind in (Tensor, Tensor | None)]
        self.weights_type = parameters.get("weights")
        weight_kinds = {} if self.weights_type is None else typing.get_type_hints(self.weights_type)
        self.tensor_names = [*self.feature_names, *weight_kinds]
        self.optional_weights = [name for name, kind in weight_kinds.items() if kind is not Tensor]
        self.has_optional = bool(self.optional_weights) or Tensor | None in parameters.values()
        self.feature_count, self.tensor_count = len(self.feature_names), len(self.tensor_names)
        self.first_option = self.feature_count + (self.weights_type is not None)
        self.option_count = len(parameters) - self.first_option

    def weights(self, arguments: Sequence[Any]) -> Any:
        return () if self.weights_type is None else arguments[self.feature_count]

    def options(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return arguments[self.first_option :]

    def tensors(self, arguments: tuple) -> tuple:
        """The features and then each weight. Their gradients come in the same two forms."""
        if self.weights_type is None:
            return arguments[: self.feature_count]
        return *arguments[: self.feature_count], *arguments[self.feature_count]

    def arguments(self, tensors: Sequence[Any], options: Sequence[Any]) -> tuple:
        """The inverse of `tensors` and `options`."""
        if self.weights_type is None:
            return *tensors, *options
        return *tensors[: self.feature_count], self.weights_type._make(tensors[self.feature_count :]), *options
