"""Shows that long work is going on."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from netdsl.diagnostics.source import printable

#: Work that is done sooner shows nothing.
_PATIENCE_SECONDS = 5


@contextmanager
def progress(title: str) -> Iterator[Callable[[str], None]]:
    """Call what it gives as each stage begins."""
    start, shown = time.monotonic(), set[str]()

    def report(stage: str) -> None:
        seconds = time.monotonic() - start
        if seconds > _PATIENCE_SECONDS and stage not in shown:
            shown.add(stage)
            announce(title, f"{stage} ({seconds:.0f} s)")

    yield report


def announce(title: str, stage: str) -> None:
    """For a stage that is known beforehand to be long."""
    print(printable(f"{title}: {stage}"), file=sys.stderr, flush=True)
