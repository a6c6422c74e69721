"""Opens the frozen models that 6063dfc and e045ea0 pickled, which hold a program instead of a model.

Each stand-in computes with plain torch what its namesake did. Unpickling fills in its attributes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from netdsl.runtime.building.generated_code import load_module

Named = TypeVar("Named")

_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {"none": lambda x: x, "swish": F.silu}


def _was_in(module: str) -> Callable[[Named], Named]:
    """Pickled again, it goes by its old name, which stays valid wherever this file moves."""

    def rename(definition: Named) -> Named:
        definition.__module__ = f"netdsl.freezing.{module}"
        return definition

    return rename


@_was_in("pointwise")
class Activation(NamedTuple):
    name: str
    scalars: tuple[float, ...]
    algorithm: str


@_was_in("pointwise")
def activate_(x: Tensor, name: str, scalars: tuple[float, ...], algorithm: str) -> Tensor:
    options = {"approximate": algorithm} if algorithm else {}
    return (_ACTIVATIONS.get(name) or getattr(F, name))(x, *scalars, **options)


@_was_in("pointwise")
def contiguous(value: Any) -> Any:
    return value.contiguous() if isinstance(value, Tensor) else value


@_was_in("convolution")
class FusedConv(nn.Module):
    def forward(self: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        padding, stride, dilation, groups = self.geometry
        out = F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
        return activate_(out if residual is None else out + residual, *self.activation)


@_was_in("convolution")
class FusedDeconv(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        """The convolution has a set of channels for each pixel within a stride."""
        cells = torch.unflatten(FusedConv.forward(self, x).permute(0, 2, 3, 1), 3, (*self.stride, -1))
        image = cells.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        return image[:, self.crop[0], self.crop[1]].permute(0, 3, 1, 2)


@_was_in("stages")
class Stages(nn.Module):
    def forward(self: Any, x: Tensor) -> Tensor:
        for stage in self.stages:
            x = stage(x)
        return x


@_was_in("linear")
class SideBySide(nn.Module):
    def forward(self: Any, x: Tensor) -> list[Tensor]:
        return [layer(x) for layer in self.layers]


class _StoredProgram(nn.Module):
    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError("a frozen model cannot be trained; train the original, and freeze it again")
        return super().train(False)

    @torch.no_grad()
    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        return self.program(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        is_decoding = name in ("generate", "step", "new_cache") and self.decoder is not None
        return getattr(self.decoder, name) if is_decoding else super().__getattr__(name)

    def __reduce_ex__(self: Any, protocol: object) -> tuple[Any, ...]:
        return _blank, (self.source,), self.__getstate__()

    def __repr__(self) -> str:
        return f"Frozen {self.table}"


@_was_in("frozen")
def _blank(source: str) -> _StoredProgram:
    """The program calls functions of the generated file, so that is loaded before the rest is unpickled."""
    model = _StoredProgram.__new__(_StoredProgram)
    load_module(source, user=model)
    return model
