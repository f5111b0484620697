"""`g2n2 info`."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def info() -> None:
    """Show versions, the build, and the back end that each op will use."""
    import torch

    from g2n2_ext.bench.machine import describe_machine
    from g2n2_ext.devices import choose_device, gpu_obstacle

    facts = describe_machine()
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the table gives each reason
        facts["default device"] = str(choose_device())
        facts |= _choices(torch.device("cpu"))
        for index in range(torch.cuda.device_count()):
            if gpu_obstacle(index) is None:
                facts |= _choices(torch.device("cuda", index))
    facts["pair ops under torch.func"] = "reference, as in forward-mode AD"
    facts["second derivatives"] = "each op's formula, on the back end's products"
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:{width}}  {value}")


def _choices(device: "torch.device") -> dict[str, str]:
    import torch

    from g2n2_ext.backends import CPU_BACKENDS, CPU_FLOATS, FLOATS, backend_name, triton_obstacle
    from g2n2_ext.backends.assignment import solver_name
    from g2n2_ext.ops.base import cpu_backend
    from g2n2_ext.ops.fused import WIDE_IN_BFLOAT16, leaves_maps_to_torch

    def by_dtype(choose: Callable[[torch.dtype], str]) -> str:
        served: dict[str, list[str]] = {}
        for dtype in FLOATS:
            served.setdefault(choose(dtype), []).append(str(dtype).removeprefix("torch."))
        return "; ".join(f"{name} for {', '.join(dtypes)}" for name, dtypes in served.items())

    def for_pair_ops(dtype: torch.dtype) -> str:
        name = backend_name(device, dtype)
        return f"{name} in float32" if name in CPU_BACKENDS and dtype not in CPU_FLOATS else name

    choices = {"pair ops": by_dtype(for_pair_ops)}
    if device.type == "cuda" and (obstacle := triton_obstacle(device.index)):
        choices["pair ops"] += f" ({obstacle})"
    if leaves_maps_to_torch(backend_name(device, torch.bfloat16), torch.bfloat16, WIDE_IN_BFLOAT16):
        choices["pair_linear and PPGN"] = f"PyTorch for bfloat16 maps of {WIDE_IN_BFLOAT16} channels or more"
    choices["transposes, distances, GELU"] = by_dtype(
        lambda dtype: cpu_backend(torch.empty(0, 1, dtype=dtype, device=device)) or "PyTorch"
    )
    choices["assignment and matching"] = solver_name(device)
    return {f"{ops} on {device}": choice for ops, choice in choices.items()}
