"""How much memory is free, so that work which cannot fit is refused before the system kills the process."""

import resource
from collections.abc import Iterator
from pathlib import Path

import torch

SMALL = 2**26  # bytes that are not worth asking the system about

# For cgroup v2 and v1: the controller's name, its folder, the files of the limit and the use, and the reclaimable part.
_CGROUPS = (
    ("", "/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_OWN_CGROUPS = Path("/proc/self/cgroup")


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still take, within the limits of a container, a batch job and `ulimit -v`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil  # here, because importing the package loads no library but torch

    room = [psutil.virtual_memory().available, *_room_in_cgroups()]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room.append(limit - psutil.Process().memory_info().vms)
    return max(0, min(room))


def _room_in_cgroups() -> Iterator[int]:
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    groups = {controller: Path(group) for _, controller, group in (line.split(":", 2) for line in lines)}
    for controller, root, limit_file, use_file, cache_key in _CGROUPS:
        group = groups.get(controller, Path("/"))
        for folder in (Path(f"{root}/{level}") for level in (group, *group.parents)):
            try:
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # no such group, or the limit is "max"
                continue
            yield limit - used + int(statistics.get(cache_key, 0))


def shortage(needed: float, free: int) -> str:
    """The middle of a refusal, such as "needs about 31.0 GiB of memory, and 7.4 GiB are free"."""
    return f"needs about {_size(needed)} of memory, and {_size(free)} are free"


def _size(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator has no exception of its own."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
