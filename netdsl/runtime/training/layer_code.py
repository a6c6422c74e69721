"""Makes a function of each layer's line of `forward`, so that layers can be run one at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from netdsl.codegen.library import Library
from netdsl.codegen.printing import CallSite, Code, Printer, Use, constant, port_arguments
from netdsl.ir.names import Namespace
from netdsl.ir.nodes import Operation
from netdsl.operators.templates import Hole, template_of
from netdsl.shapes.dims import Poly, evaluate


class LayerCode(NamedTuple):
    function: Callable[[Any, Sequence[Any], Sequence[int]], Any]
    #: The formulas of free dimensions in the line.
    formulas: list[Poly]
    has_module: bool
    #: Whether the line does more than call the module.
    wraps_module: bool
    gives_tuple: bool

    def run(self, module: Any, inputs: Sequence[Any], sizes: Mapping[str, int]) -> Sequence[Any]:
        result = self.function(module, inputs, [evaluate(formula, sizes) for formula in self.formulas])
        return result if self.gives_tuple else [result]


def compile_layers(operations: Iterable[Operation], load: Callable[[str], Any]) -> dict[Operation, LayerCode]:
    """`load` runs the text of a Python module, and gives that module."""
    library = Library(Namespace({"module", "inputs", "sizes", "LAYERS"}))
    lines = {operation: _line(operation, library) for operation in dict.fromkeys(operations)}
    functions = ", ".join(f"lambda module, inputs, sizes: {line}" for line, _ in lines.values())
    loaded = load("\n\n".join([library.import_lines(), *library.definitions, f"LAYERS = [{functions}]\n"]))
    return {
        operation: LayerCode(function, *facts)
        for (operation, (_, facts)), function in zip(lines.items(), loaded.LAYERS, strict=True)
    }


def _line(operation: Operation, library: Library) -> tuple[str, tuple[list[Poly], bool, bool, bool]]:
    operator, formulas = operation.operator, list[Poly]()
    template = template_of(operator.torch(operation.args))

    def fill(hole: Hole, keyword: str | None) -> Code:
        if not isinstance(value := template.values[hole.number], Poly):
            return constant(value)
        formulas.append(value)
        return Code([f"sizes[{len(formulas) - 1}]"])

    site = CallSite(["module"], lambda: list(port_arguments(operation).values()), None)
    code = Printer(library, operator.folder, fill, site).print(template.code)
    line = "".join(f"inputs[{part.slot}]" if isinstance(part, Use) else str(part) for part in code.parts)
    gives_tuple = len(operation.results) > 1 or operator.declared.outputs[0].variadic
    return line, (formulas, template.module is not None, template.code is not template.module, gives_tuple)
