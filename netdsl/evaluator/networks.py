"""`import "bert.net" as bert`: the network of another file, as a block."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from netdsl.builder.drafts import DraftLoop, DraftNode, Step, Tensor
from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Refusal
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing, nearest
from netdsl.evaluator import annotations, arithmetic
from netdsl.evaluator.declarations import Declarations, name_of
from netdsl.evaluator.params import Params
from netdsl.evaluator.statements import Interpreter, TopLevel
from netdsl.evaluator.values import Definition, Environment, OnDemand
from netdsl.ir.names import labelled
from netdsl.operators.validation import SETTINGS
from netdsl.shapes.dims import Dim, Poly
from netdsl.syntax import tree
from netdsl.syntax.parser import Program

_UNTIL = "until"
_NOT_GIVEN = object()


class NetworkCall(NamedTuple):
    """What one call of an imported network leaves for the end of the check."""

    path: str
    span: Span
    params: Params
    #: The statements that ran, and all the file's `weights` declarations.
    body: tree.Body
    mappings: list[tree.Declaration]


class ImportedNetwork:
    """Its block takes the file's inputs in order, its params by name, and `until=`."""

    def __init__(
        self,
        interpreter: Interpreter,
        program: Program,
        run_import: Callable[[Params, tree.Import], None],
        calls: list[NetworkCall],
    ) -> None:
        self.interpreter, self.program, self.run_import, self.calls = interpreter, program, run_import, calls
        self.state, self.builder = interpreter.state, interpreter.builder
        self.params = [name for name in tree.param_names(program.body) if name not in SETTINGS]
        self.inputs = tree.declarations(program.body, "input")

    def definition(self, node: tree.Import, name: tree.Name) -> Definition:
        if self.program.errors:
            raise AlreadyReported
        if not self.inputs:
            advice = f"for its blocks, write `from {node.file.span.text} import name`"
            raise Refusal(
                "E_IMPORT", f"{node.file.value} has no input, so it is no network", node.file.span, advice
            )
        defaults: dict[str, Any] = dict.fromkeys([*self.params, _UNTIL], _NOT_GIVEN)
        names = dict.fromkeys([*map(name_of, self.inputs), *defaults])
        defaults |= {name_of(each): None for each in self.inputs if each.is_optional}
        parameters = tuple([tree.Parameter(tree.Name(name.span, each), None, None) for each in names])
        return Definition(tree.Def(node.span, name, parameters, []), Environment(), defaults, self._run)

    def _run(self, block: Definition, values: dict[str, Any]) -> Any:
        step = self.builder.scopes.current.step
        assert step is not None
        for node in self.inputs:
            name = name_of(node)
            if type(value := values[name]) is not Tensor and not (value is None and node.is_optional):
                message = f"the input `{name}` of `{block.name}` takes a tensor, not {describe(value)}"
                raise AlreadyReported if value is POISON else argument_error(message, step.span)
        given = {name: value for name, value in values.items() if value is not _NOT_GIVEN}
        overrides = {
            name: arithmetic.number(self.state, given[name], step.span, "a param")
            for name in self.params
            if name in given
        }
        until = None if _UNTIL in self.params else given.get(_UNTIL)
        params = Params(self.interpreter, self.program, overrides)
        declarations = _Declarations(self.interpreter, self.program, params, block, values)
        top_level = TopLevel(declarations.declare, params.define, partial(self.run_import, params))
        body = declarations.body()
        if until is None:
            self.interpreter.run_file(body, top_level)
            result = declarations.results()
        else:
            result, end = self._run_until(until, body, top_level, step.site.argument(_UNTIL))
            # A mapping may use a param from further down.
            body, rest = body[:end], body[end:]
            constants: tree.Body = [
                node for node in rest if type(node) is tree.Param and not tree.names_in(node.default)
            ]
            self.interpreter.run_file(constants, top_level)
        if not step.is_reuse:
            mappings = list(map(declarations.decided, tree.declarations(self.program.body, "weights")))
            self.calls.append(NetworkCall(step.path, step.span, params, body, mappings))
        return result

    def _run_until(self, until: Any, body: tree.Body, top_level: TopLevel, span: Span) -> tuple[Any, int]:
        """Runs the statements up to the one that makes a variable or layer. Gives that, and their number."""
        if type(until) is not str:
            message = f"`until` takes the name of a variable or layer, not {describe(until)}"
            raise AlreadyReported if until is POISON else argument_error(message, span)
        block, variables = self.builder.scopes.current.block, self.interpreter.expressions.environment.values
        last = max((at for at, node in enumerate(body) if tree.assigns([node], until)), default=None)
        for at, statement in enumerate(body):
            known = len(block.body)
            self.interpreter.run_file([statement], top_level)
            added = _steps(block.body[known:])
            found = [step for step in added if until in (step.name, labelled(step.name, step.run))]
            if at == last or (last is None and found):
                result = variables.get(until) if at == last else found[-1].outputs
                result = result[0] if at != last and result and len(result) == 1 else result
                # What only the later layers would have read is not this call's fault.
                made = [tensor for step in _steps(block.body) for tensor in step.outputs]
                for tensor in (*block.parameters, *made):
                    if tensor is not result:
                        self.builder.keep_unused(tensor)
                return result, at + 1
        self.state.poison([step.outputs for step in _steps(block.body)])
        if self.state.reporter.incomplete:
            raise AlreadyReported
        tensors = [name for name, value in variables.items() if type(value) is Tensor]
        names = dict.fromkeys([*tensors, *(step.name for step in block.members)])
        match = nearest(until, names)
        advice = f'did you mean "{match}"?' if match else f"it has {listing(names)}"
        message = f"`{block.name}` has no variable or layer `{until}` at its top level"
        raise Refusal("E_NAME", message, span, advice)


