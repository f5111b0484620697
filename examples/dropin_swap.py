"""Code written for the published G²N² layer and PPGN block, running on the drop-ins."""

from types import SimpleNamespace

import torch

from g2n2_ext.dropin import G2N2Layer, RegularBlock  # in place of the authors' modules

torch.manual_seed(0)

# G²N²: the index tensors that the published preprocessing makes for a batch.
num_node = torch.tensor([3, 5, 4])
batch_node, batch_edge = torch.repeat_interleave(num_node), torch.repeat_interleave(num_node**2)
first = num_node.cumsum(0) - num_node
node_index = torch.stack([first[batch_node], torch.arange(len(batch_node))])
ends = torch.cat([torch.cartesian_prod(nodes, nodes) for nodes in node_index[1].split(num_node.tolist())])
edge_index = torch.cat([first[batch_edge][None], ends.T])

layers = torch.nn.ModuleList([G2N2Layer(2, 16, 7, 16, "cpu"), G2N2Layer(16, 16, 16, 16, "cpu")])
# A checkpoint loads as before: layers.load_state_dict(torch.load(path))
x, C = torch.randn(len(batch_node), 7), torch.randn(len(batch_edge), 2)
for layer in layers:
    x, C = layer(x, edge_index, node_index, C, batch_node, batch_edge, num_node)
print(f"G²N²: x is {list(x.shape)} and C is {list(C.shape)}")

# PPGN: a padded batch, whose first graph has 3 real nodes.
block = RegularBlock(SimpleNamespace(architecture=SimpleNamespace(depth_of_mlp=2)), 4, 16)
for conv in (*block.mlp1.convs, *block.mlp2.convs):
    torch.nn.init.constant_(conv.bias, 0.1)  # as after training
dense = torch.randn(2, 4, 5, 5)
dense[0, :, 3:], dense[0, :, :, 3:] = 0, 0
alone = block(dense[:1, :, :3, :3])
leak = (block(dense)[:1, :, :3, :3] - alone).abs().max().item()
leak_with_sizes = (block(dense, sizes=[3, 5])[:1, :, :3, :3] - alone).abs().max().item()
print(f"PPGN: padding changes the first graph by {leak:.1e} as published, and by {leak_with_sizes:.1e} with sizes=")
