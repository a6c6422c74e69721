"""The words in a picture."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from netdsl.diagnostics.source import shorten
from netdsl.ir.nodes import Block, Call, Operation, runs_label
from netdsl.operators.arguments import Argument, Spatial, Text
from netdsl.shapes.dims import Shape
from netdsl.shapes.requirements import Requirement
from netdsl.tools.pictures.picture import Box

TIMES = "\N{MULTIPLICATION SIGN}"
SIGNS = {"+": "+", "-": "\N{MINUS SIGN}", "*": TIMES, "/": "\N{DIVISION SIGN}"}
_MOST_SETTINGS = 3
_LONGEST_KEY = 10
_LONGEST_VALUE = 44
# Arguments that a figure in a paper would not mention.
_MINOR = re.compile(r"bias|padding|eps|dropout|rope_|^scale$")
_TONES = {
    "dense": ("dense", "sequence"),
    "convolution": ("convolution", "vision"),
    "attention": ("attention", "recurrent", "state_space"),
    "embedding": ("embedding", "constants"),
    "normalization": ("normalization",),
}


def tone(operation: Operation) -> str:
    other = "dense" if operation.weights or operation.block else "plain"
    return next((name for name, members in _TONES.items() if operation.operator.category in members), other)


def count(number: int) -> str:
    """`1,536`, `38.6M`"""
    for unit, size in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if number >= 10_000 and (scaled := float(f"{number / size:.3g}")) >= 1:
            return f"{scaled:g}{unit}"
    return f"{number:,}"


def shape(dims: Shape, requirements: Sequence[Requirement]) -> str:
    """As in the table, but `H // 4` and `(H + 3) // 4` are fractions, in brackets if they are rounded."""
    multiples = {
        str(r.left): r.modulus for r in requirements if r.modulus and r.relation == "==" and r.right == 0
    }

    def size(text: str) -> str:
        if not (found := re.fullmatch(r"\(?(\w+)(?: \+ (\d+)\))? // (\d+)", text)):
            return text
        fraction, added, divisor = f"{found[1]}/{found[3]}", int(found[2] or 0), int(found[3])
        if added not in (0, divisor - 1):
            return text
        if multiples.get(found[1], 1) % divisor == 0:
            return fraction
        return f"⌈{fraction}⌉" if added else f"⌊{fraction}⌋"

    return f"[{', '.join(size(str(dim)) for dim in dims)}]"


def name(calls: Sequence[Call]) -> str:
    """`h.0-11` for the runs of one layer, and nothing for a name that says nothing."""
    first = calls[0]
    if re.fullmatch(r"n\d+", first.name):
        return ""
    last = [
        call for call in calls if call.path.removesuffix(call.label) == first.path.removesuffix(first.label)
    ][-1]
    return runs_label(first, last)


def operation_title(operations: Sequence[Operation]) -> str:
    """`conv(3x3, stride=2)`, for the operations of a layer's repeats."""
    operations = list(dict.fromkeys(operations))
    operator, words = operations[0].operator, list[str]()
    for key, argument in operator.by_name.items():
        values = [getattr(operation.args, key) for operation in operations]
        if operator.notation:
            operand = _span(map(_items, values))
            return re.sub("number|items|indices", operand, operator.notation.replace("tensor", "x"))
        # A width that the pattern names is on the arrows.
        is_telling = argument in operator.positional or not _MINOR.search(key)
        is_given = any(key in operation.given for operation in operations)
        if is_given and is_telling and not argument.dim and any(v != argument.default for v in values):
            words.append(_setting(argument, values, operations[0], is_first=not words))
    return titled(operator.name, words)


def block_settings(blocks: Sequence[Block]) -> list[str]:
    words = []
    for key in blocks[0].arguments:
        values = [block.arguments.get(key) for block in blocks]
        if any(value is not None and value is not False for value in values):
            words.append(_named(key, values))
    return words


def titled(title: str, words: list[str]) -> str:
    return f"{title}({listed(words)})" if words else title


def listed(words: list[str]) -> str:
    return ", ".join([*words[:_MOST_SETTINGS], "…"] if len(words) > _MOST_SETTINGS else words)


def _setting(argument: Argument, values: list[Any], operation: Operation, is_first: bool) -> str:
    is_positional = argument in operation.operator.positional
    if isinstance(argument, Spatial) and is_positional and all(type(v) in (int, tuple) for v in values):
        axes = len(operation.result_types[0].shape) - 2
        return _span(TIMES.join(map(str, v if type(v) is tuple else (v,) * axes)) for v in values)
    if argument.collects_keywords:
        return ", ".join(_named(key, [sizes.get(key) for sizes in values]) for key in values[0])
    if isinstance(argument, Text):
        return _span(f'"{_value(value)}"' for value in values)
    is_alone = is_positional and is_first and len(operation.operator.positional) == 1
    is_wordy = is_positional and is_first and len(argument.name) > _LONGEST_KEY
    if isinstance(values[0], str) or is_wordy or (is_alone and argument.type != "int"):
        return _span(map(_items if argument.variadic else _value, values))
    return _named(argument.name, values)


def _named(key: str, values: list[Any]) -> str:
    return key if all(value is True for value in values) else f"{key}={_span(map(_value, values))}"


def _span(texts: Iterable[str]) -> str:
    """A value, or the first and last of those that the repeats differ in."""
    first, *others = dict.fromkeys(texts)
    return f"{first}…{others[-1]}" if others else first


def _value(value: Any) -> str:
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)[: 2 + (value.step is not None)]
        return ":".join("" if part is None else str(part) for part in parts)
    if isinstance(value, tuple | list):
        return f"({_items(value)})"
    text = "..." if value is ... else f"{value:.4g}" if isinstance(value, float) else str(value)
    return shorten(text, _LONGEST_VALUE)


def _items(value: Any) -> str:
    return ", ".join(map(_value, value)) if isinstance(value, tuple | list) else _value(value)


def joined(texts: Iterable[str]) -> str:
    return " · ".join(filter(None, texts))


def small_print(box: Box) -> str:
    each = " each" if box.repeat > 1 else ""
    return joined([*box.notes, f"{count(box.parameters)}{each}" if box.parameters else ""])
