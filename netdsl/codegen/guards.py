"""Writes the function that checks a model's inputs on entry."""

from collections.abc import Callable

from netdsl.codegen.printing import literal
from netdsl.codegen.wrapping import indented
from netdsl.ir.graph import Graph
from netdsl.ir.names import Namespace, identifier
from netdsl.ir.nodes import Value
from netdsl.operators.pattern import FLOATS
from netdsl.shapes.dims import Poly, show, show_shape, symbol, terms_of
from netdsl.shapes.recovery import recover_sizes
from netdsl.shapes.requirements import Requirement


class FreeSizes:
    """Reads free dimensions off the input tensors, each when it is first asked for."""

    def __init__(
        self,
        graph: Graph,
        tensors: dict[Value, str],
        namespace: Namespace,
        lines: Callable[[str, str], None],
    ) -> None:
        self.readings = recover_sizes({tensors[tensor]: tensor.shape for tensor in graph.inputs.values()})
        self.namespace, self.add_line = namespace, lines
        self.variables: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self.variables:
            input, axis, factor, offset = self.readings[name]
            text = f"{input}.shape[{axis}]"
            if offset != 0:
                shown = show(offset, {free: self(free) for free in sorted(getattr(offset, "symbols", ()))})
                text += (
                    f" + {-offset}"
                    if isinstance(offset, int) and offset < 0
                    else f" - {shown if len(terms_of(offset)) == 1 else f'({shown})'}"
                )
            if factor != 1:
                text = f"({text}) // {factor}" if offset != 0 else f"{text} // {factor}"
            self.variables[name] = self.namespace.claim(identifier(name, "N"))
            self.add_line(text, self.variables[name])
        return self.variables[name]


def guard_function(graph: Graph, name: str, tensors: dict[Value, str], globals: set[str]) -> list[str]:
    lines: list[str] = []

    def refuse(condition: str, requirement: str, found: str) -> None:
        message = literal(requirement.replace("{", "{{").replace("}", "}}"))[:-1]
        lines.extend([f"if {condition}:", f'    raise ValueError(f{message}, but {found}")'])

    def refuse_shape(tensor: Value, conditions: list[str], context: str = "") -> None:
        if conditions:
            found = f"it is {{list({tensors[tensor]}.shape)}}{context}"
            refuse(
                " or ".join(conditions),
                f"{tensor.name} must have the shape {show_shape(tensor.shape)}",
                found,
            )

    def bindings(names: list[str]) -> str:
        return ", ".join(f"{sizes(free)} = {{{sizes(free)}}}" for free in names)

    namespace = Namespace({*globals, *tensors.values()})
    sizes = FreeSizes(graph, tensors, namespace, lambda text, variable: lines.append(f"{variable} = {text}"))
    for tensor in graph.inputs.values():
        fixed = [
            f"{tensors[tensor]}.shape[{axis}] != {dim}"
            for axis, dim in enumerate(tensor.shape)
            if isinstance(dim, int)
        ]
        refuse_shape(tensor, [f"{tensors[tensor]}.ndim != {len(tensor.shape)}", *fixed])
        condition, wanted = _dtype_test(tensors[tensor], tensor.type.dtype)
        refuse(condition, f"{tensor.name} must be {wanted}", f"it is {{{tensors[tensor]}.dtype}}")
    for tensor in graph.inputs.values():
        conditions, involved = [], set[str]()
        for axis, dim in enumerate(tensor.shape):
            if isinstance(dim, Poly):
                free = min(dim.symbols)
                if dim != symbol(free) or sizes.readings[free][:2] != (tensors[tensor], axis):
                    involved |= dim.symbols
                    formula = show(dim, {free: sizes(free) for free in sorted(dim.symbols)})
                    conditions.append(f"{tensors[tensor]}.shape[{axis}] != {formula}")
        refuse_shape(tensor, conditions, f" where {bindings(sorted(involved))}")
    for requirement in size_requirements(graph):
        condition = requirement.text({free: sizes(free) for free in requirement.symbols}, negated=True)
        refuse(condition, f"the model requires {requirement}", bindings(requirement.symbols))
    parameters = ", ".join(f"{variable}: Tensor" for variable in tensors.values())
    return [f"def {name}({parameters}) -> None:", *indented(lines)]


def _dtype_test(variable: str, dtype: str) -> tuple[str, str]:
    """The condition for refusing an input, and what it must be. Precision is the caller's choice."""
    if dtype in FLOATS:
        return f"not {variable}.is_floating_point()", "floating point"
    if dtype == "bool":
        return f"{variable}.dtype != torch.bool", "bool"
    taken = list(dict.fromkeys([dtype, "int64", "int32"]))
    return f"{variable}.dtype not in ({', '.join(f'torch.{name}' for name in taken)})", " or ".join(taken)


def size_requirements(graph: Graph) -> list[Requirement]:
    """The printed requirements, and that no length is 0."""
    bounded = {
        str(found.left) for found in graph.requirements if found.relation == ">=" and not found.modulus
    }
    # An empty batch passes, as it does through torch's own layers.
    batches = {str(tensor.shape[0]) for tensor in graph.inputs.values() if tensor.shape}
    lengths = {
        name
        for tensor in graph.inputs.values()
        for dim in tensor.shape[1:]
        for name in getattr(dim, "symbols", ())
    }
    positive = [
        Requirement(symbol(free), ">=", 1)
        for free in graph.free
        if free not in bounded and (free in lengths or free not in batches)
    ]
    return [*graph.requirements, *positive]
