"""What `netdsl.save` records beside the weights, in the metadata of a safetensors file."""

import ast
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args, get_origin

from netdsl.checkpoints.headers import CheckpointError
from netdsl.checkpoints.recipe import Recipe
from netdsl.operators.pattern import FLOATS
from netdsl.version import VERSION

FORMAT_VERSION = 2


class Changes(NamedTuple):
    """How a model departs from a new build. Format version 2 adds these, and a model without any is in 1."""

    #: The layers whose mode is not that of the layer around them, outer ones first.
    training: dict[str, bool]
    #: The weights whose `requires_grad` is not what the program says.
    requires_grad: dict[str, bool]
    #: The key that each weight is now tied to, or "" for one that has been untied.
    ties: dict[str, str]
    #: The buffers outside the state dict that do not have the model's dtype.
    dtypes: dict[str, str]
    #: Attributes of torch's own layers, such as `bn.eps`, as Python literals.
    settings: dict[str, str]

    def setting_values(self) -> dict[str, Any]:
        return {key: ast.literal_eval(text) for key, text in self.settings.items()}


class State(NamedTuple):
    """How the model was built and what had become of it. These fields are part of the format."""

    generate: bool
    optimize: bool
    #: The dtype that it computed in, which `.to()` may have changed from the network's.
    dtype: str
    training: bool


def to_metadata(recipe: Recipe, state: State, changes: Changes) -> dict[str, str]:
    metadata = {
        "format": "pt",
        "netdsl.format_version": "2" if any(changes) else "1",
        "netdsl.written_by": VERSION,
        "netdsl.network": json.dumps(recipe._asdict()),
        "netdsl.model": json.dumps(state._asdict()),
    }
    return metadata | {"netdsl.changes": json.dumps(changes._asdict())} if any(changes) else metadata


def config_metadata(config: Mapping[str, Any]) -> dict[str, str]:
    """For the config.json that a model came with. The path that it may hold is the user's own affair."""
    return {"netdsl.config": json.dumps({key: config[key] for key in config if key != "_name_or_path"})}


def config_in(metadata: Mapping[str, str], path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata.get("netdsl.config", "{}")).items())
    except (ValueError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} has a damaged record of its config") from None


def holds_program(metadata: Mapping[str, str]) -> bool:
    return "netdsl.format_version" in metadata


def from_metadata(metadata: Mapping[str, str], path: str) -> tuple[Recipe, State, Changes]:
    version = metadata.get("netdsl.format_version")
    if version is None:
        raise CheckpointError(
            f"{path} holds no network, as `netdsl.save` did not write it; "
            "load its weights with `netdsl.load(FILE).build(weights=...)`"
        )
    if version.isdecimal() and len(version) < 10 and int(version) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} is in format version {version}, which is newer than netdsl {VERSION} reads "
            f"(version {FORMAT_VERSION}); upgrade netdsl"
        )
    try:
        if version not in ("1", "2"):
            raise ValueError(f"{version[:20]!r} is not a format version")
        recipe = Recipe(**_fields(Recipe, json.loads(metadata["netdsl.network"])))
        state = State(**_fields(State, json.loads(metadata["netdsl.model"])))
        changes = Changes({}, {}, {}, {}, {})
        if version == "2":
            changes = Changes(**_fields(Changes, json.loads(metadata["netdsl.changes"])))
        recipe.param_values()
        changes.setting_values()
        for dtype in (state.dtype, *changes.dtypes.values()):
            if dtype not in FLOATS:
                raise ValueError(f"{dtype[:20]!r} is not a compute dtype")
    except (ValueError, TypeError, KeyError, SyntaxError, RecursionError, MemoryError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{path} has a damaged record of its network: {reason}") from None
    return recipe, state, changes


def _fields(record: type, found: Any) -> dict[str, Any]:
    found = {**getattr(record, "_field_defaults", {}), **found}
    for name, kind in record.__annotations__.items():
        if not _is_a(found[name], kind):
            raise TypeError(f"`{name}` has the wrong type")
    return {name: found[name] for name in record.__annotations__}


def _is_a(value: Any, kind: Any) -> bool:
    if type(value) is not (get_origin(kind) or kind):
        return False
    items = value.values() if type(value) is dict else value if type(value) is list else ()
    return all(_is_a(item, get_args(kind)[-1]) for item in items)
