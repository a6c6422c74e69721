"""Matches the values of a call with an operator's ports and arguments."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from netdsl.builder.drafts import Tensor
from netdsl.builder.quoting import describe
from netdsl.builder.requests import Request
from netdsl.builder.spelling import keyword_fixes
from netdsl.builder.state import State
from netdsl.diagnostics.diagnostic import Diagnostic, Edit, Fix, Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import count, nearest
from netdsl.operators.arguments import INFERRED, REQUIRED, Argument
from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import Port
from netdsl.operators.pattern import PortPattern
from netdsl.operators.validation import SETTINGS
from netdsl.shapes.dims import Poly

_NEUTRAL_DEFAULTS = (None, 0, 1, "none")


class Binding:
    """`inputs` stand for the call's tensors. Every mistake goes to `errors`, as they are independent.

    `like` is the binding of an earlier call that differed only in its ints and in its tensors' sizes.
    """

    def __init__(
        self, state: State, operator: Operator, request: Request, inputs: list[Port], like: "Binding | None"
    ) -> None:
        self.state, self.operator, self.request, self.inputs = state, operator, request, inputs
        self.errors: list[Diagnostic] = []
        if like is None or not self._follow(like):
            self._bind()

    def _bind(self) -> None:
        operator, request, inputs = self.operator, self.request, iter(self.inputs)
        self.values: dict[str, Any] = {}
        self.given: dict[str, int | str] = {}
        self.ports = [""] * len(self.inputs)
        #: The arguments that were given one int, with its place.
        self.numbers: list[tuple[Argument, int | str]] = []
        first = -len(request.positional)
        positional = {
            place: self._plain(value, inputs) for place, value in enumerate(request.positional, first)
        }
        keywords = {keyword: self._plain(value, inputs) for keyword, value in request.keywords.items()}
        for port in operator.declared.inputs:
            self._bind_port(port, positional, keywords)
        if not self.errors:
            self._bind_positional(positional)
        for argument in operator.arguments:
            if argument.collects_keywords:
                keys = [key for key in keywords if not self._argument(key) or key == argument.name]
                others = {key: keywords.pop(key) for key in keys}
                self._set(argument, others, next(iter(others), argument.name))
        for keyword, value in keywords.items():
            self._bind_keyword(keyword, value)
        self._fill_defaults()

    def _follow(self, like: "Binding") -> bool:
        """Puts the tensors and ints where the earlier call had its own. False if an int does not fit."""
        values = like.values.copy()
        self.values, self.given, self.ports, self.numbers = values, like.given, like.ports, like.numbers
        for port in self.operator.declared.inputs:
            if taken := values[port.name]:
                inputs = self.inputs
                values[port.name] = (
                    tuple([inputs[one.slot] for one in taken]) if port.variadic else inputs[taken.slot]
                )
        _, positional, keywords = self.request
        for argument, place in like.numbers:
            value = keywords[place] if isinstance(place, str) else positional[place]
            if type(value) is not int or not argument.accepts(value):
                return False
            values[argument.name] = argument.normalize(value)
        return not (like.conditional and any(map(self._has_no_effect, like.conditional)))

    @cached_property
    def conditional(self) -> list[Argument]:
        """The given arguments that have an effect only with some others."""
        return [argument for name in self.given if (argument := self.operator.by_name[name]).needs]

    def _plain(self, value: Any, inputs: Iterator[Port]) -> Any:
        """The value as an operator sees it."""
        if type(value) is Tensor:
            return next(inputs)
        if type(value) in (tuple, list):
            return type(value)([self._plain(item, inputs) for item in value])
        if isinstance(value, slice):
            return slice(*self._plain((value.start, value.stop, value.step), inputs))
        return self.state.solver.resolve(value) if isinstance(value, Poly) else value

    def _refuse(self, message: str, span: Span | None, *fixes: Fix | str | None) -> None:
        self.errors.append(Refusal("E_ARGUMENT", message, span or self.request.site.span, *fixes).diagnostic)

    @property
    def _usage(self) -> str:
        return f"it is `{self.operator.signature(8)}`"

    def _argument(self, keyword: str) -> Argument | None:
        operator = self.operator
        return operator.by_name.get(keyword) or next(
            (a for a in operator.arguments if a.alias == keyword), None
        )

    def _bind_port(self, port: PortPattern, positional: dict[int, Any], keywords: dict[str, Any]) -> None:
        """`positional` holds the values that are still free, by their place counted from the end."""
        value: Any = None
        if self._bind_number_for(port, positional, keywords):
            self.values[port.name] = None
            return
        if port.name in keywords:
            value = keywords.pop(port.name)
        elif port.variadic:
            # Wherever they stand: torch's `einsum` has its tensors last, and einops' has them first.
            value = []
            for place, item in list(positional.items()):
                if isinstance(item, Port):
                    value.append(positional.pop(place))
                elif _holds_port(item):
                    value += positional.pop(place)
        elif not port.optional:
            # Arguments may stand between the tensors, as in `gather(x, 1, index)`.
            places = [place for place, item in positional.items() if isinstance(item, Port)]
            if places and (self.values or places[0] == min(positional)):
                value = positional.pop(places[0])
        tensors = tuple(value) if port.variadic and type(value) in (tuple, list) else (value,)
        if set(map(type, tensors)) == {Port}:
            for index, tensor in enumerate(tensors):
                self.ports[tensor.slot] = f"{port.name}[{index}]" if port.variadic else port.name
            value = tensors if port.variadic else value
        elif value is not None and tensors:
            message = f"`{port.name}` takes a tensor, not {describe(value)}"
            self._refuse(message, self.request.site.argument(port.name))
        elif not port.optional and not self.errors:
            message = f"`{self.operator.name}` is missing its input `{port.name}`"
            self._refuse(message, None, f"a join names all its inputs: `{self.operator.signature(8)}`")
        self.values[port.name] = value

    def _bind_number_for(
        self, port: PortPattern, positional: dict[int, Any], keywords: dict[str, Any]
    ) -> bool:
        """An argument whose alias is the name of a port takes a number in place of that tensor."""
        argument = self._argument(port.name)
        if argument is None:
            return False
        if port.name not in keywords and keywords.get(argument.name) is not None:
            return True
        given: dict[Any, Any] = keywords if port.name in keywords else positional
        place = port.name if port.name in keywords else min(positional, default=0)
        if given.get(place) is None or isinstance(given[place], Port):
            return False
        self._set(argument, given.pop(place), place)
        return True

    def _bind_positional(self, positional: dict[int, Any]) -> None:
        operator = self.operator
        for argument in operator.positional:
            if not positional:
                return
            place = min(positional)
            if argument.variadic and len(positional) > 1:
                self._set(argument, tuple(positional.values()), place)
                return
            self._set(argument, positional.pop(place), place)
        if positional:
            place, most = min(positional), len(operator.positional)
            takes = f"at most {count(most, 'positional argument')}" if most else "no positional arguments"
            extra = "a further tensor" if isinstance(positional[place], Port) else describe(positional[place])
            message = f"`{operator.name}` takes {takes}, so {extra} has no place"
            has_input_width = any(a.default is INFERRED for a in operator.arguments[most:])
            advice = "the input's width is inferred, so leave it out" if has_input_width else None
            self._refuse(message, self.request.site.argument(place), advice, self._usage)

    def _bind_keyword(self, keyword: str, value: Any) -> None:
        operator, argument = self.operator, self._argument(keyword)
        written = self.request.site.keyword(keyword)
        if argument is None:
            known = [*operator.by_name, *(port.name for port in operator.declared.inputs), *SETTINGS]
            free = [name for name in known if name not in self.request.keywords]
            fixes = keyword_fixes(self.request.site, written.key, value, free) if written else []
            message = f"`{operator.name}` has no argument `{keyword}`"
            self._refuse(message, written and written.key, *(fixes or [Fix(self._usage)]))
        elif argument.name in self.given:
            self._refuse(f"`{argument.name}` is given twice", written and written.whole, self._usage)
        else:
            self._set(argument, value, keyword)

    def _set(self, argument: Argument, value: Any, place: int | str) -> None:
        if value is None and (argument.default in (None, INFERRED) or self.state.reporter.composite):
            return
        self.given[argument.name] = place
        if type(value) is int:
            self.numbers.append((argument, place))
        if not argument.symbolic:
            value = self._known(value, argument, place)
        if not _holds_port(value) and argument.accepts(value):
            self.values[argument.name] = argument.normalize(value)
            return
        span = self.request.site.argument(place)
        kind = {"int": "an int", "ints": "ints", "int or tuple of ints": "an int or a tuple of ints"}
        wanted = f"{kind.get(argument.type, f'a {argument.type}')} {argument.constraints}".strip()
        wanted = argument.constraints if argument.type == "string" and argument.constraints else wanted
        message = f"`{argument.name}` must be {wanted}, not {describe(value)}"
        self._refuse(message, span, _value_fix(argument, value, span))

    def _known(self, value: Any, argument: Argument, place: int | str) -> Any:
        if isinstance(value, Poly):
            return self.state.known(value, self.request.site.argument(place), f"`{argument.name}`")
        if type(value) in (tuple, list):
            return type(value)([self._known(item, argument, place) for item in value])
        return value

    def _fill_defaults(self) -> None:
        operator = self.operator
        for name, default in operator.defaults.items():
            if self.values.setdefault(name, default) is REQUIRED and not self.errors:
                message = f"`{operator.name}` is missing its argument `{name}`"
                self._refuse(message, None, self._usage)
        if self.errors:
            return
        for name in self.given:
            argument = operator.by_name[name]
            if argument.needs and self._has_no_effect(argument):
                edits = self.request.site.set_arguments(self.given, {name: None})
                message = f"`{name}` has no effect without {argument.needs.text}"
                written = self.request.site.keyword(name)
                fix = Fix(f"remove `{name}`, or pass {argument.needs.text}", edits)
                self._refuse(message, written and written.whole, fix)

    def _has_no_effect(self, argument: Argument) -> bool:
        assert argument.needs is not None
        is_default = self.values[argument.name] == argument.default
        if is_default and (argument.default in _NEUTRAL_DEFAULTS or self.state.reporter.composite):
            return False
        return not argument.needs.holds(self.operator.record(**self.values))


def _holds_port(value: Any) -> bool:
    return isinstance(value, Port) or (type(value) in (tuple, list) and any(map(_holds_port, value)))


def _value_fix(argument: Argument, value: Any, span: Span) -> Fix | str | None:
    if isinstance(value, str) and (match := nearest(value, argument.words)):
        return Fix(f'did you mean "{match}"?', (Edit(span, f'"{match}"'),) if span.text[0] in "\"'" else ())
    if isinstance(value, float) and argument.type.startswith("int"):
        return "divide with `//`, or convert with `int(...)` or `round(...)`"
    return None
