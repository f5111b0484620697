"""Sends CPU tensors through the Triton back end as if they were on a GPU. Kernels are compiled, and never run."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import triton

from benchmarks.gpu_model import h100
from benchmarks.gpu_model.recorder import OfflineDriver
from benchmarks.gpu_model.records import Buffer, Launch
from g2n2_ext import backends
from g2n2_ext.kernels.launching import cards, compiling, plan, planned
from g2n2_ext.kernels.launching.symbols import Pointer

CARDS = {
    80: cards.Card("absent A100", 80, 108, 163 * 1024, is_tried_out=False),
    86: cards.Card("absent RTX 3090", 86, 82, 99 * 1024, is_tried_out=False),
    90: cards.Card("absent H100", 90, h100.SMS, h100.MOST_SHARED_BYTES, is_tried_out=False),
}


@contextmanager
def absent_gpu(driver: OfflineDriver) -> Iterator[None]:
    """Plans are built for the card of the driver's capability, and bound through that driver."""
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(cards, "stand_in", CARDS[driver.capability]),
        mock.patch.object(backends, "triton_on_cpu", True),
    ):
        planned.forget_plans()
        try:
            yield
        finally:
            planned.forget_plans()


@contextmanager
def compiling_only(capability: int, on_launch: Callable[[compiling.Compiled, Launch], None]) -> Iterator[None]:
    """Each launch of a plan goes to `on_launch` instead of a GPU."""

    def bind(compiled: compiling.Compiled) -> compiling.Bound:
        def launcher(programs: int, across: int, deep: int, stream: int, *values: int) -> None:
            # The plan's function is the caller, and its variables are the sizes that the symbols refer to.
            on_launch(compiled, _record(compiled, programs, values, sys._getframe(1).f_locals))

        return compiling.Bound(launcher, (), compiled.capacity)

    with absent_gpu(OfflineDriver(capability)), mock.patch.object(compiling, "bind", bind):
        yield


def _offsets(launches: Sequence[plan.Launch]) -> dict[Any, set[str]]:
    offsets = defaultdict(set)
    for symbol in (symbol for launch in launches for symbol in launch.values() if isinstance(symbol, Pointer)):
        offsets[symbol.buffer].add(str(symbol.offset))
    return offsets


def _record(compiled: compiling.Compiled, programs: int, values: Sequence[int], batch: Mapping[str, Any]) -> Launch:
    symbols = compiled.launch.values()
    here, anywhere = _offsets([compiled.launch]), _offsets(compiled.launch.plan.launches)

    def parameter(symbol: Any, kind: str, value: int) -> Buffer | tuple[str, int]:
        if not isinstance(symbol, Pointer):
            return {"i32": "i", "i64": "q"}[kind], value
        start = eval(symbol.buffer.address, dict(batch))
        if symbol.buffer.address.startswith("layout_"):  # the model reads these, to follow loops and masks
            whole = Buffer.of(getattr(batch["layout"], symbol.buffer.address[len("layout_") : -len("_at")]))
            return replace(whole, offset=whole.offset + value - start)
        # Several pointers into one buffer are to equal parts of it, such as the columns of a joined matrix.
        parts = len(anywhere[symbol.buffer]) if len(here[symbol.buffer]) > 1 else 1
        size = eval(str(symbol.buffer.num_bytes), dict(batch)) // parts
        return Buffer(hash(symbol.buffer), value - start, size, size)

    kernel = compiled.kernel
    parameters = [parameter(*each) for each in zip(symbols, compiling.parameter_kinds(kernel), values, strict=True)]
    return Launch(
        kernel.name, kernel.asm["cubin"], (programs,), kernel.metadata.num_warps, kernel.metadata.shared, parameters
    )
