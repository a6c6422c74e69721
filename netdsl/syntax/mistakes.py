"""Words a parse failure for the person who wrote the line."""

import re

from netdsl.diagnostics.diagnostic import Edit, Fix, Refusal
from netdsl.diagnostics.source import Span
from netdsl.syntax.lalr import END, STRAY, Unexpected
from netdsl.syntax.logical_lines import Line

# Python that a .net file does not have, by the pattern of the line.
_PYTHON_ONLY = {
    r"while\s": ("there is no `while` loop", "use `for _ in range(n):`"),
    r"class\s": ("there are no classes", "write a block: `def name(x, width):`"),
    r"(import|from)\s+\w": (
        "only other .net files can be imported",
        'operators need no import; for blocks, write `from "blocks.net" import name`',
    ),
    r"(with|try|except|finally|raise|global|nonlocal|del|yield|async)\b[^=(]*$": (
        "this Python statement is not part of the language",
        None,
    ),
    r".*\blambda\b[^=]*:": ("there is no `lambda`", "write a block: `def name(x):`"),
    r"extern\s+\w+\s*\((?!.*->)": ("an extern declares its results", "add `-> [B, 16]`"),
    r"def\s.*\)\s*->": ("a block's result has no annotation", None),
}
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def refusal_of(line: Line, failure: Unexpected | Refusal | None) -> Refusal:
    """The error for a line that did not parse. With no `failure`, it has a bracket that is never closed."""
    if failure is None:
        return _unclosed_bracket(line)
    return _python_only(line.span) or (
        failure if isinstance(failure, Refusal) else _unexpected(failure, line.span)
    )


def _python_only(line: Span) -> Refusal | None:
    code = line.source.text[line.start : min(line.end, line.start + 300)].partition("#")[0]
    for pattern, (message, advice) in _PYTHON_ONLY.items():
        if re.match(pattern, code):
            return Refusal("E_SYNTAX", message, line, advice)
    return None


def _unclosed_bracket(line: Line) -> Refusal:
    assert line.unclosed is not None
    bracket = Span(line.span.source, line.unclosed, line.unclosed + 1)
    message = f"this `{bracket.text}` is never closed"
    if re.search(r"""["']""", re.sub(r""""[^"\n]*"|'[^'\n]*'|#.*""", "", line.span.text)):
        return Refusal("E_SYNTAX", message, bracket, "a string on this line is not closed either")
    end = line.span.start + len(re.sub(r"""\s*#[^"'\n]*\Z""", "", line.span.text[:2000]).rstrip().rstrip(":"))
    closer = _CLOSERS[bracket.text]
    return Refusal("E_SYNTAX", message, bracket, _insertion(f"add `{closer}`", bracket, end, closer))


def _unexpected(error: Unexpected, line: Span) -> Refusal:
    span, expected, start = error.span, error.expected, error.span.start
    if error.kind == STRAY:
        if span.text in "\"'":
            return Refusal("E_SYNTAX", "this string is never closed", span)
        advice = "use plain quotes" if span.text in "\u201c\u201d\u2018\u2019" else None
        return Refusal("E_SYNTAX", f"unexpected character `{span.text}`", span, advice)
    is_header = re.match(r"(def|for|if|elif|else)\b", line.text) is not None
    if error.kind == END:
        if is_header and "COLON" in expected:
            return Refusal(
                "E_SYNTAX", "this line must end with `:`", span, _insertion("add `:`", line, start, ":")
            )
        return Refusal("E_SYNTAX", "the line ends too early", span, label=_wanted(expected))
    fix = None
    if error.kind in ("NAME", "NUMBER", "STRING") and "COMMA" in expected and _in_brackets(line, start):
        end = line.start + len(line.source.text[line.start : start].rstrip())
        fix = _insertion("add the missing comma", line, end, ",")
    elif span.text == "=" and is_header:
        fix = Fix("compare with `==`", (Edit(span, "=="),))
    return Refusal("E_SYNTAX", f"unexpected `{span.brief}`", span, fix, label=_wanted(expected))


def _in_brackets(line: Span, offset: int) -> bool:
    before = line.source.text[line.start : offset]
    return sum(before.count(opener) - before.count(closer) for opener, closer in _CLOSERS.items()) > 0


def _wanted(expected: set[str]) -> str:
    if "NUMBER" in expected:
        return "expected a value"
    few = {"NAME": "a name", "STRING": "a file name in quotes", "IMPORT": "`import`", "IN": "`in`"}
    few |= {"LPAR": "`(`", "RPAR": "`)`", "COMMA": "`,`", "COLON": "`:`"}
    words = [word for terminal, word in few.items() if terminal in expected]
    return f"expected {' or '.join(words)}" if words and len(expected) <= 4 else ""


def _insertion(advice: str, near: Span, offset: int, text: str) -> Fix:
    return Fix(advice, (Edit(Span(near.source, offset, offset), text),))
