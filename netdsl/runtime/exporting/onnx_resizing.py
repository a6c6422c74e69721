"""Resizing in forms on which torch and the runtimes agree at every size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import torch
from onnxscript import ir, opset18
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

op: Any = opset18
aten = torch.ops.aten
_NEAREST = (aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
_NEAREST_EXACT = (
    aten._upsample_nearest_exact1d.vec,
    aten._upsample_nearest_exact2d.vec,
    aten._upsample_nearest_exact3d.vec,
)
#: With these factors, no way of rounding picks another pixel.
_SAFE_FACTORS = (1, 2, 3, 4, 8, 16, 32)


def _float(x: Any) -> Any:
    return op.Cast(x, to=ir.DataType.FLOAT)


def _int(x: Any) -> Any:
    return op.Cast(x, to=ir.DataType.INT64)


def resizing_translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    return {
        **dict.fromkeys(_NEAREST, _nearest),
        **dict.fromkeys(_NEAREST_EXACT, _nearest_exact),
        aten._upsample_bilinear2d_aa.vec: _bilinear_aa,
        aten._upsample_bicubic2d_aa.vec: _bicubic_aa,
    }


def name_whole_factors(program: ExportedProgram) -> None:
    """A nearest resize to twice the size gets the factor instead, for which runtimes have a quick kernel."""
    for node in program.graph.nodes:
        if node.target in _NEAREST + _NEAREST_EXACT and node.args[1]:
            sizes = zip(node.args[0].meta["val"].shape[2:], node.meta["val"].shape[2:], strict=True)
            factors = [
                next((float(k) for k in _SAFE_FACTORS if statically_known_true(new == k * old)), None)
                for old, new in sizes
            ]
            if all(factors):
                node.args = node.args[0], None, factors
    program.graph_module.recompile()


def _nearest(x: Any, output_size: Sequence[Any] | None, scale_factors: Sequence[float] | None) -> Any:
    return _pick_pixels(x, output_size, scale_factors, offset=0.0)


def _nearest_exact(x: Any, output_size: Sequence[Any] | None, scale_factors: Sequence[float] | None) -> Any:
    return _pick_pixels(x, output_size, scale_factors, offset=0.5)


def _pick_pixels(x: Any, sizes: Any, factors: Any, offset: float) -> Any:
    """torch multiplies by `old / new` in float32. `Resize` divides by `new / old`, which rounds otherwise."""
    if factors and all(factor in _SAFE_FACTORS for factor in factors):
        scales = op.Constant(value_floats=[1.0, 1.0, *factors])
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return op.Resize(x, None, scales, mode="nearest", **rounding)
    for axis, old, new, step in _axes(x, sizes, factors):
        if factors and not offset:
            # torch disregards the factor where it leaves an axis as it is, or doubles it.
            step = op.Where(
                op.Or(op.Equal(new, old), op.Equal(new, op.Add(old, old))), _ratio(old, new), step
            )
        places = op.Mul(op.Add(_float(op.Range(0, new, 1)), offset), step)
        x = op.Gather(x, op.Min(_int(places), op.Sub(old, 1)), axis=axis)
    return x


def _axes(x: Any, sizes: Any, factors: Any) -> Iterator[tuple[int, Any, Any, Any]]:
    """Each with its old and new size, and how many old pixels a new one stands for."""
    shape = op.Shape(x)
    for axis, target in reversed(list(enumerate(factors or sizes, 2))):
        old = op.Gather(shape, axis)
        if factors:
            numerator, denominator = Fraction(target).limit_denominator(1024).as_integer_ratio()
            is_fixed = isinstance(x.shape[axis], int)
            new = (
                op.Constant(value_int=int(x.shape[axis] * target))
                if is_fixed
                else op.Div(op.Mul(old, numerator), denominator)
            )
            yield axis, old, new, op.Constant(value_float=1 / target)
        else:
            new = op.Squeeze(target) if isinstance(target, ir.Value) else op.Constant(value_int=target)
            yield axis, old, new, _ratio(old, new)


def _ratio(old: Any, new: Any) -> Any:
    return op.Div(_float(old), _float(new))


def _bilinear_aa(
    x: Any, output_size: Sequence[Any] | None, align_corners: bool, scale_factors: Sequence[float] | None
) -> Any:
    return _antialiased(x, _axes(x, output_size, scale_factors), align_corners, _triangle, radius=1.0)


def _bicubic_aa(
    x: Any, output_size: Sequence[Any] | None, align_corners: bool, scale_factors: Sequence[float] | None
) -> Any:
    return _antialiased(x, _axes(x, output_size, scale_factors), align_corners, _cubic, radius=2.0)


def _antialiased(
    x: Any, axes: Iterable[Any], align_corners: bool, weigh: Callable[[Any], Any], radius: float
) -> Any:
    """`Resize` has the filters elsewhere for fractions and aligned corners, and OpenVINO has none."""
    for axis, old, new, step in axes:
        if align_corners:
            step = op.Where(op.Greater(new, 1), _ratio(op.Sub(old, 1), op.Max(op.Sub(new, 1), 1)), 0.0)
        step = op.Where(op.Equal(old, new), 1.0, step)
        stretch = op.Max(step, 1.0)
        reach = op.Mul(stretch, radius)
        centres = op.Unsqueeze(op.Mul(op.Add(_float(op.Range(0, new, 1)), 0.5), step), [1])
        # [new, taps]. A tap too many has no weight.
        taps = op.Add(_int(op.Sub(centres, reach)), op.Range(0, op.Add(_int(op.Mul(reach, 2.0)), 2), 1))
        inside = op.Clip(taps, 0, op.Sub(old, 1))
        distances = op.Abs(op.Div(op.Sub(op.Add(_float(taps), 0.5), centres), stretch))
        weights = op.Where(op.Equal(taps, inside), weigh(distances), 0.0)
        weights = op.CastLike(op.Div(weights, op.ReduceSum(weights, [1])), x)
        weights = weights if axis == 3 else op.Unsqueeze(weights, [2])
        x = op.ReduceSum(op.Mul(op.Gather(x, inside, axis=axis), weights), [axis + 1], keepdims=0)
    return x


def _triangle(distance: Any) -> Any:
    return op.Relu(op.Sub(1.0, distance))


def _cubic(distance: Any) -> Any:
    """Keys' kernel with a = -0.5."""
    near = op.Add(op.Mul(op.Sub(op.Mul(distance, 1.5), 2.5), op.Mul(distance, distance)), 1.0)
    left = op.Relu(op.Sub(2.0, distance))
    far = op.Mul(op.Mul(op.Sub(1.0, distance), 0.5), op.Mul(left, left))
    return op.Where(op.Less(distance, 1.0), near, far)


