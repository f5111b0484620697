"""G²N²'s table of errors on QM9, and the time of a training step.

python benchmarks/papers/qm9.py errors --quick
python benchmarks/papers/qm9.py errors --only all --epochs 20
python benchmarks/papers/qm9.py step
"""

import copy
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import Annotated

import torch
import typer
from experiment import Epochs, Heartbeat, Out, Quick, choose, print_table, run_folder
from torch import Tensor, nn

from g2n2_ext.bench import Case, Contender, compare
from g2n2_ext.bench import print_table as print_comparison
from g2n2_ext.bench.baselines import Index, ppgn_dense
from g2n2_ext.bench.measure import Step, time_step
from g2n2_ext.bench.plain import BASELINES, PlainLayer
from g2n2_ext.bench.tolerance import yardstick
from g2n2_ext.cli import run_app
from g2n2_ext.cli.train import DeviceOption, RootOption
from g2n2_ext.data import split_graphs
from g2n2_ext.data.resident import Batch
from g2n2_ext.devices import choose_device
from g2n2_ext.train.evaluation import graph_losses
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.run import train_run
from g2n2_ext.train.settings import Settings
from g2n2_ext.train.sources import load_graphs
from g2n2_ext.train.task import Task
from g2n2_ext.train.trainer import Trainer

app = typer.Typer(add_completion=False, no_args_is_help=True)

AUTHORS = Settings(layers=3, width=32, head=(512, 256), reduce="sum", batch_size=32, epochs=500)
PAPERS_PPGN = dataclasses.replace(AUTHORS, model="ppgn", width=400, reduce="max")
PUBLISHED = {  # the unit; G²N²'s MAE as the only target, and as one of twelve
    "mu": ("D", 0.0703, 0.102),
    "alpha": ("a₀³", 0.127, 0.196),
    "homo": ("Ha", 0.00172, 0.0021),
    "lumo": ("Ha", 0.00153, 0.00211),
    "gap": ("Ha", 0.00253, 0.00287),
    "r2": ("a₀²", 0.342, 1.19),
    "zpve": ("Ha", 0.0000951, 0.0000151),
    "u0": ("Ha", 0.0169, 0.0502),
    "u": ("Ha", 0.0162, 0.0503),
    "h": ("Ha", 0.0176, 0.0503),
    "g": ("Ha", 0.0214, 0.0504),
    "cv": ("cal/(mol K)", 0.0429, 0.0707),
}
Data = Annotated[str, typer.Option(help="'qm9', or an .npz of molecules.")]


@app.command()
def errors(
    only: Annotated[
        list[str] | None, typer.Option(help="A target, or 'all' for the model of all twelve.", show_default="13 models")
    ] = None,
    data: Data = "qm9",
    quick: Quick = False,
    epochs: Epochs = None,
    seed: int = 0,
    out: Out = None,
    device: DeviceOption = None,
    data_root: RootOption = None,
) -> None:
    """Train a model on all twelve targets and one on each, and show their test errors beside the paper's."""
    names = choose("target", only or (["all"] if quick else None), ["all", *PUBLISHED])
    graphs, ranks, runs = load_graphs(data, data_root), Ranks(choose_device(device)), {}
    settings = dataclasses.replace(AUTHORS, seed=seed, epochs=epochs or (1 if quick else AUTHORS.epochs))
    for name in names:
        own = dataclasses.replace(settings, targets=tuple(PUBLISHED) if name == "all" else (name,))
        folder = run_folder(out, "qm9", quick) / name
        runs[name] = train_run(graphs, own, folder, ranks, resume=True, observer=Heartbeat(name))

    def found(run: str, score: str) -> str:
        return f"{runs[run]['test'][score]:.3g}" if run in runs else "not run"

    rows = [
        [name, unit, found(name, "mae"), f"{alone:.3g}", found("all", f"mae_{name}"), f"{joint:.3g}"]
        for name, (unit, alone, joint) in PUBLISHED.items()
    ]
    print_table(["Test MAE", "Unit", "One target", "Paper", "All twelve", "Paper"], rows)
    seconds = statistics.median(epoch["seconds"] for run in runs.values() for epoch in run["history"])
    print(f"{len(graphs):,} molecules, {settings.epochs} epoch(s) of {seconds:.1f} s on {ranks.device}")


