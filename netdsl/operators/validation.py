"""Checks that a declaration is well formed, so that its mistakes do not surface in users' programs."""

import keyword
import os
import re
from collections import Counter
from collections.abc import Iterator

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, Argument, Marker
from netdsl.operators.declaration import Operator
from netdsl.operators.pattern import DTYPE_CLASSES, DTYPES

#: The keywords that every call takes.
SETTINGS = ("name", "init", "trainable", "tie")
_AXIS = r"\.\.\.|\w+(\s*[+*]\s*\w+)*"


def validate(operator: Operator) -> None:
    """Raises ValueError for the first mistake."""
    for mistakes in (_in_attributes, _in_ports, _in_arguments):
        for mistake in mistakes(operator):
            raise ValueError(f"{operator.identity}: {mistake}")


def _in_attributes(operator: Operator) -> Iterator[str]:
    identity = operator.identity
    if not isinstance(identity, str) or not re.fullmatch(r"[A-Za-z_]\w*@\d{1,9}", identity, re.ASCII):
        yield "an identity looks like `name@1`"
    if keyword.iskeyword(operator.name):
        yield f"`{operator.name}` is a keyword"
    if not isinstance(getattr(operator, "ports", None), str):
        yield "it declares no `ports`"
    for attribute, kind, noun in (("arguments", Argument, "arguments"), ("examples", str, "programs")):
        items = getattr(operator, attribute)
        if not isinstance(items, tuple | list) or not all(isinstance(item, kind) for item in items):
            yield f"`{attribute}` must be a tuple of {noun}; a tuple of one ends in a comma"
    if operator.works_on not in (None, "last", "channels"):
        yield '`works_on` must be "last", "channels" or None'
    if operator.block:
        file, _, name = operator.block.partition(":")
        if not name or not file.endswith(".net"):
            yield "a `block` looks like `file.net:name`"
        if not os.path.isfile(path := os.path.join(operator.folder, file)):
            yield f"there is no file {path}"
    elif not operator.declares("torch"):
        yield "it needs `torch` or `block`"


def _in_ports(operator: Operator) -> Iterator[str]:
    inputs, outputs = operator.declared
    if inputs and all(port.optional for port in inputs):
        yield "it needs an input that is not optional"
    for port in (*inputs, *outputs):
        if port.dtype not in (None, "compute", *DTYPES, *DTYPE_CLASSES):
            yield f"`{port.dtype}` is not a dtype"
        for axis in port.axes or ():
            if not re.fullmatch(_AXIS, axis):
                yield f"a pattern takes names, ints, `+` and `*`, so name `{axis}` and compute it in `solve`"
        if (port.axes or ()).count("...") > 1:
            yield f"`{port.name}` has more than one `...`"


def _in_arguments(operator: Operator) -> Iterator[str]:
    names = [argument.name for argument in operator.arguments if argument is not KEYWORD_ONLY]
    for name, uses in Counter(names + [port.name for port in operator.declared.inputs]).items():
        if name in SETTINGS:
            yield f"every call takes `{name}=` already"
        if uses > 1:
            yield f"`{name}` is declared twice"
    for name, argument in operator.by_name.items():
        if argument.default is INFERRED and not argument.symbolic:
            yield f"only a Size can be inferred: `{name}`"
        is_marker = argument.default is None or isinstance(argument.default, Marker)
        if not is_marker and not argument.accepts(argument.default):
            yield f"`{name}` refuses its own default"
