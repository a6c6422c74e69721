"""What the printer is given: every call that ran, in blocks and loops that a front end chooses."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeAlias, TypeVar

from netdsl.operators.declaration import Operator
from netdsl.shapes.dims import Shape

_Call = TypeVar("_Call")
#: Among a step's tensors, the shared instance that it calls.
INSTANCE = "()"


@dataclass(eq=False)
class Tensor:
    """A shared instance is handed on as a tensor is, and has no shape."""

    shape: Shape | None
    #: A wish for its variable.
    name: str | None = None
    features: int | None = None


@dataclass(eq=False)
class Step:
    #: None for the step that gives a body's results.
    target: "Operator | Body | None"
    #: By port, or by the name of the block's parameter.
    tensors: dict[str, Tensor | list[Tensor]]
    outputs: list[Tensor] = field(default_factory=list)
    #: The operator's arguments, and `init`, `trainable` and `tie`.
    values: dict[str, Any] = field(default_factory=dict)
    #: The values that the checker can do without.
    inferred: set[str] = field(default_factory=set)
    #: Its whole name in its block, unless any will do.
    label: str | None = None
    #: Steps with different tags never share a line.
    tag: Hashable = None
    #: It is the `shared(...)` that makes an instance of its target.
    is_sharing: bool = False

    @property
    def inputs(self) -> list[Tensor]:
        return [x for each in self.tensors.values() for x in (each if isinstance(each, list) else [each])]

    @property
    def key(self) -> Hashable:
        """Equal for the steps that one line can serve."""
        target, values = self.target, self.values
        if isinstance(target, Body):
            return target.family, self.tag, len(self.outputs), self.is_sharing, INSTANCE in self.tensors
        if target is None:
            return tuple(self.tensors)
        required = [port.name in self.tensors for port in target.declared.inputs if not port.optional]
        keywords = [tuple(values.get(a.name, ())) for a in target.arguments if a.collects_keywords]
        form = *required, *keywords, values.get("equation"), _form(values.get("subscript", ()))
        return target, self.tag, len(self.outputs), self.is_sharing, INSTANCE in self.tensors, form


def _form(subscript: tuple[Any, ...]) -> Hashable:
    """A slice is no value, so only its bounds can be variables."""
    return tuple(
        [
            (item.start is None, item.stop is None, item.step is None)
            if isinstance(item, slice)
            else str(item)
            if item is None or item is ... or isinstance(item, str)
            else 0
            for item in subscript
        ]
    )


@dataclass(eq=False)
class Repeat:
    iterations: list[list["Item"]]
    #: Equal for those that one `for` can serve.
    key: Hashable


Item: TypeAlias = Step | Repeat


@dataclass(eq=False)
class Body:
    """One call of a block, or the network for one set of inputs."""

    name: str
    #: Bodies of one family share a `def`.
    family: Hashable
    parameters: dict[str, Tensor]
    items: list[Item]
    #: By name for the network, and else by number.
    results: dict[str, Tensor]
    #: Compile-time values whose names would suit the parameters of the `def`.
    arguments: dict[str, Any] = field(default_factory=dict)
    #: The optional inputs that tell the network's variants apart.
    tested: set[str] = field(default_factory=set)


def steps_in(items: Iterable[Item]) -> Iterator[Step]:
    """Through loops, but not into blocks."""
    for item in items:
        if isinstance(item, Repeat):
            for iteration in item.iterations:
                yield from steps_in(iteration)
        else:
            yield item


def all_steps(items: Iterable[Item]) -> Iterator[Step]:
    """Each block's step comes after those inside it."""
    for step in steps_in(items):
        if isinstance(step.target, Body) and not step.is_sharing:
            yield from all_steps(step.target.items)
        yield step


def is_light(step: Step) -> bool:
    """Whether it has no weights, or only those that adjust what another layer has made."""
    target = step.target
    if isinstance(target, Operator):
        return not target.has_weights or target.category in ("normalization", "activation", "tensors")
    return target is None or not step.label


def in_families(inner: Mapping[_Call, list[_Call]], kind: Callable[[_Call], Hashable]) -> list[list[_Call]]:
    """Calls by their kind, callees first. Kinds that recurse are also told apart by how deep they go.

    `inner` has the calls that each call makes, and lists callers first.
    """
    heights: dict[_Call, int] = {}
    for call in reversed(list(inner)):
        heights[call] = 1 + max([heights[each] for each in inner[call]], default=0)
    recursive: set[Hashable] = set()
    while True:
        keys = {call: (kind(call), heights[call] if kind(call) in recursive else 0) for call in inner}
        members: dict[Hashable, list[_Call]] = {}
        order: TopologicalSorter[Hashable] = TopologicalSorter()
        for call, key in keys.items():
            members.setdefault(key, []).append(call)
            order.add(key, *(keys[each] for each in inner[call]))
        try:
            return [members[key] for key in order.static_order()]
        except CycleError as error:
            recursive.update(key[0] for key in error.args[1])
