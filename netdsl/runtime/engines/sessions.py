"""The two engines behind one interface: arrays in, arrays out, from any thread."""

import math
import os
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any, Protocol

import numpy as np
import torch

from netdsl.runtime.engines.choosing import MANY_WEIGHTS
from netdsl.runtime.engines.exactness import EXACT
from netdsl.runtime.engines.loading import Unsupported, as_file, load
from netdsl.runtime.engines.pointwise import use_convolutions
from netdsl.runtime.engines.processor import has_avx512, is_capped_below_vnni, is_x86
from netdsl.runtime.engines.recycling import Recycler
from netdsl.runtime.engines.rewrites import rewrite
from netdsl.runtime.engines.winograd import use_winograd

Arrays = list[np.ndarray[Any, Any]]
Shapes = Sequence[tuple[int, ...]]
Run = Callable[[Arrays], Arrays]


class Session(Protocol):
    def runner(self, outputs: Shapes) -> Run:
        """For inputs of any size that give outputs of these shapes."""

    def compiled_for(self, inputs: Shapes, outputs: Shapes) -> Run:
        """For inputs of exactly these shapes. It may hold another copy of the weights."""


class OnnxRuntime:
    def __init__(self, onnx: Any) -> None:
        self.onnx = onnx
        self.any_size = self._start({})

    def runner(self, outputs: Shapes) -> Run:
        return self.any_size

    def compiled_for(self, inputs: Shapes, outputs: Shapes) -> Run:
        declared = [size for value in self.onnx.graph.inputs for size in value.shape]
        axes = zip(declared, chain(*inputs), strict=True)
        return self._start(
            {str(free): size for free, size in axes if not isinstance(free, int)}, is_fixed=True
        )

    def _start(self, sizes: dict[str, int], is_fixed: bool = False) -> Run:
        runtime, graph = load("onnxruntime"), self.onnx.graph
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Errors are raised anyway, and most are answered by running torch instead.
        options.log_severity_level = 4
        # It would keep a plan of memory for every size that it has seen.
        options.enable_mem_pattern = is_fixed
        for name, size in sizes.items():
            options.add_free_dimension_override_by_name(name, size)
        # Its threads stay awake for a call that follows at once, and then leave the cores to the caller.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "200")
        with as_file(self.onnx) as path:
            run = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run
        inputs, outputs = ([value.name for value in values] for values in (graph.inputs, graph.outputs))
        if len(inputs) == 1:
            return lambda arrays: run(outputs, {inputs[0]: arrays[0]})
        return lambda arrays: run(outputs, dict(zip(inputs, arrays, strict=True)))


class OpenVino:
    def __init__(self, onnx: Any) -> None:
        self.model = read_with_openvino(onnx)
        self.recyclers = [Recycler(value.dtype.numpy()) for value in onnx.graph.outputs]
        self.any_size = Requests(self.model)

    def runner(self, outputs: Shapes) -> Run:
        return self._runner(self.any_size, outputs)

    def compiled_for(self, inputs: Shapes, outputs: Shapes) -> Run:
        fixed = self.model.clone()
        fixed.reshape({at: list(shape) for at, shape in enumerate(inputs)})
        rewrite(fixed)
        use_winograd(fixed)
        if has_avx512():
            use_convolutions(fixed)
        return self._runner(Requests(fixed), outputs)

    def _runner(self, requests: "Requests", shapes: Shapes) -> Run:
        layouts = list(zip(self.recyclers, shapes, strict=True))

        def run(inputs: Arrays) -> Arrays:
            if any(x.dtype.kind == "i" and not -EXACT < x.min() <= x.max() < EXACT for x in inputs):
                raise OverflowError("OpenVINO would round these integers, or drop their high bits")
            outputs = [recycler.take(shape) for recycler, shape in layouts]
            request = requests.take()
            infer(request, inputs, outputs)
            requests.give_back(request)
            return list(map(Recycler.lend, self.recyclers, outputs))

        return run


