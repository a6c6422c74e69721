"""Finds the one way in which a checkpoint fits a network, or says why there is none."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from netdsl.checkpoints import errors
from netdsl.checkpoints.config_check import config_differences
from netdsl.checkpoints.configs import Config
from netdsl.checkpoints.differences import WIRING, Difference, report
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.headers import Stored
from netdsl.checkpoints.layers import flatten
from netdsl.checkpoints.moved_layers import is_edited, moves_between
from netdsl.checkpoints.param_search import fitting_params
from netdsl.checkpoints.program_check import ambiguous_positions, program_differences
from netdsl.checkpoints.saved_format import from_metadata, holds_program
from netdsl.diagnostics.error import CheckError
from netdsl.evaluator.options import Options
from netdsl.ir.graph import Graph
from netdsl.ir.key_rules import KeyMapping, Rule
from netdsl.ir.names import is_automatic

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
    #: The network of a built model that serves as a checkpoint.
    program: Graph | None = None


class Choices(NamedTuple):
    """What the user has said about a checkpoint."""

    skip: tuple[str, ...] = ()
    may_differ: tuple[str, ...] = ()
    mapping: str | None = None
    resize: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, skip: Iterable[str], may_differ: Iterable[str], mapping: str | None, resize: Iterable[str] = ()
    ) -> "Choices":
        return cls(
            _names(skip, "skip takes names of layers or weights, such as ['head']"),
            _names(may_differ, "may_differ takes names of settings or layers, such as ['rope_theta']"),
            mapping,
            _names(resize, "resize takes names of layers or weights, such as ['embed']"),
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
    fits = list(_fits(graph, contents, choices))
    function = _FunctionCheck(graph, options, contents, choices)
    right = [fit for fit in fits if not fit.faults and not function.differences(fit)]
    if not right:
        nearest = min(fits, key=_distance)
        followed = _followed(graph, function.saved_graph, contents, choices)
        if followed and not followed.faults and not function.differences(followed):
            return followed
        raise _refusal(min(nearest, followed or nearest, key=_distance), function)
    # A saved model has its program to show that the first is right.
    rival = next((fit for fit in right if fit.placement != right[0].placement), None)
    if rival and not holds_program(contents.metadata):
        labels = mapping_label(right[0].mapping), mapping_label(rival.mapping)
        raise errors.two_ways(right[0], rival, contents.name, *labels)
    return right[0]


def nearest_fit(graph: Graph, contents: Contents, choices: Choices) -> Fit:
    """By keys and shapes alone, and whatever its faults."""
    return min(_fits(graph, contents, choices), key=_distance)


def _fits(graph: Graph, contents: Contents, choices: Choices) -> Iterator[Fit]:
    """One for the network's own keys, and one for each mapping."""
    parts = [part for part in contents.parts if part not in choices.skip]
    left_out = tuple(Rule(f"^{part}", (None,)) for part in contents.parts if part not in parts)
    unwrapping = tuple(_unwrapping(contents.stored, parts if len(parts) == 1 else []))
    skip = [glob for glob in choices.skip if glob not in contents.parts]
    for mapping in mappings_called(graph, choices.mapping):
        rules = mapping.rules if mapping else ()
        under = partial(
            Fit, graph, contents.stored, mapping, skip, optional=contents.optional, resize=choices.resize
        )
        fit = under((*left_out, *rules))
        if fit.faults and unwrapping:
            # A mapping may know the wrappers' names, or may take off another name that lies before them.
            fit = min(fit, under((*left_out, *unwrapping, *rules, *unwrapping)), key=_distance)
        yield fit


def _followed(graph: Graph, saved: Graph | None, contents: Contents, choices: Choices) -> Fit | None:
    """The fit in which a saved model's weights follow their layers, if the program was edited and any do."""
    if saved is None or choices.mapping or not is_edited(saved, graph):
        return None
    moves, stored = moves_between(saved, graph, choices.skip), dict(contents.stored)
    for key, owner in saved.ties.items():
        if moves[key] and moves[key] not in graph.ties and owner in stored:
            stored.setdefault(key, stored[owner])
    fit = Fit(graph, stored, None, choices.skip, (), contents.optional, choices.resize, moves)
    return fit if fit.transfers else None


def _refusal(fit: Fit, function: "_FunctionCheck") -> CheckError:
    graph, options, contents, choices = fit.graph, function.options, function.contents, function.choices
    parts = [part for part in contents.parts if part not in choices.skip]
    if fit.faults and len(parts) > 1:
        return errors.several_state_dicts(graph, contents.name, parts)
    skip = [glob for glob in choices.skip if glob not in contents.parts]
    stored = fit.stored if fit.moves else contents.stored

    def refit(other: Graph) -> Fit:
        return Fit(other, stored, fit.mapping, skip, fit.rules, contents.optional, choices.resize, fit.moves)

    saved = function.saved_graph
    params = fitting_params(fit, options, refit, saved.params if saved else {}) if fit.faults else None
    differences = [each for each in function.differences(fit) if not fit.faults or each.setting != WIRING]
    return CheckError([*report(differences, graph, options), *errors.misfit(fit, contents.name, params)])


def _distance(fit: Fit) -> tuple[int, int]:
    """The mapping that was meant for a checkpoint is the one that knows its names, whatever its sizes."""
    return len(fit.missing) + len(fit.unexpected), fit.faults


def mapping_label(mapping: KeyMapping | None) -> str:
    return _OWN if mapping is None else mapping.name or _UNNAMED


def mappings_called(graph: Graph, wanted: str | None) -> list[KeyMapping | None]:
    mappings: list[KeyMapping | None] = [None, *graph.mappings]
    chosen = [mapping for mapping in mappings if wanted in (None, mapping_label(mapping))]
    if not chosen:
        raise errors.no_such_mapping(graph, wanted, map(mapping_label, mappings))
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
        # Aligning the two programs tells which of several like layers is new, unless one is skipped.
        skips_by_position = any(is_automatic(name) for glob in self.choices.skip for name in glob.split("."))
        is_aligned = fit.moves and not skips_by_position
        contents = self.contents
        found = [] if is_aligned else list(ambiguous_positions(self._flat, fit))
        if fit.moves and contents.program:
            found += program_differences(self._flat, fit, contents.program, {}, contents.name)
        elif not holds_program(contents.metadata):
            found += config_differences(self._flat, fit, contents.config, contents.name)
        elif self._saved:
            found += program_differences(self._flat, fit, *self._saved, contents.name)
        allowed = self.choices.may_differ
        return [each for each in found if not each.is_allowed(allowed) and not _is_resizing(each, fit)]

    @property
    def saved_graph(self) -> Graph | None:
        saved = self._saved if holds_program(self.contents.metadata) else None
        return saved[0] if saved else self.contents.program

    @cached_property
    def _saved(self) -> tuple[Graph, dict[str, Any]] | None:
        recipe, _, changes = from_metadata(self.contents.metadata, self.contents.name)
        analysis, _ = recipe.check(self.options.registry.plugins)
        if analysis.ok:
            return analysis.graph, changes.setting_values()
        if WIRING in self.choices.may_differ or not self.choices.wants_config:
            return None
        raise errors.unreadable_program(self.graph, self.contents.name, analysis.diagnostics)


def _is_resizing(difference: Difference, fit: Fit) -> bool:
    """A size may differ in a layer that is resized."""
    is_size = type(difference.found) is int or difference.setting == "scale"
    return is_size and any(fit.owner(key) in fit.resized for key in difference.layer.keys)
