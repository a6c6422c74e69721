"""Writing files so that a failure leaves the old one whole."""

import errno
import os
import re
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import BinaryIO

_OPEN_FILES = "/proc/self/fd"
_ENDING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Gives a temporary path to write, which takes the place of `path` if all goes well."""
    if os.path.exists(path) and not os.path.isfile(path):
        # A device or a pipe must be written to, not replaced.
        yield os.fspath(path)
        return
    target = os.path.realpath(path)
    temporary = _hidden_path(*os.path.split(target))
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


def _hidden_path(folder: str, name: str) -> str:
    return os.path.join(folder, f".{os.urandom(6).hex()}.{name[-100:]}")


@contextmanager
def opened_to_replace(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """For large files. On Linux it has no name until it is whole, so even a killed process leaves nothing."""
    with replacing(path) as temporary:
        unnamed = _unnamed_file(os.path.dirname(temporary))
        with open(temporary if unnamed is None else unnamed, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed is not None:
                # With any `src_dir_fd`, Python calls `linkat`, which follows the link to the file.
                os.link(f"{_OPEN_FILES}/{unnamed}", temporary, src_dir_fd=unnamed)


def _unnamed_file(folder: str) -> int | None:
    """Not every file system has them."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666) if os.path.isdir(_OPEN_FILES) else None
    except (AttributeError, OSError):
        return None


@contextmanager
def filling_folder(path: str | os.PathLike[str], outdates: re.Pattern[str], last: str) -> Iterator[str]:
    """Gives a temporary folder whose files go to `path` once all are written: all of them, or none.

    A new folder appears at once. An old one keeps its other files, apart from those that `outdates` matches.
    Where there are no links, it lacks the file `last` while the rest are exchanged, so that no reader takes
    old and new for a whole.
    """
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isdir(target):
        raise NotADirectoryError(errno.ENOTDIR, "Not a folder", os.fspath(path))
    os.makedirs(os.path.dirname(target), exist_ok=True)
    parent, name = os.path.split(target)
    staging = _hidden_path(target if os.path.isdir(target) else parent, name)
    try:
        with removed_on_termination(staging):
            os.mkdir(staging)
            yield staging
        if not os.path.exists(target):
            os.rename(staging, target)
            return
        new = sorted(os.listdir(staging), key=last.__eq__)
        old = [name for name in os.listdir(target) if name in new or outdates.fullmatch(name)]
        with _signals_put_off():
            if links := _linked_copy(target, old):
                _switch(target, links, staging, sorted({*old, *new}))
            else:
                _exchange(target, sorted(old, key=last.__ne__), staging, new)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _linked_copy(target: str, names: list[str]) -> str | None:
    """A hidden folder whose link `current` leads to these files. Not every file system has links."""
    if os.name != "posix":  # Windows cannot replace a link to a folder.
        return None
    links = _hidden_path(target, "links")
    try:
        os.makedirs(os.path.join(links, "old"))
        os.symlink("old", os.path.join(links, "current"))
        for name in names:
            if os.path.exists(file := os.path.realpath(os.path.join(target, name))):
                os.link(file, os.path.join(links, "old", name))
    except OSError:
        shutil.rmtree(links, ignore_errors=True)
        return None
    return links


def _switch(target: str, links: str, staging: str, names: list[str]) -> None:
    """Every name leads through `current` for a moment, so one renaming replaces all the files."""

    def point(path: str, destination: str) -> None:
        os.symlink(destination, link := _hidden_path(links, "link"))
        os.replace(link, path)

    current = os.path.join(links, "current")
    try:
        os.rename(staging, os.path.join(links, "new"))
        for name in names:
            point(os.path.join(target, name), os.path.join(os.path.basename(links), "current", name))
        point(current, "new")
    finally:
        for name in names:
            if os.path.exists(os.path.join(current, name)):
                os.replace(os.path.join(current, name), os.path.join(target, name))
            elif os.path.islink(os.path.join(target, name)):
                os.remove(os.path.join(target, name))
        shutil.rmtree(links, ignore_errors=True)


def _exchange(target: str, old: list[str], staging: str, new: list[str]) -> None:
    """If even undoing it fails, or the process is killed, the old files are left in a hidden folder."""
    aside = _hidden_path(target, "old")
    os.mkdir(aside)
    moves = [(os.path.join(target, name), os.path.join(aside, name)) for name in old]
    moves += [(os.path.join(staging, name), os.path.join(target, name)) for name in new]
    done = []
    try:
        for source, destination in moves:
            os.rename(source, destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            os.rename(destination, source)
        os.rmdir(aside)
        raise
    shutil.rmtree(aside, ignore_errors=True)
    os.rmdir(staging)


@contextmanager
def _signals_put_off() -> Iterator[None]:
    """Only the main thread can handle signals."""
    is_main, received = threading.current_thread() is threading.main_thread(), []
    numbers = [
        number for number in (signal.SIGINT, *_ENDING) if is_main and signal.getsignal(number) is not None
    ]
    handlers = {n: signal.signal(n, lambda number, frame: received.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)


@contextmanager
def _removed_by_watcher(path: str) -> Iterator[None]:
    """Only the main thread can handle signals, so a shell waits for word that this one has finished."""
    from subprocess import PIPE, Popen

    command = ["/bin/sh", "-c", 'read -r line || rm -rf -- "$0"', path]
    with Popen(command, stdin=PIPE, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.communicate(b"\n")


@contextmanager
def removed_on_termination(path: str) -> Iterator[None]:
    """By default these signals end the process at once, and no `finally` runs."""
    if threading.current_thread() is not threading.main_thread():
        with _removed_by_watcher(path) if os.path.exists("/bin/sh") else nullcontext():
            yield
        return

    def remove_and_end(number: int, frame: object) -> None:
        with suppress(OSError):
            shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    unhandled = [number for number in _ENDING if signal.getsignal(number) is signal.SIG_DFL]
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
