"""Follows an autograd function whose backward pass is the one that autograd would derive."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx

from netdsl.importer.arguments import mapped, plain, tensors_in
from netdsl.importer.recording import Recorder

_LARGE = 1e4


def follow(recorder: Recorder, function: type[Function], apply: Any, args: Sequence[Any]) -> Any:
    """`apply` is torch's own."""
    with recorder.paused():
        is_derived = _has_derived_gradient(function, apply, mapped(plain, args))
    if not is_derived:
        recorder.refuse("it has an autograd function with a backward pass of its own")
    return _forward(function, args)


def _forward(function: type[Function], args: Sequence[Any]) -> Any:
    if function.setup_context is not Function.setup_context:
        return function.forward(*args)
    context: Any = FunctionCtx()
    context.needs_input_grad = (True,) * len(args)
    return function.forward(context, *args)


def _has_derived_gradient(function: type[Function], apply: Any, args: Sequence[Any]) -> bool:
    def fresh(item: Any) -> Any:
        is_float = isinstance(item, torch.Tensor) and item.is_floating_point()
        return torch.randn_like(item, device="cpu").requires_grad_() if is_float else item

    args = mapped(fresh, args)
    leaves = [x for x in tensors_in(args) if x.requires_grad]
    try:
        with torch.enable_grad():
            results = [list(tensors_in(each)) for each in (apply(*args), _forward(function, args))]
            # Large, so that a backward pass which clips them shows.
            incoming = [_LARGE * torch.randn_like(x) for x in results[0]]
            own, derived = (
                torch.autograd.grad(each, leaves, incoming, materialize_grads=True) for each in results
            )
    except Exception:  # Its forward pass is then not one that autograd can follow.
        return False
    return all(torch.allclose(a, b, rtol=1e-3, atol=1e-4 * _LARGE) for a, b in zip(own, derived, strict=True))
