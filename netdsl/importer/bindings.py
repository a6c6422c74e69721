"""Knows which value of a trace each torch tensor holds."""

from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from netdsl.importer.aliases import Alias, written_back
from netdsl.importer.trace import ModuleCall, Stored, Trace, Value, name_of_dtype


class Bindings:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._aliases: MutableMapping[Tensor, Alias] = cast(Any, WeakIdKeyDictionary)()
        #: The tensors that were made on each piece of memory, by their place in it.
        self._placed: WeakKeyDictionary[Any, dict[object, Alias]] = WeakKeyDictionary()
        self._keys = {id(tensor): key for key, tensor in reversed(trace.tensors.items())}
        self._keys_by_storage = {id(_storage(tensor)): key for key, tensor in trace.tensors.items()}
        self.saved = trace.module.state_dict(keep_vars=True).keys()
        self._state: dict[tuple[str, ModuleCall], Value] = {}
        #: Values that were computed with gradients off, each with its detached self once that is needed.
        self._cut: dict[Value, Value | None] = {}

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._note(tensor, Alias(value))

    def _note(self, tensor: Tensor, alias: Alias) -> None:
        self._aliases[tensor] = alias
        if tensor.layout is torch.strided:
            self._placed.setdefault(_storage(tensor), {})[_place(tensor)] = alias

    def bind_result(
        self, tensor: Tensor, value: Value, source: Tensor, replay: Callable[[Value], Value]
    ) -> None:
        """The tensor may be a view of `source`. `replay` makes it again from another value of that."""
        if (base := self._aliases.get(source)) and _storage(tensor) is _storage(source):
            self._note(tensor, base.view(value, replay, partial(written_back, base.value, value)))
        else:
            self.bind(tensor, value)

    def change(self, tensor: Tensor, value: Value) -> None:
        self.value_of(tensor)
        self._aliases[tensor].change(value)

    def cut_gradient(self, value: Value) -> None:
        self._cut.setdefault(value)

    def hides_change(self, tensor: Tensor, has_gradients: bool) -> bool:
        """Whether gradients would pass through a change of it as if there were none, as with `x.data`."""
        alias = self._aliases.get(tensor)
        if alias is None or (has_gradients and alias.value.has_gradient):
            return False
        return alias.root.value.has_gradient and alias.root.value not in self._cut

    def key_of(self, tensor: Tensor) -> str:
        """Of the parameter or buffer whose memory this is, if any."""
        return self._keys.get(id(tensor)) or self._keys_by_storage.get(id(_storage(tensor)), "")

    def computed(self, tensor: Tensor) -> Value | None:
        """None for a tensor that was there before the module ran."""
        alias = self._aliases.get(tensor)
        return alias.value if alias else None

    def computed_values(self, named: Mapping[str, Any]) -> dict[str, Value]:
        found = {name: self.computed(each) for name, each in named.items() if isinstance(each, Tensor)}
        return {name: value for name, value in found.items() if value}

    def value_of(self, tensor: Tensor, with_gradient: bool = True) -> Value:
        if (alias := self._aliases.get(tensor)) is None:
            if key := self._keys.get(id(tensor)):
                # Each module call reads it anew, so that it belongs to the module that uses it.
                if (key, self.trace.call) not in self._state:
                    self._state[key, self.trace.call] = self._stored(key, tensor)
                return self._state[key, self.trace.call]
            self._aliases[tensor] = alias = self._foreign(tensor)
        value = alias.value
        if with_gradient and value in self._cut:
            value = self._cut[value] = self._cut[value] or value.then("detach")
        return value

    def untranslated(self, reason: str, tensor: Tensor) -> Value:
        return self.trace.add_untranslated(reason, tuple(tensor.shape), name_of_dtype(tensor.dtype))

    def _stored(self, key: str, tensor: Tensor) -> Value:
        trace, shape, dtype = self.trace, tuple(tensor.shape), name_of_dtype(tensor.dtype)
        if tensor.is_sparse or (tensor.is_complex() and key in self.saved):
            return self.untranslated(f"`{key}` is sparse or complex", tensor)
        if isinstance(tensor, torch.nn.Parameter):
            if dtype != trace.dtype:
                return self.untranslated(
                    f"the weight `{key}` is not {trace.dtype}, as the others are", tensor
                )
            node = trace.add_typed("weight", [(shape, dtype)], *shape)
        elif key in self.saved or tensor.is_meta:
            node = trace.add_typed("buffer", [(shape, dtype)])
            node.data = tensor
        else:
            return trace.add_constant(tensor)
        node.own({"": Stored(key)})
        return node.outputs[0]

    def _foreign(self, tensor: Tensor) -> Alias:
        """A tensor that was not seen being made, such as an attribute or one from numpy."""
        placed = self._placed.get(_storage(tensor), {})
        # As after `Variable(x)`, which torch does not report.
        if placed and (same := placed.get(_place(tensor))) and not same.value.has_gradient:
            return same
        if placed or self.key_of(tensor) or tensor.is_meta or tensor.layout is not torch.strided:
            return Alias(self.untranslated("it uses a tensor whose making cannot be followed", tensor))
        if isinstance(tensor, torch.nn.Parameter):
            reason = (
                "it uses a weight that is not among its parameters (layers in a list need `nn.ModuleList`)"
            )
            return Alias(self.untranslated(reason, tensor))
        return Alias(self.trace.add_constant(tensor.detach().clone()))


def _place(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor.layout.__class__
