"""Writes the function that checks a model's inputs on entry."""

from collections.abc import Callable
from itertools import chain

from netdsl.analysis.variants import Conditional, all_requirements, condition_text
from netdsl.codegen.printing import literal
from netdsl.codegen.wrapping import indented
from netdsl.ir.graph import Graph
from netdsl.ir.names import Namespace, identifier
from netdsl.ir.nodes import Value
from netdsl.operators.pattern import FLOATS
from netdsl.shapes.dims import Poly, show, show_shape, symbol, symbols_of, terms_of
from netdsl.shapes.recovery import Reading, recover_sizes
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
        shapes = {tensors[tensor]: tensor.shape for tensor in graph.inputs.values()}
        optional = {name: shapes.pop(name) for name in [tensors[graph.inputs[key]] for key in graph.optional]}
        self.readings = recover_sizes(shapes)
        #: For the dimensions that no required input has: how to read each off the optional ones.
        self.optional_readings: dict[str, list[Reading]] = {}
        for name, shape in optional.items():
            for free, reading in recover_sizes(shapes | {name: shape}).items():
                if free not in self.readings:
                    self.optional_readings.setdefault(free, []).append(reading)
        self.namespace, self.add_line = namespace, lines
        self.variables: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        if name not in self.variables:
            if name in self.readings:
                text = self._text(self.readings[name])
            else:
                # Where none of them is given, nothing depends on the size.
                choices = self.optional_readings[name]
                text = (
                    "".join(f"{self._text(each)} if {each.input} is not None else " for each in choices) + "1"
                )
            self.variables[name] = self.namespace.claim(identifier(name, "N"))
            self.add_line(text, self.variables[name])
        return self.variables[name]

    def _text(self, reading: Reading) -> str:
        input, axis, factor, offset = reading
        text = f"{input}.shape[{axis}]"
        if isinstance(offset, int) and offset < 0:
            text += f" + {-offset}"
        elif offset != 0:
            shown = show(offset, {free: self(free) for free in sorted(symbols_of(offset))})
            text += f" - {shown}" if len(terms_of(offset)) == 1 else f" - ({shown})"
        if factor != 1:
            text = f"({text}) // {factor}" if offset != 0 else f"{text} // {factor}"
        return text


def guard_function(graph: Graph, name: str, tensors: dict[Value, str], globals: set[str]) -> list[str]:
    lines: list[str] = []

    optional = [graph.inputs[name] for name in graph.optional]

    def if_given(tensor: Value, condition: str) -> str:
        grouped = f"({condition})" if " or " in condition else condition
        return f"{tensors[tensor]} is not None and {grouped}" if tensor in optional else condition

    def refuse(condition: str, requirement: str, found: str, wanted: str = "") -> None:
        message = literal(requirement.replace("{", "{{").replace("}", "}}"))[:-1]
        lines.extend([f"if {condition}:", f'    raise ValueError(f{message}{wanted}, but {found}")'])

    def refuse_shape(tensor: Value, conditions: list[str], context: str = "", wanted: str = "") -> None:
        if conditions:
            found = f"it is {{list({tensors[tensor]}.shape)}}{context}"
            requirement = f"{tensor.name} must have the shape {show_shape(tensor.shape)}"
            refuse(if_given(tensor, " or ".join(conditions)), requirement, found, wanted)

    def bindings(names: list[str]) -> str:
        return ", ".join(f"{sizes(free)} = {{{sizes(free)}}}" for free in names)

    namespace = Namespace({*globals, *tensors.values()})
    sizes = FreeSizes(graph, tensors, namespace, lambda text, variable: lines.append(f"{variable} = {text}"))
    readings = [*sizes.readings.values(), *chain(*sizes.optional_readings.values())]
    #: Other inputs give all their free sizes, so their whole shape is compared at once.
    determined = {tensor for tensor in graph.inputs.values() if symbols_of(*tensor.shape)}
    determined -= {tensor for tensor in determined if any(each.input == tensors[tensor] for each in readings)}
    for tensor in graph.inputs.values():
        variable, shape = tensors[tensor], tensor.shape
        fixed = [f"{variable}.shape[{axis}] != {dim}" for axis, dim in enumerate(shape) if type(dim) is int]
        if tensor not in determined:
            refuse_shape(tensor, [f"{variable}.ndim != {len(shape)}", *fixed])
        condition, wanted = _dtype_test(variable, tensor.type.dtype)
        refuse(if_given(tensor, condition), f"{tensor.name} must be {wanted}", f"it is {{{variable}.dtype}}")
    for tensor in graph.inputs.values():
        if tensor in determined:
            names = {free: sizes(free) for free in sorted(symbols_of(*tensor.shape))}
            listed = ", ".join(show(dim, names) for dim in tensor.shape)
            expected = f"({listed},)" if len(tensor.shape) == 1 else f"({listed})"
            refuse_shape(tensor, [f"{tensors[tensor]}.shape != {expected}"], wanted=f" = {{[{listed}]}}")
            continue
        conditions, involved = [], set[str]()
        for axis, dim in enumerate(tensor.shape):
            if isinstance(dim, Poly):
                free = min(dim.symbols)
                reading = sizes.readings.get(free) or sizes.optional_readings[free][0]
                if dim != symbol(free) or reading[:2] != (tensors[tensor], axis):
                    involved |= dim.symbols
                    formula = show(dim, {free: sizes(free) for free in sorted(dim.symbols)})
                    conditions.append(f"{tensors[tensor]}.shape[{axis}] != {formula}")
        refuse_shape(tensor, conditions, f" where {bindings(sorted(involved))}")
    for each in [*all_requirements(graph), *(Conditional(found, {}) for found in _no_empty_axes(graph))]:
        requirement = each.requirement
        given = {tensors[graph.inputs[name]]: flag for name, flag in each.given.items()}
        conditions = [condition_text(given)] if given else []
        for free in requirement.symbols:
            tests = [f"{reading.input} is not None" for reading in sizes.optional_readings.get(free, ())]
            if tests and set(tests).isdisjoint(conditions):
                conditions.append(tests[0] if len(tests) == 1 else f"({' or '.join(tests)})")
        if all(free in sizes.readings or free in sizes.optional_readings for free in requirement.symbols):
            names = {free: sizes(free) for free in requirement.symbols}
            conditions.append(requirement.text(names, negated=True))
            refuse(" and ".join(conditions), f"the model requires {each}", bindings(requirement.symbols))
    parameters = ", ".join(
        f"{variable}: Tensor | None = None" if tensor in optional else f"{variable}: Tensor"
        for tensor, variable in tensors.items()
    )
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
    return [*graph.requirements, *_no_empty_axes(graph)]


def _no_empty_axes(graph: Graph) -> list[Requirement]:
    bounded = {
        str(found.left)
        for found, given in all_requirements(graph)
        if found.relation == ">=" and not found.modulus and not given
    }
    # An empty batch passes, as it does through torch's own layers.
    batches = {str(tensor.shape[0]) for tensor in graph.inputs.values() if tensor.shape}
    lengths = symbols_of(*[dim for tensor in graph.inputs.values() for dim in tensor.shape[1:]])
    return [
        Requirement(symbol(free), ">=", 1)
        for free in graph.free
        if free not in bounded and (free in lengths or free not in batches)
    ]
