"""Parses one logical line with the grammar's LALR tables.

What the automaton does depends only on the kinds of the tokens. So it runs on the kinds and gives a plan, the
calls of the tree transformer, which every later line of the same form follows.
"""

import re
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from netdsl.diagnostics.source import Span
from netdsl.syntax import grammar, tree
from netdsl.syntax.tree_transformer import Children, Token, TreeTransformer

END = "$END"
#: The kind of a character that starts no token.
STRAY = "STRAY"
_LONGEST_REMEMBERED = 200


class Unexpected(Exception):
    """A token that the grammar does not allow. The span of END is empty, and follows the last token."""

    def __init__(self, kind: str, span: Span, expected: set[str]) -> None:
        self.kind, self.span, self.expected = kind, span, expected


class _Plan(NamedTuple):
    """Works on a list of values that starts as the tokens and a None. Each step appends one value."""

    steps: list[tuple[Callable[[TreeTransformer, Children], Any], Callable[[list[Any]], Children]]]
    #: The position of the token at which parsing fails, with the terminals that could stand there.
    failure: tuple[int, set[str]] | None = None


def parse_line(line: Span, transformer: TreeTransformer) -> tuple[Any, Sequence[tree.Statement]]:
    """The line's header or None, and its simple statements."""
    pattern, kind_of = _lexer()
    tokens = list(pattern.finditer(line.source.text, line.start, line.end))
    kinds = tuple([kind_of(token[0], token.lastgroup) for token in tokens])
    steps, failure = _remembered_plan(kinds) if len(kinds) <= _LONGEST_REMEMBERED else _plan(kinds)
    values: list[Any] = [*tokens, None]
    for build, children in steps:
        values.append(build(transformer, children(values)))
    if failure:
        raise _unexpected(line, tokens, kinds, *failure)
    return values[-1]  # type: ignore[no-any-return]


@cache
def _lexer() -> tuple[re.Pattern[str], Callable[[str, str | None], str | None]]:
    """The pattern of all tokens, and the kind for a token's text and group. What is ignored has no kind."""
    tables = grammar.tables()
    unnamed = {*tables.literals.values(), *tables.ignored}
    # A keyword is first matched as a name.
    keywords = {terminal for text, terminal in tables.literals.items() if text.isidentifier()}
    # An empty group at the end names the kind, and lets `re` reject a choice by its first character.
    choices = [
        pattern if terminal in unnamed else f"(?:{pattern})(?P<{terminal}>)"
        for terminal, pattern in tables.patterns.items()
        if terminal not in keywords
    ]
    # Searching past a space is quicker than matching it.
    return re.compile(f"(?=[^ ])(?:{'|'.join(choices)}|.(?P<{STRAY}>))"), tables.literals.get


@cache
def _rules() -> list[grammar.Rule]:
    return list(map(grammar.Rule._make, grammar.tables().rules))


def _plan(kinds: tuple[str | None, ...]) -> _Plan:
    tables, rules, plan = grammar.tables(), _rules(), _Plan([])
    actions, states, absent = tables.actions, [tables.start], len(kinds)
    #: For each symbol on the stack, the positions of its values.
    stack: list[list[int]] = []
    for position, kind in enumerate([*kinds, END]):
        if kind is None:
            continue
        while (action := actions[states[-1]].get(kind)) is not None and action < 0:
            symbol, length, children, method, collapses = rules[~action]
            if not (collapses and length == 1 and len(stack[-1]) == len(children) == 1):
                values = _gather(stack[len(stack) - length :], children, absent)
                if method and not (collapses and len(values) == 1):
                    plan.steps.append((getattr(TreeTransformer, method), _picker(values)))
                    values = [absent + len(plan.steps)]
                stack[len(stack) - length :] = [values]
            del states[len(states) - length :]
            states.append(actions[states[-1]][symbol])
            if states[-1] == tables.end:
                return plan
        if action is None:
            break
        states.append(action)
        stack.append([position])
    return plan._replace(failure=(position, set(filter(str.isupper, actions[states[-1]]))))


_remembered_plan = lru_cache(maxsize=1024)(_plan)


def _gather(parts: list[list[int]], children: list[int | None], absent: int) -> list[int]:
    values: list[int] = []
    for child in children:
        more = [absent] if child is None else parts[child]
        # The first list is extended in place, which keeps a long repetition linear.
        if values:
            values += more
        else:
            values = more
    return values


def _picker(positions: list[int]) -> Callable[[list[Any]], Children]:
    # With one position, `itemgetter` would give the bare value.
    return itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(positions[0], positions[0] + 1))


def _unexpected(
    line: Span, tokens: list[Token], kinds: tuple[str | None, ...], position: int, expected: set[str]
) -> Unexpected:
    if position < len(tokens):
        return Unexpected(str(kinds[position]), Span(line.source, *tokens[position].span()), expected)
    end = max((token.end() for token, kind in zip(tokens, kinds, strict=True) if kind), default=line.start)
    return Unexpected(END, Span(line.source, end, end), expected)
