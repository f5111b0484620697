"""What the layers share in choosing between one fused op and a call of each submodule."""

from typing import Any

from g2n2_ext.layout import PairLayout
from g2n2_ext.ops.base import PairOp
from g2n2_ext.ops.checks import WeightShapeError


def try_fused(op: PairOp, layout: PairLayout, *arguments: Any) -> Any:
    """The op's results, or None if a user has given submodules widths that it does not take."""
    try:
        return op(layout, *arguments)
    except WeightShapeError:
        return None


def check_widths(**widths: int) -> None:
    for name, width in widths.items():
        if not isinstance(width, int) or width < 1:
            raise ValueError(f"{name} must be a positive integer, not {width!r}")
