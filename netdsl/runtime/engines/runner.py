"""One variant of a model on an engine, with tensors in and out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from inspect import signature
from math import isfinite, prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from netdsl.codegen.guards import size_requirements
from netdsl.ir.walking import layers_in
from netdsl.network import Network
from netdsl.runtime.engines.checking import distance, random_calls, telling, tensors_of
from netdsl.runtime.engines.choosing import (
    MANY_WEIGHTS,
    MOST_FIXED_WEIGHTS,
    MUCH_WORK,
    engines_for,
    work_for_openvino,
)
from netdsl.runtime.engines.exactness import require_exact_kernels
from netdsl.runtime.engines.loading import TITLES, Unsupported, is_installed, refusals_of
from netdsl.runtime.engines.preparing import LOCK, exporting, require_exportable, show_progress, twin_of
from netdsl.runtime.engines.sessions import SESSIONS, Arrays, Run, Session, Shapes
from netdsl.runtime.exporting.formats import onnx_model
from netdsl.runtime.origin import network_of
from netdsl.shapes.dims import Dim, evaluate
from netdsl.shapes.recovery import recover_sizes

#: The first sizes that an engine sees get programs of their own.
_MOST_FIXED_SIZES = 2
_MOST_PLANS = 512
#: An engine's attention takes memory by the square of the length, and gains nothing by a window.
_LONGEST, _LONGEST_IN_WINDOWS = 4096, 8


class Settings(NamedTuple):
    #: None leaves the choice to the rule.
    engine: str | None
    is_quantized: bool
    #: How far an engine's results may be from torch's.
    tolerance: float


class Runner:
    """Raises `Unsupported` if no engine gives the model's results. `given` names the optional inputs."""

    def __init__(self, model: nn.Module, given: Sequence[str], settings: Settings) -> None:
        from netdsl.runtime.engines.alarms import add_alarm
        from netdsl.runtime.engines.packing import skip_dead_positions
        from netdsl.runtime.engines.rows import flatten_pixels

        require_exportable(model)
        whole = network_of(model)
        self.model, self.tolerance, self.network = model, settings.tolerance, whole.variant(given)
        self.is_quantized, self.checks_each_size = settings.is_quantized, False
        parameters = dict(zip(whole.inputs, signature(model.forward).parameters, strict=False))
        self.parameters = [parameters[name] for name in self.network.inputs]
        graph = self.network.graph
        self.readings = recover_sizes({name: value.shape for name, value in graph.inputs.items()})
        self.dtypes = [getattr(torch, value.type.dtype) for value in graph.inputs.values()]
        self.requirements, self.limits = size_requirements(graph), _attention_limits(model, self.network)
        #: By the shapes and dtypes of the inputs. None is for a call that torch takes.
        self.plans: dict[object, Run | None] = {}
        self.fixed: dict[object, Run | None] = {}
        self.most_fixed = _MOST_FIXED_SIZES if graph.parameter_count <= MOST_FIXED_WEIGHTS else 0
        with exporting(model, "the model"):
            onnx = onnx_model(twin_of(model), self.network)
        engines = engines_for(onnx.graph, settings.is_quantized)
        may_change = engines[0] != "openvino" and not settings.engine and is_installed("openvino")
        self.work = work_for_openvino(onnx.graph) if may_change else 0
        #: OpenVINO, once a small model has had a large call.
        self.for_large_calls: Session | None = None
        add_alarm(onnx.graph)
        # In a small model, moving the rows would cost more than it saves.
        self.skips = graph.parameter_count >= MANY_WEIGHTS and skip_dead_positions(onnx, graph)
        if not settings.is_quantized:
            flatten_pixels(onnx)
        calls = random_calls(self.network, self.reference)
        self.names = list(calls[0][1]) if isinstance(calls[0][1], Mapping) else None
        #: Small valid calls, and the dtypes of torch's results by those of the inputs.
        self.calls, self.result_dtypes = calls, dict[object, list[Any]]()
        self.onnx = onnx if self.work else None
        refusals = []
        for engine in [settings.engine] if settings.engine else filter(is_installed, engines):
            show_progress(model, f"compiling it for {TITLES[engine]}")
            try:
                self.engine, self.session = engine, self._checked_session(engine, onnx)
                return
            except Unsupported as refusal:
                refusals.append(str(refusal))
        raise Unsupported("; ".join(refusals))

    def reference(self, inputs: Sequence[Tensor]) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self.model.forward(**dict(zip(self.parameters, inputs, strict=True)))

    @contextmanager
    def fixing_no_sizes(self) -> Iterator[None]:
        """For calls whose sizes say nothing of those to come."""
        most, self.most_fixed = self.most_fixed, 0
        yield
        self.most_fixed, self.plans = most, {}

    def _checked_session(self, engine: str, onnx: Any) -> Session:
        if engine == "openvino":
            require_exact_kernels(onnx.graph)
        with refusals_of(engine):
            session = SESSIONS[engine](onnx)
            errors = []
            for inputs, result in self.calls:
                expected = tensors_of(result)
                run = session.runner([*(tuple(x.shape) for x in expected), ()])
                errors.append(_error_of(run, inputs, expected))
        measured = [error for error in errors if error is not None]
        if not measured:
            raise Unsupported("it computes NaN or infinities, which engines do not keep")
        # OpenVINO's int8 ResNet-50 is wrong on one pixel, and right on real images.
        is_off = max(measured) > self.tolerance
        if is_off and not (self.is_quantized and measured[0] <= self.tolerance):
            raise Unsupported(f"the results of {TITLES[engine]} were off by {max(measured):.1e}")
        self.checks_each_size |= is_off
        return session

    def __call__(self, inputs: Sequence[Tensor]) -> Any:
        """None if torch is to take this call, and so raise its own error for a wrong input."""
        # A tiny model takes microseconds, so this does as little as it can.
        key: tuple[object, ...] = ()
        arrays = []
        for x in inputs:
            if type(x) is not Tensor:
                return None
            try:
                array = x.numpy() if not x.requires_grad else x.detach().numpy()
            except (RuntimeError, TypeError):
                return None
            arrays.append(array)
            key += array.shape, array.dtype
        try:
            run = self.plans[key]
        except KeyError:
            run = self._plan(key, inputs)
        if run is None:
            return None
        try:
            outputs = run(arrays)
        except Exception:
            return None
        if not isfinite(outputs.pop()):
            return None
        if self.names is None:
            return torch.from_numpy(outputs[0])
        return dict(zip(self.names, map(torch.from_numpy, outputs)))  # noqa: B905

    def _plan(self, key: object, inputs: Sequence[Tensor]) -> Run | None:
        sizes = self.sizes_of(inputs)
        run = None if sizes is None else self._run_at(sizes, inputs)
        if run and [x.dtype for x in inputs] != self.dtypes:
            run = _widening_ids(run, self._result_dtypes(inputs))
        if len(self.plans) >= _MOST_PLANS:
            self.plans = {}
        self.plans[key] = run
        return run

    def _result_dtypes(self, inputs: Sequence[Tensor]) -> list[Any]:
        """What torch computes from int32 may stay int32."""
        dtypes = tuple(x.dtype for x in inputs)
        if dtypes not in self.result_dtypes:
            sample = self.calls[0][0]
            result = self.reference([x.to(dtype) for x, dtype in zip(sample, dtypes, strict=True)])
            self.result_dtypes[dtypes] = [x.numpy().dtype for x in tensors_of(result)]
        return self.result_dtypes[dtypes]

    def sizes_of(self, inputs: Sequence[Tensor]) -> dict[str, int] | None:
        """The free dimensions, if the inputs are valid and suit an engine."""
        declared = self.network.graph.inputs
        for x, value, dtype in zip(inputs, declared.values(), self.dtypes, strict=True):
            is_typed = x.dtype is dtype or (x.dtype, dtype) == (torch.int32, torch.int64)
            if not is_typed or x.ndim != len(value.shape) or not x.numel():
                return None
        sizes: dict[str, int] = {}
        shapes = {name: x.shape for name, x in zip(declared, inputs, strict=True)}
        for free, (name, axis, factor, offset) in self.readings.items():
            sizes[free] = (shapes[name][axis] - evaluate(offset, sizes)) // factor
        is_valid = list(shapes.values()) == _shapes(declared, sizes)
        if not is_valid or not all(requirement.holds(sizes) for requirement in self.requirements):
            return None
        return sizes if all(evaluate(length, sizes) <= limit for length, limit in self.limits) else None

    def _run_at(self, sizes: dict[str, int], inputs: Sequence[Tensor]) -> Run | None:
        """A size keeps the program that it first got, so that its results never change."""
        shapes = tuple(_shapes(self.network.graph.inputs, sizes))
        outputs = [*_shapes(self.network.graph.outputs, sizes), ()]
        session = self._session_at(sizes)
        if len(self.fixed) < self.most_fixed:
            with LOCK:
                if shapes not in self.fixed and len(self.fixed) < self.most_fixed:
                    self.fixed[shapes] = self._compiled_for(session, shapes, outputs, inputs)
        if fixed := self.fixed.get(shapes):
            return fixed
        run = session.runner(outputs)
        if self.checks_each_size:
            return run if self._agrees(run, inputs) else None
        # Where the program for this size failed its check, the shared one may be wrong as well.
        if shapes in self.fixed and (self._error(run, inputs) or 0) > self.tolerance:
            self.checks_each_size = True
            return None
        return run

    def _session_at(self, sizes: dict[str, int]) -> Session:
        inputs = self.network.graph.inputs.values()
        free = [[evaluate(dim, sizes) for dim in x.shape if not isinstance(dim, int)] for x in inputs]
        if self.engine == "openvino" or self.work * max(map(prod, free), default=0) < MUCH_WORK:
            return self.session
        if self.onnx is not None:
            with LOCK:
                with suppress(Unsupported):
                    if self.onnx is not None:
                        self.for_large_calls = self._checked_session("openvino", self.onnx)
                self.onnx = None
        return self.for_large_calls or self.session

    def _compiled_for(
        self, session: Session, shapes: Shapes, outputs: Shapes, inputs: Sequence[Tensor]
    ) -> Run | None:
        """It is checked as well, since the engine fuses other operators once it knows the sizes."""
        with suppress(Unsupported), refusals_of(self.engine):
            run = session.compiled_for(shapes, outputs)
            return run if self._agrees(run, inputs) else None
        return None

    def _agrees(self, run: Run, inputs: Sequence[Tensor]) -> bool:
        return (error := self._error(run, inputs)) is not None and error <= self.tolerance

    def _error(self, run: Run, inputs: Sequence[Tensor]) -> float | None:
        """None if these inputs are for torch."""
        inputs = [x.detach().to(dtype) for x, dtype in zip(inputs, self.dtypes, strict=True)]
        for tried in (list(map(telling, inputs)), inputs):
            with suppress(Unsupported), refusals_of(self.engine):
                if (error := _error_of(run, tried, tensors_of(self.reference(tried)))) is not None:
                    return error
        return None


