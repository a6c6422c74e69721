"""Builds tree nodes as the grammar's rules are reduced: one method for each rule or alias."""

import math
import re
import warnings
from _thread import allocate_lock
from collections.abc import Callable, Sequence
from typing import Any

from netdsl import limits
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.source import Source, Span
from netdsl.diagnostics.wording import respelling
from netdsl.syntax import tree

Token = re.Match[str]
Children = Sequence[Any]
#: Makes a NamedTuple in half the time of its constructor. It is used for the commonest nodes.
_new = tuple.__new__
_FILTERS_IN_USE = allocate_lock()
_CONSTANTS = {"True": True, "False": False, "None": None, "...": ...}
_DECLARATIONS = ("input", "output", "param", "dtype", "weights", "config")


class TreeTransformer:
    def __init__(
        self, source: Source, parse_formatted: "Callable[[Span, TreeTransformer], tree.FormattedString]"
    ) -> None:
        self.source, self._parse_formatted = source, parse_formatted

    def _span(self, token: Token) -> Span:
        return _new(Span, (self.source, token.start(), token.end()))

    def _name(self, token: Token) -> tree.Name:
        return self.name((token,))

    def _cover(self, children: Children) -> Span:
        present = list(filter(None, children))
        first, last = present[0], present[-1]
        start = first.start() if type(first) is re.Match else first.span.start
        end = last.end() if type(last) is re.Match else last.span.end
        return _new(Span, (self.source, start, end))

    def line(self, children: Children) -> Children:
        """The line's header or None, and its simple statements."""
        return (None, children[0]) if len(children) == 1 else (children[0], children[1] or ())

    def simple_statements(self, children: Children) -> Children:
        return children

    parameters = arguments = subscripts = clauses = simple_statements

    def def_header(self, children: Children) -> tree.Def:
        parameters = tuple(children[3] or ())
        _refuse_repeats([parameter.name for parameter in parameters], "parameter")
        return tree.Def(self._cover(children), self._name(children[1]), parameters, [])

    def parameter(self, children: Children) -> tree.Parameter:
        return tree.Parameter(self._name(children[0]), *children[1:])

    def for_header(self, children: Children) -> tree.For:
        return tree.For(self._cover(children), children[1], children[3], [])

    def branch_header(self, children: Children) -> tree.Branch:
        condition = children[1] if len(children) > 1 else None
        return tree.Branch(self._cover(children), children[0][0], condition, [])

    def declaration(self, children: Children) -> tree.Declaration:
        first, name, value = children
        word, span = first[0], self._cover(children)
        if word == "param":
            raise Refusal(
                "E_SYNTAX", "a param is given its default with `=`", span, "write `param width = 768`"
            )
        if word not in _DECLARATIONS or (word in ("dtype", "config") and name):
            raise self._not_a_declaration(first, span)
        return tree.Declaration(span, word, name and self._name(name), value)

    def optional_input(self, children: Children) -> tree.Declaration:
        declaration, default = self.declaration(children[:-1]), children[-1]
        if declaration.kind != "input" or not (type(default) is tree.Literal and default.value is None):
            message = "only an input has a default, and that is None"
            raise Refusal("E_SYNTAX", message, default.span, "write `input keep: bool[B, T] = None`")
        return declaration._replace(span=self._cover(children), is_optional=True)

    def definition(self, children: Children) -> tree.Param | tree.Declaration:
        first, name, value = children
        word, span = first[0], self._cover(children)
        if word == "param" and value:
            return tree.Param(span, self._name(name), value)
        if word == "output" and not value:
            return tree.Declaration(span, "output", self._name(name), None)
        if word == "param":
            advice = f"write `param {name[0]} = 1`"
            raise Refusal("E_SYNTAX", f"the param `{name[0]}` has no default", span, advice)
        raise self._not_a_declaration(first, span)

    def _not_a_declaration(self, word: Token, span: Span) -> Refusal:
        forms = (
            "declarations look like `input x: [B, 16]`, `output: [B, 10]`, `param n = 4` and `dtype: float16`"
        )
        fix = None if word[0] in _DECLARATIONS else respelling(self._span(word), _DECLARATIONS)
        return Refusal("E_SYNTAX", "this is neither a declaration nor a statement", span, fix or forms)

    def assignment(self, children: Children) -> tree.Assign:
        for target in children[:-1]:
            if type(target) is not tree.Name:
                _check_target(target)
        span = _new(Span, (self.source, children[0].span.start, children[-1].span.end))
        return _new(tree.Assign, (span, tuple(children[:-1]), children[-1], False))

    def augmented(self, children: Children) -> tree.Assign:
        target, sign, value = children[0], children[1][0], children[2]
        _check_target(target)
        if isinstance(target, tree.Sequence):
            raise Refusal("E_SYNTAX", f"`{sign}` changes one name or item, not several", target.span)
        span = self._cover(children)
        return tree.Assign(span, (target,), tree.Binary(span, target, sign[:-1], value), is_augmented=True)

    def expression_statement(self, children: Children) -> tree.Evaluate:
        return _new(tree.Evaluate, (children[0].span, children[0]))

    def import_statement(self, children: Children) -> tree.Import:
        span = self._span(children[0]).to(children[-1][1].span)
        file, settings = children[1]
        return tree.Import(span, file, tuple(children[3:]), settings)

    def network_import(self, children: Children) -> tree.Import:
        return tree.Import(self._cover(children), self._file(children[1]), (), (), self._name(children[2]))

    def file(self, children: Children) -> tuple[tree.Literal, tuple[tree.Keyword, ...]]:
        settings = tuple(children[1] or ())
        for setting in settings:
            if not isinstance(setting, tree.Keyword) or setting.key.name == "**":
                raise Refusal("E_SYNTAX", "a file's params are set by name", setting.span, "write `width=64`")
        _refuse_repeats([setting.key for setting in settings], "argument")
        return self._file(children[0]), settings

    def extern(self, children: Children) -> tree.Extern:
        word, name, parameters, results = children
        span = self._span(word).to(results.span)
        if word[0] != "extern":
            raise self._not_a_declaration(word, span)
        _refuse_repeats([parameter.name for parameter in parameters or ()], "parameter")
        is_several = isinstance(results, tree.Sequence) and not results.is_list and results.items
        return tree.Extern(
            span, self._name(name), tuple(parameters or ()), results.items if is_several else (results,)
        )

    def _file(self, token: Token) -> tree.Literal:
        if isinstance(file := self.string((token,)), tree.Literal):
            return file
        raise Refusal("E_SYNTAX", "the name of an imported file is a plain string", file.span)

    def imported(self, children: Children) -> tuple[tree.Name, tree.Name]:
        return self._name(children[0]), self._name(children[1] or children[0])

    def return_statement(self, children: Children) -> tree.Return:
        return tree.Return(self._cover(children), children[1])

    def assert_statement(self, children: Children) -> tree.Assert:
        return tree.Assert(self._cover(children), *children[1:])

    def jump(self, children: Children) -> tree.Jump:
        return tree.Jump(self._span(children[0]), children[0][0])

    def bare_tuple(self, children: Children) -> tree.Sequence:
        return tree.Sequence(self._cover(children), tuple(children), is_list=False)

    def conditional(self, children: Children) -> tree.Conditional:
        return tree.Conditional(self._cover(children), *children)

    def logical(self, children: Children) -> tree.Logical:
        left, word, right = children
        return tree.Logical(left.span.to(right.span), left, word[0], right)

    def binary(self, children: Children) -> tree.Binary:
        left, sign, right = children
        return tree.Binary(left.span.to(right.span), left, sign[0], right)

    def unary(self, children: Children) -> tree.Unary:
        return tree.Unary(self._cover(children), children[0][0], children[1])

    def comparison(self, children: Children) -> tree.Comparison:
        return tree.Comparison(self._cover(children), tuple(children[::2]), tuple(children[1::2]))

    def comparator(self, children: Children) -> str:
        return " ".join([token[0] for token in children])

    def name(self, children: Children) -> tree.Name:
        token = children[0]
        return _new(tree.Name, (_new(Span, (self.source, token.start(), token.end())), token[0]))

    def number(self, children: Children) -> tree.Literal:
        text, span = children[0][0], self._span(children[0])
        if len(text) < 20 and text.isdigit() and text[0] != "0":
            return _new(tree.Literal, (span, int(text)))
        value: float = math.inf
        if len(text) <= 2 * limits.INTEGER_BITS:
            try:
                is_int = text.replace("_", "").isdigit() or text.lower().startswith(("0x", "0o", "0b"))
                value = int(text, 0) if is_int else float(text)
            except ValueError:
                raise Refusal("E_SYNTAX", f"`{span.brief}` is not a number", span) from None
        if isinstance(value, int) and value.bit_length() > limits.INTEGER_BITS:
            raise Refusal("E_LIMIT", f"this number is too large: ints have {limits.INTEGER_BITS} bits", span)
        if value == math.inf:
            raise Refusal("E_LIMIT", "this number is too large", span)
        return tree.Literal(span, value)

    def string(self, children: Children) -> tree.Literal | tree.FormattedString:
        text, span = children[0][0], self._span(children[0])
        try:
            if text[0] in "fF":
                return self._parse_formatted(span, self)
            return _new(tree.Literal, (span, unquoted(text)))
        except (SyntaxError, ValueError):
            raise Refusal("E_SYNTAX", "this string holds an invalid escape or character", span) from None

    def constant(self, children: Children) -> tree.Literal:
        return tree.Literal(self._span(children[0]), _CONSTANTS[children[0][0]])

    def call(self, children: Children) -> tree.Call:
        callee, arguments, closing = children
        positional: list[tree.Expression] = []
        keywords: list[tree.Keyword] = []
        for argument in arguments or ():
            if isinstance(argument, tree.Keyword):
                keywords.append(argument)
            elif keywords:
                raise Refusal("E_SYNTAX", "a positional argument follows a keyword argument", argument.span)
            else:
                positional.append(argument)
        if len(keywords) > 1 and len({keyword.key.name for keyword in keywords}) < len(keywords):
            _refuse_repeats([keyword.key for keyword in keywords if keyword.key.name != "**"], "argument")
        span = _new(Span, (self.source, callee.span.start, closing.end()))
        return _new(tree.Call, (span, callee, tuple(positional), tuple(keywords)))

    def keyword(self, children: Children) -> tree.Keyword:
        key = self.name(children)
        span = _new(Span, (self.source, key.span.start, children[1].span.end))
        return _new(tree.Keyword, (span, key, children[1]))

    def starred(self, children: Children) -> tree.Starred:
        return tree.Starred(self._cover(children), children[1])

    def index(self, children: Children) -> tree.Index:
        return tree.Index(self._cover(children), children[0], tuple(children[1] or ()))

    def slice(self, children: Children) -> tree.Slice:
        return tree.Slice(self._cover(children), (children[0], children[2], children[3]))

    def attribute(self, children: Children) -> tree.Attribute:
        return tree.Attribute(self._cover(children), children[0], self._name(children[1]))

    def group(self, children: Children) -> tree.Group:
        return tree.Group(self._cover(children), children[1])

    def sequence(self, children: Children) -> tree.Sequence:
        return tree.Sequence(
            self._cover(children), tuple(filter(None, children[1:-1])), children[0][0] == "["
        )

    def dictionary(self, children: Children) -> tree.Dictionary:
        return tree.Dictionary(self._cover(children), tuple(filter(None, children[1:-1])))

    def comprehension(self, children: Children) -> tree.Comprehension:
        opening, item, clauses, _ = children
        key, value = item if opening[0] == "{" else (None, item)
        return tree.Comprehension(self._cover(children), key, value, tuple(clauses))

    def generator(self, children: Children) -> list[tree.Comprehension]:
        value, clauses = children
        return [tree.Comprehension(value.span.to(clauses[-1].span), None, value, tuple(clauses))]

    def for_clause(self, children: Children) -> tree.Clause:
        return tree.Clause(self._cover(children), children[1], children[3])

    def if_clause(self, children: Children) -> tree.Clause:
        return tree.Clause(self._cover(children), None, children[1])

    def pair(self, children: Children) -> tuple[Any, ...]:
        return tuple(children)


def unquoted(text: str) -> str:
    inner = text[3:-3] if text.startswith(('"""', "'''")) else text[1:-1]
    if "\\" not in inner and inner.replace("\n", "").isprintable():
        return inner
    from ast import literal_eval

    # Python warns of an unknown escape. The filters of warnings are shared between threads.
    with _FILTERS_IN_USE, warnings.catch_warnings(action="ignore"):
        return str(literal_eval(text))


def _check_target(target: tree.Expression) -> None:
    if isinstance(target, tree.Sequence):
        for item in target.items:
            _check_target(item)
    elif not isinstance(target, tree.Name | tree.Index):
        raise Refusal("E_SYNTAX", "only a name or an item of a list or dict can be assigned to", target.span)


def _refuse_repeats(names: list[tree.Name], what: str) -> None:
    seen = set()
    for name in names:
        if name.name in seen:
            code = "E_ARGUMENT" if what == "argument" else "E_NAME"
            raise Refusal(code, f"the {what} `{name.name}` appears twice", name.span)
        seen.add(name.name)
