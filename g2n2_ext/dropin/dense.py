"""The Edge Transformer's attention and Boltz's triangle modules, as they are called on `[B, n, n, C]`."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from g2n2_ext import nn
from g2n2_ext.dropin.ppgn import equal_layout
from g2n2_ext.layout import PairLayout


class EdgeAttention(nn.EdgeAttention):
    """`nn.EdgeAttention` as the Edge Transformer's authors build and call it."""

    def __init__(self, embed_dim: int, num_heads: int, dropout: float) -> None:
        super().__init__(embed_dim, num_heads, dropout)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`[B, n, n, C]`, as each input. `mask` is `[B, n, n, n]`, and true where a triple of nodes touches padding.

        Padding is not read, and comes out as zero.
        """
        graphs, size = _check_dense("query", query, self.channels)
        for name, dense in ("key", key), ("value", value):
            if dense.shape != query.shape:
                raise ValueError(f"{name} must have the shape of query, {list(query.shape)}, not {list(dense.shape)}")
        layout = equal_layout(graphs, size, query.device) if mask is None else _layout_of_triples(mask, graphs, size)
        pairs = layout.from_dense(query, channels_last=True)
        others = [pairs if dense is query else layout.from_dense(dense, channels_last=True) for dense in (key, value)]
        return layout.to_dense(self._attend(pairs, others[0], others[1], layout), channels_last=True, size=size)


class FastEdgeAttention(EdgeAttention):
    """The same under the names of the authors' compiled variant, which their layers use."""

    _NAMES = ("qlin", "klin", "v1lin", "v2lin", "olin")

    def __init__(self, embed_dim: int, num_heads: int, dropout: float) -> None:
        super().__init__(embed_dim, num_heads, dropout)
        (linears,) = self.children()
        del self.linears
        for name, linear in zip(self._NAMES, linears.children(), strict=True):
            self.add_module(name, linear)

    @property
    def linears(self) -> list[Any]:  # type: ignore[override]
        return [getattr(self, name) for name in self._NAMES]

    def reset_parameters(self) -> None:
        for linear in self.linears:
            linear.reset_parameters()


class _DenseTriangle(nn.TriangleMultiplication):
    _direction: ClassVar[str]

    def __init__(self, dim: int = 128) -> None:
        super().__init__(dim, self._direction)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As in AlphaFold, the gates start half open and the result starts at zero."""
        super().reset_parameters()
        deviation = self.channels**-0.5 / 0.8796  # which is the deviation of a unit normal that is cut off at ±2
        torch.nn.init.trunc_normal_(self.p_in.weight, std=deviation, a=-2 * deviation, b=2 * deviation)
        for linear in self.g_in, self.p_out, self.g_out:
            torch.nn.init.zeros_(linear.weight)

    def forward(self, x: Tensor, mask: Tensor | None, use_kernels: bool = False) -> Tensor:  # type: ignore[override]
        """`[B, n, n, C]`, as `x`. `mask` is `[B, n, n]`, and 1 for the pairs of each graph's first nodes.

        As in Boltz, padding gets the result for a product of zero. `use_kernels` changes nothing.
        """
        graphs, size = _check_dense("x", x, self.channels)
        if mask is not None and mask.shape != x.shape[:3]:
            raise ValueError(f"mask must have shape {list(x.shape[:3])}, not {list(mask.shape)}")
        layout = equal_layout(graphs, size, x.device) if mask is None else PairLayout.from_mask(mask)
        pairs = super().forward(layout.from_dense(x, channels_last=True), layout)
        out = layout.to_dense(pairs, channels_last=True, size=size)
        if mask is None or layout.num_pairs == mask.numel():
            return out
        padding = (mask == 0).nonzero(as_tuple=True)
        normed = self.norm_in(x[padding])
        return out.index_put(padding, self._gated_result(normed, x.new_zeros(1, self.channels)).to(out.dtype))


class TriangleMultiplicationOutgoing(_DenseTriangle):
    """`nn.TriangleMultiplication(dim, "outgoing")` as Boltz builds and calls it."""

    _direction = "outgoing"


class TriangleMultiplicationIncoming(_DenseTriangle):
    """`nn.TriangleMultiplication(dim, "incoming")` as Boltz builds and calls it."""

    _direction = "incoming"


def _check_dense(name: str, dense: Tensor, channels: int) -> tuple[int, int]:
    """B and n."""
    if dense.dim() != 4 or dense.shape[1] != dense.shape[2] or dense.shape[3] != channels:
        raise ValueError(f"{name} must have shape [B, n, n, {channels}], not {list(dense.shape)}")
    return dense.shape[0], dense.shape[1]


def _layout_of_triples(mask: Tensor, graphs: int, size: int) -> PairLayout:
    if mask.shape != (graphs, size, size, size) or mask.dtype != torch.bool:
        wanted = [graphs, size, size, size]
        raise ValueError(f"mask must be boolean and of shape {wanted}, not {mask.dtype} of {list(mask.shape)}")
    sizes = (~mask.diagonal(dim1=1, dim2=2).diagonal(dim1=1, dim2=2)).sum(1)
    padding = torch.arange(size, device=mask.device) >= sizes[:, None]
    if not torch.equal(mask, padding[:, :, None, None] | padding[:, None, :, None] | padding[:, None, None]):
        raise ValueError(
            "mask must be true for exactly the triples that touch padding, and each graph's padding must follow its "
            "real nodes. Other patterns of attention are not supported"
        )
    return PairLayout.from_sizes(sizes)
