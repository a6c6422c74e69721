"""Notices what a module's `forward` does besides calling torch, which a trace would miss."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from torch import Tensor, nn

from netdsl.importer.places import forward_span
from netdsl.importer.recording import Recorder, Unsupported
from netdsl.importer.trace import Note, Value, upstream


def _random_state() -> object:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), keys[0], position


def _attributes(module: nn.Module) -> dict[str, object]:
    return {**vars(module), **dict(module.named_buffers(recurse=False))}


def _comes_from_input(value: Value) -> bool:
    return not value.node or any(not each.node for node in upstream(value) for each in node.inputs)


@contextmanager
def side_effects_checked(recorder: Recorder, path: str, module: nn.Module) -> Iterator[None]:
    trace, bindings = recorder.trace, recorder.bindings
    call, before, random_state = trace.call, _attributes(module), _random_state()
    yield
    after, notes = _attributes(module), []
    for name, old in before.items():
        key, new = f"{path}.{name}".lstrip("."), after.get(name)
        if type(old) in (int, float) and type(new) in (int, float) and old != new:
            notes.append(f"The module changes `{key}` as it runs. This is its path for {old}.")
        elif isinstance(old, Tensor) and isinstance(new, Tensor):
            # A cached table does not come from the input, and a result that is only kept is not read.
            value = bindings.computed(new) if old in bindings.constants else None
            if (key in bindings.saved and new is not old) or (value and _comes_from_input(value)):
                raise Unsupported(f"it changes `{key}` as it runs", call, forward_span(module))
    if _random_state() != random_state and not recorder.has_drawn:
        if trace.module.training:
            raise Unsupported("it draws from numpy or `random`", call, forward_span(module))
        recorder.has_drawn = True
        notes.append("The module draws from numpy or `random`. This is its path for one draw.")
    for text in notes:
        if all(note.span != forward_span(module) for note in trace.notes):
            trace.notes.append(Note(text, forward_span(module)))
