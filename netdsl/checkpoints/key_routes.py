"""Runs a mapping's rules over a checkpoint's keys."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from netdsl.checkpoints.rules import Rule, Split


class Route(NamedTuple):
    """What becomes of one tensor: it is transposed, then split, and then each part is reshaped."""

    #: The network's key for each part, or None for one that is ignored.
    keys: tuple[str | None, ...]
    transpose: tuple[int, ...] | None = None
    split: Split | None = None
    reshape: bool = False

    def axes(self, rank: int) -> tuple[int, ...]:
        """A rule for a layer meets its bias too, so a transposition passes over tensors of other ranks."""
        if self.transpose == () and rank >= 2:
            return (*range(rank - 2), rank - 1, rank - 2)
        return self.transpose if self.transpose and len(self.transpose) == rank else tuple(range(rank))


def routes_for(keys: Iterable[str], rules: Iterable[Rule]) -> dict[str, Route]:
    routes = {key: Route((key,)) for key in keys}
    for rule in rules:
        search = _compiled(rule.pattern).search
        matches = {
            key: found for route in routes.values() for key in route.keys if key and (found := search(key))
        }
        in_order = sorted({match.groups() for match in matches.values()}, key=_numerically)
        numbers = {groups: number for number, groups in enumerate(in_order)}
        renamed = {
            key: tuple(_replaced(match, target, numbers[match.groups()]) for target in rule.targets) or (key,)
            for key, match in matches.items()
        }
        for source, route in routes.items():
            if not renamed.keys().isdisjoint(route.keys) and not (rule.split and route.split):
                routes[source] = Route(
                    tuple(new for key in route.keys for new in renamed.get(key or "", (key,))),
                    route.transpose if rule.transpose is None else rule.transpose,
                    route.split or rule.split,
                    route.reshape or rule.reshape,
                )
    return routes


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
