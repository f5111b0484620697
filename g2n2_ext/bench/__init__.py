"""Benchmarks. `harness` compares any contenders and `report` shows the results; the rest applies them to layers."""

from g2n2_ext.bench.harness import Case, Comparison, Contender, Measurement, compare
from g2n2_ext.bench.report import print_summary, print_table, save_chart, save_json

__all__ = [
    "Case",
    "Comparison",
    "Contender",
    "Measurement",
    "compare",
    "print_summary",
    "print_table",
    "save_chart",
    "save_json",
]
