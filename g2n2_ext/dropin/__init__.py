"""Replacements that keep the interface of the code they replace."""

from g2n2_ext.dropin.assignment import linear_sum_assignment

__all__ = [
    "linear_sum_assignment",
]
