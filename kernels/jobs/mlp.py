"""Linear, LayerNorm, GELU and Linear with resident weights and a tile's whole hidden layer in registers.

Each pass is one job, and the backward pass computes the hidden layer again instead of saving it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from g2n2_ext.kernels.jobs.arithmetic import (
    dot,
    end_of_stretch,
    gelu_and_slope,
    inverse_deviation,
    settled_product,
    split,
    tile_clocks,
)
from g2n2_ext.kernels.jobs.linear import chunks
from g2n2_ext.kernels.jobs.matrices import (
    Diagonal,
    Matrix,
    Rows,
    column_order,
    diagonal_nodes,
    in_blocks,
    load,
    load_diagonal,
    load_sources,
    real_count,
    row_order,
    side_by_side,
    store,
    store_diagonal,
)
from g2n2_ext.kernels.jobs.norms import (
    Norm,
    NormSums,
    add_column_sums,
    new_norm_sums,
    scale_and_shift,
    store_column_sums,
    zero_column_sums,
)
from g2n2_ext.kernels.jobs.weights import Weight, load_weight
from g2n2_ext.kernels.launching.plan import Launch
from g2n2_ext.kernels.launching.symbols import Size, ceil_div, power_of_two

GELU_BLOCK = tl.constexpr(32)  # ptxas interleaves all GELUs of a stretch, and in backward more columns would spill


class Mlp(NamedTuple):
    """out = GELU(LayerNorm(Σ_k terms[k] hidden_weights[k] + diagonal)) output_weight, on all terms of one width."""

    terms: tuple[Matrix, ...]
    hidden_weights: tuple[Weight, ...]
    diagonal: Diagonal | None
    norm: Norm
    output_weight: Weight
    rows: Rows
    hidden: Matrix | None  # where the hidden layer is saved, if it is too wide to compute again


class Chunk(NamedTuple):
    first: int
    size: int


class Shape(NamedTuple):
    rows: int
    inputs: int
    hidden: tuple[Chunk, ...]
    outputs: int
    precision: str


class Forward(NamedTuple):
    mlp: Mlp
    shape: Shape
    out: Matrix


class Gradients(NamedTuple):
    """The backward pass reads `out`, and writes the others."""

    out: Matrix
    hidden: Matrix
    diagonal: Diagonal | None
    terms: tuple[Matrix, ...]
    active: Matrix  # not a gradient: the GELU's output, which the output weight's gradient needs


class Backward(NamedTuple):
    mlp: Mlp
    shape: Shape
    whole: Shape  # for the products that give a hidden layer. Each `dot` waits for its end, so two chunks may be one
    grads: Gradients
    hidden_backward: tuple[Weight, ...]
    output_backward: Weight
    sums: NormSums


@triton.jit
def _into_hidden(weights, shape, STEP: tl.constexpr):
    """Maps whose results are as wide as the hidden layer, by chunk and then by map."""
    return [
        [load_weight(weight, 0, chunk.first, STEP, chunk.size, shape.precision, False) for weight in weights]
        for chunk in shape.hidden
    ]


@triton.jit
def _out_of_hidden(weights, shape, BLOCK: tl.constexpr):
    return [
        [load_weight(weight, chunk.first, 0, chunk.size, BLOCK, shape.precision, False) for weight in weights]
        for chunk in shape.hidden
    ]


@triton.jit
def _load_terms(mlp, shape, first, count):
    """The terms' tiles, and the rows' sources if there is a diagonal term."""
    sources = () if mlp.diagonal is None else (load_sources(mlp.diagonal, first, count, shape.rows),)
    return [load(term, first, count, 0, shape.rows, shape.inputs) for term in mlp.terms], sources


@triton.jit
def _hidden_layer(mlp, shape, weights, tiles, nodes):
    """By chunk, from the terms' tiles."""
    pieces, hidden = [split(tile, shape.precision, False) for tile in tiles], ()
    for k in tl.static_range(len(shape.hidden)):
        part = dot(pieces, weights[k])
        if mlp.diagonal is not None:
            part += load_diagonal(mlp.diagonal, nodes[0], shape.hidden[k].first, shape.hidden[k].size).to(tl.float32)
        hidden += (part,)
    return hidden


@triton.jit
def _row_means(parts, WIDTH: tl.constexpr):
    total = tl.sum(parts[0], 1, keep_dims=True)
    for k in tl.static_range(1, len(parts)):
        total += tl.sum(parts[k], 1, keep_dims=True)
    return total * (1.0 / WIDTH)


@triton.jit
def _normalise(hidden, shape, WIDTH: tl.constexpr):
    """The chunks at mean 0 and variance 1, and the inverse deviation."""
    mean, centred = _row_means(hidden, WIDTH), ()
    for k in tl.static_range(len(hidden)):
        part = hidden[k] - mean
        if shape.hidden[k].first + shape.hidden[k].size > WIDTH:
            part = tl.where(column_order(shape.hidden[k].size)[None, :] < WIDTH - shape.hidden[k].first, part, 0.0)
        centred += (part,)
    inverse = inverse_deviation(_row_means([each * each for each in centred], WIDTH))
    return [each * inverse for each in centred], inverse


