"""The roles of axes.

- The batch is axis 0 of every tensor. An operator may not move, cut, extend or reduce it, so that examples
  stay apart. Only joining whole batches and parting them again is allowed, by `rules.axis(..., batch=True)`.
- The features are on the axis `Port.features`, which follows them from layer to layer.
- An axis of a weight may run over heads or over hidden features; see `AxisRole`.
"""

from collections.abc import Container
from typing import Literal, NamedTuple, TypeAlias

from netdsl.operators.lowering import Port
from netdsl.operators.rules import Advice, Rules
from netdsl.shapes.dims import Dim, Shape

BATCH = 0


def input_features(rank: int) -> int | None:
    """An input of rank 4 is taken for an image, with its channels after the batch."""
    return BATCH + 1 if rank == 4 else None


def batch_of(port: Port) -> Shape:
    """The start of the shape, which every result starts with too."""
    return port.shape[: BATCH + 1]


def example_of(port: Port) -> Shape:
    """The shape of one example."""
    return port.shape[BATCH + 1 :]


def example_axes(port: Port) -> range:
    """The axes that an operator is free to change."""
    return range(BATCH + 1, port.rank)


def keep_batch(
    rules: Rules,
    changed: Container[int],
    message: str,
    *,
    code: str = "E_CONSTRAINT",
    argument: str | None = None,
    advice: Advice | str | None = None,
) -> None:
    """Refuses a layer if the batch is among the axes that it would move, cut, extend or reduce."""
    if BATCH in changed:
        rules.refuse(message, code=code, argument=argument, advice=advice)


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
