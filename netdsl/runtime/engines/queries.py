"""Computes attention only for the queries at a slice of the positions, as for a classifier's `[:, 0]`."""

from collections.abc import Callable
from typing import Any

_BROADCASTING = {"Add", "Mul", "Div", "Where", "IsNaN"}


def at_positions(op: Callable[..., Any], value: Any, bounds: Any, axis: int = 1) -> Any:
    """A slice of a value, moved towards the inputs through the nodes that attention is exported as."""
    done: dict[tuple[Any, int], Any] = {}

    def sliced(value: Any, axis: int) -> Any:
        if (value, axis) not in done:
            done[value, axis] = moved(value.producer(), axis) or op("Slice", value, *bounds, [axis])
        return done[value, axis]

    def moved(node: Any, axis: int) -> Any:
        if node is None or not all(each and each.shape is not None for each in (*node.inputs, *node.outputs)):
            return None
        kind, inputs, shape = node.op_type, node.inputs, list(node.outputs[0].shape)
        from_end = axis - len(shape)
        if kind == "Reshape" and axis == 1 and _keeps_positions(list(inputs[0].shape), shape):
            return op(kind, sliced(inputs[0], axis), [0, 0, *shape[2:]])
        if kind == "Transpose":
            return op(kind, sliced(inputs[0], node.attributes.get_ints("perm")[axis]), **node.attributes)
        if kind == "MatMul" and from_end == -2 and all(len(each.shape) == 4 for each in inputs):
            return op(kind, sliced(inputs[0], axis), inputs[1])
        if kind == "Softmax" and from_end == -2 and node.attributes.get_int("axis", -1) == -1:
            return op(kind, sliced(inputs[0], axis))
        sizes = [x.shape[from_end] if len(x.shape) >= -from_end else 1 for x in inputs]
        if kind in _BROADCASTING and len(shape) == 4 and all(x == 1 or _is(x, shape[axis]) for x in sizes):
            parts = zip(inputs, sizes, strict=True)
            return op(kind, *(x if size == 1 else sliced(x, len(x.shape) + from_end) for x, size in parts))
        return None

    return sliced(value, axis)


def _is(size: Any, other: Any) -> bool:
    """Sizes without a name compare as equal."""
    return bool(size == other and (isinstance(size, int) or size.value))


def _keeps_positions(before: list[Any], after: list[Any]) -> bool:
    is_kept = len(before) > 1 and all(map(_is, before[:2], after))
    return is_kept and all(isinstance(size, int) for size in after[2:])
