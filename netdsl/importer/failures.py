"""Explains, at a line of the user's Python, why a module cannot run or cannot be imported."""

import inspect
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import TracebackType

import torch
from torch import nn

from netdsl.diagnostics.diagnostic import Diagnostic, Fix, Label
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing
from netdsl.importer.capture import ModuleFailed, Plan, settle
from netdsl.importer.copies import copied
from netdsl.importer.example import Example, Shapes
from netdsl.importer.places import Place, forward_span, heading_span, is_users_file
from netdsl.importer.recording import Crash, Unsupported
from netdsl.importer.sizes import Restart
from netdsl.importer.trace import NOWHERE, ModuleCall, Value
from netdsl.shapes.dims import evaluate, show_shape

_WIDTHS = (
    (nn.modules.batchnorm._NormBase, "num_features", 1),
    (nn.GroupNorm, "num_channels", 1),
    (nn.LayerNorm, "normalized_shape", -1),
    (nn.RMSNorm, "normalized_shape", -1),
    (nn.RNNBase, "input_size", -1),
    (nn.RNNCellBase, "input_size", -1),
    (nn.MultiheadAttention, "embed_dim", -1),
)


def refusal(module: nn.Module, message: str, span: Span | None = None, *advice: str) -> CheckError:
    span = span if span and span is not NOWHERE else forward_span(module)
    return CheckError([Diagnostic("E_IMPORT", message, span, fixes=tuple(map(Fix, advice)))])


@contextmanager
def blaming(module: nn.Module, maker: Span | None) -> Iterator[None]:
    """A module of torch's layers alone runs no line of the user's, so errors go to the one that makes it."""
    try:
        yield
    except CheckError as error:
        places = (heading_span(type(module).__init__), maker)
        span = next((each for each in places if each and _is_users(each)), None)
        if span is None or all(_is_users(each.span) for each in error.diagnostics):
            raise
        raise CheckError([each._replace(span=span) for each in error.diagnostics]) from error.__cause__


def _is_users(span: Span) -> bool:
    return span is not NOWHERE and is_users_file(os.path.abspath(span.source.name))


def narrower_plan(module: nn.Module, example: Example, failure: ModuleFailed) -> Plan | None:
    """For code that runs on plain sizes but not on free ones. None if the fault is the module's own."""
    try:
        with torch.no_grad():
            example.call(
                copied(module, torch.clone), {name: x.clone() for name, x in example.tensors.items()}
            )
    except Exception:
        return None
    plan, frames = failure.plan, _users_frames(failure)
    sizes = example.sizes(plan.shapes)
    batches = {str(shape[0]) for shape in plan.shapes.values() if shape}
    # First the files on the way to the error get stand-ins for `int` and `type`.
    for frame in frames:
        if all(frame.tb_frame.f_globals is not scope for scope in plan.scopes):
            return plan._replace(scopes=(*plan.scopes, frame.tb_frame.f_globals))
    if not sizes:
        raise refusal(module, f"this cannot be followed: {failure.__cause__!r}", _last_span(module, failure))
    # The last axes go first, and the batch last.
    name = max(reversed(sizes), key=lambda name: name not in batches)
    restart = Restart({name: sizes[name]}, "the code needs plain ints")
    restart.place = Place(frames[-1].tb_frame.f_code, frames[-1].tb_lasti) if frames else None
    return plan.after(restart)


def _users_frames(failure: ModuleFailed) -> list[TracebackType]:
    link, frames = failure.__cause__ and failure.__cause__.__traceback__, []
    while link:
        frames += [link] if is_users_file(link.tb_frame.f_code.co_filename) else []
        link = link.tb_next
    return frames


def _last_span(module: nn.Module, failure: ModuleFailed) -> Span:
    frames = _users_frames(failure)
    return Place(frames[-1].tb_frame.f_code, frames[-1].tb_lasti).span if frames else forward_span(module)


