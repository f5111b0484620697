"""Graph edit distance: bounds and exact distances with edit paths, the learned GNOME distance, and search."""

from g2n2_ext.ged.bounds import edit_distance
from g2n2_ext.ged.costs import EditCosts
from g2n2_ext.ged.edits import Edit, apply_edits, edit_path
from g2n2_ext.ged.learned import LearnedDistance
from g2n2_ext.ged.nearest import EditIndex, EditNeighbors
from g2n2_ext.ged.search import GraphIndex, Neighbors
from g2n2_ext.ged.stages import EditDistances, Interrupted

__all__ = [
    "Edit",
    "EditCosts",
    "EditDistances",
    "EditIndex",
    "EditNeighbors",
    "GraphIndex",
    "Interrupted",
    "LearnedDistance",
    "Neighbors",
    "apply_edits",
    "edit_distance",
    "edit_path",
]
