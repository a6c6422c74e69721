"""Attention over any leading axes: they are folded into one batch, and parted again afterwards."""

from typing import TypeVar

from netdsl.operators.lowering import Lowering, Port, method
from netdsl.operators.positions import Keys
from netdsl.operators.rules import Advice, Rules
from netdsl.operators.stepping import called_with, given_cache, mentions
from netdsl.shapes.dims import Dim, Shape, product, show_shape

from ._base import BuiltIn, TokenArgs


class MaskArgs(TokenArgs):
    mask: Port | None
    score_bias: Port | None
    position_ids: Port | None = None
    #: The axes before the sequence or the heads, and their product, which is the module's batch.
    leading: Shape
    rows: Dim
    #: The masks that are given, as the module sees them.
    folded: dict[str, Port]
    #: For each mask that is not as the module takes it: its leading axes, which may be 1, and its others.
    unfolded: dict[str, tuple[Shape, Shape]]


def solve_masks(a: MaskArgs, rules: Rules, leading: Shape, heads: Dim, keys: Dim) -> None:
    a.leading, a.rows, a.folded, a.unfolded = leading, product(leading), {}, {}
    queries, by_head = ("the number of queries is", a.T), ("the number of heads is", heads)
    if a.mask is not None:
        a.folded["mask"] = _fit_scores(a, rules, "mask", a.mask, [[], [queries]], keys)
    if a.score_bias is not None:
        a.folded["score_bias"] = _fit_scores(
            a, rules, "score_bias", a.score_bias, [[by_head, queries], [queries]], keys
        )
    if a.position_ids is not None:
        a.folded["position_ids"] = _fit_scores(a, rules, "position_ids", a.position_ids, [[]], keys)


def _fit_scores(
    a: MaskArgs, rules: Rules, name: str, port: Port, forms: list[list[tuple[str, Dim]]], keys: Dim
) -> Port:
    """`forms` has what may stand between the leading axes and the keys."""
    count = len(a.leading)
    if port.has_batch:
        rules.rank(port, *[count + len(form) + 1 for form in forms])
        form = next(form for form in forms if count + len(form) + 1 == port.rank)
    else:
        form = max(forms, key=len)
        rules.rank(port, *range(count + len(form) + 1, 0, -1))
    axes = [("the batch is" if count == 1 else "the input has", size) for size in a.leading] + form
    missing = len(axes) + 1 - port.rank
    shape = (1,) * missing + port.shape
    for axis, (what, size) in enumerate(axes):
        if shape[axis] != 1:  # A literal 1 stretches.
            rules.equal(shape[axis], size, f"axis {axis - missing} of `{name}` is {{0}}, but {what} {{1}}")
    rules.equal(shape[-1], keys, f"the last axis of `{name}` is {{0}}, but the number of keys is {{1}}")
    if count == 1 and not missing:
        return port
    a.unfolded[name] = shape[:count], shape[count:]
    return port._replace(shape=(1 if product(shape[:count]) == 1 else a.rows, *shape[count:]))


Masked = TypeVar("Masked", bound=MaskArgs)


def with_leading_axes(ports: str, x: Port) -> str:
    """The pattern for this input, where `ports` has `[B, T, D]`."""
    return ports if x.rank == 3 or (x.has_batch and x.rank < 3) else ports.replace("[B, ", "[..., ")


class Attending(BuiltIn[Masked]):
    """Its subclasses describe the layer for one leading axis, and call `solve_masks`."""

    features = -1

    def module(self, a: Masked) -> Lowering:
        raise NotImplementedError

    def is_causal(self, a: Masked, time: Dim) -> bool | Advice:
        raise NotImplementedError

    def derived_inputs(self, a: Masked) -> dict[str, Lowering]:
        """What the module is called with besides the layer's tensors."""
        return {}

    def pattern(self, a: Masked) -> str:
        return with_leading_axes(self.ports, a.x) if self.is_built_in else self.ports

    def torch(self, a: Masked) -> Lowering:
        derived = self.derived_inputs(a)
        if len(a.leading) == 1 and not (a.unfolded or derived):
            return self.module(a)
        given = [(port, tensor) for port in self.declared.inputs if (tensor := getattr(a, port.name))]
        required = [self._folded(a, port.name, tensor) for port, tensor in given if not port.optional]
        optional = {port.name: self._folded(a, port.name, tensor) for port, tensor in given if port.optional}
        result = called_with(self.module(a), *required, **optional, **derived)
        if len(a.leading) == 1:
            return result
        return method(result, "unflatten", 0, a.leading) if a.leading else method(result, "squeeze", 0)

    def _folded(self, a: Masked, name: str, tensor: Port) -> Lowering | Port:
        if name in a.unfolded:
            own, rest = a.unfolded[name]
            stretches = own != a.leading and product(own) != 1
            whole = method(tensor, "expand", *a.leading, *rest) if stretches else tensor
            return method(whole, "reshape", *a.folded[name].shape)
        if len(a.leading) == 1:
            return tensor
        return (
            method(tensor, "flatten", 0, len(a.leading) - 1) if a.leading else method(tensor, "unsqueeze", 0)
        )

    def keys_read(self, a: Masked, source: Port, causal: bool, packs: bool) -> Keys | None:
        """The trait `reads`, for a layer whose keys and values come from `source`."""
        if not self.is_built_in or len(a.leading) != 1 or not (a.x.has_batch and source.has_batch):
            return None
        is_by_key = a.mask is not None and "mask" not in a.unfolded and a.mask.shape == source.shape[:2]
        mask = a.mask.slot if a.mask and is_by_key and a.mask.has_batch else None
        return Keys(source.slot, mask, causal, packs and not (a.unfolded or self.derived_inputs(a)))

    def causal(self, a: Masked, time: Dim) -> bool | Advice:
        if mentions(a.leading, time):
            # Each position is a batch of its own, if attention runs along another axis.
            ports = [getattr(a, port.name) for port in self.declared.inputs if not port.optional]
            return not mentions([port.shape[len(a.leading) :] for port in ports], time)
        if len(a.leading) != 1:
            return Advice(f"give it one axis before the sequence, not {show_shape(a.leading)}")
        if a.unfolded:
            return Advice(f"give `{next(iter(a.unfolded))}` a batch axis")
        if self.derived_inputs(a):
            return Advice("remove `spatial_shape`: a grid does not grow by one token at a time")
        return self.is_causal(a, time)

    def cached(self, a: Masked, time: Dim) -> Lowering | None:
        return None if mentions(a.leading, time) else given_cache(self.module(a))
