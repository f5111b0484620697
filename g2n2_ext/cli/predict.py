"""`g2n2 predict`."""

import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from g2n2_ext.cli.train import DATA_HELP, SMILES_HELP, DeviceOption, RootOption


def predict(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A model.pt from `g2n2 train`, or a folder, whose folds are averaged.")],
    data: Annotated[str, typer.Argument(help=DATA_HELP)],
    out: Annotated[Path | None, typer.Option(help="The CSV file to write.", show_default="standard output")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")] = False,
    smiles: Annotated[str | None, typer.Option(help=SMILES_HELP, show_default="found by name")] = None,
    device: DeviceOption = None,
    data_root: RootOption = None,
) -> None:
    """Predict each graph's class or targets, as CSV."""
    from g2n2_ext.cli.progress import plain_console, show
    from g2n2_ext.data.table import is_table, open_table
    from g2n2_ext.devices import choose_device
    from g2n2_ext.files import claim_output
    from g2n2_ext.train import predict as prediction
    from g2n2_ext.train.predict_table import predict_table
    from g2n2_ext.train.sources import load_graphs

    context.with_resource(claim_output(out, overwrite))
    checkpoints = prediction.load_models(model)
    checkpoint = checkpoints[0]
    say, metric = plain_console(stderr=True).print, checkpoint.encoding.metric
    model_name = f"the mean of {len(checkpoints)} folds' models" if len(checkpoints) > 1 else "the model"
    if is_table(data):
        counts: Counter[str] = Counter()
        table = open_table(Path(data), smiles, checkpoint.settings.smiles)
        _write(predict_table(checkpoints, table, choose_device(device), counts), out)
        say(
            f"{counts['rows']:,} rows by {model_name}: {counts['failed']:,} could not be parsed, "
            f"and {counts['flagged']:,} have atoms or bonds not seen in training; see the column {prediction.NOTE}"
        )
        return
    if smiles:
        raise ValueError("--smiles is for a CSV, TSV or SDF file of molecules")
    graphs = load_graphs(data, data_root)
    predictions = prediction.predict(checkpoints, graphs, choose_device(device))
    _write([predictions.to_csv()], out)
    say(f"{len(graphs):,} graphs; {model_name} uses {checkpoint.encoding.describe_inputs()}")
    if predictions.notes:
        say(f"{len(predictions.notes):,} of them have labels not seen in training; see the column {prediction.NOTE}")
    if predictions.scores:
        seen = ", which include its training graphs" if graphs.fingerprint() == checkpoint.fingerprint else ""
        say(f"{metric} {show(metric, predictions.scores[metric])} on all of them{seen}")


def _write(pieces: Iterable[str], out: Path | None) -> None:
    from g2n2_ext.files import write_atomically

    if out:
        write_atomically(out, (piece.encode() for piece in pieces))
    else:
        sys.stdout.writelines(pieces)
