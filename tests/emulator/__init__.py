"""Runs the real CUDA source on the CPU, under AddressSanitizer, in place of the compiled module's CPU solver."""

import ctypes
import hashlib
import os
import shlex
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
FLAGS = ["-std=c++17", "-O1", "-g1", "-fsanitize=address,alignment", "-fno-sanitize-recover", "-fno-strict-aliasing"]


def build():
    """The emulator's program, which is compiled once for each state of its sources."""
    sources = sorted([*FOLDER.glob("*.h"), *FOLDER.glob("*.cpp"), *ROOT.glob("csrc/*.h"), *ROOT.glob("csrc/cuda/*")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [Path(__file__), *sources])).hexdigest()
    program = ROOT / "build" / f"emulator-{digest[:16]}"
    if not program.exists():
        program.parent.mkdir(exist_ok=True)
        unfinished = program.with_suffix(f".{os.getpid()}")
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        includes = [f"-I{FOLDER}", f"-I{ROOT / 'csrc'}"]
        subprocess.run([*compiler, *FLAGS, *includes, FOLDER / "main.cpp", "-o", unfinished], check=True)
        unfinished.replace(program)
    return program


class Memory(NamedTuple):
    address: int
    size: int


def memory(address, size):
    return Memory(address, size if address else 0)


def itemsize(dtype):
    return 4 if dtype == 0 else 8


class Emulator:
    """Has the solver functions of `g2n2_ext._C`."""

    def __init__(self, program, reverse):
        self.reverse, self.patience = reverse, 0
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.__exit__(*error)

    def call(self, *fields):
        for field in self.reverse, *fields:
            if isinstance(field, Memory):
                self.process.stdin.write(struct.pack("q", field.size) + ctypes.string_at(*field))
            else:
                self.process.stdin.write(struct.pack("q", field))
        self.process.stdin.flush()
        result = self.process.stdout.read(8)
        assert result, "the emulator stopped; its report is in the captured stderr"
        for field in fields:
            if isinstance(field, Memory):
                ctypes.memmove(field.address, self.process.stdout.read(field.size), field.size)
        return struct.unpack("q", result)[0]

    def solve_assignments(self, batch, *_):
        cost, dtype, count, rows, cols, num_rows, num_cols, maximize, columns, total, status = batch
        inputs = memory(cost, count * rows * cols * itemsize(dtype)), dtype, count, rows, cols
        sizes = memory(num_rows, count * 8), memory(num_cols, count * 8)
        outputs = memory(columns, count * rows * 8), memory(total, count * 8), memory(status, count * 4)
        return bool(self.call(0, *inputs, *sizes, maximize, *outputs, self.patience))

    def matching_forward(self, matching, distances, *_):
        left, right, dtype, _, _, all_pairs = matching
        pairs = left[2] * (right[2] if all_pairs else 1)
        self.call(1, *matching_fields(matching), memory(distances, pairs * itemsize(dtype)))

    def matching_backward(self, matching, gradient, *_):
        left, right, dtype, width, _, _ = matching
        upstream, left_stride, right_stride, out = gradient
        values = 1 + (left[2] - 1) * left_stride + (right[2] - 1) * right_stride if left[2] and right[2] else 0
        upstream, out = memory(upstream, values * itemsize(dtype)), memory(out, left[3] * width * itemsize(dtype))
        self.call(2, *matching_fields(matching), upstream, left_stride, right_stride, out)


def matching_fields(matching):
    left, right, dtype, width, p, all_pairs = matching
    fields = []
    for (nodes, ptr, count, num_nodes, max_size, partners), other in (left, right), (right, left):
        fields += [memory(nodes, num_nodes * width * itemsize(dtype)), memory(ptr, (count + 1) * 8)]
        fields += [count, num_nodes, max_size, memory(partners, num_nodes * (other[2] if all_pairs else 1) * 2)]
    return *fields, dtype, width, p, all_pairs
