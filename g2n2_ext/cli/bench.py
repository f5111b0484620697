"""`g2n2 bench`."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer


def bench(
    context: typer.Context,
    workloads: Annotated[
        list[str] | None, typer.Argument(help="Names from --list. The default is the group headline.")
    ] = None,
    sizes: Annotated[str | None, typer.Option(help="Your own node counts, like 12,30,8 or 32x20.")] = None,
    node_width: Annotated[int | None, typer.Option(min=1, help="Default: the workload's; 32 with --sizes.")] = None,
    pair_width: Annotated[int | None, typer.Option(min=1, help="Default: the workload's; 32 with --sizes.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Default: the workload's; 1 with --sizes.")] = None,
    model: Annotated[str, typer.Option(help="The layer for --sizes: g2n2, ppgn, attention or triangle.")] = "g2n2",
    dtype: Annotated[
        str, typer.Option(help="Any of float32,float64,bfloat16,float16,autocast, and tf32 on a GPU.")
    ] = "float32",
    device: Annotated[str | None, typer.Option(help="cpu or cuda. The default is cuda if there is one.")] = None,
    baselines: Annotated[
        str | None, typer.Option(help="Any of dense,packed,looped, each also as NAME-compiled; or none. Default: all.")
    ] = None,
    dropin: Annotated[bool, typer.Option("--dropin", help="Time the drop-in layer too.")] = False,
    inference: Annotated[bool, typer.Option("--inference", help="Time the forward pass alone.")] = False,
    quick: Annotated[bool, typer.Option("--quick", help="Small workloads, short timings, no torch.compile.")] = False,
    seconds: Annotated[float | None, typer.Option(min=0, max=3600, help="How long to time each contender.")] = None,
    warm: Annotated[
        int, typer.Option(min=0, help="Time nothing: fill the compile caches from this many processes.")
    ] = 0,
    json: Annotated[Path | None, typer.Option(help="Save the results here.", dir_okay=False)] = None,
    chart: Annotated[Path | None, typer.Option(help="Save a .png, .svg or .pdf chart here.", dir_okay=False)] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace those files if they exist.")] = False,
    list_: Annotated[bool, typer.Option("--list", help="Show the workloads and their groups.")] = False,
) -> None:
    """Time our layers beside plain PyTorch, and our assignment solver beside its peers, after checking every answer."""
    from g2n2_ext.bench import Case, assignment, compare, print_summary, print_table, save_chart, save_json
    from g2n2_ext.bench.layers import LayerProblem
    from g2n2_ext.bench.machine import PRECISIONS, use_precision
    from g2n2_ext.bench.plain import BASELINES, PLAIN
    from g2n2_ext.bench.warm import warm_caches
    from g2n2_ext.bench.workloads import GROUPS, Workload, parse_sizes, select_workloads
    from g2n2_ext.devices import choose_device

    if list_:
        for groups, width in (GROUPS, 18), (assignment.GROUPS, 22):
            for group, members in groups.items():
                print(group, *(f"  {workload.name:{width}}{workload}" for workload in members), sep="\n")
        return

    asked = workloads or ([] if sizes is not None else ["qm9", "mutag"] if quick else ["headline"])
    solver_workloads = list(dict.fromkeys(w for name in asked for w in assignment.NAMES.get(name.lower(), [])))
    chosen = select_workloads(name for name in asked if name.lower() not in assignment.NAMES)
    if sizes is not None:
        counts = parse_sizes(sizes)
        graphs = f"{len(counts):,} graph(s) of up to {max(counts):,} nodes"
        chosen += [Workload("custom", graphs, counts, 32, 32, name) for name in _names("--model", model, PLAIN)]
    elif model != "g2n2":
        raise ValueError("--model goes with --sizes; the groups ppgn, attention and triangle have named workloads")
    changes = {"node_width": node_width, "pair_width": pair_width, "layers": layers, "dropin": dropin}
    chosen = [dataclasses.replace(w, **{key: value for key, value in changes.items() if value}) for w in chosen]  # type: ignore[arg-type]

    precisions = _names("--dtype", dtype, PRECISIONS)
    names = [name for name in BASELINES if not (quick and name.endswith("-compiled"))]
    if baselines is not None:
        names = [name for name in _names("--baselines", baselines, (*BASELINES, "none")) if name != "none"]
    where = choose_device(device)
    if "tf32" in precisions and where.type == "cpu":
        raise ValueError("--dtype tf32 needs a GPU")
    _claim_outputs(context, json, chart, overwrite)

    if warm:
        for line in warm_caches(chosen, precisions, names, where, not inference, warm):
            print(line, flush=True)
        return

    if seconds is None:
        seconds = 0.2 if quick or where.type == "cuda" else 1.0
    comparisons = []

    def measure(case: Case) -> None:
        comparisons.append(compare(case, seconds))
        print_table(comparisons[-1])
        if json:  # after each, so that an interrupted run keeps what it measured
            save_json(comparisons, json)

    for precision in precisions:
        with use_precision(precision):
            for workload in chosen:
                measure(LayerProblem(workload, where, precision, training=not inference).case(names))
        print_summary(comparisons[-len(chosen) :])
    for solver_workload in solver_workloads:
        measure(solver_workload.case(where))
    print_summary(comparisons[len(precisions) * len(chosen) :])
    if chart:
        save_chart(comparisons, chart)
    if faults := [fault for comparison in comparisons for fault in comparison.faults]:
        raise ValueError("; ".join(faults))


def _names(option: str, text: str, known: Collection[str]) -> list[str]:
    names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    for name in names or [text]:
        if name not in known:
            raise ValueError(f"{option} takes {', '.join(known)}, not {name!r}")
    return names


def _claim_outputs(context: typer.Context, json: Path | None, chart: Path | None, overwrite: bool) -> None:
    """Before measuring, which can take minutes."""
    from g2n2_ext.files import claim_output

    if chart and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart must end in .png, .svg or .pdf, not {chart.name!r}")
    for path in filter(None, (json, chart)):
        path.parent.mkdir(parents=True, exist_ok=True)
        context.with_resource(claim_output(path, overwrite))
