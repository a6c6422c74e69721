"""Copies a model, and runs the copy on an engine, or as an optimised program in torch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from functools import partial, wraps
from inspect import signature
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor, nn

from netdsl.extras import install_advice
from netdsl.ir.walking import layers_in
from netdsl.pickling import revive
from netdsl.runtime.engines.decoder import Decoder
from netdsl.runtime.engines.loading import FORKED, TITLES, Engine, Unsupported, is_installed
from netdsl.runtime.engines.preparing import LOCK, require_exportable, show_progress
from netdsl.runtime.engines.runner import Runner, Settings
from netdsl.runtime.engines.sessions import SESSIONS
from netdsl.runtime.freezing import passes, quantizing
from netdsl.runtime.freezing.accuracy import Accuracy, accuracy_of, require_close
from netdsl.runtime.freezing.examples import (
    ONLY_RESULT,
    Example,
    Examples,
    random_examples,
    read_examples,
    results_of,
)
from netdsl.runtime.freezing.int8 import Int8Linear
from netdsl.runtime.freezing.rounded import Rounded, rounding_inputs
from netdsl.runtime.freezing.tracing import Program, trace
from netdsl.runtime.hooks import GLOBAL_HOOKS, hook_tables, is_customized
from netdsl.runtime.origin import network_of, unwrapped
from netdsl.runtime.whole_model import is_distributed

Made = TypeVar("Made")
#: The places of the optional inputs that a call has.
Given = tuple[int, ...]
#: How far an engine's results may be from torch's by rounding alone.
_TOLERANCE, _QUANTIZED_TOLERANCE = 2e-4, 0.2


class Frozen(nn.Module):
    """It takes the inputs of the model that it was made from, and records no gradients.

    Only the copy and the settings are state. What runs is derived from them, so it is never stored, and it
    gives way to the copy while there is a hook that it does not know of.
    """

    def __init__(self, copy: nn.Module, engine: str | None, quantize: str | None, had_examples: bool) -> None:
        super().__init__()
        root = network_of(copy).graph.root
        #: By their paths: the highest rank of each layer's result, and the layers that plugins define.
        self._ranks: dict[str, int] = {}
        for path, layer in layers_in(root):
            self._ranks[path] = max(self._ranks.get(path, 0), len(layer.result_types[0].shape))
        self._plugins = [path for path, layer in layers_in(root) if not layer.operator.is_built_in]
        self._copy, self._engine, self._quantize, self._had_examples = copy, engine, quantize, had_examples
        #: A plain tuple, so that a pickle need not name its class.
        self._accuracy: tuple[Any, ...] | None = None
        self.eval()
        self._trace()

    def _prepare(self, examples: Sequence[Example], accuracy: Accuracy | None) -> None:
        """Does now what the first calls would, and measures the error again as the engine computes it."""
        self._note(accuracy)
        if hasattr(self._copy, "generate"):
            # Such a model is mostly used to generate, so `forward` waits for its first call.
            self._generate()
            if accuracy and isinstance(self._decoder, Decoder):
                self._note(accuracy_of(partial(_decoded, self._decoder), examples, accuracy.in_float))
            return
        variants = {self._arguments((), example.inputs)[1] for example in examples} or {()}
        runners = [self._runner(given) for given in sorted(variants)]
        if isinstance(self._runners.get(()), str):
            self._in_torch(has_optional_inputs=False)
        if accuracy:
            with ExitStack() as stack:
                for runner in runners:
                    if isinstance(runner, Runner):
                        stack.enter_context(runner.fixing_no_sizes())
                self._note(accuracy_of(partial(results_of, self), examples, accuracy.in_float))

    def _note(self, accuracy: Accuracy | None) -> None:
        if accuracy and self._quantize:
            require_close(accuracy, self._quantize, self._had_examples)
            self._accuracy = tuple(accuracy)

    @property
    def accuracy(self) -> Accuracy | None:
        """What `quantize` cost."""
        return None if self._accuracy is None else Accuracy(*self._accuracy)

    def _trace(self) -> None:
        self._graph = trace(self._copy, self._plugins)
        self._signature = signature(self._copy.forward)
        self._required = sum(each.default is not None for each in self._signature.parameters.values())
        layers = [layer for layer in self._copy.modules() if not is_customized(layer)]
        self._later_hooks = [*GLOBAL_HOOKS, *(table for layer in layers for table in hook_tables(layer))]
        self._forget()

    def _forget(self) -> None:
        """Drops all that holds weights of its own."""
        #: For torch, and a call without optional inputs.
        self._program: Callable[..., Any] | None = None
        #: A text says why torch runs such calls.
        self._runners: dict[Given, Runner | str] = {}
        self._decoder: Decoder | str | None = None

    def _runner(self, given: Given) -> Runner | str:
        with LOCK:
            if given not in self._runners:
                names = list(network_of(self._copy).inputs)
                self._runners[given] = self._on_an_engine(Runner, [names[at] for at in given])
        return self._runners[given]

    def _generate(self) -> Callable[..., Any]:
        model: Any = self._copy
        if self._decoder is None:
            with LOCK:
                self._decoder = self._decoder or self._on_an_engine(Decoder)

        @wraps(model.generate)
        def generate(*args: Any, **keywords: Any) -> Any:
            decoder = self._decoder
            is_ready = isinstance(decoder, Decoder) and not (
                _needs_torch() or FORKED or any(self._later_hooks)
            )
            return type(model).generate(decoder if is_ready else model, *args, **keywords)

        return generate

    def _on_an_engine(self, make: Callable[..., Made], *arguments: Any) -> Made | str:
        if self._engine == "torch":
            return "it was asked for"
        if not any(map(is_installed, [self._engine] if self._engine else SESSIONS)):
            return f"the engines are not installed; {install_advice('engines')}"
        # Before activations are rounded, the least difference makes another error of the same size.
        error = self.accuracy.error if self.accuracy else 0
        tolerance = max(_QUANTIZED_TOLERANCE, 3 * error) if self._quantize else _TOLERANCE
        settings = Settings(self._engine, bool(self._quantize), tolerance)
        try:
            with torch.autocast("cpu", enabled=False):
                return make(rounding_inputs(self._copy), *arguments, settings)
        except Unsupported as reason:
            return str(reason)

    def _in_torch(self, has_optional_inputs: bool) -> Callable[..., Any]:
        if self._graph is None or any(self._later_hooks) or has_optional_inputs:
            # A global hook is to see the model once, so only one of the two is called as a module.
            return self._copy.forward if is_customized(self) and not is_customized(self._copy) else self._copy
        if self._program is None and not torch.compiler.is_compiling():
            with torch.inference_mode(False), torch.no_grad():
                program = Program(self._graph, self._copy, self._ranks, self._plugins)
                passes.run(program)
                self._program = program.finished()
        return self._program or self._copy

    def _arguments(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Sequence[Any], Given]:
        bound = self._signature.bind(*args, **keywords)
        bound.apply_defaults()
        given = tuple(at for at, x in enumerate(bound.args) if at >= self._required and x is not None)
        return [*bound.args[: self._required], *(bound.args[at] for at in given)], given

    def forward(self, *args: Any, **keywords: Any) -> Any:
        return self._run(args, keywords)

    def _run(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        is_usual = not keywords and len(args) == self._required
        inputs, given = (args, ()) if is_usual else self._arguments(args, keywords)
        if not (_needs_torch() or FORKED or any(self._later_hooks)):
            runner = self._runners.get(given) or self._runner(given)
            if not isinstance(runner, str) and (result := runner(inputs)) is not None:
                return result
        # A tiny model takes tens of microseconds, so even entering `no_grad` shows.
        if not torch.is_grad_enabled():
            return self._in_torch(bool(given))(*args, **keywords)
        with torch.no_grad():
            return self._in_torch(bool(given))(*args, **keywords)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if is_customized(self):
            return super().__call__(*args, **keywords)
        return self._run(args, keywords)

    @property
    def engine(self) -> str:
        """What runs a call without optional inputs: "openvino", "onnxruntime" or "torch"."""
        runner = "" if any(self._later_hooks) or FORKED else self._runner(())
        return "torch" if isinstance(runner, str) else runner.engine

    def __getattr__(self, name: str) -> Any:
        if name not in ("generate", "step", "new_cache"):
            return super().__getattr__(name)
        if not hasattr(self._copy, "generate"):
            raise AttributeError(f"a frozen model has `{name}` only if it was built with generate=True")
        return self._generate() if name == "generate" else getattr(self._copy, name)

    def train(self, mode: bool = True) -> Self:
        if mode:
            raise RuntimeError("a frozen model cannot be trained; train the original, and freeze it again")
        return super().train(False)

    def _apply(self, *args: Any, **keywords: Any) -> Any:
        self._forget()
        return super()._apply(*args, **keywords)  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, *args: Any, **keywords: Any) -> None:
        self._forget()
        # It was measured on other weights.
        self._accuracy = None
        super()._load_from_state_dict(*args, **keywords)

    def _replicate_for_data_parallel(self) -> Any:
        """The program holds the weights of the first device."""
        replica = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._graph, replica._engine, replica._runners = None, "torch", {}
        return replica

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        for derived in ("_graph", "_signature", "_later_hooks", "_program", "_runners", "_decoder"):
            del state[derived]
        return revive, ("frozen",), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Preparing waits for the first call, as `torch.load` may not have read the weights yet."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._trace()

    def __repr__(self) -> str:
        return "\n".join([f"Frozen {self._copy!r}", *self._precision(), *self._what_runs()])

    def _precision(self) -> list[str]:
        if not self._quantize:
            return []
        kinds = [type(layer) for layer in self._copy.modules()]
        count = sum(issubclass(kind, Int8Linear | Rounded) for kind in kinds)
        weights_only = ", weights only" if Int8Linear in kinds else ""
        lines = [f"Layers in {self._quantize}: {count}{weights_only}"]
        if accuracy := self.accuracy:
            inputs = "the examples" if self._had_examples else "random inputs"
            lines.append(
                f"Error on {inputs}: {accuracy.error:.2%}; top class kept: {accuracy.top_class_kept:.1%}"
            )
            if accuracy.in_float:
                lines.append(f"Too sensitive, and kept in float: {', '.join(accuracy.in_float)}")
        return lines

    def _what_runs(self) -> list[str]:
        if any(self._later_hooks) or FORKED:
            return [f"Runs on torch: {'this process is a fork' if FORKED else 'there is a hook'}"]
        names, jobs = list(self._signature.parameters), dict[str, Any]()
        for given, runner in sorted(({(): None} | self._runners).items()):
            jobs[f"With {', '.join(names[at] for at in given)}, runs" if given else "Runs"] = runner
        if hasattr(self._copy, "generate"):
            jobs["Generates"] = self._decoder
        return [f"{job} on {_engine_text(made)}" for job, made in jobs.items()]


def _decoded(decoder: Decoder, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The engine's results, for a call that has only ids."""
    logits = decoder.logits_of(*inputs.values()) if len(inputs) == 1 else None
    return results_of(decoder.model, inputs) if logits is None else {ONLY_RESULT: logits}


