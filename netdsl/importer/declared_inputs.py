"""Makes an example from shapes such as `B,3,H,W`, by finding sizes that the module takes."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import prod

import torch
from torch import nn

from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source
from netdsl.diagnostics.wording import listing
from netdsl.evaluator.check import check
from netdsl.evaluator.declarations import shape_option
from netdsl.evaluator.options import Options
from netdsl.importer.capture import ModuleFailed, Plan, settle
from netdsl.importer.copies import in_mode
from netdsl.importer.example import Example, Shapes
from netdsl.importer.origins import BadSource
from netdsl.importer.recording import Unsupported
from netdsl.importer.running import Runner
from netdsl.importer.sizes import Decision
from netdsl.ir.nodes import TensorType
from netdsl.operators.registry import Registry
from netdsl.shapes.dims import evaluate, symbols_of

_USUAL_SIZES = (224, 32, 64, 28, 256, 128, 96, 512, 1024)
_LARGEST_SIZE = 65536
_LARGEST_SIDE = 512
_MOST_TRIALS = 12
_MOST_ELEMENTS = 2**28


def _types(declarations: Sequence[str]) -> list[TensorType]:
    shapes = [f"x{at}: {text.rpartition(':')[2]}" for at, text in enumerate(declarations)]
    program = "".join(f"unused(x{at})\n" for at in range(1, len(shapes))) + "out = x0 == x0"
    outcome = check(Source(program), Options(Registry(), shapes), advise=False)
    if not outcome.ok:
        raise CheckError([each for each in outcome.diagnostics if each.severity == "error"])
    return [value.type for value in outcome.graph.inputs.values()]


def _tensor(type: TensorType, sizes: Mapping[str, int]) -> torch.Tensor:
    """Zeros and ones are in range for any table, and do for a mask too."""
    shape, dtype = [max(evaluate(size, sizes), 1) for size in type.shape], getattr(torch, type.dtype)
    if prod(shape) > _MOST_ELEMENTS:
        raise BadSource(f"an input of shape {shape} is too large to try; give letters for its free sizes")
    noise = torch.randn(shape)
    return noise.to(dtype) if dtype.is_floating_point else (noise > -0.5).to(dtype)


def _example(module: nn.Module, names: Sequence[str | None], tensors: Sequence[torch.Tensor]) -> Example:
    parameters = inspect.signature(module.forward).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    is_named = [name in parameters or (name is not None and takes_any) for name in names]
    args = [tensor for tensor, named in zip(tensors, is_named, strict=True) if not named]
    kwargs = {
        str(name): tensor for name, tensor, named in zip(names, tensors, is_named, strict=True) if named
    }
    try:
        return Example.of(module, args, kwargs)
    except TypeError as error:
        raise BadSource(f"{error}; {shapes_advice(module)}") from None


def shapes_advice(module: nn.Module) -> str:
    parameters = inspect.signature(module.forward).parameters.values()
    needed = [
        each.name for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD
    ]
    takes = listing([f"`{name}`" for name in needed]) or "optional arguments"
    return f"`forward` takes {takes}: give each an --input-shape, such as B,3,H,W or 'ids: int64[B, T]'"


def declared_example(module: nn.Module, declarations: Sequence[str]) -> tuple[Example, Shapes]:
    """If no sizes will do, it gives some on which the import will report the failure."""
    names = [(declared := shape_option("input", text).name) and declared.name for text in declarations]
    types, module = _types(declarations), in_mode(module, training=False)
    sizes = _first_sizes(types)
    batches = {str(type.shape[0]) for type in types if type.shape}
    unmet: list[Decision] = []
    tried: list[tuple[Example, Shapes]] = []
    spare = iter(_USUAL_SIZES[1:])
    while len(tried) < _MOST_TRIALS:
        tensors = [_tensor(type, sizes) for type in types]
        example = _example(module, names, tensors)
        by_tensor = {tensor.data_ptr(): type.shape for tensor, type in zip(tensors, types, strict=True)}
        tried.append(
            (example, {name: by_tensor[tensor.data_ptr()] for name, tensor in example.tensors.items()})
        )
        try:
            settle(module, example, Plan(tried[-1][1], Runner(), has_own_names=True))
        except ModuleFailed as failure:
            free = [name for name in sizes if name not in batches]
            if failure.unmet:
                unmet.append(failure.unmet)
                found = _meeting(sizes, unmet, batches)
            else:
                # The module may have failed on a size that it had already taken for a plain int.
                is_fixed = any(not restart.is_by_layer and restart.axes for restart in failure.plan.restarts)
                size = next(spare, None) if free and (is_fixed or not failure.crash) else None
                found = {**sizes, **dict.fromkeys(free, size)} if size else None
            if not found:
                break
            sizes = found
            continue
        except Unsupported:
            pass
        return tried[-1]
    return tried[len(unmet) - 1 if 0 < len(unmet) <= len(tried) else 0]


def _first_sizes(types: Sequence[TensorType]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for type in types:
        for axis, size in enumerate(type.shape):
            side = 224 if len(type.shape) == 4 else 32
            usual = 2 if axis == 0 else side if len(type.shape) > 3 else 16 + 4 * len(sizes)
            for name in symbols_of(size):
                sizes.setdefault(name, usual)
    return sizes


def _meeting(
    sizes: Mapping[str, int], conditions: Sequence[Decision], batches: set[str]
) -> dict[str, int] | None:
    """Sizes that meet them all, where only the dimensions of the latest condition change."""
    named = sorted(symbols_of(conditions[-1].formula))
    named = [name for name in named if name not in batches] or named
    changed = ({**sizes, **change} for change in _changes(named))
    return next((new for new in changed if all(each.holds_at(new) for each in conditions[::-1])), None)


def _changes(names: list[str]) -> Iterator[dict[str, int]]:
    """One size for all. Then each dimension alone. Then two sides: round ones first, and the squarest."""
    sizes = [*_USUAL_SIZES, *range(2, _LARGEST_SIZE)]
    yield from (dict.fromkeys(names, size) for size in sizes)
    for name in names[::-1] if len(names) > 1 else ():
        yield from ({name: size} for size in sizes)
    for step in (4, 1) if len(names) == 2 else ():
        for excess, side in product(range(step, _LARGEST_SIDE, step), repeat=2):
            yield dict(zip(names, (side, side + excess), strict=True))
