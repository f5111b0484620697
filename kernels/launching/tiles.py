"""The shortlist of tiles for each launch, from widths, precision and a coarse size class. Never from exact sizes.

The order of a shortlist comes from the cost model in benchmarks/gpu_model. A plan takes the first entry that compiles
well, unless `g2n2 tune` has timed them on this card.
"""

from collections.abc import Callable
from typing import NamedTuple

from g2n2_ext.kernels.launching.cards import Card


class Tiles(NamedTuple):
    warps: int  # jobs on rows take 16 rows for each
    step: int = 64  # along the sum
    block: int = 64  # columns of the result
    stages: int = 3  # of the pipeline that brings streamed operands to shared memory
    resident: bool = True  # whether weights stay in shared memory, if they fit


class SizeClass(NamedTuple):
    graphs: str  # "small", "medium", "large" or "huge", by the size of the average node's graph
    pairs: str  # "few", "some" or "many". Below many, much of a GPU is idle, so that latency counts and not throughput

    @staticmethod
    def of(num_nodes: int, num_pairs: int) -> "SizeClass":
        size = num_pairs // num_nodes
        return _SIZE_CLASSES[(size >= 48) + (size >= 65) + (size >= 384)][(num_pairs >= 2**14) + (num_pairs >= 2**17)]


_SIZE_CLASSES = [
    [SizeClass(graphs, pairs) for pairs in ("few", "some", "many")] for graphs in ("small", "medium", "large", "huge")
]


class Situation(NamedTuple):
    function: str
    launch: str
    kind: str
    width: int
    on_nodes: bool
    precision: str
    size_class: SizeClass

    def __str__(self) -> str:
        graphs, pairs = self.size_class
        return f"{self.function}: {self.launch} at width {self.width}, {self.precision}, {graphs} graphs, {pairs} pairs"


def shortlist(situation: Situation, card: Card) -> list[Tiles]:
    """Best first. The last entries are small, so that they fit any card and need few registers."""
    return list(dict.fromkeys(_SHORTLISTS[situation.kind](situation, card.keeps_weights)))


def _linear(situation: Situation, is_hopper: bool) -> list[Tiles]:
    streamed = [Tiles(4, 32, 64, resident=False), Tiles(4, 16, 32, resident=False), Tiles(4, 16, 16, 2, resident=False)]
    if not is_hopper:
        return streamed
    if situation.width <= 32:
        return [Tiles(4, 64, 128), Tiles(4, 32, 64), Tiles(8, 64, 128), *streamed]
    if situation.on_nodes:
        return [Tiles(4, 64, 32), *streamed]
    resident = [Tiles(8, 64, 128), Tiles(4, 64, 64)] * (situation.width <= 256)
    return [*resident, Tiles(8, 32, 128, resident=False), Tiles(8, 32, 64, resident=False), *streamed]


def _mlp(situation: Situation, is_hopper: bool) -> list[Tiles]:
    """Two programs of four warps fit on a multiprocessor, unless their weights fill it."""
    is_alone = situation.kind == "mlp_backward" and situation.width > 64 and not situation.on_nodes
    return [Tiles(warps, block=block) for block in (128, 64, 32) for warps in ((8, 4) if is_alone else (4, 8))]


def _norm_backward(situation: Situation, is_hopper: bool) -> list[Tiles]:
    streamed = [Tiles(4, step, block, 2, resident=False) for step, block in ((64, 32), (32, 32), (16, 16))]
    first = [Tiles(4, 64, 32, 2), Tiles(8, 64, 32, 2)][:: 1 if situation.on_nodes else -1]
    return [*first, *streamed] if is_hopper else streamed[1:]


def _sums(situation: Situation, is_hopper: bool) -> list[Tiles]:
    is_short = situation.width <= 128 and situation.size_class.pairs != "many"  # then smaller tiles share out better
    warps = 8 if situation.width > 64 and not is_short else 4
    small = [Tiles(warps, 32, 32), Tiles(4, 16, 32), Tiles(4, 16, 16)]
    return [Tiles(warps, 64, 64), Tiles(warps, 64, 32), Tiles(warps, 32, 64), *small] if is_hopper else small


def _product(situation: Situation, is_hopper: bool) -> list[Tiles]:
    graphs, pairs = situation.size_class
    if graphs == "small":  # without tensor cores, `block` is the side of a thread's square
        if pairs == "few":
            first = [Tiles(4, 8, 2)] * (situation.width <= 16)
        else:  # two products in one launch leave no registers for a longer step
            first = [Tiles(4, 4, 8)] * (situation.launch == "product") + [Tiles(4, 2, 8)]
        return [*first, Tiles(4, 4, 4), Tiles(4, 2, 4), Tiles(4, 1, 4)]
    small = [Tiles(4, 32, 64), Tiles(4, 32, 32), Tiles(4, 16, 32)]
    if not is_hopper or graphs == "medium":
        return small
    # The two products of a backward pass fill the GPU with larger tiles, which read a third less.
    is_full = graphs == "huge" and situation.launch == "product_backward"
    return [*[Tiles(warps, 32, 128) for warps in ((8, 4) if is_full else (4, 8))], *small]


def _messages(situation: Situation, is_hopper: bool) -> list[Tiles]:
    warps = 2 if situation.size_class.graphs == "small" else 4
    return [Tiles(4, 64, 64)] * (warps == 4 and is_hopper) + [Tiles(warps, 32, 64), Tiles(warps, 16, 32)]


def _messages_backward(situation: Situation, is_hopper: bool) -> list[Tiles]:
    """Narrow products are short, so that many small programs hide their latency best."""
    others = [Tiles(4, 32, 64), Tiles(4, 32, 32), Tiles(4, 16, 32, resident=False)]
    return [Tiles(2, 32, 64), *others] if situation.width <= 16 else others


def _finish(situation: Situation, is_hopper: bool) -> list[Tiles]:
    """A program adds `step` partial sums at once, for `block` numbers. Small weights have the most partial sums."""
    first = Tiles(8, 16, 256) if situation.width > 128 else Tiles(4, 64, 32)
    return [first, Tiles(4, 32, 128), Tiles(4, 128, 32)]


_SHORTLISTS: dict[str, Callable[[Situation, bool], list[Tiles]]] = {
    "linear": _linear,
    "mlp": _mlp,
    "mlp_backward": _mlp,
    "norm_backward": _norm_backward,
    "sums": _sums,
    "product": _product,
    "messages": _messages,
    "messages_backward": _messages_backward,
    # `step` and `block` are the height and the width of a thread's block of pairs.
    "attention": lambda *_: [Tiles(2, 4, 2), Tiles(2, 2, 2), Tiles(4, 1, 1)],
    "attention_backward": lambda *_: [Tiles(2, 2, 2), Tiles(2, 1, 2), Tiles(4, 1, 1)],
    "row_norm": lambda *_: [Tiles(4), Tiles(4, block=32), Tiles(4, block=16)],
    "finish": _finish,
    "pool": lambda *_: [Tiles(2), Tiles(4), Tiles(1, block=32)],
    "add_parts": lambda *_: [Tiles(1, block=16)],
    "rows": lambda *_: [Tiles(4)],
}
