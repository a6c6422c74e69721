"""The docstring of a generated file: where it came from, with which flags, and what it needs."""

import os
import re
import shlex

from netdsl.codegen.printing import literal
from netdsl.diagnostics.wording import listing
from netdsl.evaluator.options import Options
from netdsl.ir.graph import Graph

_OLDEST = {"Python": "3.10", "torch": "2.5"}


def build_flags(graph: Graph, options: Options, class_name: str, generate: bool, optimize: bool) -> list[str]:
    """What `netdsl build` would be given for the same file."""
    flags = [("--input-shape", shape) for shape in options.input_shapes]
    flags += [("--output-shape", shape) for shape in options.output_shapes]
    flags += [("--set", f"{name}={graph.params[name]}") for name in sorted(options.params)]
    flags += [("--dim", f"{name}={options.dims[name]}") for name in sorted(options.dims)]
    # Not from the options, where a restored network always has one.
    if graph.dtype != "float32" or re.search(r"\bdtype *:", graph.source.text):
        flags.append(("--dtype", graph.dtype))
    if class_name != "Model":
        flags.append(("--class-name", class_name))
    switches = {"--generate": generate, "--optimize": optimize}
    return [*map(shlex.join, flags), *(switch for switch, is_on in switches.items() if is_on)]


def docstring(graph: Graph, flags: list[str], packages: list[str]) -> str:
    origin = re.sub(r"[^\w.+-]+", "_", os.path.basename(graph.source.path or ""), flags=re.ASCII)
    needs = [f"{name} {_OLDEST[name]}+" if name in _OLDEST else name for name in ("Python", *packages)]
    lines = [f"The network in {origin or 'a netdsl program'}. It needs only {listing(needs)}.", ""]
    lines.append(f"Flags of `netdsl build`: {' '.join(flags) or 'none'}")
    return '"""' + "".join(f"{escaped(line)}\n" for line in lines) + '"""'


def escaped(line: str) -> str:
    """As it must stand inside triple quotes."""
    return literal(line)[1:-1]
