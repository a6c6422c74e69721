"""Writes the compile-time arguments of a line, and puts them together with its tensors."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from netdsl.evaluator.builtins import ON_NUMBERS
from netdsl.ir.names import identifier
from netdsl.operators.arguments import INFERRED, REQUIRED, TENSOR_INDEX, Argument, IntKind
from netdsl.operators.declaration import Operator
from netdsl.operators.lowering import ATOM, SIGN, precedences
from netdsl.operators.validation import SETTINGS
from netdsl.printer.columns import Column, Scope, Use, Variable, exact, is_constant
from netdsl.printer.literals import Code, atom, literal
from netdsl.printer.merging import Line, Run
from netdsl.printer.outline import INSTANCE, Body
from netdsl.printer.params import NUMBER, SIZE, WIDTH
from netdsl.shapes.dims import Poly

_HINTS = {
    "out_channels": "channels",
    "out_features": "features",
    "kernel_size": "kernel",
    "p": "rate",
    "drop_prob": "drop_rate",
    "shape": "size",
    "operand": "amount",
    "rope_short_factor": "rope_factors",
}
_AXIS_HINTS = {"H": "rows", "W": "columns", "T": "length"}
_NUMBERS = re.compile(r"(0|[1-9][0-9]{0,8})")


@dataclass
class Definition:
    """What the callers of a `def` need to know."""

    variable: str
    #: The number of the run of each of its bodies.
    runs: dict[Body, int]
    #: The names of its tensors by their keys. Those that some calls leave out come last.
    required: dict[str, str]
    optional: dict[str, str]
    values: list[Variable] = field(default_factory=list)

    def default_of(self, variable: Variable) -> Any:
        default = variable.use.default
        if default is not REQUIRED and exact(default) in map(exact, variable.column.values()):
            return default
        return REQUIRED if len(variable.column) == len(self.runs) else None


class Written(NamedTuple):
    """A line's call without its tensors."""

    callee: str
    positional: list[str]
    keywords: list[str]

    @property
    def length(self) -> int:
        return len(self.callee) + sum(len(each) + 2 for each in (*self.positional, *self.keywords))


def name_hint(label: str | None) -> str:
    """The last word of a layer's name."""
    words = [part for part in (label or "").split(".") if not part.isdigit()]
    return identifier(words[-1], "") if words else ""


def operator_call(line: Line, scope: Scope, callee: str) -> Written:
    operator, positional, keywords = line.first.target, list[str](), list[str]()
    assert isinstance(operator, Operator)
    if "subscript" in line.first.values:
        return Written(callee, list(_subscript(_column(line, "subscript"), scope)), [])
    # A number may stand in the place of a tensor, as in `where(mask, x, 0.0)`.
    takes_position, ports = True, [port.name for port in operator.declared.inputs]
    for name, argument in operator.by_name.items():
        default = REQUIRED if argument.default is INFERRED else argument.default
        column = _column(line, name, default)
        is_open = all(name in step.inferred or name not in step.values for step in line.steps.values())
        is_default = is_constant(column) and exact(next(iter(column.values()))) == exact(default)
        if is_open or is_default:
            takes_position = False
            continue
        use = _use(operator, argument, line)
        sample = next(iter(column.values()))
        if argument.collects_keywords:
            for key in sample:
                sizes = {run: each[key] for run, each in column.items()}
                keywords.append(f"{key}={scope.expression(sizes, Use(SIZE, (key,)))}")
            continue
        # With no tensor before them, the arguments of `sum` or `pow` would be numbers to work on.
        is_clear = operator.name not in ON_NUMBERS and (
            default is REQUIRED or type(sample) not in (str, bool)
        )
        is_clear = is_clear and (default is REQUIRED or argument.variadic or bool(operator.implicit_port))
        takes_position = takes_position and argument in operator.positional and is_clear
        if takes_position and argument.variadic and all(column.values()):
            positional += _items(column, scope, use) or [f"*{atom(scope.expression(column, use))}"]
        elif takes_position or operator.notation or argument.alias in ports:
            positional.append(_value(column, scope, use))
        else:
            keywords.append(f"{name}={_value(column, scope, use)}")
    return Written(callee, positional, keywords)


def block_call(line: Line, scope: Scope, definition: Definition) -> Written:
    positional, keywords, takes_position = [], [], bool(definition.required)
    for variable in () if line.first.is_sharing else definition.values:
        bodies = {run: step.target for run, step in line.steps.items() if isinstance(step.target, Body)}
        keys = {run: (definition.runs[body],) for run, body in bodies.items()}
        column = {run: variable.column[key] for run, key in keys.items() if key in variable.column}
        default = definition.default_of(variable)
        if default is not REQUIRED and all(exact(value) == exact(default) for value in column.values()):
            continue
        layer = name_hint(line.first.label)
        text = scope.expression(
            column, variable.use._replace(hints=(variable.text, f"{layer}_{variable.text}"))
        )
        # A conditional expression is hard to place without its keyword.
        takes_position = takes_position and (" if " not in text or default is not REQUIRED)
        if default is REQUIRED and takes_position:
            positional.append(text)
        else:
            keywords.append(f"{variable.text}={text}")
    return Written(definition.variable, positional, keywords)


def settings(line: Line, scope: Scope) -> Iterator[str]:
    for name in SETTINGS:
        column = _column(line, name, None)
        if any(value is not None for value in column.values()):
            use = Use(name, (f"{name}_setting",), None)
            is_text = all(type(value) is str for value in column.values())
            yield f"{name}={text_of(column, scope, use) if is_text else scope.expression(column, use)}"


