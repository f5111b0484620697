"""Layers and models."""

from g2n2_ext.nn.g2n2 import G2N2, G2N2Layer
from g2n2_ext.nn.gnome import GNOME
from g2n2_ext.nn.ppgn import PPGN, PPGNLayer

__all__ = ["G2N2", "GNOME", "PPGN", "G2N2Layer", "PPGNLayer"]
