"""What a compiled Triton kernel's machine code shows."""

import hashlib
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.runtime.cache import get_cache_manager

INSTRUCTION = re.compile(
    r"\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*) ([^;]*UR\d[^;]*);"
)  # of those that name a uniform register
WRITE_UNIFORM = ("U", "R2UR", "S2UR", "VOTEU", "REDUX")
_SOURCE = Path(__file__).read_bytes()


class Findings(NamedTuple):
    registers: int
    spill_bytes: int
    is_miscompiled: bool


def inspect(kernel: Any) -> Findings:
    """Kept in Triton's cache, because disassembling takes longer than loading a kernel from there."""
    cubin = kernel.asm["cubin"]
    cache = get_cache_manager(hashlib.sha256(_SOURCE + cubin).hexdigest())
    if path := cache.get_file("findings.json"):
        return Findings(*json.loads(Path(path).read_text()))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(cubin)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file], text=True)
        listing = ""
        if "wgmma" in kernel.asm["ptx"]:
            listing = subprocess.check_output(
                [triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file], text=True, stderr=subprocess.PIPE
            )
    registers, spill_bytes = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0])
    findings = Findings(registers, spill_bytes, reads_unset_register(listing))
    cache.put(json.dumps(findings), "findings.json", binary=False)
    return findings


def reads_unset_register(listing: str) -> bool:
    """Whether an instruction reads a uniform register that no earlier one wrote.

    For some tile shapes, ptxas 12 drops part of the computation of a Hopper matrix descriptor. The kernel then reads
    shared memory at an arbitrary place, and crashes or is wrong.
    """
    written: set[int] = set()
    for name, text in INSTRUCTION.findall(listing):
        operands = [operand.strip() for operand in text.split(",") if not re.fullmatch(r"!?U?P\w", operand.strip())]
        writes = bool(operands) and name.startswith(WRITE_UNIFORM) and re.fullmatch(r"UR\d+", operands[0])
        read = {int(number) for number in re.findall(r"\bUR(\d+)", ",".join(operands[1:] if writes else operands))}
        if descriptors := re.search(
            r"gdesc\[UR(\d+)\]", text
        ):  # two of 64 bits; the first only if A is not in registers
            first = int(descriptors[1])
            read = set(range(first if operands[1].startswith("gdesc") else first + 2, first + 4))
        if read - written:
            return True
        if writes:
            first = int(operands[0][2:])
            written |= {first, first + 1} if ".64" in name or "WIDE" in name else {first}
    return False
