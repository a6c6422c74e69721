"""What an operator's `causal` and `cached` methods are written with."""

from typing import Any

from netdsl.operators.lowering import Lowering, Port, Target
from netdsl.shapes.dims import Dim, Poly

#: The step's cache, as an argument of a `call`. It is None in an ordinary forward pass.
CACHE = Lowering("cache", "", ())


def with_cache(target: Target, module: Lowering, /, **keywords: Any) -> Lowering:
    """Builds the subclass `target` in place of the `new(...)` `module`, and calls it with `cache=` too."""
    subclass = module._replace(target=target, keywords=tuple((dict(module.keywords) | keywords).items()))
    return Lowering("with_cache", "", (subclass,))


def given_cache(module: Lowering) -> Lowering:
    """Calls the `new(...)` `module` with `cache=` too, which its `forward` takes."""
    return with_cache(module.target, module)


def uncalled(module: Lowering) -> Lowering:
    """The submodule of a `new(...)` itself, for a function that will call it."""
    return Lowering("uncalled", "", (module,))


def called_with(module: Lowering, /, *args: Any, **keywords: Any) -> Lowering:
    """Calls the `new(...)` `module` with these arguments, in place of the layer's tensors."""
    return Lowering("called_with", "", (uncalled(module), *args), tuple(keywords.items()))


def axes_of(port: Port | None, time: Dim) -> list[int]:
    """The axes of an input that run along the sequence."""
    return [axis for axis, size in enumerate(port.shape if port else ()) if size == time]


def mentions(value: Any, time: Dim) -> bool:
    """Whether a value, a shape or a port depends on the length of the sequence."""
    if isinstance(value, Poly):
        return isinstance(time, Poly) and time.symbols <= value.symbols
    if isinstance(value, slice):
        value = (value.start, value.stop)
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return any(mentions(item, time) for item in items)
