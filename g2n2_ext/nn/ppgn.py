"""PPGN (Maron et al., Provably Powerful Graph Networks, NeurIPS 2019)."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from g2n2_ext.backends.contract import PPGNWeights
from g2n2_ext.layout import PairLayout, check_layout
from g2n2_ext.nn.fusion import check_widths, try_fused
from g2n2_ext.nn.model import PairModel
from g2n2_ext.ops.linear import pair_linear
from g2n2_ext.ops.ppgn_layer import DEPTH, PPGN_LAYER
from g2n2_ext.ops.products import pair_matmul
from g2n2_ext.torch_internals import plain_parameters, submodules


def _pointwise(inputs: int, outputs: int) -> nn.Conv2d:
    """A linear map kept as a 1×1 convolution, which is what the authors' checkpoints hold."""
    conv = nn.Conv2d(inputs, outputs, kernel_size=1)
    _initialise(conv)
    return conv


def _initialise(conv: nn.Conv2d) -> None:
    nn.init.xavier_uniform_(conv.weight)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)


def _is_pointwise(conv: nn.Conv2d) -> bool:
    return conv.kernel_size == conv.stride == (1, 1) and conv.padding in ((0, 0), "same", "valid")


def _apply(conv: Any, pairs: Tensor, layout: PairLayout, joined: Tensor | None, relu: bool) -> Tensor:
    if plain_parameters([conv], [nn.Conv2d]) and conv.bias is not None and conv.groups == 1 and _is_pointwise(conv):
        return pair_linear(pairs, layout, conv.weight.flatten(1), conv.bias, joined=joined, relu=relu)
    for part in conv.modules():
        if isinstance(part, nn.Conv2d) and not _is_pointwise(part):
            raise ValueError(f"a PPGN layer maps each pair alone, so it takes only 1×1 convolutions, not {part}")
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


_HOLDER_KINDS, _CONV_KINDS = (PairMLP, PairMLP, SkipConnection), (nn.Conv2d,) * (2 * DEPTH + 1)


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
        """The new pairs `[P, pair_out]`, from `[P, pair_in]`."""
        if (weights := self._fused_weights()) and (out := try_fused(PPGN_LAYER, layout, pairs, weights)) is not None:
            return out
        check_layout(layout)
        layout.check_pairs("pairs", pairs, self.pair_in)
        return self.skip(pairs, pair_matmul(self.mlp1(pairs, layout), self.mlp2(pairs, layout), layout), layout)

    def _fused_weights(self) -> PPGNWeights | None:
        parts = submodules(self)
        left, right, skip = parts["mlp1"], parts["mlp2"], parts["skip"]
        if not plain_parameters((left, right, skip), _HOLDER_KINDS):
            return None
        lefts, rights = submodules(submodules(left)["convs"]), submodules(submodules(right)["convs"])
        if not len(lefts) == len(rights) == DEPTH:
            return None
        convs = *lefts.values(), *rights.values(), submodules(skip)["conv"]
        tensors: list[Tensor] = []
        for place, parameters in enumerate(plain_parameters(convs, _CONV_KINDS) or ()):
            # Groups and larger kernels show in the weight's shape, which the op checks.
            if parameters["bias"] is None or convs[place].stride != (1, 1) or convs[place].padding != (0, 0):
                return None
            tensors += parameters["weight"], parameters["bias"]
        return PPGNWeights(*tensors) if tensors else None


class PPGN(PairModel):
    """A stack of `PPGNLayer`, with node features on the diagonal of its input. Arguments: see `PairModel`.

    As published, it pools by maximum and has no activation between layers, unless told otherwise.
    """

    updates_nodes = False
    default_reduce = "max"
    default_activation = False

    def make_layer(self, node_in: int, node_out: int, pair_in: int, pair_out: int) -> nn.Module:
        return PPGNLayer(pair_in, pair_out)
