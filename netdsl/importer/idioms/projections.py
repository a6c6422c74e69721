"""Finds the original's weights behind linear maps and gains, and which of their rows a new layer takes."""

from collections import defaultdict
from typing import NamedTuple

from netdsl.importer.idioms.elements import constant
from netdsl.importer.idioms.layouts import MOVES, Axis, Layout, View, joined, swapped
from netdsl.importer.idioms.matching import add_layer, depends_on_input, on, options
from netdsl.importer.rewriting import Readers, either_order, made_by
from netdsl.importer.trace import Node, Stored, Value
from netdsl.shapes.dims import Dim, evaluate


class Rows(NamedTuple):
    """`length` rows from `start`, of a weight that has `total`. With `groups`, as many in each group."""

    stored: Stored
    total: int
    start: int
    length: int
    groups: int = 1


class Vector(NamedTuple):
    """A whole weight that lies along one axis of a tensor, which is counted from the end."""

    stored: Stored
    axis: int
    size: Dim


def vector(item: object) -> Vector | None:
    if not isinstance(item, Value):
        return None
    view = View.through(item, *MOVES)
    sizes = [(axis - item.rank, size) for axis, size in enumerate(item.shape) if size != 1]
    weight = made_by(view.source, "weight")
    if weight is None or len(sizes) != 1 or sizes[0][1] not in view.source.shape:
        return None
    return Vector(weight.weights[""]._replace(is_reshaped=view.source.rank != 1), *sizes[0])


def _rows_of(value: Value, start: int, length: int, groups: int) -> Rows | None:
    """For a matrix or a vector that is some rows of a weight, or of its transpose."""
    view = View.of(value)
    weight, layout = made_by(view.source, "weight"), view.layout
    if weight is None or layout is None or view.source.rank != value.rank or len(layout.axes[0]) > 1:
        return None
    rows = layout.axes[0]
    axis = rows[0].axis if rows else view.source.shape.index(1) if 1 in view.source.shape else 0
    if axis is None or (rows and rows[0].stride != 1):
        return None
    whole = Layout.whole(view.source).axes
    total, offset = view.source.shape[axis], layout.offsets[axis]
    assert isinstance(total, int) and isinstance(offset, int)
    if layout.axes[1:] != whole[:axis] + whole[axis + 1 :] or (groups > 1 and total != value.shape[0]):
        return None
    return Rows(weight.weights[""]._replace(is_transposed=axis == 1), total, offset + start, length, groups)


def _projected_rows(linear: Node, start: int, length: int, groups: int) -> dict[str, Rows] | None:
    total = linear.outputs[0].shape[-1]
    assert isinstance(total, int)
    if linear.weights:
        is_plain = not any(options(linear)[name] for name in ("spectral_norm", "equalized", "weight_norm"))
        rows = {name: Rows(stored, total, start, length, groups) for name, stored in linear.weights.items()}
        return rows if is_plain else None
    found = {}
    for name, tensor in zip(("weight", "bias"), linear.inputs[1:], strict=False):
        own_start = start
        if name == "bias" and (concat := made_by(tensor, "concat")) and groups == 1:
            # BEiT joins a bias for the queries, zeros for the keys and a bias for the values.
            for tensor in concat.args:
                if own_start < tensor.shape[0]:
                    break
                own_start -= tensor.shape[0]
            if tensor.shape == (length,) and constant(tensor) == 0:
                continue
            if own_start + length > evaluate(tensor.shape[0], {}):
                return None
        if (own := _rows_of(tensor, own_start, length, groups)) is None:
            return None
        found[name] = own
    return found


