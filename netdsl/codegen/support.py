"""Torch code for the model as a whole. Like that of the operators, it is copied into generated files."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def reset_submodules(model: nn.Module, *but: nn.Module) -> None:
    for child in [child for child in model.children() if child not in but]:
        reset_submodules(child)
        if callable(reset := getattr(child, "reset_parameters", None)):
            reset()


def describe_layers(model: nn.Module) -> str:
    """Changes when a layer is replaced, wrapped, resized or cast."""
    layers = [(name, type(layer).__name__, layer.extra_repr()) for name, layer in model.named_modules()]
    weights = [(*weight.shape, weight.dtype) for weight in model.parameters()]
    return repr((layers[1:], weights))


def matching(named: Iterable[tuple[str, Any]], patterns: tuple[str, ...]) -> list[Any]:
    """The items with these names, where `*` stands for any index."""
    wanted = re.compile("|".join(re.escape(name).replace(r"\*", r"\d+") for name in patterns))
    return [item for name, item in named if wanted.fullmatch(name)]


def weights_named(model: nn.Module, *patterns: str) -> list[nn.Parameter]:
    return matching(model.named_parameters(remove_duplicate=False), patterns)


def buffers_named(model: nn.Module, *patterns: str) -> list[Tensor]:
    return matching(model.named_buffers(), patterns)


class BufferList(nn.ParameterList):
    """Takes buffers as they are, where its base would make parameters of them."""

    def __setitem__(self, index: int, item: Any) -> None:
        setattr(self, str(index), item)


def unless_traced(x: Tensor | None) -> Tensor | None:
    """`torch.fx` stands a proxy even for an input that is left out. So its trace is of the call without."""
    proxy: Any = x
    if isinstance(proxy, torch.fx.Proxy) and proxy.node.op == "placeholder" and proxy.node.args == (None,):
        proxy.tracer.create_proxy("call_function", refuse_untraced, (proxy, proxy.node.target), {})
        return None
    return x


def refuse_untraced(x: Tensor | None, name: str) -> None:
    if x is not None:
        raise ValueError(f"this trace does not take {name}: trace a module that passes it to the model")


def without_none(**inputs: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in inputs.items() if tensor is not None}


def keep_in_eval(model: nn.Module, *patterns: str) -> None:
    """Makes the layers with these names keep their running state, whatever `train` is called."""
    for layer in matching(model.named_modules(), patterns):
        vars(layer.eval())["train"] = partial(ignore_mode, layer)


def ignore_mode(layer: nn.Module, mode: bool = True) -> nn.Module:
    return layer


@torch.no_grad()
def orthogonal_(weight: Tensor, gain: float = 1.0) -> None:
    # torch has no QR decomposition in 16 bits.
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    weight.copy_(nn.init.orthogonal_(wide, gain))


class Group(nn.Module):
    """Holds layers under the names and numbers that their state-dict keys have."""

    def __init__(self, layers: dict[Any, Any]) -> None:
        super().__init__()
        for key, layer in layers.items():
            self[key] = layer

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, str(key))

    def __setitem__(self, key: int | str, layer: Any) -> None:
        setattr(self, str(key), layer)

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()


class TiedModule(nn.Module):
    """Keeps tied weights tied through `to`, `to_empty` and `load_state_dict(assign=True)`."""

    @contextmanager
    def _keeping_ties(self) -> Iterator[None]:
        old, new = dict(self.named_parameters(remove_duplicate=False)), dict[Tensor, Tensor]()
        yield
        named = self.named_parameters(remove_duplicate=False)
        for name, weight in sorted(named, key=lambda item: "." not in item[0]):  # Its own come last.
            if name in old and (old[name] is not weight or weight in new):
                path, _, attribute = name.rpartition(".")
                setattr(self.get_submodule(path), attribute, new.setdefault(old[name], weight))

    def children(self) -> Iterator[nn.Module]:
        with self._keeping_ties():  # torch converts the weights in a loop over these, also for a parent.
            yield from super().children()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self._keeping_ties():
            return super().load_state_dict(*args, **kwargs)
