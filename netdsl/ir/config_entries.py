"""What a `config` declaration says: how the keys of a `config.json` and a program's params go together."""

from typing import Any, NamedTuple

from netdsl.diagnostics.source import Span


class ConfigEntry(NamedTuple):
    key: str
    span: Span
    #: "param", "choice" or "rope", or "fixed" for a value that the config must agree with.
    form: str
    #: The params that it sets.
    params: tuple[str, ...] = ()
    #: What a config without the key means, if the entry says.
    default: tuple[Any, ...] = ()
    #: Pairs of the config's value and the param's.
    choices: tuple[tuple[Any, Any], ...] = ()
    #: What the params, or the fixed expression, came to where the declaration stands.
    values: tuple[Any, ...] = ()
