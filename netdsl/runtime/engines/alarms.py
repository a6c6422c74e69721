"""Makes a graph tell when its results may not be torch's.

Engines turn NaN into a number in a ReLU, a pooling or a clamp, and take indices that torch refuses. So the
graph gets one more output, which is not finite if an input or an operator that can make NaN gave no finite
values, or an index or a rounded value was out of range. Such a call is run again by torch.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnxscript import ir

from netdsl.runtime.engines.exactness import EXACT
from netdsl.runtime.engines.graphs import (
    MOVING,
    computing_on_sizes,
    constant_of,
    is_integer,
    is_switch,
    reading_values,
)

#: These can make NaN or an infinity of finite numbers.
_PARTIAL = {"Log", "Sqrt", "Reciprocal", "Div", "Mod", "Pow", "Exp", "Tan", "Sinh", "Cosh", "ReduceProd"}
_PARTIAL |= {"Acos", "Asin", "Acosh", "Atanh", "Scan"}
#: An infinity that masks a score passes through the first unharmed, and ends at the second.
_KEEP_INFINITY = {"Where", "Add", "Cast", "ReduceMax", "ReduceMin", "MaxPool", "Pad", "Trilu", "Max", "Min"}
_KEEP_INFINITY |= MOVING
_END_INFINITY = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Clip", "Shape"}
_LOOKUPS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
#: OpenVINO starts these from the largest finite number of this sign.
_EXTREMES = {"ReduceMax": -1, "MaxPool": -1, "ReduceMin": 1}
#: These can make a large integer of small ones.
_GROWING = {"Range", "Add", "Sub", "Mul", "Pow", "MatMul", "CumSum", "ReduceSum", "ReduceProd", "Cast"}
_NAME, _ORIGIN = "netdsl.alarm", "pkg.torch.onnx.fx_node"


def add_alarm(graph: Any) -> None:
    on_sizes, on_values, tape = computing_on_sizes(graph), list(reading_values(graph)), ir.tape.Tape()
    nodes, of_sizes = on_sizes + on_values, {value for node in on_sizes for value in node.outputs}
    varying = {*graph.inputs, *(value for node in nodes for value in node.outputs)}
    # An infinity that comes from sizes is mostly meant, as a mask or to be discarded.
    doubtful = [node.outputs[0] for node in on_sizes if _may_leave_the_numbers(node, varying)]
    doubtful = [value for value in doubtful if not is_integer(value)]
    readers = list(_readers_of_infinity(graph, doubtful))

    def op(name: str, *inputs: Any, **attributes: Any) -> Any:
        return tape.op(name, list(inputs), attributes)

    def as_float(value: Any) -> Any:
        return value if value.dtype == ir.DataType.FLOAT else op("Cast", value, to=ir.DataType.FLOAT)

    def outside(indices: Any, ends: Any) -> Any:
        indices = as_float(indices)
        is_outside = op("Or", op("Less", indices, number(0)), op("GreaterOrEqual", indices, as_float(ends)))
        is_any = op("Greater", op("ReduceSum", as_float(is_outside), keepdims=0), number(0))
        return op("Where", is_any, number(np.inf), number(0))

    def number(value: float) -> Any:
        return op("Constant", value=ir.tensor(np.array(value, np.float32)))

    watched = [value for value in graph.inputs if value.dtype.is_floating_point()]
    watched += [node.outputs[0] for node in on_values if _may_leave_the_numbers(node, varying)]
    watched += [op("Where", op("IsNaN", value), number(np.inf), number(0)) for value in doubtful]
    for node, value in readers:
        if node.op_type in _EXTREMES:
            continue
        if node.op_type in ("Softmax", "LogSoftmax"):
            axes = op("Constant", value_ints=[node.attributes.get_int("axis", -1)])
            value = op("ReduceMax", value, axes)
        watched.append(value)
    watched += [op("Sqrt", op("ReduceMin", value)) for value in _rounded_without_sign(nodes)]
    # ONNX Runtime computes these as doubles. With the factor, the square of 2**40 overflows.
    watched += [op("Mul", as_float(value), number(2**24)) for value in _wide_integers(nodes)]
    # Squares also overflow for inputs so large that the layers' own sums might.
    alarms = [op("ReduceL2", as_float(value), keepdims=0) for value in dict.fromkeys(watched)]
    for node in nodes:
        if node.op_type == "OneHot":
            alarms.append(outside(node.inputs[0], node.inputs[1]))
        elif node.op_type in ("Div", "Mod") and node.inputs[1] in varying and is_integer(node.inputs[1]):
            # The least integer over -1 ends the process.
            divisor = node.inputs[1]
            is_unsafe = op("Equal", divisor, op("CastLike", number(-1), divisor))
            alarms.append(outside(is_unsafe, number(1)))
            node.replace_input_with(1, op("Where", is_unsafe, op("Neg", divisor), divisor))
        elif node.op_type in _LOOKUPS and node.inputs[1] in varying:
            indices, ends = node.inputs[1], _ends_of_indices(op, node)
            if indices in of_sizes and "aten.index.Tensor" in node.metadata_props.get(_ORIGIN, ""):
                # In a subscript, a negative index counts from the end.
                wrapped = op("Add", indices, op("CastLike", ends, indices))
                indices = op("Where", op("Less", as_float(indices), number(0)), wrapped, indices)
            alarms.append(outside(indices, ends))
            if node.op_type != "Gather":
                # Out of range, OpenVINO would read or write beyond the tensor, and may end the process.
                last = op("CastLike", op("Sub", ends, op("Constant", value_int=1)), indices)
                zero = op("CastLike", op("Constant", value_int=0), indices)
                node.replace_input_with(1, op("Max", op("Min", indices, last), zero))
    total = alarms[0] if len(alarms) == 1 else op("Sum", *alarms, number(0))
    total.name, total.type, total.shape = _NAME, ir.TensorType(ir.DataType.FLOAT), ir.Shape([])
    graph.extend(tape.nodes)
    graph.sort()
    graph.outputs.append(total)
    for node in (node for node, _ in readers if node.op_type in _EXTREMES):
        _restore_infinity(graph, node)


def watching_large_integers(onnx: Any) -> Any:
    """A copy whose alarm also goes off if an integer that comes from sizes is too large for OpenVINO."""
    if not any(map(_may_grow, computing_on_sizes(onnx.graph))):
        return onnx
    graph, tape = (onnx := onnx.clone()).graph, ir.tape.Tape()
    at = [value.name for value in graph.outputs].index(_NAME)
    alarms = [alarm := graph.outputs[at]]
    exact, unwrapped, infinity = (
        tape.op("Constant", [], {"value_float": float(x)}) for x in (EXACT, 2**30, np.inf)
    )
    limits = {
        node: unwrapped if _ends_as_float(node.outputs[0]) else exact
        for node in filter(_may_grow, computing_on_sizes(graph))
    }
    for node, limit in limits.items():
        # The engine's own result may have wrapped around, so it is computed again in floats.
        count = 1 if node.op_type.startswith(("Cum", "Reduce")) else len(node.inputs)
        floats = [tape.op("Cast", [x], {"to": ir.DataType.FLOAT}) for x in node.inputs[:count]]
        if node.op_type not in ("Range", "Cast"):
            floats = [tape.op(node.op_type, [*floats, *node.inputs[count:]], dict(node.attributes))]
        for x in floats:
            largest = tape.op("ReduceMax", [tape.op("Abs", [x])], {"keepdims": 0})
            alarms.append(tape.op("Where", [tape.op("Less", [largest, limit]), largest, infinity]))
    graph.outputs[at] = total = tape.op("Sum", alarms)
    alarm.name, total.name, total.type, total.shape = f"{_NAME}.values", _NAME, alarm.type, alarm.shape
    graph.extend(tape.nodes)
    return onnx


def _ends_as_float(value: Any) -> bool:
    """As a count does that divides a sum. It may then be rounded."""
    return not value.is_graph_output() and all(
        (node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.FLOAT)
        or (node.op_type in ("Mul", "ReduceProd", *MOVING) and _ends_as_float(node.outputs[0]))
        for node in value.consumers()
    )


def _may_grow(node: Any) -> bool:
    is_switching = node.op_type == "Cast" and is_switch(node.outputs[0])
    return node.op_type in _GROWING and is_integer(node.outputs[0]) and not is_switching


def _wide_integers(nodes: list[Any]) -> Iterator[Any]:
    for node in nodes:
        if node.op_type == "ReduceSum" and is_integer(node.inputs[0]) and not is_switch(node.inputs[0]):
            yield node.inputs[0]
        elif node.op_type in ("ReduceProd", "Pow") and is_integer(node.outputs[0]):
            yield node.outputs[0]


def _ends_of_indices(op: Callable[..., Any], node: Any) -> Any:
    """The size of the axis that a lookup indexes, or of each."""
    table, indices = node.inputs[:2]
    if node.op_type.endswith("ND"):
        first = node.attributes.get_int("batch_dims", 0)
        return op("Shape", table, start=first, end=first + indices.shape[-1])
    return op("Gather", op("Shape", table), op("Constant", value_int=node.attributes.get_int("axis", 0)))


def _may_leave_the_numbers(node: Any, varying: set[Any]) -> bool:
    """The roots and quotients of a norm cannot, and watching them would keep engines from fusing it."""
    if node.op_type not in _PARTIAL:
        return False
    if node.op_type == "Pow":
        exponent = constant_of(node.inputs[1])
        return not (exponent is not None and np.isin(exponent, (1, 2, 3)).all())
    if node.op_type in ("Div", "Mod") and node.inputs[1] not in varying:
        divisor = constant_of(node.inputs[1])
        return divisor is not None and not divisor.all()
    return node.op_type not in ("Sqrt", "Reciprocal", "Div", "Log") or not _is_positive(node.inputs[-1])


def _is_positive(value: Any, or_zero: bool = False) -> bool:
    if (constant := constant_of(value)) is not None:
        return bool((constant >= 0 if or_zero else constant > 0).all())
    node = value.producer()
    kind, inputs = (node.op_type, [each for each in node.inputs if each is not None]) if node else ("", [])
    if kind == "Reciprocal":
        return or_zero and _is_positive(inputs[0])
    if kind in ("Sqrt", "ReduceMean", "ReduceSum", "MaxPool", "Expand", "Reshape", "Squeeze") or (
        kind == "Cast" and is_integer(inputs[0]) and value.dtype == ir.DataType.FLOAT
    ):
        return _is_positive(inputs[0], or_zero)
    if kind in ("Mul", "Concat"):
        # A product of positive numbers can underflow.
        return or_zero and all(_is_positive(each, or_zero) for each in inputs)
    if kind == "Add":
        is_signed = not all(_is_positive(each, or_zero=True) for each in inputs)
        return not is_signed and (or_zero or any(map(_is_positive, inputs)))
    if kind in ("Max", "Clip"):
        bounds = node.inputs[1:]
        return bool(bounds) and all(each is not None and _is_positive(each, or_zero) for each in bounds)
    is_square = kind == "Pow" and np.array_equal(constant_of(inputs[1]), 2)
    return kind == "Shape" or (or_zero and (is_square or kind in ("Abs", "Relu", "ReduceL2")))


def _rounded_without_sign(nodes: list[Any]) -> Iterator[Any]:
    """The images that may be negative where 8 bits have no level for that."""
    for node in nodes:
        rounding = node.inputs[0].producer() if node.op_type == "Conv" else None
        if rounding and rounding.op_type == "DequantizeLinear" and not constant_of(rounding.inputs[2]):
            image = rounding.inputs[0].producer().inputs[0]
            if not _is_positive(image, or_zero=True):
                yield image


def _readers_of_infinity(graph: Any, others: list[Any]) -> Iterator[tuple[Any, Any]]:
    """The nodes that may compute with an infinity of a constant or of `others`, each with what holds it."""
    holders = {value for value in graph.initializers.values() if not _is_finite(value.const_value)}
    holders.update(others)
    for node in graph:
        held = [value for value in node.inputs if value in holders]
        if not held or node.op_type in _END_INFINITY:
            continue
        has_nan = any(np.isnan(each).any() for each in map(constant_of, held) if each is not None)
        if (node.op_type in _KEEP_INFINITY or _is_scaling(node)) and not has_nan:
            holders.update(value for value in node.outputs if not is_integer(value))
            if node.op_type in _EXTREMES:
                yield node, held[0]
        # An attention layer opens the rows whose keys are all hidden.
        elif "scaled_dot_product_attention" not in node.metadata_props.get(_ORIGIN, ""):
            yield from ((node, value) for value in held)


def _is_scaling(node: Any) -> bool:
    """By a positive constant."""
    factor = constant_of(node.inputs[1]) if node.op_type in ("Mul", "Div") else None
    return factor is not None and bool(((factor > 0) & np.isfinite(factor)).all())


def _restore_infinity(graph: Any, node: Any) -> None:
    """Attention finds a row with no keys by its maximum of -inf."""
    tape, result, sign = ir.tape.Tape(), node.outputs[0], _EXTREMES[node.op_type]
    found = tape.op(node.op_type, node.inputs, dict(node.attributes))
    largest, infinity = (
        tape.op("Constant", [], {"value_float": sign * each}) for each in (float(np.finfo("f").max), np.inf)
    )
    restored = tape.op("Where", [tape.op("Equal", [found, largest]), infinity, found])
    ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, [result], [restored])


def _is_finite(tensor: Any) -> bool:
    return not tensor.dtype.is_floating_point() or bool(np.isfinite(tensor.numpy()).all())
