import random
import re

import networkx as nx
import pytest

from g2n2_ext.grammar import MatlangError, load_grammar, parse_grammar, reduce_grammar
from g2n2_ext.grammar.reduction import is_linear
from g2n2_ext.grammar.witness import closed_witness
from tests.graph_pairs import HEXAGON, TRIANGLES


def rules(grammar):
    grammar = parse_grammar(grammar) if isinstance(grammar, str) else grammar
    return grammar.start, set(grammar.rules())


@pytest.mark.parametrize(("language", "preset"), [("L1", "gnnml1"), ("L3", "g2n2"), ("MATLANG", "g2n2")])
def test_exhaustive_grammars_reduce_to_the_published_ones(language, preset):
    reduced, steps = reduce_grammar(load_grammar(language))
    assert rules(reduced) == rules(load_grammar(preset))
    assert all(step.reason and step.removed for step in steps)
    assert reduce_grammar(reduced).steps == []


def test_directed_graphs_keep_the_transpose():
    assert rules(reduce_grammar(load_grammar("L1"), True).grammar) == rules("Vc -> diag(Vc) Vc | A Vc | Aᵀ Vc | 1")
    expected = "Vc -> M Vc | 1; M -> M ⊙ M | M M | Mᵀ | diag(Vc) | A"
    assert rules(reduce_grammar(load_grammar("L3"), True).grammar) == rules(expected)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("language", "preset"), [("L1", "gnnml1"), ("L3", "g2n2")])
def test_names_and_order_do_not_matter(language, preset, seed):
    def renamed(grammar, names):
        return re.sub(r"\b(S|Vc|Vr|M)(?![a-z])", lambda found: names[found[0]], grammar)

    grammar, names = load_grammar(language), {"S": "M", "Vc": "col", "Vr": "Vc", "M": "S"}
    lines = [f"{variable} -> {side}" for variable, side in grammar.rules()]
    text = "\n".join(["S -> Vr Vc", *random.Random(seed).sample(lines, len(lines))])
    reduced = reduce_grammar(parse_grammar(renamed(text, names))).grammar
    assert rules(reduced) == rules(renamed(str(load_grammar(preset)), names | {"Vc": reduced.start.text}))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("S -> 1ᵀ V; V -> V ⊙ V | Aᵀ V | A A V | V + V | 3 V | 1; U -> A U | 1", "V -> diag(V) V | A V | 1"),
        ("R -> R A | R ⊙ R | 1ᵀ", "R -> A R | diag(R) R | 1"),
        ("V -> M V | 1; M -> M M | A ⊙ (A A) | A", "V -> (A ⊙ (A A)) V | A V | 1"),
        ("M -> M M | Mᵀ | A", "M -> M M | A"),
        # Each of these would gain or lose sentences by a step that looks as if it applied.
        ("V -> M 1; M -> M M | A", None),
        ("V -> M V | 1; M -> M ⊙ M | V Vᵀ | A", None),
        ("V -> M 1; M -> M A | Mᵀ | diag(A 1)", None),
        ("V -> A V | V tr(A A A) | 1", None),
        ("V -> relu(V) | V − V | A V | 1", None),
        ("C = A diag(A 1); V -> C V | Cᵀ V | 1", None),
    ],
)
def test_user_grammars(text, expected):
    assert rules(reduce_grammar(parse_grammar(text)).grammar) == rules(expected or text)


def test_every_step_keeps_the_power_of_random_grammars():
    """Parts of a large grammar, on graphs that weak grammars confuse. The spans are closed without any reduction."""
    extra = "; S -> tr(M) | 1ᵀ Vc; Vc -> A Vc | M 1; M -> diag(1) | 1 1ᵀ | A M | M ⊙ A"
    every = list(parse_grammar(str(load_grammar("L3")) + extra).rules())
    atlas = nx.graph_atlas
    pairs = [(HEXAGON, TRIANGLES), (nx.path_graph(4), nx.star_graph(3)), (atlas(35), atlas(37)), (atlas(43), atlas(44))]
    pairs += [(nx.path_graph(3), nx.complete_graph(3)), (nx.empty_graph(2), nx.empty_graph(3))]
    reasons, outcomes = set(), set()
    for seed in range(120):
        rng = random.Random(seed)
        share = rng.uniform(0.4, 0.9)
        try:
            grammar = parse_grammar("\n".join(f"{key} -> {side}" for key, side in every if rng.random() < share))
        except MatlangError:
            continue
        assert is_linear(grammar)
        reduced, steps = reduce_grammar(grammar)
        reasons |= {step.reason for step in steps}
        for g, h in pairs:
            before, after = (closed_witness(g, h, each).sentence is None for each in (grammar, reduced))
            assert before == after, f"{grammar}\n\n{reduced}"
            outcomes.add(before)
    assert len(reasons) >= 9 and outcomes == {False, True}
