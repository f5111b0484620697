"""An ordinary PyG training loop on molecules whose atoms and bonds are integer labels, as in ZINC.

The molecules are generated, so nothing is downloaded. For the real ones, use `torch_geometric.datasets.ZINC`.
"""

import random

import networkx as nx
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_undirected

from g2n2_ext.nn import G2N2

ATOM_KINDS, BOND_KINDS = 28, 4
EPOCHS = 15


def molecule(rng: random.Random) -> Data:
    """The target is the number of three-membered rings."""
    atoms = rng.randint(6, 14)
    graph = nx.gnm_random_graph(atoms, atoms + 4, seed=rng)
    bonds = torch.randint(BOND_KINDS, (len(graph.edges),))
    edge_index, edge_attr = to_undirected(torch.tensor(list(graph.edges)).T, bonds)
    rings = sum(nx.triangles(graph).values()) / 3
    return Data(torch.randint(ATOM_KINDS, (atoms, 1)), edge_index, edge_attr, y=torch.tensor([[rings]]))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
rng = random.Random(0)
molecules = [molecule(rng) for _ in range(640)]
train, test = DataLoader(molecules[:512], batch_size=16, shuffle=True), DataLoader(molecules[512:], batch_size=128)
model = G2N2(4, 16, num_layers=2, out_channels=1, edge_dim=2, node_kinds=ATOM_KINDS, edge_kinds=BOND_KINDS).to(device)
optimiser = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, epochs=EPOCHS, steps_per_epoch=len(train))

for epoch in range(1, EPOCHS + 1):
    for data in train:
        data = data.to(device)
        optimiser.zero_grad()
        F.l1_loss(model(data), data.y).backward()
        optimiser.step()
        schedule.step()
    with torch.inference_mode():
        data = next(iter(test)).to(device)
        error = F.l1_loss(model(data), data.y).item()
    print(f"epoch {epoch}: test MAE {error:.3f}")

guess = (data.y - data.y.median()).abs().mean().item()
print(f"the best constant has MAE {guess:.3f}")
