"""`param` declarations, and the values that callers set for them."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from netdsl import limits
from netdsl.builder.failures import POISON, argument_error
from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Label, Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing, nearest
from netdsl.evaluator.options import Typed
from netdsl.evaluator.statements import Interpreter
from netdsl.syntax import tree
from netdsl.syntax.parser import Program

_KINDS = {bool: "True or False", int: "a number", float: "a number", str: "a string", dict: "a dict"}
_KINDS |= {list: "a list", tuple: "a list"}


class Params:
    def __init__(self, interpreter: Interpreter, program: Program, overrides: Mapping[str, Any]) -> None:
        self.interpreter, self.program, self.overrides = interpreter, program, overrides
        #: The first declaration of each, in order.
        self.nodes: dict[str, tree.Param] = {}
        for node in program.body:
            if type(node) is tree.Param:
                self.nodes.setdefault(node.name.name, node)
        self.values: dict[str, Any] = {}
        self.reporter = interpreter.state.reporter

    def define(self, node: tree.Param) -> None:
        name, first = node.name.name, self.nodes[node.name.name]
        if first is not node:
            related = (Label(first.span, "first here"),)
            raise Refusal("E_NAME", f"the param `{name}` is declared twice", node.name.span, related=related)
        if name in self.values:
            return
        self.values[name] = POISON
        value = self.interpreter.evaluate(node.default)
        if name in self.overrides and value is not POISON:
            try:
                value = self._override(node, value)
            except Refusal as error:
                value = self.reporter.fail(error)
        self.values[name] = _copy(value, {})
        self.interpreter.expressions.environment.assign(name, value)

    def define_those_in(self, expression: "tree.Expression | None") -> None:
        """A shape may use a param that is declared below it. Those before that param come along."""
        if len(self.values) == len(self.nodes):
            return
        mentioned = tree.names_in(expression)
        wanted = {name for name in mentioned if name in self.nodes and name not in self.values}
        for name, node in self.nodes.items():
            if not wanted:
                return
            wanted.discard(name)
            self.define(node)

    def _override(self, node: tree.Param, default: Any) -> Any:
        value = self.overrides[node.name.name]
        if isinstance(value, Typed):
            value = _read(str(value), default)
        kind = _KINDS.get(type(default))
        if kind == "a list" and type(value) in (int, float):
            value = [value]
        if not is_plain(value) or (kind and value is not None and _KINDS.get(type(value)) != kind):
            message = f"the param `{node.name.name}` takes {kind or 'a plain value'}, not {describe(value)}"
            raise argument_error(message, node.span, self._accepted())
        return _copy(value, {})

    def _accepted(self) -> str:
        words = [f"{name}={node.default.span.brief}" for name, node in self.nodes.items()]
        return f"the params are {listing(words, most=30)}" if words else "it declares no `param`"

    def check_overrides(self) -> None:
        for name in self.overrides:
            if name not in self.nodes and name not in self.interpreter.expressions.maybe_defined:
                match = nearest(str(name), self.nodes)
                span = Span(self.program.source, 0, 0)
                message = f"the program has no param `{name}` to set"
                advice = match and f"did you mean `{match}`?"
                self.reporter.fail(Refusal("E_NAME", message, span, advice, self._accepted()))


def _read(text: str, default: Any) -> Any:
    if not isinstance(default, str):
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if text.isascii() and text.isdigit() and text[0] != "0" and len(text) < 20:
            return int(text)
    import ast  # It is slow to import.

    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text
    return text if isinstance(default, str) and not isinstance(value, str) else value


def is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(is_plain, [*value, *value.values()] if type(value) is dict else value))
    if type(value) in (int, float):
        return value.bit_length() <= limits.INTEGER_BITS if type(value) is int else math.isfinite(value)
    return value is None or type(value) in (bool, str)


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """The program may change its lists. The caller's, and the record of its params, must stay as they are."""
    if type(value) not in (list, tuple, dict):
        return value
    if id(value) not in copies:
        if type(value) is dict:
            copies[id(value)] = {key: _copy(item, copies) for key, item in value.items()}
        else:
            copies[id(value)] = type(value)(_copy(item, copies) for item in value)
    return copies[id(value)]
