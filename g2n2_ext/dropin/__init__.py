"""Replacements that keep the interface of the code they replace."""

from g2n2_ext.dropin.assignment import linear_sum_assignment
from g2n2_ext.dropin.dense import (
    EdgeAttention,
    FastEdgeAttention,
    TriangleMultiplicationIncoming,
    TriangleMultiplicationOutgoing,
)
from g2n2_ext.dropin.g2n2 import G2N2Layer
from g2n2_ext.dropin.patching import patch
from g2n2_ext.dropin.ppgn import RegularBlock

__all__ = [
    "EdgeAttention",
    "FastEdgeAttention",
    "G2N2Layer",
    "RegularBlock",
    "TriangleMultiplicationIncoming",
    "TriangleMultiplicationOutgoing",
    "linear_sum_assignment",
    "patch",
]
