"""Parses a source line by line, nests the lines by indentation, and goes on after an error."""

from collections.abc import Sequence
from typing import NamedTuple

from netdsl import limits
from netdsl.diagnostics.diagnostic import Diagnostic, Refusal
from netdsl.diagnostics.source import Source, Span
from netdsl.syntax import lalr, tree
from netdsl.syntax.logical_lines import Line, logical_lines
from netdsl.syntax.tree_transformer import TreeTransformer

Header = tree.Def | tree.For | tree.Branch | tree.Broken
_ALLOWED_ANYWHERE = (tree.Evaluate, tree.Assign)


class Program(NamedTuple):
    source: Source
    body: tree.Body
    errors: list[Diagnostic]


class _Level(NamedTuple):
    indent: int
    body: tree.Body
    in_block: bool = False
    in_loop: bool = False


def parse(source: Source) -> Program:
    nesting = _Nesting(source)
    try:
        for line in logical_lines(source):
            nesting.add(line)
            if len(nesting.errors) >= limits.ERRORS:
                return Program(source, [tree.Broken(Span(source, 0, 0), [])], nesting.errors)
    except Refusal as limit:
        return Program(source, [tree.Broken(Span(source, 0, 0), [])], [limit.diagnostic])
    nesting.close_header()
    return Program(source, nesting.top, nesting.errors)


def _parse_line(line: Line, transformer: TreeTransformer) -> tuple[Header | None, Sequence[tree.Statement]]:
    failure = None
    if line.unclosed is None:
        try:
            return lalr.parse_line(line.span, transformer)
        except (lalr.Unexpected, Refusal) as error:
            failure = error
    from netdsl.syntax.mistakes import refusal_of

    raise refusal_of(line, failure)


def _parse_formatted(string: Span, transformer: TreeTransformer) -> tree.FormattedString:
    from netdsl.syntax.formatted_strings import parse_formatted

    return parse_formatted(string, transformer)


class _Nesting:
    def __init__(self, source: Source) -> None:
        self.transformer = TreeTransformer(source, _parse_formatted)
        self.top: tree.Body = []
        self.errors: list[Diagnostic] = []
        self.levels: list[_Level] = []
        #: The header whose indented body comes next.
        self.header: Header | None = None

    def add(self, line: Line) -> None:
        level = self._level_of(line)
        try:
            header, statements = _parse_line(line, self.transformer)
            for statement in statements:
                if not isinstance(statement, _ALLOWED_ANYWHERE):
                    _check_place(statement, _inside(level, header, 0) if header else level, self.top)
            if header is None:
                level.body.extend(statements)
                return
            _attach(header, level.body)
        except Refusal as refusal:
            self.errors.append(refusal.diagnostic)
            header, statements = tree.Broken(line.span, []), ()
            level.body.append(header)
        header.body.extend(statements)
        self.header = None if statements else header

    def close_header(self) -> None:
        if self.header is not None and not isinstance(self.header, tree.Broken):
            self._misplaced("this line needs an indented body under it", self.header.span, self.header.body)
        self.header = None

    def _level_of(self, line: Line) -> _Level:
        levels = self.levels
        if levels and self.header is None and line.indent == levels[-1].indent:
            return levels[-1]
        if not levels:
            # The first line sets the margin, so that a wholly indented text reads the same.
            levels.append(_Level(line.indent, self.top))
        if self.header is not None and line.indent > levels[-1].indent:
            if len(levels) > limits.INDENT_DEPTH:
                raise Refusal("E_LIMIT", f"statements nest more than {limits.INDENT_DEPTH} deep", line.span)
            levels.append(_inside(levels[-1], self.header, line.indent))
            self.header = None
        self.close_header()
        dedented = line.indent < levels[-1].indent
        while len(levels) > 1 and line.indent < levels[-1].indent:
            levels.pop()
        if line.indent != levels[-1].indent:
            problem = (
                "this indentation matches no line above" if dedented else "this line is indented too far"
            )
            self._misplaced(problem, line.span, levels[-1].body)
            # Lines at this indentation get a level of their own, so that only the first is reported.
            stray = levels[-1]._replace(indent=line.indent, in_block=True, in_loop=True)
            levels.insert(len(levels) if line.indent > levels[-1].indent else 0, stray)
            del levels[levels.index(stray) + 1 :]
        return levels[-1]

    def _misplaced(self, message: str, span: Span, body: tree.Body) -> None:
        self.errors.append(Diagnostic("E_SYNTAX", message, span))
        body.append(tree.Broken(Span(span.source, span.start, span.start), []))


def _inside(outer: _Level, header: Header, indent: int) -> _Level:
    in_block = outer.in_block or isinstance(header, tree.Def | tree.Broken)
    in_loop = isinstance(header, tree.For | tree.Broken) or (
        outer.in_loop and isinstance(header, tree.Branch)
    )
    return _Level(indent, header.body, in_block, in_loop)


def _attach(header: Header, body: tree.Body) -> None:
    if not isinstance(header, tree.Branch):
        body.append(header)
    elif header.word == "if":
        body.append(tree.If(header.span, [header]))
    elif body and isinstance(body[-1], tree.If) and body[-1].branches[-1].word != "else":
        body[-1].branches.append(header)
    elif body and isinstance(body[-1], tree.Broken):
        body.append(tree.Broken(header.span, header.body))
    else:
        raise Refusal("E_SYNTAX", f"this `{header.word}` follows no `if`", header.span)


def _check_place(statement: tree.Statement, level: _Level, top: tree.Body) -> None:
    if isinstance(statement, tree.Return) and not level.in_block:
        advice = "the network's result is the variable `out`, or else the current tensor"
        raise Refusal("E_SYNTAX", "`return` is outside a block", statement.span, advice)
    if isinstance(statement, tree.Jump) and statement.word != "pass" and not level.in_loop:
        raise Refusal("E_SYNTAX", f"`{statement.word}` is outside a loop", statement.span)
    if (
        isinstance(statement, tree.Declaration | tree.Param | tree.Import | tree.Extern)
        and level.body is not top
    ):
        raise Refusal("E_SYNTAX", "declarations and imports belong at the top level", statement.span)
