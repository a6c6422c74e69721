"""The translations to ONNX that torch lacks, and repairs of those that runtimes get wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import ir, opset18

from netdsl.runtime.exporting.onnx_pooling import pad_for_ceil_mode
from netdsl.runtime.exporting.onnx_precision import keep_end_bins_real, mend_tails, precise_translations
from netdsl.runtime.exporting.onnx_resizing import (
    keep_unchanged_axes,
    reflect_before_rounding,
    resizing_translations,
)

op: Any = opset18
_CLASSES = "pkg.torch.onnx.class_hierarchy"


def translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    aten = torch.ops.aten
    return {
        aten.one_hot.default: _one_hot,
        aten.sort.stable: _stable_sort,
        aten.remainder.Tensor: _remainder,
        aten.remainder.Scalar: _remainder,
        aten.remainder.Scalar_Tensor: _remainder,
        aten.floor_divide.default: _floor_divide,
        aten.cumprod.default: _cumprod,
        aten._adaptive_avg_pool2d.default: _adaptive_avg_pool,
        aten._adaptive_avg_pool3d.default: _adaptive_avg_pool,
        aten.adaptive_max_pool2d.default: _adaptive_max_pool,
        aten.adaptive_max_pool3d.default: _adaptive_max_pool,
        **precise_translations(),
        **resizing_translations(),
    }


def _one_hot(x: Any, num_classes: int) -> Any:
    """torch would write a comparison, in which `freeze` could not see a class that is out of range."""
    return op.OneHot(x, op.Constant(value_int=num_classes), op.Constant(value_ints=[0, 1]))


def _length(x: Any, axis: int) -> Any:
    return op.Gather(op.Shape(x), axis)


def _stable_sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """ONNX defines `TopK` as stable."""
    return op.TopK(x, op.Reshape(_length(x, dim), [1]), axis=dim, largest=descending)


def _remainder(x: Any, divisor: Any) -> Any:
    """torch would write `x - floor(x / divisor) * divisor`, by which `0.5 % 0.1` is 0 and not nearly 0.1."""
    dtype: Any = (x if isinstance(x, ir.Value) else divisor).dtype
    x, divisor = _like(x, dtype), _like(divisor, dtype)
    if dtype.is_integer():
        return op.Mod(x, divisor)
    rest = op.Mod(x, divisor, fmod=True)
    is_opposite = op.Less(op.Mul(op.Sign(rest), divisor), _like(0, dtype))
    return op.Where(is_opposite, op.Add(rest, divisor), rest)


def _floor_divide(x: Any, divisor: Any) -> Any:
    dtype: Any = (x if isinstance(x, ir.Value) else divisor).dtype
    quotient = op.Div(op.Sub(_like(x, dtype), _remainder(x, divisor)), _like(divisor, dtype))
    return quotient if dtype.is_integer() else op.Round(quotient)


def _like(operand: Any, dtype: Any) -> Any:
    """A number or a size, as a tensor."""
    is_number = not isinstance(operand, ir.Value)
    return op.Constant(value=ir.tensor(operand, dtype)) if is_number else op.Cast(operand, to=dtype)


def product_scan(dtype: ir.DataType, axis: int) -> dict[str, Any]:
    """The attributes of a `Scan` whose second result is the running product along an axis."""
    factors = [ir.val(name, dtype) for name in ("so_far", "factor")]
    # One product is carried on, and the other is given out.
    nodes = [ir.node("Mul", factors, outputs=[ir.val(name, dtype)]) for name in ("carried", "product")]
    body = ir.Graph(factors, [node.outputs[0] for node in nodes], nodes=nodes, name="cumprod")
    return {"body": body, "num_scan_inputs": 1, "scan_input_axes": [axis], "scan_output_axes": [axis]}


def _cumprod(x: Any, dim: int) -> Any:
    dtype = x.dtype if x.dtype.is_floating_point() else ir.DataType.INT64
    scan, x = product_scan(dtype, dim % len(x.shape)), op.Cast(x, to=dtype)
    ones = op.Expand(_like(1, dtype), op.Shape(op.Gather(x, 0, axis=dim)))
    last = op.Scan(ones, x, **scan)
    last.producer().resize_outputs(2)
    return op.Identity(last.producer().outputs[1])


def _adaptive_avg_pool(x: Any, output_size: Sequence[Any]) -> Any:
    return _adaptive_pool(x, output_size, is_max=False)


def _adaptive_max_pool(x: Any, output_size: Sequence[Any]) -> Any:
    """It leaves out the second result, the positions, which no operator gives."""
    return (_adaptive_pool(x, output_size, is_max=True),)


def _adaptive_pool(x: Any, counts: Sequence[Any], is_max: bool) -> Any:
    rank, pairs = len(x.shape), list(zip(x.shape[-len(counts) :], counts, strict=True))
    if rank == len(counts) + 2 and all(type(size) is type(n) is int and not size % n for size, n in pairs):
        window = [size // count for size, count in pairs]
        return (
            op.MaxPool(x, kernel_shape=window, strides=window)[0]
            if is_max
            else op.AveragePool(x, kernel_shape=window, strides=window)
        )
    first = rank - len(counts)
    for count in reversed(counts):
        x = op.Transpose(
            _pool_last_axis(x, count, is_max), perm=[*range(first), rank - 1, *range(first, rank - 1)]
        )
    return x


def _pool_last_axis(x: Any, count: Any, is_max: bool) -> Any:
    """Window `i` runs from `floor(i * size / count)` to `ceil((i + 1) * size / count)`."""
    size, count = _length(x, -1), op.Squeeze(count)
    scaled = op.Mul(op.Unsqueeze(op.Range(0, count, 1), [1]), size)
    firsts, lasts = op.Div(scaled, count), op.Div(op.Add(scaled, op.Sub(size, 1)), count)
    lengths = op.Add(op.Sub(lasts, firsts), 1)
    places = op.Add(firsts, op.Range(0, op.ReduceMax(lengths, keepdims=False), 1))
    windows = op.Gather(x, op.Min(places, lasts), axis=-1)
    if is_max:
        return op.ReduceMax(windows, [-1], keepdims=False)
    sums = op.ReduceSum(
        op.Where(op.LessOrEqual(places, lasts), windows, op.CastLike(0, windows)), [-1], keepdims=False
    )
    return op.Div(sums, op.CastLike(op.Squeeze(lengths, [1]), sums))


def repair(graph: ir.Graph) -> None:
    mend_tails(graph)
    for node in list(graph):
        if node.op_type == "Resize" and node.attributes.get_string("mode") == "cubic":
            _shield_cubic_resize(graph, node)
        elif node.op_type == "Resize" and node.attributes.get_string("mode") == "linear":
            keep_unchanged_axes(graph, node)
        elif node.op_type == "GridSample":
            reflect_before_rounding(graph, node)
        elif node.op_type in ("MaxPool", "AveragePool") and node.attributes.get_int("ceil_mode"):
            pad_for_ceil_mode(graph, node)
        elif (
            node.op_type == "DFT"
            and node.attributes.get_int("onesided")
            and not node.attributes.get_int("inverse")
        ):
            keep_end_bins_real(graph, node)
        elif node.op_type == "Where" and node.outputs[0].dtype == ir.DataType.BOOL:
            _choose_bools_as_ints(graph, node)
        elif node.op_type == "Where" and "DotProduct" in node.metadata_props.get(_CLASSES, ""):
            _keep_nan_in_attention(graph, node)
        elif node.op_type == "Cast" and {use.node.op_type for use in node.outputs[0].uses()} == {"Shape"}:
            _skip_cast_before_shape(graph, node)


def _shield_cubic_resize(graph: ir.Graph, node: Any) -> None:
    """ONNX Runtime would move a transpose past it, into a layout in which it cannot shrink an image.

    It moves none past a reshape that merges axes.
    """
    shape = ir.node("Shape", [node.inputs[0]])
    flat = ir.node("Flatten", [node.inputs[0]])
    back = ir.node("Reshape", [flat.outputs[0], shape.outputs[0]])
    graph.insert_before(node, [shape, flat, back])
    node.replace_input_with(0, back.outputs[0])


def _skip_cast_before_shape(graph: ir.Graph, node: Any) -> None:
    """ONNX Runtime would do so too, but then lose track of who reads the input, and refuse the graph."""
    if not node.outputs[0].is_graph_output():
        ir.convenience.replace_all_uses_with(node.outputs[0], node.inputs[0])
        graph.remove(node, safe=True)


def _choose_bools_as_ints(graph: ir.Graph, node: Any) -> None:
    """ONNX Runtime has no `Where` for bools, so it gets one for ints."""
    cond, *sides = node.inputs
    casts = [ir.node("Cast", [side], {"to": ir.DataType.INT32}) for side in sides]
    choice = ir.node("Where", [cond, *(cast.outputs[0] for cast in casts)])
    graph.insert_before(node, [*casts, choice])
    node.op_type, node.attributes["to"] = "Cast", ir.AttrInt64("to", ir.DataType.BOOL)
    node.resize_inputs(1)
    node.replace_input_with(0, choice.outputs[0])


def _keep_nan_in_attention(graph: ir.Graph, node: Any) -> None:
    """torch zeroes NaN after a masked softmax, for rows that see no key. Our kernels leave it no such row.

    It would hide a real NaN, and keep runtimes from fusing the attention.
    """
    test = node.inputs[0].producer()
    if test and test.op_type == "IsNaN":
        ir.convenience.replace_all_uses_with(node.outputs[0], node.inputs[2])
        graph.remove([node, test], safe=True)