@triton.jit
def _forward_tile(mlp, shape, out, hidden_weights, output_weights, loaded, first, following, count):
    tiles, sources = loaded
    hidden = _hidden_layer(
        mlp, shape, hidden_weights, tiles, [diagonal_nodes(mlp.diagonal, first, each) for each in sources]
    )
    upcoming = _load_terms(mlp, shape, following, count)
    normed = _normalise(hidden, shape, mlp.norm.width)[0]
    for k in tl.static_range(len(normed)):
        scale, shift = scale_and_shift(mlp.norm, shape.hidden[k].first, shape.hidden[k].size)
        active = split(gelu_and_slope(normed[k] * scale + shift)[0], shape.precision, False)
        part = dot((active,), output_weights[k])
        result = part if k == 0 else result + part  # noqa: F821
    store(out, first, mlp.rows.capacity, 0, tl.where(row_order(shape.rows)[:, None] < count - first, result, 0.0))
    return upcoming


@triton.jit
def mlp_forward(program, programs, job):
    count, start, stride = real_count(job.mlp.rows), program * job.shape.rows, programs * job.shape.rows
    tiles = _load_terms(job.mlp, job.shape, start, count)
    hidden_weights = _into_hidden(job.mlp.hidden_weights, job.shape, job.shape.inputs)
    output_weights = _out_of_hidden((job.mlp.output_weight,), job.shape, job.shape.outputs)
    for first in tl.range(start, job.mlp.rows.capacity, stride, num_stages=1, disable_licm=True):
        tiles = _forward_tile(
            job.mlp, job.shape, job.out, hidden_weights, output_weights, tiles, first, first + stride, count
        )


@triton.jit
def _load_for_backward(mlp, shape, grads, first, count):
    tiles = [load(term, first, count, 0, shape.rows, shape.inputs) for term in mlp.terms]
    sources = () if grads.diagonal is None else (load_sources(grads.diagonal, first, count, shape.rows),)
    return load(grads.out, first, count, 0, shape.rows, shape.outputs), tiles, sources


@triton.jit
def _through_gelu(mlp, grads, chunk, normed, grad_active, vectors, sums, first, count):
    """Back through a chunk's GELU and scale. `vectors` are the scale and the shift of its first block.

    Returns the gradient of `normed`, the new `sums`, and each row's sum of that gradient times `normed`.
    """
    normed_blocks, grad_blocks = in_blocks(normed, GELU_BLOCK), in_blocks(grad_active, GELU_BLOCK)
    grad_normed, grad_slope = (), tl.zeros((normed.shape[0], 1), tl.float32)
    for k in tl.static_range(len(grad_blocks)):
        scale, shift = vectors
        end_of_stretch(count)
        if k + 1 < len(grad_blocks):
            vectors = scale_and_shift(mlp.norm, chunk.first + (k + 1) * GELU_BLOCK, GELU_BLOCK)
        active, slope = gelu_and_slope(normed_blocks[k] * scale + shift)
        store(grads.active, first, count, chunk.first + k * GELU_BLOCK, active)
        grad = grad_blocks[k] * slope
        weighted = grad * normed_blocks[k]
        sums = add_column_sums(sums, chunk.first + k * GELU_BLOCK, weighted, grad)
        grad_slope += tl.sum(weighted * scale, 1, keep_dims=True)
        grad_normed += (settled_product(grad, scale),)
    end_of_stretch(count)
    return side_by_side(grad_normed[0], grad_normed[1]) if len(grad_normed) > 1 else grad_normed[0], sums, grad_slope


