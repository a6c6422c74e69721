"""Expands composite operators into their `.net` blocks, once their widths are known."""

import os
from functools import cache
from typing import Any

from netdsl.checker.ambiguity import settle_widths
from netdsl.checker.blame import Blame
from netdsl.checker.imports import Imports
from netdsl.checker.settings import Settings
from netdsl.checker.sharing import Sharing
from netdsl.checker.statements import Interpreter
from netdsl.checker.tracing import Tracer
from netdsl.checker.values import Definition, Environment
from netdsl.graph.nodes import Block, Operation, Step, Tensor
from netdsl.operators.lowering import Port
from netdsl.syntax.parser import Program, parse
from netdsl.syntax.reading import read_file


@cache
def _parsed(path: str) -> Program:
    return parse(read_file(path, os.path.basename(path)))


class Composites:
    def __init__(self, interpreter: Interpreter, imports: Imports) -> None:
        self.calls, self.imports, self.state = interpreter.calls, imports, interpreter.state
        #: The user's layer that each step inside a composite belongs to.
        self.owners: dict[Step, Step] = {}
        self._libraries: dict[str, Environment] = {}
        #: The settings made inside composites. Their keys are relative to the composite.
        self._settings: dict[Block, Settings] = {}

    def expand(self, step: Step, operation: Operation) -> None:
        state, calls = self.state, self.calls
        owner = state.composite = self.owners.get(step, step)
        definition, first = self._definition(operation), len(calls.layers.solved)
        outer = calls.tracer, calls.settings, calls.sharing
        calls.tracer, calls.settings, calls.sharing = (
            Tracer(state, operation.operator.name),
            Settings(state),
            Sharing(state),
        )
        block = calls.tracer.scope.block
        try:
            result = calls.run_in(
                calls.tracer.scope, definition, self._arguments(step, operation, definition, block)
            )
            if not state.has_errors():
                block.results = list(
                    map(calls.tracer.consume, result if isinstance(result, tuple) else (result,))
                )
                self._check_results(step, operation, block)
            if calls.settings.given:
                self._settings[block] = calls.settings
        finally:
            calls.tracer, calls.settings, calls.sharing = outer
        settle_widths(state)
        self.owners |= dict.fromkeys(calls.layers.solved[first:], owner)
        operation.block = block

    def _definition(self, operation: Operation) -> Definition:
        assert operation.operator.block is not None
        file, _, name = operation.operator.block.partition(":")
        path = os.path.join(operation.operator.folder, file)
        if path not in self._libraries:
            self._libraries[path] = self.imports.load(_parsed(path))
        definition: Definition = self._libraries[path].callables[name]
        return definition

    def _arguments(
        self, step: Step, operation: Operation, definition: Definition, block: Block
    ) -> dict[str, Any]:
        for tensor, port in zip(step.inputs, operation.ports, strict=True):
            type = self.state.refreshed(tensor)
            block.parameters.append(Tensor(self.state.type(type.shape, type.dtype, type.features), block))
            block.parameters[-1].name = port.partition("[")[0]
        given = definition.defaults | vars(operation.args)
        values = {name: _with_tensors(given[name], block) for name in definition.parameter_names}
        block.arguments = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
        return values

    def _check_results(self, step: Step, operation: Operation, block: Block) -> None:
        solver = self.state.solver
        for declared, tensor in zip(operation.types, block.results, strict=True):
            for found, wanted in zip(tensor.shape, declared.shape, strict=True):
                blame = Blame(
                    step.span, None, "its block gives {0} where its pattern says {1}", found, wanted
                )
                if found != wanted and (conflict := solver.require(found, "==", wanted, blame)):
                    solver.conflicts.append(conflict)

    def pass_settings_out(self) -> None:
        """Makes `init=`, `trainable=` and `tie=` inside composites hold for every layer that uses them."""
        for block, settings in self._settings.items():
            settings.apply(block, is_whole=True)
        if self._settings:
            self._adopt(self.calls.tracer.scope.block, "")

    def _adopt(self, block: Block, prefix: str) -> None:
        for step in block.members:
            if step.block:
                inner = prefix if step.callee else f"{prefix}{step.path}."
                self._adopt(step.block, inner)
                if step.block in self._settings:
                    self.calls.settings.adopt(self._settings[step.block], inner)


def _with_tensors(value: Any, block: Block) -> Any:
    if isinstance(value, Port):
        return block.parameters[value.slot]
    return tuple(_with_tensors(item, block) for item in value) if type(value) is tuple else value
