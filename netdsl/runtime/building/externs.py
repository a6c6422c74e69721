"""The modules that a caller supplies for a network's `extern` blocks.

A model is built and filled with placeholders and takes the modules last, so nothing resets or moves them.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import TypeAlias

import torch
from torch import Tensor, nn

from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.headers import CheckpointError
from netdsl.codegen.support import describe_layers
from netdsl.diagnostics.diagnostic import Diagnostic, Fix
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.wording import listing
from netdsl.ir.graph import Graph
from netdsl.ir.nodes import OpCall, TensorType
from netdsl.ir.walking import walk
from netdsl.operators.extern import Extern
from netdsl.runtime.weights.reading import Checkpoint, dtype_name
from netdsl.shapes.dims import evaluate
from netdsl.shapes.sampling import sample_sizes

Modules: TypeAlias = Mapping[str, nn.Module]
#: Two trials tell a size that follows the input from one that only happens to fit.
_TRIAL_SIZES = (32, 41)


def check_names(graph: Graph, modules: Modules | None) -> Modules:
    modules = {} if modules is None else modules
    if not isinstance(modules, Mapping) or not all(isinstance(each, nn.Module) for each in modules.values()):
        raise TypeError("modules= takes a dict from the name of each extern to a torch.nn.Module")
    if missing := [name for name in graph.externs if name not in modules]:
        example = ", ".join(f'"{name}": ...' for name in graph.externs)
        raise ValueError(
            f"the extern `{missing[0]}` needs a torch module: pass `modules={{{example}}}` in Python"
        )
    if strange := [name for name in modules if name not in graph.externs]:
        called = listing(f"`{name}`" for name in graph.externs) or "none"
        raise ValueError(f"the network calls no extern `{strange[0]}`; it calls {called}")
    return modules


def with_copies_from(source: nn.Module, graph: Graph, modules: Modules | None) -> Modules | None:
    """An extern that is not supplied is a copy of the submodule that the importer named it after."""
    if not graph.externs or not isinstance(modules, Mapping | None):
        return modules
    layers = {"module": source}
    for path, layer in source.named_modules(remove_duplicate=False):
        name = path.replace(".", "_")
        layers |= {f"module_{name}": layer, f"{name}_module": layer, name: layer}
    lacking = {name: layers[name] for name in graph.externs if name in layers and name not in (modules or {})}
    return {**deepcopy(lacking), **(modules or {})}


def try_modules(graph: Graph, modules: Modules, dtype: str | None = None) -> None:
    """Raises `CheckError` unless each module gives what was declared. `dtype` replaces the compute dtype."""
    if not modules:
        return
    calls = {
        call.operation: call
        for root in graph.roots
        for call in walk(root)
        if isinstance(call, OpCall) and isinstance(call.operation.operator, Extern)
    }
    dtypes = {graph.dtype: dtype or graph.dtype}
    for number, start in enumerate(_TRIAL_SIZES):
        if (sizes := _trial_sizes(graph, start, batch=2 + number)) is None:
            continue
        for operation, call in calls.items():
            takes = [_at(each, sizes, dtypes) for each in operation.input_types]
            _try(
                call, modules[call.kind], takes, [_at(each, sizes, dtypes) for each in operation.result_types]
            )


def _at(type: TensorType, sizes: dict[str, int], dtypes: dict[str, str]) -> tuple[tuple[int, ...], str]:
    return tuple([evaluate(size, sizes) for size in type.shape]), dtypes.get(type.dtype, type.dtype)


def _trial_sizes(graph: Graph, start: int, batch: int) -> dict[str, int] | None:
    """A small batch, and other sizes that a stack of strided layers does not reduce to nothing."""
    sizes = sample_sizes(graph.free, graph.requirements, start)
    small = sample_sizes(graph.free, graph.requirements, batch)
    if sizes is None or small is None:
        return sizes or small
    batches = {str(value.shape[0]) for value in graph.inputs.values() if value.shape}
    mixed = {name: (small if name in batches else sizes)[name] for name in sizes}
    return mixed if all(requirement.holds(mixed) for requirement in graph.requirements) else small


_Types: TypeAlias = list[tuple[tuple[int, ...], str]]


def _try(call: OpCall, module: nn.Module, takes: _Types, gives: _Types) -> None:
    def show(types: _Types) -> str:
        return ", ".join(f"{dtype}{list(shape)}" for shape, dtype in types)

    def refusal(problem: str) -> CheckError:
        message = f"the module for `{call.kind}`, given {show(takes)}, {problem}"
        fix = Fix("mend the declaration, or wrap the module in one that takes and gives just these tensors")
        return CheckError([Diagnostic("E_CONSTRAINT", message, call.span, fixes=(fix,))])

    device = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), None)
    try:
        with _left_as_it_was(module, device):
            result = module(*[_example(shape, getattr(torch, dtype), device) for shape, dtype in takes])
    except Exception as error:
        raise refusal(f"raises {type(error).__name__}: {error}") from error
    results = result if len(gives) > 1 and isinstance(result, tuple | list) else [result]
    if strange := [each for each in results if not isinstance(each, Tensor)]:
        raise refusal(f"gives a {type(strange[0]).__name__}, not {show(gives)}")
    if (found := [(tuple(each.shape), dtype_name(each.dtype)) for each in results]) != gives:
        raise refusal(f"gives {show(found)}, not {show(gives)}")


def _example(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None) -> Tensor:
    """Zeros are valid indices, and a mask of ones hides nothing."""
    if dtype.is_floating_point:
        return torch.rand(shape, dtype=dtype, device=device)
    return torch.full(shape, dtype == torch.bool, dtype=dtype, device=device)


@contextmanager
def _left_as_it_was(module: nn.Module, device: torch.device | None) -> Iterator[None]:
    modes = {layer: layer.training for layer in module.modules()}
    buffers = [
        (layer, name, buffer, buffer.clone())
        for layer in modes
        for name, buffer in layer.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    devices = [device] if device and device.type not in ("cpu", "meta") else []
    with torch.no_grad(), torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"):
        try:
            for layer in modes:
                layer.training = False
            yield
        finally:
            for layer, mode in modes.items():
                layer.training = mode
            for layer, name, buffer, values in buffers:
                setattr(layer, name, buffer)
                if not buffer.is_meta and not torch.equal(buffer, values):
                    buffer.copy_(values)


def load_into(modules: Modules, checkpoint: Checkpoint, fit: Fit, *, required: bool = False) -> None:
    """A module takes all its weights from a checkpoint, or unless they are `required`, none."""
    loads = []
    for name, module in modules.items():
        sources = {
            key.removeprefix(f"{name}."): source
            for key, source in fit.supplied.items()
            if key.startswith(f"{name}.")
        }
        if not sources and not required:
            continue
        ours = {key: list(tensor.shape) for key, tensor in module.state_dict().items()}
        optional = checkpoint.contents.optional
        sources = {key: source for key, source in sources.items() if key in ours or source not in optional}
        theirs = {key: list(checkpoint.stored[source].shape) for key, source in sources.items()}
        if key := min((key for key in {*ours, *theirs} if ours.get(key) != theirs.get(key)), default=None):
            raise CheckpointError(
                f"`{name}.{key}` is {theirs.get(key, 'missing')} in {checkpoint.name}, "
                f"but {ours.get(key, 'missing')} in the module for `{name}`"
            )
        loads.append((module, sources))
    for module, sources in loads:
        module.load_state_dict({key: checkpoint.read(source) for key, source in sources.items()})


def attach(model: nn.Module, modules: Modules) -> nn.Module:
    for name, module in modules.items():
        setattr(model, name, module)
    if modules:
        vars(model)["_as_built"] = describe_layers(model)
    return model


def with_placeholders(model: nn.Module, graph: Graph) -> nn.Module:
    """A shallow copy of a model, as it was before it took its supplied modules."""
    if not graph.externs:
        return model
    copy = object.__new__(type(model))
    vars(copy).update(vars(model), _modules=dict(model._modules))
    for name in graph.externs:
        setattr(copy, name, nn.Identity().train(model.get_submodule(name).training))
    return copy
