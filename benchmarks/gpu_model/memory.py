"""The memory that a launch sees: its parameters in constant bank 0, and a made-up address for each tensor."""

import struct

import numpy as np

from benchmarks.gpu_model.records import Buffer, Launch

REGION_BITS = 36  # a region for each pointer, so that an address tells its tensor
FIRST_PARAMETER, STACK_POINTER = 0x210, 0x28  # places in bank 0 on sm_90


class Unknown(Exception):
    """A value that the model does not have: a float, or an integer that came through one or through shared memory."""


class Memory:
    def __init__(self, launch: Launch, jump_tables: bytes, unwritten: list[Buffer]) -> None:
        """`unwritten` are the outputs of earlier kernels. Those did not run, so what the tensors hold is wrong."""
        self.grid = (*launch.grid, 1, 1)[:3]
        self.buffers: dict[int, Buffer] = {}
        self._readable: dict[int, tuple[int, np.ndarray]] = {}
        bank = bytearray(0x8000)
        struct.pack_into("6I", bank, 0, 32 * launch.warps, 1, 1, *self.grid)
        struct.pack_into("I", bank, STACK_POINTER, 0xFFF000)
        at = FIRST_PARAMETER
        for parameter in launch.parameters:
            form, value = ("Q", self._place(parameter, unwritten)) if isinstance(parameter, Buffer) else parameter
            size = struct.calcsize(form)
            at = -(-at // size) * size
            struct.pack_into(form, bank, at, value)
            at += size
        self.banks = {"0x0": np.frombuffer(bank, np.uint8), "0x2": np.frombuffer(jump_tables, np.uint8)}

    def _place(self, buffer: Buffer, unwritten: list[Buffer]) -> int:
        region = len(self.buffers) + 1
        # In the middle, so that negative offsets stay inside. The alignment is the real one.
        address = (2 * region + 1 << REGION_BITS - 1) + buffer.offset % 4096
        self.buffers[region] = buffer
        if buffer.contents is not None and not any(map(buffer.overlaps, unwritten)):
            self._readable[region] = address - buffer.offset, buffer.contents
        return address

    @property
    def footprint(self) -> int:
        """The bytes of all its tensors."""
        return sum({(buffer.storage, buffer.offset): buffer.size for buffer in self.buffers.values()}.values())

    @property
    def is_any_readable(self) -> bool:
        return bool(self._readable)

    def buffer_at(self, address: int) -> Buffer | None:
        return self.buffers.get(address >> REGION_BITS)

    def load(self, addresses: np.ndarray, on: np.ndarray, size: int) -> np.ndarray:
        """Up to four bytes for each thread that is on, from integer tensors."""
        found, regions = np.zeros_like(addresses), addresses >> REGION_BITS
        while on.any():
            region = int(regions[on.argmax()])
            if region not in self._readable:
                raise Unknown
            (start, contents), here = self._readable[region], on & (regions == region)
            found[here] = read(contents, addresses[here] - start, size)
            on = on & ~here
        return found


def read(contents: np.ndarray, at: int | np.ndarray, size: int) -> int | np.ndarray:
    """Little-endian and unsigned."""
    if not isinstance(at, np.ndarray):
        if not 0 <= at <= len(contents) - size:
            raise Unknown
        return int.from_bytes(contents[at : at + size].tobytes(), "little")
    if at.min() < 0 or at.max() > len(contents) - size:
        raise Unknown
    return sum(contents[at + byte].astype(np.int64) << 8 * byte for byte in range(size))
