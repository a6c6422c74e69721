"""What the user is told of the ways in which a program is narrower than its original."""

from collections.abc import Iterator

import torch

from netdsl.diagnostics.source import shorten
from netdsl.diagnostics.wording import listing
from netdsl.importer.capture import Capture
from netdsl.importer.example import Shapes
from netdsl.importer.trace import IN_TRAINING, NOWHERE, Note, Trace
from netdsl.importer.verifying import has_too_many_weights


def notes_on(found: Capture, asked: Shapes | None, half: torch.dtype | None) -> Iterator[Note]:
    """A width that a layer's weight decides is worth no word, unless the user asked for it to be free."""
    plan, example = found.plan, found.example
    for restart in plan.restarts:
        is_width = restart.is_by_layer and len(restart.axes) == 1
        axes = restart.axes if asked or not is_width else []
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
    if has_too_many_weights(found.trace.module):
        yield Note(
            "The original has no weights and is too large for random ones, so only its shapes were compared."
        )


def notes_on_training(module: torch.nn.Module) -> Iterator[Note]:
    """These act outside the forward pass, which is all that a capture sees."""
    parts = [*module.named_modules(), *module.named_parameters()]
    kinds = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
    if hooked := [name for name, part in parts if any(getattr(part, kind, None) for kind in kinds)]:
        names = listing([f"`{name or type(module).__name__}`" for name in hooked], most=2)
        yield Note(f"The hooks on the gradients of {names} are left out.")
    owners: dict[int, str] = {}
    for key, weight in module.named_parameters():
        if type(weight) is torch.nn.Parameter and not (weight.is_meta or weight.is_sparse) and weight.numel():
            first = owners.setdefault(weight.data_ptr(), key)
            if first != key:
                yield Note(f"`{first}` and `{key}` are two parameters on one memory. Here they train apart.")


def saved_buffers(trace: Trace) -> set[str]:
    return {node.weights[""].key for node in trace.nodes() if node.op == "buffer" and node.weights}


def notes_on_replaced(keys: set[str]) -> Iterator[Note]:
    if keys:
        names = listing([f"`{key}`" for key in sorted(keys)], most=2)
        yield Note(f"The operators compute {names}, so a checkpoint's own values are ignored.")


def extern_notes(trace: Trace) -> Iterator[Note]:
    """The file has these beside its declarations."""
    for name, block in trace.externs.items():
        what = f"`{block.path}`" if block.path else "The whole module"
        supplied = f"module.get_submodule({block.path!r})" if block.path else "module"
        advice = f"Build with `weights=module`, or with `modules={{{name!r}: {supplied}}}`."
        if block.reason.startswith(IN_TRAINING):
            advice += " To import the path of eval mode instead, pass `eval_only=True` or --eval-only."
        yield Note(f"{what} is an extern block, as {block.reason}. {advice}", block.span)


def told(note: Note) -> str:
    span = note.span
    return f"{span.source.name}:{span.line}: {note.text}" if span and span is not NOWHERE else note.text
