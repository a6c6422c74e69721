"""Says where the elements of a view lie in its source, so that no rewrite depends on how a view is spelt."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from netdsl.importer.lifting.layout import permuted, reshaped
from netdsl.importer.rewriting import uncast
from netdsl.importer.trace import Node, Value, substituted, values_in
from netdsl.shapes.dims import Dim, Poly, Shape, divide_exactly, product, substitute, symbol

MOVES = ("reshape", "permute")
VIEWS = (*MOVES, "expand", "[]")


class Piece(NamedTuple):
    """`size` steps of `stride` along an axis of the source. Along no axis, it repeats the elements."""

    axis: int | None
    size: Dim
    stride: Dim = 1


Axis = tuple[Piece, ...]


class Layout(NamedTuple):
    """Each axis is made of pieces, the outermost first. There is an offset for each axis of the source."""

    axes: tuple[Axis, ...]
    offsets: Shape

    @classmethod
    def whole(cls, value: Value) -> "Layout":
        return cls(tuple(joined([Piece(*each)]) for each in enumerate(factored(value))), (0,) * value.rank)

    @property
    def shape(self) -> Shape:
        return tuple(product(piece.size for piece in axis) for axis in self.axes)

    def after(self, node: Node) -> "Layout | None":
        """The layout of a node's result. Operators other than views leave each element in its place."""
        shape = factored(node.outputs[0])
        if node.op == "reshape":
            return self.reshaped(shape)
        if node.op == "permute":
            return self._replace(axes=tuple(self.axes[axis] for axis in node.args[1:]))
        if node.op == "expand":
            axes = ((),) * (len(shape) - len(self.axes)) + self.axes
            stretched = [axis or joined([Piece(None, size)]) for axis, size in zip(axes, shape, strict=True)]
            return self._replace(axes=tuple(stretched))
        return self._indexed(node.args[1], shape) if node.op == "[]" else self

    def reshaped(self, shape: Shape) -> "Layout | None":
        pending = list(joined(piece for axis in self.axes for piece in axis))[::-1]
        axes = []
        for size in shape:
            taken = []
            while size != 1:
                if not pending:
                    return None
                piece = pending.pop()
                if (rest := divide_exactly(size, piece.size)) is not None:
                    taken.append(piece)
                    size = rest
                elif (inner := divide_exactly(piece.size, size)) is not None:
                    taken.append(Piece(piece.axis, size, piece.stride * inner))
                    pending.append(piece._replace(size=inner))
                    size = 1
                else:
                    return None
            axes.append(joined(taken))
        return self._replace(axes=tuple(axes))

    def _indexed(self, items: tuple[Any, ...], shape: Shape) -> "Layout | None":
        axes, offsets, sizes = [], list(self.offsets), iter(shape)
        for item, axis, before in zip(items, self.axes, self.shape, strict=True):
            start, step = start_and_step(item, before)
            size = next(sizes) if isinstance(item, slice) else 1
            if step < 0 or not isinstance(start, int):
                return None
            if size != before:
                if len(axis) != 1:
                    return None
                (piece,) = axis
                if piece.axis is not None:
                    offsets[piece.axis] += start * piece.stride
                axis = joined([Piece(piece.axis, size, piece.stride * step)])
            if isinstance(item, slice):
                axes.append(axis)
        return Layout(tuple(axes), tuple(offsets))


def factored(value: Value) -> Shape:
    """The shape in a form in which sizes divide: with even sides, `H * W // 4` is `(H // 2) * (W // 2)`."""
    shape, domains = value.shape, value.trace.solver.facts.domains
    multiples: dict[str, Dim] = {}
    for name in {name for size in shape if isinstance(size, Poly) for name in size.symbols}:
        if (domain := domains.get(name)) and domain.modulus > 1 and len(domain.residues) == 1:
            multiples[name] = symbol(name) // domain.modulus * domain.modulus + min(domain.residues)
    return tuple(substitute(size, multiples) for size in shape)


def joined(pieces: Iterable[Piece]) -> Axis:
    """The one spelling of an axis: no piece has size 1, or goes on where the next one ends."""
    found: list[Piece] = []
    for piece in pieces:
        if piece.size == 1:
            continue
        outer = found[-1] if found and found[-1].axis == piece.axis else None
        if outer and (piece.axis is None or outer.stride == piece.size * piece.stride):
            piece = piece._replace(size=found.pop().size * piece.size)
        found.append(piece._replace(stride=1) if piece.axis is None else piece)
    return tuple(found)


def start_and_step(item: Any, size: Dim) -> tuple[Dim, int]:
    """Of a slice or a position on an axis. The caller finds out the sign of a start that is a formula."""
    start, step = (item.start, item.step or 1) if isinstance(item, slice) else (item, 1)
    if start is None:
        return (0 if step > 0 else size - 1), step
    if isinstance(start, int) and start < 0:
        start = max(start + size, 0) if isinstance(size, int) else start + size
    return start, step


