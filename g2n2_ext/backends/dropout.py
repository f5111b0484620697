"""Attention dropout as a function of a seed, so that every pass and back end finds the same mask and none stores it.

Each pair has two odd 32-bit keys for each head. The draw of the weight (i, l, j) is the first key of (i, l) times the
second of (l, j), modulo 2³². So the n³ draws cost one multiplication each.
"""

import torch
from torch import Tensor

SEED_SHAPE = (4, 1)
_LOW_BITS = 2**32 - 1


def new_seed(like: Tensor) -> Tensor:
    """Four bytes from torch's generator, which every float type holds exactly. They stay on the device, so that a
    replayed CUDA graph draws anew."""
    return torch.randint(256, SEED_SHAPE, device=like.device).to(like.dtype)


def threshold_and_gain(rate: float) -> tuple[int, float]:
    """A weight whose draw is below the threshold is removed, and the others are multiplied by the gain."""
    return int(rate * 2**32), 1 / (1 - rate)


def factors(rows: Tensor, heads: int, rate: float, seed: Tensor) -> Tensor:
    """`[G, i, l, j, heads]`, what each weight is multiplied by. `rows` is `[G, n, n]`, the row of each pair."""
    number = ((seed.detach().long().flatten() & 255) << 8 * torch.arange(4, device=seed.device)).sum()
    counter = 2 * (rows[..., None] * heads + torch.arange(heads, device=rows.device))
    draws = _times(_key(counter, number)[:, :, :, None], _key(counter + 1, number)[:, None])
    threshold, gain = threshold_and_gain(rate)
    return (draws >= threshold).to(seed.dtype) * gain


def _key(counter: Tensor, seed: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on a Weyl sequence."""
    x = (_times(counter & _LOW_BITS, 0x9E3779B1) + seed) & _LOW_BITS
    x = _times(x ^ x >> 16, 0x85EBCA6B)
    x = _times(x ^ x >> 13, 0xC2B2AE35)
    return (x ^ x >> 16) | 1


def _times(one: Tensor, other: Tensor | int) -> Tensor:
    """Modulo 2³². With one factor taken as a signed number, the product fits in int64."""
    return (one * ((other ^ 2**31) - 2**31)) & _LOW_BITS
