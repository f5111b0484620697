"""Prints an estimate."""

from benchmarks.gpu_model.estimator import Estimate, Row, summarise

HEADINGS = (
    "µs",
    "limiter",
    "blocks",
    "warps",
    "blocks/SM",
    "registers",
    "spill B",
    "shared KiB",
    "conflicts",
    "mem wait",
)


def report(estimate: Estimate) -> None:
    """A line for each launch, with what the model could not follow under it."""
    width = max([len(row.name) for row in estimate.rows] + [5])

    def line(name: str, cells: tuple) -> None:
        print(name.ljust(width), *(str(cell).rjust(max(len(h), 8)) for cell, h in zip(cells, HEADINGS, strict=False)))

    line("", HEADINGS)
    for row in estimate.rows:
        line(row.name, _cells(row))
        if row.doubts:
            print(f"    !!! UNRELIABLE: {summarise(row.doubts)}")
    line("total", (f"{estimate.total_us:.1f}" + "?" * (not estimate.reliable),))
    if not estimate.reliable:
        print("!!! THE TOTAL IS UNRELIABLE: the launches marked above may take far more or less than is shown.")


def _cells(row: Row) -> tuple:
    timing = f"{row.us:.1f}" + "?" * bool(row.doubts), row.limiter
    if not row.blocks:
        return timing
    resources = row.blocks_per_sm, row.registers, row.spill_bytes, f"{row.shared_bytes / 1024:.1f}"
    return *timing, row.blocks, row.warps, *resources, f"{row.bank_conflicts:.1f}x", f"{row.memory_wait:.0%}"
