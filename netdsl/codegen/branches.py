"""Writes the `forward` of a block that differs between variants: what its arms share, and then an `if`."""

from collections.abc import Mapping
from itertools import takewhile

from netdsl.codegen.wrapping import indented
from netdsl.ir.nodes import Arm, Branch, Value

#: The lines of one statement.
_Statement = list[str]


def branch_lines(branch: Branch, arms: Mapping[Arm, list[str]], names: Mapping[Value, str]) -> list[str]:
    """Each arm's lines are a whole `forward` that ends in `return`, and assigns to no tested parameter."""
    return [line for statement in _joined(branch, arms, names) for line in statement]


def _joined(
    choice: Arm | Branch, arms: Mapping[Arm, list[str]], names: Mapping[Value, str]
) -> list[_Statement]:
    if isinstance(choice, Arm):
        statements: list[_Statement] = []
        for line in arms[choice]:
            if line.startswith(" "):
                statements[-1].append(line)
            else:
                statements.append([line])
        return statements
    absent, given = _joined(choice.absent, arms, names), _joined(choice.given, arms, names)
    if absent == given:
        return absent
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(absent, given, strict=False))))
    early = [line for statement in absent[shared:] for line in statement]
    return [*absent[:shared], [f"if {names[choice.tested]} is None:", *indented(early)], *given[shared:]]