def text_of(column: Mapping[Run, str], scope: Scope, use: Use, is_whole: bool = False) -> str:
    """An f-string, if the texts differ only in their numbers. A name that `is_whole` must be one."""
    pieces = {run: _NUMBERS.split(text) for run, text in column.items()}
    if len({tuple(each[::2]) for each in pieces.values()}) > 1:
        text = scope.expression(column, use)
        return f"str({text})" if is_whole else text
    text = ""
    for at, piece in enumerate(next(iter(pieces.values()))):
        if at % 2 and not is_constant(numbers := {run: int(each[at]) for run, each in pieces.items()}):
            text += f"{{{scope.expression(numbers, Use(NUMBER, ('number',)))}}}"
        else:
            text += literal(piece)[1:-1]
    return f'f"{text}"' if is_whole or not is_constant(column) else f'"{text}"'


def _column(line: Line, name: str, default: Any = REQUIRED) -> Column:
    return {run: step.values.get(name, default) for run, step in line.steps.items()}


def _use(operator: Operator, argument: Argument, line: Line) -> Use:
    name = role = argument.name
    if name in ("out_channels", "out_features", "in_channels", "in_features") or argument.default is INFERRED:
        role = SIZE if argument.variadic or name == "size" else WIDTH
    elif isinstance(argument, IntKind) and argument.symbolic and argument.variadic:
        role = SIZE
    elif name == "dropout" and "heads" not in operator.by_name:
        role = "p"
    hint = _HINTS.get(name, name)
    layer = name_hint(line.first.label) or identifier(operator.name)
    default = REQUIRED if argument.default is INFERRED else argument.default
    return Use(role, (hint, f"{layer}_{hint}"), default)


def _items(column: Column, scope: Scope, use: Use) -> list[str]:
    """An expression for each item, if the tuples have one length."""
    if not all(type(value) is tuple for value in column.values()) or len(set(map(len, column.values()))) > 1:
        return []
    columns = [dict(zip(column, items, strict=True)) for items in zip(*column.values(), strict=True)]
    uses = [Use(use.role, (*_axis_hint(each), *use.hints)) for each in columns]
    return list(map(scope.expression, columns, uses))


def _axis_hint(column: Column) -> list[str]:
    symbols = {name for value in column.values() if isinstance(value, Poly) for name in value.symbols}
    return [_AXIS_HINTS[name] for name in symbols if name in _AXIS_HINTS and len(symbols) == 1]


def _value(column: Column, scope: Scope, use: Use) -> str:
    if not is_constant(column) and (items := _items(column, scope, use)):
        return literal(tuple(map(Code, items)))
    return scope.expression(column, use)


def _subscript(column: Column, scope: Scope) -> Iterator[str]:
    for items in zip(*column.values(), strict=True):
        if isinstance(items[0], slice):
            bounds = []
            for name in ("start", "stop", "step"):
                values = dict(zip(column, [getattr(item, name) for item in items], strict=True))
                is_absent = getattr(items[0], name) is None
                bounds.append("" if is_absent else scope.expression(values, Use(SIZE, (name,))))
            yield ":".join(bounds if bounds[2] else bounds[:2])
        elif items[0] == TENSOR_INDEX:
            yield ""
        else:
            yield scope.expression(dict(zip(column, items, strict=True)), Use("index", ("index",)))


def precedence(line: Line) -> int:
    notation = line.first.target.notation if isinstance(line.first.target, Operator) else None
    if notation and " " in notation:
        return precedences(notation.split()[1])[0]
    return SIGN if notation in ("-tensor", "~tensor") else ATOM


def in_notation(notation: str, written: Written, operands: list[Callable[[int], str]]) -> str:
    """Each operand gives its text, for the precedence that it needs to go without parentheses."""
    rest = iter(operands)
    if notation in ("-tensor", "~tensor"):
        return notation[0] + operands[0](SIGN)
    if notation.startswith("tensor["):
        base = next(rest)(ATOM)
        return f"{base}[{', '.join(item or next(rest)(0) for item in written.positional)}]"
    left, sign, right = notation.split()
    sides = []
    for word, needed in zip((left, right), precedences(sign)[1:], strict=True):
        number = atom(written.positional[0]) if word == "number" else None
        sides.append(
            f"({number})" if number and needed > SIGN and number[0] == "-" else number or next(rest)(needed)
        )
    return f" {sign} ".join(sides)


def ports_in_order(line: Line, definition: Definition | None) -> tuple[list[str], int]:
    """The ports that a line fills, and how many of them go by position."""
    filled = dict.fromkeys(port for step in line.steps.values() for port in step.tensors)
    target, first = line.first.target, [INSTANCE] if INSTANCE in filled else []
    if definition:
        required, optional = list(definition.required), list(definition.optional)
    elif isinstance(target, Operator):
        # The table lists a layer's inputs in the order in which they are written.
        declared = [port.name for port in target.declared.inputs if not port.optional]
        given = [port for port in filled if port != INSTANCE]
        required = [
            a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(declared, given, strict=False))
        ]
        optional = given[len(required) :]
    else:
        required, optional = list(filled), []
    leading = next((at for at, port in enumerate(required) if port not in filled), len(required))
    return [*first, *(port for port in (*required, *optional) if port in filled)], len(first) + leading
