"""PPGN (Maron et al., Provably Powerful Graph Networks, NeurIPS 2019)."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from g2n2_ext.layout import PairLayout
from g2n2_ext.nn.fusion import are_plain, check_widths, parameter
from g2n2_ext.nn.model import PairModel
from g2n2_ext.ops.linear import pair_linear
from g2n2_ext.ops.plan import check_layout
from g2n2_ext.ops.ppgn_layer import DEPTH, ppgn_layer
from g2n2_ext.ops.products import pair_matmul


def _pointwise(inputs: int, outputs: int) -> nn.Conv2d:
    """A linear map kept as a 1×1 convolution, which is what the authors' checkpoints hold."""
    conv = nn.Conv2d(inputs, outputs, kernel_size=1)
    _initialise(conv)
    return conv


def _initialise(conv: nn.Conv2d) -> None:
    nn.init.xavier_uniform_(conv.weight)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)


def _apply(conv: nn.Module, pairs: Tensor, layout: PairLayout, joined: Tensor | None, relu: bool) -> Tensor:
    if are_plain([conv], [nn.Conv2d]) and isinstance(conv, nn.Conv2d) and conv.bias is not None:
        return pair_linear(pairs, layout, conv.weight.flatten(1), conv.bias, joined=joined, relu=relu)
    rows = layout.mask_pairs(pairs if joined is None else torch.cat([pairs, joined], 1))
    out = conv(rows[:, :, None, None]).flatten(1)
    return layout.mask_pairs(out.relu() if relu else out)


class PairMLP(nn.Module):
    """`depth` times a linear map and a ReLU."""

    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_pointwise(outputs if k else inputs, outputs) for k in range(depth))

    def forward(self, pairs: Tensor, layout: PairLayout) -> Tensor:
        for conv in self.convs:
            pairs = _apply(conv, pairs, layout, None, relu=True)
        return pairs


class SkipConnection(nn.Module):
    """A linear map of two joined inputs."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = _pointwise(inputs, outputs)

    def forward(self, pairs: Tensor, joined: Tensor, layout: PairLayout) -> Tensor:
        return _apply(self.conv, pairs, layout, joined, relu=False)


class PPGNLayer(nn.Module):
    """`skip[pairs, mlp1(pairs) · mlp2(pairs)]`, from `[P, pair_in]` to `[P, pair_out]`.

    Submodules have the authors' names. One that is replaced or hooked is called on `[P, C, 1, 1]`.
    """

    def __init__(self, pair_in: int, pair_out: int, depth: int = 2) -> None:
        super().__init__()
        check_widths(pair_in=pair_in, pair_out=pair_out, depth=depth)
        self.pair_in, self.pair_out = pair_in, pair_out
        self.mlp1, self.mlp2 = PairMLP(pair_in, pair_out, depth), PairMLP(pair_in, pair_out, depth)
        self.skip = SkipConnection(pair_in + pair_out, pair_out)

    @classmethod
    def from_published(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """The layer that holds a state dict of the authors' block, with its widths, depth, dtype and device."""
        if (first := state_dict.get("mlp1.convs.0.weight")) is None:
            raise ValueError("state_dict is not that of one PPGN block: it lacks mlp1.convs.0.weight")
        depth = sum(name.startswith("mlp1.") and name.endswith(".weight") for name in state_dict)
        layer = cls(first.shape[1], first.shape[0], depth).to(first)
        layer.load_state_dict(state_dict)
        return layer

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                _initialise(module)

    def forward(self, pairs: Tensor, layout: PairLayout) -> Tensor:
        check_layout(layout)
        layout.check_pairs("pairs", pairs, self.pair_in)
        if weights := self._fused_weights():
            return ppgn_layer(pairs, layout, weights)
        return self.skip(pairs, pair_matmul(self.mlp1(pairs, layout), self.mlp2(pairs, layout), layout), layout)

    def _fused_weights(self) -> list[Tensor] | None:
        parts: dict[str, Any] = self._modules
        left, right, skip = parts["mlp1"], parts["mlp2"], parts["skip"]
        if not are_plain((left, right, skip), (PairMLP, PairMLP, SkipConnection)):
            return None
        lefts, rights = left._modules["convs"]._modules.values(), right._modules["convs"]._modules.values()
        convs = [*lefts, *rights, skip._modules["conv"]]
        if not (len(lefts) == len(rights) == DEPTH and are_plain(convs, [nn.Conv2d] * len(convs))):
            return None
        weights = [parameter(conv, name) for conv in convs for name in ("weight", "bias")]
        # The authors' MLPs are as wide inside as at the end, but a user's may not be.
        alike = all([bias is not None and bias.shape == weights[-1].shape for bias in weights[::-2]])
        return weights if alike else None


class PPGN(PairModel):
    """A stack of `PPGNLayer`, with node features on the diagonal of its input. Arguments: see `PairModel`.

    As published, it pools by maximum and has no activation between layers, unless told otherwise.
    """

    updates_nodes = False
    default_reduce = "max"
    default_activation = False

    def make_layer(self, node_in: int, node_out: int, pair_in: int, pair_out: int) -> nn.Module:
        return PPGNLayer(pair_in, pair_out)
