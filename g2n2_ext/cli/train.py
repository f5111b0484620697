"""`g2n2 train`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from g2n2_ext.train.settings import Settings

DATA_HELP = "A zip or folder in TU format, a TU name such as MUTAG, 'qm9', an .npz of molecules, or 'cycles'."
DeviceOption = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")]
RootOption = Annotated[
    Path | None, typer.Option(help="Where named data sets are kept, as ROOT/NAME/raw.", show_default="~/.cache/g2n2")
]


def _option(help: str, panel: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **more)


def train(
    context: typer.Context,
    data: Annotated[str, typer.Argument(help=DATA_HELP)] = "cycles",
    out: Annotated[Path | None, typer.Option(help="The run's folder.", show_default="a new one in runs/")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out, with its settings.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in --out, once this one has ended.")
    ] = False,
    device: DeviceOption = None,
    data_root: RootOption = None,
    target: Annotated[list[str] | None, typer.Option(help="Learn only this target. Can be repeated.")] = None,
    model: Annotated[str, _option("g2n2 or ppgn.", "Model")] = Settings.model,
    grammar: Annotated[str | None, _option("A grammar's file or preset name, in place of --model.", "Model")] = None,
    layers: Annotated[int, _option("Number of layers.", "Model")] = Settings.layers,
    width: Annotated[int, _option("Channels of each layer.", "Model")] = Settings.width,
    pair_width: Annotated[int | None, _option("Pair channels, if they differ from --width.", "Model")] = None,
    head: Annotated[str, _option("Hidden widths of the head.", "Model")] = ",".join(map(str, Settings.head)),
    reduce: Annotated[str | None, _option("Pool by sum, mean or max.", "Model", show_default="by the task")] = None,
    residual: Annotated[bool, _option("Add each layer's output to its input, as deep models need.", "Model")] = False,
    norm: Annotated[
        str | None,
        _option("Of each layer's output: none, layer or graph.", "Model", show_default="layer with --residual"),
    ] = None,
    epochs: Annotated[int, _option("Passes over the training graphs.", "Training")] = Settings.epochs,
    seed: Annotated[int, _option("Decides the split, the weights and the batches.", "Training")] = Settings.seed,
    batch_size: Annotated[int, _option("Graphs in a step, over all processes.", "Training")] = Settings.batch_size,
    max_pairs: Annotated[int, _option("A batch ends before it has more node pairs.", "Training")] = Settings.max_pairs,
    learning_rate: Annotated[float, _option("Adam's initial rate.", "Training")] = Settings.learning_rate,
    decay: Annotated[float, _option("Factor on the rate when validation stalls.", "Training")] = Settings.decay,
    patience: Annotated[int, _option("Stalled epochs allowed before a decay.", "Training")] = Settings.patience,
    folds: Annotated[int | None, _option("Cross-validate over this many folds.", "Training")] = None,
    max_folds: Annotated[int | None, _option("Run only the first folds.", "Training", min=1)] = None,
) -> None:
    """Train a model on a data set of graphs. The default task is to count cycles, which message passing cannot."""
    given = _given_settings(context)
    settings = Settings(**given)

    from g2n2_ext.cli.progress import TrainingProgress, plain_console
    from g2n2_ext.train.checkpoint import Checkpoint
    from g2n2_ext.train.folder import REPLACEMENT, earlier_checkpoints, fresh_folder, latest_folder
    from g2n2_ext.train.ranks import join_ranks
    from g2n2_ext.train.run import train_run
    from g2n2_ext.train.sources import load_graphs

    with join_ranks(device) as ranks:
        with ranks.leader_first():
            graphs = load_graphs(data, data_root)
        named = out or ranks.agree(latest_folder(graphs.name) if resume else None)
        folder = named or ranks.decide(lambda: context.with_resource(fresh_folder(graphs.name)))
        progress = TrainingProgress(plain_console(quiet=not ranks.leads))
        if resume and (checkpoints := earlier_checkpoints(folder / REPLACEMENT if overwrite else folder)):
            settings = dataclasses.replace(Checkpoint.load(checkpoints[0]).settings, **given)
        elif resume and not overwrite:
            progress.console.print(f"{folder} has no checkpoint yet, so the run starts at epoch 1")
        with progress.watching(folder, overwrite):
            metrics = train_run(
                graphs,
                settings,
                folder,
                ranks,
                resume=resume,
                overwrite=overwrite,
                max_folds=max_folds,
                observer=progress,
            )
        progress.summarise(metrics, folder)


def _given_settings(context: typer.Context) -> dict[str, Any]:
    """The settings typed on the command line. The rest are defaults, or come from the run that is resumed."""
    typed = {
        name: value
        for name, value in context.params.items()
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE"
    }
    given = {field.name: typed[field.name] for field in dataclasses.fields(Settings) if field.name in typed}
    if "target" in typed:
        given["targets"] = tuple(typed["target"])
    if "grammar" in given:
        from g2n2_ext.grammar import load_grammar

        given = {"model": "grammar"} | given | {"grammar": load_grammar(given["grammar"]).to_text()}
    if "head" in given:
        try:
            given["head"] = tuple(map(int, given["head"].replace(",", " ").split()))
        except ValueError:
            raise ValueError(f"--head must list widths, as in 256,128, not {given['head']!r}") from None
    return given