def is_view(node: Node) -> bool:
    return node.op in VIEWS and not any(values_in(node.args[1:]))


class View(NamedTuple):
    """A tensor as a chain of steps from another one."""

    source: Value
    steps: list[Node]

    @classmethod
    def of(cls, value: Value, passes: Callable[[Node], bool] = is_view) -> "View":
        steps = []
        while (value := uncast(value)).node and passes(value.node):
            steps.append(value.node)
            value = value.node.args[0]
        return cls(value, steps[::-1])

    @classmethod
    def through(cls, value: Value, *ops: str) -> "View":
        return cls.of(value, lambda step: step.op in ops)

    @property
    def layout(self) -> Layout | None:
        layout: Layout | None = Layout.whole(self.source)
        for step in self.steps:
            layout = layout and layout.after(step)
        return layout

    def of_another(self, source: Value) -> Value:
        """The same steps from another tensor of the source's shape."""
        for step in self.steps:
            source = again(step, {step.args[0]: source})
        return source


def unreshaped(value: Value) -> Value:
    return View.through(value, "reshape").source


def again(node: Node, inputs: dict[Value, Value], **keywords: Any) -> Value:
    """A copy of a node with other inputs or keywords."""
    args, kept = substituted([node.args, node.keywords], inputs)
    trace, result = node.outputs[0].trace, node.outputs[0]
    if node.op in (*MOVES, "expand"):
        return trace.add_typed(node.op, [(result.shape, args[0].dtype)], *args).outputs[0]
    return trace.add_layer(node.op, node.weights, *args, **kept | keywords)


def moves_to(layout: Layout, source: Value) -> list[tuple[str, Shape]] | None:
    """The reshapes and permutes from a tensor to a layout that holds each of its elements once."""
    shape = factored(source)
    wanted = [piece for axis in layout.axes for piece in axis]
    stored: list[Piece] = []
    for axis, size in reversed(list(enumerate(shape))):
        stride: Dim = 1
        while stride != size:
            piece = next((piece for piece in wanted if (piece.axis, piece.stride) == (axis, stride)), None)
            if piece is None:
                return None
            stored.insert(0, piece)
            stride *= piece.size
    if len(stored) != len(wanted):
        return None
    # Pieces that stay together move as one.
    runs: list[list[Piece]] = []
    for piece in wanted:
        if runs and stored.index(piece) == stored.index(runs[-1][-1]) + 1:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    result = layout.shape
    if len(runs) <= 1:
        return [] if result == shape else [("reshape", result)]
    whole = list(Layout.whole(source).axes)
    if sorted(map(repr, whole)) == sorted(map(repr, layout.axes)):
        return [("permute", _places(layout.axes, whole))]
    plans = (_moves_of(groups, stored, shape, result) for groups in (runs, [[piece] for piece in wanted]))
    return min(plans, key=len)


def _places(items: Iterable[object], among: list[Any]) -> tuple[int, ...]:
    """Equal items take their places in turn."""
    found: list[int] = []
    for item in items:
        found.append(next(at for at, each in enumerate(among) if each == item and at not in found))
    return tuple(found)


def _moves_of(
    groups: list[list[Piece]], stored: list[Piece], shape: Shape, result: Shape
) -> list[tuple[str, Shape]]:
    before = sorted(groups, key=lambda group: stored.index(group[0]))
    parted, after = (
        tuple(product(piece.size for piece in each) for each in order) for order in (before, groups)
    )
    moves: list[tuple[str, Shape]] = [("reshape", parted)] if parted != shape else []
    moves.append(("permute", _places(groups, before)))
    return moves if after == result else [*moves, ("reshape", result)]


def arranged(source: Value, layout: Layout) -> Value | None:
    if (moves := moves_to(layout, source)) is None:
        return None
    return moved(source, moves)


def moved(value: Value, moves: list[tuple[str, Any]]) -> Value:
    for op, args in moves:
        value = reshaped(value, args) if op == "reshape" else permuted(value, args)
    return value


def swapped(value: Value, first: int, second: int) -> Value:
    order = list(range(value.rank))
    order[first], order[second] = order[second], order[first]
    return permuted(value, order)


def matching_runs(before: Shape, after: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that have as many elements before a reshape as after it."""
    start, other_start = 0, 0
    while start < len(before) and other_start < len(after):
        ends = [
            (end, other_end)
            for end in range(start + 1, len(before) + 1)
            for other_end in range(other_start + 1, len(after) + 1)
            if product(before[start:end]) == product(after[other_start:other_end])
        ]
        if not ends:
            break
        end, other_end = ends[0]
        yield slice(start, end), slice(other_start, other_end)
        start, other_start = end, other_end
    if start < len(before) or other_start < len(after):
        yield slice(start, len(before)), slice(other_start, len(after))
