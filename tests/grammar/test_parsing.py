import contextlib
import copy
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from g2n2_ext.grammar import MatlangError, Shape, parse, parse_grammar, to_text
from tests.grammar.random_expressions import expressions


@pytest.mark.parametrize(
    ("plain", "symbols", "shape"),
    [
        ("1' (A .* diag(1)) 1", "1ᵀ(A ⊙ diag(𝟙))1", Shape.SCALAR),
        ("A^3 @ 1 - 2 * 1", "A³·1 − 2 × 1", Shape.COLUMN),
        ("(A 1)^T", "(A 1)ᵀ", Shape.ROW),
        ("D = diag(A 1)  # degrees\r\n\r\nexp(D) + trace(D) A", "exp(diag(A 1)) + tr(diag(A 1)) × A", Shape.MATRIX),
        ("A + A .* A A", "A + (A ⊙ (A A))", Shape.MATRIX),
    ],
)
def test_ascii_and_symbols_give_one_expression(plain, symbols, shape):
    assert parse(plain) is parse(symbols)
    assert parse(plain).shape is shape


@settings(deadline=None, derandomize=True, max_examples=200)
@given(expressions())
def test_printing_parses_back(expression):
    assert parse(str(expression)) is expression
    assert to_text(expression, ascii=True).isascii()
    assert parse(to_text(expression, ascii=True)) is expression


def test_copies_are_the_same_expression():
    expression = parse("tr(A A)")
    assert copy.deepcopy(expression) is pickle.loads(pickle.dumps(expression)) is expression


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A + $", r"line 1, column 5.*unexpected '\$'"),
        ("B = A\n(B 1", "line 2, column 5.*ends too soon"),
        ("A +\nA", "line 1, column 4.*unexpected end of line"),
        ("A + 1", "column 3.*'add' does not take a matrix and a column"),
        ("A 1 A", "column 5.*'product' does not take a column and a matrix"),
        ("diag(A)", "column 1.*'diag' does not take a matrix"),
        ("A * A", r"\* needs a scalar"),
        ("tr(A) - 1", "1.0 the number"),
        ("1ᵀ AA 1", "column 4.*AA is not defined"),
        ("A ⊙ 11ᵀ", "1 1ᵀ, with a space"),
        ("1/2 * tr(A)", "1 is the ones vector"),
        ("A = A A; A", "A is already defined"),
        ("B = A", "must end in an expression"),
        ("A; A", "only the last statement"),
        ("V -> 1", "belongs in a grammar"),
        ("A^0", "power must be"),
        ("9007199254740993 A", "below 2\\^53"),
        ("__import__('os')", "column 1"),
        ("(" * 5000 + "A" + ")" * 5000, "limit of 100"),
        ("A" + "'" * 5000, "limit of 100"),
        ("A " * 5000, "limit of 100"),
        ("A" + " + A" * 5000, "limit of 100"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_point_at_the_place(text, message):
    with pytest.raises(MatlangError, match=message):
        parse(text)


def test_nesting_up_to_the_limit_works():
    expression = parse("abs(" * 100 + "A" + ")" * 100)
    assert parse(str(expression)).depth == 100


PIECES = [
    "A",
    "1",
    "V",
    "M",
    "2",
    "(",
    ")",
    " ",
    "'",
    "⊙",
    "+",
    "-",
    "*",
    "/",
    "^2",
    "diag(",
    "tr(",
    "f(",
    "=",
    "->",
    "|",
    ";",
    "\n",
]


@settings(deadline=None, derandomize=True, max_examples=500)
@given(
    st.text()
    | st.tuples(st.sampled_from(["", "V -> ", "V -> 1 | "]), st.lists(st.sampled_from(PIECES)).map("".join)).map(
        "".join
    )
)
def test_any_text_parses_and_prints_back_or_gives_our_error(text):
    for read in (parse, parse_grammar):
        result = None
        with contextlib.suppress(MatlangError):
            result = read(text)
        assert result is None or read(str(result)) == result
