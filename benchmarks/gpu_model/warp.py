"""Times one warp alone on an SM, by the stalls and scoreboards that ptxas wrote, and counts its use of each pipe."""

import functools
from collections import Counter

import numpy as np

from benchmarks.gpu_model import h100
from benchmarks.gpu_model.h100 import LATENCY
from benchmarks.gpu_model.memory import Memory, Unknown
from benchmarks.gpu_model.sass import GLOBAL_WRITES, INSTRUCTION_BYTES, JUMPS, NO_SCOREBOARD, Instruction, is_predicate
from benchmarks.gpu_model.threads import FINISHED, LANES, RULES, Threads, Value, first

GLOBAL, SHARED, STACK = {"LDG", "LDGSTS", *GLOBAL_WRITES}, {"LDS", "STS", "LDSM", "STSM"}, {"LDL", "STL"}
ALU = {
    "IADD3", "LOP3", "SHF", "ISETP", "SEL", "FSEL", "FSETP", "LEA", "PRMT", "MOV", "FMNMX", "VIMNMX", "IMNMX",
    "VIADDMNMX", "PLOP3", "IABS", "SGXT", "F2FP", "P2R", "R2P", "CS2R", "I2FP",
}  # fmt: skip
MUFU = {"MUFU", "F2F", "F2I", "I2F", "FRND", "POPC", "FLO", "BREV"}
ISSUE_ONLY = {
    "FADD", "FMUL", "FFMA", "FCHK", "FSET", "HADD2", "HMUL2", "HMNMX2", "HSETP2", "HSET2", "BMSK", "VOTE", "VOTEU",
    "UFLO", "UPOPC", "UBMSK", "BSSY", "BSYNC", "BREAK", "WARPSYNC", "YIELD", "NOP", "FENCE", "MEMBAR",
}  # fmt: skip
# Anything else is reported. That includes atomics, whose contention is not modelled, TMA, float64 and 8-bit products.
COSTED = {"LDG", "LDGSTS", "STG", "LDGDEPBAR", "DEPBAR", "WARPGROUP", "HGMMA", "HMMA", "BAR"}
COSTED |= SHARED | ALU | MUFU | ISSUE_ONLY | JUMPS | RULES.keys()

LONG_WAIT = 60  # clocks; a longer one counts as waiting for memory


