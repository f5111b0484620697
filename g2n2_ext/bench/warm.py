"""Fill the compilers' caches on disk from many processes, so that a later timed run starts at once."""

import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed

import torch

from g2n2_ext.bench.harness import skip_reason
from g2n2_ext.bench.layers import LayerProblem
from g2n2_ext.bench.machine import use_precision
from g2n2_ext.bench.measure import synchronize
from g2n2_ext.bench.workloads import Workload


def warm_caches(
    workloads: Sequence[Workload],
    precisions: Sequence[str],
    names: Sequence[str],
    device: torch.device,
    training: bool,
    processes: int,
) -> Iterator[str]:
    """Run ours and each compiled baseline once. Yields a line as each finishes."""
    slowest_first = [
        *sorted((name for name in names if name.endswith("-compiled")), key=lambda n: "loop" not in n),
        "ours",
    ]
    jobs = [
        (workload, precision, name, device, training)
        for name in slowest_first
        for precision in precisions
        for workload in workloads
    ]
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))  # CUDA does not survive a fork
    try:
        yield from filter(None, (done.result() for done in as_completed([pool.submit(_warm, job) for job in jobs])))
    except BrokenExecutor as error:
        raise OSError("a warming process died; if memory ran out, use fewer") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _warm(job: tuple[Workload, str, str, torch.device, bool]) -> str | None:
    workload, precision, name, device, training = job
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the cores are taken by the other workers
    start, outcome = time.perf_counter(), None
    try:
        with use_precision(precision):
            for contender in LayerProblem(workload, device, precision, training).contenders([name]):
                if contender.name.startswith(name) and not (outcome := skip_reason(contender, device)):
                    contender.prepare()()
                    synchronize(device)
                    outcome = f"ready after {time.perf_counter() - start:.0f} s"
    except Exception as error:  # the timed run will meet it again, and report it
        outcome = f"{type(error).__name__}: {error}".splitlines()[0]
    torch.cuda.empty_cache()
    return outcome and f"{workload.name}, {precision}, {name}: {outcome}"
