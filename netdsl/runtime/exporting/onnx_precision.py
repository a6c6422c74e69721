"""Keeps small numbers in an ONNX graph, where the optimiser, a translation or a runtime would lose them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from onnxscript import ir, opset18

op: Any = opset18
#: The operand that changes nothing, by operator.
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
#: Nearer to 0, four terms of a series are more exact than `log(1 + x)` and `exp(x) - 1`.
_SMALL = 1 / 32
#: Below this `x`, these functions are `e - c * e**2` with `e = exp(x)`, more exactly than a runtime has them.
_TAIL, _TAIL_TERMS = -5.0, {"Sigmoid": 1.0, "Softplus": 0.5}
_PASSING = {"Add", "Clip", "Max", "Where", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice"}


@contextmanager
def small_constants_hidden(graph: ir.Graph) -> Iterator[None]:
    """onnxscript's optimiser takes `x + 1e-8` for `x`. It cannot, while that number is an input."""
    hidden: dict[ir.Value, Any] = {}
    for node in graph.all_nodes():
        for at, value in enumerate(node.inputs) if node.op_type in _NEUTRAL else ():
            tensor = ir.convenience.get_const_tensor(value) if value is not None else None
            if (
                tensor is not None
                and tensor.size == 1
                and 0 < abs(tensor.numpy().item() - _NEUTRAL[node.op_type]) < 1e-4
            ):
                stand_in = ir.val(f"netdsl.constant.{len(hidden)}", tensor.dtype, tensor.numpy().shape)
                hidden[stand_in] = ir.tensor(tensor.numpy(), tensor.dtype)
                node.replace_input_with(at, stand_in)
    graph.inputs.extend(hidden)
    yield
    for stand_in, tensor in hidden.items():
        graph.inputs.remove(stand_in)
        stand_in.const_value = tensor
        graph.register_initializer(stand_in)


def precise_translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    aten = torch.ops.aten
    return {aten.log1p.default: _log1p, aten.expm1.default: _expm1, aten.log_sigmoid.default: _log_sigmoid}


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


def mend_tails(graph: ir.Graph) -> None:
    """Runtimes have these within 1e-7, which is not enough where a logarithm or a quotient follows."""
    for node in list(graph):
        result = node.outputs[0]
        if node.op_type in _TAIL_TERMS and result.dtype == ir.DataType.FLOAT and _is_magnified(result):
            _mend_tail(graph, node)


def _is_magnified(value: Any) -> bool:
    waiting, seen = [value], {value}
    while waiting:
        for node, at in waiting.pop().uses():
            if node.op_type in ("Log", "Sqrt", "Reciprocal") or (node.op_type, at) == ("Div", 1):
                return True
            if node.op_type in _PASSING and node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                waiting.append(node.outputs[0])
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
