"""The k-dimensional Weisfeiler-Leman test, in the numbering where 2-WL is as strong as colour refinement."""

from g2n2_ext.wl.refinement import MAX_TUPLES, classes, confused_pairs, distinguishes

__all__ = ["MAX_TUPLES", "classes", "confused_pairs", "distinguishes"]
