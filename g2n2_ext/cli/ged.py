"""`g2n2 ged`."""

import json
import math
import random
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from g2n2_ext.cli.graph_input import (
    SOURCES,
    Comments,
    EdgeLabel,
    Header,
    NodeLabel,
    Separator,
    Undirected,
    note_unused_attributes,
    read_arguments,
)
from g2n2_ext.files import claim_output, save_figure
from g2n2_ext.text import printable

if TYPE_CHECKING:
    from g2n2_ext.data.collection import Collection
    from g2n2_ext.data.labels import Vocabulary
    from g2n2_ext.ged import Edit

app = typer.Typer(no_args_is_help=True, help="Graph edit distance: compare graphs, learn a distance, search with it.")

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
LABELLING_STARTS = 16  # enough for training targets
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.", min=0, max=2**63 - 1)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Cost = Annotated[float, typer.Option(help="inf forbids it.", rich_help_panel="Costs")]


@app.command()
def compare(
    context: typer.Context,
    first: Annotated[Path, typer.Argument(help=f"One graph. {SOURCES}")],
    second: Annotated[Path, typer.Argument(help="The graph to turn it into.")],
    node_label: NodeLabel = None,
    edge_label: EdgeLabel = None,
    draw: Annotated[Path | None, typer.Option(help="Draw the matching into this .png, .svg or .pdf.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing --draw.")] = False,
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
    undirected: Undirected = False,
    header: Header = None,
    separator: Separator = None,
    comments: Comments = True,
) -> None:
    """Bound the edit distance between two graphs, and list the edits. Needs no training."""
    from g2n2_ext.data.labels import Vocabulary
    from g2n2_ext.devices import choose_device
    from g2n2_ext.ged import EditCosts, edit_distance, edit_path

    if draw and draw.suffix.lower() not in PICTURE_SUFFIXES:
        raise ValueError(f"--draw needs a name that ends in {', '.join(PICTURE_SUFFIXES)}, not {draw}")
    costs = EditCosts(node_insert, node_delete, node_substitute, edge_insert, edge_delete, edge_substitute)
    vocabularies = Vocabulary(node_label), Vocabulary(edge_label)
    sides = [_read(context, [source], *vocabularies) for source in (first, second)]
    for source, side in zip((first, second), sides, strict=True):
        if len(side.graphs) > 1:
            raise ValueError(f"{source} holds {len(side.graphs):,} graphs, but one is needed, such as {side.names[0]}")
    g, h = (side.graphs[0] for side in sides)
    note_unused_attributes([g, h], node_label, edge_label)
    context.with_resource(claim_output(draw, overwrite))
    result = edit_distance(
        [g], [h], node_label, edge_label, costs, starts=starts, seed=seed, device=choose_device(device)
    )
    lower, upper, mapping = result.lower.item(), result.upper.item(), result.mappings[0]
    edits = edit_path(g, h, mapping, node_label, edge_label, costs)
    if as_json:
        listed = [edit._asdict() for edit in edits]
        _print_json({"lower": lower, "upper": upper, "mapping": list(mapping.items()), "edits": listed})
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
        from g2n2_ext.ged.drawing import draw_matching

        save_figure(draw_matching(g, h, mapping, edits, node_label, edge_label, (first.name, second.name)), draw)