def _engine_text(made: Runner | Decoder | str | None) -> str:
    if made is None:
        return "an engine that is chosen at the first call"
    if isinstance(made, str):
        return f"torch: {made}"
    parts = [TITLES[made.engine]]
    if isinstance(made, Runner) and made.for_large_calls:
        parts.append("and large calls on OpenVINO")
    if isinstance(made, Runner) and made.skips:
        parts.append("skipping the positions that no output reads")
    return ", ".join(parts)


def _needs_torch() -> bool:
    """Tracers and autocast would not see what an engine does."""
    is_traced = torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return bool(is_traced or torch.is_autocast_enabled("cpu"))


def blank_model() -> Frozen:
    return Frozen.__new__(Frozen)


def _copy_of(model: nn.Module) -> nn.Module:
    """It calls the same hooks, where `deepcopy` would give a recording hook a list of its own to fill."""
    layers = {id(layer): layer for layer in model.modules()}
    kept: dict[int, Any] = {}
    for layer in layers.values():
        for hook in (hook for table in hook_tables(layer) for hook in table.values()):
            if id(getattr(hook, "__self__", hook)) not in layers:
                kept[id(hook)] = hook
        # Pruning and `weight_norm` leave results of autograd on a layer, which `deepcopy` refuses.
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                kept[id(value)] = value.detach().clone()
    return deepcopy(model, kept)


