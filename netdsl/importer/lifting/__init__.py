"""Says each torch function in our operators."""

from collections.abc import Sequence
from functools import partial

# Importing a file adds its rules to the table.
from netdsl.importer.lifting import attention, composed, losses, norms, recurrent  # noqa: F401
from netdsl.importer.lifting.complex_numbers import complex_rule
from netdsl.importer.lifting.creation import fill_normal
from netdsl.importer.lifting.table import RULES, Rule
from netdsl.importer.trace import Value


def rule_for(function: object, name: str, values: Sequence[Value], is_in_place: bool) -> Rule | None:
    if any(value.dtype.startswith("complex") for value in values):
        return partial(complex_rule, name)
    if name == "normal" and is_in_place:
        return fill_normal
    return RULES.get(function) or RULES.get(name)
