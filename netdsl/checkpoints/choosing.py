"""Finds the one way in which a checkpoint fits a network, or says why there is none."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from netdsl.checkpoints import errors
from netdsl.checkpoints.config_check import config_differences
from netdsl.checkpoints.configs import Config
from netdsl.checkpoints.differences import WIRING, Difference, report
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.headers import Stored
from netdsl.checkpoints.layers import flatten
from netdsl.checkpoints.program_check import ambiguous_positions, program_differences
from netdsl.checkpoints.saved_format import from_metadata, holds_program
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.wording import listing
from netdsl.evaluator.options import Options
from netdsl.ir.graph import Graph
from netdsl.ir.key_rules import KeyMapping, Rule

#: The names that torch's wrappers put into keys: `torch.compile`, FSDP and activation checkpointing.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
#: In `mapping=`, the network's own keys, and the `weights` declaration that has no name.
_OWN, _UNNAMED = "own", "weights"


class Contents(NamedTuple):
    """All that is known of a checkpoint before its values are read."""

    name: str
    stored: Mapping[str, Stored]
    metadata: Mapping[str, str]
    config: Config
    #: If it holds several state dicts, the name that the keys of each start with.
    parts: tuple[str, ...] = ()
    #: The tensors that need no place in the network: a module's buffers that are not in its state dict.
    optional: frozenset[str] = frozenset()


class Choices(NamedTuple):
    """What the user has said about a checkpoint."""

    skip: tuple[str, ...] = ()
    may_differ: tuple[str, ...] = ()
    mapping: str | None = None

    @classmethod
    def of(cls, skip: Iterable[str], may_differ: Iterable[str], mapping: str | None) -> "Choices":
        return cls(
            _names(skip, "skip takes names of layers or weights, such as ['head']"),
            _names(may_differ, "may_differ takes names of settings or layers, such as ['rope_theta']"),
            mapping,
        )

    @property
    def wants_config(self) -> bool:
        return "*" not in self.may_differ


def _names(given: Any, usage: str) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{usage}, not {given!r}")
    return names


def find_fit(graph: Graph, options: Options, contents: Contents, choices: Choices) -> Fit:
    parts = [part for part in contents.parts if part not in choices.skip]
    left_out = tuple(Rule(f"^{part}", (None,)) for part in contents.parts if part not in parts)
    unwrapping = tuple(_unwrapping(contents.stored, parts if len(parts) == 1 else []))
    skip = [glob for glob in choices.skip if glob not in contents.parts]
    fits = []
    for mapping in mappings_called(graph, choices.mapping):
        rules = mapping.rules if mapping else ()
        fit = Fit(graph, contents.stored, mapping, skip, (*left_out, *rules), contents.optional)
        if fit.faults and unwrapping:
            # A mapping may know the wrappers' names, or may take off another name that lies before them.
            rules = (*left_out, *unwrapping, *rules, *unwrapping)
            unwrapped = Fit(graph, contents.stored, mapping, skip, rules, contents.optional)
            fit = min(fit, unwrapped, key=_distance)
        fits.append(fit)

    function = _FunctionCheck(graph, options, contents, choices)
    whole = [fit for fit in fits if not fit.faults]
    right = [fit for fit in whole if not function.differences(fit)]
    if not right:
        nearest = min(fits, key=_distance)
        if nearest.faults and len(parts) > 1:
            raise errors.several_state_dicts(graph, contents.name, parts)
        differences = [d for d in function.differences(nearest) if not nearest.faults or d.setting != WIRING]
        raise CheckError([*report(differences, graph, options), *errors.misfit(nearest, contents.name)])
    # A saved model has its program to show that the first is right.
    rival = next((fit for fit in right if fit.placement != right[0].placement), None)
    if rival and not holds_program(contents.metadata):
        raise errors.two_ways(
            right[0], rival, contents.name, mapping_label(right[0].mapping), mapping_label(rival.mapping)
        )
    return right[0]


def _distance(fit: Fit) -> tuple[int, int]:
    """The mapping that was meant for a checkpoint is the one that knows its names, whatever its sizes."""
    return len(fit.missing) + len(fit.unexpected), fit.faults


def mapping_label(mapping: KeyMapping | None) -> str:
    return _OWN if mapping is None else mapping.name or _UNNAMED


def mappings_called(graph: Graph, wanted: str | None) -> list[KeyMapping | None]:
    mappings: list[KeyMapping | None] = [None, *graph.mappings]
    chosen = [mapping for mapping in mappings if wanted in (None, mapping_label(mapping))]
    if not chosen:
        raise errors.no_such_mapping(
            graph, wanted, listing(f"`{mapping_label(mapping)}`" for mapping in mappings)
        )
    return chosen


def _unwrapping(keys: Iterable[str], parts: list[str]) -> Iterator[Rule]:
    """Rules that take off what was put around the model when it was saved."""
    keys = list(keys)
    yield from (Rule(f"^{part}", ("",)) for part in parts)
    for name in (*_WRAPPERS, "module"):
        # A rule takes off one name. `module`, of data parallelism, counts only at the start.
        depth = max((key.split(".").count(name) for key in keys), default=0)
        yield from [Rule(name if name in _WRAPPERS else f"^{name}", ("",))] * min(depth, 4)


class _FunctionCheck:
    """Whether the network computes what the checkpoint's model did, as far as the checkpoint tells."""

    def __init__(self, graph: Graph, options: Options, contents: Contents, choices: Choices) -> None:
        self.graph, self.options, self.contents, self.choices = graph, options, contents, choices
        self._flat = flatten(graph)

    def differences(self, fit: Fit) -> list[Difference]:
        if not self.choices.wants_config:
            return []
        contents, found = self.contents, list(ambiguous_positions(self._flat, fit))
        if not holds_program(contents.metadata):
            found += config_differences(self._flat, fit, contents.config, contents.name)
        elif self._saved:
            found += program_differences(self._flat, fit, *self._saved, contents.name)
        return [each for each in found if not each.is_allowed(self.choices.may_differ)]

    @cached_property
    def _saved(self) -> tuple[Graph, dict[str, Any]] | None:
        recipe, _, changes = from_metadata(self.contents.metadata, self.contents.name)
        analysis, _ = recipe.check(self.options.registry.plugins)
        if analysis.ok:
            return analysis.graph, changes.setting_values()
        if WIRING in self.choices.may_differ:
            return None
        raise errors.unreadable_program(self.graph, self.contents.name, analysis.diagnostics)
