"""Dense layers with the published names and calls, written from their formulas."""

import torch
from torch import nn

from tests import formulas


class Convolutions(nn.Module):
    def __init__(self, inputs, outputs, depth):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(outputs if k else inputs, outputs, 1) for k in range(depth))

    def forward(self, dense):
        for conv in self.convs:
            dense = conv(dense).relu()
        return dense


class RegularBlock(nn.Module):
    def __init__(self, inputs, outputs, depth=2):
        super().__init__()
        self.out_features = outputs
        self.mlp1, self.mlp2 = Convolutions(inputs, outputs, depth), Convolutions(inputs, outputs, depth)
        self.skip = nn.ModuleDict({"conv": nn.Conv2d(inputs + outputs, outputs, 1)})

    def product(self, dense):
        return self.mlp1(dense) @ self.mlp2(dense)

    def forward(self, dense):
        return self.skip.conv(torch.cat([dense, self.product(dense)], 1))


def update_mlp(inputs, hidden, outputs, eps):
    first, last = nn.Linear(inputs, hidden, bias=False), nn.Linear(hidden, outputs, bias=False)
    return nn.Sequential(first, nn.LayerNorm(hidden, eps), nn.GELU(), last)


class G2N2Layer(nn.Module):
    def __init__(self, pair_in, pair_out, node_in, node_out, eps=1e-5):
        super().__init__()
        self.L1, self.L2, self.L3, self.L4 = (nn.Linear(pair_in, pair_in, bias=False) for _ in range(4))
        self.L5 = nn.Linear(node_in, max(node_in, pair_in), bias=False)
        self.mlp_edge = update_mlp(3 * pair_in + max(node_in, pair_in), 4 * pair_in, pair_out, eps)
        self.mlp_node = update_mlp(node_in, 4 * node_in, node_out, eps)
        self.agg = nn.ParameterDict({"weight": torch.randn(pair_out, node_in, node_in)})

    def forward(self, x, edge_index, node_index, C, batch_node, batch_edge, num_node):
        sizes = num_node.tolist()
        product = formulas.matmul(self.L3(C), self.L4(C), sizes)
        C = self.mlp_edge(torch.cat([C, self.L1(C) * self.L2(C), formulas.diag(self.L5(x), sizes), product], 1))
        return self.mlp_node(formulas.aggregate(C, x, self.agg.weight, sizes)), C
