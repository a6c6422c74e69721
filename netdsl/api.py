"""Checking programs from Python."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, Unpack

from netdsl import limits
from netdsl.diagnostics.source import Source, printable
from netdsl.evaluator.check import check
from netdsl.evaluator.options import GivenConfig, Options
from netdsl.network import Network
from netdsl.operators.registry import Plugin as Plugin
from netdsl.operators.registry import Registry
from netdsl.syntax.reading import read_file, too_large

if TYPE_CHECKING:
    import torch

ShapeLike: TypeAlias = str | Sequence[int | str]
Shapes: TypeAlias = ShapeLike | Mapping[str, ShapeLike]


class LoadOptions(TypedDict, total=False):
    """The keywords of `load` and `loads`."""

    #: `("B", 32)`, `"ids: int64[B, T]"`, or a dict of shapes by name. It replaces a declaration of that name.
    input_shape: Shapes | None
    output_shape: Shapes | None
    #: Values for `param` declarations.
    params: Mapping[str, Any] | None
    #: A `config.json`, its folder, its Hugging Face repository or its dict. It sets the other params.
    config: str | os.PathLike[str] | Mapping[str, Any] | None
    #: Fixed sizes for free dimensions.
    dims: Mapping[str, int] | None
    #: The compute dtype.
    dtype: "str | torch.dtype | None"
    #: Operators' classes, or the Python files or modules that declare them.
    plugins: Iterable[Plugin] | None


def load(path: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> Network:
    """Checks a `.net` file. Raises `CheckError` if it has errors, and `OSError` if it cannot be read."""
    return _with_warnings(check_source(read_file(os.fspath(path)), make_options(**options)))


def loads(text: str, **options: Unpack[LoadOptions]) -> Network:
    """Checks a program's text, which may be wholly indented. Imports are relative to the current folder."""
    if not isinstance(text, str):
        raise TypeError(f"loads takes a program's text, not {type(text).__name__}; load takes a path")
    if len(text) > limits.FILE_BYTES:
        raise too_large("<string>")
    return _with_warnings(check_source(Source(text), make_options(**options)))


def _with_warnings(network: Network) -> Network:
    for found in network.diagnostics:
        message = printable(f"{found.code} at {found.file}:{found.line}: {found.message}")
        warnings.warn(message, stacklevel=3)
    return network


def check_source(source: Source, options: Options) -> Network:
    return Network(check(source, options), options)


def make_options(**options: Unpack[LoadOptions]) -> Options:
    if unknown := options.keys() - LoadOptions.__annotations__.keys():
        raise TypeError(
            f"unexpected keyword `{min(unknown)}`; the keywords are {', '.join(LoadOptions.__annotations__)}"
        )
    dtype, plugins = options.get("dtype"), options.get("plugins") or ()
    return Options(
        Registry([plugins] if isinstance(plugins, str | os.PathLike | ModuleType | type) else plugins),
        _declarations(options.get("input_shape")),
        _declarations(options.get("output_shape")),
        _plain(dict(options.get("params") or {})),
        _plain(dict(options.get("dims") or {})),
        None if dtype is None else str(dtype).removeprefix("torch."),
        config=given_config(options.get("config")),
    )


def given_config(config: str | os.PathLike[str] | Mapping[str, Any] | None) -> GivenConfig | None:
    if config is None:
        return None
    if isinstance(config, Mapping):
        return GivenConfig("the config", _plain(dict(config)))
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config takes a path, a Hub name or a dict, not {type(config).__name__}")
    from netdsl.checkpoints.configs import read_config
    from netdsl.checkpoints.sources import Location

    name = os.fspath(config)
    if name.endswith(".json") and not name.startswith("hf://"):
        return GivenConfig(name, read_config(name))
    location = Location(name.removesuffix("/config.json") if name.startswith("hf://") else config)
    return GivenConfig(f"the config.json of {location.name}", location.config(is_required=True))


def _plain(value: Any) -> Any:
    """A copy in Python's own types, of a value that may hold those of numpy or torch."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value


def _declarations(shapes: Shapes | None) -> list[str]:
    if isinstance(shapes, Mapping):
        return [f"{name}: {text}" for name, shape in shapes.items() for text in _declarations(shape)]
    if shapes is None:
        return []
    return [shapes if isinstance(shapes, str) else f"[{', '.join(map(str, _plain(list(shapes))))}]"]