class Requests:
    """A compiled OpenVINO model. A request serves one thread at a time, and is then used again."""

    def __init__(self, model: Any) -> None:
        openvino = load("openvino")
        constants = [op.output(0) for op in model.get_ops() if op.get_type_name() == "Constant"]
        has_bfloat16 = any(each.element_type == openvino.Type.bf16 for each in constants)
        is_large = sum(math.prod(each.shape) for each in constants) >= MANY_WEIGHTS
        settings = {
            # By default it would compute in bfloat16 and keep keys and values in 8 bits.
            "INFERENCE_PRECISION_HINT": openvino.Type.dynamic if has_bfloat16 else openvino.Type.f32,
            "KV_CACHE_PRECISION": openvino.Type.f32,
            # Beside 8-bit weights, it rounds activations in groups of this many. A small model gains nothing,
            # and under a cap it would still ask for VNNI, fail, and end the process later.
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 16 if is_large and not is_capped_below_vnni() else 0,
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "ENABLE_CPU_PINNING": False,
            # It keeps this many kernels for the sizes that it has seen.
            "CPU_RUNTIME_CACHE_CAPACITY": 1024,
        }
        if sum(map(_is_tiny_product, model.get_ops())) > 1:
            # OpenVINO 2026.5 fuses a chain of these, and on some graphs that ends the process.
            settings["SNIPPETS_MODE"] = "DISABLE"
        try:
            self.compiled = _core().compile_model(model, "CPU", settings)
        except RuntimeError:
            # Its generator of fused kernels fails on some graphs that the plain kernels run.
            self.compiled = _core().compile_model(model, "CPU", settings | {"SNIPPETS_MODE": "DISABLE"})
        _require_safe_norms(self.compiled)
        self.idle: list[Any] = []
        self.give_back = self.idle.append

    def take(self) -> Any:
        try:
            return self.idle.pop()
        except IndexError:
            return self.compiled.create_infer_request()


def _require_safe_norms(compiled: Any) -> None:
    """With its AVX2 kernels, OpenVINO 2026.5 ends the process in a norm over other widths."""
    if not is_x86() or has_avx512():
        return
    for op in compiled.get_runtime_model().get_ops():
        if op.get_rt_info()["layerType"].astype(str) == "MVN":
            width = list(op.get_output_partial_shape(0))[-1]
            if width.is_dynamic or width.get_length() % 16:
                raise Unsupported("without AVX-512, OpenVINO needs a multiple of 16 for the width of a norm")


def _is_tiny_product(op: Any) -> bool:
    if op.get_type_name() != "MatMul":
        return False
    shapes = op.get_input_partial_shape(0), op.get_output_partial_shape(0)
    sizes = [list(shape.to_shape()) for shape in shapes if shape.is_static]
    return len(sizes) == 2 and all(len(size) == 2 and size[0] <= 8 and size[1] <= 256 for size in sizes)


def infer(request: Any, inputs: Arrays, outputs: Arrays) -> None:
    """The engine reads and writes the arrays themselves."""
    tensor = load("openvino").Tensor
    # The last is the alarm. OpenVINO can stop at a failed operator without raising an error.
    outputs[-1].fill(np.nan)
    for at, array in enumerate(outputs):
        request.set_output_tensor(at, tensor(array, shared_memory=True))
    # Passing them to `infer` would take several times as long.
    dense = [array if array.flags.carray else array.copy() for array in inputs]
    for at, array in enumerate(dense):
        request.set_input_tensor(at, tensor(array, shared_memory=True))
    request.infer(share_outputs=True)


@cache
def _core() -> Any:
    core = load("openvino").Core()
    # Windows cannot remove a file that is mapped.
    core.set_property({"ENABLE_MMAP": os.name == "posix"})
    return core


def read_with_openvino(onnx: Any) -> Any:
    from netdsl.runtime.engines.alarms import watching_large_integers

    with as_file(watching_large_integers(onnx)) as path:
        model = _core().read_model(path)
    rewrite(model)
    return model


SESSIONS: dict[str, Callable[[Any], Session]] = {"onnxruntime": OnnxRuntime, "openvino": OpenVino}
