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
from netdsl.diagnostics.source import printable
from netdsl.diagnostics.wording import listing
from netdsl.evaluator.config_spellings import Config, value_of
from netdsl.evaluator.options import GivenConfig
from netdsl.gc_pause import gc_paused
from netdsl.network import Network
from netdsl.runtime.building.models import Device
from netdsl.runtime.origin import origin_of
from netdsl.syntax.reading import read_file

#: Flags that only the weights can decide. As in `transformers`, an encoder may lack its pooler, and a head
#: that differs from the embeddings is not tied, whatever the config says.
_UNSAID = ("pooler", "tied")


@gc_paused()
def from_pretrained(
    source: str | os.PathLike[str],
    *,
    params: Mapping[str, Any] | None = None,
    dtype: str | torch.dtype | None = None,
    device: Device = None,
    skip: Iterable[str] = (),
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
    if (file := shipped_file(config)) is None:
        if params or skip or may_differ or build:
            raise TypeError(
                f"no shipped network is a {_kind(config)}, so only dtype= and device= apply; "
                f"to change it, write it out with `netdsl import {location.name}`"
            )
        return _imported(location, config, dtype, device)

    skip, may_differ = ([names] if isinstance(names, str) else list(names) for names in (skip, may_differ))
    given = GivenConfig(f"the config.json of {location.name}", config, may_differ, has_weights=True)
    options = make_options(params=params, dtype=dtype)._replace(config=given)
    network = check_source(read_file(file), options)
    # The networks that take labels are the language models.
    build = {"generate": "labels" in network.optional, **build}
    # On the Hub, the weights come from the commit that the config came from.
    weights = source if os.path.exists(source) else location.folder()
    model = _loaded(
        network, params or {}, weights=weights, device=device, skip=skip, may_differ=may_differ, **build
    )
    origin = origin_of(model)
    origin.pretrained = Pretrained(config, location.folder())
    if not skip:
        _warn_of_unused(origin.ignored, location.name, config)
    return model.eval()


def _loaded(network: Network, chosen: Mapping[str, Any], **build: Any) -> nn.Module:
    try:
        return network.build(**build)  # type: ignore[no-any-return]
    except CheckError:
        for name in _UNSAID:
            if network.params.get(name) is True and name not in chosen:
                options = network.options._replace(params=network.params | {name: False})
                with suppress(CheckError):
                    return check_source(network.graph.source, options).build(**build)  # type: ignore[no-any-return]
        raise


def _warn_of_unused(ignored: Iterable[str], name: str, config: Config) -> None:
    """Buffers, such as a stored mask or `position_ids`, are not worth a word."""
    layers = [key.rpartition(".")[0] for key in ignored if key.endswith((".weight", ".gamma"))]
    if layers:
        message = f"a {_kind(config)} has no use for {listing(layers)}, so those of {name} are not loaded"
        warnings.warn(printable(message), stacklevel=4)


def _kind(config: Config) -> str:
    architecture = value_of(config, "architectures")
    return f"`{config.get('model_type')}` model" if architecture is ... else f"`{architecture}`"


def _imported(
    location: Location, config: Config, dtype: str | torch.dtype | None, device: Device
) -> nn.Module:
    raise CheckpointError(f"no shipped network is a {_kind(config)}")