class Warp:
    """The first warp of a block. `run` fills `counts` and `doubts`."""

    def __init__(self, code: list[Instruction], memory: Memory, block: int, warps: int) -> None:
        self.code, self.memory, self.warps = code, memory, warps
        self.threads = Threads(memory, block)
        self.misses_l2 = memory.footprint > h100.L2_HOLDS
        self.counts: Counter = Counter()
        self.doubts: set[str] = set()
        self.place = 0
        # In clocks: the time, and when each unit and each group of asynchronous work is done.
        self.now = self.tensor_free = self.lsu_free = self.copies_done = 0.0
        self.copy_groups: list[float] = []
        self.wgmma_groups: list[float] = []

    def run(self, length: int) -> None:
        """`length` is the survey's count for this block, and ends a loop that the survey gave up on."""
        code, threads, visits, ready = self.code, self.threads, [0] * len(self.code), [0.0] * 8
        for _ in range(length):
            if self.place == FINISHED:
                break
            instruction, latency, following = code[self.place], LATENCY["other"], self.place + 1
            visits[self.place] += 1
            for scoreboard in instruction.waits_for:
                self._wait(ready[scoreboard], for_memory=ready[scoreboard] - self.now > LONG_WAIT)
            if instruction.op in JUMPS:
                following = self._jump(instruction)
            elif (on := threads.guard(instruction)) is not False:
                if timing := _TIMINGS.get(instruction.op):
                    latency = timing(self, instruction, on)
                threads.execute(instruction, on)
            if (scoreboard := instruction.result_scoreboard) != NO_SCOREBOARD:
                ready[scoreboard] = max(ready[scoreboard], self.now + latency)
            if (scoreboard := instruction.operand_scoreboard) != NO_SCOREBOARD:
                ready[scoreboard] = max(ready[scoreboard], self.now + LATENCY["operand"])
            self.now += instruction.stall
            self.place = following
        if self.place != FINISHED or sum(visits) != length:
            self.doubts.add("could not follow a block to its end")
        self._tally(visits)

    def _tally(self, visits: list[int]) -> None:
        counts = self.counts
        for count, instruction in zip(visits, self.code, strict=True):
            if count:
                op = instruction.op
                counts["issue"] += count
                counts[f"op_{op}"] += count
                counts["alu"] += count * h100.ALU_CLOCKS * (op in ALU)
                counts["mufu"] += count * h100.MUFU_CLOCKS * (op in MUFU)
                if op not in COSTED or (op == "MEMBAR" and "CTA" not in instruction.modifiers):
                    self.doubts.add(f"no cost rule for the opcode {op}")
        counts["alone"] = self.now + h100.BLOCK_START_AND_DRAIN

    def _doubt(self, what: str) -> None:
        self.doubts.add(f"could not follow the {what} at {self.place * INSTRUCTION_BYTES:#x}")

    def _wait(self, until: float, for_memory: bool) -> None:
        if until > self.now:
            self.counts["memory_wait"] += (until - self.now) * for_memory
            self.now = until

    def _jump(self, instruction: Instruction) -> int:
        try:
            goals = self.threads.successor(instruction, self.place + 1)
        except Unknown:
            self._doubt("branch")
            return self.place + 1
        goal = first(goals)
        # The first lane's path stands for the warp's, which is too cheap if it skips what other lanes do.
        if isinstance(goals, np.ndarray) and goals.min() < goal:
            self._doubt("diverging lanes")
        self.now += LATENCY["jump"] * (goal not in (self.place + 1, FINISHED))
        return goal

    # Each of the following accounts for one kind of instruction, and returns the clocks until its result is ready.

    def _through_lsu(self, wavefronts: int, latency: float) -> float:
        self.counts["lsu"] += wavefronts
        self.lsu_free = max(self.lsu_free, self.now) + wavefronts * self.warps  # the block's warps take turns
        return latency + self.lsu_free - self.now

    def _addresses(self, instruction: Instruction, on: Value) -> np.ndarray:
        """Of the lanes that are on, or may be, with -1 for the others."""
        operands = instruction.operands
        lanes = True if on is None else on
        if instruction.op in ("LDSM", "STSM"):  # eight lanes give the rows of each matrix
            lanes = (4 if "4" in instruction.modifiers else 2 if "2" in instruction.modifiers else 1) > LANES // 8
        elif instruction.op == "LDGSTS" and is_predicate(operands[-1]):
            lanes = lanes & self.threads.get(operands[-1])
        if lanes is False:
            return np.full(32, -1)
        addresses = self.threads.address(next(operand for operand in reversed(operands) if operand.endswith("]")))
        return addresses if lanes is True else np.where(lanes, addresses, -1)

    def _global_access(self, instruction: Instruction, on: Value) -> float:
        try:
            addresses = set(self._addresses(instruction, on).tolist()) - {-1}
            buffer = self.memory.buffer_at(min(addresses)) if addresses else None
            if addresses and buffer is None:
                raise Unknown
            lines, sectors = len({at >> 7 for at in addresses}), len({at >> 5 for at in addresses})
            extent = buffer.size if buffer else 0
        except Unknown:
            self._doubt("global address")
            lines, sectors, extent = 32, 32, 1 << 40  # the worst case
        is_large = extent > h100.SMALL_TENSOR
        self.counts["l2_sectors" if is_large or instruction.op in GLOBAL_WRITES else "small_sectors"] += sectors
        latency = LATENCY["l1" if extent <= h100.L1_HOLDS else "dram" if is_large and self.misses_l2 else "l2"]
        if instruction.op != "LDGSTS":
            return self._through_lsu(max(lines, 1), latency)
        into_shared = max(instruction.access_bytes // 4, 1)
        latency = self._through_lsu(max(lines, 1) + into_shared, max(latency, LATENCY["l2"]))
        self.copies_done = max(self.copies_done, self.now + latency)
        return latency

    def _shared_access(self, instruction: Instruction, on: Value) -> float:
        try:
            wavefronts, fewest = _bank_wavefronts(self._addresses(instruction, on).tobytes(), instruction.access_bytes)
        except Unknown:
            self._doubt("shared address")
            wavefronts, fewest = 32, max(instruction.access_bytes // 4, 1)  # the worst case
        self.counts["shared_wavefronts"] += wavefronts
        self.counts["fewest_wavefronts"] += fewest
        return self._through_lsu(wavefronts, LATENCY["shared"])

    def _stack_access(self, instruction: Instruction, on: Value) -> float:
        return self._through_lsu(max(instruction.access_bytes // 4, 1), LATENCY["stack"])

    def _commit_copies(self, instruction: Instruction, on: Value) -> float:
        self.copy_groups.append(self.copies_done)
        return 0

    def _wait_for_groups(self, instruction: Instruction, on: Value) -> float:
        of_copies = instruction.op == "DEPBAR"
        if of_copies or instruction.modifiers[0] == "DEPBAR":
            groups = self.copy_groups if of_copies else self.wgmma_groups
            allowed = int(instruction.operands[1], 16) if len(instruction.operands) > 1 else 0
            while len(groups) > allowed:
                self._wait(groups.pop(0), for_memory=of_copies)
        return LATENCY["other"]

    def _wgmma(self, instruction: Instruction, on: Value) -> float:
        columns = int(instruction.modifiers[0].split("x")[1])
        shared_clocks = columns / 4 + 16 * instruction.operands[1].startswith("gdesc")  # the left operand may be there
        self.counts["tensor"] += columns / 2
        self.counts["lsu"] += shared_clocks / 4  # four warps share one read
        self.tensor_free = max(self.tensor_free, self.now) + max(columns / 2, shared_clocks, 16)
        if instruction.operands[-1].startswith("gsb"):
            self.wgmma_groups.append(self.tensor_free + LATENCY["wgmma"])
        return LATENCY["other"]

    def _mma(self, instruction: Instruction, on: Value) -> float:
        clocks = h100.HMMA_CLOCKS / (2 if instruction.modifiers[0] == "1684" else 1)
        self.counts["tensor"] += clocks
        self.now = max(self.now, self.tensor_free)
        self.tensor_free = self.now + clocks
        return LATENCY["other"]

    def _barrier(self, instruction: Instruction, on: Value) -> float:
        self.now = max(self.now, self.lsu_free) + LATENCY["barrier"]
        return LATENCY["other"]

    def _shuffle(self, instruction: Instruction, on: Value) -> float:
        self.counts["lsu"] += 1
        return LATENCY["shared"]


_TIMINGS = {
    **dict.fromkeys(GLOBAL, Warp._global_access),
    **dict.fromkeys(SHARED, Warp._shared_access),
    **dict.fromkeys(STACK, Warp._stack_access),
    **dict.fromkeys(("DEPBAR", "WARPGROUP"), Warp._wait_for_groups),
    "LDGDEPBAR": Warp._commit_copies,
    "HGMMA": Warp._wgmma,
    "HMMA": Warp._mma,
    "BAR": Warp._barrier,
    "SHFL": Warp._shuffle,
}


@functools.lru_cache(maxsize=1 << 14)
def _bank_wavefronts(packed_addresses: bytes, size: int) -> tuple[int, int]:
    """The passes that an access to shared memory takes, and the fewest that so many distinct bytes could."""
    addresses, unit = np.frombuffer(packed_addresses, np.int64).tolist(), max(size, 4)
    together, total = 128 // unit, 0  # wide accesses go by halves or quarters of a warp
    for start in range(0, 32, together):
        units = {at // unit for at in addresses[start : start + together] if at >= 0}
        total += max(Counter(index % together for index in units).values(), default=0)
    distinct_bytes = len(set(addresses) - {-1}) * size
    if size > 4 and distinct_bytes <= 128:  # a broadcast
        total = min(total, 2)
        return total, total
    return total, -(-distinct_bytes // 128)
