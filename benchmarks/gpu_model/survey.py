"""Finds out how the blocks of a grid differ, and picks the few that are worth timing.

The first thread of every block is run, all in one array, which gives each block's exact number of instructions.
A blind sample would miss the one large graph of a ragged batch.
"""

import copy
import math
from dataclasses import dataclass, field

import numpy as np

from benchmarks.gpu_model.memory import Memory, Unknown
from benchmarks.gpu_model.records import Buffer
from benchmarks.gpu_model.sass import GLOBAL_WRITES, INSTRUCTION_BYTES, JUMPS, Instruction
from benchmarks.gpu_model.threads import FINISHED, Threads

MOST_STEPS, MOST_STEPS_WHEN_LOST = 5_000_000, 100_000  # after an unknown branch, a loop may never end
BLOCKS_AT_ONCE = 1 << 14  # arrays this long stay in the CPU's cache
TIMED_INSTRUCTIONS = 60_000  # for each launch, roughly; half a second
MOST_EXTRA_SAMPLES, FEWEST_STRATA = 12, 3


@dataclass
class Survey:
    lengths: np.ndarray  # the instructions that each block's first warp runs
    written: set[Buffer] = field(default_factory=set)
    doubts: set[str] = field(default_factory=set)


@dataclass
class Stratum:
    """Blocks of about one length, and those that stand for them."""

    blocks: np.ndarray
    samples: list[int]


def survey(code: list[Instruction], memory: Memory) -> Survey:
    count = math.prod(memory.grid)
    found = Survey(np.zeros(count, np.int64))
    for start in range(0, count, BLOCKS_AT_ONCE):
        _follow(code, memory, np.arange(start, min(start + BLOCKS_AT_ONCE, count)), found)
    return found


def _follow(code: list[Instruction], memory: Memory, blocks: np.ndarray, found: Survey) -> None:
    """Blocks part at a branch and join where they meet again. Those furthest behind go first, so that they do meet."""
    threads, steps = Threads(memory, blocks), 0
    threads.values |= {"block": blocks, "length": 0}  # among the registers, to be parted and joined with them
    waiting, meeting_points = {0: threads}, {instruction.target for instruction in code}
    while (start := min(waiting)) != FINISHED and steps < (MOST_STEPS_WHEN_LOST if found.doubts else MOST_STEPS):
        threads, place = waiting.pop(start), start
        while True:
            instruction, place = code[place], place + 1
            if instruction.op in JUMPS:
                break
            if instruction.op in GLOBAL_WRITES:
                found.written |= _written(threads, instruction)
            if (on := threads.guard(instruction)) is not False:
                threads.execute(instruction, on)
            if place in meeting_points:
                break
        steps += place - start
        threads.values["length"] = threads.values["length"] + (place - start)
        try:
            goals = threads.successor(instruction, place) if instruction.op in JUMPS else place
        except Unknown:
            goals = place
            found.doubts.add(f"could not follow the branch at {(place - 1) * INSTRUCTION_BYTES:#x}")
        distinct = np.unique(goals).tolist() if isinstance(goals, np.ndarray) else [goals]
        for goal in distinct:
            part = threads if len(distinct) == 1 else _part(threads, goals == goal)
            waiting[goal] = _join(waiting[goal], part) if goal in waiting else part
    if start != FINISHED:
        found.doubts.add(f"gave up after {steps:,} instructions")
    for threads in waiting.values():
        found.lengths[threads.values["block"]] = threads.values["length"]


def _written(threads: Threads, instruction: Instruction) -> set[Buffer]:
    """Whatever the mask, as other threads than the first may be on."""
    try:
        addresses = threads.address(next(operand for operand in instruction.operands if operand.endswith("]")))
    except Unknown:
        return set()  # timing the block reports it
    return {buffer for end in (addresses.min(), addresses.max()) if (buffer := threads.memory.buffer_at(int(end)))}


def _part(threads: Threads, chosen: np.ndarray) -> Threads:
    part = copy.copy(threads)
    part.count = int(chosen.sum())
    part.values = {name: v[chosen] if isinstance(v, np.ndarray) else v for name, v in threads.values.items()}
    return part


def _join(one: Threads, other: Threads) -> Threads:
    joined = copy.copy(one)
    joined.count, joined.values = one.count + other.count, {}
    for name in one.values.keys() & other.values.keys():
        a, b = one.values[name], other.values[name]
        if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) or a != b:
            a = np.concatenate([np.broadcast_to(a, one.count), np.broadcast_to(b, other.count)])
        joined.values[name] = a
    return joined


def stratify(lengths: np.ndarray, seed: int) -> list[Stratum]:
    """Strata from the shortest to the longest. Each has a sample, and more by its share of the work."""
    order = np.argsort(lengths, kind="stable")
    ordered, spread = lengths[order], 1.05
    while True:
        ends = [0]
        while ends[-1] < len(order):
            ends.append(int(np.searchsorted(ordered, ordered[ends[-1]] * spread, side="right")))
        strata = np.split(order, ends[1:-1])
        if len(strata) <= FEWEST_STRATA or sum(lengths[blocks[-1]] for blocks in strata) <= TIMED_INSTRUCTIONS:
            break
        spread **= 1.5

    # Blocks of one length can still differ in their masks and in the alignment of their addresses.
    random, found = np.random.default_rng(seed), []
    for blocks in strata:
        affordable = min(MOST_EXTRA_SAMPLES, TIMED_INSTRUCTIONS / lengths[blocks].mean())
        count = min(len(blocks), max(1, round(affordable * lengths[blocks].sum() / lengths.sum())))
        found.append(Stratum(blocks, [int(random.choice(share)) for share in np.array_split(blocks, count)]))
    return found
