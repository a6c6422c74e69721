"""Sets a program's params from a `config.json`, and refuses one that the program cannot honour."""

import json
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from netdsl.diagnostics.diagnostic import Diagnostic, Fix, Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing
from netdsl.evaluator import config_spellings as spellings
from netdsl.evaluator.config_entries import entries_of
from netdsl.evaluator.options import GivenConfig
from netdsl.ir.config_entries import ConfigEntry
from netdsl.syntax import tree
from netdsl.syntax.parser import Program

#: Keys that change the function of any model, with the values that do not. A program may declare them.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "per_layer_config": ({}, []),
    "pruned_heads": ({},),
}
#: What `may_differ` calls the setting behind a key, where the checks of single layers have a name for it.
_SETTINGS = dict.fromkeys((*spellings.ACTIVATION_KEYS, "feed_forward_proj"), "activation") | {
    **dict.fromkeys(("is_causal", "is_decoder", "use_bidirectional_attention"), "causal"),
    **dict.fromkeys(("query_pre_attn_scalar", "scale_attn_weights"), "scale"),
    "scale_attn_by_inverse_layer_idx": "scale",
    "partial_rotary_factor": "rope_dim",
    "rope_type": "rope_scaling",
    "sliding_window": "window_size",
    "attn_logit_softcapping": "logit_softcap",
}


class Configuring:
    """One program meeting one config."""

    def __init__(self, program: Program, given: GivenConfig) -> None:
        self._program, self._given = program, given
        self._errors: list[Diagnostic] = []
        self._node = next(iter(tree.declarations(program.body, "config")), None)
        #: The values that the config gives to params.
        self.params: dict[str, Any] = {}
        try:
            entries = list(entries_of(self._node, tree.param_names(program.body))) if self._node else []
        except Refusal:
            # The declaration reports this when it runs.
            entries = []
        for entry, _ in entries:
            if entry.form == "rope":
                self._read_rope(entry)
            elif entry.params and not _is_named(given.unread, entry.key, *entry.params):
                self._read(entry)

    def _read(self, entry: ConfigEntry) -> None:
        (param,), value = entry.params, spellings.value_of(self._given.values, entry.key)
        if value is ...:
            self.params.update(zip(entry.params, entry.default, strict=False))
        elif entry.form == "param":
            self.params[param] = value
        elif matches := [ours for theirs, ours in entry.choices if theirs == value]:
            self.params[param] = matches[0]
        else:
            self._refuse(entry.span, entry.key, value, [theirs for theirs, _ in entry.choices])

    def _read_rope(self, entry: ConfigEntry) -> None:
        theta, scaling = entry.params
        rope = spellings.rope_of(self._given.values, entry.key.partition(".")[2])
        if not _is_named(self._given.unread, "rope_theta", theta):
            self.params[theta] = rope.get("rope_theta", *entry.default)
        if _is_named(self._given.unread, "rope_type", scaling):
            return
        kind = rope["rope_type"]
        if kind in spellings.UNSCALED:
            self.params[scaling] = {}
        elif kind not in spellings.SCALINGS:
            self._refuse(entry.span, "rope_type", kind, ["default", *spellings.SCALINGS])
        elif absent := {"factor", *(spellings.FACTORS if kind == "longrope" else ())} - rope.keys():
            self._refuse(entry.span, min(absent), None, [])
        else:
            if not (rope.get("mscale") and rope.get("mscale_all_dim")):
                # `transformers` passes over either of them alone.
                rope = {key: value for key, value in rope.items() if "mscale" not in key}
            options = {name: rope[key] for name, key in spellings.SCALINGS[kind].items() if key in rope}
            self.params[scaling] = {"rope_scaling": kind, **options}

    def errors(self, entries: Iterable[ConfigEntry]) -> Iterator[Diagnostic]:
        """`entries` are those of the checked program, which have the values of the fixed ones."""
        if self._node is None:
            advice = Fix('say which keys set which params: `config: {"hidden_size": width}`')
            message = f"the program has no `config` declaration, so {self._given.name} can set nothing"
            yield Diagnostic("E_CONFIG", message, Span(self._program.source, 0, 0), fixes=(advice,))
            return
        head = self._node.span._replace(end=self._node.span.start + len("config"))
        accepted = {key: (head, values) for key, values in _NEUTRAL.items()}
        for entry in entries:
            accepted.pop(entry.key, None)
            if entry.form == "fixed":
                (value,) = entry.values
                accepted[entry.key] = entry.span, value if type(value) is tuple else (value,)
        for key, (span, values) in accepted.items():
            found = spellings.value_of(self._given.values, key)
            if found not in (None, ..., *(spellings.usual_form(key, value) for value in values)):
                self._refuse(span, key, found, values)
        # The rest says little about a config of another family.
        yield from [each for each in self._errors if '"model_type":' in each.message] or self._errors

    def _refuse(self, span: Span, key: str, value: Any, accepted: Iterable[Any]) -> None:
        if _is_named(self._given.may_differ, key):
            return
        message = f'{self._given.name} has "{key}": {_json(value)}, which this network does not compute'
        fixes = [f"it computes {listing(map(_json, accepted))}"] if accepted else []
        if self._given.has_weights:
            name = _SETTINGS.get(key, key)
            fixes.append(f'to depart from it, pass `may_differ=["{name}"]` or `--may-differ {name}`')
        code = "E_WEIGHTS" if self._given.has_weights else "E_CONFIG"
        self._errors.append(Diagnostic(code, message, span, fixes=tuple(map(Fix, fixes))))


def _is_named(globs: Iterable[str], key: str, *params: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs for name in (key, _SETTINGS.get(key, key), *params))


def _json(value: Any) -> str:
    return json.dumps(value, default=repr)[:60]
