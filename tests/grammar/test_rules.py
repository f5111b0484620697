import itertools

import pytest

from g2n2_ext.grammar import (
    PRESETS,
    MatlangError,
    derive,
    exhaustive_grammar,
    load_grammar,
    parse,
    parse_grammar,
    sentences,
)
from g2n2_ext.grammar.rules import LANGUAGES

G_L3 = """
S  -> Vr Vc | diag(S) | S S | S ⊙ S
Vc -> Vc ⊙ Vc | M Vc | Vrᵀ | Vc S | 1
Vr -> Vr ⊙ Vr | Vr M | Vcᵀ | S Vr
M  -> M ⊙ M | M M | Mᵀ | diag(Vc) | Vc Vr | A
"""


def test_exhaustive_grammars_are_the_published_ones():
    published = set(parse_grammar(G_L3).rules())
    assert set(load_grammar("L3").rules()) == published
    assert set(load_grammar("l1").rules()) == {rule for rule in published if rule[1].operation != "hadamard"}


def test_variables_that_derive_nothing_are_left_out():
    assert str(load_grammar("product, trace")) == "S -> S S | tr(M)\nM -> M M | A"
    with pytest.raises(MatlangError, match="make no sentence"):
        exhaustive_grammar(["product", "ones"])
    with pytest.raises(MatlangError, match="'inverse' is not one of the operations"):
        load_grammar("product,inverse")


@pytest.mark.parametrize("name", [*PRESETS, *LANGUAGES])
def test_grammars_print_back(name):
    grammar = load_grammar(name)
    assert parse_grammar(str(grammar)) == parse_grammar(grammar.to_text(ascii=True)) == grammar


def test_a_file_as_people_save_it(tmp_path):
    path = tmp_path / "mine.txt"
    path.write_bytes("\ufeff# mine\r\n\r\nVc → diag(Vc)Vc  # a | b\r\n\t| A\u00a0Vc\r\nVc->1;\r\n".encode())
    assert load_grammar(path) == load_grammar("gnnml1")
    path.write_bytes("V -> 1".encode("utf-16"))
    with pytest.raises(MatlangError, match="not UTF-8"):
        load_grammar(path)
    with pytest.raises(MatlangError, match="neither a file"):
        load_grammar(tmp_path / "missing")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("V -> 1 | N V", "line 1, column 10.*N is not defined"),
        ("V -> M V | 1\nM -> M M", "line 2.*M derives nothing"),
        ("V -> 1\nV -> A", "line 2, column 6.*is a matrix, but another rule makes V a column"),
        ("V -> 1 | V A", "column 12.*'product' does not take a column and a matrix"),
        ("A -> 1", "A is already defined"),
        ("My grammar\nV -> 1", "start a title with #"),
        ("C = diag(V)\nV -> 1", "V is not defined"),
        ("# nothing", "no rules"),
        ("M -> A | ((M^9)^9)^9", "the limit is 200"),
    ],
)
def test_errors_are_named(text, message):
    with pytest.raises(MatlangError, match=message):
        parse_grammar(text)


def test_sentences_come_by_size():
    expected = ["1ᵀ 1", "1ᵀ A 1", "1ᵀ diag(1) 1", "1ᵀ A A 1"]
    assert list(map(str, sentences(load_grammar("gnnml1"), 8))) == expected
    assert list(map(str, sentences(parse_grammar("U -> V | U; V -> U | A V | 1"), 6))) == expected[:2]
    catalan = [
        len(list(group))
        for _, group in itertools.groupby(sentences(parse_grammar("S -> S S | 2"), 11), lambda s: s.size)
    ]
    assert catalan == [1, 1, 2, 5, 14, 42]


def test_too_many_sentences_are_refused(monkeypatch):
    monkeypatch.setattr("g2n2_ext.grammar.derivation.MAX_LISTED", 1000)
    with pytest.raises(MatlangError, match="limit of 1,000"):
        list(sentences(load_grammar("L3"), 100))


def test_every_listed_sentence_has_a_derivation_made_of_rules():
    grammar = load_grammar("L3")

    def check(node):
        assert node.side in grammar.sides[node.variable]
        assert [child.variable for child in node.children] == grammar.variables_in(node.side)
        return grammar.fill(node.side, map(check, node.children))

    listed = list(sentences(grammar, 9))
    assert len(listed) > 100
    for sentence in listed:
        rebuilt = check(derive(grammar, sentence))
        assert str(rebuilt).replace("(", "").replace(")", "") == str(sentence).replace("(", "").replace(")", "")


def test_a_sentence_outside_the_grammar_has_no_derivation():
    trace = parse("1ᵀ (A ⊙ diag(1)) 1")
    assert str(derive(load_grammar("g2n2"), trace).children[0].side) == "M ⊙ M"
    assert str(derive(load_grammar("gcn"), "C C 1").side) == "C Vc"
    for name in ("L1", "gnnml1", "ppgn"):
        with pytest.raises(MatlangError, match="does not derive"):
            derive(load_grammar(name), trace)
