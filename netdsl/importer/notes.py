"""What the user is told of the ways in which a program is narrower than its original."""

from collections.abc import Iterator

import torch

from netdsl.diagnostics.source import shorten
from netdsl.diagnostics.wording import listing
from netdsl.importer.capture import Plan
from netdsl.importer.example import Example, Shapes
from netdsl.importer.trace import NOWHERE, Note


def notes_on(plan: Plan, example: Example, asked: Shapes | None, half: torch.dtype | None) -> Iterator[Note]:
    """A width that a layer's weight decides is worth no word, unless the user asked for it to be free."""
    for restart in plan.restarts:
        axes = [(name, axis) for name, axis in restart.axes if asked or not restart.is_by_layer]
        sizes = [f"axis {axis} of `{name}` at {plan.shapes[name][axis]}" for name, axis in axes]
        if sizes:
            yield Note(
                f"This fixes {listing(sizes)}, as {restart.reason}.",
                restart.place.span if restart.place else None,
            )
    if example.constants:
        values = [f"`{name}={shorten(repr(value), 30)}`" for name, value in example.constants.items()]
        yield Note(f"This is the module's path for {listing(values)}.")
    if half:
        name = str(half).removeprefix("torch.")
        yield Note(f"The original is {name}, and this is float32. `dtype: {name}` changes that.")


def told(note: Note) -> str:
    span = note.span
    return f"{span.source.name}:{span.line}: {note.text}" if span and span is not NOWHERE else note.text
