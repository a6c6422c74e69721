"""Everything besides its text that decides what a program means."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from netdsl.diagnostics.source import Source
from netdsl.operators.registry import Registry
from netdsl.syntax.reading import read_file


class Typed(str):
    """A param's value as it was typed on a command line. The param's default tells how to read it."""


class GivenConfig(NamedTuple):
    """A `config.json` that is to set a program's params."""

    #: What to call it in an error.
    name: str
    values: Mapping[str, Any]
    #: Globs of the keys, params and settings that need not agree with it, and of those that it must not set.
    may_differ: Sequence[str] = ()
    unread: Sequence[str] = ()
    has_weights: bool = False


class Options(NamedTuple):
    registry: Registry
    #: In declaration syntax, with or without a name, a dtype and brackets: `B,16`, `ids: int64[B, T]`.
    input_shapes: Sequence[str] = ()
    output_shapes: Sequence[str] = ()
    params: Mapping[str, Any] = MappingProxyType({})
    dims: Mapping[str, int] = MappingProxyType({})
    dtype: str | None = None
    #: Reads an imported file, given its absolute path and the name to show for it.
    read: Callable[[str, str], Source] = read_file
    #: For tools that run one variant: the graph has these optional inputs as required ones, and no other.
    given: Sequence[str] | None = None
    #: It sets the params that `params` leaves.
    config: GivenConfig | None = None
