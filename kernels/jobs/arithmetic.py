"""Products at float32 accuracy on tensor cores, GELU and LayerNorm.

A float32 number is exactly the sum of three bfloat16 pieces, and six products of pieces give a float32 product. They
take the same time as three TF32 products, but tensor cores read bfloat16 in either orientation, so one copy of a weight
serves both passes and nothing is transposed on its way to a weight's gradient.
"""

from collections.abc import Sequence

import triton
import triton.language as tl

from g2n2_ext.backends import contract

# The interpreter has no inline assembly and multiplies bfloat16 wrongly, so there a piece stays in float32.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
NORM_EPS = tl.constexpr(contract.NORM_EPS)
PIECES = {"float32": 3, "tf32": 2, "bfloat16": 1, "float16": 1}


def tile_clocks(precision: str, products: Sequence[tuple[int, int]], elements: int, gelus: int = 0) -> int:
    """Roughly what a tile costs a warp, by which the jobs of a launch divide a GPU.

    Args:
        products: the depth and the width of each `dot`.
        elements: how many numbers a thread loads or stores.
        gelus: how many it takes through a GELU.
    """
    calls = PIECES[precision] * (PIECES[precision] + 1) // 2
    return 400 + calls * sum(85 + depth * width // 32 for depth, width in products) + 14 * elements + 20 * gelus


@triton.jit
def _peel(values):
    """The nearest bfloat16 values, as a piece and in float32. Triton's own casts use a unit that is 8× slower."""
    if INTERPRETED:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).to(tl.float32, bitcast=True)
        wide = tl.where(values == values, rounded, values)
        piece = wide
    else:
        piece = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [values], tl.bfloat16, True, 2)
        widen: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        wide = tl.inline_asm_elementwise(widen, "=&r,=r,r", [piece], tl.float32, True, 2)
    return piece, wide


@triton.jit
def _opaque(piece):
    """Triton would move the shuffles that made a piece into its shared-memory layout, and fail on that layout."""
    return piece if INTERPRETED else tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [piece], piece.dtype, True, 2)


@triton.jit
def split(values, PRECISION: tl.constexpr, KEEP_INFINITY: tl.constexpr):
    """An operand of `dot`: three pieces in "float32", two in "tf32", and one in a half type.

    An infinity goes whole into the last piece, which meets only the other operand's first, and leaves its sign in the
    first. Otherwise it would meet pieces of both signs and give NaN. That step is of no use in front of a LayerNorm.
    """
    if PRECISION == "float16":
        pieces = (_opaque(values.to(tl.float16)),)
    elif PRECISION == "bfloat16":
        pieces = (_peel(values.to(tl.float32))[0] if INTERPRETED else _opaque(values.to(tl.bfloat16)),)
    else:
        finite = values
        if KEEP_INFINITY:
            sign = (values.to(tl.uint32, bitcast=True) & 0xBF800000).to(tl.float32, bitcast=True)
            finite = tl.where(tl.abs(values) < float("inf"), values, sign)
        high, high_value = _peel(finite)
        if PRECISION == "tf32":
            pieces = high, _peel(values - high_value)[0]
        else:
            middle, middle_value = _peel(finite - high_value)
            pieces = high, middle, _peel(values - high_value - middle_value)[0]
    return pieces


@triton.jit
def dot(lefts, rights):
    """Σ_k lefts[k] rights[k] in float32, for tuples of operands from `split`.

    Tensor cores round their sums toward zero. So the smallest products come first, and callers add the results of a
    long sum outside them; inside, errors were up to 5× larger on an H100.
    """
    total = tl.zeros((lefts[0][0].shape[0], rights[0][0].shape[1]), tl.float32)
    for order in tl.static_range(len(lefts[0]) - 1, -1, -1):
        for k in tl.static_range(len(lefts)):
            for piece in tl.static_range(order + 1):
                total = tl.dot(lefts[k][piece], rights[k][order - piece], total)
    return total


@triton.jit
def _reciprocal(x):
    if INTERPRETED:
        return 1.0 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def gelu_and_slope(z):
    """Exact GELU and its derivative. Abramowitz and Stegun's erf (7.1.26, error 1.5e-7) shares their exponential."""
    t = _reciprocal(1.0 + 0.2316418883 * tl.abs(z))
    bell = tl.exp2(z * z * -0.7213475204)
    tail = ((((0.5307027145 * t - 0.7265760135) * t + 0.7107068705) * t - 0.142248368) * t + 0.127414796) * t * bell
    return tl.maximum(z, 0.0) - tl.abs(z) * tail, tl.where(z > 0, 1.0 - tail, tail) + z * bell * 0.3989422804


@triton.jit
def fast_exp2(x):
    """One instruction, which gives 0 for results below the normal numbers."""
    if INTERPRETED:
        return tl.exp2(x)
    else:
        return tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def sigmoid_and_complement(x):
    """They add up to 1, and each is accurate when it is small."""
    tail = fast_exp2(tl.abs(x) * -1.4426950408889634)
    larger = _reciprocal(1.0 + tail)
    return tl.where(x < 0, tail * larger, larger), tl.where(x < 0, larger, tail * larger)


@triton.jit
def inverse_deviation(variance):
    """LayerNorm's factor. Newton's step makes the hardware's estimate exact, and NaN of a variance that overflowed."""
    shifted = variance + NORM_EPS
    estimate = tl.rsqrt(shifted)
    return estimate + 0.5 * estimate * (1.0 - shifted * estimate * estimate)


@triton.jit
def end_of_stretch(count):
    """Keeps ptxas from mixing the code before and after, which it does to hide latency until registers spill.

    This is a loop that never turns, because `count` is not negative.
    """
    if not INTERPRETED:
        wait: tl.constexpr = """{ .reg .pred p; mov.b32 $0, $1;
            WAIT: setp.lt.s32 p, $0, 0; shr.u32 $0, $0, 1; bar.warp.sync -1; @p bra WAIT; }"""
        tl.inline_asm_elementwise(wait, "=r,r", [count], tl.int32, False, 1)


@triton.jit
def settled_product(one, other):
    """The compiler would fuse a plain product into a later sum, and keep both factors in registers until then."""
    return tl.fma(one, other, 0.0)
