"""From recorded launches to times."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from benchmarks.gpu_model import h100, sass
from benchmarks.gpu_model.memory import Memory
from benchmarks.gpu_model.records import Buffer, Launch, TorchOp
from benchmarks.gpu_model.survey import stratify, survey
from benchmarks.gpu_model.warp import Warp


class UnreliableEstimate(UserWarning):
    """The model could not follow a launch, whose time may be far off."""


@dataclass
class Row:
    """One launch. A torch op has only the first four fields."""

    name: str
    us: float
    limiter: str
    doubts: list[str]
    blocks: int = 0
    warps: int = 0
    blocks_per_sm: int = 0
    registers: int = 0
    spill_bytes: int = 0
    shared_bytes: int = 0
    counts: Counter = field(default_factory=Counter, repr=False)  # of the mean warp: clocks by pipe, and op_<OPCODE>

    @property
    def bank_conflicts(self) -> float:
        """Passes through shared memory, over the fewest possible."""
        return self.counts["shared_wavefronts"] / self.counts["fewest_wavefronts"] if self.uses_shared else 1.0

    @property
    def uses_shared(self) -> bool:
        return self.counts["fewest_wavefronts"] > 0

    @property
    def memory_wait(self) -> float:
        """The share of a lone warp's time."""
        return self.counts["memory_wait"] / self.counts["alone"] if self.blocks else 0.0


@dataclass
class Estimate:
    rows: list[Row]

    @property
    def total_us(self) -> float:
        return sum(row.us for row in self.rows)

    @property
    def reliable(self) -> bool:
        return not any(row.doubts for row in self.rows)


def estimate(launches: Iterable[Launch | TorchOp], seed: int = 0) -> Estimate:
    """The time of each launch, in order. Warns with `UnreliableEstimate` of each that it could not follow."""
    rows = []
    unwritten: list[Buffer] = []  # what kernels would have written, and whatever torch made from that
    for launch in launches:
        if isinstance(launch, TorchOp):
            rows.append(_score_torch_op(launch, unwritten))
        elif math.prod(launch.grid):
            with np.errstate(all="ignore"):  # machine integers wrap, and masked lanes divide by zero
                rows.append(_score_kernel(launch, unwritten, seed))
    for row in rows:
        if row.doubts:
            warnings.warn(f"{row.name}: {summarise(row.doubts)}", UnreliableEstimate, stacklevel=2)
    return Estimate(rows)


def summarise(doubts: list[str]) -> str:
    """Each kind of doubt once, with its first place in the machine code."""
    kinds: dict[str, list[str]] = {}
    for doubt in doubts:
        kinds.setdefault(doubt.partition(" at 0x")[0], []).append(doubt)
    return "; ".join(alike[0] + f" and {len(alike) - 1} more" * (len(alike) > 1) for alike in kinds.values())


def _score_torch_op(op: TorchOp, unwritten: list[Buffer]) -> Row:
    if op.flops or any(buffer.overlaps(other) for buffer in op.reads for other in unwritten):
        unwritten += op.writes
    moved = sum(buffer.size for buffer in op.reads + op.writes)
    us = h100.matmul_time(op.flops, moved) if op.flops else h100.streaming_time(moved)
    return Row(op.name, us, "guess", list(op.doubts))


def _score_kernel(launch: Launch, unwritten: list[Buffer], seed: int) -> Row:
    program = sass.load(launch.cubin, launch.name)
    memory = Memory(launch, program.jump_tables, unwritten)
    found = survey(program.code, memory)
    unwritten += found.written
    lengths, blocks, doubts = found.lengths, len(found.lengths), found.doubts | set(launch.doubts)

    mean, slowest = Counter(), 0.0
    for stratum in stratify(lengths, seed):
        # Counts are scaled by instructions, which the survey has exactly.
        weight = lengths[stratum.blocks].sum() / lengths[stratum.samples].sum() / blocks
        for block in stratum.samples:
            warp = Warp(program.code, memory, block, launch.warps)
            warp.run(lengths[block])
            doubts |= warp.doubts
            mean.update({name: float(count * weight) for name, count in warp.counts.items()})
            slowest = max(slowest, float(warp.counts["alone"] * lengths[stratum.blocks].max() / lengths[block]))

    requested = min(memory.footprint, mean["l2_sectors"] * 32 * launch.warps * blocks)
    resident = h100.blocks_per_sm(program.registers, launch.shared_bytes, launch.warps)
    dram_bytes = requested if requested > h100.L2_HOLDS else 0
    us, limiter = h100.kernel_time(mean, slowest, blocks, launch.warps, resident, dram_bytes)
    if launch.shared_bytes > h100.MOST_SHARED_BYTES:
        doubts.add(f"cannot launch: needs {launch.shared_bytes:,} bytes of shared memory")
    if doubts:  # a loop may have been cut short, so charge at least one pass over all its tensors
        us = max(us, h100.streaming_time(memory.footprint))
    resources = resident, program.registers, program.stack_bytes, launch.shared_bytes
    return Row(launch.name, us, limiter, sorted(doubts), blocks, launch.warps, *resources, mean)
