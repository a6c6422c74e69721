"""Writes a built model as ONNX or as a `torch.export` archive that takes every size that the model takes."""

import logging
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from netdsl.extras import install_advice
from netdsl.files import removed_on_termination, replacing
from netdsl.network import Network
from netdsl.runtime.exporting.patching import pooling_any_length, quick_batch_norms, strides_left_open
from netdsl.runtime.exporting.recurrent import kernels_kept_whole, onnx_translations, without_packing
from netdsl.runtime.exporting.sizes import (
    admit_axes_of_one,
    broken_assumptions,
    dynamic_shapes,
    guard_divisibility,
    pinned_axes,
    tracing_sizes,
)
from netdsl.runtime.inputs import example_inputs
from netdsl.runtime.origin import network_of, unwrapped
from netdsl.runtime.whole_model import is_distributed

SUFFIXES = (".onnx", ".pt2")
#: Pinned, so that a new torch does not change which runtimes open the file. Most ONNX operators that have
#: weights take bfloat16 only from 22 on.
_OPSET, _BFLOAT16_OPSET = 20, 22
_FIX_IT = "give that dimension a fixed size (--dim NAME=SIZE)"

# Every translation would warn of each torchvision operator that it cannot register. No layer uses one.
logging.getLogger("torch.onnx._internal.exporter._registration").addFilter(
    lambda record: not record.getMessage().startswith("torchvision is not installed")
)


class ExportError(Exception):
    """torch cannot express a model in the format. The text names the layer, where one is to blame."""


def check_destination(path: str, *, external_data: bool) -> None:
    """Raises what `export` would raise on account of its path, so that nobody waits for a model first."""
    if not path.endswith(SUFFIXES):
        raise ValueError(f"{path} must end in {' or '.join(SUFFIXES)}, which chooses the format")
    if external_data and not path.endswith(".onnx"):
        raise ValueError("only ONNX can keep its weights in a file of their own")
    if path.endswith(".onnx") and not all(map(find_spec, ("onnx", "onnxscript"))):
        raise ImportError(f"writing ONNX needs more packages; {install_advice('onnx')}")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise FileNotFoundError(f"there is no folder {folder}")
    if os.path.isdir(path):
        raise IsADirectoryError(f"{path} is a folder")


def export(
    model: nn.Module, path: str | os.PathLike[str], *, given: Iterable[str] = (), external_data: bool = False
) -> list[str]:
    """Writes a model as it runs in eval mode to a `.onnx` or `.pt2` file, and returns the paths written.

    The file takes the required inputs, and the optional ones that are named in `given`. ONNX weights go to
    `PATH.data` if they are too large for one file, or with `external_data`.
    """
    path = os.fspath(path)
    check_destination(path, external_data=external_data)
    folder, name = os.path.split(path)
    network = network_of(model).variant(given)
    # An ONNX file names its data file, so both are written under their final names, in a folder aside.
    with (
        tempfile.TemporaryDirectory(prefix=".netdsl-", dir=folder or ".") as staging,
        removed_on_termination(staging),
    ):
        program, staged = _program(model, network), os.path.join(staging, name)
        if path.endswith(".onnx"):
            _guarded(_to_onnx(program, network), network).save(staged, external_data=external_data)
            _validate_onnx(staged)
        else:
            _drop_stack_traces(program)
            with blaming("as an archive"), open(staged, "wb") as file:
                torch.export.save(program, file)
        names = sorted(os.listdir(staging))
        for each in reversed(names):
            with replacing(os.path.join(folder, each)) as temporary:
                shutil.move(os.path.join(staging, each), temporary)
    return [os.path.join(folder, each) for each in names]


def exported_program(model: nn.Module, *, given: Iterable[str] = ()) -> ExportedProgram:
    """`torch.export.export` of a model in eval mode, with each free dimension dynamic over its range."""
    return _program(model, network_of(model).variant(given))


def _program(model: nn.Module, network: Network) -> ExportedProgram:
    """`network` is the variant to trace. Its optional inputs are passed by keyword."""
    if is_distributed(model):
        raise ValueError(
            "a distributed model holds only its shares; write it with `netdsl.save`, and export what "
            "`netdsl.restore` gives"
        )
    whole, model = network_of(model), unwrapped(model)
    parameters = dict(zip(whole.inputs, signature(model.forward).parameters, strict=False))
    keywords = [parameters[name] for name in whole.optional if name in network.inputs]
    if (traced := tracing_sizes(network.graph)) is None:
        raise ExportError(f"found no sizes to trace with that meet {', '.join(network.requires)}; {_FIX_IT}")
    inputs = _inputs(network, model, traced)
    required = len(inputs) - len(keywords)
    with (
        _evaluating(model),
        kernels_kept_whole(),
        quick_batch_norms(),
        pooling_any_length(),
        strides_left_open(),
        without_packing(model),
        blaming("with torch.export", model),
    ):
        program = torch.export.export(
            model,
            inputs[:required],
            dict(zip(keywords, inputs[required:], strict=True)),
            dynamic_shapes=dynamic_shapes(network.graph),
            prefer_deferred_runtime_asserts_over_guards=True,
        )
    for node, sizes in broken_assumptions(program, network.graph).items():
        raise ExportError(
            f"cannot export {_layer_of(node)} for every size: its code depends on a free dimension, and what "
            f"was traced does not hold at {', '.join(f'{name} = {size}' for name, size in sizes.items())}; "
            f"{_FIX_IT}"
        )
    admit_axes_of_one(program, network.graph)
    guard_divisibility(program, network.graph)
    return program


