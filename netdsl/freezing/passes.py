"""The passes of `freeze`, in the order in which they run. Each leaves the results as they were."""

import operator
from copy import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from netdsl.freezing.convolution import FusedConv, FusedDeconv
from netdsl.freezing.linear import SideBySide
from netdsl.freezing.pointwise import NO_ACTIVATION, Activation, activate_, add_, contiguous, mul_
from netdsl.freezing.quantizing import Int8Linear
from netdsl.freezing.stages import join_convolutions
from netdsl.freezing.tracing import Program, kind_of

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_AFFINE = (FusedConv, FusedDeconv, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_IN_PLACE = {operator.add: add_, operator.mul: mul_}
_ACTIVATIONS: dict[object, Activation] = {
    torch.relu: Activation("relu"),
    F.relu: Activation("relu"),
    torch.tanh: Activation("tanh"),
    torch.sigmoid: Activation("sigmoid"),
    F.silu: Activation("swish"),
    F.hardswish: Activation("hardswish"),
    F.relu6: Activation("hardtanh", (0.0, 6.0)),
}


def drop_identities(program: Program) -> None:
    for node in list(program.graph.nodes):
        is_dropout = node.target is F.dropout and node.kwargs.get("training") is False
        if is_dropout or program.module(node, nn.Dropout, nn.Identity):
            program.replace(node, node.args[0])


def use_fused_convolutions(program: Program) -> None:
    for node in list(program.modules):
        for kind, fused in ((nn.Conv2d, FusedConv), (nn.ConvTranspose2d, FusedDeconv)):
            if conv := program.module(node, kind):
                program.modules[node] = fused.of(conv) or conv


def fold_scales(program: Program) -> None:
    """A batch norm or a constant factor after a linear layer or a convolution becomes part of its weights."""
    for node in list(program.graph.nodes):
        source: Any = node.args[0] if node.args else None
        layer = program.module(source, *_AFFINE)
        if layer and len(source.users) == 1 and (change := _scale_and_shift(program, node, layer)):
            # The layer may be shared or tied, so this call gets a copy with weights of its own.
            program.modules[source] = _scaled(layer, *change)
            program.replace(node, source)


def _scale_and_shift(program: Program, node: fx.Node, layer: Any) -> tuple[Any, Any] | None:
    is_linear = isinstance(layer, nn.Linear)
    if norm := program.module(node, *_NORMS):
        if norm.running_var is None or (is_linear and program.ranks.get(str(node.target)) != 2):
            return None
        scale = (norm.running_var.double() + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
        return scale, (0 if norm.bias is None else norm.bias) - norm.running_mean * scale
    factor = program.constant(node.args[1]) if node.target is operator.mul else None
    if isinstance(factor, Tensor):
        return (factor, None) if is_linear and factor.shape == layer.weight.shape[:1] else None
    return (
        None
        if factor is None
        else (layer.weight.new_full(layer.weight.shape[:1], factor, dtype=torch.float64), None)
    )


def _scaled(layer: Any, scale: Tensor, shift: Tensor | None) -> nn.Module:
    # A transposed convolution has each channel several times.
    dtype, copies = layer.weight.dtype, len(layer.weight) // len(scale)
    scale, shift = scale.repeat(copies), None if shift is None else shift.repeat(copies)
    wide = torch.promote_types(dtype, torch.float32)
    weight = layer.weight * scale.to(wide).view(-1, *[1] * (layer.weight.ndim - 1))
    bias = shift if layer.bias is None else layer.bias * scale + (0 if shift is None else shift)
    folded: nn.Module = copy(layer)
    folded._parameters, folded._buffers = (
        {},
        {"weight": weight.to(dtype), "bias": bias if bias is None else bias.to(dtype)},
    )
    return folded


def merge_projections(program: Program) -> None:
    """Linear layers that read the same tensor become one product."""
    for source in list(program.graph.nodes):
        readers = [user for user in source.users if user.args == (source,)]
        calls = sorted(user for user in readers if program.module(user, nn.Linear, Int8Linear))
        layers = [program.modules[call] for call in calls]
        if len(calls) < 2 or not hasattr(layers[0], "together") or len(set(map(kind_of, layers))) > 1:
            continue
        # The later ones now run sooner, which would show if the user's code changed their input in between.
        if any(map(program.is_foreign, source.users)):
            continue
        with program.graph.inserting_before(calls[0]):
            merged = program.call(SideBySide(layers), source)
            parts = [program.graph.call_function(operator.getitem, (merged, at)) for at in range(len(calls))]
        for call, part in zip(calls, parts, strict=True):
            program.replace(call, part)


def fuse(program: Program) -> None:
    """A sum and then an activation that only read a convolution's result run inside its kernel."""
    for node in list(program.graph.nodes):
        if _is_arithmetic(node) and node.target is operator.add:
            # The later one, as the residual must be ready before the convolution runs.
            early, late = sorted(node.args)
            conv = program.module(late, FusedConv)
            is_bare = conv and len(late.args) == 1 and conv.activation is NO_ACTIVATION
            if is_bare and len(late.users) == 1 and early is not late:
                late.args = (*late.args, early)
                program.replace(node, late)
                conv.owns_residual = _is_spent(program, early, late) and late.args[0] is not early
        elif activation := _activation_of(node):
            layer = program.module(node.args[0], FusedConv, FusedDeconv)
            if layer and layer.activation is NO_ACTIVATION and len(node.args[0].users) == 1:
                layer.activation = activation
                program.replace(node, node.args[0])


def work_in_place(program: Program) -> None:
    for node in list(program.graph.nodes):
        if (activation := _activation_of(node)) and _is_spent(program, node.args[0], node):
            node.target, node.args, node.kwargs = activate_, (node.args[0], *activation), {}
        elif _is_arithmetic(node) and node.args[0] is not node.args[1]:
            for target, other in (node.args[::-1], node.args):
                if _is_spent(program, target, node):
                    node.target, node.args = _IN_PLACE[node.target], (target, other)
                    break


def restore_layout(program: Program) -> None:
    """The caller and the user's own layers get contiguous tensors, whatever their layout was inside."""
    for node in list(program.graph.nodes):
        if node.op == "output" or program.is_foreign(node):
            with program.graph.inserting_before(node):
                for given in node.all_input_nodes:
                    node.replace_input_with(given, program.graph.call_function(contiguous, (given,)))


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether it is the sum or the product of two tensors."""
    return node.target in _IN_PLACE and all(
        isinstance(arg, fx.Node) and not _is_size(arg) for arg in node.args
    )


def _is_size(node: fx.Node) -> bool:
    """Whether it is a number worked out from shapes."""
    if node.target is getattr:
        return True
    is_arithmetic = getattr(node.target, "__module__", "") == "_operator"
    return is_arithmetic and all(map(_is_size, node.all_input_nodes))


def _activation_of(node: fx.Node) -> Activation | None:
    if node.op != "call_function":
        return None
    if node.target is F.gelu:
        return Activation("gelu", (), str(node.kwargs.get("approximate", "none")))
    if node.target is F.leaky_relu:
        slope: Any = node.kwargs["negative_slope"]
        return Activation("leaky_relu", (slope,))
    return _ACTIVATIONS.get(node.target)


def _is_fresh(program: Program, node: fx.Node) -> bool:
    """Whether its result is new memory, which is no view of anything that is still needed."""
    layers = (*_AFFINE, *_NORMS, Int8Linear, nn.LayerNorm, nn.GroupNorm, nn.MaxPool2d, nn.ConvTranspose2d)
    return bool(
        program.module(node, *layers)
        or _activation_of(node)
        or _is_arithmetic(node)
        or node.target in (activate_, add_, mul_)
    )


def _is_spent(program: Program, node: Any, reader: fx.Node) -> bool:
    """Whether `reader` may overwrite it: all its other readers have run, and kept no view of it."""
    others = (user for user in node.users if user is not reader)
    return _is_fresh(program, node) and all(user < reader and _is_fresh(program, user) for user in others)


def run(program: Program) -> None:
    for edit in (
        drop_identities,
        use_fused_convolutions,
        fold_scales,
        merge_projections,
        fuse,
        work_in_place,
        join_convolutions,
        restore_layout,
    ):
        edit(program)
