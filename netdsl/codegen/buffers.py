"""Writes what each `buffer` starts as, with the layers that compute it from constants."""

from collections.abc import Iterator
from typing import Any

from netdsl.codegen.library import Library
from netdsl.codegen.printing import CallSite, Printer, Use, constant, port_arguments
from netdsl.ir.graph import Graph
from netdsl.ir.names import Namespace
from netdsl.ir.nodes import Block, OpCall, Value
from netdsl.ir.walking import crossings, original, walk
from netdsl.operators import traits
from netdsl.operators.lowering import Lowering, Port
from netdsl.operators.templates import Hole, template_of


def initial_values(graph: Graph, library: Library) -> dict[str, tuple[str, ...]]:
    """The key of each buffer, with its code: any statements, and then an expression."""
    return dict(pair for root in graph.roots for pair in _Writer(root, graph.dtype, library).buffers(""))


class _Writer:
    def __init__(self, block: Block, dtype: str, library: Library) -> None:
        self._dtype, self._library, self._crossings = dtype, library, crossings(block)
        self._calls = [call for call in walk(block) if isinstance(call, OpCall)]
        self._places = {value: at for at, call in enumerate(self._calls) for value in call.outputs}

    def buffers(self, prefix: str) -> Iterator[tuple[str, tuple[str, ...]]]:
        seen: set[str] = set()
        for call in self._calls:
            if call.path in seen:
                continue
            seen.add(call.path)
            if call.block:
                yield from _Writer(call.block, self._dtype, self._library).buffers(f"{prefix}{call.path}.")
            elif value := traits.initial_value(call.operation.operator, call.operation.args):
                yield prefix + call.path, self._code(call, value)

    def _code(self, buffer: OpCall, value: Lowering | Port) -> tuple[str, ...]:
        namespace, names, lines = Namespace(self._library.namespace.taken), dict[Value, str](), list[str]()
        for call in self._sources(buffer):
            operator = call.operation.operator
            expression = self._expression(call, operator.torch(call.operation.args), names)
            names.update({output: namespace.claim("value") for output in call.outputs})
            targets = ", ".join(names[output] for output in call.outputs)
            lines.append(f"{targets}{',' if operator.declared.outputs[0].variadic else ''} = {expression}")
        return *lines, self._expression(buffer, value, names)

    def _sources(self, buffer: OpCall) -> list[OpCall]:
        """The calls that its value comes from, in their order."""
        places, pending = set[int](), list(buffer.inputs)
        while pending:
            if (at := self._places[original(pending.pop(), self._crossings)]) not in places:
                places.add(at)
                pending += self._calls[at].inputs
        return [self._calls[at] for at in sorted(places)]

    def _expression(self, call: OpCall, lowering: Lowering | Port, names: dict[Value, str]) -> str:
        code, _, values, module = template_of(lowering)
        inputs = [names[original(value, self._crossings)] for value in call.inputs]

        def fill(hole: Hole, _: str | None) -> Any:
            return constant(values[hole.number])

        printer = Printer(self._library, call.operation.operator.folder, fill)
        if module:
            # The layer has no weights, so a new one will do. It needs the model's dtype if that is wider.
            made = f"{printer.print(module)}{'.double()' if self._dtype == 'float64' else ''}"
            arguments = port_arguments(call.operation).values()
            printer = printer._replace(site=CallSite([made], lambda: list(arguments), None))
        parts = printer.print(code).parts
        return "".join(inputs[part.slot] if isinstance(part, Use) else str(part) for part in parts)
