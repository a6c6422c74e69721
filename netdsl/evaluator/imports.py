"""`from "blocks.net" import name`, and finding the files that imports name."""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from netdsl import limits
from netdsl.builder.failures import POISON, AlreadyReported
from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source
from netdsl.diagnostics.wording import listing, respelling
from netdsl.evaluator import arithmetic
from netdsl.evaluator.annotations import new_dimensions
from netdsl.evaluator.declarations import name_of
from netdsl.evaluator.params import Params
from netdsl.evaluator.statements import Interpreter, TopLevel
from netdsl.evaluator.values import Environment
from netdsl.syntax import tree
from netdsl.syntax.parser import Program, parse
from netdsl.syntax.reading import SHIPPED, located

if TYPE_CHECKING:
    from netdsl.evaluator.networks import NetworkCall


class Library(NamedTuple):
    environment: Environment
    params: Params


class Imports:
    def __init__(self, interpreter: Interpreter, main: Source) -> None:
        self.interpreter, self.state = interpreter, interpreter.state
        self.sources: dict[str, Source] = {}
        self._programs: dict[str, Program | None] = {}
        #: The files that ran with their params' defaults.
        self._libraries: dict[Source, Library] = {}
        self.network_calls: list[NetworkCall] = []
        #: What the main file imports from libraries.
        self.uses: list[tuple[tree.Import, Library]] = []
        self._under_way = [main]

    def run(self, params: Params, node: tree.Import) -> None:
        """`params` are those of the importing file."""
        environment, library, network = self.interpreter.expressions.environment, None, POISON
        try:
            if node.network:
                network = self._network(node, node.network)
            else:
                library = self._library(params, node)
        except (Refusal, AlreadyReported) as error:
            self.state.reporter.fail(error)
        if node.network:
            environment.assign(node.network.name, network)
        for name, alias in node.names:
            value: Any = POISON
            if library and name.name in library.values:
                value = library.values[name.name]
            elif library and name.name not in self.interpreter.expressions.maybe_defined:
                message = f"{node.file.value} defines no block or value `{name.name}`"
                fix = respelling(name.span, library.values)
                self.state.reporter.fail(Refusal("E_IMPORT", message, name.span, fix))
            environment.assign(alias.name, value)

    def _network(self, node: tree.Import, name: tree.Name) -> Any:
        from netdsl.evaluator.networks import ImportedNetwork

        program = self._program(node)

        def run_import(params: Params, inner: tree.Import) -> None:
            self._under_way.append(program.source)
            self.run(params, inner)
            self._under_way.pop()

        for error in program.errors:
            self.state.reporter.report(error, None)
        network = ImportedNetwork(self.interpreter, program, run_import, self.network_calls)
        return network.definition(node, name)

    def _library(self, params: Params, node: tree.Import) -> Environment:
        program, overrides = self._program(node), {}
        names = tree.param_names(program.body)
        for span, key, written in node.settings:
            if key.name not in names and not program.errors:
                advice = respelling(key.span, names) or f"its params are {listing(names) or 'none'}"
                raise Refusal("E_IMPORT", f"{node.file.value} has no param `{key.name}`", key.span, advice)
            params.define_those_in(written)
            value = self.interpreter.evaluate(written)
            overrides[key.name] = arithmetic.number(self.state, value, span, "a param")
        if overrides:
            library = self.load(program, overrides)
        elif program.source in self._libraries:
            library = self._libraries[program.source]
        else:
            library = self._libraries[program.source] = self.load(program, {})
        if node.span.source is self._under_way[0]:
            self.uses.append((node, library))
        return library.environment

    def _program(self, node: tree.Import) -> Program:
        written, span = str(node.file.value), node.file.span
        if not written.endswith(".net") or "\0" in written:
            raise Refusal("E_IMPORT", f"only .net files can be imported, not {describe(written)}", span)
        importer = span.source
        path = located(written, os.path.dirname(importer.path or ""))
        is_relative = importer.path and not written.startswith(SHIPPED)
        name = os.path.normpath(os.path.join(os.path.dirname(importer.name) if is_relative else "", written))
        chain = [source.path and os.path.realpath(source.path) for source in self._under_way]
        if (real := os.path.realpath(path)) in chain:
            cycle = " -> ".join([*(source.name for source in self._under_way[chain.index(real) :]), name])
            raise Refusal("E_IMPORT", f"the imports are circular: {cycle}", span)
        if path not in self._programs:
            if len(chain) > limits.IMPORT_DEPTH:
                raise limits.LimitExceeded(f"imports nest more than {limits.IMPORT_DEPTH} deep")
            self._programs[path] = None
            try:
                source = self.sources[path] = self.interpreter.options.read(path, name)
            except (OSError, ValueError) as error:
                del self._programs[path]
                message = f"cannot read {name}: {getattr(error, 'strerror', error)}"
                raise Refusal("E_IMPORT", message, span) from None
            except CheckError as error:
                self.state.reporter.report(error.diagnostics[0], None)
                raise AlreadyReported from None
            self.state.budget.charge(len(source.text) // 8)
            self._programs[path] = parse(source)
        if (program := self._programs[path]) is None:
            raise AlreadyReported
        return program

    def load(self, program: Program, overrides: Mapping[str, Any]) -> "Library":
        """Runs a file for its blocks and values. Its own network, if it has one, is passed over."""
        interpreter, state = self.interpreter, self.state
        expressions, calls = interpreter.expressions, interpreter.calls
        for error in program.errors:
            state.reporter.report(error, None)
        saved = expressions.environment, calls.skips_layers, calls.current.now, state.reporter.incomplete
        maybe_defined = set(expressions.maybe_defined)
        library = expressions.environment = Environment()
        calls.skips_layers = True

        def declare(node: tree.Declaration) -> None:
            if node.kind == "input":
                library.values |= dict.fromkeys(new_dimensions(library, node.value), POISON)
                library.values[name_of(node)] = None if node.is_optional else POISON

        self._under_way.append(program.source)
        errors = len(state.reporter.diagnostics) - len(program.errors)
        params = Params(interpreter, program, overrides)
        interpreter.run_file(program.body, TopLevel(declare, params.define, partial(self.run, params)))
        self._under_way.pop()
        expressions.environment, calls.skips_layers, calls.current.now, state.reporter.incomplete = saved
        if len(state.reporter.diagnostics) > errors:
            state.reporter.incomplete = True
        else:
            expressions.maybe_defined = maybe_defined
            library.values = {
                name: value for name, value in library.values.items() if not _is_poisoned(value)
            }
        return Library(library, params)


def _is_poisoned(value: Any) -> bool:
    return value is POISON or (type(value) in (list, tuple) and any(item is POISON for item in value))