@triton.jit
def _backward_tile(mlp, shape, whole, grads, weights, sums, loaded, first, following, count):
    """Returns `sums` with this tile's added, and the next tile's inputs."""
    CHUNKS: tl.constexpr = len(shape.hidden)
    hidden_weights, to_active, to_terms = weights
    grad_out, tiles, sources = loaded
    nodes = [diagonal_nodes(grads.diagonal, first, each) for each in sources]
    whole_normed, inverse = _normalise(_hidden_layer(mlp, whole, hidden_weights, tiles, nodes), whole, mlp.norm.width)
    end_of_stretch(count)
    pieces, normed, grad_active = split(grad_out, shape.precision, False), (), ()
    vectors = scale_and_shift(mlp.norm, 0, min(GELU_BLOCK, shape.hidden[0].size))
    for k in tl.static_range(len(whole.hidden)):
        normed += in_blocks(whole_normed[k], shape.hidden[0].size)
        grad_active += in_blocks(dot((pieces,), to_active[k]), shape.hidden[0].size)

    grad_normed, grad_slope = (), tl.zeros_like(inverse)
    for k in tl.static_range(CHUNKS):
        if k > 0:
            vectors = scale_and_shift(mlp.norm, shape.hidden[k].first, min(GELU_BLOCK, shape.hidden[k].size))
        grad, sums, slope = _through_gelu(
            mlp, grads, shape.hidden[k], normed[k], grad_active[k], vectors, sums, first, count
        )
        grad_normed, grad_slope = grad_normed + (grad,), grad_slope + slope
    grad_mean, grad_slope = _row_means(grad_normed, mlp.norm.width), grad_slope * (1.0 / mlp.norm.width)

    # Back through LayerNorm and the first map. Columns past the hidden width meet weights of zero.
    grad_hidden, grad_terms = (), ()
    for k in tl.static_range(CHUNKS):
        grad_hidden += ((grad_normed[k] - grad_mean - normed[k] * grad_slope) * inverse,)
        store(grads.hidden, first, count, shape.hidden[k].first, grad_hidden[k])
        if grads.diagonal is not None:
            store_diagonal(grads.diagonal, nodes[0], shape.hidden[k].first, grad_hidden[k])
    for k in tl.static_range(CHUNKS):
        end_of_stretch(count)
        if k == CHUNKS - 1:
            upcoming = _load_for_backward(mlp, shape, grads, following, count)
        pieces, updated = split(grad_hidden[k], shape.precision, False), ()
        for t in tl.static_range(len(mlp.terms)):
            part = dot((pieces,), (to_terms[k][t],))
            updated += (part if k == 0 else grad_terms[t] + part,)
        grad_terms = updated
    for t in tl.static_range(len(grad_terms)):
        store(grads.terms[t], first, mlp.rows.capacity, 0, grad_terms[t])
    return sums, upcoming


@triton.jit
def mlp_backward(program, programs, job):
    count, start, stride = real_count(job.mlp.rows), program * job.shape.rows, programs * job.shape.rows
    loaded = _load_for_backward(job.mlp, job.shape, job.grads, start, count)
    hidden_weights = _into_hidden(job.mlp.hidden_weights, job.whole, job.shape.inputs)
    # With one copy for both directions, ptxas keeps its descriptors from the first use to the second, and spills.
    to_terms = _out_of_hidden(job.hidden_backward, job.shape, job.shape.inputs)
    weights = hidden_weights, _into_hidden((job.output_backward,), job.whole, job.shape.outputs), to_terms
    sums = zero_column_sums(job.shape.rows, job.mlp.norm.width)
    for first in tl.range(start, job.mlp.rows.capacity, stride, num_stages=1, disable_licm=True):
        sums, loaded = _backward_tile(
            job.mlp, job.shape, job.whole, job.grads, weights, sums, loaded, first, first + stride, count
        )
    store_column_sums(job.sums, program, sums, job.mlp.norm.width)


def is_narrow(inputs: int, hidden: int, outputs: int) -> bool:
    """Whether a whole MLP on terms of `inputs` columns fits a Hopper GPU's shared memory and registers."""
    return inputs <= 32 and hidden <= 128 and outputs <= 64


def _shape(launch: Launch, mlp: Mlp, block: int) -> tuple[Shape, Size]:
    hidden = tuple(Chunk(*chunk) for chunk in chunks(mlp.norm.width, block))
    inputs = power_of_two(mlp.terms[0].width, 16)
    outputs = power_of_two(mlp.output_weight.outs.length, 16)
    shape = Shape(16 * launch.tiles.warps, inputs, hidden, outputs, launch.plan.precision)
    products = [(width, chunk.size) for chunk in hidden for width in (*[inputs] * (2 * len(mlp.terms)), outputs)]
    clocks = tile_clocks(shape.precision, products, 2 * mlp.norm.width, mlp.norm.width)
    return shape, launch.persistent(ceil_div(mlp.rows.capacity, shape.rows), clocks)


def add_mlp_forward(launch: Launch, mlp: Mlp, out: Matrix) -> None:
    shape, programs = _shape(launch, mlp, launch.tiles.block)
    launch.add(mlp_forward, programs, Forward(mlp, shape, out))


def add_mlp_backward(launch: Launch, mlp: Mlp, grads: Gradients) -> NormSums:
    shape, programs = _shape(launch, mlp, min(64, launch.tiles.block))  # the most that `add_column_sums` takes
    hidden_backward, sums = (
        tuple(weight.backward for weight in mlp.hidden_weights),
        new_norm_sums(launch, mlp.norm, programs),
    )
    is_one = launch.tiles.block > 64 and shape.hidden == (Chunk(0, 64), Chunk(64, 64))
    whole = shape._replace(hidden=(Chunk(0, 128),)) if is_one else shape
    launch.add(
        mlp_backward, programs, Backward(mlp, shape, whole, grads, hidden_backward, mlp.output_weight.backward, sums)
    )
    return sums