def projection(name: str, result: Value, features: Axis, start: Dim) -> dict[str, Rows] | None:
    """The rows that compute some features of a `linear`, by the keys that they have in a layer `name`."""
    linear, width = made_by(result, "linear"), result.shape[-1]
    pieces = list(joined(features))
    length = pieces.pop().size if pieces and pieces[-1].stride == 1 else 1
    groups = pieces[0].size if pieces else 1
    if linear is None or any(piece.axis != result.rank - 1 for piece in features):
        return None
    if len(pieces) > 1 or (pieces and groups * pieces[0].stride != width):
        return None
    if not (isinstance(start, int) and isinstance(length, int) and isinstance(groups, int)):
        return None
    rows = _projected_rows(linear, start, length, groups) if isinstance(width, int) else None
    return rows and {f"{name}.{key}".lstrip("."): each for key, each in rows.items()}


def whole_projection(name: str, result: Value) -> dict[str, Rows] | None:
    return projection(name, result, Layout.whole(result).axes[-1], 0)


def sliced_projection(name: str, value: Value) -> tuple[Value, dict[str, Rows]] | None:
    """The input and the rows of a tensor that is a `linear`, or some of its features."""
    view = View.of(value)
    layout, linear = view.layout, made_by(view.source, "linear")
    if not (layout and linear) or layout.axes[:-1] != Layout.whole(view.source).axes[:-1]:
        return None
    rows = projection(name, view.source, layout.axes[-1], layout.offsets[-1])
    return (linear.args[0], rows) if rows else None


def stored_parts(*projections: dict[str, Rows] | None) -> dict[str, Stored] | None:
    """Where a layer's weights lie, if they take up each tensor that they come from wholly and once."""
    by_tensor: defaultdict[Stored, dict[str, Rows]] = defaultdict(dict)
    for rows in projections:
        if rows is None:
            return None
        for name, each in rows.items():
            by_tensor[each.stored][name] = each
    if len({stored.key for stored in by_tensor}) < len(by_tensor):
        return None
    found = {}
    for stored, parts in by_tensor.items():
        end, groups = 0, next(iter(parts.values())).groups
        for part, name in enumerate(sorted(parts, key=lambda name: parts[name].start)):
            if (parts[name].start, parts[name].groups) != (end, groups):
                return None
            end += parts[name].length
            found[name] = stored._replace(part=part, parts=len(parts), groups=groups)
        if end * groups != parts[name].total:
            return None
    return {name: found[name] for rows in projections if rows for name in rows}


@on("@", "linear")
def linear_by_hand(node: Node, readers: Readers) -> Value | None:
    """A product with a whole weight, as in `x @ w` and `F.linear(x, w.T, b)`, becomes the layer."""
    if node.weights or node.args[1].rank != 2 or made_by(View.of(node.args[1]).source, "weight") is None:
        return None
    x, result = node.args[0], node.outputs[0]
    if x.rank < 2 or x.dtype != x.trace.dtype or not depends_on_input(x):
        return None
    if node.op == "@":
        result = x.then("linear", swapped(node.args[1], 0, 1))
    if (weights := stored_parts(whole_projection("", result))) is None:
        return None
    return add_layer(node, "linear", weights, x, result.shape[-1], bias="bias" in weights)


@on("+")
def bias_by_hand(node: Node, readers: Readers) -> Value | None:
    """A weight that is added to the features becomes the bias of the layer before it."""
    for x, other in either_order(node):
        if not isinstance(x, Value) or (bias := vector(other)) is None or x.shape != node.outputs[0].shape:
            continue
        view = View.through(x, *MOVES)
        layer, layout = made_by(view.source, "linear", "layer_norm"), view.layout
        if not (layer and layout) or list(layer.weights) != ["weight"] or view.source.dtype != x.dtype:
            continue
        is_read_once = all(len(readers[step.outputs[0]]) == 1 for step in (layer, *view.steps))
        is_along_features = layout.axes[bias.axis] == Layout.whole(view.source).axes[-1]
        # A bias that another module owns would pull this layer out of its own.
        if is_read_once and is_along_features and "axes" not in layer.keywords and layer.call is node.call:
            weights, keywords = layer.weights | {"bias": bias.stored}, layer.keywords | {"bias": True}
            return view.of_another(x.trace.add_layer(layer.op, weights, *layer.args, **keywords))
    return None
