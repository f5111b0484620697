"""G²N²'s table of accuracy on six TU data sets, by ten-fold cross-validation.

python benchmarks/papers/tu.py --quick
python benchmarks/papers/tu.py --data folder/of/zips NCI1 --epochs 40 --max-folds 3
"""

import dataclasses
import importlib.util
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from experiment import Epochs, Heartbeat, Out, Quick, choose, print_table, run_folder, run_script

from g2n2_ext.cli.train import DeviceOption, RootOption
from g2n2_ext.data import Graphs, split_graphs
from g2n2_ext.devices import choose_device
from g2n2_ext.train.ranks import Ranks
from g2n2_ext.train.run import train_run
from g2n2_ext.train.settings import Settings
from g2n2_ext.train.sources import load_graphs

# The authors publish settings for MUTAG alone. The other sets take them too, apart from the batch size, the command's
# default pooling where sizes vary widely, and its default width for the largest set. None was tuned.
AUTHORS = Settings(layers=3, width=16, head=(256, 128), reduce="sum", batch_size=16, epochs=150, folds=10)
UNEVEN = dataclasses.replace(AUTHORS, reduce="mean", batch_size=32)
PROTOCOL = {  # settings, and the paper's accuracy and standard deviation in percent
    "MUTAG": (AUTHORS, 92.5, 5.5),
    "PTC_MR": (AUTHORS, 72.3, 6.3),
    "PROTEINS": (UNEVEN, 80.1, 3.7),
    "NCI1": (dataclasses.replace(UNEVEN, width=32), 82.8, 0.9),
    "IMDB-BINARY": (UNEVEN, 76.8, 2.8),
    "IMDB-MULTI": (UNEVEN, 54.0, 2.9),
}
QUICK_EPOCHS, QUICK_FOLDS = 2, 1


def label_counts(graphs: Graphs) -> np.ndarray:
    """`[G, ·]`: how many nodes and edges each graph has, in all and with each label."""
    columns = []
    for owner, labels in ((graphs.batch, graphs.node_labels), (graphs.batch[graphs.edge_index[0]], graphs.edge_labels)):
        columns.append(owner.bincount(minlength=len(graphs)))
        for column in () if labels is None else labels.T:
            columns += [owner[column == label].bincount(minlength=len(graphs)) for label in column.unique()]
    return torch.stack(columns, 1).double().numpy()


def logistic_regression(graphs: Graphs, settings: Settings, folds: int) -> np.ndarray:
    """The test accuracy in each of the network's folds. The penalty is cross-validated on the other graphs."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    counts, classes, scores = label_counts(graphs), graphs.classes.numpy(), []
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=5000))
    search = GridSearchCV(model, {"logisticregression__C": np.logspace(-2, 2, 5)})
    for fold in range(folds):
        *others, test = split_graphs(graphs, settings.seed, fold, settings.folds)
        seen = np.concatenate(others)
        scores.append(search.fit(counts[seen], classes[seen]).score(counts[test], classes[test]))
    return np.array(scores)


def percent(scores: dict[str, float]) -> str:
    return f"{100 * scores['accuracy']:.1f} ± {100 * scores['accuracy_std']:.1f}"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Data sets.", show_default="all six")] = None,
    data: Annotated[Path | None, typer.Option(help="A folder of NAME.zip files.", show_default="download")] = None,
    quick: Quick = False,
    epochs: Epochs = None,
    max_folds: Annotated[int | None, typer.Option(min=1, help="Run only the first of the ten folds.")] = None,
    seed: int = 0,
    out: Out = None,
    device: DeviceOption = None,
    data_root: RootOption = None,
) -> None:
    """Cross-validate G²N² on the TU data sets, beside the paper's accuracy and logistic regression."""
    names, ranks = choose("data set", names, list(PROTOCOL)), Ranks(choose_device(device))
    if importlib.util.find_spec("sklearn") is None:
        raise OSError("the logistic regression needs scikit-learn: pip install scikit-learn")
    if missing := [name for name in names if data and not (data / f"{name}.zip").is_file()]:
        raise FileNotFoundError(f"{data} has no {missing[0]}.zip: put it there, or leave --data out to download it")
    sets = {name: load_graphs(str(data / f"{name}.zip") if data else name, data_root) for name in names}
    rows = []
    for name, graphs in sets.items():
        settings, accuracy, deviation = PROTOCOL[name]
        settings = dataclasses.replace(
            settings, seed=seed, epochs=epochs or (QUICK_EPOCHS if quick else settings.epochs)
        )
        folder, limit = run_folder(out, "tu", quick) / name, max_folds or (QUICK_FOLDS if quick else None)
        metrics = train_run(graphs, settings, folder, ranks, resume=True, max_folds=limit, observer=Heartbeat(name))
        folds, looser = len(metrics["folds"]), metrics["chosen_on_test_data"]
        counting = logistic_regression(graphs, settings, folds)
        scores = (
            metrics["test"],
            {"accuracy": counting.mean(), "accuracy_std": counting.std()},
            looser["best_epoch_of_mean_curve"],
            looser["best_epoch_of_each_fold"],
        )
        rows.append([name, str(folds), str(settings.epochs), *map(percent, scores), f"{accuracy} ± {deviation}"])
    rules = [
        "Epoch chosen on validation data",
        "Logistic regression",
        "Best mean test epoch",
        "Each fold's best test epoch",
    ]
    print_table(["Data set", "Folds", "Epochs", *rules, "Paper"], rows)


if __name__ == "__main__":
    run_script(main)
