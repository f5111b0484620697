"""`g2n2 predict`."""

from pathlib import Path
from typing import Annotated

import typer

from g2n2_ext.cli.train import DATA_HELP, DeviceOption, RootOption


def predict(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A model.pt from `g2n2 train`, or a folder, whose folds are averaged.")],
    data: Annotated[str, typer.Argument(help=DATA_HELP)],
    out: Annotated[Path | None, typer.Option(help="The CSV file to write.", show_default="standard output")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --out if it exists.")] = False,
    device: DeviceOption = None,
    data_root: RootOption = None,
) -> None:
    """Predict each graph's class or targets, as CSV."""
    from g2n2_ext.cli.progress import plain_console, show
    from g2n2_ext.devices import choose_device
    from g2n2_ext.files import claim_output, write_atomically
    from g2n2_ext.train import predict as prediction
    from g2n2_ext.train.sources import load_graphs

    context.with_resource(claim_output(out, overwrite))
    checkpoints = prediction.load_models(model)
    checkpoint = checkpoints[0]
    graphs = load_graphs(data, data_root)
    predictions = prediction.predict(checkpoints, graphs, choose_device(device))
    if out:
        write_atomically(out, predictions.to_csv().encode())
    else:
        print(predictions.to_csv(), end="")
    say, metric = plain_console(stderr=True).print, checkpoint.encoding.metric
    model_name = f"the mean of {len(checkpoints)} folds' models" if len(checkpoints) > 1 else "the model"
    say(f"{len(graphs):,} graphs; {model_name} uses {checkpoint.encoding.describe_inputs()}")
    if predictions.scores:
        seen = ", which include its training graphs" if graphs.fingerprint() == checkpoint.fingerprint else ""
        say(f"{metric} {show(metric, predictions.scores[metric])} on all of them{seen}")
