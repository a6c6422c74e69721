"""`from "blocks.net" import name`."""

import os
from typing import Any

from netdsl import limits
from netdsl.builder.failures import POISON, AlreadyReported
from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source
from netdsl.diagnostics.wording import respelling
from netdsl.evaluator.params import Params
from netdsl.evaluator.statements import Interpreter, TopLevel
from netdsl.evaluator.values import Environment
from netdsl.syntax import tree
from netdsl.syntax.parser import Program, parse


class Imports:
    def __init__(self, interpreter: Interpreter, main: Source) -> None:
        self.interpreter, self.state = interpreter, interpreter.state
        self.sources: dict[str, Source] = {}
        self._loaded: dict[str, Environment | None] = {}
        self._under_way = [main]

    def run(self, node: tree.Import) -> None:
        environment, library = self.interpreter.expressions.environment, None
        try:
            library = self._library(node)
        except (Refusal, AlreadyReported) as error:
            self.state.reporter.fail(error)
        for name, alias in node.names:
            value: Any = POISON
            if library and name.name in library.values:
                value = library.values[name.name]
            elif library and name.name not in self.interpreter.expressions.maybe_defined:
                message = f"{node.file.value} defines no block or value `{name.name}`"
                self.state.reporter.fail(
                    Refusal("E_IMPORT", message, name.span, respelling(name.span, library.values))
                )
            environment.assign(alias.name, value)

    def _library(self, node: tree.Import) -> Environment | None:
        written, span = str(node.file.value), node.file.span
        if not written.endswith(".net") or "\0" in written:
            raise Refusal("E_IMPORT", f"only .net files can be imported, not {describe(written)}", span)
        importer = span.source
        path = os.path.abspath(os.path.join(os.path.dirname(importer.path or ""), written))
        name = os.path.normpath(
            os.path.join(os.path.dirname(importer.name) if importer.path else "", written)
        )
        chain = [source.path and os.path.realpath(source.path) for source in self._under_way]
        if (real := os.path.realpath(path)) in chain:
            cycle = " -> ".join([*(source.name for source in self._under_way[chain.index(real) :]), name])
            raise Refusal("E_IMPORT", f"the imports are circular: {cycle}", span)
        if path not in self._loaded:
            if len(chain) > limits.IMPORT_DEPTH:
                raise limits.LimitExceeded(f"imports nest more than {limits.IMPORT_DEPTH} deep")
            self._loaded[path] = None
            try:
                source = self.sources[path] = self.interpreter.options.read(path, name)
            except (OSError, ValueError) as error:
                del self._loaded[path]
                raise Refusal(
                    "E_IMPORT", f"cannot read {name}: {getattr(error, 'strerror', error)}", span
                ) from None
            except CheckError as error:
                self.state.reporter.report(error.diagnostics[0], None)
                raise AlreadyReported from None
            self.state.budget.charge(len(source.text) // 8)
            self._loaded[path] = self.load(parse(source))
        return self._loaded[path]

    def load(self, program: Program) -> Environment:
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
                free = [
                    name
                    for name in tree.names_in(node.value)
                    if name[0].isupper() and not library.owner(name)
                ]
                library.values |= dict.fromkeys([node.name.name if node.name else "x", *free], POISON)
                if node.is_optional and node.name:
                    library.values[node.name.name] = None

        self._under_way.append(program.source)
        errors = len(state.reporter.diagnostics) - len(program.errors)
        interpreter.run_file(
            program.body, TopLevel(declare, Params(interpreter, program, {}).define, self.run)
        )
        self._under_way.pop()
        expressions.environment, calls.skips_layers, calls.current.now, state.reporter.incomplete = saved
        if len(state.reporter.diagnostics) > errors:
            state.reporter.incomplete = True
        else:
            expressions.maybe_defined = maybe_defined
            library.values = {
                name: value for name, value in library.values.items() if not _is_poisoned(value)
            }
        return library


def _is_poisoned(value: Any) -> bool:
    return value is POISON or (type(value) in (list, tuple) and any(item is POISON for item in value))
