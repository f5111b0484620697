"""From a matrix language to a network.

expression, parsing                       MATLANG's syntax
operations, evaluation, per_graph, counts its values on a ragged batch
rules, derivation                         grammars and their sentences
identities, reduction                     rewriting a grammar
enclosure, witness                        a sentence that tells two graphs apart
layer, model                              the translation to a network
"""

from g2n2_ext.grammar.counts import count_names, cycle_counts, path_counts
from g2n2_ext.grammar.derivation import Derivation, derive, sentences
from g2n2_ext.grammar.evaluation import batch_of, evaluate, evaluate_all
from g2n2_ext.grammar.expression import Expression, MatlangError, Shape, to_text
from g2n2_ext.grammar.layer import GrammarLayer
from g2n2_ext.grammar.model import GrammarModel
from g2n2_ext.grammar.parsing import parse
from g2n2_ext.grammar.reduction import Reduction, reduce_grammar
from g2n2_ext.grammar.rules import PRESETS, Grammar, exhaustive_grammar, load_grammar, parse_grammar
from g2n2_ext.grammar.witness import Witness, find_witness

__all__ = [
    "PRESETS",
    "Derivation",
    "Expression",
    "Grammar",
    "GrammarLayer",
    "GrammarModel",
    "MatlangError",
    "Reduction",
    "Shape",
    "Witness",
    "batch_of",
    "count_names",
    "cycle_counts",
    "derive",
    "evaluate",
    "evaluate_all",
    "exhaustive_grammar",
    "find_witness",
    "load_grammar",
    "parse",
    "parse_grammar",
    "path_counts",
    "reduce_grammar",
    "sentences",
    "to_text",
]
