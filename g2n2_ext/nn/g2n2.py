"""G²N² (Piquenot et al., arXiv 2303.01590)."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from g2n2_ext.backends.contract import NORM_EPS, G2N2Weights
from g2n2_ext.backends.formulas import layer_norm
from g2n2_ext.layout import PairLayout, check_layout
from g2n2_ext.nn.fusion import check_widths, try_fused
from g2n2_ext.nn.model import PairModel
from g2n2_ext.ops.aggregate import pair_aggregate
from g2n2_ext.ops.g2n2_layer import G2N2_LAYER
from g2n2_ext.ops.products import pair_matmul
from g2n2_ext.ops.structure import pair_diag
from g2n2_ext.torch_internals import plain_parameters, submodules

EXPANSION = 4  # an MLP's hidden width over the layer's input width
# With `keep_amplitude`, LayerNorm is nearly linear on rows of small variance, and its weights start at these gains.
# With gains of 1, features would fade from layer to layer.
AMPLITUDE_EPS, AMPLITUDE_PAIR_GAIN, AMPLITUDE_NODE_GAIN = 1.0, 3.0, 4.0


class _LayerNorm(nn.LayerNorm):
    """Notes whether the fused ops take `eps`. Under `dynamic=True`, comparing floats in `forward` compiles twice."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "eps":
            self.has_kernel_eps: bool = value == NORM_EPS
            self.is_fusable: bool = NORM_EPS <= value <= AMPLITUDE_EPS

    def forward(self, hidden: Tensor) -> Tensor:
        return layer_norm(hidden, self.weight, self.bias, self.eps)


_MLP_KINDS = (nn.Sequential, nn.Linear, _LayerNorm, nn.GELU, nn.Linear)


def update_mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """The MLP that `pair_update` and `node_update` compute."""
    return nn.Sequential(
        nn.Linear(inputs, hidden, bias=False),
        _LayerNorm(hidden, eps=NORM_EPS),
        nn.GELU(),
        nn.Linear(hidden, outputs, bias=False),
    )


def mlp_weights(mlp: nn.Module) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
    """The four weights of an `update_mlp`, or None if it no longer computes what the fused ops do."""
    parts = (mlp, *submodules(mlp).values())
    if len(parts) != len(_MLP_KINDS) or not (found := plain_parameters(parts, _MLP_KINDS)):
        return None
    (_, _, norm, gelu, _), (_, first, affine, _, last) = parts, found
    if not norm.is_fusable or gelu.approximate != "none" or first["bias"] is not None or last["bias"] is not None:
        return None
    scale, shift = affine["weight"], affine["bias"]
    if scale is None or shift is None:
        return None
    # The kernels have one eps. LayerNorm of h with another equals theirs of h √(NORM_EPS / eps).
    hidden = first["weight"] if norm.has_kernel_eps else first["weight"] * (NORM_EPS / cast(float, norm.eps)) ** 0.5
    return hidden, scale, shift, last["weight"]


def map_weights(maps: Sequence[nn.Module], kinds: Sequence[type]) -> list[Tensor] | None:
    """The weight of each map, or None unless all are plain, of their kinds, and without a bias."""
    weights = []
    for parameters in plain_parameters(maps, kinds) or ():
        if parameters.get("bias") is not None:
            return None
        weights.append(parameters["weight"])
    return weights or None


