"""Rewrites the int64 sums, products and powers that ONNX Runtime would round through doubles."""

from typing import Any

from onnxscript import ir

from netdsl.runtime.exporting.onnx_rules import product_scan

_INT64 = ir.DataType.INT64
#: With more bits in its exponent, only a power of 0, 1 or -1 fits in int64. Doubles get those right.
_EXPONENT_BITS = 6


def make_integers_exact(graph: ir.Graph) -> None:
    nodes: list[Any] = list(graph.all_nodes())
    for node in nodes:
        if node.op_type not in ("ReduceSum", "ReduceProd", "Pow") or node.outputs[0].dtype != _INT64:
            continue
        tape = ir.tape.Tape()
        if (exact := (_power if node.op_type == "Pow" else _reduced)(tape, node)) is not None:
            node.graph.insert_before(node, tape.nodes)
            node.op_type = "Identity"
            node.attributes.clear()
            node.resize_inputs(1)
            node.replace_input_with(0, exact)


def _ints(tape: Any, numbers: int | list[int]) -> Any:
    return tape.op("Constant", [], {"value": ir.tensor(numbers, _INT64)})


def _constant(value: Any) -> Any:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _is_small(value: Any) -> bool:
    """Whether it holds a mask's zeros and ones, or sizes."""
    node = value.producer()
    if node and node.op_type in ("Cast", "Slice"):
        return _is_small(node.inputs[0])
    return value.dtype == ir.DataType.BOOL or bool(node and node.op_type == "Shape")


def _reduced(tape: Any, node: Any) -> Any:
    """The last of the running sums or products along each axis."""
    x, *given = node.inputs
    if _is_small(x) or not x.shape:
        return None
    rank, is_sum = len(x.shape), node.op_type == "ReduceSum"
    axes = [int(axis) % rank for axis in (_constant(given[0]) if given else range(rank))]
    for axis in axes:
        # A 0 or 1 in front is the result for an empty axis.
        x = tape.op("Pad", [x, _ints(tape, [1, 0]), _ints(tape, 0 if is_sum else 1), _ints(tape, [axis])])
        running = tape.op("CumSum", [x, _ints(tape, axis)]) if is_sum else _running_product(tape, x, axis)
        x = tape.op("Gather", [running, _ints(tape, [-1])], {"axis": axis})
    return x if node.attributes.get_int("keepdims", 1) else tape.op("Squeeze", [x, _ints(tape, axes)])


def _running_product(tape: Any, x: Any, axis: int) -> Any:
    ones = tape.op("Gather", [x, _ints(tape, 0)], {"axis": axis})
    return tape.op_multi_out("Scan", [ones, x], product_scan(_INT64, axis), num_outputs=2)[1]


def _power(tape: Any, node: Any) -> Any:
    """By squaring and multiplying, once for each bit of the exponent."""
    base, exponent = node.inputs
    known = _constant(exponent)
    # ONNX Runtime multiplies out squares and cubes by itself.
    if exponent.dtype != _INT64 or (known is not None and known.tolist() in (2, 3)):
        return None
    one, two = _ints(tape, 1), _ints(tape, 2)
    result, square, rest = one, base, exponent
    for bit in range(_EXPONENT_BITS):
        square = tape.op("Mul", [square, square]) if bit else square
        is_set = tape.op("Equal", [tape.op("Mod", [rest, two]), one])
        result = tape.op("Mul", [result, tape.op("Where", [is_set, square, one])])
        rest = tape.op("Div", [rest, two])
    is_covered = tape.op("Equal", [tape.op("Mod", [exponent, _ints(tape, 2**_EXPONENT_BITS)]), exponent])
    return tape.op("Where", [is_covered, result, tape.op("Pow", [base, exponent])])
