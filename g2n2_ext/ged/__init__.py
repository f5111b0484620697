"""Graph edit distance: certified bounds with edit paths, the learned GNOME distance, and nearest-graph search."""

from g2n2_ext.ged.bounds import EditDistances, edit_distance
from g2n2_ext.ged.costs import EditCosts
from g2n2_ext.ged.edits import Edit, apply_edits, edit_path
from g2n2_ext.ged.learned import LearnedDistance
from g2n2_ext.ged.search import GraphIndex, Neighbors

__all__ = [
    "Edit",
    "EditCosts",
    "EditDistances",
    "GraphIndex",
    "LearnedDistance",
    "Neighbors",
    "apply_edits",
    "edit_distance",
    "edit_path",
]
