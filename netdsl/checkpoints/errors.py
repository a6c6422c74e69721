"""Picks the mapping under which a checkpoint fits, or says why none does."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from netdsl.checkpoints.fit import Fit, Transfer
from netdsl.checkpoints.headers import Stored
from netdsl.diagnostics.diagnostic import Diagnostic, Fix
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Span, shorten
from netdsl.diagnostics.wording import count
from netdsl.graph.graph import Graph
from netdsl.graph.nodes import Block

_MOST_NOTES = 12
_MOST_CANDIDATES = 300
_LONGEST_KEY = 200
_SKIP = "name it in `skip=[...]` or `--skip`"


def find_fit(graph: Graph, stored: Mapping[str, Stored], name: str, skip: Iterable[str] = ()) -> Fit:
    """The network's own keys are tried first. If nothing fits, the `CheckError` tells of the nearest miss."""
    globs, misses = _globs(skip), []
    for mapping in (None, *graph.mappings):
        fit = Fit(graph, stored, mapping, globs)
        if not fit.faults:
            return fit
        misses.append(fit)
    # The mapping that was meant for a checkpoint is the one that knows its names, whatever its sizes.
    nearest = min(misses, key=lambda fit: (len(fit.missing) + len(fit.unexpected), fit.faults))
    raise CheckError(list(_Report(nearest, name).diagnostics()))


def _globs(skip: Iterable[str]) -> list[str]:
    globs = [skip] if isinstance(skip, str) else list(skip)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"skip takes names of layers or weights, such as ['head'], not {globs!r}")
    return globs


def disagreement(fit: Fit, copy: Transfer, name: str) -> CheckError:
    """For two stored tensors that fill one weight, and turn out to differ."""
    owner = fit.owner(copy.key)
    first = next(each for each in fit.transfers if fit.owner(each.key) == owner)
    message = (
        f"{name} has different values in `{first.source}` and `{copy.source}`, which both fill `{owner}`"
    )
    tied = next((key for key in (copy.key, first.key) if key != owner), None)
    advice = f"remove the tie of `{tied}`, or {_SKIP}" if tied else "ignore one of them with a rule"
    return CheckError(
        [Diagnostic("E_WEIGHTS", message, _span_of(fit.graph, tied or owner), fixes=(Fix(advice),))]
    )


def overflow(fit: Fit, transfer: Transfer, name: str) -> CheckError:
    message = f"{name} has values in `{transfer.source}` that are too large for float16"
    fixes = (Fix("use bfloat16 or float32"),)
    return CheckError([Diagnostic("E_WEIGHTS", message, _span_of(fit.graph, transfer.key), fixes=fixes)])


class Summary(NamedTuple):
    """What `check` says of a checkpoint that fits."""

    source: str
    #: The mapping's name, "" for one without, or None if the keys are the network's own.
    mapping: str | None
    loaded: int
    #: Keys of the checkpoint.
    ignored: list[str]
    #: Keys of the network.
    skipped: list[str]
    #: Keys of the checkpoint that must equal another, which headers cannot tell.
    copies: list[str]

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    def __str__(self) -> str:
        facts = [f"{count(self.loaded, 'tensor')} to load"]
        facts += [f"{len(self.ignored):,} ignored"] * bool(self.ignored)
        facts += [f"{count(len(self.skipped), 'weight')} skipped"] * bool(self.skipped)
        facts += [f"{count(len(self.copies), 'copy', 'copies')} to compare on loading"] * bool(self.copies)
        through = f" as `{self.mapping}`" if self.mapping else ""
        return f"Weights: {self.source} fits{through} ({', '.join(facts)})"


def summary(fit: Fit, name: str) -> Summary:
    loaded, copies = len(fit.stored) - len(fit.ignored), [copy.source for copy in fit.copies]
    return Summary(name, fit.mapping.name if fit.mapping else None, loaded, fit.ignored, fit.skipped, copies)


