"""Runs a mapping's rules backwards, to name weights for which no checkpoint has shown its keys."""

import re
from collections.abc import Mapping, Sequence
from math import prod

from netdsl.checkpoints.key_routes import Shape, compiled, replaced
from netdsl.ir.key_rules import Rule


def foreign_keys(shapes: Mapping[str, Shape], rules: Sequence[Rule]) -> dict[str, Shape]:
    """Keys that the rules turn into these. Of each shape only the rank holds, and a stack's length."""
    found = dict(shapes)
    for rule in _undoable(rules):
        earlier: dict[str, Shape] = {}
        for key, shape in found.items():
            for old_key, old_shape in _before(rule, key, shape):
                earlier[old_key] = max(old_shape, earlier.get(old_key, old_shape))
        found = earlier
    return found


def loses_names(rule: Rule) -> bool:
    """Whether its targets do not tell what the `*` of its pattern matched."""
    stars = rule.pattern.count("*") - rule.stack
    return any(
        target is not None and (target.count("*") < stars or ("#" in target and not rule.unstack))
        for target in rule.targets
    )


def _undoable(rules: Sequence[Rule]) -> list[Rule]:
    """Last to first. Of patterns with one action only the first counts, and a join is undone at once."""
    kept: list[Rule] = []
    for rule in rules:
        is_alternative = kept and rule._replace(pattern="") == kept[-1]._replace(pattern="")
        if rule.join and rule.join.position:
            kept[-1] = kept[-1]._replace(pattern=f"{kept[-1].pattern}|{rule.pattern}")
        elif not (is_alternative and rule.targets) and not loses_names(rule):
            kept.append(rule)
    return kept[::-1]


def _before(rule: Rule, key: str, shape: Shape) -> list[tuple[str, Shape]]:
    if not rule.targets:
        return [(key, _unreshaped(rule, shape) if compiled(rule.pattern).search(key) else shape)]
    for target in rule.targets:
        if target is None or not (match := _match(rule, target, key)):
            continue
        stars = [text for name, text in match.groupdict().items() if name != "index"]
        fills, old_shape = [stars], _unreshaped(rule, shape)
        if rule.stack and shape:
            fills, old_shape = [[*stars, str(index)] for index in range(shape[0])], shape[1:]
        elif rule.unstack:
            old_shape = (int(match["index"]) + 1, *shape)
        patterns = rule.pattern.split("|")
        olds = [(pattern, _with(match, pattern, fill)) for pattern in patterns for fill in fills]
        index = int(match["index"]) if rule.unstack else 0
        if all(_leads_to(key, old, pattern, target, index) for pattern, old in olds):
            return [(old, old_shape) for _, old in olds]
    return [(key, shape)]


def _match(rule: Rule, target: str, key: str) -> re.Match[str] | None:
    """Only a name that was taken off the start has a known place to go back to."""
    is_anchored = rule.pattern.startswith("^")
    if not target:
        return re.match("", key) if is_anchored else None
    pieces = re.escape(target).replace(r"\#", "(?P<index>[0-9]+)", 1).split(r"\*")
    text = pieces[0] + "".join(f"(?P<star{number}>[^.]*){piece}" for number, piece in enumerate(pieces[1:]))
    return re.search(f"{'^' if is_anchored else '(?<![^.])'}{text}(?![^.])", key)


def _with(match: re.Match[str], pattern: str, stars: list[str]) -> str:
    texts = iter(stars)
    name = re.sub(r"\*", lambda _: next(texts, ""), pattern.removeprefix("^"))
    return f"{match.string[: match.start()]}{name}{'' if match[0] else '.'}{match.string[match.end() :]}"


def _leads_to(key: str, old: str, pattern: str, target: str, index: int) -> bool:
    match = compiled(pattern).search(old)
    return match is not None and replaced(match, target, index) == key


def _unreshaped(rule: Rule, shape: Shape) -> Shape:
    if rule.stored is None:
        return shape
    sizes = [size for size in rule.stored if isinstance(size, int)]
    if ... in rule.stored:
        return (*shape, *sizes)
    rest = prod(shape) // abs(prod(sizes))
    stored = tuple([rest if size == -1 else size for size in sizes])
    return stored if prod(stored) == prod(shape) else shape
