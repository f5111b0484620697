"""The Edge Transformer (Bergen et al., 2021; Müller et al., Towards Principled Graph Transformers, 2024)."""

from typing import Any

from torch import Tensor, nn

from g2n2_ext.layout import PairLayout, check_layout
from g2n2_ext.nn.fusion import check_widths
from g2n2_ext.nn.model import PairModel
from g2n2_ext.ops.activation import gelu
from g2n2_ext.ops.attention import check_dropout, check_heads, pair_attention
from g2n2_ext.ops.linear import pair_linear
from g2n2_ext.torch_internals import plain_parameters

DEFAULT_HEADS = 8


def _apply(linear: Any, pairs: Tensor, layout: PairLayout) -> Tensor:
    if plain_parameters([linear], [nn.Linear]):
        weight = linear.weight
        bias = weight.new_zeros(weight.shape[0]) if linear.bias is None else linear.bias
        return pair_linear(pairs, layout, weight, bias)
    return layout.mask_pairs(linear(layout.mask_pairs(pairs)))


class EdgeAttention(nn.Module):
    """`pair_attention` between linear maps, from `[P, channels]` to the same shape.

    As published, `linears` holds the maps to the query, key, left and right, and then that of the result.
    `dropout` is the share of the attention weights to remove in training.
    """

    def __init__(self, channels: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        check_widths(channels=channels)
        check_heads(channels, heads)
        self.channels, self.heads, self.dropout = channels, heads, dropout
        self.linears = nn.ModuleList(nn.Linear(channels, channels, bias=False) for _ in range(5))

    @property
    def dropout(self) -> float:
        return self._removed / self._out_of

    @dropout.setter
    def dropout(self, rate: float) -> None:
        """Kept as two integers, because under `dynamic=True` a float in a module makes it compile twice."""
        check_dropout(rate)
        self._removed, self._out_of = rate.as_integer_ratio()

    def reset_parameters(self) -> None:
        _reset(self.linears)

    def extra_repr(self) -> str:
        return f"{self.channels}, heads={self.heads}, dropout={self.dropout}"

    def forward(self, pairs: Tensor, layout: PairLayout) -> Tensor:
        check_layout(layout)
        layout.check_pairs("pairs", pairs, self.channels)
        return self._attend(pairs, pairs, pairs, layout)

    def _attend(self, for_query: Tensor, for_key: Tensor, for_values: Tensor, layout: PairLayout) -> Tensor:
        sources = for_query, for_key, for_values, for_values
        query, key, left, right = [_apply(self.linears[k], pairs, layout) for k, pairs in enumerate(sources)]
        rate = self.dropout if self.training else 0.0
        return _apply(self.linears[4], pair_attention(query, key, left, right, layout, self.heads, rate), layout)


class EdgeTransformerLayer(nn.Module):
    """Adds attention and normalises, then adds an MLP of twice the width and normalises.

    An input of another width first goes through a linear map.
    """

    def __init__(self, pair_in: int, pair_out: int, heads: int, attention_dropout: float = 0.0) -> None:
        super().__init__()
        self.embed = None if pair_in == pair_out else nn.Linear(pair_in, pair_out)
        self.attention = EdgeAttention(pair_out, heads, attention_dropout)
        self.widen, self.narrow = nn.Linear(pair_out, 2 * pair_out), nn.Linear(2 * pair_out, pair_out)
        self.attention_norm, self.mlp_norm = nn.LayerNorm(pair_out), nn.LayerNorm(pair_out)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Attention averages products over a graph's nodes, so with torch's defaults, which are smaller and have
        biases, its signal is lost and the model learns no cycles. Without biases, pairs of zeros stay zero."""
        _reset(self)
        for linear in self.attention.linears.modules():
            if isinstance(linear, nn.Linear):
                nn.init.xavier_uniform_(linear.weight)
        if self.embed is not None:
            nn.init.normal_(self.embed.weight)
        for biased in filter(None, (self.embed, self.widen, self.narrow)):
            nn.init.zeros_(biased.bias)

    def forward(self, pairs: Tensor, layout: PairLayout) -> Tensor:
        pairs = layout.mask_pairs(pairs) if self.embed is None else _apply(self.embed, pairs, layout)
        pairs = self.attention_norm(pairs + self.attention(pairs, layout))
        hidden = gelu(_apply(self.widen, pairs, layout), layout)
        return layout.mask_pairs(self.mlp_norm(pairs + _apply(self.narrow, hidden, layout)))


class EdgeTransformer(PairModel):
    """A stack of `EdgeTransformerLayer`, with node features on the diagonal of its input.

    Args:
        heads: the number of attention heads, which must divide the width of the pair features.
        attention_dropout: the share of the attention weights to remove in training.

    For the other arguments, see `PairModel`. The layers have their own activations, so none is added between them.
    """

    updates_nodes = False
    default_activation = False

    def __init__(self, *arguments: Any, heads: int = DEFAULT_HEADS, attention_dropout: float = 0.0, **options: Any):
        self.heads, self.attention_dropout = heads, attention_dropout
        super().__init__(*arguments, **options)

    def make_layer(self, node_in: int, node_out: int, pair_in: int, pair_out: int) -> nn.Module:
        return EdgeTransformerLayer(pair_in, pair_out, self.heads, self.attention_dropout)


def _reset(module: nn.Module) -> None:
    for part in module.modules():
        if isinstance(part, nn.Linear | nn.LayerNorm):
            part.reset_parameters()
