"""Runs a module on an example until it has a trace that holds for other sizes too.

Every dimension starts free. When a run finds that one is not, it starts again with that one fixed.
"""

import dis
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from types import MappingProxyType
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction

from netdsl.importer.copies import copied
from netdsl.importer.example import Example, Shapes, leaves, with_usual_names
from netdsl.importer.externs import call_extern, check_nothing_shared
from netdsl.importer.lifting.table import dtype_name
from netdsl.importer.likeness import Fingerprints
from netdsl.importer.own_gradients import follow
from netdsl.importer.places import Place, users_place
from netdsl.importer.recording import Crash, DataTest, Recorder, Unsupported, need_translated
from netdsl.importer.running import Runner
from netdsl.importer.shown import is_only_shown
from netdsl.importer.side_effects import SideEffects, random_state_kept
from netdsl.importer.sizes import Decision, Restart, Sizes, Unhashable
from netdsl.importer.stand_ins import stand_ins_in
from netdsl.importer.trace import NOWHERE, ExternBlock, ModuleCall, Note, Stop, Trace, Value, upstream
from netdsl.ir.names import Namespace, identifier
from netdsl.operators.pattern import DTYPES
from netdsl.shapes.dims import Poly, substitute


class Plan(NamedTuple):
    """All that one run must know beforehand."""

    shapes: Shapes
    runner: Runner
    #: Whether the user named the free dimensions.
    has_own_names: bool = False
    #: Libraries take their path without tests of the data when torch says that it is compiling. Some then
    #: skip their checks of sizes too, so this is for those that need it.
    is_compiling: bool = False
    #: The answers that the comparisons at some places get.
    forced: Mapping[Place | None, bool] = MappingProxyType({})
    #: Requirements of the branches that forced answers pass over.
    assumed: tuple[Decision, ...] = ()
    #: Sizes at which the module's own answers were seen to give the same trace as the forced ones.
    probes: tuple[Mapping[str, int], ...] = ()
    #: See `Trace.frozen`.
    frozen: frozenset[str] = frozenset()
    #: See `Trace.uncounted`.
    uncounted: frozenset[str] = frozenset()
    #: By the path of the module.
    externs: Mapping[str, ExternBlock] = MappingProxyType({})
    #: The globals of the files that turn sizes into plain ints, and so get stand-ins for `int` and the like.
    scopes: tuple[dict[str, Any], ...] = ()
    #: Why sizes were fixed.
    restarts: tuple[Restart, ...] = ()

    def after(self, restart: Restart) -> "Plan":
        if restart.scope is not None and all(restart.scope is not scope for scope in self.scopes):
            return self._replace(scopes=(*self.scopes, restart.scope))
        shapes: Shapes = {
            name: tuple(substitute(size, restart.values) for size in shape)
            for name, shape in self.shapes.items()
        }
        restart.axes = [
            (name, axis)
            for name, shape in shapes.items()
            for axis, size in enumerate(shape)
            if isinstance(size, int) and isinstance(self.shapes[name][axis], Poly)
        ]
        shapes = shapes if self.has_own_names or self.assumed else with_usual_names(shapes)
        assumed = tuple(
            each._replace(formula=substitute(each.formula, restart.values)) for each in self.assumed
        )
        return self._replace(shapes=shapes, assumed=assumed, restarts=(*self.restarts, restart))


class Capture(NamedTuple):
    example: Example
    plan: Plan
    trace: Trace
    #: The comparisons of sizes that led to a requirement or were forced, and the tests of data.
    decisions: list[Decision]
    data_tests: Mapping[Place | None, DataTest]


class ModuleFailed(Exception):
    """The module itself raised an error, which is the `__cause__`."""

    def __init__(self, plan: Plan, call: ModuleCall, crash: Crash | None, unmet: Decision | None) -> None:
        super().__init__(f"`{call.path}` failed")
        self.plan, self.call, self.crash, self.unmet = plan, call, crash, unmet

    @property
    def is_deliberate(self) -> bool:
        """Whether it comes from the module's own `assert` or `raise`."""
        link = self.__cause__.__traceback__ if self.__cause__ and not self.crash else None
        while link and link.tb_next:
            link = link.tb_next
        return link is not None and dis.opname[link.tb_frame.f_code.co_code[link.tb_lasti]] == "RAISE_VARARGS"


