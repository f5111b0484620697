"""`g2n2 ged`."""

import json
import math
import random
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from g2n2_ext.cli.ged_options import (
    AsJson,
    Cost,
    Device,
    EdgeLabels,
    NodeLabels,
    Seed,
    Substitution,
    label_key,
    read_costs,
)
from g2n2_ext.cli.graph_input import (
    SOURCES,
    Comments,
    Directed,
    Header,
    Separator,
    Undirected,
    note_unused_attributes,
    read_arguments,
)
from g2n2_ext.files import claim_output, save_figure
from g2n2_ext.text import one_line, printable

if TYPE_CHECKING:
    import networkx as nx

    from g2n2_ext.data.collection import Collection
    from g2n2_ext.data.labels import Vocabulary
    from g2n2_ext.ged import Edit, EditNeighbors, Neighbors

app = typer.Typer(
    no_args_is_help=True, help="Graph edit distance: compare graphs, search a collection, learn a distance."
)

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
LABELLING_STARTS = 16  # enough for training targets
DEFAULT_MODEL = Path("gnome.pt")
COMPARE_SECONDS = 5
MOST_COMPARE_VARIABLES = 2**22  # which two molecules of 750 atoms have

Answerer = Callable[["nx.Graph"], tuple[dict[str, Any], int]]  # a query's answer, and how many graphs were matched


@app.command()
def compare(
    context: typer.Context,
    first: Annotated[Path, typer.Argument(help=f"One graph. {SOURCES}")],
    second: Annotated[Path, typer.Argument(help="The graph to turn it into.")],
    node_label: NodeLabels = None,
    edge_label: EdgeLabels = None,
    draw: Annotated[Path | None, typer.Option(help="Draw the matching into this .png, .svg or .pdf.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing --draw.")] = False,
    exact: Annotated[bool, typer.Option("--exact", help="Search until the distance is proven.")] = False,
    time_limit: Annotated[
        float | None,
        typer.Option(help="Seconds for the proof; 0 gives quick bounds.", show_default=f"{COMPARE_SECONDS}", min=0),
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="Only decide if the distance is at most this.", min=0)] = None,
    starts: Annotated[int | None, typer.Option(help="Starts of the search.", show_default="8 to 128", min=0)] = None,
    seed: Seed = 0,
    device: Device = "cpu",
    as_json: AsJson = False,
    node_insert: Cost = 1,
    node_delete: Cost = 1,
    node_substitute: Substitution = "1",
    edge_insert: Cost = 1,
    edge_delete: Cost = 1,
    edge_substitute: Substitution = "1",
    directed: Directed = False,
    undirected: Undirected = False,
    header: Header = None,
    separator: Separator = None,
    comments: Comments = True,
) -> None:
    """Find the edit distance between two graphs, and list the edits. Needs no training."""
    from g2n2_ext.data.labels import Vocabulary
    from g2n2_ext.devices import choose_device
    from g2n2_ext.ged import Interrupted, edit_distance, edit_path

    if draw and draw.suffix.lower() not in PICTURE_SUFFIXES:
        raise ValueError(f"--draw needs a name that ends in {', '.join(PICTURE_SUFFIXES)}, not {draw}")
    costs, labels = read_costs(context), (label_key(node_label), label_key(edge_label))
    vocabularies = Vocabulary(labels[0]), Vocabulary(labels[1])
    sides = [_read(context, [source], *vocabularies) for source in (first, second)]
    for source, side in zip((first, second), sides, strict=True):
        if len(side.graphs) > 1:
            raise ValueError(f"{source} holds {len(side.graphs):,} graphs, but one is needed, such as {side.names[0]}")
    g, h = (side.graphs[0] for side in sides)
    _check_directions([first, second], [g, h])
    note_unused_attributes([g, h], *labels)
    context.with_resource(claim_output(draw, overwrite))
    if time_limit is None:
        time_limit = math.inf if exact else COMPARE_SECONDS if _is_worth_a_search(g, h) else 0
    effort: dict[str, Any] = {"time_limit": time_limit, "threshold": threshold, "starts": starts, "seed": seed}
    try:
        result, stopped = edit_distance([g], [h], *labels, costs, device=choose_device(device), **effort), False
    except Interrupted as interrupt:
        result, stopped = interrupt.result, True
        if len(result.mappings[0]) < len(g):
            raise
    lower, upper, mapping = result.lower.item(), result.upper.item(), result.mappings[0]
    edits = edit_path(g, h, mapping, *labels, costs)
    within = None if threshold is None or lower <= threshold < upper else upper <= threshold
    if as_json:
        answer = {"lower": lower, "upper": upper} | ({} if threshold is None else {"within_threshold": within})
        _print_json(answer | {"mapping": list(mapping.items()), "edits": [edit._asdict() for edit in edits]})
    else:
        for path, graph in (first, g), (second, h):
            print(f"{printable(path)}: {len(graph):,} nodes, {graph.number_of_edges():,} edges")
        print(f"edit distance: {_bounds(lower, upper)}")
        if threshold is not None:
            print(f"at most {threshold:.15g}: {'undecided' if within is None else 'yes' if within else 'no'}")
        matched = [f"{printable(node)} → {printable(image)}" for node, image in mapping.items() if image is not None]
        print(f"matching: {', '.join(matched) or 'empty'}")
        print("edits (insertions use the second graph's names):" if edits else "no edits are needed")
        for edit in edits:
            print(f"  {_describe(edit, g.is_directed())}")
    if stopped:
        raise KeyboardInterrupt
    if lower < upper and within is None:
        typer.echo("note: --exact searches until the distance is proven, and --time-limit for a given time", err=True)
    if draw:
        from g2n2_ext.ged.drawing import draw_matching

        save_figure(draw_matching(g, h, mapping, edits, *labels, (first.name, second.name)), draw)


