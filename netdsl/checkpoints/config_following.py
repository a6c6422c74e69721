"""Gives a network the params of the checkpoint that it is about to load."""

from collections.abc import Sequence
from typing import Any

from netdsl.checkpoints.choosing import Choices, Contents
from netdsl.checkpoints.fit import covers
from netdsl.checkpoints.saved_format import holds_program
from netdsl.diagnostics.error import CheckError
from netdsl.evaluator.check import check
from netdsl.evaluator.config_spellings import NOISE
from netdsl.evaluator.options import GivenConfig, Options
from netdsl.evaluator.program import Outcome
from netdsl.ir.graph import Graph
from netdsl.syntax.parser import Program, parse


def follow_config(
    graph: Graph, options: Options, contents: Contents, choices: Choices
) -> tuple[Outcome, Options] | None:
    """The program checked again under the checkpoint's config. None if it does not speak of that config."""
    if not graph.config or not contents.config or holds_program(contents.metadata):
        return None
    for entry in graph.config:
        if entry.key == "model_type" and entry.form == "fixed":
            (families,) = entry.values
            if contents.config.get(entry.key) not in (families if type(families) is tuple else (families,)):
                return None
    # The head decides what the network gives, which loading weights must not change.
    values = {key: value for key, value in contents.config.items() if key != "architectures"}
    name, free = f"the config.json of {contents.name}", choices.may_differ
    # Nor must it make a model in training mode random.
    given = GivenConfig(name, values, may_differ=free, unread=(*free, *NOISE), has_weights=True)
    # The imported files are those that were checked, whatever has happened to them since.
    program = parse(graph.source)
    options = options._replace(config=given, read=lambda path, _: graph.imports[path])
    outcome = check(program, options)
    if not outcome.ok:
        raise CheckError(outcome.diagnostics)
    if kept := _sizes_of_new_layers(program, graph, outcome.graph, options, (*choices.skip, *choices.resize)):
        options = options._replace(params={**kept, **options.params})
        outcome = check(program, options)
    return outcome, options


def _sizes_of_new_layers(
    program: Program, ours: Graph, theirs: Graph, options: Options, globs: Sequence[str]
) -> dict[str, Any]:
    """The params that size only layers which are not taken as they are, such as a new head's classes."""

    def is_new(graph: Graph, key: str) -> bool:
        return any(covers(glob, graph.ties.get(key, key)) for glob in globs)

    kept = {}
    for name, value in theirs.configured.items() if globs else ():
        if type(value) is int and value != ours.params[name]:
            trial = check(program, options._replace(params={**options.params, name: ours.params[name]}))
            changed = trial.graph.weights().items() ^ theirs.weights().items() if trial.ok else set()
            if changed and all(is_new(trial.graph, key) for key, _ in changed):
                kept[name] = ours.params[name]
    return kept
