"""Notices what a module's `forward` does besides calling torch, which a trace would miss."""

import pickle
import random
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from netdsl.importer.arguments import tensors_in
from netdsl.importer.places import forward_span
from netdsl.importer.recording import Recorder, Unsupported
from netdsl.importer.shown import is_attribute_only_shown
from netdsl.importer.trace import ModuleCall, Value, upstream

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


class State(NamedTuple):
    """An attribute that a call left for the next one, which may or may not read it."""

    key: str
    call: ModuleCall

    def refusal(self) -> Unsupported:
        return Unsupported(f"it changes `{self.key}` as it runs", self.call, forward_span(self.call.module))


@contextmanager
def random_state_kept() -> Iterator[None]:
    """That of torch, Python and numpy."""
    with torch.random.fork_rng(devices=[]), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        yield


def _random_state(module: nn.Module) -> object:
    """torch's seed, and the state of Python, numpy and the generators that the module or its file keeps."""
    _, keys, position, *_ = np.random.get_state()
    kept = [*vars(module).values(), *getattr(type(module).forward, "__globals__", {}).values()]
    own = [each for each in kept if type(each) in _GENERATORS]
    return torch.initial_seed(), random.getstate(), keys[0], position, pickle.dumps(own)


def kept_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those in its attributes, in lists and dicts too, apart from its parameters and buffers."""
    for name, value in vars(module).items():
        if name not in ("_parameters", "_buffers"):
            yield from ((name, x) for x in tensors_in(list(value) if isinstance(value, deque) else value))


def _numbers_in(value: object) -> list[object]:
    items = value.values() if type(value) is dict else value if type(value) is list else [value]
    return [each for each in items if type(each) in (bool, int, float)]


def _differs_between_calls(value: Value) -> bool:
    nodes = upstream(value)
    is_drawn = any(node.op in ("rand", "randn") for node in nodes)
    return is_drawn or not value.node or any(not each.node for node in nodes for each in node.inputs)


class SideEffects:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.state: list[State] = []
        self._tensors: list[tuple[State, Tensor]] = []

    @contextmanager
    def checked(self, path: str, module: nn.Module) -> Iterator[None]:
        """Around one call of a module's `forward`."""
        call, bindings = self.recorder.trace.call, self.recorder.bindings
        buffers, random_state = dict(module.named_buffers(recurse=False)), _random_state(module)
        numbers = {name: _numbers_in(value) for name, value in vars(module).items()}
        held = {*buffers, *dict(kept_tensors(module))}
        yield

        def state(name: str) -> State:
            return State(f"{path}.{name}".lstrip("."), call)

        if _random_state(module) != random_state:
            raise Unsupported("it draws from numpy or `random`, or sets a seed", call, forward_span(module))
        for name, before in numbers.items():
            if before and _numbers_in(vars(module).get(name)) not in (before, []):
                self._note_number(state(name), name)
        changed = [(name, x) for name, x in module.named_buffers(recurse=False) if x is not buffers.get(name)]
        for name, tensor in (*changed, *kept_tensors(module)):
            if state(name).key in bindings.saved and name in buffers:
                raise state(name).refusal()
            value = bindings.computed(tensor)
            # A table that is cached is the same for every call, unless it is made from the one before.
            if value and name in held and value.node and value.node.inputs:
                self.state.append(state(name))
            if value and _differs_between_calls(value):
                self.state.append(state(name))
                self._tensors.append((state(name), tensor))

    def _note_number(self, state: State, name: str) -> None:
        """One that changes again is a counter, and no number of calls would show all that it steers."""
        if all(each.key != state.key for each in self.state):
            self.state.append(state)
        elif not is_attribute_only_shown(self.recorder.trace.module, name, state.call.module):
            raise state.refusal()

    def forget_tensors(self) -> None:
        """A second call that computes with what the first one kept then cannot be translated."""
        bindings = self.recorder.bindings
        for state, tensor in self._tensors:
            value = bindings.untranslated(f"it changes `{state.key}` as it runs", tensor)
            assert value.node
            value.node.call, value.node.span = state.call, forward_span(state.call.module)
            bindings.bind(tensor, value)
