"""What the variants of a network have in common, and what holds only for some."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from netdsl.ir.graph import Graph
from netdsl.ir.nodes import Value
from netdsl.shapes.requirements import Requirement


class Conditional(NamedTuple):
    """A requirement that holds if the optional inputs are as `given` says."""

    requirement: Requirement
    given: Mapping[str, bool]

    def __str__(self) -> str:
        return f"{self.requirement} if {condition_text(self.given)}" if self.given else str(self.requirement)


def condition_text(given: Mapping[str, bool]) -> str:
    """In Python: `keep is None and labels is not None`."""
    return " and ".join([f"{name} is {'not None' if flag else 'None'}" for name, flag in given.items()])


def common_inputs(variants: Iterable[Mapping[str, bool]]) -> dict[str, bool]:
    first, *rest = variants
    return {name: flag for name, flag in first.items() if all(other.get(name) == flag for other in rest)}


def all_requirements(graph: Graph) -> list[Conditional]:
    """Those of every variant come first."""
    if not graph.variants:
        return [Conditional(requirement, {}) for requirement in graph.requirements]
    having: dict[Requirement, list[Mapping[str, bool]]] = {}
    for given, each in graph.variants:
        for requirement in each.requirements:
            having.setdefault(requirement, []).append(given)
    found = []
    for requirement, variants in having.items():
        common = common_inputs(variants)
        covered = sum(
            all(given.get(name, flag) == flag for name, flag in common.items()) for given, _ in graph.variants
        )
        found += [
            Conditional(requirement, given) for given in ([common] if covered == len(variants) else variants)
        ]
    return sorted(found, key=lambda each: bool(each.given))


def all_outputs(graph: Graph) -> dict[str, Value]:
    """Each as the first variant that has it gives it."""
    outputs = dict(graph.outputs)
    for variant in graph.variants:
        for name, value in variant.graph.outputs.items():
            outputs.setdefault(name, value)
    return outputs