@app.command()
def train(
    context: typer.Context,
    files: Annotated[list[Path] | None, typer.Argument(help=SOURCES, show_default="generated graphs")] = None,
    out: Annotated[Path, typer.Option(help="The model's file.")] = DEFAULT_MODEL,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing --out.")] = False,
    node_label: NodeLabels = None,
    edge_label: EdgeLabels = None,
    graphs: Annotated[int, typer.Option(help="Use at most this many graphs.", min=3, max=16_384)] = 400,
    exact: Annotated[bool, typer.Option("--exact", help="Prove each distance that is learned and scored.")] = False,
    time_limit: Annotated[float | None, typer.Option(help="Seconds for each proof; implies --exact.", min=0)] = None,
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
    from g2n2_ext.ged.generate import training_graphs
    from g2n2_ext.ged.pairs import MAX_SIZE
    from g2n2_ext.train.gnome import GnomeSettings, GnomeTrainer, all_bounds, save_model, score

    context.with_resource(claim_output(out, overwrite))
    node_key, edge_key = label_key(node_label), label_key(edge_label)
    if not files and (edge_key is not None or isinstance(node_key, list)):
        raise ValueError("generated graphs have one node label and no edge labels; name files to train on")
    where, rng = choose_device(device), random.Random(seed)
    if files:
        names, everything, _ = _read(context, files, Vocabulary(node_key), Vocabulary(edge_key))
        note_unused_attributes(everything, node_key, edge_key)
    else:
        everything = training_graphs(graphs, rng, node_key)
        names = [f"generated graph {number}" for number in range(1, len(everything) + 1)]
    if len(everything) < 3:
        raise ValueError(f"training needs at least 3 graphs, not {len(everything)}")
    torch.manual_seed(seed)
    model = LearnedDistance.for_graphs(everything, node_key, edge_key, encoder=encoder, p=norm).to(where)
    picked = rng.sample(range(len(everything)), min(graphs, len(everything)))
    chosen = [everything[position] for position in picked]
    for position in picked:
        if (size := len(everything[position])) > MAX_SIZE:
            raise ValueError(f"{names[position]} has {size:,} nodes; the limit for an edit distance is {MAX_SIZE:,}")
    model.check_sizes([names[position] for position in picked], list(map(len, chosen)), GnomeSettings.batch_size)
    held = max(1, len(chosen) // 10)
    print(f"{len(chosen):,} of {len(everything):,} {'given' if files else 'generated'} graphs; {held:,} are held out")

    lower, distances = all_bounds(
        chosen,
        lambda done, pairs: print(f"edit distances {done:,}/{pairs:,}", flush=True),
        node_label=node_key,
        edge_label=edge_key,
        exact=exact,
        time_limit=time_limit,
        starts=LABELLING_STARTS,
        seed=seed,
        device=where,
    )
    pairs, unproven = math.comb(len(chosen), 2), int((lower < distances).sum()) // 2
    rest = "; the rest are upper bounds, which --exact proves" if unproven else ""
    print(f"{pairs - unproven:,} of {pairs:,} distances are proven{rest}")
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
    k: Annotated[int | None, typer.Option("-k", help="How many nearest graphs.", show_default="5", min=1)] = None,
    radius: Annotated[float | None, typer.Option(help="Find all graphs within this distance instead.", min=0)] = None,
    node_label: NodeLabels = None,
    edge_label: EdgeLabels = None,
    time_limit: Annotated[float | None, typer.Option(help="Seconds for each graph's proof.", min=0)] = None,
    model: Annotated[Path | None, typer.Option(help="Use the estimates of this model from `g2n2 ged train`.")] = None,
    bounds: Annotated[bool, typer.Option("--bounds", help="With --model, bound each hit's edit distance.")] = False,
    device: Device = "cpu",
    as_json: AsJson = False,
    node_insert: Cost = 1,
    node_delete: Cost = 1,
    node_substitute: Substitution = "1",
    edge_insert: Cost = 1,
    edge_delete: Cost = 1,
    edge_substitute: Substitution = "1",
    directed: Directed = False,
    undirected: Undirected = False,
    header: Header = None,
    separator: Separator = None,
    comments: Comments = True,
) -> None:
    """Find the graphs nearest to a query, by their true edit distance or by a trained model's."""
    from g2n2_ext.ged import EditCosts

    if k is not None and radius is not None:
        raise ValueError("give -k or --radius, not both")
    if model is None:
        if bounds or device != "cpu":
            raise ValueError("--bounds and --device need a --model; without one, the search is exact and on the CPU")
        if DEFAULT_MODEL.exists():
            typer.echo(f"note: searching by the true distance; --model {DEFAULT_MODEL} uses that model", err=True)
        queries, library, answer_to = _exact_search(context, query, collection, k or 5, radius, time_limit)
    else:
        if node_label or edge_label or time_limit is not None or read_costs(context) != EditCosts():
            raise ValueError("a --model has its own labels and costs, and no --time-limit: leave those out, or --model")
        queries, library, answer_to = _learned_search(context, query, collection, k or 5, radius, model)
    answers = []
    try:
        for name, graph in zip(queries.names, queries.graphs, strict=True):
            answer, matched = answer_to(graph)
            answers.append({"query": name} | answer)
            if not as_json:
                _print_answer(answers[-1], matched, len(library.graphs))
    finally:  # Ctrl-C keeps the queries that are done.
        if as_json and answers:
            _print_json(answers)


def _exact_search(
    context: typer.Context, query: Path, collection: list[Path], k: int, radius: float | None, seconds: float | None
) -> tuple["Collection", "Collection", Answerer]:
    from g2n2_ext.data.labels import Vocabulary
    from g2n2_ext.ged import EditIndex

    costs, labels = (
        read_costs(context),
        (label_key(context.params["node_label"]), label_key(context.params["edge_label"])),
    )
    vocabularies = Vocabulary(labels[0]), Vocabulary(labels[1])
    queries, library = (_read(context, sources, *vocabularies) for sources in ([query], collection))
    _check_directions(queries.names + library.names, queries.graphs + library.graphs)
    note_unused_attributes(queries.graphs + library.graphs, *labels)
    index = EditIndex(library.graphs, *labels, costs, names=library.names)

    def answer_to(graph: "nx.Graph") -> tuple[dict[str, Any], int]:
        if radius is None:
            found = index.nearest(graph, k, time_limit=seconds)
        else:
            found = index.within(graph, radius, time_limit=seconds)
        undecided = [library.names[position] for position in found.undecided.tolist()]
        return {"hits": _hits(library, found), "undecided": undecided}, found.matched

    return queries, library, answer_to


def _learned_search(
    context: typer.Context, query: Path, collection: list[Path], k: int, radius: float | None, model: Path
) -> tuple["Collection", "Collection", Answerer]:
    from g2n2_ext.data.labels import UnseenLabelWarning
    from g2n2_ext.devices import choose_device
    from g2n2_ext.ged import GraphIndex, edit_distance
    from g2n2_ext.train.gnome import load_model

    if not model.exists():
        raise ValueError(f"{model} does not exist; make a model with `g2n2 ged train`, or leave out --model")
    where = choose_device(context.params["device"])
    learned = load_model(model).to(where)
    labels = learned.nodes.key, learned.edges.key
    with warnings.catch_warnings(record=True, action="always", category=UnseenLabelWarning) as unseen:
        queries, library = (_read(context, sources, learned.nodes, learned.edges) for sources in ([query], collection))
    for note in dict.fromkeys(str(warning.message) for warning in unseen):
        print(f"note: {one_line(note)}", file=sys.stderr)
    # The index would say the same again, without the files' names.
    context.with_resource(warnings.catch_warnings(action="ignore", category=UnseenLabelWarning))
    names, graphs = queries.names + library.names, queries.graphs + library.graphs
    for name, graph in zip(names, graphs, strict=True):
        if graph.is_directed():
            raise ValueError(f"{name} is a directed graph, which a model cannot take; add --undirected")
    note_unused_attributes(graphs, *labels, command="`g2n2 ged train` ")
    learned.check_sizes(names, list(map(len, graphs)))
    index = GraphIndex(learned, library.graphs)

    def answer_to(graph: "nx.Graph") -> tuple[dict[str, Any], int]:
        found = index.nearest(graph, k) if radius is None else index.within(graph, radius)
        hits = _hits(library, found)
        if context.params["bounds"]:
            others = [library.graphs[position] for position in found.indices.tolist()]
            true = edit_distance([graph] * len(others), others, *labels, device=where)
            for hit, lower, upper in zip(hits, true.lower.tolist(), true.upper.tolist(), strict=True):
                hit.update(lower=lower, upper=upper)
        return {"hits": hits}, found.matched

    return queries, library, answer_to


def _hits(library: "Collection", found: "EditNeighbors | Neighbors") -> list[dict[str, Any]]:
    pairs = zip(found.indices.tolist(), found.distances.tolist(), strict=True)
    return [{"graph": library.names[position], "distance": distance} for position, distance in pairs]


def _print_answer(answer: dict[str, Any], matched: int, total: int) -> None:
    hits, undecided = answer["hits"], answer.get("undecided", [])
    print(f"{printable(answer['query'])}: {len(hits):,} found; {matched:,} of {total:,} graphs needed a matching")
    for hit in hits:
        checked = f"  (edit distance {_bounds(hit['lower'], hit['upper'])})" if "lower" in hit else ""
        print(f"  {hit['distance']:7.3f}  {printable(hit['graph'])}{checked}")
    if undecided:
        print(f"  undecided at the time limit, and perhaps nearer: {', '.join(map(printable, undecided))}")


def _read(context: typer.Context, sources: list[Path], nodes: "Vocabulary", edges: "Vocabulary") -> "Collection":
    from g2n2_ext.ged.packed import check_graph

    found = read_arguments(context, sources, nodes, edges)
    for name, graph in zip(found.names, found.graphs, strict=True):
        check_graph(graph, name)
    return found


def _check_directions(names: Sequence[object], graphs: Sequence["nx.Graph"]) -> None:
    from g2n2_ext.ged.packed import are_directed

    try:
        are_directed([(str(name), graph) for name, graph in zip(names, graphs, strict=True)])
    except ValueError as error:
        raise ValueError(f"{error}; add --undirected to drop directions, or --directed for an edge list") from None


def _is_worth_a_search(g: "nx.Graph", h: "nx.Graph") -> bool:
    """Whether a few seconds can get anywhere."""
    from g2n2_ext.ged.exact import program_variables

    return program_variables(max(len(g), len(h)), 2 * g.size(), 2 * h.size()) <= MOST_COMPARE_VARIABLES


def _print_json(content: Any) -> None:
    """JSON has no infinity, so a cost that is infinite is null."""
    print(json.dumps(json.loads(json.dumps(content, default=str), parse_constant=lambda _: None)))


def _bounds(lower: float, upper: float) -> str:
    if lower == math.inf:
        return "infinite, proven: every edit path needs a forbidden edit"
    if upper == math.inf:
        return f"at least {lower:.15g}; no path was found that avoids the forbidden edits"
    return f"{upper:.15g}, proven" if lower == upper else f"at most {upper:.15g}, at least {lower:.15g}"


def _describe(edit: "Edit", directed: bool) -> str:
    target = (
        (" → " if directed else " – ").join(map(printable, edit.target))
        if edit.kind == "edge"
        else printable(edit.target)
    )
    labels = " → ".join(printable(label) for label in (edit.old, edit.new) if label is not None)
    return f"{edit.action} {edit.kind} {target}{f' ({labels})' if labels else ''}, cost {edit.cost:.10g}"
