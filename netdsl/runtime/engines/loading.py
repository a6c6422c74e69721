"""Imports the engines so that they report nothing, and hands them a graph."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

Engine = Literal["openvino", "onnxruntime", "torch"]
TITLES = {"openvino": "OpenVINO", "onnxruntime": "ONNX Runtime", "torch": "torch"}
#: Each engine sends usage events unless it finds this variable while it is imported.
_OPT_OUTS = {"openvino": "OPENVINO_TELEMETRY_OPTOUT", "onnxruntime": "ORT_DISABLE_TELEMETRY"}
#: It has an entry in a process that was forked from one with an engine, whose threads it did not inherit.
FORKED: list[bool] = []


class Unsupported(Exception):
    """Why an engine cannot take a model, which then runs on torch."""


def is_installed(engine: str) -> bool:
    return all(map(find_spec, (engine, "onnx", "onnxscript", "threadpoolctl")))


@cache
def load(engine: str) -> Any:
    """The user's environment and files are left as they were."""
    variable = _OPT_OUTS[engine]
    before = os.environ.get(variable)
    os.environ[variable] = "1"
    try:
        module = import_module(engine)
        if engine == "onnxruntime":
            # The user may have imported it first, with its reports on.
            module.disable_telemetry_events()
    finally:
        if before is None:
            del os.environ[variable]
        else:
            os.environ[variable] = before
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: FORKED.append(True))
    return module


@contextmanager
def as_file(onnx: Any) -> Iterator[str]:
    """The weights stand beside the graph, since a graph in memory is limited to 2 GB."""
    from onnx_ir.passes.common import NameFixPass
    from onnxscript import ir

    # A node that was added may have got the name of an input.
    NameFixPass()(onnx)
    with tempfile.TemporaryDirectory(prefix="netdsl-") as folder:
        ir.save(onnx, path := os.path.join(folder, "model.onnx"), external_data="weights")
        yield path


@contextmanager
def refusals_of(engine: str) -> Iterator[None]:
    """Neither engine has one class for its errors. Their last line has the cause."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        text = str(error).strip() or type(error).__name__
        lacked = re.search(r"(?:an implementation for|rule found for operations:) ([\w.]+)", text)
        cause = f"has no {lacked[1]} for these types" if lacked else f"failed: {text.splitlines()[-1]}"
        raise Unsupported(f"{TITLES[engine]} {cause}") from error
