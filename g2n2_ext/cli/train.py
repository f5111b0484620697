"""`g2n2 train`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from g2n2_ext.train.settings import TABLE_SETTINGS, Settings

DATA_HELP = (
    "A CSV, TSV or SDF file of molecules, a zip or folder in TU format, a TU name such as MUTAG, 'qm9', "
    "an .npz of molecules, or 'cycles'."
)
SMILES_HELP = "A table's column of SMILES."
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
    smiles: Annotated[str | None, _option(SMILES_HELP, "Tables", show_default="found by name")] = None,
    task: Annotated[str | None, _option("regression, binary or classes.", "Tables", show_default="inferred")] = None,
    split: Annotated[str | None, _option("random or scaffold.", "Tables", show_default="a column, or random")] = None,
    split_column: Annotated[str | None, _option("The column that says train, valid or test.", "Tables")] = None,
    model: Annotated[str, _option("g2n2, ppgn or edge-transformer.", "Model")] = Settings.model,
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
    attention_heads: Annotated[int, _option("Of an edge-transformer.", "Model")] = Settings.attention_heads,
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
    from g2n2_ext.data.table import is_table, table_name
    from g2n2_ext.train.checkpoint import Checkpoint
    from g2n2_ext.train.folder import fresh_folder, latest_folder, resumed_checkpoint
    from g2n2_ext.train.ranks import join_ranks
    from g2n2_ext.train.run import train_run
    from g2n2_ext.train.sources import load_graphs, load_table

    if not is_table(data) and (misplaced := [name for name in TABLE_SETTINGS if name in given]):
        raise ValueError(f"--{misplaced[0].replace('_', '-')} is for a CSV, TSV or SDF file of molecules")
    with join_ranks(device) as ranks:
        with ranks.leader_first():  # a table is read later, with the settings of the run that is resumed
            graphs = None if is_table(data) else load_graphs(data, data_root)
        name = table_name(Path(data)) if graphs is None else graphs.name
        named = out or ranks.agree(latest_folder(name) if resume else None)
        folder = named or ranks.decide(lambda: context.with_resource(fresh_folder(name)))
        progress = TrainingProgress(plain_console(quiet=not ranks.leads))
        if resume and (earlier := resumed_checkpoint(folder, overwrite)):
            settings = dataclasses.replace(Checkpoint.load(earlier).settings, **given)
        elif resume and not overwrite:
            progress.console.print(f"{folder} has no checkpoint yet, so the run starts at epoch 1")
        if graphs is None:
            table = load_table(Path(data), settings, progress.console)
            progress.read_table(table)
            graphs = table.graphs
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