def _drop_stack_traces(program: ExportedProgram) -> None:
    """They hold this machine's paths."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)


def _inputs(network: Network, model: nn.Module, sizes: Mapping[str, int]) -> tuple[Tensor, ...]:
    """On the device and in the dtype that the model has now."""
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


def onnx_model(model: nn.Module, network: Network) -> Any:
    """The ONNX graph of one variant, for a caller that checks the sizes itself."""
    return _to_onnx(_program(model, network), network, keep_weights=True).model


def _to_onnx(
    program: ExportedProgram, network: Network, keep_weights: bool = False
) -> "torch.onnx.ONNXProgram":
    from onnxscript import ir

    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten.fft_irfftn.default):
        if isinstance(node.meta["val"].shape[node.args[2][-1]], torch.SymInt):
            raise ExportError(
                f"cannot export {_layer_of(node)} to ONNX with a free length: ONNX Runtime misjudges the "
                f"size of an inverse transform; {_FIX_IT}, or write a .pt2 file"
            )
    onnx = translate(
        program,
        keep_weights,
        dynamic_shapes=[
            {axis: size for axis, size in enumerate(spec.shape) if isinstance(size, str)}
            for spec in network.inputs.values()
        ],
    )
    if fixed := pinned_axes(program, network.graph):
        raise ExportError(
            f"cannot export the model to ONNX for every size of {', '.join(fixed)}: torch translates one of "
            f"its layers for one size only; {_FIX_IT}, or write a .pt2 file"
        )
    for value, spec in zip(onnx.model.graph.outputs, network.outputs.values(), strict=True):
        value.shape = ir.Shape(spec.shape)
    return onnx


def translate(program: ExportedProgram, keep_weights: bool, **options: Any) -> "torch.onnx.ONNXProgram":
    """To the operators that runtimes get right. The keywords go to `torch.onnx.export`.

    With `keep_weights` no matrix is transposed or cast ahead, which would only copy what an engine packs.
    """
    from netdsl.runtime.exporting.onnx_precision import widen_extreme_factors
    from netdsl.runtime.exporting.onnx_resizing import name_whole_factors
    from netdsl.runtime.exporting.onnx_rules import repair, translations
    from netdsl.runtime.exporting.onnx_simplifying import simplify

    name_whole_factors(program)
    dtypes = {getattr(node.meta.get("val"), "dtype", None) for node in program.graph.nodes}
    with kernels_kept_whole(), quick_batch_norms(), pooling_any_length(), blaming("to ONNX"):
        onnx = torch.onnx.export(
            _with_plain_losses(program),
            custom_translation_table=onnx_translations() | translations(),
            opset_version=_BFLOAT16_OPSET if torch.bfloat16 in dtypes else _OPSET,
            optimize=False,
            verbose=False,
            **options,
        )
        assert onnx is not None
        widen_extreme_factors(onnx.model.graph)
        simplify(onnx.model, keep_weights)
    repair(onnx.model.graph)
    return onnx


def _guarded(onnx: "torch.onnx.ONNXProgram", network: Network) -> "torch.onnx.ONNXProgram":
    """As a file has it, which has no torch to check its sizes or to take over large integers."""
    from netdsl.runtime.exporting.onnx_guards import add_guards
    from netdsl.runtime.exporting.onnx_integers import make_integers_exact

    for node in onnx.model.graph.all_nodes():
        # Stack traces, with this machine's paths, would be most of a small file.
        node.metadata_props.clear()
    make_integers_exact(onnx.model.graph)
    add_guards(onnx.model.graph, network.graph)
    _name_ports(onnx.model, network)
    onnx.model.metadata_props["netdsl.requires"] = ", ".join(network.requires)
    return onnx


def _name_ports(onnx: Any, network: Network) -> None:
    """Comes last, so that each port is a value of its own, and inner values yield their names to them."""
    from onnx_ir.passes.common import NameFixPass

    outputs = [f"{name}_out" if name in network.inputs else name for name in network.outputs]
    ports = [*onnx.graph.inputs, *onnx.graph.outputs]
    for value, name in zip(ports, [*network.inputs, *outputs], strict=True):
        value.name = name
    NameFixPass()(onnx)


def _with_plain_losses(program: ExportedProgram) -> ExportedProgram:
    """torch's translations of the losses over classes lose their smoothing, reduction and soft targets."""
    losses = re.compile(r"aten\.(cross_entropy|nll)_loss")
    if not any(losses.match(str(node.target)) for node in program.graph.nodes):
        return program
    table: Any = torch.export.default_decompositions()
    rules = {op: rule for op, rule in table.items() if losses.match(str(op))}
    decomposed: ExportedProgram = program.run_decompositions(rules)
    return decomposed


def _validate_onnx(path: str) -> None:
    """torch writes an operator even in a dtype that ONNX does not define it for."""
    from onnx import checker, shape_inference

    try:
        checker.check_model(path, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise ExportError(
            f"cannot export the model as valid ONNX: {_summary(error)}; "
            "export it in float32, or write a .pt2 file"
        ) from error


@contextmanager
def blaming(how: str, model: nn.Module | None = None) -> Iterator[None]:
    """Turns torch's pages of advice into the layer and the first cause."""
    try:
        with warnings.catch_warnings():
            # torch warns of its own code: a class that it has deprecated, and its recurrent layers.
            warnings.filterwarnings("ignore", ".*(LeafSpec|_flat_weights)")
            warnings.filterwarnings("ignore", r".*axis name: (\w+) will not be used.*another axis: \1\.")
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
    if type(error).__name__ == "DynamicOutputShapeException":
        return f"torch cannot trace {text}, as the sizes inside it depend on the data; leave that layer out"
    if fixed := re.match(r"Constraints violated \((.*?)\)", text):
        return f"a layer's code does not hold for every size of {fixed[1].lstrip('_')}; {_FIX_IT}"
    return text.partition("\n")[0] or type(error).__name__
