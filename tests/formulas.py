"""The ops' definitions, graph by graph, sharing no code with the package."""

import torch
import torch.nn.functional as F


def blocks(pairs, sizes):
    return [
        rows.reshape(n, n, pairs.shape[1]) for rows, n in zip(pairs.split([n * n for n in sizes]), sizes, strict=True)
    ]


def matmul(a, b, sizes):
    graphs = zip(blocks(a, sizes), blocks(b, sizes), strict=True)
    return torch.cat([torch.einsum("ikc,kjc->ijc", left, right).flatten(0, 1) for left, right in graphs])


def matvec(pairs, x, sizes):
    graphs = zip(blocks(pairs, sizes), x.split(sizes), strict=True)
    return torch.cat([torch.einsum("ijc,jd->icd", block, nodes) for block, nodes in graphs])


def aggregate(pairs, x, weight, sizes):
    return torch.einsum("icd,cde->ie", matvec(pairs, x, sizes), weight)


def diag(x, sizes):
    return torch.cat([torch.diag_embed(nodes.T).permute(1, 2, 0).flatten(0, 1) for nodes in x.split(sizes)])


def reduce_rows(rows, reduce):
    return {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[reduce if len(rows) else "sum"](rows, 0)


def pool(pairs, sizes, level, reduce):
    pooled = []
    for block in blocks(pairs, sizes):
        on = torch.eye(len(block), dtype=torch.bool, device=pairs.device)
        for entries, mask in zip(block, on, strict=True) if level == "node" else [(block, on)]:
            pooled.append(torch.cat([reduce_rows(entries[mask], reduce), reduce_rows(entries[~mask], reduce)]))
    return torch.stack(pooled)


def mlp(joined, hidden, scale, shift, output):
    return F.gelu(F.layer_norm(joined @ hidden.T, scale.shape, scale, shift)) @ output.T


def update(pairs, sizes, *weights, hadamard=None, product=None, x=None, lift=None):
    terms = [pairs]
    if hadamard:
        terms.append((pairs @ hadamard[0].T) * (pairs @ hadamard[1].T))
    if x is not None:
        terms.append(diag(x @ lift.T, sizes))
    if product:
        terms.append(matmul(pairs @ product[0].T, pairs @ product[1].T, sizes))
    return mlp(torch.cat(terms, 1), *weights)


def linear(pairs, weight, bias, joined=None, relu=False):
    out = F.linear(pairs if joined is None else torch.cat([pairs, joined], 1), weight, bias)
    return out.relu() if relu else out


def attention(query, key, left, right, sizes, heads):
    outs = []
    for graph in zip(*(blocks(pairs, sizes) for pairs in (query, key, left, right)), strict=True):
        q, k, of_left, of_right = (block.unflatten(2, (heads, query.shape[1] // heads)) for block in graph)
        weights = (torch.einsum("ilhd,ljhd->iljh", q, k) / q.shape[3] ** 0.5).softmax(1)
        outs.append((weights[..., None] * of_left[:, :, None] * of_right).sum(1).flatten(2).flatten(0, 1))
    return torch.cat(outs)


def transpose(pairs, sizes):
    return torch.cat([block.transpose(0, 1).flatten(0, 1) for block in blocks(pairs, sizes)])


def triangle(pairs, sizes, in_scale, in_shift, p_in, g_in, out_scale, out_shift, p_out, g_out, incoming):
    z = F.layer_norm(pairs, in_scale.shape, in_scale, in_shift)
    a, b = (z @ p_in.T * (z @ g_in.T).sigmoid()).chunk(2, 1)
    product = matmul(transpose(a, sizes), b, sizes) if incoming else matmul(a, transpose(b, sizes), sizes)
    return F.layer_norm(product, out_scale.shape, out_scale, out_shift) @ p_out.T * (z @ g_out.T).sigmoid()