def crash_report(
    module: nn.Module, example: Example, failure: ModuleFailed, asked: Shapes | None
) -> CheckError:
    """It runs the module again with only the batch free, so that the checker's message has numbers."""
    sizes = example.sizes(failure.plan.shapes)
    shapes = {
        name: shape[:1] + tuple(evaluate(size, sizes) for size in shape[1:])
        for name, shape in failure.plan.shapes.items()
    }
    is_by_size = failure.unmet is not None
    try:
        settle(module, example, failure.plan._replace(shapes=shapes))
    except ModuleFailed as again:
        failure = again
    except Unsupported:
        pass
    inputs = listing([f"`{name}` is {show_shape(tensor.shape)}" for name, tensor in example.tensors.items()])
    found = _from_crash(failure.crash) if failure.crash else _from_error(module, failure)
    found = _wrong_width(failure.call, found.span) or found
    notes = (*found.notes, *_inside(failure.call), f"the module fails in torch when {inputs}")
    if asked and found.code == "E_DTYPE":
        found = found._replace(fixes=(Fix("an input of ids is given as in --input-shape 'int64[B, T]'"),))
    elif asked and is_by_size and not all(isinstance(n, int) for shape in asked.values() for n in shape[1:]):
        notes += ("no other sizes were found that it takes; if it needs particular ones, give those",)
    return CheckError([found._replace(notes=notes, related=(*found.related, *_made_at(failure.call)))])


def _from_crash(crash: Crash) -> Diagnostic:
    label = listing(dict.fromkeys(_described(value, at) for at, value in enumerate(crash.tensors)), most=3)
    said = f"torch says: {str(crash.error).strip().splitlines()[0]}"
    found = crash.refusal and crash.refusal.diagnostic
    if not found:
        is_explained = crash.refusal and crash.refusal.is_mistake
        message = str(crash.refusal) if is_explained else f"`{crash.name}` fails: {said.partition(': ')[2]}"
        return Diagnostic("E_CONSTRAINT", message, crash.span, label)
    # Advice that is about the text of a program does not apply to Python.
    advice = [re.match(r"use \w+=.*|make `\w+` \d+ in `.*`", fix.text) for fix in found.fixes]
    fixes = tuple(Fix(each.group()) for each in advice if each)
    related = tuple(each for each in found.related if each.span.line != crash.span.line)
    return Diagnostic(found.code, found.message, crash.span, label, related, fixes=fixes)


def _described(value: Value, position: int) -> str:
    stored = value.node and value.op in ("weight", "buffer") and value.node.weights[""].key
    name = (
        f"`{stored or value.name}`" if stored or value.name else "the input" if position == 0 else "the other"
    )
    dtype = "" if value.dtype == value.trace.dtype else value.dtype
    return f"{name} is {dtype}{show_shape(value.shape)}"


def _from_error(module: nn.Module, failure: ModuleFailed) -> Diagnostic:
    error = failure.__cause__
    assert error is not None
    message = f"the module raises {traceback.format_exception_only(error)[0].strip()}"
    given = [f"`{name}` is {show_shape(value.shape)}" for name, value in failure.call.arguments.items()]
    return Diagnostic("E_IMPORT", message, _last_span(module, failure), listing(given, most=3))


def _wrong_width(call: ModuleCall, span: Span) -> Diagnostic | None:
    """torch's layers that test a width by themselves, or whose function does not know the argument's name."""
    for kind, argument, axis in _WIDTHS:
        if isinstance(call.module, kind) and call.arguments:
            x, wanted = next(iter(call.arguments.values())), getattr(call.module, argument)
            sizes = wanted if isinstance(wanted, tuple) else (wanted,)
            start = axis if axis > 0 else max(x.rank - len(sizes), 0)
            found = x.shape[start : start + len(sizes)]
            if len(found) == len(sizes) and found != sizes and all(isinstance(size, int) for size in found):
                ours, theirs = (show_shape(each) if each[1:] else each[0] for each in (found, sizes))
                has = "the input ends in" if sizes[1:] else f"axis {start} of the input has size"
                message = f"`{argument}` is {theirs}, but {has} {ours}"
                taken = (*x.shape[:start], *sizes, *x.shape[start + len(sizes) :])
                label = f"the input is {show_shape(x.shape)}, and the layer takes {show_shape(taken)}"
                return Diagnostic(
                    "E_CONSTRAINT", message, span, label, fixes=(Fix(f"use {argument}={ours}"),)
                )
    return None


def _inside(call: ModuleCall) -> list[str]:
    return [f"in the {type(call.module).__name__} `{call.path}`"] if call.path else []


def _made_at(call: ModuleCall) -> list[Label]:
    """The line of a constructor that gives the failing layer its name."""
    if call.outer is None:
        return []
    with suppress(AttributeError):
        code = inspect.unwrap(type(call.outer.module).__init__).__code__
        source, start, _ = Place(code, 0).span
        name = call.path.removeprefix(f"{call.outer.path}.").partition(".")[0]
        made = re.compile(rf"self\.{re.escape(name)}\s*=.*").search(source.text, start)
        if made and is_users_file(code.co_filename):
            return [Label(Span(source, *made.span()), f"`{name}` is made here")]
    return _made_at(call.outer)
