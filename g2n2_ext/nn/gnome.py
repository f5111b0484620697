"""GNOME: a learned graph distance, the cheapest matching between two graphs' node embeddings."""

from typing import Any

import torch
from torch import Tensor, nn

from g2n2_ext.forks import use_one_thread_if_forked
from g2n2_ext.layout import PairLayout
from g2n2_ext.nn.g2n2 import G2N2
from g2n2_ext.ops.matching import matching_cdist, matching_distance
from g2n2_ext.precision import cast_features, weight_dtype


class GINEncoder(nn.Module):
    """GIN layers (GINE with edge attributes) with skips, all their outputs joined, and a last MLP."""

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int,
        num_layers: int,
        out_channels: int,
        edge_dim: int | None,
        head_channels: int,
    ) -> None:
        from torch_geometric.nn import GINConv, GINEConv  # seconds to import, so only for those who need it

        super().__init__()
        width = hidden_channels
        self.lift = nn.Linear(in_channels, width)
        self.convs = nn.ModuleList()
        for _ in range(num_layers):
            mlp = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width))
            conv = GINEConv(mlp, train_eps=True, edge_dim=edge_dim) if edge_dim else GINConv(mlp, train_eps=True)
            self.convs.append(conv)
        self.head = nn.Sequential(
            nn.Linear((num_layers + 1) * width, head_channels), nn.ReLU(), nn.Linear(head_channels, out_channels)
        )

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor | None, *, layout: PairLayout) -> Tensor:
        dtype = weight_dtype(self.lift.modules())  # FSDP does not cast the tensors inside a PyG batch
        edges = (edge_index,) if edge_attr is None else (edge_index, cast_features(edge_attr, dtype))
        outputs = [self.lift(cast_features(x, dtype))]
        for conv in self.convs:
            outputs.append(outputs[-1] + conv(outputs[-1], *edges))
        return self.head(torch.cat(outputs, dim=1))


class GNOME(nn.Module):
    """A pseudo-metric on graphs that learns the edit distance (Moscatelli et al., 2024).

    An encoder embeds each node. Substituting node i by j costs ‖H_i − H'_j‖_p, deleting one of the larger graph's
    spare nodes costs ‖H_i‖_p, and the distance is the optimum of that assignment.

    Args:
        encoder: "gin"; "g2n2", which also separates graphs that 1-WL confuses; or a module called as
            `encoder(x, edge_index, edge_attr, layout=layout)` that returns `[N, out_channels]`.
        num_layers: by default 8 for GIN and 3 for G²N².
        p: the norm, 2 as published or 1.

    Example:
        model = GNOME(in_channels=29)
        model(first, second)   # two PyG batches of B graphs -> [B]
        model.cdist(batch)     # every pair of one batch, each graph embedded once -> [B, B]
    """

    def __init__(
        self,
        in_channels: int,
        hidden_channels: int = 64,
        num_layers: int | None = None,
        out_channels: int = 64,
        edge_dim: int | None = None,
        *,
        encoder: str | nn.Module = "gin",
        p: int = 2,
        head_channels: int = 256,
        pair_channels: int = 16,
    ) -> None:
        super().__init__()
        if p not in (1, 2):
            raise ValueError(f"p must be 1 or 2, not {p!r}")
        if num_layers is None:
            num_layers = 3 if encoder == "g2n2" else 8
        shape = (in_channels, hidden_channels, num_layers, out_channels)
        if min(*shape, head_channels, pair_channels) < 1:
            raise ValueError("num_layers and every channel count must be at least 1")
        if encoder == "gin":
            encoder = GINEncoder(*shape, edge_dim, head_channels)
        elif encoder == "g2n2":
            encoder = G2N2(*shape, edge_dim, level="node", pair_channels=pair_channels, head_channels=[head_channels])
        elif not isinstance(encoder, nn.Module):
            raise ValueError(f"encoder must be 'gin', 'g2n2' or a module, not {encoder!r}")
        self.encoder: nn.Module = encoder
        self.p = p
        self.in_channels, self.edge_dim = in_channels, edge_dim

    def embed(self, graphs: Any) -> tuple[Tensor, PairLayout]:
        """Node embeddings `[N, out_channels]` and their layout, as the matching ops take them.

        `graphs` is a PyG `Data` or `Batch`. Without `x` every feature is 1; `edge_attr` is read if `edge_dim` is set.
        """
        use_one_thread_if_forked()
        ptr, device = getattr(graphs, "ptr", None), graphs.edge_index.device
        layout = PairLayout.from_sizes([graphs.num_nodes], device) if ptr is None else PairLayout.from_ptr(ptr)
        x = graphs.x
        if x is None:
            x = torch.ones(layout.num_nodes, self.in_channels, device=device, dtype=weight_dtype(self.modules()))
        layout.check_nodes("x", x)
        if x.shape[1] != self.in_channels:
            raise ValueError(f"x has {x.shape[1]} channels, but the model has in_channels={self.in_channels}")
        edge_attr = graphs.edge_attr if self.edge_dim else None
        if self.edge_dim and edge_attr is None:
            raise ValueError(f"the model has edge_dim={self.edge_dim}, but the graphs have no edge_attr")
        return self.encoder(x, graphs.edge_index, edge_attr, layout=layout), layout

    def forward(self, first: Any, second: Any) -> Tensor:
        """`[B]`, graph b of one batch against graph b of the other."""
        return matching_distance(*self.embed(first), *self.embed(second), p=self.p)

    def cdist(self, first: Any, second: Any = None) -> Tensor:
        """`[B1, B2]`, every graph of one batch against every graph of the other, by default the same one."""
        embedded = self.embed(first)
        return matching_cdist(*embedded, *(embedded if second is None else self.embed(second)), p=self.p)
