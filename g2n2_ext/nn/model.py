"""What the models share: a PyG batch as pair features, the stack of layers, the read-out and the head."""

import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from g2n2_ext.indexing import take_rows
from g2n2_ext.layout import PairLayout, check_layout
from g2n2_ext.nn.embedding import LabelEmbedding
from g2n2_ext.nn.fusion import check_widths
from g2n2_ext.nn.join import NORMS, Join
from g2n2_ext.ops.activation import gelu
from g2n2_ext.ops.pool import REDUCTIONS, node_pool, pair_pool
from g2n2_ext.ops.structure import pair_diag, pair_distances, pair_transpose, to_pairs
from g2n2_ext.precision import cast_features, weight_dtype
from g2n2_ext.torch_internals import assert_async, submodules

LEVELS = ("graph", "node", "edge", "pair")


class PairModel(nn.Module):
    """Layers on pair features, a read-out of the input and of every layer's output, and an MLP head.

    Args:
        in_channels: the width of `x`. With 0, or with `x=None`, every node gets ones.
        hidden_channels: the width of each layer's node features, and by default of its pair features.
        out_channels: the output's width. None gives embeddings of `hidden_channels`, by default with no head.
        edge_dim: the width of `edge_attr`, if there is one.
        level: the output has a row per "graph", "node", "edge" or "pair".
        reduce: "sum", "mean" or "max", for the levels "graph" and "node".
        pair_channels: the width of each layer's pair features.
        pair_dim: the width of `pair_attr`, if there is one.
        distances: add a channel of all distances between the rows of `pos`.
        directed: add the transpose of the adjacency and attribute channels. Without it, directed graphs are refused.
        activation: apply GELU between layers.
        dropout: the rate, between layers and in the head.
        head_channels: the head's hidden widths; by default 4 and 2 times `hidden_channels`.
        residual: add each layer's output, after the first's, to its input.
        norm: normalise each layer's output over each row's channels ("layer"), over each graph's rows and channels
            ("graph"), or not ("none"). By default "layer" with `residual`, and else "none".
        node_kinds, edge_kinds: how many labels each column of an integer `x` or `edge_attr` has. The labels are then
            embedded in `in_channels` or `edge_dim` channels.
        symmetric: at the levels "edge" and "pair", give (i, j) and (j, i) the mean of their outputs.
    """

    updates_nodes = True  # layers map (x, pairs) to (x, pairs); else pairs to pairs, with x on the first diagonal
    default_reduce = "sum"
    default_activation = True

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int | None = None,
        edge_dim: int | None = None,
        level: str = "graph",
        reduce: str | None = None,
        *,
        pair_channels: int | None = None,
        pair_dim: int = 0,
        distances: bool = False,
        directed: bool = False,
        activation: bool | None = None,
        dropout: float = 0.0,
        head_channels: Sequence[int] | None = None,
        residual: bool = False,
        norm: str | None = None,
        node_kinds: int | Sequence[int] | None = None,
        edge_kinds: int | Sequence[int] | None = None,
        symmetric: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels, self.edge_dim, self.pair_dim = in_channels or 1, edge_dim or 0, pair_dim
        self.level, self.reduce = level, self.default_reduce if reduce is None else reduce
        self.distances, self.directed, self.dropout = distances, directed, dropout
        self.activation = self.default_activation if activation is None else activation
        pair_channels = hidden_channels if pair_channels is None else pair_channels
        self.residual, self.symmetric = residual, symmetric
        self.norm = ("layer" if residual else "none") if norm is None else norm
        if out_channels is None:
            out_channels, head_channels = hidden_channels, head_channels or ()
        self.out_channels = out_channels
        head = [4 * hidden_channels, 2 * hidden_channels] if head_channels is None else list(head_channels)
        check_widths(in_channels=self.in_channels, hidden_channels=hidden_channels, pair_channels=pair_channels)
        check_widths(num_layers=num_layers, out_channels=out_channels, head_channels=min(head, default=1))
        if min(self.edge_dim, pair_dim) < 0 or not 0 <= dropout < 1:
            raise ValueError("edge_dim and pair_dim must not be negative, and dropout must lie in [0, 1)")
        for name, value, choices in (
            ("level", level, LEVELS),
            ("reduce", self.reduce, REDUCTIONS),
            ("norm", self.norm, NORMS),
        ):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if symmetric and level not in ("edge", "pair"):
            raise ValueError(f"symmetric=True needs the level 'edge' or 'pair', not {level!r}")
        if (node_kinds is not None and not in_channels) or (edge_kinds is not None and not edge_dim):
            raise ValueError("node_kinds needs in_channels, and edge_kinds needs edge_dim, as its embedding's width")

        pair_in = 1 + (1 + self.edge_dim + pair_dim) * (1 + directed) + distances
        if self.updates_nodes:
            node_widths = [self.in_channels] + [hidden_channels] * num_layers
        else:
            node_widths, pair_in = [0] * (num_layers + 1), pair_in + self.in_channels
        pair_widths = [pair_in] + [pair_channels] * num_layers
        self.layers = nn.ModuleList(
            self.make_layer(*nodes, *pairs)
            for nodes, pairs in zip(pairwise(node_widths), pairwise(pair_widths), strict=True)
        )
        head.append(out_channels)
        if level in ("graph", "node"):
            self.readout = nn.Linear(sum(node_widths) + 2 * sum(pair_widths), head[0])
        else:  # a map per layer, so that the [P, C] tensors are never joined
            self.pair_readouts = nn.ModuleList(nn.Linear(w, head[0], bias=not k) for k, w in enumerate(pair_widths))
            if self.updates_nodes:
                self.readout = nn.Linear(sum(node_widths), head[0], bias=False)
        self.head = nn.Sequential()
        for inputs, outputs in pairwise(head):
            self.head.extend([nn.GELU(), nn.Dropout(dropout), nn.Linear(inputs, outputs)])
        self.joins = None
        if residual or self.norm != "none":
            parts = self.state_parts(hidden_channels, pair_channels)
            self.joins = nn.ModuleList(
                nn.ModuleList(Join(*part, self.norm, residual, depth, num_layers) for part in parts)
                for depth in range(num_layers)
            )
        self.node_embedding = self.edge_embedding = None
        if node_kinds is not None:
            self.node_embedding = LabelEmbedding(node_kinds, self.in_channels, "x", "node_kinds")
        if edge_kinds is not None:
            self.edge_embedding = LabelEmbedding(edge_kinds, self.edge_dim, "edge_attr", "edge_kinds")
        self._reads_x = bool(in_channels)
        self._accept_edge_masks()

    def _accept_edge_masks(self) -> None:
        """Only a program that has imported PyG can set a mask, and the others should not wait for that import."""
        if "torch_geometric" in sys.modules and "edge_mask" not in submodules(self):
            from g2n2_ext.nn.edge_mask import EdgeMask

            self.edge_mask = EdgeMask()

    def train(self, mode: bool = True) -> Self:
        self._accept_edge_masks()  # PyG may have been imported since, and its `Explainer` calls `eval` first
        return super().train(mode)

    def make_layer(self, node_in: int, node_out: int, pair_in: int, pair_out: int) -> nn.Module:
        raise NotImplementedError

    def state_parts(self, node_channels: int, pair_channels: int) -> list[tuple[int, bool]]:
        """For each tensor that a layer gives, its width and whether it has a row per pair."""
        return [(node_channels, False)] * self.updates_nodes + [(pair_channels, True)]

    def reset_parameters(self) -> None:
        for name, child in self.named_children():
            for module in child.children() if name == "layers" else child.modules():
                if reset := getattr(module, "reset_parameters", None):
                    reset()

    def forward(
        self,
        x: Any,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        batch: Tensor | None = None,
        *,
        batch_size: int | None = None,
        layout: PairLayout | None = None,
        pos: Tensor | None = None,
        pair_attr: Tensor | None = None,
        check: bool = True,
    ) -> Tensor:
        """A row of `out_channels` for each graph, node, edge or pair of a PyG batch.

        Args:
            x: `[N, in_channels]`, or None for ones. Or else a PyG `Data` or `Batch`, from which the model takes the
                attributes that it was built for, unless they are given too.
            edge_index, edge_attr: `[2, E]` and `[E, edge_dim]`. With `node_kinds` or `edge_kinds`, `x` or `edge_attr`
                holds integers, in one dimension or in a column for each count.
            batch: `[N]`, each node's graph. Without it or `layout`, the input is one graph.
            batch_size: the number of graphs, which `batch` does not show if the last ones are empty.
            pos, pair_attr: `[N, dimensions]` and `[P, pair_dim]`.
            check: whether to test edges and labels. With `layout` and `check=False`, nothing waits for the device.
        """
        if not isinstance(x, Tensor) and hasattr(x, "edge_index"):
            data, x = x, x.x if self._reads_x else None
            edge_index = data.edge_index if edge_index is None else edge_index
            edge_attr = data.edge_attr if edge_attr is None and self.edge_dim else edge_attr
            pos = data.pos if pos is None and self.distances else pos
            pair_attr = getattr(data, "pair_attr", None) if pair_attr is None and self.pair_dim else pair_attr
            if layout is None and batch is None and data.batch is None and isinstance(edge_index, Tensor):
                layout = PairLayout.from_sizes([data.num_nodes], edge_index.device)
            elif batch is None:
                batch, batch_size = data.batch, batch_size or getattr(data, "num_graphs", None)
        if not isinstance(edge_index, Tensor):
            raise TypeError(f"edge_index must be a tensor, not {type(edge_index).__name__}")
        if layout is None:
            layout = _find_layout(x if x is not None else pos, edge_index, batch, batch_size)
        dtype = self._feature_dtype()
        if self.node_embedding is not None:
            x = self.node_embedding(x if x is None else layout.mask_nodes(x), check)
        if self.edge_embedding is not None:
            edge_attr = self.edge_embedding(edge_attr, check)
        x = cast_features(x, dtype)  # FSDP casts a call's tensors, but not those inside a PyG batch
        pairs = to_pairs(edge_index, layout, edge_attr, dtype=dtype, check=check)
        if pairs.shape[1] - 2 != self.edge_dim:
            raise ValueError(f"edge_attr has {pairs.shape[1] - 2} channels, but edge_dim is {self.edge_dim}")
        if check and not self.directed:
            _refuse_directed(pairs.detach()[:, 1], edge_index, layout)
        if "edge_mask" in submodules(self) and (mask := self.edge_mask.weights()) is not None:
            pairs = _masked_pairs(edge_index, layout, edge_attr, mask.to(dtype))
        if pair_attr is not None:
            layout.check_pairs("pair_attr", pair_attr, self.pair_dim)
            pairs = torch.cat([pairs, pair_attr.to(dtype)], 1)
        elif self.pair_dim:
            raise ValueError(f"pair_attr is missing, but pair_dim is {self.pair_dim}")
        edge_rows = layout.edge_rows(edge_index, check=False) if self.level == "edge" else None
        return self.from_pairs(x, pairs, layout, pos, edge_rows)

    def _feature_dtype(self) -> torch.dtype:
        """That of the read-out's weight. Under FSDP a layer's weights keep their stored dtype until the layer runs."""
        readout = self.readout if self.level in ("graph", "node") else self.pair_readouts[0]
        return weight_dtype([readout] if type(readout) is nn.Linear else [*readout.modules(), *self.modules()])

    def from_pairs(
        self,
        x: Tensor | None,
        pairs: Tensor,
        layout: PairLayout,
        pos: Tensor | None = None,
        edge_rows: Tensor | None = None,
    ) -> Tensor:
        """`forward` from `to_pairs` joined with `pair_attr`. It reads no value back, so it cannot see direction."""
        states = self.states(x, pairs, layout, pos)
        if self.level in ("graph", "node"):
            parts = []
            for x, pairs in states:
                parts += [*([] if x is None else [x]), pair_pool(pairs, layout, "node", self.reduce)]
            features = torch.cat(parts, 1)
            if self.level == "graph":
                return self.head(self.readout(node_pool(features, layout, self.reduce)))
            return layout.mask_nodes(self.head(self.readout(features)))

        rows = edge_rows if self.level == "edge" else None
        if self.level == "edge" and rows is None:
            raise ValueError("edge_rows is needed at level 'edge'")
        if self.symmetric and rows is not None:  # an edge's reverse is a pair, even where it is no edge
            source, target = layout.pair_nodes()[:, rows]
            rows = torch.cat([rows, layout.diagonal[target] + (source - target)])
        node_parts, pair_part = [], pairs.new_zeros(())
        for readout, (x, pairs) in zip(self.pair_readouts, states, strict=True):
            pair_part = pair_part + readout(pairs if rows is None else take_rows(pairs, rows))
            node_parts += [] if x is None else [x]
        if node_parts:
            per_node, ends = self.readout(torch.cat(node_parts, 1)), layout.pair_nodes()
            source, target = ends if rows is None else ends[:, rows]
            pair_part = pair_part + take_rows(per_node, source) + take_rows(per_node, target)
        out = self.head(pair_part)
        if rows is None:
            return layout.mask_pairs((out + pair_transpose(out, layout)) / 2 if self.symmetric else out)
        return out.unflatten(0, (2, rows.shape[0] // 2)).mean(0) if self.symmetric else out

    def states(
        self, x: Tensor | None, pairs: Tensor, layout: PairLayout, pos: Tensor | None = None
    ) -> Iterator[tuple[Tensor | None, Tensor]]:
        """Node and pair features of the input, then after each layer. Lazy, so that inference holds few at once."""
        check_layout(layout)
        layout.check_pairs("pairs", pairs, 2 + self.edge_dim + self.pair_dim)
        x = pairs.new_ones(layout.num_nodes, self.in_channels) if x is None else x
        layout.check_nodes("x", x, self.in_channels)
        if not x.is_floating_point():
            raise TypeError(f"x must be floating point, not {x.dtype}; for labels, build the model with node_kinds=")
        if (pos is not None) != self.distances:
            raise ValueError("pos is missing, but distances=True" if pos is None else "pos needs distances=True")
        channels = [layout.mask_pairs(pairs)]
        if self.directed:
            channels.append(pair_transpose(pairs[:, 1:], layout))
        if pos is not None:
            channels.append(pair_distances(pos, layout).to(pairs.dtype))
        if not self.updates_nodes:
            channels.append(pair_diag(x, layout))
        pairs = torch.cat(channels, 1) if len(channels) > 1 else channels[0]
        x = layout.mask_nodes(x) if self.updates_nodes else None
        yield x, pairs
        state = [pairs] if x is None else [x, pairs]
        for depth, layer in enumerate(self.layers):
            inputs = [self._between_layers(part, layout) for part in state] if depth else state
            state = state if self.residual else inputs  # only a residual model needs the last state again
            outputs = layer(*inputs, layout)
            state = self._next_state(depth, state, outputs if self.updates_nodes else [outputs], layout)
            del inputs, outputs
            yield state[0] if self.updates_nodes else None, state[-1]

    def _next_state(
        self, depth: int, last: Sequence[Tensor], new: Sequence[Tensor], layout: PairLayout
    ) -> list[Tensor]:
        """The tensors come in the order of `state_parts`."""
        if self.joins is None:
            return list(new)
        joins: Any = self.joins[depth]
        return [join(before, after, layout) for join, before, after in zip(joins, last, new, strict=True)]

    def _between_layers(self, features: Tensor, layout: PairLayout) -> Tensor:
        features = gelu(features, layout) if self.activation else features
        return F.dropout(features, self.dropout) if self.dropout and self.training else features


def _find_layout(nodes: Tensor | None, edge_index: Tensor, batch: Tensor | None, batch_size: int | None) -> PairLayout:
    if batch is not None:
        return PairLayout.from_batch(batch, batch_size)
    if batch_size not in (None, 1):
        raise ValueError(f"batch is missing, but batch_size is {batch_size}")
    count = len(nodes) if nodes is not None else int(edge_index.max()) + 1 if edge_index.numel() else 0
    return PairLayout.from_sizes([count], edge_index.device)


def _masked_pairs(edge_index: Tensor, layout: PairLayout, edge_attr: Tensor | None, mask: Tensor) -> Tensor:
    """`to_pairs`, with each edge's entry of the adjacency and its attributes scaled by `mask`, `[E]`."""
    if mask.shape != edge_index.shape[1:]:
        raise ValueError(f"the explainer's edge mask must have shape [{edge_index.shape[1]}], not {list(mask.shape)}")
    mask = mask[:, None]
    if edge_attr is not None:
        mask = torch.cat([mask, mask * (edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr).to(mask.dtype)], 1)
    identity, _, scaled = to_pairs(edge_index, layout, mask, check=False).tensor_split([1, 2], 1)
    return torch.cat([identity, scaled], 1)


def _refuse_directed(adjacency: Tensor, edge_index: Tensor, layout: PairLayout) -> None:
    message = "edge_index is directed: an edge lacks its reverse. Add the reverse edges, or set directed=True"
    symmetric = adjacency.index_select(0, layout.edge_rows(edge_index.flip(0), check=False)).all()
    if torch.compiler.is_compiling():
        assert_async(symmetric, message)
    elif not symmetric:
        raise ValueError(message)
