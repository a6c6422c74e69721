"""The driver of the LALR tables beside Lark's own parser, and the cache of those tables."""

import os
import random
import subprocess
import sys
from functools import cache
from pathlib import Path

import lark
import pytest

from netdsl.diagnostics.source import Source, Span
from netdsl.syntax import grammar, lalr
from netdsl.syntax.logical_lines import logical_lines

ROOT = Path(__file__).parents[2]
FILES = [*(ROOT / "examples").glob("*.net"), *(ROOT / "tests/diagnostics/snapshots").glob("*.net")]
WORDS = [*grammar.tables().literals, "a", "é1", "input", "f@1", "android", "1", "0x1f", "1.", ".5e3", "'s'"]
WORDS += ['"""a\n"""', '"', "+=", "**=", "# c\n", "\\\n", "\\", "\n", "\t", "$", "!", "\0"]


@cache
def lark_parser():
    return lark.Lark(grammar.text(), parser="lalr", lexer="basic", start="line")


@cache
def lines():
    sources = [Source(path.read_text(encoding="utf-8")) for path in sorted(FILES)]
    return sorted({line.span.text for source in sources for line in logical_lines(source)})


def by_lark(text):
    def plain(node):
        if isinstance(node, lark.Tree):
            return node.data, [plain(child) for child in node.children]
        return node and (node.start_pos, node.end_pos)

    try:
        return plain(lark_parser().parse(text))
    except lark.UnexpectedCharacters as error:
        return lalr.STRAY, error.pos_in_stream
    except lark.UnexpectedToken as error:
        token = error.token
        return token.type, (token.end_pos or 0) if token.type == "$END" else token.start_pos, error.expected


def by_driver(text):
    try:
        return lalr.parse_line(Span(Source(text), 0, len(text)), None)
    except lalr.Unexpected as error:
        return (error.kind, error.span.start, error.expected)[: 2 if error.kind == lalr.STRAY else 3]


@pytest.fixture
def plain_trees(monkeypatch):
    """Makes the driver give the rules' names and their tokens' places, in place of syntax nodes."""

    class Recorder:
        def __getattr__(self, rule):
            return lambda _, children: (rule, [c.span() if hasattr(c, "span") else c for c in children])

    monkeypatch.setattr(lalr, "TreeTransformer", Recorder())
    monkeypatch.setattr(lalr, "_remembered_plan", cache(lalr._plan))


def test_every_line_of_the_examples_parses_as_in_lark(plain_trees):
    assert len(lines()) > 300
    for text in [*lines(), "[" + "a + 1, " * 300 + "]"]:
        assert by_driver(text) == by_lark(text), text


def test_damaged_lines_parse_or_fail_as_in_lark(plain_trees):
    chance, outcomes = random.Random(0), set()
    for _ in range(int(os.environ.get("MUTATIONS", 3000))):
        text = chance.choice(["", *chance.sample(lines(), 3)])[:200]
        for _ in range(chance.randint(1, 3)):
            start, gap = chance.randint(0, len(text)), chance.choice(["", " "])
            text = text[:start] + gap + chance.choice(WORDS) + gap + text[start + chance.randrange(3) :]
        outcome = by_driver(text)
        assert outcome == by_lark(text), text
        outcomes.add(outcome[0])
    assert {"line", lalr.END, lalr.STRAY, "NAME"} <= outcomes


def start_check(cache_home):
    script = (
        "import sys, netdsl; network = netdsl.loads('input: [B, 3]; linear(2)'); "
        "print(network.parameter_count, 'lark' in sys.modules)"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_home)}
    return subprocess.Popen(
        [sys.executable, "-c", script], env=environment, cwd=ROOT, stdout=subprocess.PIPE, text=True
    )


def test_lark_is_imported_only_to_fill_the_cache(tmp_path):
    at_once = [start_check(tmp_path) for _ in range(2)]
    assert [process.communicate()[0][:2] for process in at_once] == ["8 ", "8 "]
    assert len(list((tmp_path / "netdsl").iterdir())) == 1
    assert start_check(tmp_path).communicate()[0] == "8 False\n"


def test_a_damaged_or_unwritable_cache_does_no_harm(tmp_path, monkeypatch):
    expected, load = grammar.tables(), grammar.tables.__wrapped__
    monkeypatch.setattr(grammar, "_generate", lambda _: expected)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load()
    (path,) = (tmp_path / "netdsl").iterdir()
    whole = path.read_bytes()
    for damaged in (b"", bytes(4), whole[:1000], whole.replace(b"NAME", b"MANE")):
        path.write_bytes(damaged)
        assert load() == expected
        assert path.read_bytes() == whole
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    assert load() == expected
