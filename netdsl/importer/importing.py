"""`from_torch`: captures a module, writes it as a program, and compares the two."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from netdsl.api import check_source, make_options
from netdsl.diagnostics.source import Source, printable
from netdsl.importer import verifying
from netdsl.importer.batching import with_batch
from netdsl.importer.constants import spell_constants
from netdsl.importer.copies import copied, fill_unsaved_buffers
from netdsl.importer.example import Example, Shapes, alike
from netdsl.importer.failures import blaming, refusal
from netdsl.importer.idioms import recognise
from netdsl.importer.notes import (
    extern_notes,
    notes_on,
    notes_on_replaced,
    notes_on_training,
    saved_buffers,
    told,
)
from netdsl.importer.places import forget_sources, users_place
from netdsl.importer.planning import captured
from netdsl.importer.side_effects import random_state_kept
from netdsl.importer.sizes import Restart
from netdsl.importer.trace import Note, Trace
from netdsl.importer.writing import write_program
from netdsl.network import Network
from netdsl.runtime.progress import progress

_HALVES = (torch.float16, torch.bfloat16)


class Imported(NamedTuple):
    network: Network
    #: What the user should be told.
    notes: list[Note]


def from_torch(
    module: nn.Module,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    eval_only: bool = False,
) -> Network:
    """The network that computes what `module(*args, **kwargs)` does, at every size that it can be kept for.

    Its `source` is a program, and `build(weights=module)` loads the weights. The module is not changed.
    With `eval_only`, what the module does only in training is left out.
    Raises `CheckError` if the module fails on these arguments, or if the program's results would differ.
    """
    if not isinstance(module, nn.Module):
        advice = "; make an instance of it first" if isinstance(module, type) else ""
        raise TypeError(f"from_torch takes a torch module, not {type(module).__name__}{advice}")
    module = unwrapped(module)
    args = args if isinstance(args, tuple | list) else (args,)
    try:
        example = Example.of(module, args, kwargs or {})
    except TypeError as error:
        raise TypeError(f"`{type(module).__name__}.forward` does not take these arguments: {error}") from None
    if not example.tensors:
        raise TypeError(
            "from_torch needs an example of the inputs, as in `from_torch(module, (torch.randn(2, 16),))`"
        )
    with blaming(module, (caller := users_place()) and caller.span):
        imported = import_module(module, example, eval_only=eval_only)
    for note in imported.notes:
        warnings.warn(printable(told(note)), stacklevel=2)
    return imported.network


def unwrapped(module: nn.Module) -> nn.Module:
    """What `torch.compile` and the data-parallel wrappers hold."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def import_module(
    module: nn.Module, example: Example, shapes: Shapes | None = None, *, eval_only: bool = False
) -> Imported:
    """`shapes` says which axes are to be free, and names them. Otherwise all are that can be."""
    with _own_random_numbers(), progress(f"Importing {type(module).__name__}") as report:
        twin, example, half = _twin(module, example)
        problem = None
        for is_plain in (False, True):
            found = captured(twin, example, shapes, report, is_plain=is_plain, eval_only=eval_only)
            try:
                report("writing")
                trace = _translated(found.trace, is_plain=is_plain)
                notes = trace.notes = [
                    *trace.notes,
                    *notes_on(found, shapes, half),
                    *notes_on_training(module),
                ]
                network = check_source(Source(write_program(trace)), make_options())
                if not verifying.has_too_many_weights(twin):
                    report("comparing")
                    verifying.compare(network, trace, twin, example, found.plan.shapes)
            except (Exception, Restart) as error:  # Whatever went wrong, the plain way may still work.
                problem = error
            else:
                if problem:
                    logging.getLogger("netdsl.importer").debug(
                        "fell back to the plain form", exc_info=problem
                    )
                return Imported(network, [*notes, *extern_notes(trace)])
    reason = f"it needs other sizes: {problem.reason}" if isinstance(problem, Restart) else problem
    hint = "a module that keeps state between calls cannot be imported"
    advice = [hint] if isinstance(problem, verifying.Differs) else []
    raise refusal(
        module, f"no program was found that computes what this module does: {reason}", None, *advice
    ) from problem


@contextmanager
def _own_random_numbers() -> Iterator[None]:
    with random_state_kept():
        torch.default_generator.manual_seed(0)
        yield


def _twin(module: nn.Module, example: Example) -> tuple[nn.Module, Example, torch.dtype | None]:
    """A copy to work on, and its example. Half precision becomes float32, which the comparison needs."""
    forget_sources()
    half = next(
        (x.dtype for x in (*module.parameters(), *example.tensors.values()) if x.dtype in _HALVES), None
    )
    if any(nn.parameter.is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
        raise refusal(module, "the module's lazy layers have no shapes yet", None, "call it once first")

    def widened(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.dtype in _HALVES else tensor

    try:
        twin = copied(module, widened)
    except Exception as error:  # Its attributes may be of any kind.
        raise refusal(module, f"the module cannot be copied, which keeps yours unchanged: {error}") from error
    fill_unsaved_buffers(twin)
    tensors = {
        name: alike(torch.ones((), dtype=x.dtype), x.shape) if x.is_meta else x
        for name, x in example.tensors.items()
    }
    return twin, example._replace(tensors={name: widened(x) for name, x in tensors.items()}), half


def _translated(trace: Trace, *, is_plain: bool = False) -> Trace:
    if not is_plain:
        before = saved_buffers(trace)
        recognise(trace)
        trace.notes += notes_on_replaced(before - saved_buffers(trace))
    spell_constants(trace)
    return with_batch(trace)
