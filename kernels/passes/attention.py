"""Pair attention, which saves two statistics of each softmax."""

import torch
from torch import Tensor

from g2n2_ext.kernels.jobs.attention import (
    Attend,
    AttendBackward,
    Gather,
    Incoming,
    Side,
    add_attention,
    add_gather,
    dropout_of,
    heads_of,
)
from g2n2_ext.kernels.jobs.copies import add_clear_padding
from g2n2_ext.kernels.launching.plan import Plan
from g2n2_ext.kernels.launching.planned import planned
from g2n2_ext.kernels.launching.symbols import Symbol
from g2n2_ext.kernels.passes.buffers import PAIRS, Region, Saved, as_matrix, saved_size

_INPUTS = dict(query="pairs", key="pairs", left="pairs", right="pairs")


def _regions(heads: int) -> list[Region]:
    return [Region("statistics", True, 2 * heads, is_float32=True)]


def attention_saved_size(query: Tensor, heads: int) -> int:
    return saved_size(_regions(heads), query.dtype, 0, query.shape[0])


@planned(_INPUTS, saved_size=attention_saved_size)
def attention(
    plan: Plan,
    query: Symbol,
    key: Symbol,
    left: Symbol,
    right: Symbol,
    seed: Symbol | None,
    heads: int,
    dropout: float,
    keep: bool,
) -> tuple:
    out, saved, channels = plan.gradient_of(query), Saved(plan, _regions(heads), keep=keep), query.shape[1]
    launch = plan.launch("attend", "attention", channels)
    job = Attend(
        first=Side(query.data, left.data),
        second=Side(key.data, right.data),
        out=out.data,
        statistics=saved.matrix("statistics").data,
        dropout=dropout_of(seed, dropout),
        heads=heads_of(launch, channels, heads),
        height=launch.tiles.step,
        width=launch.tiles.block,
    )
    add_attention(launch, job)
    add_clear_padding(launch, as_matrix(out), PAIRS)
    return out, saved.tensor


@planned(dict(grad="pairs", **_INPUTS, out="pairs", saved="saved"), attention, takes=("out", "saved"))
def attention_backward(
    plan: Plan,
    grad: Symbol,
    query: Symbol,
    key: Symbol,
    left: Symbol,
    right: Symbol,
    seed: Symbol | None,
    out: Symbol,
    saved: Symbol,
    heads: int,
    dropout: float,
) -> tuple:
    channels, statistics = query.shape[1], Saved(plan, _regions(heads), saved).matrix("statistics").data
    incoming = Incoming(*[plan.allocate(PAIRS.capacity * width, torch.float32) for width in (channels, 2 * heads)])
    grads = grad_query, grad_key, grad_left, grad_right = tuple(map(plan.gradient_of, (query, key, left, right)))
    launch = plan.launch("gather", "rows")
    add_gather(launch, Gather(grad.data, out.data, statistics, incoming, PAIRS, heads_of(launch, channels, heads)))
    for result in grads:
        add_clear_padding(launch, as_matrix(result), PAIRS)
    launch = plan.launch("attend_backward", "attention_backward", channels)
    first, second = Side(query.data, left.data), Side(key.data, right.data)
    job = AttendBackward(
        own=first,
        other=second,
        grads=Side(grad_query.data, grad_left.data),
        is_second=False,
        incoming=incoming,
        dropout=dropout_of(seed, dropout),
        heads=heads_of(launch, channels, heads),
        height=launch.tiles.step,
        width=launch.tiles.block,
    )
    add_attention(launch, job)
    add_attention(
        launch, job._replace(own=second, other=first, grads=Side(grad_key.data, grad_right.data), is_second=True)
    )
    return grads
