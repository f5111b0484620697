"""What a compiled Triton kernel's machine code shows."""

import re
import subprocess
import tempfile

import triton

INSTRUCTION = re.compile(r"\*/\s+(?:@!?U?P\w+ )?([A-Z][\w.]*) ([^;]*);")
WRITE_UNIFORM = ("U", "R2UR", "S2UR", "VOTEU", "REDUX")


def inspect(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        listing = ""
        if kernel.metadata.target.arch == 90:
            listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    return {
        "spill": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": kernel.metadata.shared,
        "miscompiled": reads_unset_register(listing),
    }


def reads_unset_register(listing):
    """Whether an instruction reads a uniform register that no earlier one wrote.

    For some tile shapes, ptxas 12 drops part of the computation of a Hopper matrix descriptor. The kernel then reads
    shared memory at an arbitrary place, and crashes or is wrong.
    """
    written = set()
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
