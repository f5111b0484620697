"""How a layer's output becomes a model's next state: normalised, and added to the last state."""

import torch
from torch import Tensor, nn

from g2n2_ext.backends.formulas import layer_norm
from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.norm import node_norm, pair_norm

NORMS = ("none", "layer", "graph")
# A layer gives zero on the pairs that it has not reached, where a small eps would multiply gradients by 1 / √eps.
LAYER_EPS = 1.0
BIAS_DEVIATION = 0.3  # a random bias keeps those zeros away from the LayerNorms inside the next layer


class Join(nn.Module):
    """`weight ⊙ norm(new) + bias`, plus the last state in a residual model, after layer `depth` of `num_layers`."""

    def __init__(self, channels: int, of_pairs: bool, norm: str, residual: bool, depth: int, num_layers: int) -> None:
        super().__init__()
        self.of_pairs, self.norm = of_pairs, norm
        self.adds = residual and depth > 0  # the first layer changes the width
        self._initial_scale = num_layers**-0.5 if self.adds else 1.0
        self.weight, self.bias = nn.Parameter(torch.empty(channels)), nn.Parameter(torch.empty(channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self._initial_scale)
        nn.init.normal_(self.bias, std=0 if self.adds else BIAS_DEVIATION)

    def forward(self, last: Tensor, new: Tensor, layout: PairLayout) -> Tensor:
        if self.norm == "layer":
            new = layer_norm(new, self.weight, self.bias, LAYER_EPS)
        else:
            if self.norm == "graph":
                new = (pair_norm if self.of_pairs else node_norm)(new, layout, per_channel=False)
            new = torch.addcmul(self.bias, new, self.weight)
        return (layout.mask_pairs if self.of_pairs else layout.mask_nodes)(last + new if self.adds else new)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, of_pairs={self.of_pairs}, norm={self.norm!r}, adds={self.adds}"
