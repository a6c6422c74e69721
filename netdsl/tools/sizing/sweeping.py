"""The costs of every combination of some settings."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice, product
from math import prod
from typing import Any, NamedTuple, Unpack

from netdsl.analysis.costs import Costs, Ledger, Unknown, unknown_notes
from netdsl.api import LoadOptions
from netdsl.diagnostics.diagnostic import Diagnostic
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.render import Styled, plain
from netdsl.diagnostics.source import printable
from netdsl.tools.sizing.profiling import MACS_NOTE
from netdsl.tools.sizing.quantities import columns, text_of
from netdsl.tools.sizing.variants import Model, Template, first_error, template_of

MOST_VARIANTS = 1_000_000
_COLUMNS = {
    "parameters": "parameters",
    "active": "active_parameters",
    "multiply-adds": "macs",
    "weights": "weight_bytes",
    "KV cache": "kv_cache_bytes",
    "inference": "inference_bytes",
    "training": "training_bytes",
}


class Variant(NamedTuple):
    """One combination. It has either costs or an error."""

    settings: dict[str, Any]
    costs: Costs | None
    error: Diagnostic | None = None
    unknown: tuple[Unknown, ...] = ()

    @property
    def reason(self) -> str | None:
        """Why the combination is invalid, on one line."""
        if self.error is None:
            return None
        advice = "".join(f"; {fix.text}" for fix in self.error.fixes[:1])
        return f"{self.error.code} at line {self.error.line}: {self.error.message}{advice}"

    def to_json(self) -> dict[str, Any]:
        costs = self.costs._asdict() if self.costs else dict.fromkeys(Costs._fields)
        facts = {"settings": self.settings, "ok": self.costs is not None, **costs, "error": self.reason}
        return facts | {"notes": unknown_notes(self.unknown)} if self.unknown else facts


class Sweep(list[Variant]):
    """The variants in order, the last setting changing fastest. Printing it gives a table."""

    def to_json(self) -> list[dict[str, Any]]:
        return [variant.to_json() for variant in self]

    def to_csv(self) -> str:
        import csv
        import io

        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        names = [f"{name} (set)" if name in (*Costs._fields, "error") else name for name in self._names()]
        writer.writerow([*names, *Costs._fields, "error"])
        for variant in self:
            costs = variant.costs or [None] * len(Costs._fields)
            writer.writerow(map(_cell, [*variant.settings.values(), *costs, variant.reason]))
        return text.getvalue()

    def styled(self) -> Styled:
        valid = [variant.costs for variant in self if variant.costs]
        fields = dict(_COLUMNS)
        if all(costs.active_parameters == costs.parameters for costs in valid):
            del fields["active"]
        if not any(costs.kv_cache_bytes for costs in valid):
            del fields["KV cache"]
        # Formulas of memory are too long for a row. CSV and JSON have them.
        formulas = {f for f in fields.values() if any(isinstance(getattr(c, f), str) for c in valid)}
        fields = {name: f for name, f in fields.items() if f not in formulas or f == "macs"}
        lines = [[*self._names(), *fields]]
        for variant in self:
            cells = [variant.reason] if variant.reason else []
            cells = cells or [text_of(field, getattr(variant.costs, field)) for field in fields.values()]
            lines.append([*map(str, variant.settings.values()), *cells])
        right = [at for at, f in enumerate(fields.values(), len(self._names())) if f not in formulas]
        hint = "\nFix the free dimensions with --dim to see memory." if formulas else ""
        notes = "\n".join([MACS_NOTE, *unknown_notes(item for variant in self for item in variant.unknown)])
        return [*columns(lines, right, ["cyan"] * len(self._names())), (f"\n{notes}{hint}", "dim")]

    def _names(self) -> list[str]:
        return list(self[0].settings) if self else []

    def __repr__(self) -> str:
        return plain(self.styled())


def _cell(value: Any) -> Any:
    """A spreadsheet must not take a setting's text for a formula."""
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip().startswith(("=", "+", "-", "@")) else printable(value)


class Grid:
    """The combinations of a sweep. Each is checked as iteration reaches it."""

    def __init__(
        self, template: Template, values: Mapping[str, Iterable[Any]], dims: Collection[str]
    ) -> None:
        """`dims` are the keys of `values` that stand for free dimensions."""
        self._template, self._dims = template, dims
        self._values = {name: self._listed(name, each) for name, each in values.items()}
        if not values:
            raise template.refusal("there is nothing to sweep: give a param and its values")
        if len(self) > MOST_VARIANTS:
            raise template.refusal(f"a sweep has at most {MOST_VARIANTS:,} combinations")

    def _listed(self, name: str, values: Iterable[Any]) -> Sequence[Any]:
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise self._template.refusal(f"`{name}` needs a list of values to sweep, not {values!r}")
        if not (listed := list(islice(values, MOST_VARIANTS + 1))):
            raise self._template.refusal(f"the range of `{name}` is empty")
        return listed

    def __len__(self) -> int:
        return min(prod(map(len, self._values.values())), MOST_VARIANTS + 1)

    def __iter__(self) -> Iterator[Variant]:
        for combination in product(*self._values.values()):
            settings = dict(zip(self._values, combination, strict=True))
            params = {name: value for name, value in settings.items() if name not in self._dims}
            dims = {name: settings[name] for name in self._dims}
            analysis = self._template.setting(params, dims).attempt()
            # The checker has read the values that were typed as text.
            taken = analysis.graph.params
            settings |= {n: taken[n] for n in params if type(taken.get(n)) in (int, float, bool, str, tuple)}
            if not analysis.ok:
                yield Variant(settings, None, first_error(analysis.diagnostics))
                continue
            try:
                ledger = Ledger(analysis.graph)
                yield Variant(settings, ledger.whole(), unknown=tuple(ledger.unknown()))
            except CheckError as error:
                yield Variant(settings, None, error.diagnostics[0])


def sweep(model: Model, values: Mapping[str, Iterable[Any]], **options: Unpack[LoadOptions]) -> Sweep:
    """The costs of every combination of `values`, such as `{"width": [256, 512], "T": [128, 1024]}`.

    A key is a param or a free dimension. An invalid combination has an `error` in place of its `costs`. The
    other keywords are those of `load`, and hold for every combination.
    """
    template = template_of(model, **options)
    return Sweep(Grid(template, values, values.keys() & template.free_dimensions()))