def _error_of(run: Run, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> float | None:
    """None if the alarm went off."""
    *outputs, alarm = run([x.numpy() for x in inputs])
    return distance(list(map(torch.from_numpy, outputs)), expected) if isfinite(alarm) else None


def _shapes(values: Mapping[str, Any], sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    return [tuple(evaluate(dim, sizes) for dim in value.shape) for value in values.values()]


def _widening_ids(run: Run, dtypes: Sequence[Any]) -> Run:
    def widened(arrays: Arrays) -> Arrays:
        *outputs, alarm = run([x.astype("int64") if x.dtype == "int32" else x for x in arrays])
        return [*(x.astype(dtype, copy=False) for x, dtype in zip(outputs, dtypes, strict=True)), alarm]

    return widened


def _attention_limits(model: nn.Module, network: Network) -> set[tuple[Dim, int]]:
    """Each attention layer's number of queries, and the number beyond which torch's kernels do better."""
    modules, limits = dict(model.named_modules(remove_duplicate=False)), set()
    for path, layer in layers_in(network.graph.root):
        for part in modules[path].modules() if path in modules else ():
            if isinstance(kernel := getattr(part, "kernel", None), nn.Module):
                window = getattr(kernel, "window", _LONGEST)
                limit = min(_LONGEST, _LONGEST_IN_WINDOWS * max(window, 64))
                limits.add((layer.result_types[0].shape[-2], limit))
    return limits
