"""`g2n2 grammar`: show, reduce, eval and witness."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from g2n2_ext.grammar import Derivation

grammar = typer.Typer(no_args_is_help=True, help="Matrix languages: their grammars, reductions, values and witnesses.")

_GRAMMARS = "A file; gcn, gnnml1, ppgn or g2n2; L1, L2, L3 or MATLANG; or operations such as product,trace."
Source = Annotated[str, typer.Argument(metavar="GRAMMAR", help=_GRAMMARS)]
Files = Annotated[list[Path], typer.Argument(help="graph6, GraphML or edge lists.")]
Ascii = Annotated[bool, typer.Option("--ascii", help="Print ' and .* for ᵀ and ⊙.")]


@grammar.command()
def show(
    source: Source,
    size: Annotated[int, typer.Option(min=0, help="List the sentences of up to this many symbols.")] = 0,
    sentence: Annotated[str | None, typer.Option("--derive", help="Show this sentence's derivation tree.")] = None,
    ascii: Ascii = False,
) -> None:
    """Print a grammar, its sentences by size, or a derivation tree."""
    from g2n2_ext.grammar import derive, load_grammar, sentences, to_text

    rules = load_grammar(source)
    if sentence is not None:
        _print_tree(derive(rules, sentence), ascii)
    listed = list(sentences(rules, size))
    for found in listed:
        print(f"{found.size:3}  {to_text(found, ascii)}")
    if size and not listed:
        print(f"No sentence has {size} symbols or fewer.")
    if not size and sentence is None:
        print(rules.to_text(ascii))


def _print_tree(node: "Derivation", ascii: bool, branch: str = "", indent: str = "") -> None:
    from g2n2_ext.grammar import to_text

    gives = f"   gives {to_text(node.expression, ascii)}" if node.children else ""
    print(f"{branch}{node.variable} -> {to_text(node.side, ascii)}{gives}")
    middle, down, last = ("|- ", "|  ", "`- ") if ascii else ("├─ ", "│  ", "└─ ")
    for place, child in enumerate(node.children, start=1):
        more = place < len(node.children)
        _print_tree(child, ascii, indent + (middle if more else last), indent + (down if more else "   "))


@grammar.command()
def reduce(
    source: Source,
    directed: Annotated[bool, typer.Option("--directed", help="Do not assume that A is symmetric.")] = False,
    ascii: Ascii = False,
) -> None:
    """Reduce a grammar, giving each step's reason. The steps are comments, so the output is a grammar file."""
    from g2n2_ext.grammar import load_grammar, reduce_grammar, to_text

    reduced, steps = reduce_grammar(load_grammar(source), directed)
    for number, step in enumerate(steps, start=1):
        reason = step.reason.replace("ᵀ", "'").replace("⊙", ".*") if ascii else step.reason
        print(f"# {number}. {reason}")
        for verb, rules in (("drop", step.removed), ("add ", step.added)):
            for variable in dict.fromkeys(variable for variable, _ in rules):
                sides = " | ".join(to_text(side, ascii) for key, side in rules if key is variable)
                print(f"#      {verb} {variable} -> {sides}")
    if not steps:
        print("# No step applies.")
    print(reduced.to_text(ascii))


@grammar.command("eval", context_settings={"ignore_unknown_options": True})  # an expression may start with a minus
def evaluate(
    expression: Annotated[str, typer.Argument(help="Such as 'tr(A A A) / 6'. J, P2 to P5 and C3 to C6 are defined.")],
    files: Files,
    directed: Annotated[bool, typer.Option("--directed", help="Read edge lists as directed.")] = False,
) -> None:
    """Print an expression's value on each graph."""
    import networkx as nx

    from g2n2_ext import grammar as matlang
    from g2n2_ext.data.graph_files import read_collection
    from g2n2_ext.grammar.counts import parse_with_counts

    parsed, counts = parse_with_counts(expression)
    names, graphs = read_collection(files, directed)
    for name, graph in zip(names, graphs, strict=True):
        if counts and (graph.is_directed() or graph.is_multigraph() or nx.number_of_selfloops(graph)):
            raise ValueError(f"{counts[0]} only counts in simple undirected graphs, and {name} is not one")
    values = iter(matlang.evaluate(parsed, *matlang.batch_of(graphs)).tolist())
    for name, graph in zip(names, graphs, strict=True):
        if parsed.shape is matlang.Shape.SCALAR:
            print(f"{name}\t{_number(next(values))}")
            continue
        print(name)
        for node in graph:
            row = [_number(next(values)) for _ in range(len(graph) if parsed.shape is matlang.Shape.MATRIX else 1)]
            print(f"  {node if str(node).isprintable() else repr(node)}", *row, sep="\t")


@grammar.command()
def witness(
    files: Files,
    source: Annotated[str, typer.Option("--grammar", help=_GRAMMARS)] = "L3",
    pair: Annotated[tuple[int, int] | None, typer.Option(help="Two of many graphs, counted from 0.")] = None,
    size: Annotated[int, typer.Option(min=1, help="How far to search where no proof is found.")] = 14,
    ascii: Ascii = False,
) -> None:
    """Find a short sentence on which two undirected graphs differ, or prove that there is none."""
    from g2n2_ext.data.graph_files import read_collection
    from g2n2_ext.grammar import find_witness, load_grammar, to_text

    rules = load_grammar(source)
    names, graphs = read_collection(files)
    if pair is None and len(graphs) != 2:
        raise ValueError(f"found {len(graphs):,} graph(s); give two, or choose two with --pair")
    first, second = pair or (0, 1)
    if not 0 <= min(first, second) <= max(first, second) < len(graphs):
        raise ValueError(f"--pair takes numbers from 0 to {len(graphs) - 1}")
    found = find_witness(graphs[first], graphs[second], rules, size)
    if found.sentence is not None and found.values is not None:
        print(to_text(found.sentence, ascii))
        for place, value in zip((first, second), found.values, strict=True):
            print(f"  {names[place]}\t{_number(value)}")
    elif found.proved:
        print(f"Proved: no sentence of {source} tells the two graphs apart.")
    else:
        print(f"None up to size {found.searched}; a longer sentence of {source} may tell the two graphs apart.")


def _number(value: float) -> str:
    return str(int(value)) if value % 1 == 0 and abs(value) < 2**53 else repr(value)
