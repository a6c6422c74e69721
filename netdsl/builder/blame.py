"""What a condition remembers of its source. Explaining it is put off until it fails."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from netdsl.builder.drafts import Frame, OpStep, Tensor
from netdsl.diagnostics.diagnostic import Label
from netdsl.diagnostics.source import Span
from netdsl.shapes.dims import Dim


class Blame(NamedTuple):
    span: Span
    frame: Frame | None
    #: `{0}` and `{1}` stand for `left` and `right`.
    message: str
    left: Dim
    right: Dim
    #: The tensors whose shapes are shown.
    tensors: Sequence[Tensor] = ()
    step: OpStep | None = None
    argument: str | None = None
    #: Tells whether the layer would pass with another value of that argument.
    would_pass: Callable[[str, int], bool] | None = None


class Origin(NamedTuple):
    """The layer that left a width open."""

    step: OpStep
    what: str
    argument: str | None = None

    @property
    def label(self) -> Label:
        return Label(self.step.span, f"{self.what} is left open here")
