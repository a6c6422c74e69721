"""The peers of `freeze`: the file of `netdsl.export` on each engine, at the engine's best settings."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import onnx
import torch
from measuring import Timing, scratch_folder
from torch import Tensor, nn

import netdsl
from netdsl.runtime.engines.loading import load

Inputs = Mapping[str, Tensor]
Run = Callable[[], object]
ENGINES = ("ONNX Runtime", "OpenVINO")
# NNCF looks at it each time that it would send an event.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


def exported(model: nn.Module, given: Sequence[str] = ()) -> Path:
    path = Path(tempfile.mkdtemp(dir=scratch_folder())) / "model.onnx"
    netdsl.export(model, path, given=given)
    return path


def arrays_of(inputs: Inputs) -> dict[str, Any]:
    return {name: x.numpy() for name, x in inputs.items()}


def onnx_runtime(path: Path, inputs: Inputs) -> Run:
    runtime = load("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # A pool that spins for longer is no faster, and would take the cores from the next contender.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    for value in onnx.load(path, load_external_data=False).graph.input:
        for axis, size in zip(value.type.tensor_type.shape.dim, inputs[value.name].shape, strict=True):
            if axis.dim_param:
                options.add_free_dimension_override_by_name(axis.dim_param, size)
    session, arrays = runtime.InferenceSession(path, options), arrays_of(inputs)
    return lambda: session.run(None, arrays)


def openvino(path: Path, inputs: Inputs, calibration: Sequence[Inputs] = (), **quantizing: Any) -> Run:
    """At fixed sizes, and with no copy of inputs or outputs. With `calibration` it is int8, by NNCF."""
    core, arrays = load("openvino").Core(), arrays_of(inputs)
    model = core.read_model(path)
    if calibration:
        import nncf

        batches = nncf.Dataset(list(map(arrays_of, calibration)))
        model = nncf.quantize(model, batches, subset_size=len(calibration), **quantizing)
    fixed = model.clone()
    fixed.reshape({name: list(x.shape) for name, x in inputs.items()})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    try:
        request = core.compile_model(fixed, "CPU", settings).create_infer_request()
    except RuntimeError:
        print("OpenVINO cannot compile it for these sizes, and so takes any size")
        request = core.compile_model(model, "CPU", settings).create_infer_request()
    for name, array in arrays.items():
        request.set_tensor(name, load("openvino").Tensor(array, shared_memory=True))
    return lambda: request.infer(share_outputs=True)


def float32_engines(path: Path, inputs: Inputs) -> dict[str, Run]:
    """Without one that cannot run the file."""
    runs = {}
    for name, start in zip(ENGINES, (onnx_runtime, openvino), strict=True):
        try:
            (run := start(path, inputs))()
            runs[name] = run
        except Exception as error:
            print(f"{name} cannot run it: {str(error).strip().splitlines()[-1]}")
    return runs


def nncf_int8(
    path: Path, inputs: Inputs, calibration: Sequence[Inputs], is_transformer: bool
) -> dict[str, Run]:
    if not find_spec("nncf"):
        return {}
    import nncf

    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    return {"OpenVINO int8": openvino(path, inputs, calibration, model_type=kind)}


def better_engine(timings: Mapping[str, Timing]) -> Timing:
    """The floor for `freeze`."""
    return min((timings[name] for name in ENGINES if name in timings), key=lambda timing: timing.median)
