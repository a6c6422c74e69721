"""Writing files so that a failure leaves the old one whole."""

import os
import shutil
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


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with replacing(path) as temporary, open(temporary, "w", encoding="utf-8", newline="") as file:
        file.write(text)
