"""The torch code that generated files copy, and how to tell that a class is such a copy."""

from types import CodeType, FunctionType
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

# In a source checkout, type checkers know `netdsl.ops` only by its folder.
if TYPE_CHECKING:
    from ops.impl import attention, cache, decoding, dot_product, experts, feed_forward, latent_attention
    from ops.impl import normalization, position_bias, rotary, sliding_window  # isort: skip
else:
    from netdsl.ops.impl import (
        attention,
        cache,
        decoding,
        dot_product,
        experts,
        feed_forward,
        latent_attention,
        normalization,
        position_bias,
        rotary,
        sliding_window,
    )

__all__ = [
    "attention",
    "cache",
    "decoding",
    "dot_product",
    "experts",
    "extends",
    "feed_forward",
    "is_copy",
    "latent_attention",
    "normalization",
    "position_bias",
    "rotary",
    "sliding_window",
]

_fingerprints: WeakKeyDictionary[type, object] = WeakKeyDictionary()


def is_copy(kind: type, *originals: type) -> bool:
    """Whether a generated class has the code of one of ours.

    Its name would not tell: a plugin or a block may have it, and a pickle may hold an earlier release's code.
    """
    return _fingerprint(kind) in map(_fingerprint, originals)


def extends(kind: type, *originals: type) -> bool:
    """Whether a class, or one of its bases, is a copy of one of these."""
    return any(is_copy(base, *originals) for base in kind.__mro__[:-2])


def _fingerprint(kind: type) -> object:
    if kind not in _fingerprints:
        methods = [
            (name, _instructions(method.__code__))
            for name, method in vars(vars(kind).get("same_as", kind)).items()
            if isinstance(method, FunctionType) and name != "__reduce_ex__"
        ]
        _fingerprints[kind] = hash(tuple(methods))
    return _fingerprints[kind]


def _instructions(code: CodeType) -> object:
    constants = [_instructions(part) if isinstance(part, CodeType) else repr(part) for part in code.co_consts]
    return code.co_code, code.co_names, tuple(constants)
