"""Decides how a stored tensor is adapted to a weight of another shape."""

from collections.abc import Iterator
from math import isqrt, sqrt
from typing import Literal, NamedTuple

from netdsl.checkpoints.key_routes import Shape
from netdsl.checkpoints.layers import Flat, Layer, flatten
from netdsl.ir.graph import Graph

#: Class and distillation tokens, whose positions come before those of the patches.
_MOST_LEADING_TOKENS = 2


class Grids(NamedTuple):
    """The heights and widths that a table of patch positions stands for."""

    old: tuple[int, int]
    new: tuple[int, int]


class Resizing(NamedTuple):
    method: Literal["vocabulary", "positions", "channels", "table", "layer"]
    old: Shape
    new: Shape
    grids: Grids | None = None
    #: The rows before the first position, as in RoBERTa, whose positions follow that of padding.
    reserved: int = 0

    def __str__(self) -> str:
        how = {
            "vocabulary": "rows kept",
            "positions": "interpolated as a grid" if self.grids else "interpolated",
            "channels": "input channels mixed",
        }
        return f"{list(self.old)} -> {list(self.new)}, {how.get(self.method, 'leading part kept')}"


def resizings(graph: Graph, shapes: dict[str, tuple[Shape, Shape]]) -> dict[str, Resizing]:
    """For the weights that can be adapted, given their old and new shapes."""
    flat = flatten(graph)
    layers = {key: layer for layer in flat.layers for key in layer.keys if key in shapes}
    vocabularies = {
        (shapes[key][0][0], shapes[key][1][0])
        for key, layer in layers.items()
        if _looks_up_ids(layer) and not _holds_positions(flat, layer, key)
    }
    found = {}
    for key, layer in layers.items():
        (old, new), category = shapes[key], layer.operation.operator.category
        if _holds_positions(flat, layer, key) and len(old) >= 2 and old[-2] != new[-2]:
            grids = None if _looks_up_ids(layer) else _grids(flat, old[-2], new[-2])
            padding = getattr(layer.operation.args, "padding_idx", None)
            is_first = padding is not None and 0 <= padding < min(old[-2], new[-2]) - 1
            found[key] = Resizing("positions", old, new, grids, (padding or 0) + 1 if is_first else 0)
        elif old[0] != new[0] and (old[0], new[0]) in vocabularies and category in ("embedding", "dense"):
            found[key] = Resizing("vocabulary", old, new)
        elif category == "embedding" or not layer.inputs:
            found[key] = Resizing("table", old, new)
        elif old[2:] != new[2:] or (category == "recurrent" and old[0] != new[0]):
            # A kernel of another size, and gates that lie side by side, have no leading part to keep.
            continue
        elif len(old) > 2 and old[1] != new[1] and not any(each.keys for each in _upstream(flat, layer)):
            found[key] = Resizing("channels", old, new)
        else:
            found[key] = Resizing("layer", old, new)
    return found


def _looks_up_ids(layer: Layer) -> bool:
    return layer.operation.operator.category == "embedding" and "ids" in layer.ports


def _holds_positions(flat: Flat, layer: Layer, key: str) -> bool:
    """A table that is added to the tokens, is read at constant ids, or is called so."""
    is_embedding = layer.operation.operator.category == "embedding"
    if is_embedding and not _looks_up_ids(layer):
        return len(next(iter(layer.operation.weights.values()), ())) == 2
    is_constant = all(None not in each.inputs for each in (layer, *_upstream(flat, layer)))
    is_named = any(word.startswith("pos") for word in key.lower().replace("_", ".").split("."))
    return (is_embedding and is_constant) or (is_named and (is_embedding or not layer.inputs))


def _upstream(flat: Flat, layer: Layer) -> Iterator[Layer]:
    seen, wires = set(), list(layer.inputs)
    while wires:
        if (wire := wires.pop()) and wire[0] not in seen:
            seen.add(wire[0])
            yield flat.layers[wire[0]]
            wires += flat.layers[wire[0]].inputs


def _grids(flat: Flat, old_rows: int, new_rows: int) -> Grids | None:
    """In a network of images, the old grid is taken to be square, and the new one to have their shape."""
    shapes = (each.shape for layer in flat.layers for each in layer.operation.input_types)
    if (image := next((shape[2:] for shape in shapes if len(shape) == 4), None)) is None:
        return None
    height, width = image
    aspect = height / width if isinstance(height, int) and isinstance(width, int) else 1
    for leading in range(min(old_rows, new_rows, _MOST_LEADING_TOKENS + 1)):
        side, patches = isqrt(old_rows - leading), new_rows - leading
        grid = round(sqrt(patches * aspect)), round(sqrt(patches / aspect))
        if side * side == old_rows - leading and grid[0] * grid[1] == patches:
            return Grids((side, side), grid)
    return None
