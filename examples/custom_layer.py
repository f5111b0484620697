"""A layer of one's own from the ops: a gated triangle update, as in protein structure models."""

import networkx as nx
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from torch_geometric.utils import from_networkx

from g2n2_ext import PairLayout, pair_matmul, pair_pool, pair_transpose, to_pairs


class TriangleUpdate(nn.Module):
    """pairs[i,j] += gate(pairs[i,j]) ⊙ out(Σ_k left(pairs[i,k]) ⊙ right(pairs[j,k]))."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Pair features are rows, [P, C], so any module that works on rows works on them.
        self.left, self.right, self.gate, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, pairs: Tensor, layout: PairLayout) -> Tensor:
        paths = pair_matmul(self.left(pairs), pair_transpose(self.right(pairs), layout), layout)
        return pairs + self.gate(pairs).sigmoid() * self.out(paths)


# Message passing cannot tell a hexagon from two triangles: every node has two neighbours.
graphs = [nx.cycle_graph(6), nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))]
batch = Batch.from_data_list([from_networkx(graph) for graph in graphs])
layout = PairLayout.from_ptr(batch.ptr)
inputs, labels = to_pairs(batch.edge_index, layout), torch.tensor([0, 1])

torch.manual_seed(0)
embed, update, head = nn.Linear(2, 8), TriangleUpdate(8), nn.Linear(16, 2)
optimiser = torch.optim.Adam(nn.ModuleList([embed, update, head]).parameters(), lr=0.02)
for _ in range(150):
    logits = head(pair_pool(update(embed(inputs), layout), layout, reduce="mean"))
    loss = nn.functional.cross_entropy(logits, labels)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(f"predicted {logits.argmax(1).tolist()} for {labels.tolist()}, at a loss of {loss.item():.4f}")