def settle(module: nn.Module, example: Example, plan: Plan) -> Capture:
    """The capture in the module's present mode, with as few dimensions fixed as it allows."""
    while True:
        try:
            return capture(module, example, plan)
        except Restart as restart:
            plan = plan.after(restart)


def capture(module: nn.Module, example: Example, plan: Plan) -> Capture:
    module = copied(module)
    # Only an extern block can change a parameter during a capture, so no other needs memory of its own.
    for weight in {weight for path in plan.externs for weight in module.get_submodule(path).parameters()}:
        weight.data = weight.data.clone()
    if plan.is_compiling and hasattr(module, "set_experts_implementation"):
        # Of transformers' ways to run experts, this one has shapes that do not depend on the routing.
        with suppress(ValueError):
            cast(Any, module).set_experts_implementation("batched_mm")
    batches = [
        shape[0].lone_symbol or "" for shape in plan.shapes.values() if shape and isinstance(shape[0], Poly)
    ]
    sizes = Sizes(example.sizes(plan.shapes), batches, plan.forced)
    for decision in plan.assumed:
        sizes.assume(decision)
    floats = [x.dtype for x in (*module.parameters(), *example.tensors.values()) if x.is_floating_point()]
    trace = Trace(module, dtype_name(floats[0] if floats else torch.float32), sizes)
    trace.frozen, trace.uncounted = plan.frozen, plan.uncounted
    recorder = Recorder(trace, plan.runner)
    for name, tensor in example.tensors.items():
        trace.add_input(name, plan.shapes[name], dtype_name(tensor.dtype))
    effects = SideEffects(recorder)
    for path, part in module.named_modules():
        _watch(effects, path, part, plan.externs.get(path))
    trace.outputs = _run(recorder, example, plan)
    if effects.state:
        _check_next_call(effects, example, plan)
    check_nothing_shared(trace)
    for requirement in trace.requirements:
        if not requirement.holds(sizes.example):
            sizes.fix(requirement.left, "a layer needs it")
    return Capture(example, plan, trace, sizes.decisions, recorder.data_tests)


def _run(recorder: Recorder, example: Example, plan: Plan) -> dict[str, Value]:
    trace, sizes = recorder.trace, recorder.sizes
    tensors = {name: tensor.clone() for name, tensor in example.tensors.items()}
    for name, tensor in tensors.items():
        recorder.bindings.bind(tensor, trace.inputs[name])
    with random_state_kept(), _traceable(recorder, plan), _stops_uncaught():
        try:
            with recorder:
                result = example.call(trace.module, tensors)
        except Unhashable as error:
            sizes.fix(error.dim, "the code looks it up")
            raise
        except Exception as error:
            crash = recorder.crash if recorder.crash and recorder.crash.error is error else None
            latest = sizes.latest and sizes.latest._replace(answer=not sizes.latest.answer)
            raise ModuleFailed(plan, trace.call, crash, crash.unmet if crash else latest) from error
    if caught := recorder.crash:
        for size in (size for value in caught.tensors for size in value.shape[1:]):
            sizes.fix(size, "the code catches an error that depends on it")
    return _outputs(recorder, result)


def _check_next_call(effects: SideEffects, example: Example, plan: Plan) -> None:
    """The module left something behind, so the call after this one must be seen to compute the same."""
    trace, prints = effects.recorder.trace, Fingerprints()
    first, expected = (trace.outputs, list(trace.updates), list(trace.notes)), prints.of(trace)
    effects.forget_tensors()
    try:
        trace.outputs = _run(effects.recorder, example, plan)
    except ModuleFailed:
        raise effects.state[0].refusal() from None
    if prints.of(trace) != expected:
        raise effects.state[0].refusal()
    trace.outputs, trace.updates, trace.notes = first


