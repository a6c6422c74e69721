"""A model as one safetensors file that holds its network too."""

import os
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from netdsl.api import Plugin, make_options
from netdsl.checkpoints.errors import find_fit
from netdsl.checkpoints.fit import Fit
from netdsl.checkpoints.headers import CheckpointError, Stored, read_header
from netdsl.checkpoints.saved_format import State, from_metadata, to_metadata
from netdsl.diagnostics.diagnostic import Fix
from netdsl.diagnostics.error import CheckError
from netdsl.files import replacing
from netdsl.graph.graph import Graph
from netdsl.network import Network
from netdsl.runtime.building.models import Device, loaded_model
from netdsl.runtime.origin import Origin, origin_of, unwrapped
from netdsl.runtime.weights.reading import Checkpoint, dtype_name


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a built model's weights and network. If that fails, an earlier file at `path` stays whole."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    origin, model = origin_of(model), unwrapped(model)
    graph = origin.network.graph
    state = State(origin.generate, origin.optimize, _current_dtype(model) or graph.dtype, model.training)
    metadata, tensors = to_metadata(origin.recipe, state), _tensors_to_save(model, graph)
    if os.path.exists(path) and not os.path.isfile(path):
        raise CheckpointError(f"{os.fspath(path)} is not a regular file; give the path of a file to write")
    with replacing(path) as temporary:
        # Opening it first gives the system's own error for a missing folder, and the user's own file mode.
        with open(temporary, "wb") as file:
            mode = os.fstat(file.fileno()).st_mode
        try:
            save_file(tensors, temporary, metadata)
        except SafetensorError as error:
            raise CheckpointError(f"{os.fspath(path)} could not be written: {error}") from error
        with open(temporary, "rb+") as written:
            os.fsync(written.fileno())
        os.chmod(temporary, mode)


def restore(
    path: str | os.PathLike[str], *, device: Device = None, plugins: Iterable[Plugin] | None = None
) -> nn.Module:
    """The model that `save` wrote. Nothing that the file names is run, imported or opened."""
    path = os.fspath(path)
    recipe, state = from_metadata(read_header(path).metadata, path)
    try:
        network = Network(*recipe.check(make_options(plugins=plugins).registry.plugins))
    except CheckError as error:
        advice = Fix("if a plugin declares it, pass that: `netdsl.restore(path, plugins=[...])`")
        raise CheckError(
            [
                found._replace(fixes=(advice,)) if found.code == "E_OPERATOR" else found
                for found in error.diagnostics
            ]
        ) from None
    checkpoint = Checkpoint(path)
    fit = find_fit(network.graph._replace(mappings=()), checkpoint.stored, path)
    origin = Origin(network, generate=state.generate, optimize=state.optimize)
    model = loaded_model(origin, device, checkpoint, fit, stored_as=getattr(torch, state.dtype))
    return model.train(state.training)


def _current_dtype(model: nn.Module) -> str | None:
    """Empty buffers are there to follow the compute dtype, and so know it best."""
    tensors = [
        *(buffer for buffer in model.buffers() if not buffer.numel()),
        *model.parameters(),
        *model.buffers(),
    ]
    return next((dtype_name(tensor.dtype) for tensor in tensors if tensor.is_floating_point()), None)


def _tensors_to_save(model: nn.Module, graph: Graph) -> dict[str, Tensor]:
    """Refuses a model that `restore` could not bring back as it is."""
    tensors = model.state_dict()
    fit = Fit(graph, {key: Stored(tuple(t.shape), dtype_name(t.dtype)) for key, t in tensors.items()}, None)
    changed = [*fit.unexpected, *fit.missing, *(each.key for each in (*fit.misshapen, *fit.mistyped))]
    if changed:
        raise ValueError(
            f"the model no longer has the weights of its network (`{changed[0]}` differs), so it could "
            "not be restored; merge any adapters first, or save `model.state_dict()`"
        )
    for key, tensor in tensors.items():
        if tensor.is_meta or type(tensor) is not Tensor:
            kind = "on the meta device" if tensor.is_meta else f"a {type(tensor).__name__}"
            raise ValueError(f"`{key}` is {kind}, so its values are not here to be saved")
    for key, owner in graph.ties.items():
        tied = tensors.pop(key, tensors[owner])
        if tied.data_ptr() != tensors[owner].data_ptr() and not torch.equal(tied, tensors[owner]):
            raise ValueError(f"`{key}` is no longer tied to `{owner}`, so the model could not be restored")
    # safetensors refuses tensors that share memory, as those of a flattened LSTM do.
    storages: set[int] = set()
    for key, tensor in tensors.items():
        address = tensor.untyped_storage().data_ptr()
        tensors[key] = (tensor.clone() if address in storages else tensor).contiguous()
        storages.add(address)
    return tensors
