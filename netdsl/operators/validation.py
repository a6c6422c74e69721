"""Checks that a declaration is well formed, so that its mistakes do not surface in users' programs."""

import re

from netdsl.operators.arguments import INFERRED, Argument, Marker
from netdsl.operators.declaration import Operator
from netdsl.operators.pattern import DTYPE_CLASSES, DTYPES

#: The keywords that every call takes.
SETTINGS = ("name", "init", "trainable", "tie")


def validate(operator: Operator) -> None:
    def expect(condition: object, problem: str) -> None:
        if not condition:
            raise ValueError(f"{operator.identity}: {problem}")

    expect(re.fullmatch(r"[A-Za-z_]\w*@\d+", operator.identity), "an identity looks like `name@1`")
    expect(hasattr(operator, "ports"), "it declares no `ports`")
    expect(all(isinstance(a, Argument) for a in operator.arguments), "`arguments` holds something else")
    expect(operator.block or type(operator).torch is not Operator.torch, "it needs `torch` or `block`")
    for port in (*operator.declared.inputs, *operator.declared.outputs):
        expect(port.dtype in (None, "compute", *DTYPES, *DTYPE_CLASSES), f"`{port.dtype}` is not a dtype")
    for name, argument in operator.by_name.items():
        expect(name not in SETTINGS, f"every call takes `{name}=` already")
        expect(
            argument.default is not INFERRED or argument.symbolic, f"only a Size can be inferred: `{name}`"
        )
        is_marker = argument.default is None or isinstance(argument.default, Marker)
        expect(is_marker or argument.accepts(argument.default), f"`{name}` refuses its own default")
