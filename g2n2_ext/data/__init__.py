"""Reading data sets, encoding them, and making batches."""

from g2n2_ext.data.encoding import Encoding
from g2n2_ext.data.graphs import Graphs
from g2n2_ext.data.molecule_table import read_molecule_table
from g2n2_ext.data.resident import ResidentGraphs
from g2n2_ext.data.sampler import PairBudgetSampler
from g2n2_ext.data.splits import Split, split_graphs
from g2n2_ext.data.tu import read_tu

__all__ = [
    "Encoding",
    "Graphs",
    "PairBudgetSampler",
    "ResidentGraphs",
    "Split",
    "read_molecule_table",
    "read_tu",
    "split_graphs",
]
