"""What exporting needs around it: a model of its own, one thread at a time, quiet, and word of progress."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from threading import RLock

import torch
from torch import nn

from netdsl.runtime.engines.loading import Unsupported
from netdsl.runtime.exporting import ExportError
from netdsl.runtime.hooks import is_customized
from netdsl.runtime.origin import network_of
from netdsl.runtime.progress import announce

#: torch's tracers patch global state, so only one thread prepares an engine at a time.
LOCK = RLock()
#: From here on, preparing takes more than a few seconds.
_MANY_WEIGHTS = 2**24


def show_progress(model: nn.Module, stage: str) -> None:
    if network_of(model).graph.parameter_count >= _MANY_WEIGHTS:
        announce("netdsl.freeze", stage)


def require_exportable(model: nn.Module) -> None:
    """An engine runs no Python, so code that netdsl does not know would be passed over."""
    graph = network_of(model).graph
    if graph.externs:
        raise Unsupported(f"`{next(iter(graph.externs))}` is an extern block")
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_cpu:
            raise Unsupported(f"the model is on {tensor.device}")
    dtypes = {str(weight.dtype).removeprefix("torch.") for weight in model.parameters()} | {graph.dtype}
    if others := dtypes - {"float32"}:
        raise Unsupported(f"the model is in {min(others)}")
    known = ("torch.nn.", "netdsl.", "peft.", type(model).__module__)
    for path, layer in model.named_modules():
        if is_customized(layer):
            raise Unsupported(f"`{path}` has a hook" if path else "the model has a hook")
        if not type(layer).__module__.startswith(known):
            raise Unsupported(f"`{path}` is a layer of your own")


def twin_of(model: nn.Module) -> nn.Module:
    """Tracing swaps a model's weights for fake ones, which other threads must not see."""
    twin = deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})
    for layer in twin.modules():
        vars(layer)["is_for_an_engine"] = True
    return twin


@contextmanager
def exporting(model: nn.Module, what: str) -> Iterator[None]:
    """torch's exporter warns of much that a user of `freeze` can do nothing about."""
    show_progress(model, f"exporting {what}")
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
            yield
    except ExportError as error:
        # The advice after the semicolon is for those who want a file.
        raise Unsupported(str(error).partition("; ")[0]) from error
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
