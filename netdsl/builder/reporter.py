"""Collects diagnostics, each once, with the calls and iterations that led to it."""

from typing import Any

from netdsl import limits
from netdsl.builder.drafts import Frame, OpStep
from netdsl.builder.failures import POISON, AlreadyReported
from netdsl.builder.quoting import describe
from netdsl.diagnostics.diagnostic import Diagnostic, Refusal
from netdsl.diagnostics.source import Span

_MOST_NOTES = 8


class Reporter:
    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []
        #: The innermost block call or loop iteration that is under way.
        self.frame: Frame | None = None
        #: Whether part of the program did not run, so that nothing can be called unused or missing.
        self.incomplete = False
        #: The composite layer being expanded. Errors inside it belong to it.
        self.composite: OpStep | None = None
        self._reported: set[object] = set()

    def report(self, problem: Diagnostic | Refusal, frame: Frame | None) -> None:
        """Records a problem, unless it is an earlier one again, from another iteration or call."""
        diagnostic = problem.diagnostic if isinstance(problem, Refusal) else problem
        if self.composite:
            texts = tuple(fix._replace(edits=()) for fix in diagnostic.fixes)
            message = f"inside `{self.composite.operation.operator.name}`: {diagnostic.message}"
            diagnostic = Diagnostic(diagnostic.code, message, self.composite.span, fixes=texts)
            frame = self.composite.frame
        frames = []
        while frame:
            frames.append(frame)
            frame = frame.outer
        place = diagnostic.code, diagnostic.span
        callers = tuple(frame.span for frame in frames if frame.iteration is None)
        keys = {(*place, diagnostic.message), (*place, *callers)}
        if self._reported.isdisjoint(keys):
            notes = [_note(frame, diagnostic.span) for frame in frames[:_MOST_NOTES]]
            self.diagnostics.append(diagnostic._replace(notes=(*diagnostic.notes, *notes), callers=callers))
        self._reported |= keys
        if diagnostic.severity != "error" or len(self.diagnostics) < limits.ERRORS:
            return
        if sum(found.severity == "error" for found in self.diagnostics) >= limits.ERRORS:
            raise limits.LimitExceeded(f"checking stops after {limits.ERRORS} errors")

    def fail(self, error: Refusal | AlreadyReported) -> Any:
        """Reports a failed evaluation, and returns the value that stands for its result."""
        self.incomplete = True
        if isinstance(error, Refusal):
            self.report(error, self.frame)
        return POISON

    def has_errors(self) -> bool:
        return any(diagnostic.severity == "error" for diagnostic in self.diagnostics)


def _note(frame: Frame, error: Span) -> str:
    where = f"line {frame.span.line}"
    if frame.span.source is not error.source:
        where = f"{frame.span.source.name}, {where}"
    if frame.iteration is None:
        return f"in the call `{frame.span.brief}` at {where}"
    binding = f", where {frame.variable.brief} = {describe(frame.item)}" if frame.variable else ""
    return f"in iteration {frame.iteration + 1} of the loop at {where}{binding}"
