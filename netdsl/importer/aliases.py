"""Follows changes in place. Our tensors never change, so each gives new values to all views of its memory."""

from collections.abc import Callable
from functools import cache

from netdsl.importer.lifting.indexing import setitem
from netdsl.importer.lifting.layout import permuted, reshaped
from netdsl.importer.trace import Value

#: Given the value of a base and the new value of its view, the new value of the base.
WriteBack = Callable[[Value, Value], Value]


class Alias:
    """What one torch tensor holds now."""

    _replay: Callable[[Value], Value]
    _write_back: WriteBack

    def __init__(self, value: Value) -> None:
        self._value: Callable[[], Value] = lambda: value
        self._base: Alias | None = None
        self.root = self
        #: How many changes of the root the value has seen.
        self._version = 0

    def view(self, value: Value, replay: Callable[[Value], Value], write_back: WriteBack) -> "Alias":
        """A view of this tensor, which `replay` makes again from its later values."""
        view = Alias(value)
        view._base, view.root, view._version = self, self.root, self.root._version
        view._replay, view._write_back = replay, write_back
        return view

    @property
    def value(self) -> Value:
        return self._current()()

    def _current(self) -> Callable[[], Value]:
        """It is worked out only when asked for, as most bases of a changed view are never read again."""
        if self._base and self._version != self.root._version:
            base = self._base._current()
            self._value, self._version = cache(lambda: self._replay(base())), self.root._version
        return self._value

    def change(self, value: Value) -> None:
        self._change(lambda: value)

    def _change(self, value: Callable[[], Value]) -> None:
        if self._base:
            base = self._base._current()
            self._base._change(cache(lambda: self._write_back(base(), value())))
        else:
            self._version += 1
        self._value, self._version = value, self.root._version


def written_back(source: Value, view: Value, base: Value, new: Value) -> Value:
    """`view` was made from `source`, which is now `base`. Undoes each step of that for its `new` value."""
    trace, steps = base.trace, []
    while view is not source and view.node and view.op in ("reshape", "permute", "[]", "detach"):
        steps.append(view.node)
        view = view.node.args[0]
    if blocked := next((value for value in (new, base) if value.op == "untranslated"), None):
        return blocked
    if view is not source:
        return trace.add_untranslated("it changes a view in place", base.shape, base.dtype)
    bases = [base]
    for step in steps[:0:-1]:
        bases += trace.add_typed(
            step.op, [(step.outputs[0].shape, base.dtype)], bases[-1], *step.args[1:]
        ).outputs
    for step, whole in zip(steps, reversed(bases), strict=False):
        if step.op == "[]":
            new = setitem(trace, whole, step.args[1], new)
        elif step.op == "permute":
            new = permuted(new, [step.args[1:].index(axis) for axis in range(new.rank)])
        else:
            new = reshaped(new, whole.shape)
    return new
