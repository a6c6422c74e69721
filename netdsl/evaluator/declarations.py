"""Inputs, outputs and the dtype, from the program's declarations and from the caller's options."""

import re
from typing import Any, NamedTuple

from netdsl import limits
from netdsl.builder.blame import Blame
from netdsl.builder.drafts import Tensor
from netdsl.builder.failures import POISON, AlreadyReported, argument_error
from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Edit, Fix, Label, Refusal
from netdsl.diagnostics.source import Source, Span
from netdsl.diagnostics.wording import listing, nearest
from netdsl.evaluator import annotations
from netdsl.evaluator.annotations import WrittenShape
from netdsl.evaluator.params import Params
from netdsl.evaluator.statements import Interpreter
from netdsl.evaluator.values import CALLABLES, holds_tensor
from netdsl.ir.config_entries import ConfigEntry
from netdsl.operators.pattern import FLOATS
from netdsl.shapes.dims import Dim, Poly, symbol, symbols_of
from netdsl.shapes.recovery import recover_sizes
from netdsl.syntax import tree
from netdsl.syntax.parser import Program, parse

_DEFAULT_NAMES = {"input": "x", "output": "out"}


class Output(NamedTuple):
    declaration: tree.Declaration
    written: WrittenShape | None
    sizes: dict[int, Dim]


def name_of(declaration: tree.Declaration) -> str:
    return declaration.name.name if declaration.name else _DEFAULT_NAMES.get(declaration.kind, "")


def shape_option(kind: str, text: str) -> tree.Declaration:
    """Parses a shape given from outside: `B,16`, `[B, 16]` or `ids: int64[B, T]`."""
    name, _, shape = " ".join(text.split()).rpartition(":")
    shape = shape.strip()
    if not re.fullmatch(r"\w*\[.*\]|\(.*,.*\)", shape):
        shape = f"[{shape}]"
    program = parse(Source(f"{kind} {name}".strip() + f": {shape}", f"--{kind}-shape"))
    if program.errors or len(program.body) != 1 or not isinstance(program.body[0], tree.Declaration):
        span = Span(program.source, 0, len(program.source.text))
        advice = "write `B,16`, `[B, 16]` or `ids: int64[B, T]`"
        raise Refusal("E_SYNTAX", f"cannot read this {kind} shape", span, advice)
    return program.body[0]


