"""Compares the program with the original, on weights and sizes that hide nothing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from math import sqrt

import torch
from torch import Tensor, nn

from netdsl.importer.copies import copied
from netdsl.importer.example import Example, Shapes, tensors_of
from netdsl.importer.other_sizes import nearest_sizes
from netdsl.importer.side_effects import random_state_kept
from netdsl.importer.trace import Trace
from netdsl.network import Network
from netdsl.shapes.dims import show_shape

#: Of a result's largest value. Rounding in float32 is a hundred times less in most networks.
_TOLERANCE = 2e-4
_HUGE = 1e8
#: Smaller weights would hide a branch, as layer scales and zero-initialised gains do.
_FAINT = 1e-3
#: Random weights are made for a module without any, up to this many.
MOST_RANDOM_WEIGHTS = 200_000_000


class Differs(Exception):
    """The program does not compute what the original does."""


def _lively(weight: Tensor) -> Tensor:
    if weight.is_meta:
        return torch.randn(weight.shape, dtype=weight.dtype) / sqrt(
            weight[0].numel() if weight.ndim > 1 else 4
        )
    low, high = weight.aminmax()
    if low == high or max(-low, high) < _FAINT:
        return weight + 0.2 * torch.randn_like(weight)
    # A part that starts at zero would hide a fault as well.
    return (
        weight if weight.all() else torch.where(weight == 0, weight.std() * torch.randn_like(weight), weight)
    )


def _with_lively_weights(module: nn.Module, example: Example) -> nn.Module:
    twin = copied(
        module, lambda tensor: torch.ones_like(tensor, device="cpu") if tensor.is_meta else tensor.clone()
    )
    for new, old in zip(twin.parameters(), module.parameters(), strict=True):
        if old.is_floating_point() and old.numel():
            new.data = _lively(old.detach() if old.is_meta else new.data)
    # Statistics of real activations keep a deep network's values in range.
    twin.eval()
    norms = [part for part in twin.modules() if isinstance(part, nn.modules.batchnorm._BatchNorm)]
    modes = [norm.training for norm in norms]
    for norm in norms:
        norm.training, norm.momentum = True, 1.0
    with suppress(ValueError):  # torch refuses to take the variance of one value.
        _ = norms and example.call(twin, _fresh(example))
    for norm, mode in zip(norms, modes, strict=True):
        norm.training = mode
        if norm.running_var is not None:
            norm.running_var += 0.1 * norm.running_var.mean() + _FAINT
    return twin


def _fresh(example: Example) -> dict[str, Tensor]:
    """The original may change its inputs."""
    return {name: tensor.clone() for name, tensor in example.tensors.items()}


def other_examples(network: Network, example: Example, shapes: Shapes) -> Iterator[Example]:
    """Larger, odd, and as small as the program allows."""
    own = example.sizes(shapes)
    batches = {getattr(shape[0], "lone_symbol", None) for shape in shapes.values() if shape}
    wishes = [
        {
            name: 3 if name in batches and size != 3 else size + max(size // 4, 2) + at
            for at, (name, size) in enumerate(own.items())
        },
        {
            name: 1 if name in batches else max(size - 2 * at, 3) - 2 | 1
            for at, (name, size) in enumerate(own.items())
        },
        {name: 2 if name in batches else 1 for name in own},
    ]
    found = [nearest_sizes(wanted, network.graph.requirements) or own for wanted in wishes]
    for at, sizes in enumerate(found):
        if sizes not in found[:at] or at == 1:
            resized = example.resized(shapes, sizes)
            yield resized._replace(tensors=_with_padding(resized.tensors)) if at == 0 else resized


def _with_padding(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A mask that is the same throughout would not show how it is used, so its first row gets another end."""
    padded = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in padded.values():
        if (
            tensor.ndim > 1
            and tensor.shape[-1] > 2
            and len(values := torch.unique(tensor)) == 1
            and values.item() in (0, 1)
        ):
            tensor[0, ..., -2:] = not values.item()
    return padded


@contextmanager
def _as_in_training() -> Iterator[None]:
    """torch's fast path for inference gives zeros at padding, which its own ordinary path does not."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


def has_too_many_weights(module: nn.Module) -> bool:
    return sum(weight.numel() for weight in module.parameters() if weight.is_meta) > MOST_RANDOM_WEIGHTS


def compare(network: Network, trace: Trace, module: nn.Module, example: Example, shapes: Shapes) -> None:
    """Raises `Differs`."""
    with _as_in_training():
        examples = list(other_examples(network, example, shapes))
        twin = _with_lively_weights(module, examples[0])
        device = next((weight.device for weight in twin.parameters()), None)
        # Copies, or what the original does to a block would hide that the program does not.
        modules = {name: copied(twin.get_submodule(block.path)) for name, block in trace.externs.items()}
        model = network.build(weights=twin, modules=modules, device=device).eval()
        for each in (*examples, example):
            if problem := _difference(model, twin, each):
                # Rounding can grow through a deep network, but not from float64.
                wide = each._replace(
                    tensors={k: x.double() if x.is_floating_point() else x for k, x in each.tensors.items()}
                )
                if not problem.startswith("differs") or _difference(
                    copied(model, _widened), copied(twin, _widened), wide
                ):
                    sizes = ", ".join(f"`{name}` {show_shape(x.shape)}" for name, x in each.tensors.items())
                    raise Differs(f"for {sizes}, the program {problem}")


def _widened(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _difference(model: nn.Module, original: nn.Module, example: Example) -> str | None:
    try:
        # Both draw the same noise.
        with random_state_kept():
            theirs = tensors_of(example.call(original, _fresh(example)))
    except Exception as error:
        theirs, failure = None, error
    try:
        ours = tensors_of(model(*_fresh(example).values()))
    except (IndexError, RuntimeError, ValueError) as error:
        # Random ids may be out of range for both.
        return None if theirs is None else f"raises an error that the original does not: {error}"
    if theirs is None:
        return f"runs, but the original raises {type(failure).__name__}: {failure}"
    for at, (mine, other) in enumerate(zip(ours, theirs, strict=False)):
        if (mine.shape, mine.dtype) != (other.shape, other.dtype):
            found, wanted = (f"{x.dtype}{show_shape(x.shape)}" for x in (mine, other))
            return f"gives {found} in place of {wanted}"
        if largest := _largest_error(mine, other):
            return f"differs by {largest:.3g} in result {at}"
    return None if len(ours) == len(theirs) else f"gives {len(ours)} results in place of {len(theirs)}"


def _largest_error(mine: Tensor, other: Tensor) -> float | None:
    """None if it is rounding. Where the original is NaN, as for a query with no key, anything will do."""
    is_exact, known = not other.is_floating_point(), ~other.isnan()
    mine, other = mine[known].double(), other[known].double()
    # The huge numbers of an additive mask must not set the scale.
    ordinary = other[other.abs() < _HUGE].abs()
    allowed = 0 if is_exact or not ordinary.numel() else _TOLERANCE * ordinary.max().item() + 1e-12
    is_close = torch.isclose(mine, other, rtol=0 if is_exact else 1e-6, atol=allowed)
    return None if is_close.all() else (mine - other)[~is_close].abs().max().item()
