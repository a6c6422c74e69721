"""Runs a mapping's rules over a checkpoint's keys."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from netdsl.ir.key_rules import Join, Rule, Split

Shape = tuple[int, ...]

_MOST_SLICES = 100_000


class Part(NamedTuple):
    """Where a stored tensor, or one part of it, ends up."""

    #: The network's key, or None if it is ignored.
    key: str | None
    added: float = 0
    #: Its place in each join, or its index in each stack, in the order of the rules.
    slots: tuple[Join | int, ...] = ()


class Route(NamedTuple):
    """What becomes of one tensor: it is transposed, then split, and then each part is reshaped."""

    parts: tuple[Part, ...]
    #: The new order of the axes.
    transpose: tuple[int, ...] | None = None
    split: Split | None = None
    reshape: bool = False

    @property
    def keys(self) -> tuple[str | None, ...]:
        return tuple([part.key for part in self.parts])

    @property
    def only_renames(self) -> bool:
        return self == Route((Part(self.parts[0].key),))

    def axes(self, rank: int) -> tuple[int, ...]:
        return self.transpose or tuple(range(rank))


class Routing:
    """The route of each stored tensor. One that is unstacked gives way to its slices, such as `key[0]`."""

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        rules: Iterable[Rule],
        moves: Mapping[str, str | None] | None = None,
    ) -> None:
        """`moves` renames whole keys before any rule runs."""
        self.shapes = dict(shapes)
        self.routes = {key: Route((Part((moves or {}).get(key, key)),)) for key in shapes}
        #: The slices of each tensor that is unstacked.
        self.slices: dict[str, list[str]] = {}
        #: The rules that cannot be carried out, each with a stored tensor that shows it, and the reason.
        self.refused: dict[Rule, tuple[str, str]] = {}
        for rule in rules:
            self._apply(rule)

    def transposed_shape(self, source: str) -> Shape:
        shape = self.shapes[source]
        return tuple([shape[axis] for axis in self.routes[source].axes(len(shape))])

    def _apply(self, rule: Rule) -> None:
        search = compiled(rule.pattern, ends_in_number=rule.stack).search
        matches: dict[str | None, re.Match[str]] = {}
        met: dict[str, None] = {}
        for source, route in self.routes.items():
            for part in route.parts:
                if part.key and (found := search(part.key)):
                    matches[part.key], met[source] = found, None
        if rule.unstack:
            self._unstack(rule, met, matches)
            return
        in_order = sorted({match.groups() for match in matches.values()}, key=_numerically)
        numbers = {groups: number for number, groups in enumerate(in_order)}
        if rule.transpose is not None:
            self._check_effect(rule, list(met))
        for source in met:
            route, axes = self.routes[source], _axes(rule, len(self.shapes[source]))
            if reason := _conflict(rule, route, axes, matches):
                self._refuse(rule, source, reason)
            parts: list[Part] = []
            for part in route.parts:
                match = matches.get(part.key)
                parts += _moved(part, rule, match, numbers[match.groups()]) if match else [part]
            self.routes[source] = Route(
                tuple(parts),
                route.transpose or axes,
                route.split or rule.split,
                route.reshape or rule.reshape,
            )

    def _unstack(self, rule: Rule, met: Iterable[str], matches: Mapping[str | None, re.Match[str]]) -> None:
        for source in met:
            route, shape = self.routes[source], self.shapes[source]
            if not shape or not 0 < shape[0] <= _MOST_SLICES:
                self._refuse(rule, source, f"it has the shape {list(shape)}")
            elif route.split or route.reshape or route.parts[0].slots or route.axes(len(shape))[0]:
                self._refuse(rule, source, "a tensor is unstacked before other rules change its axis 0")
            else:
                del self.routes[source]
                (part,) = route.parts
                axes = tuple([axis - 1 for axis in route.transpose[1:]]) if route.transpose else None
                self.slices[source] = [f"{source}[{index}]" for index in range(shape[0])]
                for index, name in enumerate(self.slices[source]):
                    key = replaced(matches[part.key], rule.targets[0], index)
                    self.routes[name], self.shapes[name] = Route((part._replace(key=key),), axes), shape[1:]

    def _check_effect(self, rule: Rule, met: list[str]) -> None:
        """No shape would show that a square matrix has missed its transposition."""
        if any(_axes(rule, len(self.shapes[source])) for source in met):
            return
        for source in met or filter(compiled(rule.pattern).search, self.routes):
            route, rank = self.routes[source], len(self.shapes[source])
            if rank >= 2 and any(route.keys) and not route.transpose:
                self._refuse(rule, source, f"it has {rank} axes" if met else "an earlier rule has renamed it")

    def _refuse(self, rule: Rule, source: str, reason: str) -> None:
        self.refused.setdefault(rule, (source, reason))


def _conflict(rule: Rule, route: Route, axes: Shape | None, matches: Mapping[str | None, object]) -> str:
    """Why a rule cannot follow those that made a route, if so."""
    slots = [slot for part in route.parts if part.key in matches for slot in part.slots]
    if axes and route.transpose:
        return "an earlier rule transposes it already"
    if axes and any(key and key not in matches for key in route.keys):
        return "it is transposed whole before it is split, never in part"
    if rule.split and route.split and (rule.split != route.split or rule.split.groups > 1):
        return "a part can be split again only along its axis, and without groups"
    if slots and (rule.split or rule.reshape or rule.transpose is not None):
        return "tensors are transposed, split and reshaped before they are joined or stacked"
    if rule.join and any(isinstance(slot, Join) for slot in slots):
        return "an earlier rule joins it already; name all the parts in one `join`"
    return ""


def _moved(part: Part, rule: Rule, match: re.Match[str], number: int) -> list[Part]:
    slots = part.slots
    if rule.join:
        slots += (rule.join,)
    if rule.stack:
        slots += (int(match.groups()[-1]),)
    keys = [replaced(match, target, number) for target in rule.targets] or [part.key]
    return [Part(key, part.added + rule.add, slots) for key in keys]


def _axes(rule: Rule, rank: int) -> tuple[int, ...] | None:
    """A rule for a layer meets its bias too, so a transposition passes over tensors of other ranks."""
    if rule.transpose == () and rank >= 2:
        return (*range(rank - 2), rank - 1, rank - 2)
    return rule.transpose if rule.transpose and len(rule.transpose) == rank else None


@lru_cache(maxsize=1024)
def compiled(pattern: str, *, ends_in_number: bool = False) -> re.Pattern[str]:
    """Each `*` is a group. With `ends_in_number`, the last of them matches only digits."""
    text = re.escape(pattern.removeprefix("^"))
    if ends_in_number:
        text = "([0-9]{1,9})".join(text.rsplit(r"\*", 1))
    start = "^" if pattern.startswith("^") else "(?<![^.])"
    return re.compile(start + text.replace(r"\*", "([^.]*)") + "(?![^.])")


def _numerically(groups: tuple[str, ...]) -> list[tuple[int, str]]:
    return [(len(text), text) for text in groups]


def replaced(match: re.Match[str], target: str | None, number: int) -> str | None:
    if target is None:
        return None
    groups = iter(match.groups())
    text = re.sub(r"[*#]", lambda sign: next(groups) if sign[0] == "*" else str(number), target)
    names = f"{match.string[: match.start()]}{text}{match.string[match.end() :]}".split(".")
    return ".".join(filter(None, names))
