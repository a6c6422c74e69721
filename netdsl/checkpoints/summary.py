"""What `check` says of a checkpoint that fits."""

from typing import Any, NamedTuple

from netdsl.checkpoints.fit import Fit
from netdsl.diagnostics.wording import count


class Summary(NamedTuple):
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
        if self.ignored:
            facts.append(f"{len(self.ignored):,} ignored")
        if self.skipped:
            facts.append(f"{count(len(self.skipped), 'weight')} skipped")
        if self.copies:
            facts.append(f"{count(len(self.copies), 'copy', 'copies')} to compare on loading")
        through = f" as `{self.mapping}`" if self.mapping else ""
        return f"Weights: {self.source} fits{through} ({', '.join(facts)})"


def summary(fit: Fit, name: str) -> Summary:
    slices = sum(len(names) - 1 for names in fit.routing.slices.values())
    loaded = len(fit.routes) - len(fit.ignored) - slices + len(fit.folds)
    copies = [copy.source for copy in fit.copies]
    return Summary(name, fit.mapping.name if fit.mapping else None, loaded, fit.ignored, fit.skipped, copies)