@app.command()
def step(
    data: Data = "qm9",
    quick: Annotated[bool, typer.Option("--quick", help="Short timings, and no torch.compile.")] = False,
    device: DeviceOption = None,
    data_root: RootOption = None,
) -> None:
    """Time forward, loss, backward and Adam on 32 molecules: our model, the same on plain layers, and dense PPGN."""
    graphs, ranks = load_graphs(data, data_root), Ranks(choose_device(device))
    task, seconds = Task(graphs, split_graphs(graphs, 0), AUTHORS, ranks), 0 if quick else 2
    rows, extents = Trainer(task, capture=False).plan(0)
    batch, model = task.data.collate(rows[0], extents[0]), task.new_model().to(ranks.device)
    index = Index(batch.layout.sizes.tolist(), ranks.device)

    def on_layers(name: str, inputs: Sequence[Tensor] = (batch.x, batch.pairs, batch.pos)) -> Step:
        x, pairs, pos = inputs
        own, given = copy.deepcopy(model).to(x.dtype), batch
        if name != "ours":
            own.layers = nn.ModuleList(PlainLayer(layer, name, index) for layer in own.layers)
            given = batch._replace(x=x, pairs=pairs, pos=pos)
        return training_step(own, lambda: task.loss(own, given))

    def run_plain(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return on_layers("looped", inputs)()

    right = yardstick(run_plain, run_plain, [batch.x, batch.pairs, batch.pos])
    names = [name for name in BASELINES if "dense" not in name and not (quick and "compiled" in name)]
    contenders = [Contender(name, lambda name=name: on_layers(name), ours=name == "ours") for name in ["ours", *names]]
    description = f"3 layers of width 32 on {batch.layout.num_graphs} molecules ({batch.layout.num_pairs:,} pairs)"
    comparison = compare(Case("QM9 training step", description, ranks.device, contenders, right), seconds)
    print_comparison(comparison)
    if comparison.faults:
        raise ValueError("; ".join(comparison.faults))

    ppgn = Task(graphs, task.split, PAPERS_PPGN, ranks, task.encoding).new_model().to(ranks.device)
    answers = task.data.answers[batch.graphs]
    steps = {
        "dense": training_step(ppgn, lambda: graph_losses(dense_ppgn(ppgn, batch, index), answers).sum()),
        "on our layers": training_step(ppgn, lambda: task.loss(ppgn, batch)),
    }
    for name, run in steps.items():
        print(f"PPGN, 3 × 400, {name}: {1e3 * time_step(run, ranks.device, seconds).seconds:,.0f} ms")


def training_step(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
    """A step that returns the gradients. Adam does all its work, but at rate 0, so that every step is the same."""
    optimizer = torch.optim.Adam(model.parameters(), lr=0, fused=True)

    def run() -> list[Tensor]:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        return [weight.grad for weight in model.parameters()]

    return run


def dense_ppgn(model: nn.Module, batch: Batch, index: Index) -> Tensor:
    """The model's blocks, maximum pooling and head on one padded `[B, C, n, n]` tensor, as PPGN's authors run them."""
    _, pairs = next(model.states(batch.x, batch.pairs, batch.layout, batch.pos))
    states = [batch.layout.to_dense(pairs).contiguous()]
    for layer in model.layers:
        states += ppgn_dense(dict(layer.named_parameters()), index, states[-1])
    on_diagonal = torch.eye(index.width, dtype=torch.bool, device=pairs.device)
    masks = [~(index.pair_mask & part)[:, None] for part in (on_diagonal, ~on_diagonal)]
    pooled = [state.masked_fill(mask, -torch.inf).amax((2, 3)) for state in states for mask in masks]
    return model.head(model.readout(torch.cat(pooled, 1)))


if __name__ == "__main__":
    run_app(app)
