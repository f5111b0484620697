"""`g2n2 ged`."""

import json
import os
import random
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from g2n2_ext.text import printable

if TYPE_CHECKING:
    from g2n2_ext.ged import Edit

app = typer.Typer(no_args_is_help=True, help="Graph edit distance: compare graphs, learn a distance, search with it.")

FORMATS = "GraphML, graph6 or an edge list"
PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
LABELLING_STARTS = 16  # enough for training targets
NodeLabel = Annotated[str | None, typer.Option(help="The node attribute to compare.", show_default="none")]
EdgeLabel = Annotated[str | None, typer.Option(help="The edge attribute to compare.", show_default="none")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.", min=0, max=2**63 - 1)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Cost = Annotated[float, typer.Option(rich_help_panel="Costs")]


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(help=f"A graph: {FORMATS}.")],
    second: Annotated[Path, typer.Argument(help="The graph to turn it into.")],
    node_label: NodeLabel = None,
    edge_label: EdgeLabel = None,
    draw: Annotated[Path | None, typer.Option(help="Draw the matching into this .png, .svg or .pdf.")] = None,
    starts: Annotated[int | None, typer.Option(help="Starts of the search.", show_default="8 to 128", min=0)] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: AsJson = False,
    node_insert: Cost = 1,
    node_delete: Cost = 1,
    node_substitute: Cost = 1,
    edge_insert: Cost = 1,
    edge_delete: Cost = 1,
    edge_substitute: Cost = 1,
) -> None:
    """Bound the edit distance between two graphs, and list the edits. Needs no training."""
    from g2n2_ext.devices import choose_device
    from g2n2_ext.ged import EditCosts, edit_distance, edit_path
    from g2n2_ext.ged.collection import GraphReader
    from g2n2_ext.ged.packed import Vocabulary

    if draw and draw.suffix.lower() not in PICTURE_SUFFIXES:
        raise ValueError(f"--draw needs a name that ends in {', '.join(PICTURE_SUFFIXES)}, not {draw}")
    costs = EditCosts(node_insert, node_delete, node_substitute, edge_insert, edge_delete, edge_substitute)
    reader = GraphReader(Vocabulary(node_label), Vocabulary(edge_label))
    g, h = reader.read_one(first), reader.read_one(second)
    _note_unused_attributes([g, h], node_label, edge_label)
    result = edit_distance(
        [g], [h], node_label, edge_label, costs, starts=starts, seed=seed, device=choose_device(device)
    )
    lower, upper, mapping = result.lower.item(), result.upper.item(), result.mappings[0]
    edits = edit_path(g, h, mapping, node_label, edge_label, costs)
    if as_json:
        listed = [edit._asdict() for edit in edits]
        print(json.dumps({"lower": lower, "upper": upper, "mapping": list(mapping.items()), "edits": listed}))
    else:
        for path, graph in (first, g), (second, h):
            print(f"{printable(path)}: {len(graph):,} nodes, {graph.number_of_edges():,} edges")
        print(f"edit distance: {_bounds(lower, upper)}")
        matched = [f"{printable(node)} → {printable(image)}" for node, image in mapping.items() if image is not None]
        print(f"matching: {', '.join(matched) or 'empty'}")
        print("edits (insertions use the second graph's names):" if edits else "no edits are needed")
        for edit in edits:
            print(f"  {_describe(edit)}")
    if draw:
        from g2n2_ext.files import save_figure
        from g2n2_ext.ged.drawing import draw_matching

        save_figure(draw_matching(g, h, mapping, edits, node_label, edge_label, (first.name, second.name)), draw)


