"""Layers and models."""

from g2n2_ext.nn.attention import EdgeAttention, EdgeTransformer
from g2n2_ext.nn.g2n2 import G2N2, G2N2Layer
from g2n2_ext.nn.gnome import GNOME
from g2n2_ext.nn.ppgn import PPGN, PPGNLayer
from g2n2_ext.nn.triangle import TriangleMultiplication

__all__ = [
    "G2N2",
    "GNOME",
    "PPGN",
    "EdgeAttention",
    "EdgeTransformer",
    "G2N2Layer",
    "PPGNLayer",
    "TriangleMultiplication",
]
