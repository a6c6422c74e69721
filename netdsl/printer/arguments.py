"""The compile-time arguments of an operator's call."""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple

from netdsl.evaluator.builtins import ON_NUMBERS
from netdsl.ir.graph import Graph, Init
from netdsl.ir.names import state_key
from netdsl.ir.nodes import OpCall, Operation
from netdsl.ir.walking import own_buffers, own_weights
from netdsl.operators.arguments import INFERRED, REQUIRED
from netdsl.operators.declaration import OWN_KEY
from netdsl.printer.lines import Hole, Part, joined, literal


class Argument(NamedTuple):
    #: Empty for a positional one.
    keyword: str
    parts: list[Part]


class Widths(Enum):
    """Which of the widths that can be inferred are written."""

    AS_GIVEN, OF_RESULTS, ALL = range(3)


def operator_arguments(operation: Operation, widths: Widths) -> list[Argument]:
    operator, values = operation.operator, dict(operation.arguments)
    for argument in operator.inferable:
        # The width of an input is keyword-only.
        is_of_input = argument not in operator.positional
        is_left_open = widths is Widths.AS_GIVEN and argument.name not in operation.given
        if is_left_open or (is_of_input and widths is not Widths.ALL):
            values.pop(argument.name, None)
    found = []
    for argument in operator.positional:
        name = argument.name
        # With no tensor before them, these would be numbers to add up.
        may_be_numbers = operator.name in ON_NUMBERS and isinstance(values.get(name), tuple)
        if name not in values or isinstance(operation.given.get(name), str) or may_be_numbers:
            break
        value = values.pop(name)
        items = value if argument.variadic and value else [value]
        found += [Argument("", [Hole(literal(item), name)]) for item in items]
    for name, value in values.items():
        default = operator.defaults[name]
        if operator.by_name[name].collects_keywords:
            found += [Argument(key, [Hole(literal(item), key)]) for key, item in value.items()]
        else:
            text = literal(default) if default not in (REQUIRED, INFERRED) else None
            found.append(Argument(name, [Hole(literal(value), name, text)]))
    return found


def subscript(items: Sequence[Any]) -> list[Part]:
    def parts(item: Any) -> list[Part]:
        if not isinstance(item, slice):
            return [literal(item) if item is None or item is ... else Hole(literal(item), "index")]
        start, stop, step = (
            [] if (bound := getattr(item, name)) is None else [Hole(literal(bound), name)]
            for name in ("start", "stop", "step")
        )
        return [*start, ":", *stop, ":", *step] if step else [*start, ":", *stop]

    return joined(list(map(parts, items)))


class Settings:
    """`init=`, `trainable=` and `tie=`, each on the layer that has the weight."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.frozen = graph, set(graph.frozen)

    def of(self, call: OpCall, prefixes: Sequence[str]) -> Iterator[Argument]:
        """`prefixes` are those of the blocks around it, the innermost first."""
        graph = self.graph
        keys = {key: state_key(call.path, key) for key in own_weights(call)}
        inits = [(key, _scheme(graph.inits[full])) for key, full in keys.items() if full in graph.inits]
        if inits:
            is_uniform = len(inits) == len(keys) > 1 and len({scheme for _, scheme in inits}) == 1
            entries = _dict([("*", inits[0][1])] if is_uniform else inits)
            yield _setting("init", inits[0][1] if OWN_KEY in keys else entries)
        state = [*keys, *own_buffers(call)]
        if frozen := [(key, "False") for key in state if state_key(call.path, key) in self.frozen]:
            yield _setting("trainable", "False" if len(frozen) == len(state) else _dict(frozen))
        ties = {}
        for key, full in keys.items():
            if owner := graph.ties.get(full):
                ties[key] = owner.removeprefix(next(each for each in prefixes if owner.startswith(each)))
        if list(ties) in (["weight"], [OWN_KEY]):
            yield _setting("tie", literal(next(iter(ties.values())).removesuffix(".weight")))
        elif ties:
            yield _setting("tie", _dict((key, literal(owner)) for key, owner in ties.items()))


def _setting(keyword: str, text: str) -> Argument:
    return Argument(keyword, [Hole(text, f"{keyword}_setting")])


def _dict(pairs: Iterable[tuple[str, str]]) -> str:
    return "{" + ", ".join(f"{literal(key)}: {text}" for key, text in pairs) + "}"


def _scheme(init: Init) -> str:
    keywords = dict(init.keywords)
    if init.function in ("zeros_", "ones_", "constant_"):
        return literal(keywords.get("val", int(init.function == "ones_")))
    name = init.function.rstrip("_").replace("trunc_", "truncated_")
    return f"{name}({', '.join(f'{key}={literal(value)}' for key, value in keywords.items())})"
