"""After the program has run: settles open widths, expands composites, and completes each operation."""

import os
from functools import cache
from typing import Any

from netdsl import limits
from netdsl.checker.ambiguity import settle_widths
from netdsl.checker.blame import Blame
from netdsl.checker.explaining import report_conflicts, shapes_label
from netdsl.checker.imports import Imports
from netdsl.checker.layers import as_refusal
from netdsl.checker.resolving import resolved
from netdsl.checker.statements import Interpreter
from netdsl.checker.tracing import Tracer
from netdsl.checker.values import Definition, Environment
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.wording import listing
from netdsl.graph.costs import elements
from netdsl.graph.nodes import Block, Operation, Step, Tensor
from netdsl.graph.outline import template_of
from netdsl.operators.lowering import Port
from netdsl.shapes.dims import Dim, Poly, is_open, show_shape
from netdsl.syntax.parser import Program, parse
from netdsl.syntax.reading import read_file


@cache
def _composite_file(path: str) -> Program:
    return parse(read_file(path, os.path.basename(path)))


class Finisher:
    def __init__(self, interpreter: Interpreter, imports: Imports) -> None:
        self.interpreter, self.imports, self.state = interpreter, imports, interpreter.state
        self.solved = interpreter.calls.layers.solved
        self._libraries: dict[str, Environment] = {}
        #: The user's layer that each step inside a composite belongs to.
        self._owners: dict[Step, Step] = {}
        self._blamed: set[Dim] = set()
        #: Whether every layer is complete.
        self.is_whole = True

    def solve(self) -> None:
        settle_widths(self.state)
        # Expanding a composite adds its layers to the list.
        for step in self.solved:
            assert step.operation is not None
            if step.operation.operator.block:
                self._guarded(self._expand, step)

    def complete(self) -> None:
        for type in self.state.types:
            type.shape = resolved(self.state.solver, type.shape)
        for step in self.solved:
            self._guarded(self._complete, step)

    def _guarded(self, action: Any, step: Step) -> None:
        state, operation = self.state, step.operation
        assert operation is not None
        symbolic: list[Poly] = []
        vars(operation.args).update(resolved(state.solver, vars(operation.args), symbolic))
        if any(map(is_open, symbolic)):
            self.is_whole = False
            return
        state.composite = self._owners.get(step)
        try:
            self._check_arguments(step, operation)
            action(step, operation, bool(symbolic))
        except (limits.LimitExceeded, RecursionError):
            raise
        except Exception as error:
            self.is_whole = False
            if not isinstance(error, _Repeated):
                state.report(as_refusal(error, step).diagnostic, step.frame)
        state.composite = None

    def _check_arguments(self, step: Step, operation: Operation) -> None:
        for name, argument in operation.operator.by_name.items():
            if argument.symbolic and not argument.runtime:
                value = getattr(operation.args, name)
                if isinstance(value, Poly):
                    raise self._not_fixed(step, f"`{name}` would be {value}", value)
                if type(value) is int and value > getattr(argument, "high", value):
                    raise Refusal(
                        "E_CONSTRAINT",
                        f"`{name}` comes to {value:,}, but must be {argument.constraints}",
                        step.span,
                    )

    def _complete(self, step: Step, operation: Operation, is_symbolic: bool) -> None:
        operator, args = operation.operator, operation.args
        if operator.block:
            return
        weights, buffers = operator.weights(args), operator.buffers(args)
        for key, shape in (weights | buffers).items():
            for dim in shape:
                if isinstance(dim, Poly):
                    raise self._not_fixed(step, f"its `{key}` would be {show_shape(shape)}", dim)
            if elements(shape) > limits.WEIGHT_ELEMENTS:
                raise Refusal(
                    "E_LIMIT",
                    f"its `{key}` would be {show_shape(shape)}, more than torch can hold",
                    step.span,
                )
        if is_symbolic:
            free: list[Poly] = []
            resolved(self.state.solver, template_of(operator.torch(args)).constructor_values, free)
            if free:
                raise self._not_fixed(step, f"it would be built for the size {free[0]}", free[0])
        operation.weights, operation.buffers = weights, buffers

    def _not_fixed(self, step: Step, problem: str, dim: Poly) -> Exception:
        if dim in self._blamed:
            return _Repeated()
        self._blamed.add(dim)
        assert step.operation is not None
        names = listing(sorted(dim.symbols))
        message = f"a weight's shape cannot depend on a free dimension: {problem}"
        advice = f"give {names} a fixed size (`--dim {min(dim.symbols)}=32` tries one), or first remove it with a layer such as `global_avg_pool()` or `pool_tokens()`"
        return Refusal("E_CONSTRAINT", message, step.span, advice, label=shapes_label(self.state, step))

    def _expand(self, step: Step, operation: Operation, is_symbolic: bool) -> None:
        state, calls = self.state, self.interpreter.calls
        owner = state.composite = self._owners.get(step, step)
        definition = self._definition(operation)
        outer, calls.tracer = calls.tracer, Tracer(state, operation.operator.name)
        scope, first = calls.tracer.scope, len(self.solved)
        block = scope.block
        for tensor, port in zip(step.inputs, operation.ports, strict=True):
            type = state.refreshed(tensor)
            block.parameters.append(Tensor(state.type(type.shape, type.dtype, type.features), block))
            block.parameters[-1].name = port.partition("[")[0]
        given = definition.defaults | vars(operation.args)
        values = {name: _with_tensors(given[name], block) for name in definition.parameter_names}
        block.arguments = {name: value for name, value in values.items() if not isinstance(value, Tensor)}
        try:
            result = calls.run_in(scope, definition, values)
            results = result if isinstance(result, tuple) else (result,)
            if not state.has_errors():
                block.results = [calls.tracer.consume(tensor) for tensor in results]
                self._check_results(step, operation, block)
        finally:
            calls.tracer = outer
        settle_widths(state)
        self._owners |= dict.fromkeys(self.solved[first:], owner)
        operation.block = block

    def _definition(self, operation: Operation) -> Definition:
        assert operation.operator.block is not None
        file, _, name = operation.operator.block.partition(":")
        path = os.path.join(operation.operator.folder, file)
        if path not in self._libraries:
            self._libraries[path] = self.imports.load(_composite_file(path))
        definition: Definition = self._libraries[path].callables[name]
        return definition

    def _check_results(self, step: Step, operation: Operation, block: Block) -> None:
        solver = self.state.solver
        for declared, tensor in zip(operation.types, block.results, strict=True):
            blame = Blame(step.span, None, "its block gives {0} where its pattern says {1}", 0, 0)
            for found, wanted in zip(tensor.shape, declared.shape, strict=True):
                if found != wanted and (
                    conflict := solver.require(found, "==", wanted, blame._replace(left=found, right=wanted))
                ):
                    solver.conflicts.append(conflict)
        report_conflicts(self.state)


class _Repeated(Exception):
    """The cause of this failure has been reported at an earlier layer."""


def _with_tensors(value: Any, block: Block) -> Any:
    if isinstance(value, Port):
        return block.parameters[value.slot]
    return tuple(_with_tensors(item, block) for item in value) if type(value) is tuple else value
