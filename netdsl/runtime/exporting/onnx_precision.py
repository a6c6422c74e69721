"""Keeps numbers exact in an ONNX graph, where a translation or a runtime would lose them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir, opset18
from onnxscript.function_libs.torch_lib.ops.core import aten_pow_scalar

op: Any = opset18
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
#: Nearer to 0, four terms of a series are more exact than `log(1 + x)` and `exp(x) - 1`.
_SMALL = 1 / 32
#: Below this `x`, these functions are `e - c * e**2` with `e = exp(x)`, more exactly than a runtime has them.
_TAIL, _TAIL_TERMS = -5.0, {"Sigmoid": 1.0, "Softplus": 0.5}
#: These keep small positive numbers small and positive, or may.
_PASSING = {
    *("Add", "Div", "Pow", "Clip", "Max", "Min", "Where", "Cast", "Identity", "Pad", "TopK"),
    *("Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Concat", "Split", "Slice"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
    *("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "CumSum", "Scan"),
    *("AveragePool", "GlobalAveragePool", "MaxPool"),
}
_MAGNIFYING = {"Log", "Sqrt", "Reciprocal", "ReduceL1", "ReduceL2", "LpNormalization"}


def widen_extreme_factors(graph: ir.Graph) -> None:
    """In float16 a factor such as 1e-8 or 1e5 would be 0 or infinite. torch applies it in float32."""
    for node in list(graph):
        if node.op_type in ("Mul", "Div") and any(map(_extreme_number, node.inputs)):
            tape = ir.tape.Tape()
            operands = [tape.op("Cast", [_extreme_number(x) or x], {"to": _FLOAT}) for x in node.inputs]
            result = tape.op("Cast", [tape.op(node.op_type, operands)], {"to": _HALF})
            ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [result])


def _extreme_number(value: Any) -> Any:
    """The constant that this value is a cast of, if float16 cannot hold it."""
    cast = value.producer()
    if not cast or cast.op_type != "Cast" or cast.attributes.get_int("to") != _HALF:
        return None
    tensor, half = ir.convenience.get_const_tensor(cast.inputs[0]), torch.finfo(torch.float16)
    size = abs(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else 0
    return cast.inputs[0] if size and not half.smallest_normal <= size <= half.max else None


def precise_translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    aten = torch.ops.aten
    return {
        aten.log1p.default: _log1p,
        aten.expm1.default: _expm1,
        aten.log_sigmoid.default: _log_sigmoid,
        aten.atan2.default: _atan2,
        aten.scalar_tensor.default: _scalar_tensor,
        aten.masked_fill.Scalar: _masked_fill,
        aten.new_full.default: _new_full,
        aten.full_like.default: _full_like,
        aten.pow.Scalar: _power_of_a_number,
        aten.log2.default: _log2,
        aten.log10.default: _log10,
    }


def _scalar_tensor(s: Any, dtype: int = _FLOAT, **placement: Any) -> Any:
    """torch would round a number for float64 to float32 on the way."""
    if dtype == ir.DataType.DOUBLE and not isinstance(s, ir.Value):
        return op.Constant(value=ir.tensor(s, ir.DataType.DOUBLE))
    return op.Cast(s, to=_FLOAT if dtype == -1 else dtype)


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    return op.Where(mask, _scalar_tensor(value, x.dtype), x)


def _new_full(x: Any, size: Any, fill_value: Any, dtype: int = -1, **placement: Any) -> Any:
    return op.Expand(_scalar_tensor(fill_value, x.dtype if dtype == -1 else dtype), size)


def _full_like(x: Any, fill_value: Any, dtype: int = -1, **placement: Any) -> Any:
    return _new_full(x, op.Shape(x), fill_value, dtype)


def _power_of_a_number(base: Any, exponent: Any) -> Any:
    is_double = exponent.dtype == ir.DataType.DOUBLE
    return aten_pow_scalar(_scalar_tensor(base, exponent.dtype) if is_double else base, exponent)


def _log2(x: Any) -> Any:
    return op.Div(op.Log(x), _scalar_tensor(math.log(2), x.dtype))


def _log10(x: Any) -> Any:
    return op.Div(op.Log(x), _scalar_tensor(math.log(10), x.dtype))


def _atan2(y: Any, x: Any) -> Any:
    """torch would write one that has the wrong sign at `y = 0`, as in the first bin of a spectrum."""
    zero, one, pi = (_scalar_tensor(number, x.dtype) for number in (0.0, 1.0, math.pi))

    def has_sign_bit(value: Any) -> Any:
        return op.Less(op.Add(value, op.Div(one, value)), zero)

    # Two zeros or two infinities have no quotient.
    slope = op.Where(op.Equal(op.Abs(y), op.Abs(x)), op.Mul(op.Sign(y), op.Sign(x)), op.Div(y, x))
    turn = op.Where(has_sign_bit(x), op.Where(has_sign_bit(y), op.Neg(pi), pi), zero)
    return op.Add(op.Atan(slope), turn)


def _log1p(x: Any) -> Any:
    return _near_zero(x, (1, -1 / 2, 1 / 3, -1 / 4), op.Log(op.Add(x, op.CastLike(1, x))))


def _expm1(x: Any) -> Any:
    return _near_zero(x, (1, 1 / 2, 1 / 6, 1 / 24), op.Sub(op.Exp(x), op.CastLike(1, x)))


def _near_zero(x: Any, coefficients: tuple[float, ...], elsewhere: Any) -> Any:
    if x.dtype == ir.DataType.DOUBLE:
        return elsewhere
    series = op.Mul(x, op.CastLike(coefficients[-1], x))
    for coefficient in reversed(coefficients[:-1]):
        series = op.Mul(x, op.Add(series, op.CastLike(coefficient, x)))
    return op.Where(op.Less(op.Abs(x), op.CastLike(_SMALL, x)), series, elsewhere)


def _log_sigmoid(x: Any) -> Any:
    """torch would write `log(sigmoid(x))`, which is infinite in ONNX Runtime from -18 on."""
    return op.Sub(op.Min(x, op.CastLike(0, x)), op.Softplus(op.Neg(op.Abs(x))))


def keep_end_bins_real(graph: ir.Graph, node: Any) -> None:
    """Rounding would leave the last bin of a real signal's spectrum a phase of pi or -pi at random."""
    tape, (x, length, axis) = ir.tape.Tape(), node.inputs
    place: Any = ir.convenience.get_const_tensor(axis)
    later_axes = len(x.shape) - 1 - place.numpy().item() % len(x.shape)

    def constant(value: Any, dtype: Any = None) -> Any:
        return tape.op("Constant", [], {"value": ir.tensor(value, dtype)})

    spectrum = tape.op("DFT", node.inputs, dict(node.attributes))
    doubled_bins = tape.op("Range", [constant(0), tape.op("Add", [length, constant(1)]), constant(2)])
    is_end = tape.op("Or", [tape.op("Equal", [doubled_bins, end]) for end in (constant(0), length)])
    is_end = tape.op("Reshape", [is_end, constant([-1] + [1] * later_axes)])
    is_zero = tape.op("And", [is_end, constant([False, True])])
    result = tape.op("Where", [is_zero, constant(0, x.dtype), spectrum])
    ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [result])


