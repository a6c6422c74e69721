"""The passes of `freeze`, in the order in which they run. Each leaves the results as they were."""

import operator
from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from netdsl.runtime.freezing import in_place
from netdsl.runtime.freezing.int8 import Int8Linear
from netdsl.runtime.freezing.layers import ChannelsLastConv, MergedLinear, contiguous
from netdsl.runtime.freezing.tracing import Program

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_AFFINE = (ChannelsLastConv, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# Merging copies the weights. It saves calls, which no longer matter beside a product with more than these.
_MOST_MERGED_WEIGHTS = 2**20


def drop_identities(program: Program) -> None:
    for node in list(program.graph.nodes):
        is_dropout = node.target is F.dropout and node.kwargs.get("training") is False
        if is_dropout or program.module(node, nn.Dropout, nn.Identity):
            program.replace(node, node.args[0])


def put_channels_last(program: Program) -> None:
    for node in list(program.modules):
        conv = program.module(node, nn.Conv2d)
        if conv and conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
            program.modules[node] = ChannelsLastConv(conv)


def fold_scales(program: Program) -> None:
    """A batch norm or a constant factor after a linear layer or a convolution becomes part of its weights."""
    for node in list(program.graph.nodes):
        source: Any = node.args[0] if node.args else None
        layer = program.module(source, *_AFFINE)
        change = layer and len(source.users) == 1 and _scale_and_shift(program, node, layer)
        if change and (folded := _scaled(layer, *change)):
            program.modules[source] = folded
            program.replace(node, source)


def _scale_and_shift(program: Program, node: fx.Node, layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """In at least float32, which is the most that every device has."""
    is_linear, wide = isinstance(layer, nn.Linear), torch.promote_types(layer.weight.dtype, torch.float32)
    if norm := program.module(node, *_NORMS):
        if norm.running_var is None or (is_linear and program.ranks.get(str(node.target)) != 2):
            return None
        scale = (norm.running_var.to(wide) + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        return scale, (0 if norm.bias is None else norm.bias) - norm.running_mean * scale
    factor = program.constant(node.args[1]) if node.target is operator.mul else None
    if factor is None:
        return None
    if not isinstance(factor, Tensor):
        return layer.weight.new_ones(len(layer.weight), dtype=wide) * factor, None
    is_per_output = (
        is_linear and factor.shape == layer.weight.shape[:1] and factor.dtype == layer.weight.dtype
    )
    return (factor.to(wide), None) if is_per_output else None


def _scaled(layer: Any, scale: Tensor, shift: Tensor | None) -> nn.Module | None:
    """A copy with weights of its own, as the layer may be shared or tied. None if they would overflow."""
    dtype = layer.weight.dtype
    weight = (layer.weight * scale.view(-1, *[1] * (layer.weight.ndim - 1))).to(dtype)
    bias = shift if layer.bias is None else layer.bias * scale + (0 if shift is None else shift)
    bias = None if bias is None else bias.to(dtype)
    if not all(tensor.isfinite().all() for tensor in (weight, bias) if tensor is not None):
        return None
    folded: nn.Module = copy(layer)
    vars(folded).update(_parameters={}, weight=weight, bias=bias)
    return folded


def merge_projections(program: Program) -> None:
    """Linear layers that read the same tensor become one product."""
    for source in list(program.graph.nodes):
        readers = [user for user in source.users if user.args == (source,)]
        calls = sorted(user for user in readers if program.module(user, nn.Linear))
        # The later ones now run sooner, which would show if the user's code changed their input in between.
        if len(calls) < 2 or _has_foreign_call(program, calls[0], calls[-1]):
            continue
        if layer := _merged([program.modules[call] for call in calls]):
            with program.graph.inserting_before(calls[0]):
                merged = program.call(layer, source)
                parts = [
                    program.graph.call_function(operator.getitem, (merged, at)) for at in range(len(calls))
                ]
            for call, part in zip(calls, parts, strict=True):
                program.replace(call, part)


def _has_foreign_call(program: Program, node: fx.Node, end: fx.Node) -> bool:
    while node is not end and not program.is_foreign(node):
        node = node.next
    return node is not end


def _merged(layers: list[Any]) -> nn.Module | None:
    weights = [layer.weight for layer in layers]
    are_alike = len({(type(weight), weight.dtype, weight.device) for weight in weights}) == 1
    are_few = sum(weight.numel() for weight in weights) <= _MOST_MERGED_WEIGHTS
    return MergedLinear(layers) if are_alike and are_few else None


def work_in_place(program: Program) -> None:
    for node in program.graph.nodes:
        if _is_activation(node) and _may_overwrite(program, node.args[0], node):
            if node.target in in_place.FLAGGED_ACTIVATIONS:
                node.update_kwarg("inplace", True)
            else:
                node.target = in_place.ACTIVATIONS[node.target]
        elif _is_arithmetic(node) and node.args[0] is not node.args[1]:
            for target, other in (node.args[::-1], node.args):
                if _may_overwrite(program, target, node):
                    node.target, node.args = in_place.ARITHMETIC[node.target], (target, other)
                    break


def restore_layout(program: Program) -> None:
    """The caller and the user's own layers get contiguous tensors, whatever their layout was inside."""
    for node in list(program.graph.nodes):
        if node.op == "output" or program.is_foreign(node):
            with program.graph.inserting_before(node):
                for given in node.all_input_nodes:
                    copied = program.graph.call_function(contiguous, (given,))
                    # The user's code may overwrite its input, and later readers must see that.
                    for user in [user for user in given.users if user > copied]:
                        user.replace_input_with(given, copied)


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether it is the sum or the product of two tensors."""
    return node.target in in_place.ARITHMETIC and all(
        isinstance(arg, fx.Node) and not _is_size(arg) for arg in node.args
    )


def _is_size(node: fx.Node) -> bool:
    """Whether it is a number worked out from shapes."""
    if node.target is getattr:
        return True
    is_arithmetic = getattr(node.target, "__module__", "") == "_operator"
    return is_arithmetic and all(map(_is_size, node.all_input_nodes))


def _is_activation(node: fx.Node) -> bool:
    return node.target in in_place.ACTIVATIONS or node.target in in_place.FLAGGED_ACTIVATIONS


def _is_fresh(program: Program, node: fx.Node) -> bool:
    """Whether its result is new memory, which is no view of anything that is still needed."""
    layers = (*_AFFINE, *_NORMS, Int8Linear, nn.LayerNorm, nn.GroupNorm, nn.MaxPool2d, nn.ConvTranspose2d)
    return bool(
        program.module(node, *layers)
        or _is_activation(node)
        or _is_arithmetic(node)
        or node.target in (*in_place.ACTIVATIONS.values(), *in_place.ARITHMETIC.values())
    )


def _may_overwrite(program: Program, node: Any, reader: fx.Node) -> bool:
    """Whether all its readers but `reader` have run, and kept no view of it."""
    others = (user for user in node.users if user is not reader)
    return _is_fresh(program, node) and all(user < reader and _is_fresh(program, user) for user in others)


def run(program: Program) -> None:
    for edit in (
        drop_identities,
        put_channels_last,
        fold_scales,
        merge_projections,
        work_in_place,
        restore_layout,
    ):
        edit(program)