@app.command()
def train(
    files: Annotated[
        list[Path] | None, typer.Argument(help=f"Files or folders: {FORMATS}.", show_default="generated graphs")
    ] = None,
    out: Annotated[Path, typer.Option(help="The model's file.")] = Path("gnome.pt"),
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing --out.")] = False,
    node_label: NodeLabel = None,
    edge_label: EdgeLabel = None,
    graphs: Annotated[int, typer.Option(help="Use at most this many graphs.", min=3, max=16_384)] = 400,
    steps: Annotated[int, typer.Option(help="Training steps, each on all pairs of 64 graphs.", min=1)] = 1500,
    encoder: Annotated[str, typer.Option(help="gin or g2n2.")] = "gin",
    norm: Annotated[int, typer.Option(help="1 or 2: the norm of the matching costs.", min=1, max=2)] = 1,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Train a GNOME model on edit distances, at unit costs, that are computed here."""
    import torch

    from g2n2_ext.devices import choose_device
    from g2n2_ext.ged import LearnedDistance
    from g2n2_ext.ged.collection import GraphReader
    from g2n2_ext.ged.generate import training_graphs
    from g2n2_ext.ged.packed import Vocabulary
    from g2n2_ext.train.gnome import GnomeSettings, GnomeTrainer, all_distances, save_model, score

    if out.is_dir() or not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise ValueError(f"cannot write {out}: --out must name a file in a folder that exists and is writable")
    if out.exists() and not overwrite:
        raise ValueError(f"{out} exists; choose another --out, or pass --overwrite")
    if edge_label is not None and not files:
        raise ValueError("generated graphs have no edge labels; name files to train on")
    where, rng = choose_device(device), random.Random(seed)
    if files:
        everything = [graph for _, graph in GraphReader(Vocabulary(node_label), Vocabulary(edge_label)).read(files)]
        _note_unused_attributes(everything, node_label, edge_label)
    else:
        everything = training_graphs(graphs, rng, node_label)
    if len(everything) < 3:
        raise ValueError(f"training needs at least 3 graphs, not {len(everything)}")
    torch.manual_seed(seed)
    model = LearnedDistance.for_graphs(everything, node_label, edge_label, encoder=encoder, p=norm).to(where)
    chosen = rng.sample(everything, min(graphs, len(everything)))
    held = max(1, len(chosen) // 10)
    print(f"{len(chosen):,} of {len(everything):,} {'given' if files else 'generated'} graphs; {held:,} are held out")

    distances = all_distances(
        chosen,
        lambda done, pairs: print(f"edit distances {done:,}/{pairs:,}", flush=True),
        node_label=node_label,
        edge_label=edge_label,
        starts=LABELLING_STARTS,
        seed=seed,
        device=where,
    )
    settings = GnomeSettings(steps=steps, swap_rare_labels=True, seed=seed)
    trainer = GnomeTrainer(model, chosen[held:], distances[held:, held:], settings)
    trainer.run(lambda step, error: print(f"step {step:,}/{steps:,}  training RMSE {error:.3f}", flush=True))
    save_model(model, out)
    scores = score(model.cdist(chosen[:held], chosen[held:]), distances[:held, held:])
    print("held-out graphs: " + ", ".join(f"{name.replace('_', ' ')} {value:.3f}" for name, value in scores.items()))
    print(f"a constant guess has RMSE {distances[:held, held:].std(correction=0):.3f}")
    print(f"saved {printable(out)}")


@app.command()
def search(
    query: Annotated[Path, typer.Argument(help=f"One or more query graphs: {FORMATS}.")],
    collection: Annotated[list[Path], typer.Argument(help="Files or folders to search.")],
    model: Annotated[Path, typer.Option(help="From `g2n2 ged train`. It knows which labels to use.")] = Path(
        "gnome.pt"
    ),
    k: Annotated[int | None, typer.Option("-k", help="How many nearest graphs.", show_default="5", min=1)] = None,
    radius: Annotated[float | None, typer.Option(help="Find all graphs within this distance instead.", min=0)] = None,
    bounds: Annotated[bool, typer.Option("--bounds", help="Also bound each hit's true edit distance.")] = False,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Find the graphs nearest to a query under a trained model's distance."""
    from g2n2_ext.devices import choose_device
    from g2n2_ext.ged import GraphIndex, edit_distance
    from g2n2_ext.ged.collection import GraphReader
    from g2n2_ext.train.gnome import load_model

    if k is not None and radius is not None:
        raise ValueError("give -k or --radius, not both")
    if not model.exists():
        raise ValueError(f"{model} does not exist; name a --model, or make one with `g2n2 ged train`")
    where = choose_device(device)
    learned = load_model(model).to(where)
    reader, labels = GraphReader(learned.nodes, learned.edges), (learned.nodes.key, learned.edges.key)
    queries, named = reader.read([query]), reader.read(collection)
    _note_unused_attributes([graph for _, graph in queries + named], *labels, command="`g2n2 ged train` ")
    index, answers = GraphIndex(learned, [graph for _, graph in named]), []
    for name, graph in queries:
        found = index.nearest(graph, k or 5) if radius is None else index.within(graph, radius)
        hits: list[dict[str, Any]] = [
            {"graph": named[position][0], "distance": distance}
            for position, distance in zip(found.indices.tolist(), found.distances.tolist(), strict=True)
        ]
        if bounds:
            others = [named[position][1] for position in found.indices.tolist()]
            true = edit_distance([graph] * len(others), others, *labels, device=where)
            for hit, lower, upper in zip(hits, true.lower.tolist(), true.upper.tolist(), strict=True):
                hit.update(lower=lower, upper=upper)
        answers.append({"query": name, "hits": hits})
        if not as_json:
            print(
                f"{printable(name)}: {len(hits):,} found; {found.matched:,} of {len(index):,} graphs needed a matching"
            )
            for hit in hits:
                checked = f"  (edit distance {_bounds(hit['lower'], hit['upper'])})" if bounds else ""
                print(f"  {hit['distance']:7.3f}  {printable(hit['graph'])}{checked}")
    if as_json:
        print(json.dumps(answers))


def _note_unused_attributes(graphs: list, node_label: Any, edge_label: Any, command: str = "") -> None:
    for kind, label in ("node", node_label), ("edge", edge_label):
        names = {name for graph in graphs for *_, data in getattr(graph, f"{kind}s")(data=True) for name in data}
        if names and label is None:
            listed = ", ".join(sorted(map(printable, names)))
            typer.echo(f"note: {kind} attributes ({listed}) are ignored; {command}--{kind}-label names one", err=True)


def _bounds(lower: float, upper: float) -> str:
    return f"{upper:.10g}, proven" if lower == upper else f"at most {upper:.10g}, at least {lower:.10g}"


def _describe(edit: "Edit") -> str:
    target = " – ".join(map(printable, edit.target)) if edit.kind == "edge" else printable(edit.target)
    labels = " → ".join(printable(label) for label in (edit.old, edit.new) if label is not None)
    return f"{edit.action} {edit.kind} {target}{f' ({labels})' if labels else ''}, cost {edit.cost:.10g}"