def freeze(
    model: nn.Module,
    quantize: Literal["bfloat16", "int8"] | None = None,
    examples: Examples | None = None,
    engine: Engine | None = None,
) -> Frozen:
    """A copy for inference that gives the results of `model.eval()`, within rounding.

    It works from the layers that the model holds now, so replaced layers and hooks are kept. The model is
    left as it is, and later changes to it do not reach the copy. On the CPU an engine is chosen by rule,
    unless `engine` names one. `quantize` lowers the precision of linear layers and convolutions; `examples`
    are batches of real inputs on which that is calibrated and measured.
    """
    if quantize not in (None, "bfloat16", "int8"):
        raise ValueError(f'quantize must be None, "bfloat16" or "int8", not {quantize!r}')
    if engine not in (None, *TITLES):
        raise ValueError(f'engine must be None, "openvino", "onnxruntime" or "torch", not {engine!r}')
    if engine in SESSIONS and not is_installed(engine):
        raise ImportError(f"{TITLES[engine]} or what it needs is not installed; {install_advice('engines')}")
    network_of(model)
    if is_distributed(model):
        raise ValueError("a distributed model cannot be frozen; save it, and freeze what one process loads")
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError("a model on the meta device has no weights to freeze")
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        copy = _copy_of(unwrapped(model)).eval().requires_grad_(False)
        calls = [] if examples is None else read_examples(copy, examples)
        are_real, accuracy = bool(calls), None
        if quantize:
            show_progress(copy, f"quantising to {quantize}")
            calls = calls or random_examples(copy)
            calibrate = are_real and _takes_8_bit_activations(copy, engine)
            accuracy = quantizing.quantize(copy, quantize, calls, are_real, calibrate)
        frozen = Frozen(copy, engine, quantize, are_real)
        frozen._prepare(calls, accuracy)
    return frozen


def _takes_8_bit_activations(model: nn.Module, engine: str | None) -> bool:
    """Only OpenVINO gains by them. Decoding is bound by reading the weights, and would only lose accuracy."""
    if engine not in (None, "openvino") or not is_installed("openvino") or hasattr(model, "generate"):
        return False
    try:
        require_exportable(model)
    except Unsupported:
        return False
    return True
