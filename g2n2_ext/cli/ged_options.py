"""The options that the `g2n2 ged` commands share."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from g2n2_ext.ged import EditCosts

_SEVERAL = "attribute to compare. Repeat it for a label of several."

NodeLabels = Annotated[list[str] | None, typer.Option(help=f"The node {_SEVERAL}", show_default="none")]
EdgeLabels = Annotated[list[str] | None, typer.Option(help=f"The edge {_SEVERAL}", show_default="none")]
Device = Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.", min=0, max=2**63 - 1)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Cost = Annotated[float, typer.Option(help="inf forbids it.", rich_help_panel="Costs")]
Substitution = Annotated[
    str,
    typer.Option(
        help="A cost, or euclidean for the distance between numeric labels.", metavar="COST", rich_help_panel="Costs"
    ),
]


def label_key(attributes: list[str] | None) -> Any:
    """None, one attribute, or a list of several."""
    return None if not attributes else attributes[0] if len(attributes) == 1 else list(attributes)


def read_costs(context: typer.Context) -> "EditCosts":
    from g2n2_ext.ged import EditCosts

    given = context.params
    return EditCosts(
        **{name: given[name] for name in ("node_insert", "node_delete", "edge_insert", "edge_delete")},
        node_substitute=_substitution("node", given["node_substitute"], given["node_label"]),
        edge_substitute=_substitution("edge", given["edge_substitute"], given["edge_label"]),
    )


def _substitution(kind: str, text: str, attributes: list[str] | None) -> float | Callable[[Any, Any], float]:
    def point(label: Any) -> list[float]:
        try:
            return [float(part) for part in (label if isinstance(label, tuple) else [label])]
        except (TypeError, ValueError):
            raise ValueError(f"--{kind}-substitute euclidean needs labels that are numbers, not {label!r}") from None

    if text == "euclidean":
        if not attributes:
            raise ValueError(f"--{kind}-substitute euclidean needs a --{kind}-label")
        return lambda old, new: math.dist(point(old), point(new))
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"--{kind}-substitute must be a number, inf or euclidean, not {text!r}") from None
