"""Runs Graphviz."""

import shutil
import subprocess

_PIXELS_PER_INCH = 192
_MISSING = """\
{format} pictures need Graphviz, and its `dot` is not on the PATH. Install it with one of
  apt install graphviz
  brew install graphviz
  winget install Graphviz.Graphviz
Mermaid and .dot need nothing."""


class GraphvizError(Exception):
    """Graphviz is missing, or failed."""


def render(dot: str, format: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise GraphvizError(_MISSING.format(format=format.upper()))
    command = [program, f"-T{format}"]
    if format == "png":
        command.append(f"-Gdpi={_PIXELS_PER_INCH}")
    result = subprocess.run(command, input=dot.encode(), capture_output=True)
    if result.returncode or not result.stdout:
        reason = result.stderr.decode(errors="replace").strip() or f"exit status {result.returncode}"
        raise GraphvizError(f"Graphviz failed: {reason}")
    return result.stdout
