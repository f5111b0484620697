"""Triangle multiplication (Jumper et al., Highly accurate protein structure prediction with AlphaFold, 2021)."""

from torch import Tensor, nn

from g2n2_ext.backends.contract import TriangleWeights
from g2n2_ext.layout import PairLayout, check_layout
from g2n2_ext.nn.fusion import check_widths, try_fused
from g2n2_ext.nn.g2n2 import _LayerNorm
from g2n2_ext.ops.products import pair_matmul
from g2n2_ext.ops.triangle import TRIANGLE
from g2n2_ext.torch_internals import plain_parameters, submodules

DIRECTIONS = ("outgoing", "incoming")
_NAMES = ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out")
_KINDS = (_LayerNorm, nn.Linear, nn.Linear) * 2


class TriangleMultiplication(nn.Module):
    """From `[P, channels]` to the same shape, with the submodule names of Boltz:

        z      = norm_in(pairs)
        [a, b] = p_in(z) ⊙ sigmoid(g_in(z))
        out    = p_out(norm_out(a · bᵀ)) ⊙ sigmoid(g_out(z))

    That is the `direction` "outgoing". For "incoming", the product is aᵀ · b.
    """

    def __init__(self, channels: int, direction: str = "outgoing") -> None:
        super().__init__()
        check_widths(channels=channels)
        if direction not in DIRECTIONS:
            raise ValueError(f"direction must be 'outgoing' or 'incoming', not {direction!r}")
        self.channels, self.direction = channels, direction
        self.norm_in = _LayerNorm(channels)
        self.p_in, self.g_in = (nn.Linear(channels, 2 * channels, bias=False) for _ in range(2))
        self.norm_out = _LayerNorm(channels)
        self.p_out, self.g_out = (nn.Linear(channels, channels, bias=False) for _ in range(2))

    def reset_parameters(self) -> None:
        for name in _NAMES:
            getattr(self, name).reset_parameters()

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.direction!r}"

    def forward(self, pairs: Tensor, layout: PairLayout) -> Tensor:
        incoming, weights = self.direction == "incoming", self._fused_weights()
        if weights and (out := try_fused(TRIANGLE, layout, pairs, weights, incoming)) is not None:
            return out
        check_layout(layout)
        layout.check_pairs("pairs", pairs, self.channels)
        normed = self.norm_in(layout.mask_pairs(pairs))
        a, b = (self.p_in(normed) * self.g_in(normed).sigmoid()).chunk(2, 1)
        return layout.mask_pairs(self._gated_result(normed, pair_matmul(a, b, layout, incoming, not incoming)))

    def _gated_result(self, normed: Tensor, product: Tensor) -> Tensor:
        return self.p_out(self.norm_out(product)) * self.g_out(normed).sigmoid()

    def _fused_weights(self) -> TriangleWeights | None:
        parts = submodules(self)
        if not (found := plain_parameters([parts[name] for name in _NAMES], _KINDS)):
            return None
        tensors = []
        for name, kind, parameters in zip(_NAMES, _KINDS, found, strict=True):
            if kind is nn.Linear and parameters["bias"] is None:
                tensors.append(parameters["weight"])
            elif kind is _LayerNorm and parameters["bias"] is not None and parts[name].has_kernel_eps:
                tensors += parameters["weight"], parameters["bias"]
            else:
                return None
        return TriangleWeights(*tensors)
