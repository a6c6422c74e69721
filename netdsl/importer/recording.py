"""Watches torch's functions while a module runs, and adds what they do to a trace."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import Function
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils.checkpoint import CheckpointFunction

from netdsl.diagnostics.source import Span
from netdsl.importer.arguments import mapped, plain, tensors_in
from netdsl.importer.bindings import Bindings
from netdsl.importer.lifting import rule_for
from netdsl.importer.lifting.creation import filled
from netdsl.importer.lifting.table import RULES, Rule, cast, sizes_of
from netdsl.importer.places import Place, callers, innermost_place, is_users_file, users_place
from netdsl.importer.rewriting import made_by
from netdsl.importer.running import Runner
from netdsl.importer.sizes import MOST_FORCED_ANSWERS, Decision, Power, Ratio, Restart, Size
from netdsl.importer.stand_ins import ask_for_stand_ins
from netdsl.importer.trace import NOWHERE, ModuleCall, Stop, Trace, Untranslatable, Value, sizes_in, values_in
from netdsl.shapes.dims import product

#: These read nothing that can differ between two calls.
_QUERIES = re.compile(
    r"is_(?!nonzero|same_size)\w+|dtype|device|get_device|layout|names|has_names|ndim|dim|ndimension|element_size|itemsize"
    r"|requires_grad|grad|grad_fn|retain_grad|set_grad_enabled|data_ptr|base|version"
    r"|dir|result_type|promote_types|parse_to"
)
_SIZE_QUERIES = ("shape", "size", "numel", "nelement")
_CONDITIONS = ("__bool__", "is_nonzero", "equal", "allclose")
_TEXTS = ("__repr__", "__str__", "__format__")
_READS = (*_CONDITIONS, *_TEXTS, "item", "tolist", "numpy", "__int__", "__float__", "__index__", "__array__")
_ON_GRADIENTS = (torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.register_hook)
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Unsupported(Stop):
    """The capture cannot go on."""

    def __init__(self, reason: str, call: ModuleCall, span: Span) -> None:
        self.reason, self.call, self.span = reason, call, span


class Crash(NamedTuple):
    """A torch function raised an error on the example."""

    error: Exception
    span: Span
    name: str
    tensors: list[Value]
    #: What our own rule for it had to say, or the condition on free dimensions that the example fails.
    refusal: Untranslatable | None = None
    unmet: Decision | None = None


class DataTest(NamedTuple):
    """The module took a tensor for a condition."""

    answer: bool
    call: ModuleCall
    span: Span


class _Call(NamedTuple):
    """A call of a torch function, with values for its tensors and formulas for its sizes."""

    trace: Trace
    name: str
    rule: Rule | None
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def values(self) -> list[Value]:
        return list(values_in([self.args, list(self.kwargs.values())]))

    @property
    def is_constant(self) -> bool:
        return all(value.is_constant for value in self.values) and not any(sizes_in([self.args, self.kwargs]))

    def lifted(self) -> list[Value]:
        if self.rule is None or any(value.op == "untranslated" for value in self.values):
            raise Untranslatable(f"the language has no `{self.name}`")
        try:
            return list(values_in(self.rule(self.trace, *self.args, **self.kwargs)))
        except Untranslatable:
            raise
        except Exception as error:  # A rule knows only the usual forms of its function's arguments.
            raise Untranslatable(f"this use of `{self.name}` has no translation") from error

    def replayed(self, at: int, view: Value, base: Value) -> Value:
        blocked = next((value for value in (base, view) if value.op == "untranslated"), None)
        return blocked or self._replace(args=[base, *self.args[1:]]).lifted()[at]


def need_translated(value: Value) -> Value:
    if value.node and value.op == "untranslated":
        raise Unsupported(value.node.args[0], value.node.call, value.node.span)
    return value


class Recorder(TorchFunctionMode):
    def __init__(self, trace: Trace, runner: Runner) -> None:
        super().__init__()
        self.trace, self.sizes, self.bindings = trace, sizes_of(trace), Bindings(trace)
        self.data_tests: dict[Place | None, DataTest] = {}
        self.crash: Crash | None = None
        self.is_paused, self._runner = False, runner
        self._forced_answers = 0
        #: A method that calls its namesake in the C++ core comes here twice.
        self._entered: list[object] = []

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, torch's functions only run."""
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def refuse(self, reason: str) -> NoReturn:
        place = users_place()
        raise Unsupported(reason, self.trace.call, place.span if place else NOWHERE)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, is_attribute = kwargs or {}, func.__name__ in ("__get__", "__set__")
        spelling = func.__self__.__name__ if is_attribute else func.__name__
        name = spelling.strip("_").removeprefix("special_").removeprefix("linalg_")
        if func in _ON_GRADIENTS and not self.is_paused:
            self.refuse("it takes gradients, or puts a hook on them")
        if name == "requires_grad" and func.__name__ == "__get__" and not self.is_paused:
            return self._requires_grad(args[0])
        if self.is_paused or _QUERIES.fullmatch(name) or (name == "type" and len(args) == 1 and not kwargs):
            return func(*mapped(plain, args), **mapped(plain, kwargs))
        if name in _SIZE_QUERIES:
            return self._size(name, *args, **kwargs)
        if name == "is_same_size":
            return self._size("shape", args[0]) == self._size("shape", args[1])
        if func.__name__ in ("__set__", "set_"):
            self.refuse("it replaces what a tensor holds")
        if (
            spelling not in _READS
            and inspect.isfunction(func)
            and func not in RULES
            and func not in self._entered
        ):
            return self._follow(func, types, args, kwargs)
        place = users_place()
        self.trace.span = place.span if place else NOWHERE
        tensors = list(tensors_in([args, kwargs]))
        is_counter = len(tensors) == 1 and self.bindings.key_of(tensors[0]).endswith("num_batches_tracked")
        if is_counter and isinstance(self.trace.call.module, _BatchNorm):
            if "add" in spelling:
                path = self.bindings.key_of(tensors[0]).rpartition(".")[0]
                if path in self.trace.uncounted:
                    self.refuse("a batch norm counts only some of its calls, or counts after them")
                self.trace.counting.add(path)
            return func(*args, **kwargs)  # Our batch norm counts its batches by itself.
        if spelling in _READS:
            return self._read(partial(func, *args, **kwargs), spelling, place, tensors)
        is_in_place = name == "setitem" or (spelling.endswith("_") and not spelling.endswith("__"))
        if spelling.startswith("__i") and name[1:] in RULES:
            name, is_in_place = name[1:], True
        changed = list(tensors_in(kwargs.get("out"))) or tensors[: int(is_in_place)]
        return self._compute(func, name, args, kwargs, tensors, changed)

    def _follow(self, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records the calls inside one of torch's Python functions."""
        self._entered.append(func)
        try:
            with self:
                return redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        finally:
            self._entered.pop()

    def _size(self, name: str, tensor: Tensor, dim: int | None = None) -> Any:
        ask_for_stand_ins()
        value = self.bindings.computed(tensor)
        shape = need_translated(value).shape if value else tuple(tensor.shape)
        if name in ("numel", "nelement"):
            return self.sizes.wrap(product(shape))
        sizes: Any = list(map(self.sizes.wrap, shape))
        return torch.Size(sizes) if dim is None else sizes[dim]

    def _read(self, read: "partial[Any]", spelling: str, place: Place | None, tensors: list[Tensor]) -> Any:
        """Python asks for the values of a tensor."""
        values = list(map(self.bindings.value_of, tensors))
        if all(value.is_constant for value in values) and not any(x.is_meta for x in tensors):
            return read()
        if spelling == "item" and (node := values[0].node) and node.op == "full" and node.args == [()]:
            return self._size_or_number(node.keywords["value"])
        if spelling not in _CONDITIONS and self.sizes.is_only_shown() and not tensors[0].is_meta:
            return read()
        if spelling not in _CONDITIONS and not (spelling == "item" and tensors[0].dtype is torch.bool):
            self.refuse("it reads the values of a tensor into Python")
        if (inner := innermost_place()) and inner.code.co_name == "_detect_is_causal_mask":
            return False  # For nn.Transformer this is only a hint. Without it, the mask is applied as it is.
        if _is_never_true(values[0]):
            return False
        return self._tested(place, lambda: not tensors[0].is_meta and read())

    def _requires_grad(self, tensor: Tensor) -> bool:
        """That of a computed tensor differs between calls, so the code must do the same with both answers."""
        value, place = self.bindings.computed(tensor), innermost_place()
        if not (value and value.has_gradient and place and is_users_file(place.code.co_filename)):
            return tensor.requires_grad
        self.trace.span = place.span
        return self._tested(place, lambda: False)

    def _tested(self, place: Place | None, read: Callable[[], bool]) -> bool:
        answer = self.sizes.forced.get(place)
        if answer is None:
            answer = read()
        elif (count := self._forced_answers + 1) > MOST_FORCED_ANSWERS:
            self.refuse("it loops on the values of a tensor")
        else:
            self._forced_answers = count
        if (
            self.data_tests.setdefault(place, DataTest(answer, self.trace.call, self.trace.span)).answer
            != answer
        ):
            self.refuse("it branches on the values of a tensor")
        return answer

    def _size_or_number(self, number: Any) -> Any:
        if any(sizes_in(number)):
            return self.sizes.wrap(number)
        return float(number) if isinstance(number, str) else number

    def _compute(
        self,
        func: Any,
        name: str,
        args: Sequence[Any],
        kwargs: Any,
        tensors: list[Tensor],
        changed: list[Tensor],
    ) -> Any:
        renormed = tensors[1:] if func is F.embedding and kwargs.get("max_norm") is not None else []
        for key in filter(None, map(self.bindings.key_of, (*changed, *renormed))):
            self.refuse(f"it changes `{key}` as it runs")
        has_gradients = self._has_gradients()
        if any(self.bindings.hides_change(tensor, has_gradients) for tensor in changed):
            self.refuse("it changes a tensor behind autograd's back")
        call = self._call(func, name, args, kwargs, has_gradients, bool(changed))
        random_state = torch.get_rng_state() if call.is_constant else None
        try:
            result = self._runner.run(func, mapped(plain, args), mapped(plain, kwargs), call.is_constant)
        except Exception as error:
            self.crash = self._crash(error, call)
            raise
        results = changed or list(tensors_in(result))
        if not results and not call.is_constant:
            self.refuse(f"the language has no `{name}`")
        try:
            values = self._checked(call, results) if results else []
        except Untranslatable as problem:
            is_known = random_state is not None and torch.equal(random_state, torch.get_rng_state())
            blocked = next((value for value in call.values if value.op == "untranslated"), None)
            values = [
                self.trace.add_constant(x.clone())
                if is_known and not x.is_meta
                else blocked or self.bindings.untranslated(str(problem), x)
                for x in results
            ]
        if values and self._may_update(name, tensors, values[0]):
            self.trace.updates.append(values[0])
        for at, (tensor, value) in enumerate(zip(results, values, strict=True)):
            if not has_gradients and value.has_gradient:
                if value not in call.values:
                    self.bindings.cut_gradient(value)
                elif all(tensor is not each for each in tensors):  # A copy, as from `clone`.
                    value = value.then("detach")
            if changed:
                self.bindings.change(tensor, value)
            elif not tensors:
                self.bindings.bind(tensor, value)
            elif tensor is not tensors[0]:
                self.bindings.bind_result(tensor, value, tensors[0], partial(call.replayed, at, value))
            elif value is not call.values[0]:
                # As after dropout in eval mode, where torch gives the very same tensor.
                self.bindings.bind(result := tensor.detach().clone(), value)
        return result

    def _may_update(self, name: str, tensors: list[Tensor], result: Value) -> bool:
        """Whether a call may change a buffer that it is given. What an unknown function does is not known."""
        is_buffer = (self.bindings.key_of(x) and not isinstance(x, torch.nn.Parameter) for x in tensors)
        is_unknown = result.op == "untranslated" and result not in map(self.bindings.computed, tensors)
        is_norm = name == "batch_norm" and self.trace.call.module.training
        return self.trace.module.training and (is_norm or is_unknown) and any(is_buffer)

    def _call(
        self, func: Any, name: str, args: Sequence[Any], kwargs: Any, has_gradients: bool, is_in_place: bool
    ) -> _Call:
        def lifted(item: Any) -> Any:
            if isinstance(item, Tensor):
                return self.bindings.value_of(item, has_gradients)
            if isinstance(item, Power) and name in ("mul", "rmul", "div", "truediv"):
                return filled(self.trace, (), item.base.dim, self.trace.dtype).then("**", item.exponent)
            if isinstance(item, Size | Ratio):
                return self.sizes.final(item.dim) if isinstance(item, Size) else item.quotient
            is_numpy_scalar = hasattr(item, "item") and getattr(item, "ndim", None) == 0
            return item.item() if is_numpy_scalar else plain(item)

        named = {
            _KEYWORDS.get(key, key): mapped(lifted, each) for key, each in kwargs.items() if key != "out"
        }
        positional = [*([named.pop("input")] if "input" in named else []), *mapped(lifted, args)]
        call = _Call(self.trace, name, None, positional, named)
        return call._replace(rule=rule_for(func, name, call.values, is_in_place))

    def _checked(self, call: _Call, results: Sequence[Tensor]) -> list[Value]:
        """Every formula is held against the shape that torch gave."""
        values = call.lifted()
        shapes = [tuple(map(self.sizes.value, value.shape)) for value in values]
        if shapes != [x.shape for x in results]:
            raise Untranslatable(f"this use of `{call.name}` has no translation")
        return [
            value if x.is_complex() else cast(value, x.dtype)
            for value, x in zip(values, results, strict=True)
        ]

    def _has_gradients(self) -> bool:
        """torch turns them off inside an autograd function, which then has a backward pass of its own."""
        if torch.is_grad_enabled():
            return True
        inside = {self._functions.get(frame.f_code) for frame in callers()} - {None}
        if inside - {CheckpointFunction}:
            self.refuse("it has an autograd function whose backward pass cannot be followed")
        return bool(inside)

    @cached_property
    def _functions(self) -> dict[object, type[Function]]:
        """All autograd functions, by the code of their forward pass."""
        return {
            getattr(inspect.unwrap(kind.forward), "__code__", None): kind for kind in _subclasses(Function)
        }

    def _crash(self, error: Exception, call: _Call) -> Crash:
        crash = Crash(error, self.trace.span, call.name, call.values)
        try:
            call.lifted()
        except Untranslatable as refusal:
            return crash._replace(refusal=refusal)
        except Restart as restart:
            if restart.unmet is None:
                raise
            Stop.raised.get().remove(restart)
            return crash._replace(unmet=restart.unmet)
        return crash


def _is_never_true(condition: Value) -> bool:
    """As for LayerDrop with a rate of 0."""
    test = made_by(condition, "<")
    return bool(test and made_by(test.args[0], "rand") and test.args[1] == 0)


def _subclasses(kind: type[Function]) -> list[type[Function]]:
    return [each for child in kind.__subclasses__() for each in (child, *_subclasses(child))]
