"""Notices that a file has changed on disk."""

import os


def file_version(path: str) -> object:
    """Differs after a file is written, replaced, made or removed."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
