"""What differs between two networks: layers, costs and checkpoint keys."""

from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar, Unpack

from netdsl.analysis.aligning import Change, changed_layers
from netdsl.analysis.costs import Costs, Ledger, Quantity, quantity, unknown_notes
from netdsl.api import LoadOptions
from netdsl.diagnostics.render import Styled, plain
from netdsl.diagnostics.source import printable
from netdsl.diagnostics.wording import count
from netdsl.network import Network
from netdsl.reports.table import shape_json, signature
from netdsl.shapes.dims import Shape, show_shape
from netdsl.tools.sizing.profiling import MACS_NOTE, spans_text
from netdsl.tools.sizing.quantities import columns, percent_text, text_of
from netdsl.tools.sizing.variants import Model, network_of, sharing_settings, template_of

_Note = TypeVar("_Note", bound=Hashable)
_SIGNS = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}
_LABELS = {
    "parameters": "parameters",
    "trainable_parameters": "trainable",
    "active_parameters": "active",
    "macs": "multiply-adds",
    "weight_bytes": "weights",
    "kv_cache_bytes": "KV cache",
    "inference_bytes": "inference memory",
    "training_bytes": "training memory",
}


class Keys(NamedTuple):
    """What goes wrong when the second network loads a state dict of the first."""

    missing: dict[str, Shape]
    unexpected: dict[str, Shape]
    #: The shape in the checkpoint, and the shape that is needed.
    mismatched: dict[str, tuple[Shape, Shape]]
    fitting: int

    @property
    def fit(self) -> bool:
        return not (self.missing or self.unexpected or self.mismatched)


class Difference(NamedTuple):
    """Printing it gives the report of `netdsl diff`."""

    networks: tuple[Network, Network]
    layers: list[Change]
    before: Costs
    after: Costs
    #: `after` less `before`, by the fields of `Costs`. Formulas of memory have None.
    change: dict[str, Quantity | None]
    checkpoint: Keys
    #: Names the costs that operators do not declare.
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        sides = [
            {"file": network.graph.source.name, "network": signature(network.graph), **costs._asdict()}
            for network, costs in zip(self.networks, (self.before, self.after), strict=True)
        ]
        keys = self.checkpoint
        return {
            "before": sides[0],
            "after": sides[1],
            "change": self.change,
            "notes": self.notes,
            "layers": [layer._asdict() | {"details": list(layer.details)} for layer in self.layers],
            "checkpoint": {
                "fits": keys.fit,
                "fitting": keys.fitting,
                "missing": {key: shape_json(shape) for key, shape in keys.missing.items()},
                "unexpected": {key: shape_json(shape) for key, shape in keys.unexpected.items()},
                "mismatched": {key: list(map(shape_json, pair)) for key, pair in keys.mismatched.items()},
            },
        }

    def styled(self) -> Styled:
        pieces: Styled = []
        headers = [
            "  ".join([signature(network.graph), *[f"requires {text}" for text in network.requires]])
            for network in self.networks
        ]
        if headers[0] != headers[1]:
            pieces += [("Before: ", "bold"), (f"{headers[0]}\n", ""), ("After: ", "bold")]
            pieces.append((f"{headers[1]}\n\n", ""))
        return [*pieces, *self._layers(), ("\n", ""), *self._costs(), ("\n", ""), *self._keys()]

    def _layers(self) -> Styled:
        pieces: Styled = [("Layers:", "bold"), ("\n" if self.layers else " no changes\n", "")]
        for path, layer in _folded((layer.path, layer._replace(path="")) for layer in self.layers):
            sign, style = _SIGNS[layer.kind]
            pieces += [(f"{sign} {path}", style), (f"  {layer.operation}".rstrip(), "cyan")]
            pieces.append((printable(f"  {'; '.join(layer.details)}".rstrip()) + "\n", ""))
        return pieces

    def _costs(self) -> Styled:
        lines, formulas = [["", "before", "after", "change"]], list[tuple[str, str]]()
        totals = self.before.parameters, self.after.parameters
        for field, label in _LABELS.items():
            before, after = getattr(self.before, field), getattr(self.after, field)
            is_all = field.endswith("_parameters") and (before, after) == totals
            if is_all or (field == "kv_cache_bytes" and before == after == 0):
                continue
            write = partial(text_of, field)
            if isinstance(before, int) and isinstance(after, int):
                sign, gain = "+" if after > before else "", after - before
                step = sign + write(gain) + percent_text(gain, before) if gain else "0"
                lines.append([label, write(before), write(after), step])
            elif field == "macs" and (change := self.change[field]) is not None:
                formulas += [("Change in multiply-adds: ", "bold"), (f"{write(change)}\n", "")]
        hint = "Fix the free dimensions with --dim to compare memory.\n" if formulas else ""
        notes = "\n".join([MACS_NOTE, *self.notes, hint])
        return [*columns(lines, right=(1, 2)), *formulas, (notes, "dim")]

    def _keys(self) -> Styled:
        keys = self.checkpoint
        problems = [(key, ("missing", show_shape(shape))) for key, shape in keys.missing.items()]
        problems += [(key, ("unexpected", show_shape(shape))) for key, shape in keys.unexpected.items()]
        problems += [
            (key, ("mismatched", " -> ".join(map(show_shape, p)))) for key, p in keys.mismatched.items()
        ]
        verdict = f"{count(len(problems), 'key')} would not fit, and {keys.fitting:,} would"
        pieces: Styled = [("Checkpoint: ", "bold"), (verdict if problems else "every key still fits", "")]
        for key, (kind, shapes) in _folded(problems):
            pieces += [(f"\n{kind:<10}", "yellow"), (f"  {key}  {shapes}", "")]
        return pieces

    def __repr__(self) -> str:
        return plain(self.styled())


