"""Where a network's function departs from that of a checkpoint whose shapes fit, and how to mend it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from math import isclose
from typing import Any, NamedTuple

from netdsl.checkpoints.fit import covers
from netdsl.checkpoints.layers import Layer, argument_name, flatten, settings_of
from netdsl.diagnostics.diagnostic import Diagnostic, Fix
from netdsl.diagnostics.wording import count
from netdsl.evaluator.check import check
from netdsl.evaluator.options import Options
from netdsl.ir.graph import Graph

#: The name in `may_differ` for which layers there are and how they are joined.
WIRING = "wiring"
_SCALING = ("rope_scale", "rope_original_length", "rope_low_freq_factor", "rope_high_freq_factor")
#: A wrong value of the key makes these wrong too, so they are not reported with it.
_FOLLOWERS = {
    "heads": ("head_dim", "scale", "rope_dim"),
    "head_dim": ("scale", "rope_dim"),
    "rope_scaling": (*_SCALING, "rope_attention_factor", "rope_short_factor", "rope_long_factor"),
    "rope_scale": ("rope_attention_factor",),
}
_MOST_ERRORS = 12
_MOST_TRIALS = 6


class Difference(NamedTuple):
    layer: Layer
    setting: str
    message: str
    found: Any = None
    wanted: Any = None
    #: What to do, if that is not to give the setting the wanted value.
    advice: str = ""

    def is_allowed(self, may_differ: Iterable[str]) -> bool:
        own = argument_name(self.layer.operation, self.setting) or self.setting
        return any(
            fnmatchcase(self.setting, name) or own == name or covers(name, self.layer.path)
            for name in may_differ
        )


def is_same(found: Any, wanted: Any) -> bool:
    """A config may hold a number that has been through float32."""
    if type(found) in (int, float) and type(wanted) in (int, float) and float in (type(found), type(wanted)):
        return abs(wanted) < 1e300 and isclose(found, wanted, rel_tol=1e-6)
    return bool(found == wanted)


def followers(unequal: Iterable[str], found: Mapping[str, Any], wanted: Mapping[str, Any]) -> set[str]:
    names = {name for cause in unequal for name in _FOLLOWERS.get(cause, ())}
    if all(each.get("kv_heads") == each.get("heads") for each in (found, wanted)):
        names.add("kv_heads")
    return names


def scaling_advice(setting: str, wanted: Mapping[str, Any]) -> str:
    """A kind of RoPE scaling comes with several arguments."""
    counts = {"linear": 2, "yarn": 3, "dynamic": 3, "llama3": 5}
    if setting != "rope_scaling" or wanted[setting] not in counts:
        return ""
    names = [name for name in (setting, *_SCALING) if wanted.get(name) is not None]
    used = names[: counts[wanted[setting]]]
    return f"pass {', '.join(f'`{name}={literal(wanted[name])}`' for name in used)}"


def literal(value: Any) -> str:
    return f'"{value[:60]}"' if isinstance(value, str) else str(value)[:60]


def params_advice(params: Mapping[str, Any]) -> str:
    flags = " ".join("--set " + f"{name}={value}".replace(" ", "")[:100] for name, value in params.items())
    items = ", ".join(f'"{name}": {literal(value)}' for name, value in params.items())
    return f"use `{flags}`, or `params={{{items}}}`"


def report(differences: Iterable[Difference], graph: Graph, options: Options) -> Iterator[Diagnostic]:
    """One error for all the layers that a call of the program gets wrong in one way."""
    groups: dict[object, list[Difference]] = {}
    for each in differences:
        groups.setdefault((each.setting, repr(each.found), repr(each.wanted), each.advice), []).append(each)
    for first, *others in list(groups.values())[:_MOST_ERRORS]:
        notes = (f"the same holds for {count(len(others), 'more layer')}",) if others else ()
        allow = f'if you mean it, pass `may_differ=["{first.setting}"]` or `--may-differ {first.setting}`'
        fixes = (Fix(first.advice or _mend(first, graph, options)), Fix(allow))
        yield Diagnostic("E_WEIGHTS", first.message, first.layer.span, notes=notes, fixes=fixes)


def _mend(difference: Difference, graph: Graph, options: Options) -> str:
    value, called = literal(difference.wanted), difference.layer.called
    if param := _param_behind(difference, graph, options):
        return params_advice({param: difference.wanted})
    name = argument_name(called, difference.setting)
    if name is None:
        return f"use a layer whose {difference.setting} is {value} in place of `{called.operator.name}`"
    words = getattr(called.operator.by_name[name], "words", None)
    if words and difference.wanted not in words:
        return (
            f"`{called.operator.name}` has no {name} {value}, so it cannot compute this checkpoint's function"
        )
    return f"pass `{name}={value}` to `{called.operator.name}`"


def _param_behind(difference: Difference, graph: Graph, options: Options) -> str | None:
    """Of the params that have the wrong value, the one that is seen to change the setting."""
    layer, written = difference.layer, set(re.findall(r"\w+", difference.layer.span.text))
    suspects = [name for name, value in graph.params.items() if _is_identical(value, difference.found)]
    suspects.sort(key=lambda name: (name != difference.setting, name not in written))
    for name in suspects[:_MOST_TRIALS]:
        trial = options._replace(params={**options.params, name: difference.wanted})
        analysis = check(graph.source, trial, advise=False)
        if not analysis.ok:
            # `heads` and `kv_heads` may have to change at once.
            if difference.setting.endswith("heads") and name in written:
                return name
            continue
        changed = (
            settings_of(each.operation) for each in flatten(analysis.graph).layers if each.path == layer.path
        )
        if is_same(next(changed, {}).get(difference.setting, difference.found), difference.wanted):
            return name
    return None


def _is_identical(value: Any, other: Any) -> bool:
    return is_same(value, other) and isinstance(value, bool) == isinstance(other, bool)
