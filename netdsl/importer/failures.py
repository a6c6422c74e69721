"""Explains, at a line of the user's Python, why a module cannot run or cannot be imported."""

import inspect
import re
import traceback
from contextlib import suppress

from torch import nn

from netdsl.diagnostics.diagnostic import Diagnostic, Fix, Label
from netdsl.diagnostics.error import CheckError
from netdsl.diagnostics.source import Span
from netdsl.diagnostics.wording import listing
from netdsl.importer.capture import ModuleFailed, settle
from netdsl.importer.example import Example
from netdsl.importer.places import Place, is_users_file
from netdsl.importer.recording import Crash, Unsupported
from netdsl.importer.trace import NOWHERE, ModuleCall, Value
from netdsl.shapes.dims import evaluate, show_shape


def refusal(module: nn.Module, message: str, span: Span | None = None, *advice: str) -> CheckError:
    span = span if span and span is not NOWHERE else forward_span(module)
    return CheckError([Diagnostic("E_IMPORT", message, span, fixes=tuple(map(Fix, advice)))])


def forward_span(module: nn.Module) -> Span:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None:
        return NOWHERE
    source, start, _ = Place(code, 0).span
    heading = re.compile(r"def \w+").search(source.text, start)
    return Span(source, *heading.span()) if heading else Span(source, start, start)


def crash_report(module: nn.Module, example: Example, failure: ModuleFailed) -> CheckError:
    """It runs the module again with only the batch free, so that the checker's message has numbers."""
    sizes = example.sizes(failure.plan.shapes)
    shapes = {
        name: shape[:1] + tuple(evaluate(size, sizes) for size in shape[1:])
        for name, shape in failure.plan.shapes.items()
    }
    try:
        settle(module, example, failure.plan._replace(shapes=shapes))
    except ModuleFailed as again:
        failure = again
    except Unsupported:
        pass
    inputs = listing([f"`{name}` is {show_shape(tensor.shape)}" for name, tensor in example.tensors.items()])
    found = _from_crash(failure.crash) if failure.crash else _from_error(module, failure)
    notes = (*found.notes, *_inside(failure.call), f"the module fails in torch when {inputs}")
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
    span, link = forward_span(module), error.__traceback__
    while link:
        code = link.tb_frame.f_code
        span, link = (
            Place(code, link.tb_lasti).span if is_users_file(code.co_filename) else span,
            link.tb_next,
        )
    return Diagnostic(
        "E_IMPORT", f"the module raises {traceback.format_exception_only(error)[0].strip()}", span
    )


def _inside(call: ModuleCall) -> list[str]:
    return [f"in `{call.path}`, a {type(call.module).__name__}"] if call.path else []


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
    return []
