"""What each edit costs."""

import copy
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, fields
from typing import Any, Self, SupportsFloat

import torch
from torch import Tensor

from g2n2_ext.data.labels import Kind

Substitution = float | Callable[[Any, Any], float]


@dataclass(frozen=True)
class EditCosts:
    """Costs of at least 0, where `inf` forbids an edit. Keeping a label is free.

    A substitution cost is a number, or a function of two different labels, the old and the new.
    """

    node_insert: float = 1.0
    node_delete: float = 1.0
    node_substitute: Substitution = 1.0
    edge_insert: float = 1.0
    edge_delete: float = 1.0
    edge_substitute: Substitution = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            cost = getattr(self, field.name)
            if not (callable(cost) and field.name.endswith("substitute")):
                object.__setattr__(self, field.name, _checked(field.name, cost))

    def of(self, kind: Kind) -> tuple[float, float, Substitution]:
        """Inserting, deleting and substituting."""
        if kind == "node":
            return self.node_insert, self.node_delete, self.node_substitute
        return self.edge_insert, self.edge_delete, self.edge_substitute

    def substitution(self, kind: Kind, old: Hashable, new: Hashable) -> float:
        if old == new:
            return 0.0
        cost = self.of(kind)[2]
        return _checked(f"{kind}_substitute({old!r}, {new!r})", cost(old, new)) if callable(cost) else cost

    def levels(self) -> list[float]:
        """The distinct costs that are positive finite numbers, ascending."""
        costs = (*self.of("node"), *self.of("edge"))
        return sorted({cost for cost in costs if not callable(cost) and 0 < cost < math.inf}) or [1.0]


def check_not_negative(name: str, number: Any, hint: str = "") -> float:
    if not isinstance(number, SupportsFloat):
        raise TypeError(f"{name} must be a number, not {number!r}")
    if not float(number) >= 0:
        raise ValueError(f"{name} must be at least 0{hint}, not {number}")
    return float(number)


def _checked(name: str, cost: Any) -> float:
    return check_not_negative(name, cost, ", or inf to forbid the edit")


class Prices:
    """The costs of one kind of edit, on tensors of label numbers that count from 1. 0 is no node, or no edge."""

    def __init__(self, costs: EditCosts, kind: Kind, labels: list[Hashable]) -> None:
        self.costs, self.kind, self.labels = costs, kind, [None, *labels]
        self.insert, self.delete, self.substitute = costs.of(kind)
        self.replace, self._backwards = self.insert + self.delete, False

    def reversed(self) -> Self:
        """The prices at which turning h into g costs what turning g into h costs at these."""
        other = copy.copy(self)
        other.insert, other.delete, other._backwards = self.delete, self.insert, not self._backwards
        return other

    def __call__(self, old: Tensor, new: Tensor) -> Tensor:
        """float64, broadcast. An edge is deleted and inserted again where that is cheaper than substituting it."""
        old, new = torch.broadcast_tensors(old, new)
        price = torch.zeros_like(old, dtype=torch.float64, memory_format=torch.contiguous_format)
        differ = old != new
        if callable(self.substitute):
            differ &= (old > 0) & (new > 0)
            count = len(self.labels)
            before, after = (new, old) if self._backwards else (old, new)
            codes, inverse = (before[differ] * count + after[differ]).unique(return_inverse=True)
            changes = ((self.labels[code // count], self.labels[code % count]) for code in codes.tolist())
            price[differ] = price.new_tensor([self.costs.substitution(self.kind, *pair) for pair in changes])[inverse]
        else:
            price.masked_fill_(differ, self.substitute)
        if self.kind == "edge":
            price.clamp_(max=self.replace)
        return price.masked_fill_((old == 0) & (new > 0), self.insert).masked_fill_((old > 0) & (new == 0), self.delete)
