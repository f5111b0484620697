"""The memory that a model needs, estimated before anything large is allocated."""

import math
import os
from dataclasses import replace

import torch

from g2n2_ext.data import Encoding, Graphs
from g2n2_ext.memory import free_memory, shortage
from g2n2_ext.train.checkpoint import build_model
from g2n2_ext.train.evaluation import INFERENCE_BATCH_FACTOR
from g2n2_ext.train.settings import Settings

_FLOAT = 4  # bytes
_FUSED_SYMBOLS = 8  # of M ⊙ M, M M and diag(Vc)
_FLOATS_A_SYMBOL = 5  # of any further rule, for each channel
_FLOATS_A_JOIN = 3  # for each channel, to normalise a layer's output and add it
_TRAINING_COPIES = 13  # of a weight: the model, its average, gradients, Adam's two, and a checkpoint's four twice


def bytes_a_pair(settings: Settings, encoding: Encoding, training: bool) -> int:
    """The peak for each pair of nodes in a batch. The factors fit the measured peaks of the CPU kernels."""
    width = settings.pair_width or settings.width
    inputs = 1 + (1 + encoding.edges.width) * (1 + encoding.directed) + encoding.distances
    matrices, further_terms, has_nodes = _pair_terms(settings)
    inputs += 0 if has_nodes else encoding.node_channels
    floats = 32 + 2 * inputs  # the batch's own pairs and indices
    if settings.model == "ppgn":
        floats += (9 + 6 * settings.layers if training else 10) * width
    elif settings.model == "edge-transformer":
        floats += (6 + 14 * settings.layers if training else 10) * width
    elif matrices:
        widths = [inputs] + [width] * (settings.layers - 1)  # that each layer reads
        kept = (
            (9 * matrices + further_terms) * sum(widths) if training else (6 * matrices + further_terms) * max(widths)
        )
        floats += kept + (4 if training else 1) * matrices * width
    if settings.residual or settings.norm not in (None, "none"):
        floats += _FLOATS_A_JOIN * matrices * width * (settings.layers if training else 1)
    return _FLOAT * floats


def _pair_terms(settings: Settings) -> tuple[int, int, bool]:
    """The matrix variables, the floats a channel for rules beyond G²N²'s, and whether nodes have features."""
    if settings.grammar is None:
        return 1, 0, settings.model == "g2n2"
    from g2n2_ext.grammar import Shape, parse_grammar

    grammar = parse_grammar(settings.grammar)
    matrices = [variable for variable in grammar.sides if variable.shape is Shape.MATRIX]
    symbols = [sum(side.size for side in grammar.sides[matrix] if grammar.variables_in(side)) for matrix in matrices]
    further = sum(max(0, count - _FUSED_SYMBOLS) for count in symbols)
    return len(matrices), _FLOATS_A_SYMBOL * further, len(matrices) < len(grammar.sides)


def check_training_fits(graphs: Graphs, settings: Settings, encoding: Encoding, device: torch.device) -> None:
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in build_model(settings, encoding).parameters())
    free, fixed = _share_of_memory(device), _TRAINING_COPIES * _FLOAT * weights
    if fixed > free:
        raise ValueError(f"training {weights:,} weights {shortage(fixed, free)}: lower --width, --head or --layers")
    cost = bytes_a_pair(settings, encoding, training=True)
    affordable, largest = (free - fixed) // cost, int(graphs.sizes.max())
    if largest**2 > affordable:
        widths = filter(settings.suits_heads, range(settings.pair_width or settings.width, 0, -1))
        narrower = (replace(settings, pair_width=width) for width in widths)
        fitting = (s.pair_width for s in narrower if largest**2 * bytes_a_pair(s, encoding, True) <= free - fixed)
        remedy = f"add --pair-width {width}, or " if (width := next(fitting, None)) else ""
        raise _too_large(graphs, "training", fixed + largest**2 * cost, free, affordable, remedy)
    pairs = graphs.sizes.square().sort(descending=True).values
    batch = min(settings.max_pairs, int(pairs[: settings.batch_size].sum()))
    evaluated = min(settings.max_pairs, int(pairs[: INFERENCE_BATCH_FACTOR * settings.batch_size].sum()))
    processes = int(os.environ.get("WORLD_SIZE", 1))  # each takes its part of a batch
    needed = fixed + max(batch * cost, evaluated * bytes_a_pair(settings, encoding, training=False)) // processes
    if needed > free:
        raise ValueError(f"the largest batch {shortage(needed, free)}: add --max-pairs {affordable * 3 // 4}")


def pairs_to_predict(graphs: Graphs, settings: Settings, encoding: Encoding, device: torch.device) -> int:
    """A batch's budget of pairs on this machine, which may be smaller than the one that trained the model."""
    free, cost = _share_of_memory(device), bytes_a_pair(settings, encoding, training=False)
    if (needed := int(graphs.sizes.max()) ** 2 * cost) > free:
        raise _too_large(graphs, "predicting", needed, free, free // cost, "")
    return max(1, min(settings.max_pairs, free // cost // 2))


def _share_of_memory(device: torch.device) -> int:
    """The processes of `torchrun` have a GPU each, but share the CPU's memory."""
    return free_memory(device) // (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1)


def _too_large(graphs: Graphs, work: str, needed: int, free: int, affordable: int, remedy: str) -> ValueError:
    nodes = math.isqrt(affordable)
    return ValueError(
        f"graph {int(graphs.sizes.argmax()) + 1} of {graphs.name} has {int(graphs.sizes.max()):,} nodes, so {work} "
        f"{shortage(needed, free)}: {remedy}leave out the {int((graphs.sizes > nodes).sum()):,} graph(s) of more than "
        f"{nodes:,} nodes"
    )
