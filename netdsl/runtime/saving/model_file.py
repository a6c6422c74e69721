"""A model as one safetensors file that holds its network too."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from netdsl.api import Plugin, make_options
from netdsl.checkpoints.errors import misfit
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.headers import CheckpointError, read_header
from netdsl.checkpoints.saved_format import State, config_metadata, from_metadata, to_metadata
from netdsl.diagnostics.diagnostic import Fix
from netdsl.diagnostics.error import CheckError
from netdsl.ir.graph import Graph
from netdsl.network import Network
from netdsl.runtime.building import externs
from netdsl.runtime.building.models import Device, loaded_model
from netdsl.runtime.origin import Origin, origin_of, unwrapped
from netdsl.runtime.saving.changes import apply_changes, changes_of, current_dtype, retie, ties_after
from netdsl.runtime.weights.reading import Checkpoint, headers_of
from netdsl.runtime.weights.writing import Pending, write_tensors
from netdsl.runtime.whole_model import is_distributed, write_once


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a built model's weights and network. If that fails, an earlier file at `path` stays whole."""
    if is_distributed(model):
        write_once(model, lambda whole: save(whole, path))
        return
    origin, inner = origin_of(model), unwrapped(model)
    graph, tensors = origin.network.graph, inner.state_dict()
    check_values(tensors)
    inner = externs.with_placeholders(inner, graph)
    state = State(origin.generate, origin.optimize, current_dtype(inner) or graph.dtype, inner.training)
    changes = changes_of(model, origin, state.dtype)
    graph = graph._replace(ties=ties_after(changes, graph.ties))
    metadata, tensors = to_metadata(origin.recipe, state, changes), _tensors_to_save(tensors, graph)
    if origin.pretrained:
        metadata |= config_metadata(origin.pretrained.config)
    if os.path.exists(path) and not os.path.isfile(path):
        raise CheckpointError(f"{os.fspath(path)} is not a regular file; give the path of a file to write")
    write_tensors(path, {key: Pending.of(tensor.detach) for key, tensor in tensors.items()}, metadata)


def restore(
    path: str | os.PathLike[str],
    *,
    device: Device = None,
    plugins: Iterable[Plugin] | None = None,
    modules: externs.Modules | None = None,
) -> nn.Module:
    """The model that `save` wrote. Nothing that the file names is run, imported or opened.

    `modules` are those for its `extern` blocks. They are given the weights that were saved.
    """
    path = os.fspath(path)
    recipe, state, changes = from_metadata(read_header(path).metadata, path)
    try:
        network = Network(*recipe.check(make_options(plugins=plugins).registry.plugins))
    except CheckError as error:
        advice = Fix("if a plugin declares it, pass that: `netdsl.restore(path, plugins=[...])`")
        found = [d._replace(fixes=(advice,)) if d.code == "E_OPERATOR" else d for d in error.diagnostics]
        raise CheckError(found) from None
    checkpoint, modules = Checkpoint(path), externs.check_names(network.graph, modules)
    fit = Fit(network.graph._replace(ties=ties_after(changes, network.graph.ties)), checkpoint.stored)
    if fit.faults:
        raise CheckError(list(misfit(fit, path)))

    def prepare(model: nn.Module) -> dict[str, torch.dtype]:
        with _recorded_in(path):
            retie(model, changes)
        model.to(getattr(torch, state.dtype))
        dtypes = {key: stored.dtype for key, stored in checkpoint.stored.items()} | changes.dtypes
        return {key: getattr(torch, name) for key, name in dtypes.items()}

    origin = Origin(network, generate=state.generate, optimize=state.optimize)
    origin.pretrained = checkpoint.pretrained
    model = loaded_model(origin, device, checkpoint, fit, prepare=prepare)
    with _recorded_in(path):
        apply_changes(model, state.training, changes)
    for module in modules.values() if state.dtype != network.graph.dtype else ():
        module.to(getattr(torch, state.dtype))
    externs.try_modules(network.graph, modules, state.dtype)
    externs.load_into(modules, checkpoint, fit, required=True)
    for name, module in modules.items():
        module.train(model.get_submodule(name).training)
    return externs.attach(model, modules)


@contextmanager
def _recorded_in(path: str) -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise CheckpointError(f"{path} has a damaged record of its model: {error}") from None


def check_values(tensors: dict[str, Tensor]) -> None:
    for key, tensor in tensors.items():
        if type(tensor) is not Tensor or tensor.is_meta:
            kind = "on the meta device" if type(tensor) is Tensor else f"a {type(tensor).__name__}"
            raise ValueError(f"`{key}` is {kind}, so its values are not here to be saved")


def _tensors_to_save(tensors: dict[str, Tensor], graph: Graph) -> dict[str, Tensor]:
    """Refuses a model whose weights are not those of its network."""
    fit = Fit(graph, headers_of(tensors))
    changed = [*fit.unexpected, *fit.missing, *(each.key for each in (*fit.misshapen, *fit.mistyped))]
    if changed:
        raise ValueError(
            f"the model no longer has the weights of its network (`{changed[0]}` differs), so it could "
            "not be restored; write the change into the program, or save `model.state_dict()`"
        )
    return {key: tensor for key, tensor in tensors.items() if key not in graph.ties}