@app.command()
def train(
    context: typer.Context,
    files: Annotated[list[Path] | None, typer.Argument(help=SOURCES, show_default="generated graphs")] = None,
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
    undirected: Undirected = False,
    header: Header = None,
    separator: Separator = None,
    comments: Comments = True,
) -> None:
    """Train a GNOME model on edit distances, at unit costs, that are computed here."""
    import torch

    from g2n2_ext.data.labels import Vocabulary
    from g2n2_ext.devices import choose_device
    from g2n2_ext.ged import LearnedDistance
    from g2n2_ext.ged.bounds import MAX_SIZE
    from g2n2_ext.ged.generate import training_graphs
    from g2n2_ext.train.gnome import GnomeSettings, GnomeTrainer, all_distances, save_model, score

    context.with_resource(claim_output(out, overwrite))
    if edge_label is not None and not files:
        raise ValueError("generated graphs have no edge labels; name files to train on")
    where, rng = choose_device(device), random.Random(seed)
    if files:
        names, everything, _ = _read(context, files, Vocabulary(node_label), Vocabulary(edge_label))
        note_unused_attributes(everything, node_label, edge_label)
    else:
        everything = training_graphs(graphs, rng, node_label)
        names = [f"generated graph {number}" for number in range(1, len(everything) + 1)]
    if len(everything) < 3:
        raise ValueError(f"training needs at least 3 graphs, not {len(everything)}")
    torch.manual_seed(seed)
    model = LearnedDistance.for_graphs(everything, node_label, edge_label, encoder=encoder, p=norm).to(where)
    picked = rng.sample(range(len(everything)), min(graphs, len(everything)))
    chosen = [everything[position] for position in picked]
    for position in picked:
        if (size := len(everything[position])) > MAX_SIZE:
            raise ValueError(f"{names[position]} has {size:,} nodes; the limit for an edit distance is {MAX_SIZE:,}")
    model.check_sizes([names[position] for position in picked], list(map(len, chosen)), GnomeSettings.batch_size)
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
    context: typer.Context,
    query: Annotated[Path, typer.Argument(help=f"One or more query graphs. {SOURCES}")],
    collection: Annotated[list[Path], typer.Argument(help="The graphs to search, named in the same way.")],
    model: Annotated[Path, typer.Option(help="From `g2n2 ged train`. It knows which labels to use.")] = Path(
        "gnome.pt"
    ),
    k: Annotated[int | None, typer.Option("-k", help="How many nearest graphs.", show_default="5", min=1)] = None,
    radius: Annotated[float | None, typer.Option(help="Find all graphs within this distance instead.", min=0)] = None,
    bounds: Annotated[bool, typer.Option("--bounds", help="Also bound each hit's true edit distance.")] = False,
    device: Device = "cpu",
    as_json: AsJson = False,
    undirected: Undirected = False,
    header: Header = None,
    separator: Separator = None,
    comments: Comments = True,
) -> None:
    """Find the graphs nearest to a query under a trained model's distance."""
    from g2n2_ext.devices import choose_device
    from g2n2_ext.ged import GraphIndex, edit_distance
    from g2n2_ext.train.gnome import load_model

    if k is not None and radius is not None:
        raise ValueError("give -k or --radius, not both")
    if not model.exists():
        raise ValueError(f"{model} does not exist; name a --model, or make one with `g2n2 ged train`")
    where = choose_device(device)
    learned = load_model(model).to(where)
    labels = learned.nodes.key, learned.edges.key
    queries, library = (_read(context, sources, learned.nodes, learned.edges) for sources in ([query], collection))
    note_unused_attributes(queries.graphs + library.graphs, *labels, command="`g2n2 ged train` ")
    learned.check_sizes(queries.names + library.names, list(map(len, queries.graphs + library.graphs)))
    index, answers = GraphIndex(learned, library.graphs), []
    for name, graph in zip(queries.names, queries.graphs, strict=True):
        found = index.nearest(graph, k or 5) if radius is None else index.within(graph, radius)
        hits: list[dict[str, Any]] = [
            {"graph": library.names[position], "distance": distance}
            for position, distance in zip(found.indices.tolist(), found.distances.tolist(), strict=True)
        ]
        if bounds:
            others = [library.graphs[position] for position in found.indices.tolist()]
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
        _print_json(answers)


def _read(context: typer.Context, sources: list[Path], nodes: "Vocabulary", edges: "Vocabulary") -> "Collection":
    from g2n2_ext.ged.packed import check_graph

    found = read_arguments(context, sources, nodes, edges)
    for name, graph in zip(found.names, found.graphs, strict=True):
        check_graph(graph, name)
    return found


def _print_json(content: Any) -> None:
    """JSON has no infinity, so a cost that is infinite is null."""
    print(json.dumps(json.loads(json.dumps(content, default=str), parse_constant=lambda _: None)))


def _bounds(lower: float, upper: float) -> str:
    if lower == math.inf:
        return "infinite, proven: every edit path needs a forbidden edit"
    if upper == math.inf:
        return f"at least {lower:.15g}; no path was found that avoids the forbidden edits"
    return f"{upper:.15g}, proven" if lower == upper else f"at most {upper:.15g}, at least {lower:.15g}"


def _describe(edit: "Edit") -> str:
    target = " – ".join(map(printable, edit.target)) if edit.kind == "edge" else printable(edit.target)
    labels = " → ".join(printable(label) for label in (edit.old, edit.new) if label is not None)
    return f"{edit.action} {edit.kind} {target}{f' ({labels})' if labels else ''}, cost {edit.cost:.10g}"
