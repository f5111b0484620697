"""`g2n2 tune`."""

import itertools
import time
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import torch

BATCHES = ("64x18", "512x18", "16x18", "8x100", "32x100")  # one for each common size class
TUNED_PRECISIONS = ("float32", "tf32", "bfloat16", "float16")
MODELS = ("g2n2", "ppgn")


def tune(
    widths: Annotated[str, typer.Option(help="The layers' widths, separated by commas.")] = "16,32,64",
    sizes: Annotated[
        str | None, typer.Option(help="One batch like yours, as 64x18 or 12,30,25. The default is five common ones.")
    ] = None,
    model: Annotated[str, typer.Option(help="g2n2 or ppgn.")] = "g2n2",
    precision: Annotated[str, typer.Option(help=f"One of {', '.join(TUNED_PRECISIONS)}.")] = "float32",
    seconds: Annotated[float, typer.Option(min=0, help="Start nothing new after this time.")] = 600,
    device: Annotated[str | None, typer.Option(help="The GPU, such as cuda:1.")] = None,
) -> None:
    """Time the candidate tiles of the GPU kernels on your card, and keep the fastest that give right answers."""
    import torch

    from g2n2_ext.backends import backend_name, triton_obstacle
    from g2n2_ext.bench.machine import PRECISIONS, use_precision
    from g2n2_ext.bench.workloads import parse_sizes
    from g2n2_ext.devices import choose_device
    from g2n2_ext.files import claim_output

    deadline, batches = (
        time.monotonic() + seconds,
        {text: parse_sizes(text) for text in ([sizes] if sizes else BATCHES)},
    )
    if not all(width.strip().isdecimal() and int(width) for width in widths.split(",")):
        raise ValueError(f"--widths must be positive whole numbers separated by commas, not {widths!r}")
    for option, value, known in (("--model", model, MODELS), ("--precision", precision, TUNED_PRECISIONS)):
        if value not in known:
            raise ValueError(f"{option} must be one of {', '.join(known)}, not {value!r}")
    where = choose_device(device)
    if where.type == "cuda" and (obstacle := triton_obstacle(where.index)):
        raise ValueError(f"there is nothing to tune: {obstacle}")
    if backend_name(where, torch.float32) != "triton":
        raise ValueError("there is nothing to tune without a GPU: the CPU kernels have no tiles to choose")

    from g2n2_ext.kernels.launching import cards, tuning, winners

    path = winners.path_of(cards.card_of(where))
    path.parent.mkdir(parents=True, exist_ok=True)
    with claim_output(path, overwrite=True), use_precision(precision):
        winners.of.cache_clear()  # another run may have added to the file since this process read it
        todo = list(itertools.product(batches, map(int, widths.split(","))))
        while todo:
            batch, width = todo.pop(0)
            with tuning.tuning(deadline) as outcomes:
                _step(model, width, batches[batch], where, PRECISIONS[precision])
            for outcome in outcomes:
                times = f"{outcome.before_us:,.0f} µs, now {outcome.after_us:,.0f} µs"
                times += "" if outcome.is_complete else " (cut short)"
                print(f"{batch} at width {width}, {outcome.function}: {times}")
                for reason in outcome.rejected:
                    print(f"  left out {reason}")
            if todo and time.monotonic() >= deadline:
                left_out = ", ".join(f"{batch} at width {width}" for batch, width in todo)
                print(f"Out of time before {left_out}. Raise --seconds.")
                break
    print(f"The winners are in {path}. Programs that start from now on use them.")


def _step(model: str, width: int, sizes: tuple[int, ...], device: "torch.device", dtype: "torch.dtype") -> None:
    import torch

    from g2n2_ext.layout import PairLayout
    from g2n2_ext.nn import G2N2Layer, PPGNLayer

    layout = PairLayout.from_sizes(sizes, device)
    x, pairs = (torch.randn(rows, width, device=device, dtype=dtype) for rows in (layout.num_nodes, layout.num_pairs))
    if model == "ppgn":
        results = [PPGNLayer(width, width).to(device, dtype)(pairs, layout)]
    else:
        results = G2N2Layer(width, width, width, width).to(device, dtype)(x, pairs, layout)
    torch.autograd.backward(results, [torch.randn_like(result) for result in results])
