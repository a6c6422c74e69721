"""The arguments that a module is captured with, and others like them at other sizes."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch

from netdsl.ir.names import Namespace, identifier
from netdsl.shapes.dims import Shape, evaluate, substitute, symbol
from netdsl.shapes.requirements import Requirement

Shapes = Mapping[str, Shape]


class Slot(NamedTuple):
    """Stands for the tensor of this name among arguments."""

    name: str


def _replaced(item: Any, name: str, replace: Callable[[Any, str], Any]) -> Any:
    if isinstance(item, torch.Tensor | Slot):
        return replace(item, name)
    if type(item) is dict:
        return {key: _replaced(each, f"{name}_{key}", replace) for key, each in item.items()}
    if isinstance(item, list | tuple):
        items = [_replaced(each, f"{name}_{at}", replace) for at, each in enumerate(item)]
        return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
    return item


class Example(NamedTuple):
    #: In the order of `forward`'s arguments.
    tensors: dict[str, torch.Tensor]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: The other arguments, which the program does not take.
    constants: Mapping[str, Any]

    @classmethod
    def of(cls, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Example":
        """Raises `TypeError` if `forward` does not take these arguments."""
        bound, tensors, namespace = inspect.signature(module.forward).bind(*args, **kwargs), {}, Namespace()

        def slot(tensor: torch.Tensor, name: str) -> Slot:
            name = namespace.claim(name if name.isidentifier() else identifier(name))
            tensors[name] = tensor.detach()
            return Slot(name)

        constants: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            is_keywords = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            named = value if is_keywords else {name: value}
            slots = {key: _replaced(each, key, slot) for key, each in named.items()}
            bound.arguments[name] = slots if is_keywords else slots[name]
            constants |= {key: each for key, each in named.items() if isinstance(each, int | float | str)}
        # Wrappers of `forward` may tell an argument by its keyword, so each is passed as it was given.
        by_name = {**bound.arguments, **bound.kwargs}
        return cls(tensors, bound.args[: len(args)], {key: by_name[key] for key in kwargs}, constants)

    def call(self, module: Callable[..., Any], tensors: Mapping[str, torch.Tensor]) -> Any:
        args, kwargs = _replaced(
            (tuple(self.args), dict(self.kwargs)), "", lambda slot, _: tensors[slot.name]
        )
        return module(*args, **kwargs)

    def free_shapes(self) -> Shapes:
        """Every axis is free at first, except that a size of 1 may be there to stretch."""
        shapes = {
            name: tuple(
                size if size == 1 else symbol(f"{name}.{axis}") for axis, size in enumerate(tensor.shape)
            )
            for name, tensor in self.tensors.items()
        }
        return with_usual_names(shapes)

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """The value of each free dimension."""
        return free_sizes(shapes, {name: tensor.shape for name, tensor in self.tensors.items()})

    def doubled(self) -> "Example | None":
        """With two examples in place of one. None unless it has one."""
        single = [name for name, tensor in self.tensors.items() if tensor.shape[:1] == (1,)]
        tensors = {name: torch.cat([x, x]) if name in single else x for name, x in self.tensors.items()}
        return self._replace(tensors=tensors) if single else None

    def fits(self, shapes: Shapes, requirements: Sequence[Requirement]) -> bool:
        sizes = self.sizes(shapes)
        is_alike = all(
            tuple(evaluate(size, sizes) for size in shapes[name]) == x.shape
            for name, x in self.tensors.items()
        )
        return is_alike and all(each.holds(sizes) for each in requirements)

    def resized(self, shapes: Shapes, sizes: Mapping[str, int]) -> "Example":
        """With data like its own."""
        tensors = {
            name: alike(self.tensors[name], [evaluate(size, sizes) for size in shapes[name]])
            for name in shapes
        }
        return self._replace(tensors=tensors)


def free_sizes(shapes: Shapes, actual: Mapping[str, Sequence[int]]) -> dict[str, int]:
    return {
        size.lone_symbol: value
        for name, shape in shapes.items()
        for size, value in zip(shape, actual[name], strict=True)
        if not isinstance(size, int) and size.lone_symbol
    }


def alike(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Random data in the tensor's own range. Ids and masks are drawn from the values that it has."""
    if tensor.is_meta or not tensor.numel():
        return tensor.new_zeros(shape)
    values = torch.unique(tensor)
    if not tensor.is_floating_point() or len(values) == 2 or not values.isfinite().all():
        return tensor.flatten()[torch.randint(tensor.numel(), tuple(shape), device=tensor.device)]
    if len(values) == 1:
        return torch.randn(tuple(shape), dtype=tensor.dtype, device=tensor.device)
    return tensor.new_empty(tuple(shape)).uniform_(values[0].item(), values[-1].item())


def with_usual_names(shapes: Shapes) -> Shapes:
    """`B` for the batch, `H` and `W` for the sides of an image, `T` for a length."""
    names: dict[str, str] = {}
    for shape in shapes.values():
        free = [
            (axis, size.lone_symbol)
            for axis, size in enumerate(shape)
            if not isinstance(size, int) and size.lone_symbol
        ]
        sides = [name for axis, name in free if axis][-2:] if len(shape) > 3 else []
        for axis, name in free:
            later = "HW"[sides.index(name)] if len(sides) == 2 and name in sides else "TSL"
            usual = later if axis else "BNM"
            choices = (f"{letter}{number}" for number in ("", *range(2, 1000)) for letter in usual)
            names.setdefault(name, next(choice for choice in choices if choice not in names.values()))
    renamed = {old: symbol(new) for old, new in names.items()}
    return {name: tuple(substitute(size, renamed) for size in shape) for name, shape in shapes.items()}


def leaves(result: Any, name: str = "out") -> Iterator[tuple[str, Any]]:
    """All that a module gave, in the order of torch's `tree_leaves`, each with a name."""
    prefix = "" if name == "out" else f"{name}_"
    if isinstance(result, Mapping):
        members = [(f"{prefix}{key}", each) for key, each in result.items()]
    elif is_dataclass(result):
        members = [(f"{prefix}{field.name}", getattr(result, field.name)) for field in fields(result)]
    elif hasattr(result, "_fields"):
        members = [(f"{prefix}{key}", each) for key, each in zip(result._fields, result, strict=True)]
    elif isinstance(result, list | tuple):
        members = [(name if len(result) == 1 else f"{name}_{at}", each) for at, each in enumerate(result)]
    else:
        yield name, result
        return
    for key, each in members:
        yield from leaves(each, key)


def tensors_of(result: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(result) if isinstance(leaf, torch.Tensor)]
