"""The statements of a `forward`: nests calls as the program did, and rolls iterations into loops."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, pairwise
from typing import Any, NamedTuple, TypeAlias

from netdsl.codegen.printing import Code, Member, Part, Use
from netdsl.graph.nodes import Tensor

_LONGEST_NESTED = 64
_LONGEST_BODY = 40


class Statement:
    def __init__(
        self, code: Code, outputs: list[Tensor], unpacks: bool, shapes: list[list[str]], origin: int
    ) -> None:
        self.code, self.outputs, self.unpacks = code, outputs, unpacks
        #: The shape of each output, for the comment.
        self.shapes = shapes
        #: Numbers the program's statement that it came from.
        self.origin = origin
        #: Its place in the order of execution.
        self.time = 0

    @property
    def inputs(self) -> list[Tensor]:
        return [part.tensor for part in self.code.parts if isinstance(part, Use)]


class Iterations(NamedTuple):
    bodies: list[list["Statement | Iterations"]]


Item: TypeAlias = Statement | Iterations


class Stride(NamedTuple):
    """The submodule `self.name[start + stride * i]` of a loop's body."""

    name: str
    start: int
    stride: int
    kind: str


class Repeat(NamedTuple):
    """A loop. Its body is its first iteration."""

    body: list[Statement]
    times: int
    strides: dict[Member, Stride]
    #: For each value that an iteration hands to the next: what stands for it in the body, the tensor that
    #: it starts as, and the one that the body makes for the next iteration.
    carried: list[tuple[Tensor, Tensor, Tensor]]
    #: The last iteration's tensor for each one of the body.
    finals: dict[Tensor, Tensor]


def flat(items: list[Item]) -> Iterator[Statement]:
    for item in items:
        if isinstance(item, Statement):
            yield item
        else:
            for body in item.bodies:
                yield from flat(body)


def arranged(
    items: list[Item], results: list[Tensor]
) -> tuple[list[Statement | Repeat], dict[Tensor, float]]:
    """The final statements, and the last time at which each tensor is read."""
    uses = Counter(results)
    for statement in reversed(list(flat(items))):
        if any(uses[tensor] for tensor in statement.outputs):
            uses.update(statement.inputs)
    items = _nested(items, uses)
    last_use: dict[Tensor, float] = {}
    for statement, time in zip(flat(items), count()):
        statement.time = time
        last_use |= dict.fromkeys(statement.inputs, time)
    last_use |= dict.fromkeys(results, float("inf"))
    return list(_rolled(items, last_use)), last_use


def _nested(items: list[Item], uses: Counter[Tensor]) -> list[Item]:
    kept: dict[object, Item] = {}
    for item in items:
        if isinstance(item, Iterations):
            kept[id(item)] = Iterations([_nested(body, uses) for body in item.bodies])
        elif any(uses[tensor] for tensor in item.outputs):
            parts: list[Part] = []
            for part in item.code.parts:
                inner = kept.get(part.tensor) if isinstance(part, Use) else None
                if isinstance(part, Use) and isinstance(inner, Statement) and _fits(inner, item, parts, uses):
                    del kept[part.tensor]
                    parts += inner.code.at(part.precedence)
                    if len(item.code.parts) == 1:
                        item.code = item.code._replace(precedence=inner.code.precedence)
                else:
                    parts.append(part)
            item.code = item.code._replace(parts=parts)
            kept[item.outputs[0]] = item
    return list(kept.values())


def _fits(inner: Statement, outer: Statement, before: list[Part], uses: Counter[Tensor]) -> bool:
    tensor = inner.outputs[0]
    if inner.unpacks or tensor.name or uses[tensor] > 1 or inner.origin != outer.origin:
        return False
    parts = inner.code.parts + max(before, outer.code.parts, key=len)
    return (
        sum(len(p) if isinstance(p, str) else 2 if isinstance(p, Use) else 7 + len(p.name) for p in parts)
        <= _LONGEST_NESTED
    )


