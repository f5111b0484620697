"""Fused, unpadded kernels for 3-WL graph networks."""

from g2n2_ext.backends import use_backend
from g2n2_ext.layout import PairLayout

__all__ = [
    "PairLayout",
    "use_backend",
]
