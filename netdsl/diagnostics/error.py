"""The exception of a failed check."""

from collections.abc import Sequence

from netdsl.diagnostics.diagnostic import Diagnostic


class CheckError(Exception):
    """A program did not pass. Its text is the full report."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        #: Every error and warning, in source order.
        self.diagnostics = tuple(diagnostics)
        super().__init__(self.diagnostics)

    @property
    def code(self) -> str:
        """The code of the first error, such as `E_CONSTRAINT`."""
        return next(found.code for found in self.diagnostics if found.severity == "error")

    def __str__(self) -> str:
        from netdsl.diagnostics.render import plain, render

        return plain(render(self.diagnostics))
