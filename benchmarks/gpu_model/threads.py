"""Runs the integer instructions of several threads at once, so that loop counts, masks and addresses are real.

A value is a Python number if all threads share it, or else an array. Integers are unsigned 32-bit values in int64.
A register that is absent from `values` is unknown, as every float is.
"""

import operator
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.gpu_model.memory import Memory, Unknown, read
from benchmarks.gpu_model.sass import INSTRUCTION_BYTES, Instruction, above, access_bytes, is_predicate

MASK = 0xFFFFFFFF
LANES = np.arange(32, dtype=np.int64)
FINISHED = 1 << 40  # the place of a thread that has exited
_CLEAR_ONE_BIT = {hex(MASK ^ 1 << bit) for bit in range(31)}  # clearing the last is a float's absolute value

Value = Any
Results = list[tuple[str, Value]]


class Threads:
    """The 32 lanes of one block's first warp, or, given an array of blocks, the first thread of each."""

    def __init__(self, memory: Memory, block: int | np.ndarray) -> None:
        self.memory, self.is_warp = memory, not isinstance(block, np.ndarray)
        self.count = 32 if self.is_warp else len(block)
        across, down, deep = memory.grid
        lane = LANES if self.is_warp else 0
        self.values: dict[str, Value] = {
            **dict.fromkeys(("RZ", "URZ", "SRZ", "SR_TID.Y", "SR_TID.Z", "SR_CgaCtaId"), 0),
            **dict.fromkeys(("PT", "UPT"), True),
            **dict.fromkeys(("SR_TID.X", "SR_LANEID"), lane),
            "SR_CTAID.X": block % across,
            "SR_CTAID.Y": block // across % down if down > 1 else 0,
            "SR_CTAID.Z": block // (across * down) if deep > 1 else 0,
        }

    def get(self, operand: str) -> Value:
        value = self.values.get(operand)
        if value is not None:
            return value
        if operand.startswith(("0x", "-0x")):
            return int(operand, 16) & MASK
        if operand[0] == "!":
            return _negate(self.get(operand[1:]))
        if operand[0] == "-":
            return -self.get(operand[1:]) & MASK
        if operand[0] == "~":
            return self.get(operand[1:]) ^ MASK
        if operand[0] == "c":
            return self.constant(operand)
        raise Unknown

    def constant(self, operand: str, size: int = 4, further: int = 0) -> Value:
        bank, _, place = operand[2:-1].partition("][")
        if bank not in self.memory.banks:
            raise Unknown
        return read(self.memory.banks[bank], sum(signed(self.get(part)) for part in place.split("+")) + further, size)

    def addend(self, operand: str) -> Value:
        """Unlike `get`, keeps the carry of a negation."""
        return (self.get(operand[1:]) ^ MASK) + 1 if operand[0] == "-" and operand[1] != "0" else self.get(operand)

    def pair(self, operand: str) -> tuple[Value, Value]:
        """The low and high words of a 64-bit operand."""
        if operand[0] == "c":
            return self.constant(operand), self.constant(operand, further=4)
        if operand.startswith(("0x", "-0x")):
            return self.get(operand), MASK * (operand[0] == "-")
        if operand[0] == "-":
            low, high = self.pair(operand[1:])
            return -low & MASK, ((high ^ MASK) + (low == 0)) & MASK
        if operand[0] == "~":
            raise Unknown
        return self.get(operand), self.get(above(operand, 1))

    def address(self, operand: str) -> np.ndarray:
        total = np.zeros(self.count, np.int64)
        for part in operand[operand.rindex("[") + 1 : -1].split("+"):
            if part.endswith(".64"):
                low, high = self.pair(part[:-3])
                total += low + (high << 32)
            else:
                register, _, scale = part.partition(".X")
                total += signed(self.get(register.split(".")[0])) * int(scale or 1)
        return total

    def guard(self, instruction: Instruction) -> Value:
        """Which threads run it: a bool, an array, or None if that is unknown."""
        if instruction.guard is None:
            return True
        try:
            on = self.get(instruction.guard)
        except Unknown:
            return None
        return on if not isinstance(on, np.ndarray) else True if on.all() else on if on.any() else False

    def successor(self, instruction: Instruction, following: int) -> Value:
        """Where each thread goes after a jump. Raises `Unknown`."""
        op, operands, taken = instruction.op, instruction.operands, self.guard(instruction)
        if instruction.skips_slow_path:
            return instruction.target
        if taken is False or "DIV" in instruction.modifiers:  # a warp is taken never to have diverged
            return following
        if taken is None:
            raise Unknown
        for condition in filter(is_predicate, operands):
            taken = taken & self.get(condition)
        if op in ("BRX", "BRXU", "RET"):  # the register holds an offset from the kernel's start
            target = self.get(operands[-1].split()[0]) // INSTRUCTION_BYTES
        else:
            target = FINISHED if op == "EXIT" else instruction.target
        if target is None:
            raise Unknown
        return pick(taken, target, following)

    def execute(self, instruction: Instruction, on: Value) -> None:
        """Update the registers. `on` is the instruction's guard, and is not False."""
        values, rule = self.values, RULES.get(instruction.op)
        try:
            if instruction.op == "LDG":
                results = _load_global(self, instruction, on)
            else:
                results = rule and rule(self, instruction.modifiers, instruction.operands)
        except Unknown:
            results = None
        if results is None:
            for name in instruction.results:
                values.pop(name, None)
            return
        for name, value in results:
            if name[-1] in "ZT":
                continue
            if value is None or on is None:
                values.pop(name, None)
            else:
                values[name] = value if on is True or name not in values else np.where(on, value, values[name])