class _Declarations(Declarations):
    """Inputs are the block's arguments, and their shapes its annotations."""

    def __init__(
        self,
        interpreter: Interpreter,
        program: Program,
        params: Params,
        block: Definition,
        values: dict[str, Any],
    ) -> None:
        super().__init__(interpreter, program, params)
        self.options = self.options._replace(input_shapes=(), output_shapes=())
        self.block, self.values = block, values

    def _declare_input(self, node: tree.Declaration) -> None:
        expressions, name = self.interpreter.expressions, name_of(node)
        expressions.environment.assign(name, self.values[name])
        for axis, size in self._axes(node):
            if type(axis) is not tree.Name:
                self._bind_dimensions(axis, size)
        parameter = tree.Parameter(tree.Name(node.span, name), node.value, None)
        annotations.check_parameter(expressions, self.block, parameter, [])

    def _leave_out_input(self, node: tree.Declaration) -> None:
        if self.values[name := name_of(node)] is not None:
            raise argument_error(f"with these params, `{self.block.name}` has no input `{name}`", node.span)
        super()._leave_out_input(node)

    def _axes(self, node: tree.Declaration) -> list[tuple[tree.Expression, Dim]]:
        """The written axes of an input with their sizes, if it is given a tensor of that rank."""
        written, tensor = getattr(node.value, "items", ()), self.values[name_of(node)]
        fits = type(tensor) is Tensor and len(tensor.shape) == len(written)
        return list(zip(written, tensor.shape, strict=True)) if fits else []

    def _bind_dimensions(self, formula: tree.Expression, size: Dim) -> None:
        """Those in a formula come from any input that has them alone, or else by solving it."""
        expressions = self.interpreter.expressions
        environment = expressions.environment
        new = annotations.new_dimensions(environment, formula)
        for node in tree.declarations(self.program.body, "input"):
            for axis, found in self._axes(node):
                if type(axis) is tree.Name and axis.name in new:
                    environment.assign(axis.name, found)
                    new.remove(axis.name)
        if len(new) == 1:
            name, sizes = new.pop(), []
            for trial in (1, 2):
                environment.assign(name, trial)
                sizes.append(expressions.evaluate(formula))
            # The annotation then checks that nothing was rounded.
            is_linear = (
                all(type(each) in (int, Poly) for each in sizes) and type(step := sizes[1] - sizes[0]) is int
            )
            environment.assign(name, (size - sizes[0]) // step + 1 if is_linear and step else size)

    def results(self) -> Any:
        """One tensor, or a dict of several, of which the caller may read only some."""
        results = {}

        has_variants = any(node.is_optional for node in tree.declarations(self.program.body, "input"))
        present = [name for name in self.outputs if not self._is_left_out(name, has_variants)]
        for name in present or self.outputs or ["out"]:
            results[name] = self._result(name, self.outputs[name].declaration if self.outputs else None)
            self._check_output(name, results[name])
        if len(results) == 1:
            return next(iter(results.values()))
        for tensor in results.values():
            self.builder.keep_unused(tensor)
        return OnDemand(results)


def _steps(body: list[DraftNode]) -> Iterator[Step]:
    for node in body:
        if isinstance(node, DraftLoop):
            yield from (step for iteration in node.iterations for step in _steps(iteration))
        else:
            yield node