class Declarations:
    def __init__(self, interpreter: Interpreter, program: Program, params: Params) -> None:
        self.interpreter, self.program, self.params = interpreter, program, params
        self.builder, self.state, self.options = interpreter.builder, interpreter.state, interpreter.options
        self.start = Span(program.source, 0, 0)
        self.outputs: dict[str, Output] = {}
        #: The `weights` declarations, which are read once the keys are known.
        self.mappings: list[tree.Declaration] = []
        self.config: tuple[ConfigEntry, ...] = ()
        self._introduced_at: dict[str, Span] = {}
        self._seen: dict[tuple[str, str], Span] = {}

    def body(self) -> tree.Body:
        """The statements to run: the options replace or add declarations, and outputs follow the inputs."""
        body: list[Any] = list(self.program.body)
        options = self.options
        for kind, texts in (("input", options.input_shapes), ("output", options.output_shapes)):
            added: tree.Body = []
            for text in texts:
                try:
                    added += self._replace(body, shape_option(kind, text))
                except Refusal as error:
                    self.state.reporter.fail(error)
                    added.append(tree.Broken(error.diagnostic.span, []))
            after = max((at + 1 for at in _places(body, kind) if not body[at].is_optional), default=0)
            body[after:after] = added
        last_input = max(_places(body, "input"), default=0)
        early = [at for at in _places(body, "output") if at < last_input]
        body[last_input + 1 : last_input + 1] = [body[at] for at in early]
        for at in reversed(early):
            del body[at]
        return body

    def _replace(self, body: list[Any], option: tree.Declaration) -> list[tree.Declaration]:
        """Puts an option in the place of its declaration. Returns it if there is none."""
        places = _places(body, option.kind)
        same = [at for at in places if name_of(body[at]) == name_of(option)]
        places = [at for at in places if not body[at].is_optional]
        if not same and not (option.name is None and len(places) == 1):
            return [option]
        at = (same or places)[0]
        old, new = body[at].value, option.value
        if isinstance(old, tree.Index) and isinstance(new, tree.Sequence):
            new = tree.Index(new.span, old.base, new.items)
        body[at] = option._replace(name=body[at].name, value=new, is_optional=body[at].is_optional)
        return []

    def set_dtype(self) -> None:
        try:
            for node in tree.declarations(self.program.body, "dtype"):
                self._claim(node)
                span = (node.value or node).span
                self.state.dtype = annotations.read_dtype(span.text.strip("\"'"), span, FLOATS)
            if (dtype := self.options.dtype) is not None:
                span = Span(Source(dtype, "--dtype"), 0, len(dtype))
                self.state.dtype = annotations.read_dtype(dtype, span, FLOATS)
        except Refusal as error:
            self.state.reporter.fail(error)

    def _claim(self, node: tree.Declaration) -> None:
        earlier = self._seen.setdefault((node.kind, name_of(node)), node.span)
        if earlier is not node.span:
            what = f"the {node.kind} `{name_of(node)}`" if name_of(node) else f"the {node.kind}"
            related = (Label(earlier, "first here"),)
            raise Refusal("E_NAME", f"{what} is declared twice", node.span, related=related)

    def declare(self, node: tree.Declaration) -> None:
        if node.kind == "dtype":
            return
        if node.kind == "weights":
            self.mappings.append(self.decided(node))
            return
        self._claim(node)
        if node.kind == "config":
            from netdsl.evaluator.config_entries import evaluated_entries

            self.config = evaluated_entries(node, self.params)
            return
        self.params.define_those_in(node.value)
        if node.kind == "input":
            node = node._replace(value=self._branch(node.value))
            if node.is_optional and type(node.value) is tree.Literal and node.value.value is None:
                self._leave_out_input(node)
            else:
                self._declare_input(node)
            return
        written = node.value and annotations.read_shape(node.value)
        sizes = {
            at: annotations.size_of(self.interpreter.expressions, axis)
            for at, axis in enumerate(written.axes if written else ())
            if not annotations.is_wildcard(axis) and not annotations.is_ellipsis(axis)
        }
        self.outputs[name_of(node)] = Output(node, written, sizes)

    def decided(self, node: tree.Declaration) -> tree.Declaration:
        """A `weights` declaration with the branch that holds in place of each `a if condition else b`."""
        if not isinstance(node.value, tree.Dictionary):
            return node
        pairs = [(pattern, self._branch(action)) for pattern, action in node.value.pairs]
        return node._replace(value=node.value._replace(pairs=tuple(pairs)))

    def _branch(self, value: Any) -> Any:
        if type(value) is tree.Group and type(value.inner) is tree.Conditional:
            value = value.inner
        while type(value) is tree.Conditional:
            self.params.define_those_in(value.condition)
            value = value.then if self.interpreter.expressions.test(value.condition) else value.otherwise
        return value

    def _leave_out_input(self, node: tree.Declaration) -> None:
        self.interpreter.expressions.environment.assign(name_of(node), None)

    def _declare_input(self, node: tree.Declaration) -> None:
        assert node.value is not None
        state, expressions = self.state, self.interpreter.expressions
        for name in annotations.new_dimensions(expressions.environment, node.value):
            self.interpreter.dimension_names.append(name)
            self._introduced_at[name] = node.span
            size = self.options.dims.get(name)
            value = symbol(name) if size is None else size if _is_size(size) else POISON
            expressions.environment.assign(name, value)
        try:
            written = annotations.read_shape(node.value)
            shape = tuple([self._input_size(axis) for axis in written.axes])
            tensor = self.builder.add_input(name_of(node), shape, written.dtype, node.span)
        except (Refusal, AlreadyReported) as error:
            state.reporter.fail(error)
            tensor = self.builder.add_input(name_of(node), None, None, node.span)
        expressions.environment.assign(name_of(node), tensor)
        if len(self.builder.inputs) == 1:
            self.interpreter.calls.current.now = tensor
        if state.optional:
            self._note_optional(node, tensor, state.optional.names)

    def _note_optional(self, node: tree.Declaration, tensor: Tensor, names: dict[Tensor, str]) -> None:
        if node.is_optional and len(self.builder.inputs) == 1:
            raise argument_error(
                "the first input cannot be optional", node.span, "declare a required one first"
            )
        if node.is_optional:
            names[tensor] = name_of(node)
        elif names:
            message = f"the required input `{name_of(node)}` follows an optional one"
            raise argument_error(message, node.span, "declare it earlier, as `forward` takes them in order")

    def _input_size(self, axis: tree.Expression) -> Dim:
        expressions = self.interpreter.expressions
        is_unnamed = axis.span.text in ("_", "None", "-1", "...")
        if is_unnamed or (isinstance(axis, tree.Name) and not expressions.environment.owner(axis.name)):
            advice = (
                "a size that varies is a free dimension, whose name starts with a capital letter, such as `B`"
            )
            if is_unnamed:
                raise argument_error(f"`{axis.span.text}` is not a size", axis.span, advice)
            if axis.span.text not in expressions.maybe_defined and not nearest(
                axis.span.text, expressions.environment.names()
            ):
                raise Refusal("E_NAME", f"`{axis.span.brief}` is not defined", axis.span, advice)
        size = annotations.size_of(expressions, axis)
        if isinstance(size, Poly):
            size = self.state.decided(size, axis.span, "an input's shape")
        blame = Blame(axis.span, None, "a size is at least 1, but this one is {0}", size, 1)
        if self.state.solver.require(size, ">=", 1, blame):
            raise argument_error(f"a size is at least 1, and {size} never is", axis.span)
        if isinstance(size, int) and size > limits.SIZE:
            raise argument_error(f"a size is at most {limits.SIZE:,}", axis.span)
        return size

    def missing_input(self, body: tree.Body) -> Refusal | None:
        if _places(body, "input") or any(isinstance(node, tree.Broken) for node in body):
            return None
        line = "input x: [B, 16]"
        advice = f"add a line like `{line}` at the top, or pass `--input-shape B,16`"
        fix = Fix(advice, (Edit(self.start, f"{line}\n"),))
        return Refusal("E_NAME", "the network has no input", body[0].span if body else self.start, fix)

    def check_dimensions(self) -> None:
        names, state = self.interpreter.dimension_names, self.state
        for name, size in self.options.dims.items():
            if name not in names and not state.reporter.incomplete:
                accepted = f"its free dimensions are {listing(names)}" if names else "it has none"
                message = f"the program has no free dimension `{name}` to fix"
                state.reporter.fail(Refusal("E_NAME", message, self.start, accepted))
            elif not _is_size(size):
                message = f"{name} must be an int from 1 to {limits.SIZE:,}, not {describe(size)}"
                state.reporter.fail(argument_error(message, self.start))
        shapes = {
            name: tensor.shape for name, tensor in self.builder.inputs.items() if not tensor.type.is_unknown
        }
        optional = set(state.optional.names.values() if state.optional else ())
        required = {name: shape for name, shape in shapes.items() if name not in optional}
        readable = recover_sizes(required)
        present = symbols_of(*[dim for shape in shapes.values() for dim in shape])
        for name in names:
            if name not in present and name not in self.options.dims and not state.reporter.incomplete:
                message = f"the free dimension {name} cancels out, so it cannot be read off the inputs"
                advice = f"remove it, or give it a fixed size (`--dim {name}=1`)"
                state.reporter.fail(Refusal("E_CONSTRAINT", message, self._introduced_at[name], advice))
        for name, shape in shapes.items():
            found = recover_sizes(required | {name: shape}) if name in optional else readable
            if lost := min(symbols_of(*shape) - found.keys(), default=""):
                message = f"the free dimension {lost} cannot be read off the inputs"
                advice = f"give some axis the size `{lost}`, or one like `2 * {lost} + 1`"
                span = state.declared_at[self.builder.inputs[name]]
                state.reporter.fail(Refusal("E_CONSTRAINT", message, span, advice))

    def add_outputs(self) -> None:
        """Finds the outputs once the program has run, and checks them against their declarations."""
        state, results = self.state, self.builder.outputs
        for name in self.outputs or ["out"]:
            output = self.outputs.get(name)
            if self._is_left_out(name, has_variants=state.optional is not None):
                continue
            try:
                tensor = self.builder.add_output(name, self._result(name, output and output.declaration))
                self._check_output(name, tensor)
            except (Refusal, AlreadyReported) as error:
                state.reporter.incomplete |= name not in results
                state.poison(results.get(name, self.interpreter.calls.current.now))
                if isinstance(error, Refusal):
                    state.reporter.report(error, None)
        if not results and not state.reporter.incomplete:
            span = next(iter(self.outputs.values())).declaration.span
            advice = "assign at least one of them for every set of optional inputs"
            state.reporter.fail(Refusal("E_NAME", "no output is assigned", span, advice))

    def _is_left_out(self, name: str, has_variants: bool) -> bool:
        """Whether this is a named output that the program has not assigned, and need not."""
        expressions, output = self.interpreter.expressions, self.outputs.get(name)
        if expressions.environment.values.get(name) is not None or name in expressions.maybe_defined:
            return False
        return bool(output and output.declaration.name) and (has_variants or self._is_conditional(name))

    def _is_conditional(self, name: str) -> bool:
        """Whether an `if` on a param assigns this output, so that some settings may do without it."""
        bodies = [self.program.body]
        while bodies:
            for node in bodies.pop():
                if type(node) is tree.If and tree.assigns([node], name):
                    conditions = tuple([branch.condition for branch in node.branches])
                    if not self.params.nodes.keys().isdisjoint(tree.names_in(conditions)):
                        return True
                    bodies += [branch.body for branch in node.branches]
        return False

    def report_unassigned(self, name: str) -> None:
        """For an output that no variant has."""
        if self._is_conditional(name):
            return
        try:
            self._result(name, self.outputs[name].declaration)
        except (Refusal, AlreadyReported) as error:
            self.state.reporter.fail(error)

    def _check_output(self, name: str, tensor: Tensor) -> None:
        if (output := self.outputs.get(name)) and output.written:
            what = f"the output `{name}`" if output.declaration.name else "the output"
            for at, axis in annotations.align(self.state, output.written, tensor, what).items():
                annotations.require_size(self.state, output.written, output.sizes[at], tensor, axis, what)

    def _names_result(self, name: str, value: Any) -> bool:
        """`out` is also a common name for a width, and for a loop's variable."""
        if value is POISON or isinstance(value, CALLABLES):
            return True
        has_current = self.interpreter.calls.current.now is not None
        return holds_tensor(value) and (not has_current or tree.assigns(self.program.body, name))

    def _result(self, name: str, node: tree.Declaration | None) -> Tensor:
        expressions, current = self.interpreter.expressions, self.interpreter.calls.current
        values = expressions.environment.values
        span = node.span if node else current.several_results_at or self.start
        if node and node.name and name not in values:
            if name in expressions.maybe_defined:
                raise AlreadyReported
            advice = f"name a result: `{name} = linear()`; an unnamed `output: [...]` is the current tensor"
            raise Refusal("E_NAME", f"the output `{name}` is never assigned", node.name.span, advice)
        if name in values and not (node and node.name) and not self._names_result(name, values[name]):
            values = {}
        value = values.get(name, current.now)
        if value is POISON:
            raise AlreadyReported
        if value is None and name not in values:
            message = "the program ends with several tensors and no current one"
            raise argument_error(
                message, span, "join them, assign one to `out`, or declare each as `output NAME`"
            )
        if type(value) is not Tensor:
            raise argument_error(f"the output `{name}` must be a tensor, not {describe(value)}", span)
        if self.state.optional:
            self.state.optional.require(value, span)
        return value


def _places(body: tree.Body, kind: str) -> list[int]:
    return [at for at, node in enumerate(body) if type(node) is tree.Declaration and node.kind == kind]


def _is_size(value: object) -> bool:
    return type(value) is int and 1 <= value <= limits.SIZE