def mend_tails(graph: ir.Graph) -> None:
    """Runtimes have these within about 1e-6, so that a softplus can be negative.

    That does for a sigmoid, unless a logarithm or a quotient follows.
    """
    for node in list(graph):
        result = node.outputs[0]
        is_needed = node.op_type == "Softplus" or (node.op_type == "Sigmoid" and _is_magnified(result))
        if is_needed and result.dtype == _FLOAT:
            _mend_tail(graph, node)


def _is_magnified(value: Any) -> bool:
    waiting, seen = [value], {value}
    while waiting:
        for node, at in waiting.pop().uses():
            if node.op_type in _MAGNIFYING or (node.op_type, at) == ("Div", 1):
                return True
            # A gate on features ends the search, or the next norm would count.
            is_scaled = node.op_type == "Mul" and not _holds_features(node.inputs[1 - at])
            if (node.op_type in _PASSING or is_scaled) and node.outputs[0] not in seen:
                seen.update(node.outputs)
                waiting += node.outputs
    return False


def _holds_features(value: Any) -> bool:
    """Whether it comes from a layer with weights, and through nothing that makes it a probability."""
    waiting, seen = [value], {value}
    while waiting:
        node = (value := waiting.pop()).producer()
        is_mask_or_index = value.dtype is not None and not value.dtype.is_floating_point()
        if not node or is_mask_or_index or node.op_type in ("Sigmoid", "Softmax", "Softplus", "Exp"):
            continue
        if node.op_type in ("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose"):
            return True
        waiting += (unseen := {*filter(None, node.inputs)} - seen)
        seen |= unseen
    return False


def _mend_tail(graph: ir.Graph, node: Any) -> None:
    tape, x = ir.tape.Tape(), node.inputs[0]
    start, term, one = (
        tape.op("Constant", [], {"value_float": number}) for number in (_TAIL, _TAIL_TERMS[node.op_type], 1.0)
    )

    def step(name: str, *inputs: Any) -> Any:
        result = tape.op(name, list(inputs))
        result.dtype, result.shape = ir.DataType.BOOL if name == "Less" else x.dtype, x.shape
        return result

    e = step("Exp", step("Min", x, start))
    tail = step("Mul", e, step("Sub", one, step("Mul", e, term)))
    mended = step("Where", step("Less", x, start), tail, step(node.op_type, x))
    ir.convenience.replace_nodes_and_values(graph, node, [node], tape.nodes, node.outputs, [mended])