def keep_unchanged_axes(graph: ir.Graph, node: Any) -> None:
    """torch copies an axis that is too short for a linear resize by a fraction to lengthen it."""
    x, _, scales = node.inputs[:3]
    factors = ir.convenience.get_const_tensor(scales) if scales is not None else None
    if factors is None or not any(1 < factor < 1.5 for factor in factors.numpy()):
        return
    tape = ir.tape.Tape()
    old = tape.op("Cast", [tape.op("Shape", [x])], {"to": ir.DataType.FLOAT})
    is_kept = tape.op("Equal", [tape.op("Floor", [tape.op("Mul", [old, scales])]), old])
    node.replace_input_with(
        2, tape.op("Where", [is_kept, tape.op("Constant", [], {"value_float": 1.0}), scales])
    )
    graph.insert_before(node, tape.nodes)


def reflect_before_rounding(graph: ir.Graph, node: Any) -> None:
    """ONNX Runtime rounds first, and so takes the other of two equally near pixels. It gets their centres."""
    settings = [node.attributes.get_string(name) for name in ("mode", "padding_mode")]
    if settings != ["nearest", "reflection"] or node.attributes.get_int("align_corners"):
        return
    tape, (x, grid) = ir.tape.Tape(), node.inputs

    def step(name: str, *inputs: Any) -> Any:
        return tape.op(name, list(inputs))

    half, one = (tape.op("Constant", [], {"value": ir.tensor(number, grid.dtype)}) for number in (0.5, 1.0))
    # A grid names the last axis first.
    axes = tape.op("Constant", [], {"value_ints": [-1 - at for at in range(grid.shape[-1])]})
    size = tape.op("Cast", [step("Gather", step("Shape", x), axes)], {"to": grid.dtype})
    half_size, period = step("Mul", size, half), step("Add", size, size)
    place = step("Sub", step("Mul", step("Add", grid, one), half_size), half)
    from_edge = tape.op("Mod", [step("Abs", step("Add", place, half)), period], {"fmod": 1})
    pixel = step("Round", step("Sub", step("Min", from_edge, step("Sub", period, from_edge)), half))
    node.replace_input_with(1, step("Sub", step("Div", step("Add", pixel, half), half_size), one))
    node.attributes.add(ir.AttrString("padding_mode", "border"))
    graph.insert_before(node, tape.nodes)
