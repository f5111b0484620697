"""`g2n2 grammar`: show, reduce, eval and witness."""

from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from g2n2_ext.cli.graph_input import (
    SOURCES,
    Comments,
    Directed,
    Header,
    Separator,
    Undirected,
    read_arguments,
)
from g2n2_ext.text import printable

if TYPE_CHECKING:
    from g2n2_ext.grammar import Derivation

grammar = typer.Typer(no_args_is_help=True, help="Matrix languages: their grammars, reductions, values and witnesses.")

_GRAMMARS = "A file; gcn, gnnml1, ppgn or g2n2; L1, L2, L3 or MATLANG; or operations such as product,trace."
Source = Annotated[str, typer.Argument(metavar="GRAMMAR", help=_GRAMMARS)]
Files = Annotated[list[Path], typer.Argument(help=SOURCES)]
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
    context: typer.Context,
    expression: Annotated[str, typer.Argument(help="Such as 'tr(A A A) / 6'. J, P2 to P5 and C3 to C6 are defined.")],
    files: Files,
    directed: Directed = False,
    undirected: Undirected = False,
    header: Header = None,
    separator: Separator = None,
    comments: Comments = True,
) -> None:
    """Print an expression's value on each graph."""
    import networkx as nx

    from g2n2_ext.grammar import Shape
    from g2n2_ext.grammar.counts import parse_with_counts
    from g2n2_ext.grammar.per_graph import evaluate_each

    parsed, counts = parse_with_counts(expression)
    names, graphs, _ = read_arguments(context, files)
    for name, graph in zip(names, graphs, strict=True):
        if counts and (graph.is_directed() or graph.is_multigraph() or nx.number_of_selfloops(graph)):
            raise ValueError(f"{counts[0]} only counts in simple undirected graphs, and {name} is not one")
    for name, graph, value in zip(names, graphs, evaluate_each(parsed, graphs, names), strict=True):
        if parsed.shape is Shape.SCALAR:
            print(f"{printable(name)}\t{_number(value.item())}")
            continue
        print(printable(name))
        for node, row in zip(graph, value.T if parsed.shape is Shape.ROW else value, strict=True):
            print(f"  {printable(node)}", *map(_number, row.tolist()), sep="\t")


@grammar.command()
def witness(
    context: typer.Context,
    files: Files,
    source: Annotated[str, typer.Option("--grammar", help=_GRAMMARS)] = "L3",
    size: Annotated[int, typer.Option(min=1, help="How far to search where no proof is found.")] = 14,
    ascii: Ascii = False,
    undirected: Undirected = False,
    header: Header = None,
    separator: Separator = None,
    comments: Comments = True,
) -> None:
    """Find a short sentence on which two undirected graphs differ, or prove that there is none."""
    from g2n2_ext.grammar import find_witness, load_grammar, to_text

    rules = load_grammar(source)
    names, graphs, _ = read_arguments(context, files)
    if len(graphs) != 2:
        raise ValueError(f"found {len(graphs):,} graph(s); give two, or choose two as in FILE:1 FILE:2")
    found = find_witness(graphs[0], graphs[1], rules, size)
    if found.sentence is not None and found.values is not None:
        print(to_text(found.sentence, ascii))
        for name, value in zip(names, found.values, strict=True):
            print(f"  {printable(name)}\t{_number(value)}")
    elif found.proved:
        print(f"Proved: no sentence of {printable(source)} tells the two graphs apart.")
    else:
        print(
            f"None up to size {found.searched}; a longer sentence of {printable(source)} may tell the two graphs apart."
        )


def _number(value: float) -> str:
    if isinstance(value, int):  # `str` refuses more than 4,300 digits
        return format(Decimal(value), "f")
    return str(int(value)) if value % 1 == 0 and abs(value) < 2**53 else repr(value)
