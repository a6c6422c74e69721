"""`from_pretrained`: the model of a Hugging Face repository or folder."""

import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from netdsl.api import check_source, make_options
from netdsl.checkpoints.config_families import shipped_file
from netdsl.checkpoints.config_origin import Pretrained
from netdsl.checkpoints.headers import CheckpointError
from netdsl.checkpoints.sources import Location
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Source, printable
from netdsl.diagnostics.wording import listing
from netdsl.evaluator.options import GivenConfig, Options
from netdsl.gc_pause import gc_paused
from netdsl.network import Network
from netdsl.runtime.building.models import Device
from netdsl.runtime.origin import origin_of
from netdsl.syntax.reading import read_file

#: Flags that only the weights can decide. As in `transformers`, an encoder may lack its pooler, and a head
#: that differs from the embeddings is not tied, whatever the config says.
_UNSAID = ("pooler", "tied")


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    params: Mapping[str, Any] | None = None,
    dtype: str | torch.dtype | None = None,
    device: Device = None,
    may_differ: Iterable[str] = (),
    **build: Any,
) -> nn.Module:
    """The model of a folder or a Hugging Face repository, with its weights and in eval mode.

    It is float32 unless `dtype` is given. `params` go on top of those that its config sets, and the other
    keywords are those of `Network.build`. A repository's own code is never run.
    """
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"from_pretrained takes a folder or a Hub name, not {type(source).__name__}")
    location = Location(source)
    config = location.config(is_required=True)
    if config.get("quantization_config"):
        raise CheckpointError(
            f"{location.name} is quantised, and only weights in floating point can be loaded"
        )
    options = make_options(params=params, dtype=dtype)
    may_differ = [may_differ] if isinstance(may_differ, str) else list(may_differ)
    build |= {"device": device, "may_differ": may_differ}
    if file := shipped_file(config):
        given = GivenConfig(f"the config.json of {location.name}", config, may_differ, has_weights=True)
        # On the Hub, the weights come from the commit that the config came from.
        build["weights"] = source if os.path.exists(source) else location.folder()
        with gc_paused():
            model = _shipped(file, options._replace(config=given), build)
    else:
        model = _imported(location, options, build)
    origin = origin_of(model)
    origin.pretrained = Pretrained(config, location.folder())
    # Buffers, such as a stored mask or `position_ids`, are not worth a word.
    if layers := [key.rpartition(".")[0] for key in origin.ignored if key.endswith((".weight", ".gamma"))]:
        message = f"the model has no use for {listing(layers)}, so those of {location.name} are not loaded"
        warnings.warn(printable(message), stacklevel=2)
    return model.eval()


def _shipped(file: str, options: Options, build: dict[str, Any]) -> nn.Module:
    network = check_source(read_file(file), options)
    # The files without a choice of heads are the language models.
    build = {"generate": "task" not in network.params, **build}
    try:
        return _built(network, build)
    except CheckError:
        for name in _UNSAID:
            if network.params.get(name) is True and name not in options.params:
                without = network.options._replace(params=network.params | {name: False})
                with suppress(CheckError):
                    return _built(check_source(network.graph.source, without), build)
        raise


def _imported(location: Location, options: Options, build: dict[str, Any]) -> nn.Module:
    from netdsl.importer.hugging_face import import_pretrained

    network, module = import_pretrained(location)
    if options.params or options.dtype:
        network = check_source(Source(network.source), options)
    theirs: Any = module
    if theirs.can_generate() and "generate" not in build:
        # Not every network can be shown to be causal.
        with suppress(CheckError):
            return _built(network, build | {"weights": module, "generate": True})
    return _built(network, build | {"weights": module})


def _built(network: Network, build: dict[str, Any]) -> nn.Module:
    model: nn.Module = network.build(**build)
    return model
