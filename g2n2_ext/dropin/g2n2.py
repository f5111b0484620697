"""The G²N² layer with its authors' constructor and call signature."""

from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from g2n2_ext import nn
from g2n2_ext.layout import Device, PairLayout
from g2n2_ext.native import are_ordinary

# A model passes one edge_index to every layer. Its entry, (layout, layout.pair_nodes()), lives as long as it does.
_layouts = WeakIdKeyDictionary()


class G2N2Layer(nn.G2N2Layer):
    """`nn.G2N2Layer` for code written against the published layer. `device` is not needed: `.to()` moves everything."""

    def __init__(
        self, nedgeinput: int, nedgeoutput: int, nnodeinput: int, nnodeoutput: int, device: Device = None
    ) -> None:
        super().__init__(nnodeinput, nnodeoutput, nedgeinput, nedgeoutput)

    @classmethod
    def from_published(cls, state_dict: Mapping[str, Tensor]) -> Self:
        plain = nn.G2N2Layer.from_published(state_dict)
        layer = cls(plain.pair_in, plain.pair_out, plain.node_in, plain.node_out).to(plain.L1.weight)
        layer.load_state_dict(state_dict)
        return layer

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        edge_index: Tensor,
        node_index: Tensor,
        C: Tensor,
        batch_node: Tensor,
        batch_edge: Tensor,
        num_node: Tensor | Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        """The new `x` and `C`, from node features `[N, nnodeinput]` and pair features `[P, nedgeinput]`.

        `num_node` holds each graph's size. `edge_index` is `[3, P]`: for each row of `C` its graph's first node, then
        its two nodes, graph by graph and row by row. The other indices follow from those two, and are not read.
        """
        find = torch.compiler.disable(_find_layout) if torch.compiler.is_compiling() else _find_layout
        layout = find(edge_index, num_node, C.device)
        layout.check_pairs("C", C, self.pair_in)
        return super().forward(x, C, layout)


def _find_layout(edge_index: Tensor, num_node: Tensor | Sequence[int], device: torch.device) -> PairLayout:
    if edge_index.dim() != 2 or len(edge_index) != 3:
        raise ValueError(f"edge_index must have shape [3, pairs], not {list(edge_index.shape)}")
    ends = edge_index[1:]
    # The values decide, not the tensor's identity: a buffer may have been refilled with another batch.
    layout, known = _layouts.get(edge_index, (None, None))
    if layout is not None and layout.device == device and torch.equal(ends, known):
        return layout
    layout = PairLayout.from_sizes(num_node, device)
    if not torch.equal(ends, known := layout.pair_nodes().to(ends)):
        raise ValueError("edge_index must list every pair of nodes of the graphs in num_node, in row-major order")
    if are_ordinary((layout.ptr, known)):  # else they belong to a transform or a mode, and must not outlive it
        _layouts[edge_index] = layout, known
    return layout