def signed(value: Value, bits: int = 32) -> Value:
    sign = 1 << bits - 1
    return (value ^ sign) - sign


def first(value: Value) -> Value:
    return value[0].item() if isinstance(value, np.ndarray) else value


def pick(condition: Value, yes: Value, no: Value) -> Value:
    return np.where(condition, yes, no) if isinstance(condition, np.ndarray) else yes if condition else no


def _negate(condition: Value) -> Value:
    return ~condition if isinstance(condition, np.ndarray) else not condition


def _plain(array: np.ndarray) -> Value:
    return array.astype(np.int64) if array.ndim else int(array)


def _as_float(bits: Value) -> np.ndarray:
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def _as_bits(number: Value) -> Value:
    return _plain(np.asarray(number, np.float32).view(np.uint32))


def _extend(value: Value, modifiers: list[str]) -> Value:
    return signed(value, 8) & MASK if "S8" in modifiers else signed(value, 16) & MASK if "S16" in modifiers else value


# The rules take the threads, an instruction's modifiers and its operands, and return the registers' new values.
RULES: dict[str, Callable[[Threads, list[str], list[str]], Results]] = {}


def _rule(*ops: str) -> Callable:
    return lambda function: RULES.update(dict.fromkeys(ops, function))


@_rule("MOV", "UMOV", "S2R", "S2UR")
def _move(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    return [(operands[0], threads.get(operands[1]))]


@_rule("R2UR")
def _make_uniform(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    value = threads.get(operands[-1])
    return [(operands[-2], first(value) if threads.is_warp else value)]


@_rule("CS2R")
def _clear(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    return [(operands[0], threads.get(operands[1]))] + [(above(operands[0], 1), 0)] * ("32" not in modifiers)


@_rule("LDC", "ULDC")
def _load_constant(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    size = access_bytes(modifiers)
    words = [threads.constant(operands[1], min(size, 4), further) for further in range(0, size, 4)]
    return [(above(operands[0], k), _extend(word, modifiers)) for k, word in enumerate(words)]


def _load_global(threads: Threads, instruction: Instruction, on: Value) -> Results:
    if on is None or not threads.memory.is_any_readable or is_predicate(instruction.operands[-1]):
        raise Unknown
    size, addresses = instruction.access_bytes, threads.address(instruction.operands[-1])
    on = np.full(threads.count, on) if on is True else on
    words = [threads.memory.load(addresses + further, on, min(size, 4)) for further in range(0, size, 4)]
    words = [first(word) if (word == word[0]).all() else word for word in words]  # numbers are faster than arrays
    return [(above(instruction.operands[0], k), _extend(word, instruction.modifiers)) for k, word in enumerate(words)]


def _stack_slots(threads: Threads, modifiers: list[str], operand: str) -> list[str]:
    """Spilled registers live among the others, under their addresses."""
    at = first(threads.address(operand))
    return [f"stack {at // 4 + word}" for word in range(max(access_bytes(modifiers) // 4, 1))]


@_rule("STL")
def _spill(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    slots, whole = _stack_slots(threads, modifiers, operands[0]), access_bytes(modifiers) >= 4
    return [(slot, threads.values.get(above(operands[1], k)) if whole else None) for k, slot in enumerate(slots)]


@_rule("LDL")
def _reload(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    slots, whole = _stack_slots(threads, modifiers, operands[1]), access_bytes(modifiers) >= 4
    return [(above(operands[0], k), threads.values.get(slot) if whole else None) for k, slot in enumerate(slots)]


def _with_carries(threads: Threads, operands: list[str]) -> tuple[list[str], list[str], Value]:
    """An addition's predicates for carries out, its sources, and the sum of its carries in."""
    start = 1
    while is_predicate(operands[start]):
        start += 1
    sources = [operand for operand in operands[start:] if not is_predicate(operand)]
    return operands[1:start], sources, sum(threads.get(operand) * 1 for operand in operands[start + len(sources) :])


def _sum_results(destination: str, carries_out: list[str], total: Value) -> Results:
    return [(destination, total & MASK)] + [(name, total >> 32 > k) for k, name in enumerate(carries_out)]


@_rule("IADD3", "UIADD3", "VIADD")
def _add(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    carries_out, sources, carry = _with_carries(threads, operands)
    return _sum_results(operands[0], carries_out, sum(map(threads.addend, sources)) + carry)


@_rule("IMAD", "UIMAD")
def _multiply_add(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    carries_out, sources, carry = _with_carries(threads, operands)
    a, b = threads.get(sources[0]), threads.get(sources[1])
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return _sum_results(operands[0], carries_out, (a * b & MASK) + threads.get(sources[2]) + carry)
    product = a * b if "U32" in modifiers else signed(a) * signed(b)
    low, high = threads.pair(sources[2])
    low = (product & MASK) + low + carry
    high = (product >> 32 & MASK) + high + (low >> 32)
    words = [high] if "HI" in modifiers else [low, high]
    results = [(above(operands[0], k), word & MASK) for k, word in enumerate(words)]
    return results + [(name, high > MASK) for name in carries_out]


@_rule("LEA", "ULEA")
def _shift_add(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    carries_out, sources, carry = _with_carries(threads, operands)
    low, shift = threads.get(sources[0]), threads.get(sources[-1])
    if "HI" in modifiers:
        high = signed(low) >> 31 & MASK if "SX32" in modifiers else threads.get(sources[2])
        shifted = (high << shift | low >> 32 - shift) & MASK
    else:
        shifted = low << shift & MASK
        if sources[0][0] == "-":  # negating zero carries
            shifted = shifted + (shifted == 0) * (1 << 32)
    return _sum_results(operands[0], carries_out, shifted + threads.addend(sources[1]) + carry)


def _truth_table(table: int, a: Value, b: Value, c: Value, ones: int) -> Value:
    if common := {0xC0: operator.and_, 0xFC: operator.or_, 0x3C: operator.xor}.get(table):
        return common(a, b)
    result = 0
    for row in range(8):
        if table >> row & 1:
            term = (a if row & 4 else a ^ ones) & (b if row & 2 else b ^ ones) & (c if row & 1 else c ^ ones)
            result = result | term
    return result


@_rule("LOP3", "ULOP3")
def _logic(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    skip = bool(is_predicate(operands[0]))
    if operands[0] == operands[1] and operands[2] in _CLEAR_ONE_BIT and operands[4] == "0xc0":
        threads.values.setdefault(
            operands[0], 0
        )  # ptxas packs predicates, bit by bit, into a register that it never set
    a, b, c, table = map(threads.get, operands[skip + 1 : skip + 5])
    result = _truth_table(table, a, b, c, MASK)
    return [(operands[0], result != 0), (operands[1], result)] if skip else [(operands[0], result)]


@_rule("PLOP3", "UPLOP3")
def _predicate_logic(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    inputs = [threads.get(operand) * 1 for operand in operands[2:5]]
    return [(operands[k], _truth_table(threads.get(operands[5 + k]), *inputs, 1) != 0) for k in range(2)]


@_rule("SHF", "USHF")
def _funnel_shift(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    low, shift, high = map(threads.get, operands[1:4])
    most = 63 if "U64" in modifiers or "S64" in modifiers else 32
    shift = shift & (63 if most == 63 else 31) if "W" in modifiers else pick(shift > most, most, shift)
    both = signed(high) << 32 | low
    if "L" in modifiers:
        both = both << shift
    elif "S32" in modifiers or "S64" in modifiers:
        both = both >> shift
    elif "HI" in modifiers:
        return [(operands[0], high >> shift)]
    else:
        both = pick(shift > 32, high >> (shift - 32 & 31), both >> shift)
    return [(operands[0], (both >> 32 if "HI" in modifiers else both) & MASK)]


@_rule("ISETP", "UISETP")
def _compare(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    a, b, other = map(threads.get, operands[2:5])
    if "U32" not in modifiers:
        a, b = signed(a), signed(b)
    holds = getattr(operator, modifiers[0].lower())(a, b)
    if "EX" in modifiers:  # the high words of a 64-bit comparison
        holds = pick(a == b, threads.get(operands[5]), holds)
    join = operator.and_ if "AND" in modifiers else operator.or_ if "OR" in modifiers else operator.xor
    return [(operands[0], join(holds, other)), (operands[1], join(_negate(holds), other))]


@_rule("SEL", "USEL")
def _select(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    yes, no, condition = map(threads.get, operands[1:4])
    return [(operands[0], pick(condition, yes, no))]


@_rule("VIMNMX", "IMNMX", "VIADDMNMX")
def _minimum_or_maximum(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    *addends, b, wants_least = map(threads.get, operands[1:])
    a = sum(addends) & MASK
    less = a < b if "U32" in modifiers else signed(a) < signed(b)
    result = pick(less == wants_least, a, b)
    return [(operands[0], pick(signed(result) < 0, 0, result) if "RELU" in modifiers else result)]


@_rule("IABS")
def _absolute(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    return [(operands[0], abs(signed(threads.get(operands[1]))))]


@_rule("SGXT", "USGXT")
def _extend_bits(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    bits = threads.get(operands[2])
    value = threads.get(operands[1]) & (1 << bits) - 1
    return [(operands[0], value if "U32" in modifiers else signed(value, bits) & MASK)]


@_rule("PRMT", "UPRMT")
def _permute_bytes(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    a, selectors, b = map(threads.get, operands[1:4])
    result = 0
    for place in range(4):
        selector = selectors >> 4 * place & 15
        byte = pick(selector & 4, b, a) >> 8 * (selector & 3) & 255
        result = result | pick(selector & 8, (byte >> 7) * 255, byte) << 8 * place
    return [(operands[0], result)]


# Integer division goes through a float reciprocal, which is why the next three are here.
@_rule("I2F", "I2FP")
def _to_float(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    if "U64" in modifiers:
        low, high = threads.pair(operands[1])
        return [(operands[0], _as_bits(high * 2.0**32 + low))]
    if set(modifiers) - {"F32", "U32", "S32", "RP", "RZ"}:
        raise Unknown
    value = threads.get(operands[1])
    return [(operands[0], _as_bits(value if "U32" in modifiers else signed(value)))]


@_rule("MUFU")
def _reciprocal(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    if modifiers != ["RCP"] or operands[1][0] == "-":
        raise Unknown
    return [(operands[0], _as_bits(1 / _as_float(threads.get(operands[1]))))]


@_rule("F2I")
def _to_integer(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    if "TRUNC" not in modifiers or set(modifiers) - {"FTZ", "U32", "U64", "TRUNC", "NTZ"} or operands[1][0] == "-":
        raise Unknown
    number = np.nan_to_num(_as_float(threads.get(operands[1])).astype(np.float64))
    if "U64" in modifiers:
        high, low = np.divmod(number.clip(0, 2.0**64 - 2048), 2.0**32)
        return [(operands[0], _plain(low)), (above(operands[0], 1), _plain(high))]
    return [(operands[0], _plain(number.clip(-(2**31), MASK)) & MASK)]


@_rule("HFMA2")
def _move_as_halves(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    """ptxas loads integer constants this way when the integer pipe is busy."""
    if operands[1:3] != ["-RZ", "RZ"] or len(operands) != 5:
        raise Unknown
    return [(operands[0], int.from_bytes(struct.pack("ee", float(operands[4]), float(operands[3])), "little"))]


@_rule("SHFL")
def _shuffle(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    value, lane = threads.get(operands[2]), threads.get(operands[3])
    if modifiers[0] != "IDX" or operands[4] != "0x1f" or (not threads.is_warp and np.any(lane & 31)):
        raise Unknown
    if threads.is_warp and isinstance(value, np.ndarray):
        value = _plain(np.asarray(value[lane & 31]))
    return [(operands[0], True), (operands[1], value)]


@_rule("P2R", "UP2UR")
def _pack_predicates(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    bank, chosen, shift = operands[1][:-1], threads.get(operands[3]), 8 * int(modifiers[0][1]) if modifiers else 0
    bits = sum(threads.get(f"{bank}{bit}") * (1 << bit) for bit in range(7) if chosen >> bit & 1)
    return [(operands[0], threads.get(operands[2]) & (chosen << shift ^ MASK) | bits << shift)]


@_rule("R2P")
def _unpack_predicates(threads: Threads, modifiers: list[str], operands: list[str]) -> Results:
    register, _, byte = operands[1].partition(".B")
    bits, chosen = threads.get(register) >> 8 * int(byte or 0), threads.get(operands[2])
    return [(f"P{bit}", bits >> bit & 1 != 0) for bit in range(7) if chosen >> bit & 1]
