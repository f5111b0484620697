"""From graph sizes to the index tensors of a `PairLayout`, with the checks and limits on the way."""

import torch
from torch import Tensor

from g2n2_ext.native import C, addresses, are_ordinary

MAX_NODES = 16_384  # in one graph
MAX_PAIRS = 2**31 - 1  # in one batch


def as_integers(name: str, tensor: Tensor, dims: int = 1) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")
    if tensor.dim() != dims:
        raise ValueError(f"{name} must have {dims} dimension(s), not shape {list(tensor.shape)}")
    return tensor.long()


def check_limits(pairs: int, max_size: int) -> None:
    if max_size > MAX_NODES:
        raise ValueError(f"sizes: a graph has {max_size:,} nodes; the limit is {MAX_NODES:,}")
    if pairs > MAX_PAIRS:
        raise ValueError(f"sizes: the batch has {pairs:,} pairs; the limit is {MAX_PAIRS:,}")


def find_totals(sizes: Tensor) -> tuple[int, int, int]:
    """Nodes, pairs and the largest size."""
    if are_ordinary((sizes,)) and sizes.is_contiguous():
        smallest, largest, nodes, pairs = C.size_totals(*addresses(torch.int64, sizes), sizes.shape[0])
    else:
        smallest, largest = map(int, sizes.aminmax()) if len(sizes) else (0, 0)
        nodes, pairs = int(sizes.sum()), int(sizes.square().sum())
    if smallest < 0:
        raise ValueError(f"sizes must not be negative, but holds {smallest}")
    check_limits(pairs, largest)
    return nodes, pairs, largest


def build_indices(sizes: Tensor, nodes: int, pairs: int, padded: bool) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """A layout's five tensors, without reading a device value back."""
    with torch.inference_mode(False):  # a layout made while evaluating may later be saved for backward
        if not padded and sizes.is_cpu and are_ordinary((sizes,)):
            graphs, empty = sizes.shape[0], sizes.new_empty
            found = empty(graphs + 1), empty(graphs + 1), empty(nodes), empty(nodes), empty(pairs, dtype=torch.int32)
            at = addresses(torch.int64, sizes, *found[:4]) + addresses(torch.int32, found[4])
            C.fill_layout(at[0], graphs, *at[1:])
            return found
        shifted = torch.nn.functional.pad(sizes, (1, 0))
        ptr, pair_ptr = shifted.cumsum(0), shifted.square().cumsum(0)
        node = torch.arange(nodes, device=sizes.device)
        batch = torch.searchsorted(ptr[1:-1], node, right=True)
        size, local = sizes[batch], node - ptr[batch]
        diagonal = pair_ptr[batch] + local * (size + 1)
        if not padded:
            return ptr, pair_ptr, batch, diagonal, torch.repeat_interleave(size.int(), output_size=pairs)
        real = local < size
        row = torch.arange(pairs, device=sizes.device)
        source = torch.searchsorted((size * real).cumsum(0)[:-1], row, right=True, out_int32=True)
        return ptr, pair_ptr, batch, diagonal * real, source


def sizes_in(batch: Tensor, num_graphs: int | None) -> Tensor:
    host = as_integers("batch", batch).cpu()
    first, last = (int(host[0]), int(host[-1])) if host.shape[0] else (0, -1)
    if first < 0 or (host.shape[0] > 1 and int(host.diff().min()) < 0):
        raise ValueError("batch must be sorted and not negative")
    if num_graphs is not None and num_graphs <= last:
        raise ValueError(f"batch names graph {last}, but num_graphs is {num_graphs}")
    if (graphs := num_graphs or last + 1) > MAX_PAIRS:
        raise ValueError(f"batch has {graphs:,} graphs; the limit is {MAX_PAIRS:,}")
    return host.bincount(minlength=graphs)


def sizes_of_mask(mask: Tensor) -> Tensor:
    """`[B]`, from a mask of nodes `[B, n]` or of pairs `[B, n, n]` whose real nodes come first."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask must be a tensor, not {type(mask).__name__}")
    if mask.dim() not in (2, 3) or mask.shape[1] != mask.shape[-1]:
        raise ValueError(f"mask must have shape [B, n] or [B, n, n], not {list(mask.shape)}")
    sizes = (mask if mask.dim() == 2 else mask.diagonal(dim1=1, dim2=2)).count_nonzero(1)
    real = torch.arange(mask.shape[1], device=mask.device) < sizes[:, None]
    wrong = mask != (real if mask.dim() == 2 else real[:, :, None] & real[:, None])
    if wrong.any():
        if ((mask != 0) & (mask != 1)).any():
            raise ValueError("mask must hold only true and false, or 1 and 0")
        form = "for its first nodes" if mask.dim() == 2 else "for all pairs of its first nodes"
        raise ValueError(
            f"mask: graph {int(wrong.nonzero()[0, 0])} must be true {form} and false for the padding after them. "
            "Move the real nodes to the front, or invert a mask that marks the padding"
        )
    return sizes