class Aggregation(nn.Module):
    """Σ_c pairs_c x W_c, with `weight` of shape `[pair_channels, in_channels, out_channels]`."""

    def __init__(self, pair_channels: int, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(pair_channels, in_channels, out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (6 / sum(self.weight.shape[1:])) ** 0.5  # Glorot's, for each channel's matrix
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, pairs: Tensor, x: Tensor, layout: PairLayout) -> Tensor:
        return pair_aggregate(pairs, x, self.weight, layout)


_MAP_KINDS = (*[nn.Linear] * 5, Aggregation)


class G2N2Layer(nn.Module):
    """One layer, on node features `[N, node_in]` and pair features `[P, pair_in]`.

        pairs' = mlp_edge[pairs, L1(pairs) ⊙ L2(pairs), diag(L5(x)), L3(pairs) · L4(pairs)]
        x'     = mlp_node(Σ_c pairs'_c x W_c)

    Submodules have the authors' names. If one is replaced or hooked, the layer calls them one by one, unfused.

    Args:
        keep_amplitude: make both LayerNorms divide by √(variance + 1), and fix the pairs' shift at zero. The usual
            LayerNorm erases a signal's amplitude, and blows the smallest value on a far pair up to a neighbour's size.
        lift: whether x reaches the pairs. Without it L5 is fixed at zero, so the pairs are filters of the graph alone.
    """

    def __init__(
        self,
        node_in: int,
        node_out: int,
        pair_in: int,
        pair_out: int,
        *,
        keep_amplitude: bool = False,
        lift: bool = True,
    ) -> None:
        super().__init__()
        check_widths(node_in=node_in, node_out=node_out, pair_in=pair_in, pair_out=pair_out)
        self.node_in, self.node_out, self.pair_in, self.pair_out = node_in, node_out, pair_in, pair_out
        lifted = max(node_in, pair_in)
        self.L1, self.L2, self.L3, self.L4 = (nn.Linear(pair_in, pair_in, bias=False) for _ in range(4))
        self.L5 = nn.Linear(node_in, lifted, bias=False)
        self.mlp_edge = update_mlp(3 * pair_in + lifted, EXPANSION * pair_in, pair_out)
        self.mlp_node = update_mlp(node_in, EXPANSION * node_in, node_out)
        self.agg = Aggregation(pair_out, node_in, node_in)
        self.keep_amplitude, self.lift = keep_amplitude, lift
        self._apply_options()

    def _apply_options(self) -> None:
        if self.keep_amplitude:
            norms: Any = self.mlp_edge[1], self.mlp_node[1]
            for norm, gain in zip(norms, (AMPLITUDE_PAIR_GAIN, AMPLITUDE_NODE_GAIN), strict=True):
                norm.eps = AMPLITUDE_EPS
                nn.init.constant_(norm.weight, gain)
            norms[0].bias.requires_grad_(False)
        if not self.lift:
            nn.init.zeros_(self.L5.weight).requires_grad_(False)

    @classmethod
    def from_published(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """The layer that holds a state dict of the authors' layer, with its widths, dtype and device."""
        names = ("L5.weight", "mlp_node.3.weight", "L1.weight", "mlp_edge.3.weight")
        if missing := [name for name in names if name not in state_dict]:
            raise ValueError(f"state_dict is not that of one G²N² layer: it lacks {', '.join(missing)}")
        lift, node_output, projection, pair_output = (state_dict[name] for name in names)
        layer = cls(lift.shape[1], len(node_output), len(projection), len(pair_output)).to(lift)
        layer.load_state_dict(state_dict)
        return layer

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.LayerNorm | Aggregation):
                module.reset_parameters()
        self._apply_options()

    def forward(self, x: Tensor, pairs: Tensor, layout: PairLayout) -> tuple[Tensor, Tensor]:
        """The new x `[N, node_out]` and pairs `[P, pair_out]`, from x `[N, node_in]` and pairs `[P, pair_in]`."""
        if (weights := self._fused_weights()) and (results := try_fused(G2N2_LAYER, layout, x, pairs, weights)):
            return results
        check_layout(layout)
        layout.check_nodes("x", x, self.node_in)
        layout.check_pairs("pairs", pairs, self.pair_in)
        x, pairs = layout.mask_nodes(x), layout.mask_pairs(pairs)
        hadamard, product = self.L1(pairs) * self.L2(pairs), pair_matmul(self.L3(pairs), self.L4(pairs), layout)
        pairs = self.mlp_edge(torch.cat([pairs, hadamard, pair_diag(self.L5(x), layout), product], 1))
        return layout.mask_nodes(self.mlp_node(self.agg(pairs, x, layout))), layout.mask_pairs(pairs)

    def _fused_weights(self) -> G2N2Weights | None:
        parts = submodules(self)
        maps = map_weights((parts["L1"], parts["L2"], parts["L3"], parts["L4"], parts["L5"], parts["agg"]), _MAP_KINDS)
        on_pairs, on_nodes = mlp_weights(parts["mlp_edge"]), mlp_weights(parts["mlp_node"])
        return G2N2Weights._make((*on_pairs, *maps, *on_nodes)) if maps and on_pairs and on_nodes else None


class G2N2(PairModel):
    """A stack of `G2N2Layer`, with GELU between layers and sum pooling by default.

    Arguments: see `PairModel`, and `G2N2Layer` for `keep_amplitude` and `lift`.
    """

    def __init__(self, *arguments: Any, keep_amplitude: bool = False, lift: bool = True, **options: Any) -> None:
        self._layer_options = {"keep_amplitude": keep_amplitude, "lift": lift}
        super().__init__(*arguments, **options)

    def make_layer(self, node_in: int, node_out: int, pair_in: int, pair_out: int) -> nn.Module:
        return G2N2Layer(node_in, node_out, pair_in, pair_out, **self._layer_options)
