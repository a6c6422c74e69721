import random
import re
from pathlib import Path

import lark
import pytest
from hypothesis import HealthCheck, given, settings

import netdsl
from netdsl.api import check_source
from netdsl.diagnostics.source import Source
from netdsl.formatter.program import formatted
from netdsl.syntax import grammar
from netdsl.syntax.logical_lines import logical_lines
from tests.formatter.programs import meaning, programs, scattered, with_remarks

LARK = lark.Lark(grammar.text(), parser=None, lexer="basic", start="line")
EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.net"))


def comments(text):
    """As Lark's own lexer finds them."""
    found = (token for token in LARK.lex(text, dont_ignore=True) if token.type == "COMMENT")
    return [re.sub(r"\s", "", token) for token in found]


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(programs())
def test_formatting_keeps_the_tree_and_the_comments_and_is_idempotent(text):
    once = formatted(Source(text))
    assert meaning(once) == meaning(text)
    assert comments(once) == comments(text)
    assert formatted(Source(once)) == once
    assert not re.search(r"[ \t]\n|\n\n\n|\A\n|\n\n\Z", once)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_a_scrambled_example_is_formatted_to_the_same_network(path):
    source, chance = Source(path.read_text()), random.Random(0)
    messy = "".join(
        with_remarks(scattered(list(LARK.lex(line.span.text)), chance), "\t" * (line.indent // 4), chance)
        for line in logical_lines(source)
    )
    tidy = Source(formatted(Source(messy)), path.name, str(path))
    before = netdsl.load(path)
    after = check_source(tidy, before.options)
    assert tidy.text != messy
    assert after.graph.weights() == before.graph.weights()
    assert str(after) == str(before)
