"""Writes the `forward` of a block that differs between variants: what its arms share, and then an `if`."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile

from netdsl.codegen.wrapping import indented
from netdsl.ir.names import Namespace
from netdsl.ir.nodes import Arm, Branch, Value

#: The lines of one statement.
_Statement = list[str]


def branch_lines(branch: Branch, arms: Mapping[Arm, list[str]], names: Mapping[Value, str]) -> list[str]:
    """Each arm's lines are a whole `forward` that ends in `return`, and assigns to no tested parameter."""
    return [line for statement in _joined(branch, arms, names) for line in statement]


def typed(
    lines: list[str], returned: Iterable[str], parameters: Collection[str], namespace: Namespace
) -> list[str]:
    """Declares the `returned` variables as tensors. To a type checker, a module's result is `Any`."""
    namespace.taken.update(re.findall(r"\w+", " ".join(lines)))
    for name in dict.fromkeys(returned):
        targets = [line.partition(" = ")[0].strip() for line in lines]
        assigned = [target for target in targets if name in target.split(", ")]
        if not assigned:
            continue
        if assigned == [name] and name not in parameters:
            at = targets.index(name)
            lines[at] = lines[at].replace(" = ", ": Tensor = ", 1)
            continue
        for at in [at for at, target in enumerate(targets) if target == f"return {name}"]:
            indent, out = lines[at].removesuffix(targets[at]), namespace.claim("out")
            lines[at] = f"{indent}{out}: Tensor = {name}\n{indent}return {out}"
    return "\n".join(lines).split("\n")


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