def _outputs(recorder: Recorder, result: Any) -> dict[str, Value]:
    trace, namespace, outputs = recorder.trace, Namespace(), {}
    for name, leaf in leaves(result):
        if isinstance(leaf, torch.Tensor):
            name = namespace.claim(name if name.isidentifier() else identifier(name))
            outputs[name] = recorder.bindings.value_of(leaf)
        elif leaf is not None:
            trace.notes.append(
                Note(f"The result `{name}` is a {type(leaf).__name__}, not a tensor, and is left out.")
            )
    for node in upstream(*outputs.values(), *trace.updates):
        if node.op == "empty" or node.outputs[0].dtype not in DTYPES:
            need_translated(node.outputs[0])
            raise Unsupported("it gives a complex tensor, or one without elements", node.call, node.span)
        need_translated(node.outputs[0])
    return outputs


def _watch(effects: SideEffects, path: str, module: nn.Module, extern: ExternBlock | None) -> None:
    """Wraps `forward` itself, since code that calls it directly passes by the hooks."""
    forward, recorder, trace = module.forward, effects.recorder, effects.recorder.trace

    def followed(*args: Any, **kwargs: Any) -> Any:
        if isinstance(module, torch.jit.ScriptModule):
            raise Unsupported("it is TorchScript, which cannot be followed", trace.call, trace.call.span)
        named = dict(zip(_argument_names(forward), args, strict=False)) | kwargs
        trace.call.arguments = recorder.bindings.computed_values(named)
        with effects.checked(path, module):
            return forward(*args, **kwargs)

    def watched(plain: Callable[..., Any], recorded: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if recorder.is_paused:
                return plain(*args, **kwargs)
            outer, place = trace.call, users_place()
            if module is not outer.module:
                trace.call = ModuleCall(path, module, outer, span=place.span if place else NOWHERE)
            result = (
                call_extern(recorder, extern, plain, args, kwargs) if extern else recorded(*args, **kwargs)
            )
            # After an error it stays as it is, to show where that was.
            trace.call = outer
            return result

        return run

    vars(module)["forward"] = watched(forward, followed)
    if module._forward_pre_hooks or module._forward_hooks:
        # What its hooks do, as those of `spectral_norm`, is part of the module.
        vars(module)["_call_impl"] = watched(module._call_impl, module._call_impl)


def _argument_names(forward: Callable[..., Any]) -> list[str]:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return list(code.co_varnames[1 : code.co_argcount]) if code else []


@contextmanager
def _stops_uncaught() -> Iterator[None]:
    """Whatever the module did after it caught one of ours is not its own path."""
    stops: list[Stop] = []
    token = Stop.raised.set(stops)
    try:
        yield
    finally:
        Stop.raised.reset(token)
        if stops:
            raise stops[0]


@contextmanager
def _traceable(recorder: Recorder, plan: Plan) -> Iterator[None]:
    thread, torch_call_script = threading.get_ident(), torch.jit.ScriptFunction.__call__
    was_compiling, torch_apply = torch.compiler.is_compiling, vars(Function)["apply"].__get__

    def is_recorded() -> bool:
        return threading.get_ident() == thread and not recorder.is_paused

    def apply(function: type[Function], *args: Any, **kwargs: Any) -> Any:
        if kwargs or function is CheckpointFunction or not is_recorded():
            return torch_apply(None, function)(*args, **kwargs)
        return follow(recorder, function, torch_apply(None, function), args)

    def call_script(function: Any, *args: Any, **kwargs: Any) -> Any:
        """TorchScript runs unseen, so the Python that it was compiled from runs in its place."""
        if not is_recorded():
            return torch_call_script(function, *args, **kwargs)
        if not hasattr(function, "_torchdynamo_inline"):
            recorder.refuse("it calls TorchScript, which cannot be followed")
        return function._torchdynamo_inline(*args, **kwargs)

    with ExitStack() as stack, torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        stack.enter_context(
            patch.object(recorder.sizes, "is_only_shown", lambda: is_only_shown(recorder.trace.module))
        )
        if plan.is_compiling:
            stack.enter_context(
                patch("torch.compiler.is_compiling", lambda: is_recorded() or was_compiling())
            )
        stack.enter_context(patch.object(Function, "apply", classmethod(apply)))
        stack.enter_context(patch.object(torch.jit.ScriptFunction, "__call__", call_script))
        for scope in plan.scopes:
            stack.enter_context(stand_ins_in(scope))
        yield