def _rolled(items: list[Item], last_use: dict[Tensor, float]) -> Iterator[Statement | Repeat]:
    for item in items:
        if isinstance(item, Statement):
            yield item
            continue
        bodies = item.bodies
        while bodies and all(len(body) == 1 and isinstance(body[0], Iterations) for body in bodies):
            bodies = [inner for body in bodies for inner in body[0].bodies]  # type: ignore[union-attr]
        iterations = [list(flat(body)) for body in bodies]
        links = [_link(first, second, last_use) for first, second in pairwise(iterations)]
        start = 0
        while start < len(bodies):
            end = start
            while end < len(links) and links[end] and links[end] == links[start]:
                end += 1
            has_loops = any(isinstance(part, Iterations) for part in bodies[start])
            if end == start or (has_loops and len(iterations[start]) > _LONGEST_BODY):
                yield from _rolled(bodies[start], last_use)
                end = start
            else:
                yield _repeat(iterations[start], iterations[end], end - start + 1, links[start] or [])
            start = end + 1


def _places(iteration: list[Statement]) -> dict[Tensor, int]:
    return {tensor: at for at, tensor in enumerate(t for statement in iteration for t in statement.outputs)}


def _link(first: list[Statement], second: list[Statement], last_use: dict[Tensor, float]) -> list[Any] | None:
    """How each part of an iteration follows from the one before, or None if no loop could run them both."""
    shapes = [
        [(len(s.code.parts), len(s.outputs), s.unpacks) for s in iteration] for iteration in (first, second)
    ]
    if not first or shapes[0] != shapes[1]:
        return None
    earlier, later = _places(first), _places(second)
    if any(last_use.get(tensor, 0) > second[-1].time for tensor in earlier):
        return None
    link: list[Any] = []
    starts: dict[int, Tensor] = {}
    strides: dict[Member, int] = {}
    for old, new in zip(
        *([p for s in iteration for p in s.code.parts] for iteration in (first, second)), strict=True
    ):
        if isinstance(old, Use) and isinstance(new, Use):
            if old.tensor in earlier or new.tensor in later:
                if earlier.get(old.tensor) != later.get(new.tensor):
                    return None
                link.append(None)
            elif new.tensor in earlier:
                if starts.setdefault(earlier[new.tensor], old.tensor) is not old.tensor:
                    return None
                link.append(earlier[new.tensor])
            elif old.tensor is new.tensor:
                link.append(None)
            else:
                return None
        elif isinstance(old, Member) and isinstance(new, Member) and old.name == new.name:
            stride = (new.run or 0) - (old.run or 0)
            # The loop has one variable for a submodule, so all its uses must move together.
            if strides.setdefault(old, stride) != stride:
                return None
            link.append(stride)
        elif isinstance(old, str) and old == new:
            link.append(None)
        else:
            return None
    return link


def _repeat(body: list[Statement], last: list[Statement], times: int, link: list[Any]) -> Repeat:
    made, steps = list(_places(body)), iter(link)
    carried: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
    strides: dict[Member, Stride] = {}
    for statement, final in zip(body, last, strict=True):
        for at, (part, step) in enumerate(zip(statement.code.parts, steps, strict=False)):
            if isinstance(part, Member) and step:
                strides[part] = Stride(part.name, part.run or 0, step, part.kind)
            elif isinstance(part, Use) and step is not None:
                stand_in = Tensor(part.tensor.type, part.tensor.block)
                carried.setdefault(step, (stand_in, part.tensor, made[step]))
                statement.code.parts[at] = Use(carried[step][0], part.precedence)
        statement.shapes = list(map(merged_shape, statement.shapes, final.shapes))
    return Repeat(body, times, strides, list(carried.values()), dict(zip(made, _places(last), strict=True)))


def merged_shape(*shapes: list[str]) -> list[str]:
    """One comment for several shapes: `_` is a size that differs between them."""
    if len(set(map(len, shapes))) > 1:
        return ["..."]
    return [sizes[0] if len(set(sizes)) == 1 else "_" for sizes in zip(*shapes, strict=True)]