def _folded(items: Iterable[tuple[str, _Note]]) -> list[tuple[str, _Note]]:
    """Merges paths that have the same note and differ in one run count: `h.0-11.mlp`."""
    entries = [(path.split("."), note) for path, note in items]
    for place in reversed(range(max((len(words) for words, _ in entries), default=0))):
        groups: dict[tuple[tuple[str, ...], _Note], list[int]] = {}
        for words, note in entries:
            runs = [int(word) for word in words[place : place + 1] if word.isdecimal()]
            pattern = (*words[:place], "", *words[place + 1 :]) if runs else tuple(words)
            groups.setdefault((pattern, note), []).extend(runs)
        entries = [
            ([word or spans_text(runs) for word in words], note) for (words, note), runs in groups.items()
        ]
    return [(".".join(words), note) for words, note in entries]


def diff(before: Model, after: Model, **options: Unpack[LoadOptions]) -> Difference:
    """Compares two networks or `.net` files.

    The keywords are those of `load`. Each param and dimension in them goes to the sides that declare it.
    """
    if options:
        templates = sharing_settings(template_of(before, **options), template_of(after, **options))
        before, after = (template.network() for template in templates)
    networks = network_of(before), network_of(after)
    old, new = (network.graph for network in networks)
    ledgers = [Ledger(network.variant().graph) for network in networks]
    costs = [ledger.whole() for ledger in ledgers]
    change: dict[str, Quantity | None] = {
        field: b - a if isinstance(a, int) and isinstance(b, int) else 0 if a == b else None
        for field, a, b in zip(Costs._fields, *costs, strict=True)
    }
    change["macs"] = quantity(ledgers[1].macs() - ledgers[0].macs())
    stored, needed = (graph.weights() | graph.buffers() for graph in (old, new))
    keys = Keys(
        {key: shape for key, shape in needed.items() if key not in stored},
        {key: shape for key, shape in stored.items() if key not in needed},
        {key: (stored[key], shape) for key, shape in needed.items() if stored.get(key, shape) != shape},
        sum(stored.get(key) == shape for key, shape in needed.items()),
    )
    notes = unknown_notes([*ledgers[0].unknown(), *ledgers[1].unknown()])
    return Difference(networks, changed_layers(old, new), costs[0], costs[1], change, keys, notes)
