"""Writes a built model as ONNX or as a `torch.export` archive that takes every size that the model takes."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from netdsl.files import replacing
from netdsl.network import Network
from netdsl.runtime import export_recurrent, export_sizes
from netdsl.runtime.inputs import example_inputs
from netdsl.runtime.origin import network_of, unwrapped

SUFFIXES = (".onnx", ".pt2")
_FIX_IT = "give that dimension a fixed size (--dim NAME=SIZE)"


class ExportError(Exception):
    """torch cannot express a model in the format. The text names the layer, where one is to blame."""


def check_destination(path: str, *, external_data: bool) -> None:
    """Raises what `export` would raise on account of its path, so that nobody waits for a model first."""
    if not path.endswith(SUFFIXES):
        raise ValueError(f"{path} must end in {' or '.join(SUFFIXES)}, which chooses the format")
    if external_data and not path.endswith(".onnx"):
        raise ValueError("only ONNX can keep its weights in a file of their own")
    if path.endswith(".onnx") and not all(map(find_spec, ("onnx", "onnxscript"))):
        raise ImportError("writing ONNX needs more packages: pip install 'netdsl[onnx]'")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise FileNotFoundError(f"there is no folder {folder}")
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path} is a folder")


def export(model: nn.Module, path: str | os.PathLike[str], *, external_data: bool = False) -> list[str]:
    """Writes a model as it runs in eval mode to a `.onnx` or `.pt2` file, and returns the paths written.

    ONNX weights go to `PATH.data` if they are too large for one file, or with `external_data`.
    """
    path = os.fspath(path)
    check_destination(path, external_data=external_data)
    folder, name = os.path.split(path)
    # An ONNX file names its data file, so both are written under their final names, in a folder aside.
    with tempfile.TemporaryDirectory(prefix=".netdsl-", dir=folder or ".") as staging:
        program, staged = exported_program(model), os.path.join(staging, name)
        if path.endswith(".onnx"):
            _to_onnx(program, network_of(model)).save(staged, external_data=external_data)
        else:
            with _blaming("as an archive"), open(staged, "wb") as file:
                torch.export.save(program, file)
        names = sorted(os.listdir(staging))
        for each in reversed(names):
            with replacing(os.path.join(folder, each)) as temporary:
                shutil.move(os.path.join(staging, each), temporary)
    return [os.path.join(folder, each) for each in names]


def exported_program(model: nn.Module) -> ExportedProgram:
    """`torch.export.export` of a model in eval mode, with each free dimension dynamic over its range."""
    network, model = network_of(model), unwrapped(model)
    inputs = _tracing_inputs(network, model)
    with _evaluating(model), export_recurrent.kernels_kept_whole(), _blaming("with torch.export", model):
        program = torch.export.export(
            model,
            inputs,
            dynamic_shapes=export_sizes.dynamic_shapes(network.graph),
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    for node, sizes in export_sizes.broken_assumptions(program, network.graph).items():
        raise ExportError(
            f"cannot export {_layer_of(node)} for every size: its code depends on a free dimension, and what "
            f"was traced does not hold at {', '.join(f'{name} = {size}' for name, size in sizes.items())}; "
            f"{_FIX_IT}"
        )
    export_sizes.admit_axes_of_one(program, network.graph)
    export_sizes.guard_divisibility(program, network.graph)
    return program


def _tracing_inputs(network: Network, model: nn.Module) -> tuple[Tensor, ...]:
    """On the device and in the dtype that the model has now."""
    if (sizes := export_sizes.tracing_sizes(network.graph)) is None:
        raise ExportError(f"found no sizes to trace with that meet {', '.join(network.requires)}; {_FIX_IT}")
    declared = getattr(torch, network.graph.dtype)
    weight = next(model.parameters(), torch.empty(0, dtype=declared))
    if weight.is_meta:
        raise ValueError("a model on the meta device has no weights to export")
    inputs = example_inputs(network, sizes, str(weight.device))
    return tuple(x.to(weight.dtype) if x.dtype == declared else x for x in inputs)


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _to_onnx(program: ExportedProgram, network: Network) -> "torch.onnx.ONNXProgram":
    from onnxscript import ir

    axis_names = [
        {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for spec in network.inputs.values()
    ]
    with export_recurrent.kernels_kept_whole(), _blaming("to ONNX"):
        onnx = torch.onnx.export(
            program,
            input_names=list(network.inputs),
            output_names=[f"{name}_out" if name in network.inputs else name for name in network.outputs],
            dynamic_shapes=axis_names,
            custom_translation_table=export_recurrent.onnx_translations(),
            verbose=False,
        )
    assert onnx is not None
    if fixed := export_sizes.pinned_axes(program, network.graph):
        raise ExportError(
            f"cannot export the model to ONNX for every size of {', '.join(fixed)}: torch translates one of "
            f"its layers, such as an adaptive pooling, for one size only; {_FIX_IT}, or write a .pt2 file"
        )
    graph = onnx.model.graph
    for value, spec in zip(graph.outputs, network.outputs.values(), strict=True):
        value.shape = ir.Shape(spec.shape)
    for node in graph.all_nodes():
        # Stack traces, with this machine's paths, would be most of a small file.
        node.metadata_props.clear()
    # ONNX has names for axes, but no ranges.
    onnx.model.metadata_props["netdsl.requires"] = ", ".join(network.requires)
    return onnx


@contextmanager
def _blaming(how: str, model: nn.Module | None = None) -> Iterator[None]:
    """Turns torch's pages of advice into the layer and the first cause."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        paths = {id(module): path for path, module in model.named_modules()} if model is not None else {}
        layer, cause = "the model", error
        for cause in _causes(error):
            layer = _running_layer(cause, paths) or layer
        raise ExportError(f"cannot export {layer} {how}: {_summary(cause)}") from error


def _causes(error: BaseException) -> Iterator[Any]:
    yield error
    if error.__cause__:
        yield from _causes(error.__cause__)


def _running_layer(error: BaseException, paths: Mapping[int, str]) -> str | None:
    """The innermost layer on an error's stack: a module that was running, or a node being translated."""
    layer, trace = None, error.__traceback__
    while trace:
        variables = trace.tb_frame.f_locals
        if path := paths.get(id(variables.get("self"))):
            layer = f"the layer `{path}`"
        elif not paths and isinstance(node := variables.get("node"), torch.fx.Node):
            layer = _layer_of(node)
        trace = trace.tb_next
    return layer


def _layer_of(node: torch.fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    return f"the layer `{paths[-1]}`" if paths else "the model"


def _summary(error: BaseException) -> str:
    text = str(error).strip()
    if missing := re.match(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", text):
        return f"ONNX has nothing for {missing[1]}; a .pt2 file can hold it"
    if fixed := re.match(r"Constraints violated \((.*?)\)", text):
        return f"a layer's code does not hold for every size of {fixed[1].lstrip('_')}; {_FIX_IT}"
    return text.partition("\n")[0] or type(error).__name__
