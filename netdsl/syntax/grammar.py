"""The tables that Lark generates from grammar/netdsl.lark. They are cached, so Lark is seldom imported."""

import marshal
import os
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple
from zlib import crc32

#: Part of the cache file's name. Raise it when `Tables` or `Rule` changes.
_FORMAT = 1


class Rule(NamedTuple):
    symbol: str
    length: int
    #: Which of its parts are children. None stands for an optional part that is absent.
    children: list[int | None]
    #: The method of the tree transformer, or None if the children join those of the rule around it.
    method: str | None
    #: Whether an only child stands for the whole rule.
    collapses: bool


class Tables(NamedTuple):
    #: The regular expression of each terminal, in the order in which they are tried.
    patterns: dict[str, str]
    #: The terminal of each keyword and sign.
    literals: dict[str, str]
    ignored: list[str]
    #: For each state and symbol: the state to go to, or `~n` to reduce by rule n.
    actions: list[dict[str, int]]
    #: The fields of each `Rule`.
    rules: list[tuple[Any, ...]]
    start: int
    end: int


def text() -> str:
    folder = import_module("netdsl.grammar").__path__[0]
    with open(os.path.join(folder, "netdsl.lark"), encoding="utf-8") as file:
        return file.read()


@cache
def tables() -> Tables:
    grammar = text()
    home = (
        os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    )
    path = os.path.join(
        home, "netdsl", f"tables-{_FORMAT}-{marshal.version}-{_checksum(grammar.encode()).hex()}"
    )
    with suppress(OSError), open(path, "rb") as file:
        checksum, data = file.read(4), file.read()
        if data and checksum == _checksum(data):
            return Tables(*marshal.loads(data))
    generated = _generate(grammar)
    with suppress(OSError):
        _store(marshal.dumps(tuple(generated)), path)
    return generated


def _checksum(data: bytes) -> bytes:
    return crc32(data).to_bytes(4)


def _store(data: bytes, path: str) -> None:
    from netdsl.files import replacing

    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with replacing(path) as temporary, open(temporary, "wb") as file:
        file.write(_checksum(data) + data)


def _generate(grammar: str) -> Tables:
    from sys import intern

    from lark import Lark

    def name(symbol: str) -> str:
        # Some names are Lark's tokens. Interned, each is stored once.
        return intern("".join(symbol))

    parser = Lark(grammar, parser="lalr", lexer="basic", start="line")
    table: Any = parser.parse_interactive("").parser_state.parse_conf
    reductions = {rule: ~number for number, rule in enumerate(parser.rules)}
    terminals = sorted(
        parser.terminals, key=lambda t: (-t.priority, -t.pattern.max_width, -len(t.pattern.value), t.name)
    )
    return Tables(
        {name(t.name): t.pattern.to_regexp() for t in terminals},
        {t.pattern.value: name(t.name) for t in terminals if t.pattern.type == "str"},
        [name(terminal) for terminal in parser.ignore_tokens],
        [
            {name(symbol): reductions.get(to, to) for symbol, (_, to) in table.states[state].items()}
            for state in range(len(table.states))
        ],
        [
            (
                name(rule.origin.name),
                len(rule.expansion),
                _children(rule),
                None if rule.origin.name.startswith("_") else name(rule.alias or rule.origin.name),
                rule.options.expand1 and not rule.alias,
            )
            for rule in parser.rules
        ],
        table.start_state,
        table.end_state,
    )


def _children(rule: Any) -> list[int | None]:
    children: list[int | None] = []
    parts = enumerate(rule.expansion)
    for is_absent in rule.options.empty_indices or [False] * len(rule.expansion):
        if is_absent:
            children.append(None)
            continue
        position, symbol = next(parts)
        if rule.options.keep_all_tokens or not (symbol.is_term and symbol.filter_out):
            children.append(position)
    return children