class _Report:
    def __init__(self, fit: Fit, name: str) -> None:
        self.fit, self.name = fit, name
        self.mapping_span = fit.mapping.span if fit.mapping else Span(fit.graph.source, 0, 0)

    def diagnostics(self) -> Iterator[Diagnostic]:
        fit = self.fit
        for glob in fit.idle_globs:
            layers = {key.rpartition(".")[0] for key in (*fit.shapes, *fit.stored)}
            fixes = tuple(Fix(f"did you mean `{name}`?") for name in _nearest(glob, sorted(layers)))
            message = f"`{glob}` is to be skipped, but matches nothing in the network or in {self.name}"
            yield Diagnostic("E_WEIGHTS", message, Span(fit.graph.source, 0, 0), fixes=fixes)
        misshapen, mistyped = ({each.key: each for each in kind} for kind in (fit.misshapen, fit.mistyped))
        depths = self._depths()
        yield from self._listed(
            misshapen,
            "has another shape for {}",
            lambda key: self._misshapen(misshapen[key]),
            f"set the params to the checkpoint's sizes; to start a layer afresh, {_SKIP}",
        )
        yield from self._listed(
            mistyped,
            "has a dtype that cannot fill {}",
            lambda key: f"`{mistyped[key].source}` is {fit.stored[mistyped[key].source].dtype}",
            "quantised checkpoints cannot be loaded; use one in floating point",
        )
        yield from self._listed(
            fit.missing,
            "is missing {}",
            lambda key: f"`{key}` {list(fit.shapes[key])}",
            depths or f"map the checkpoint's key with a `weights` rule; to start a layer afresh, {_SKIP}",
        )
        yield from self._listed(
            fit.unexpected,
            "has {} that the network does not expect",
            self._unexpected,
            depths or f"map it with a `weights` rule; to leave it out, map it to None or {_SKIP}",
        )

    def _listed(
        self, keys: Iterable[str], heading: str, describe: Callable[[str], str], advice: str
    ) -> Iterator[Diagnostic]:
        """One error for all the keys, with a line for each family that differs only in its indexes."""
        families = list(_families(keys).values())
        if not families:
            return
        lines = [
            describe(first) + f" (and {len(others):,} more like it)" * bool(others) + self._candidates(first)
            for first, *others in families[:_MOST_NOTES]
        ]
        rest = sum(map(len, families[_MOST_NOTES:]))
        notes = (*lines[1:], *[f"and {rest:,} more"] * bool(rest))
        first = families[0][0]
        span = _span_of(self.fit.graph, first) if first in self.fit.shapes else self.mapping_span
        message = f"{self.name} {heading.format(count(sum(map(len, families)), 'weight'))}: {lines[0]}"
        yield Diagnostic("E_WEIGHTS", message, span, notes=notes, fixes=(Fix(advice),))

    def _depths(self) -> str:
        """Advice for a checkpoint whose loops ran another number of times."""
        ours = _run_counts(self.fit.shapes)
        theirs = _run_counts(key for route in self.fit.routes.values() for key in route.keys if key)
        unequal = (
            f"the checkpoint has {theirs[name]} of `{name}` and the network {ours[name]}; match the depth"
            for name in ours
            if theirs.get(name, ours[name]) != ours[name]
        )
        return next(unequal, "")

    def _misshapen(self, transfer: Transfer) -> str:
        route, stored = transfer.route, self.fit.stored[transfer.source].shape
        wanted = self.fit.shapes[transfer.key]
        steps = ["transposed"] * (route.axes(len(stored)) != tuple(range(len(stored))))
        steps += [f"split in {len(route.keys)}"] * bool(route.split)
        source = "the checkpoint's" if transfer.source == transfer.key else f"`{transfer.source}`"
        line = f"`{transfer.key}` is {list(wanted)}, but {source} is {list(stored)}"
        if steps:
            return f"{line} before it is {' and '.join(steps)}"
        return line + ", its transpose" * (len(wanted) == 2 and stored == wanted[::-1])

    def _unexpected(self, key: str) -> str:
        source = self.fit.unexpected[key]
        renamed = f", mapped to `{shorten(key, _LONGEST_KEY)}`" if key != source else ""
        return f"`{shorten(source, _LONGEST_KEY)}` {list(self.fit.stored[source].shape)}{renamed}"

    def _candidates(self, key: str) -> str:
        """A missing key and an unexpected one are often the same weight."""
        missing, unexpected = self.fit.missing, self.fit.unexpected
        if key in unexpected:
            side, names = "network", _nearest(key, missing)
        else:
            side, names = "checkpoint", [unexpected[n] for n in _nearest(key, unexpected) if key in missing]
        quoted = (f"`{shorten(name, _LONGEST_KEY)}`" for name in dict.fromkeys(names))
        return f"; nearest in the {side}: {', '.join(quoted)}" if names else ""


def _run_counts(keys: Iterable[str]) -> Counter[str]:
    runs = {match.groups() for key in keys if (match := re.match(r"(.+?)\.(\d+)\.", key))}
    return Counter(name for name, _ in sorted(runs))


def _families(keys: Iterable[str]) -> dict[str, list[str]]:
    families: dict[str, list[str]] = {}
    for key in keys:
        families.setdefault(_family(key), []).append(key)
    return families


def _family(key: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", key[:_LONGEST_KEY])


def _nearest(key: str, candidates: Iterable[str]) -> list[str]:
    """At most two, from different families."""
    families = dict(list(_families(candidates).items())[:_MOST_CANDIDATES])
    near = get_close_matches(_family(key), families, n=2, cutoff=0.5)
    return [
        get_close_matches(key[:_LONGEST_KEY], families[name][:_MOST_CANDIDATES], n=1, cutoff=0)[0]
        for name in near
    ]


def _span_of(graph: Graph, key: str) -> Span:
    """The call that made a weight."""
    span = Span(graph.source, 0, 0)
    block: Block | None = graph.root
    while block and (step := next((s for s in block.members if key.startswith(f"{s.path}.")), None)):
        span, block = step.span, step.callee
    return span
