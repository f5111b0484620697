"""Fused, unpadded kernels for 3-WL graph networks."""

from g2n2_ext import nn, wl
from g2n2_ext.backends import use_backend
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.aggregate import pair_aggregate
from g2n2_ext.ops.assignment import Assignment, AssignmentStatus, linear_assignment
from g2n2_ext.ops.attention import pair_attention
from g2n2_ext.ops.linear import pair_linear
from g2n2_ext.ops.matching import matching_cdist, matching_distance
from g2n2_ext.ops.norm import node_norm, pair_norm
from g2n2_ext.ops.pool import node_pool, pair_pool
from g2n2_ext.ops.products import pair_matmul, pair_matvec
from g2n2_ext.ops.structure import pair_diag, pair_distances, pair_transpose, spread_graphs, spread_nodes, to_pairs
from g2n2_ext.ops.update import node_update, pair_update

__version__ = "0.1.0"

__all__ = [
    "Assignment",
    "AssignmentStatus",
    "PairLayout",
    "linear_assignment",
    "matching_cdist",
    "matching_distance",
    "nn",
    "node_norm",
    "node_pool",
    "node_update",
    "pair_aggregate",
    "pair_attention",
    "pair_diag",
    "pair_distances",
    "pair_linear",
    "pair_matmul",
    "pair_matvec",
    "pair_norm",
    "pair_pool",
    "pair_transpose",
    "pair_update",
    "spread_graphs",
    "spread_nodes",
    "to_pairs",
    "use_backend",
    "wl",
]
