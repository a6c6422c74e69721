"""What `check` and `build` say of a checkpoint that fits."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from netdsl.checkpoints.fit import Fit
from netdsl.diagnostics.wording import count

_MOST_NAMES = 8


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
    #: How each resized weight was made.
    adapted: dict[str, str]
    #: For an edited program: the saved key of each weight that has another now, and the saved keys left over.
    moved: dict[str, str]
    dropped: list[str]
    #: How many of the network's weights are as they were stored.
    kept: int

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

    def changes(self) -> Iterator[str]:
        """A line for each way in which weights are not simply loaded. There are none if all are."""
        kinds = {
            "moved": [f"{old} -> {new}" for new, old in self.moved.items()],
            "adapted": [f"{key} ({how})" for key, how in self.adapted.items()],
            "new": self.skipped,
            "dropped": self.dropped,
        }
        if any(kinds.values()):
            yield f"  kept: {count(self.kept, 'weight')}"
            yield from (f"  {kind}: {_first_few(names)}" for kind, names in kinds.items() if names)


def _first_few(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def summary(fit: Fit, name: str) -> Summary:
    slices = sum(len(names) - 1 for names in fit.routing.slices.values())
    filled = {fit.owner(transfer.key) for transfer in fit.transfers}
    return Summary(
        name,
        fit.mapping.name if fit.mapping else None,
        loaded=len(fit.routes) - len(fit.ignored) - slices + len(fit.folds),
        ignored=fit.ignored,
        skipped=[key for key in fit.skipped if key in fit.left_out],
        copies=[copy.source for copy in fit.copies],
        adapted={key: str(resizing) for key, resizing in fit.resized.items()},
        moved={each.key: each.source for each in fit.transfers if fit.moves and each.key != each.source},
        dropped=[source for source in fit.ignored if fit.moves.get(source, source) is None],
        kept=sum(key not in fit.resized for key in filled),
    )
