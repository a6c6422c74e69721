"""Writing files so that a failure leaves the old one whole."""

import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Gives a temporary path to write, which takes the place of `path` if all goes well."""
    if os.path.exists(path) and not os.path.isfile(path):
        # A device or a pipe must be written to, not replaced.
        yield os.fspath(path)
        return
    target = os.path.realpath(path)
    temporary = os.path.join(
        os.path.dirname(target), f".{os.urandom(6).hex()}.{os.path.basename(target)[-100:]}"
    )
    try:
        with removed_on_termination(temporary):
            yield temporary
        with suppress(FileNotFoundError):
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    except OSError as error:
        if error.filename == temporary:
            error.filename = os.fspath(path)
        raise
    finally:
        with suppress(OSError):
            os.remove(temporary)


@contextmanager
def removed_on_termination(path: str) -> Iterator[None]:
    """By default these signals end the process at once, and no `finally` runs."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def remove_and_end(number: int, frame: object) -> None:
        with suppress(OSError):
            shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    unhandled = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, remove_and_end)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as temporary, open(temporary, "w", encoding="utf-8", newline="") as file:
        file.write(text)
