"""Fused, unpadded kernels for 3-WL graph networks."""

from g2n2_ext.backends import use_backend
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.assignment import Assignment, AssignmentStatus, linear_assignment
from g2n2_ext.ops.matching import matching_cdist, matching_distance

__all__ = [
    "Assignment",
    "AssignmentStatus",
    "PairLayout",
    "linear_assignment",
    "matching_cdist",
    "matching_distance",
    "use_backend",
]
