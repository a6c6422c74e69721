"""Finds the programs under a folder."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from netdsl.tools.usage import UsageError

_HEAD_BYTES = 64 * 1024
#: KiCad, SPICE, PADS, Protel, Pajek and XML files open with punctuation. SPICE may open with a title instead.
_FOREIGN = re.compile(rb"(?im)\A(?:\s|#[^\n]*+|[\x80-\xff])*+(?:[(*\[<!.{$;|]|net\s*\{)|^\.ends?\s*$")
_STATEMENT = re.compile(rb"(?m)^(?:(?:input|output|param|def|from|for)\b|[a-z_]\w*(?:\(| *=))")


def net_files(paths: Iterable[str]) -> list[str]:
    """The paths, with each folder replaced by the programs under it."""
    files = []
    for path in paths:
        if not os.path.isdir(path):
            files.append(path)
        elif found := sorted(_under(path)):
            files += [file for file in found if not is_netlist(file)]
        else:
            raise UsageError(f"{path} holds no .net files, apart from any that are hidden or git ignores")
    return files


def is_netlist(path: str) -> bool:
    """Whether a file is plainly another tool's. One that might be a broken program is not."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                # LTspice writes UTF-16.
                head = file.read(_HEAD_BYTES).replace(b"\0", b"")
            return bool(_FOREIGN.search(head)) and not _STATEMENT.search(head)
    return False


def _under(folder: str) -> Iterator[str]:
    ignored: set[str] = set()
    for root, folders, names in os.walk(folder):
        if root == folder or ".git" in folders or ".git" in names:
            ignored |= _ignored_by_git(root)
        wanted = {
            name
            for name in (*folders, *names)
            if not name.startswith(".") and os.path.normpath(os.path.join(root, name)) not in ignored
        }
        folders[:] = wanted.intersection(folders) - {"site-packages", "node_modules"}
        yield from (os.path.join(root, name) for name in names if name.endswith(".net") and name in wanted)


def _ignored_by_git(folder: str) -> set[str]:
    """Nothing, outside a repository or without git."""
    import subprocess

    # A repository's `fsmonitor` setting names a program to run.
    command = "git -c core.fsmonitor=false ls-files -z --others --ignored --exclude-standard --directory"
    # Inside a git hook these point at the top folder, whichever folder git is started in.
    environment = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    try:
        listed = subprocess.run(command.split(), cwd=folder, env=environment, capture_output=True).stdout
    except OSError:
        return set()
    return {os.path.normpath(os.path.join(folder, name)) for name in os.fsdecode(listed).split("\0")}
