"""Runs a mapping's rules over a checkpoint's keys."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from netdsl.ir.key_rules import Rule, Split


class Route(NamedTuple):
    """What becomes of one tensor: it is transposed, then split, and then each part is reshaped."""

    #: The network's key for each part, or None for one that is ignored.
    keys: tuple[str | None, ...]
    #: The new order of the axes.
    transpose: tuple[int, ...] | None = None
    split: Split | None = None
    reshape: bool = False

    def axes(self, rank: int) -> tuple[int, ...]:
        return self.transpose or tuple(range(rank))


class Routing:
    """The route of each stored tensor, given its rank."""

    def __init__(self, ranks: Mapping[str, int], rules: Iterable[Rule]) -> None:
        self.routes = {key: Route((key,)) for key in ranks}
        #: The rules that cannot be carried out, each with a stored tensor that shows it, and the reason.
        self.refused: dict[Rule, tuple[str, str]] = {}
        self._ranks = ranks
        for rule in rules:
            self._apply(rule)

    def _apply(self, rule: Rule) -> None:
        search = _compiled(rule.pattern).search
        matches = {
            key: found
            for route in self.routes.values()
            for key in route.keys
            if key and (found := search(key))
        }
        in_order = sorted({match.groups() for match in matches.values()}, key=_numerically)
        numbers = {groups: number for number, groups in enumerate(in_order)}
        renamed = {
            key: tuple(_replaced(match, target, numbers[match.groups()]) for target in rule.targets) or (key,)
            for key, match in matches.items()
        }
        met = [source for source, route in self.routes.items() if not renamed.keys().isdisjoint(route.keys)]
        if rule.transpose is not None:
            self._check_effect(rule, met)
        for source in met:
            route, axes = self.routes[source], _axes(rule, self._ranks[source])
            if axes and route.transpose:
                self._refuse(rule, source, "an earlier rule transposes it already")
            elif axes and any(key and key not in renamed for key in route.keys):
                self._refuse(rule, source, "it is transposed whole before it is split, never in part")
            if rule.split and route.split and (rule.split != route.split or rule.split.groups > 1):
                self._refuse(
                    rule, source, "a part can be split again only along its axis, and without groups"
                )
            self.routes[source] = Route(
                tuple(new for key in route.keys for new in renamed.get(key or "", (key,))),
                route.transpose or axes,
                route.split or rule.split,
                route.reshape or rule.reshape,
            )

    def _check_effect(self, rule: Rule, met: list[str]) -> None:
        """No shape would show that a square matrix has missed its transposition."""
        if any(_axes(rule, self._ranks[source]) for source in met):
            return
        search = _compiled(rule.pattern).search
        for source in met or filter(search, self.routes):
            route, rank = self.routes[source], self._ranks[source]
            if rank >= 2 and any(route.keys) and not route.transpose:
                self._refuse(rule, source, f"it has {rank} axes" if met else "an earlier rule has renamed it")

    def _refuse(self, rule: Rule, source: str, reason: str) -> None:
        self.refused.setdefault(rule, (source, reason))


def _axes(rule: Rule, rank: int) -> tuple[int, ...] | None:
    """A rule for a layer meets its bias too, so a transposition passes over tensors of other ranks."""
    if rule.transpose == () and rank >= 2:
        return (*range(rank - 2), rank - 1, rank - 2)
    return rule.transpose if rule.transpose and len(rule.transpose) == rank else None


def _compiled(pattern: str) -> re.Pattern[str]:
    start = "^" if pattern.startswith("^") else "(?<![^.])"
    return re.compile(start + re.escape(pattern.removeprefix("^")).replace(r"\*", "([^.]*)") + "(?![^.])")


def _numerically(groups: tuple[str, ...]) -> list[tuple[int, str]]:
    return [(len(text), text) for text in groups]


def _replaced(match: re.Match[str], target: str | None, number: int) -> str | None:
    if target is None:
        return None
    groups = iter(match.groups())
    text = re.sub(r"[*#]", lambda sign: next(groups) if sign[0] == "*" else str(number), target)
    names = f"{match.string[: match.start()]}{text}{match.string[match.end() :]}".split(".")
    return ".".join(filter(None, names))
