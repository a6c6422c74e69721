"""The roles of axes.

- A tensor that comes from an input has the batch on axis 0; see `Port.has_batch`. Scalars, constants and
  weights have none, nor has a tensor whose batch was reduced. Operators may change all the axes of those.
- A result has the batch if an input has, unless it is a scalar or `solve` sets `a.has_batch`.
- An operator may not move, cut, extend or reduce the batch unless the program names it, as in `mean(x, 0)`.
  It then asks with `rules.axis(..., batch=True)`. If a row of the result may depend on another example, it
  sets `a.crosses_batch`; `reduce_axes` does so for reductions.
- Elementwise operators get their shape from `broadcast`.
- The features are on the axis `Port.features`, which follows them from layer to layer.
- An axis of a weight may run over heads or over hidden features; see `AxisRole`.
"""

from collections.abc import Container, Sequence
from typing import Literal, NamedTuple, TypeAlias

from netdsl.operators.lowering import Port
from netdsl.operators.record import Args
from netdsl.operators.rules import Advice, Rules
from netdsl.shapes.dims import Dim, Shape, show_shape

BATCH = 0
#: Which tensors with a batch may have axes of size 1 that stretch. With "some", one has the result's sizes.
Stretch: TypeAlias = Literal["none", "some", "all"]


def input_features(rank: int) -> int | None:
    """An input of rank 4 is taken for an image, with its channels after the batch."""
    return BATCH + 1 if rank == 4 else None


def example_axes(port: Port) -> range:
    """The axes that an operator is free to change."""
    return range(BATCH + 1 if port.has_batch else 0, port.rank)


def batch_of(port: Port) -> Shape:
    """The start of the shape, which every result starts with too. It is empty without a batch."""
    return port.shape[: example_axes(port).start]


def example_of(port: Port) -> Shape:
    """The shape of one example."""
    return port.shape[example_axes(port).start :]


def keep_batch(
    rules: Rules,
    port: Port,
    changed: Container[int],
    message: str,
    *,
    code: str = "E_CONSTRAINT",
    argument: str | None = None,
    advice: Advice | str | None = None,
) -> None:
    """Refuses a layer if the batch is among the axes that it would move, cut, extend or reduce."""
    if port.has_batch and BATCH in changed:
        rules.refuse(message, code=code, argument=argument, advice=advice)


def need_batch(rules: Rules, port: Port, operator: str) -> None:
    """For an operator that has no meaning without examples."""
    if not port.has_batch:
        rules.refuse(f"`{operator}` needs a tensor with a batch, and {show_shape(port.shape)} has none")


def reduce_axes(a: Args, port: Port, axes: Sequence[int]) -> None:
    """Notes that a layer reduces these axes. With the batch among them, the result has none."""
    a.mixes = tuple(axes)
    if port.has_batch and BATCH in axes:
        a.has_batch, a.crosses_batch = False, True


def same_rank(rules: Rules, *ports: Port) -> None:
    """Tensors with a batch need one rank, or `[B] - [B, 1]` would silently be `[B, B]`.

    One without may have fewer axes than they have, but not more: the batch would leave axis 0.
    """
    batched = [port for port in ports if port.has_batch]
    if not batched:
        return
    low, high = min(batched, key=lambda port: port.rank), max(ports, key=lambda port: port.rank)
    if low.rank == high.rank:
        return
    rules.offer_rank(low, high.rank)
    advice: Advice | str = "give the smaller one axes of size 1 with `unsqueeze` or `reshape`"
    if high.rank == low.rank + 1 and 1 in example_of(high):
        layer = f"squeeze({high.shape.index(1, example_axes(high).start)})"
        advice = Advice(f"remove the axis of size 1 with `{layer}`", insert=layer, slot=high.slot)
    elif high.rank == low.rank + 1:
        fitting = (
            at for at in range(1, high.rank) if high.shape[1:at] + high.shape[at + 1 :] == example_of(low)
        )
        layer = f"unsqueeze({next(fitting, 1)})"
        advice = Advice(f"add an axis of size 1 with `{layer}`", insert=layer, slot=low.slot)
    rules.refuse(
        f"the shapes {show_shape(low.shape)} and {show_shape(high.shape)} differ in rank", advice=advice
    )


def broadcast(rules: Rules, *ports: Port, stretch: Stretch = "some") -> Shape:
    """The shape of an elementwise result. Tensors without a batch broadcast from the right, as in torch."""
    same_rank(rules, *ports)
    rank = max(port.rank for port in ports)
    batched = [port.shape for port in ports if port.has_batch]
    if stretch == "some" and len(batched) > 1:
        ones = tuple([sizes.count(1) == len(batched) for sizes in zip(*batched, strict=True)])
        if all(tuple([size == 1 for size in shape]) != ones for shape in batched):
            shapes = " and ".join(map(show_shape, batched))
            message = f"{shapes} would {'both' if len(batched) == 2 else 'all'} have to stretch"
            rules.refuse(message, advice="if that is meant, use `broadcast_add` or `broadcast_mul`")
    sides = "the two sides" if len(ports) == 2 else "the tensors"
    result: list[Dim] = []
    for axis in range(-rank, 0):
        sizes = [
            port.shape[axis]
            for port in ports
            if port.rank >= -axis and (port.shape[axis] != 1 or (stretch == "none" and port.has_batch))
        ]
        for size in sizes[1:]:
            rules.equal(sizes[0], size, f"{sides} differ on axis {rank + axis}: {{0}} and {{1}}")
        result.append(next((size for size in sizes if size != 1), 1))
    return tuple(result)


class AxisRole(NamedTuple):
    """An axis of a weight that is made of `parts` equal blocks, such as `heads * head_dim`.

    The blocks are independent, and the layer adds up their results. So they can be reordered in all of a
    layer's weights at once, or be dealt out among devices.
    """

    axis: int
    role: Literal["heads", "kv_heads", "hidden"]
    parts: Dim


#: By state-dict key. A weight that is not listed serves all the blocks.
Roles: TypeAlias = dict[str, AxisRole]


def linear_roles(name: str, outputs: AxisRole, bias: bool) -> Roles:
    """The roles of the weights from `linear_weights`, if its outputs have this one."""
    return dict.fromkeys([f"{name}.weight", f"{name}.bias"] if bias else [f"{name}.weight"], outputs)
