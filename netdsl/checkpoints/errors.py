"""The errors for a checkpoint whose keys, shapes or values do not fit a network."""

import re
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches

from netdsl.checkpoints.differences import params_advice
from netdsl.checkpoints.fit import Fit, Transfer
from netdsl.checkpoints.layers import flatten
from netdsl.checkpoints.param_search import Suggestion, run_counts
from netdsl.diagnostics.diagnostic import Diagnostic, Fix
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Span, shorten
from netdsl.diagnostics.wording import count, listing
from netdsl.ir.graph import Graph

_MOST_NOTES = 12
_MOST_CANDIDATES = 300
_LONGEST_KEY = 200
_SKIP = "name it in `skip=[...]` or `--skip`"


def misfit(fit: Fit, name: str, suggestion: Suggestion | None = None) -> Iterator[Diagnostic]:
    mend: tuple[Fix, ...] = ()
    if suggestion and suggestion.params:
        claim = "it fits with other params" if suggestion.fits else "these params match some of its sizes"
        mend = (Fix(f"{claim}: {params_advice(suggestion.params)}"),)
    for found in _Report(fit, name).diagnostics():
        yield found._replace(fixes=(*mend, *found.fixes))
        mend = ()


def _error(message: str, span: Span, advice: str) -> CheckError:
    return CheckError([Diagnostic("E_WEIGHTS", message, span, fixes=(Fix(advice),))])


def several_state_dicts(graph: Graph, name: str, parts: list[str]) -> CheckError:
    message = f"{name} holds several state dicts: {listing(f'`{part}`' for part in parts)}"
    rules = ", ".join([f'"{parts[0]}": ""', *(f'"{part}": None' for part in parts[1:])])
    advice = (
        f"choose one: name the others in `skip=[...]` or `--skip`, or map them, as in `weights: {{{rules}}}`"
    )
    return _error(message, Span(graph.source, 0, 0), advice)


def two_ways(first: Fit, second: Fit, name: str, first_label: str, second_label: str) -> CheckError:
    assert second.mapping
    one = f"as `{first_label}`" if first.mapping else "in the network's own keys"
    message = f"{name} fits both {one} and through this mapping, and the two give different weights"
    advice = f'say which it is: `mapping="{first_label}"` or `mapping="{second_label}"` (`--mapping NAME`)'
    return _error(message, second.mapping.span, advice)


def no_such_mapping(graph: Graph, wanted: object, names: Iterable[str]) -> CheckError:
    advice = f"it has {listing(f'`{name}`' for name in names)}"
    return _error(f"the program has no mapping `{wanted}`", Span(graph.source, 0, 0), advice)


def unreadable_program(graph: Graph, name: str, diagnostics: Iterable[Diagnostic]) -> CheckError:
    reason = next(found.message for found in diagnostics if found.severity == "error")
    message = f"the program in {name} cannot be compared with this one: {reason}"
    advice = 'pass the plugins that it uses; to load it unchecked, pass `may_differ=["wiring"]`'
    return _error(message, Span(graph.source, 0, 0), advice)


def disagreement(fit: Fit, copy: Transfer, name: str) -> CheckError:
    """For two stored tensors that fill one weight, and turn out to differ."""
    owner = fit.owner(copy.key)
    first = next(each for each in fit.transfers if fit.owner(each.key) == owner)
    message = (
        f"{name} has different values in `{first.source}` and `{copy.source}`, which both fill `{owner}`"
    )
    tied = next((key for key in (copy.key, first.key) if key != owner), None)
    advice = f"remove the tie of `{tied}`, or {_SKIP}" if tied else "ignore one of them with a rule"
    return _error(message, _span_of(fit.graph, tied or owner), advice)


def overflow(fit: Fit, transfer: Transfer, name: str) -> CheckError:
    message = f"{name} has values in `{transfer.source}` that are too large for float16"
    return _error(message, _span_of(fit.graph, transfer.key), "use bfloat16 or float32")


class _Report:
    def __init__(self, fit: Fit, name: str) -> None:
        self.fit, self.name = fit, name
        self.mapping_span = fit.mapping.span if fit.mapping else Span(fit.graph.source, 0, 0)

    def diagnostics(self) -> Iterator[Diagnostic]:
        fit = self.fit
        for rule, (source, reason) in fit.refused_rules.items():
            message = f'the rule "{rule.pattern}" fails on `{shorten(source, _LONGEST_KEY)}`: {reason}'
            yield Diagnostic("E_WEIGHTS", message, rule.span or self.mapping_span)
        for glob, action in fit.idle_globs.items():
            layers = {key.rpartition(".")[0] for key in (*fit.shapes, *fit.stored)}
            fixes = tuple(Fix(f"did you mean `{name}`?") for name in _nearest(glob, sorted(layers)))
            message = f"`{glob}` is to be {action}, but matches nothing in the network or in {self.name}"
            yield Diagnostic("E_WEIGHTS", message, Span(fit.graph.source, 0, 0), fixes=fixes)
        misshapen, mistyped = ({each.key: each for each in kind} for kind in (fit.misshapen, fit.mistyped))
        depths = self._depths()
        yield from self._listed(
            misshapen,
            "has another shape for {}",
            lambda key: self._misshapen(misshapen[key]),
            "set the params to the checkpoint's sizes; to adapt a layer, name it in `resize=[...]` or "
            f"`--resize`; to start it afresh, {_SKIP}",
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
            describe(first)
            + (f" (and {len(others):,} more like it)" if others else "")
            + self._candidates(first)
            for first, *others in families[:_MOST_NOTES]
        ]
        rest = sum(map(len, families[_MOST_NOTES:]))
        notes = (*lines[1:], f"and {rest:,} more") if rest else tuple(lines[1:])
        first = families[0][0]
        span = _span_of(self.fit.graph, first) if first in self.fit.shapes else self.mapping_span
        message = f"{self.name} {heading.format(count(sum(map(len, families)), 'weight'))}: {lines[0]}"
        yield Diagnostic("E_WEIGHTS", message, span, notes=notes, fixes=(Fix(advice),))

    def _depths(self) -> str:
        """Advice for a checkpoint whose loops ran another number of times."""
        ours = run_counts(self.fit.shapes)
        theirs = run_counts(key for route in self.fit.routes.values() for key in route.keys if key)
        unequal = (
            f"the checkpoint has {theirs[name]} of `{name}` and the network {ours[name]}; match the depth"
            for name in ours
            if theirs.get(name, ours[name]) != ours[name]
        )
        return next(unequal, "")

    def _misshapen(self, transfer: Transfer) -> str:
        route, stored = transfer.route, self.fit.stored[transfer.source].shape
        wanted = self.fit.shapes[transfer.key]
        steps = ["transposed"] if route.transpose else []
        if route.split:
            steps.append(f"split in {len(route.keys)}")
        if any(part.slots for part in route.parts):
            parts = sum(each.key == transfer.key for each in self.fit.transfers)
            steps.append(f"joined as one of {count(parts, 'tensor')}")
        source = "the checkpoint's" if transfer.source == transfer.key else f"`{transfer.source}`"
        line = f"`{transfer.key}` is {list(wanted)}, but {source} is {list(stored)}"
        if self.fit.owner(transfer.key) in self.fit.resizable:
            line = f"{line}, which `resize` cannot adapt"
        if steps:
            return f"{line} before it is {' and '.join(steps)}"
        return f"{line}, its transpose" if len(wanted) == 2 and stored == wanted[::-1] else line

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
    spans = (layer.span for layer in flatten(graph).layers if f"{key}.".startswith(f"{layer.path}."))
    return next(spans, Span(graph.source, 0, 0))
