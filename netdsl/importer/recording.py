"""Watches torch's functions while a module runs, and adds what they do to a trace."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils.weak import WeakIdKeyDictionary

from netdsl.diagnostics.source import Span
from netdsl.importer.aliases import Alias
from netdsl.importer.lifting.creation import normal
from netdsl.importer.lifting.indexing import setitem
from netdsl.importer.lifting.layout import permuted, reshaped
from netdsl.importer.lifting.table import RULES, Rule, cast, dtype_name, sizes_of
from netdsl.importer.places import Place, callers, innermost_place, users_place
from netdsl.importer.sizes import Decision, Ratio, Restart, Size
from netdsl.importer.trace import (
    NOWHERE,
    ModuleCall,
    Stored,
    Trace,
    Untranslatable,
    Value,
    sizes_in,
    values_in,
)
from netdsl.shapes.dims import product

#: These read nothing that can differ between two calls.
_QUERIES = frozenset(
    [
        "dtype",
        "device",
        "ndim",
        "dim",
        "ndimension",
        "layout",
        "names",
        "requires_grad",
        "grad",
        "grad_fn",
        "is_leaf",
        "is_cuda",
        "is_cpu",
        "is_meta",
        "is_mps",
        "is_xpu",
        "is_xla",
        "is_sparse",
        "is_nested",
        "is_quantized",
        "is_mkldnn",
        "is_floating_point",
        "is_complex",
        "is_contiguous",
        "is_inference",
        "is_signed",
        "element_size",
        "itemsize",
        "get_device",
        "has_names",
        "data_ptr",
        "base",
        "version",
        "retain_grad",
        "register_hook",
        "repr",
        "format",
        "str",
        "dir",
        "set_grad_enabled",
        "result_type",
        "promote_types",
        "parse_to",
    ]
)
_SIZE_QUERIES = ("shape", "size", "numel", "nelement")
_READS = (
    "bool",
    "is_nonzero",
    "item",
    "tolist",
    "int",
    "float",
    "index",
    "numpy",
    "array",
    "equal",
    "allclose",
)
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Unsupported(BaseException):
    """The capture cannot go on. The module's own `except Exception` must not catch it."""

    def __init__(self, reason: str, call: ModuleCall, span: Span) -> None:
        self.reason, self.call, self.span = reason, call, span


class Crash(NamedTuple):
    """A torch function raised an error on the example."""

    error: Exception
    call: ModuleCall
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


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """Arguments with a function applied to each tensor and number in them."""
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)([mapped(function, each) for each in item])
    if isinstance(item, dict):
        return {key: mapped(function, each) for key, each in item.items()}
    if isinstance(item, slice):
        return slice(*mapped(function, (item.start, item.stop, item.step)))
    return function(item)


def tensors_in(item: Any) -> Iterator[torch.Tensor]:
    if isinstance(item, torch.Tensor):
        yield item
    elif isinstance(item, list | tuple | dict):
        for each in item.values() if isinstance(item, dict) else item:
            yield from tensors_in(each)


def plain(item: Any) -> Any:
    if isinstance(item, Size | Ratio):
        return item.example
    return int if isinstance(item, type) and issubclass(item, int) and item is not bool else item


class Recorder(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self.sizes = trace, sizes_of(trace)
        self.data_tests: dict[Place | None, DataTest] = {}
        self.crash: Crash | None = None
        #: While it is set, torch's functions only run.
        self.is_paused = False
        #: A method that calls its namesake in the C++ core comes here twice.
        self._entered: list[object] = []
        self._keys = {id(tensor): key for key, tensor in reversed(trace.tensors.items())}
        self._saved = trace.module.state_dict(keep_vars=True).keys()
        self._aliases = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
        self._owners: WeakKeyDictionary[Any, Alias] = WeakKeyDictionary()
        self._state_storages = {
            id(x.untyped_storage()): key for key, x in trace.tensors.items() if not x.is_sparse
        }
        self._state: dict[tuple[str, ModuleCall], Value] = {}
        #: Values that were computed with gradients off, each with its detached self once that is needed.
        self._cut: dict[Value, Value | None] = {}

    def bind(self, tensor: torch.Tensor, value: Value) -> None:
        self._aliases[tensor] = self._owners[tensor.untyped_storage()] = Alias(value)

    def value_of(self, tensor: torch.Tensor, with_gradient: bool = True) -> Value:
        if (alias := self._aliases.get(tensor)) is None:
            if (key := self._keys.get(id(tensor))) is not None:
                return self._state_value(key, tensor)
            self._aliases[tensor] = alias = self._foreign(tensor)
        value: Value = alias.value
        if with_gradient and value in self._cut:
            value = self._cut[value] = self._cut[value] or value.then("detach")
        return value

    def known_values(self, named: Mapping[str, Any]) -> dict[str, Value]:
        tensors = {name: each for name, each in named.items() if isinstance(each, torch.Tensor)}
        return {name: self._aliases[each].value for name, each in tensors.items() if each in self._aliases}

    def _state_value(self, key: str, tensor: torch.Tensor) -> Value:
        """Each module call reads it anew, so that it belongs to the module that uses it."""
        trace = self.trace
        if (key, trace.call) not in self._state:
            is_weight = isinstance(tensor, torch.nn.Parameter)
            if not is_weight and key not in self._saved and not tensor.is_meta:
                value = trace.add_constant(tensor)
            elif is_weight and dtype_name(tensor.dtype) != trace.dtype:
                value = self.untranslated(
                    f"the weight `{key}` is not {trace.dtype}, as the others are", tensor
                )
            else:
                kind = "weight" if is_weight else "buffer"
                shape = tuple(tensor.shape)
                node = trace.add_typed(
                    kind, [(shape, dtype_name(tensor.dtype))], *(shape if is_weight else ())
                )
                node.own({"": Stored(key)})
                node.data, value = None if is_weight else tensor, node.outputs[0]
            self._state[key, trace.call] = value
        return self._state[key, trace.call]

    def _foreign(self, tensor: torch.Tensor) -> Alias:
        """A tensor that was not seen being made, such as an attribute or one from numpy."""
        owner = None if tensor.is_sparse else self._owners.get(tensor.untyped_storage())
        if tensor.is_sparse or tensor.is_meta:
            return Alias(self.untranslated("it uses a sparse tensor, or a constant without values", tensor))
        if owner is None:
            return Alias(self.trace.add_constant(tensor.detach().clone()))
        if owner.value.has_gradient or tuple(map(self.sizes.value, owner.value.shape)) != tensor.shape:
            reason = "a tensor passes through code that cannot be followed, such as its own autograd function"
            return Alias(self.untranslated(reason, tensor))
        return owner

    def untranslated(self, reason: str, tensor: torch.Tensor) -> Value:
        """It stops the capture only if it reaches an output, or if its shape is needed."""
        dtype = str(tensor.dtype).removeprefix("torch.")
        return self.trace.add_typed("untranslated", [(tuple(tensor.shape), dtype)], reason).outputs[0]

    def refuse(self, reason: str) -> NoReturn:
        place = users_place()
        raise Unsupported(reason, self.trace.call, place.span if place else NOWHERE)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def need_translated(self, value: Value) -> Value:
        if value.node and value.op == "untranslated":
            raise Unsupported(value.node.args[0], value.node.call, value.node.span)
        return value

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        spelling = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if spelling == "__set__" and func.__self__.__name__ in _QUERIES:
            return func(*args)
        name = spelling.strip("_").removeprefix("special_").removeprefix("linalg_")
        if self.is_paused or name in _QUERIES or (name == "type" and len(args) == 1 and not kwargs):
            return func(*mapped(plain, args), **mapped(plain, kwargs))
        if name in _SIZE_QUERIES:
            return self._size(name, *args, **kwargs)
        if inspect.isfunction(func) and func not in RULES and func not in self._entered and name != "array":
            return self._follow(func, types, args, kwargs)
        place = users_place()
        self.trace.span = place.span if place else NOWHERE
        if name in _READS and spelling not in ("int", "float", "bool"):
            return self._read(func, name, place, args, kwargs)
        is_in_place = name == "setitem" or (spelling.endswith("_") and not spelling.endswith("__"))
        if spelling.startswith("__i") and name[1:] in RULES and name != "invert":
            name, is_in_place = name[1:], True
        return self._compute(func, name, is_in_place and name != "requires_grad", args, kwargs)

    def _follow(self, func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records the calls inside one of torch's Python functions."""
        self._entered.append(func)
        try:
            with self:
                return redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        finally:
            self._entered.pop()

    def _size(self, name: str, tensor: torch.Tensor, dim: int | None = None) -> Any:
        if (alias := self._aliases.get(tensor)) is None:
            shape: Any = tensor.shape
        else:
            shape = self.need_translated(alias.value).shape
        if name in ("numel", "nelement"):
            return self.sizes.wrap(product(shape))
        return torch.Size(map(self.sizes.wrap, shape)) if dim is None else self.sizes.wrap(shape[dim])  # type: ignore[arg-type]

    def _read(self, func: Any, name: str, place: Place | None, args: Sequence[Any], kwargs: Any) -> Any:
        """Python asks for the values of a tensor."""
        tensors = list(tensors_in(args))
        if self._is_counter(tensors) or all(self.value_of(x).is_constant and not x.is_meta for x in tensors):
            return func(*args, **kwargs)
        node = self.value_of(tensors[0]).node
        if (
            name in ("item", "tolist")
            and node
            and node.op == "full"
            and not node.args[0]
            and any(sizes_in(node.keywords))
        ):
            return self.sizes.wrap(node.keywords["value"])
        is_condition = name in ("bool", "is_nonzero", "equal", "allclose") or (
            name == "item" and tensors[0].dtype is torch.bool
        )
        if not is_condition:
            self.refuse("it reads the values of a tensor into Python")
        if (inner := innermost_place()) and inner.code.co_name == "_detect_is_causal_mask":
            # For nn.Transformer the answer is only a hint. Without it, the mask is applied as it is.
            return False
        answer = self.sizes.forced.get(place)
        if answer is None:
            answer = not tensors[0].is_meta and func(*args, **kwargs)
        earlier = self.data_tests.setdefault(place, DataTest(answer, self.trace.call, self.trace.span))
        if earlier.answer != answer:
            self.refuse("it branches on the values of a tensor")
        return answer

    def _is_counter(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Our batch norm counts its batches by itself."""
        return len(tensors) == 1 and self._keys.get(id(tensors[0]), "").endswith("num_batches_tracked")

    def _compute(self, func: Any, name: str, is_in_place: bool, args: Sequence[Any], kwargs: Any) -> Any:
        tensors = list(tensors_in([args, kwargs]))
        if self._is_counter(tensors):
            return func(*args, **kwargs)
        target = kwargs.get("out") if kwargs.get("out") is not None else tensors[0] if is_in_place else None
        if name == "set" or (func is F.embedding and kwargs.get("max_norm") is not None):
            self.refuse("it changes a weight, or what a tensor holds, from outside")
        for changed in tensors_in(target):
            if key := self._state_storages.get(id(changed.untyped_storage())):
                self.refuse(f"it changes `{key}` as it runs")
        has_gradients = self._has_gradients()
        lifted_args, lifted_kwargs = mapped(partial(self._lifted, has_gradients), (args, kwargs))
        values = list(values_in([lifted_args, list(lifted_kwargs.values())]))
        rule = (
            partial(normal, in_place=is_in_place) if name == "normal" else RULES.get(func) or RULES.get(name)
        )
        apply = partial(self._apply, rule, name, lifted_args, lifted_kwargs)
        random_state = torch.get_rng_state() if rule is None else None
        try:
            result = _run(func, name, *mapped(plain, (args, kwargs)))
        except Exception as error:
            self.crash = self._crash(error, name, values, apply)
            raise
        results = list(tensors_in(result if target is None else target))
        is_fixed = all(value.is_constant for value in values) and not any(
            sizes_in([lifted_args, lifted_kwargs])
        )
        if not results:
            if values and not is_fixed:
                self.refuse(f"the language has no `{name}`")
            return result
        try:
            found = self._checked(apply(), results, name)
        except Untranslatable as problem:
            is_random = random_state is not None and not torch.equal(random_state, torch.get_rng_state())
            blocked = next((value for value in values if value.op == "untranslated"), None)
            if is_fixed and not is_random and not any(x.is_meta or x.is_complex() for x in results):
                found = [self.trace.add_constant(x.clone()) for x in results]
            else:
                found = [blocked or self.untranslated(str(problem), x) for x in results]
        if not has_gradients:
            self._cut.update(
                dict.fromkeys(value for value in found if value.has_gradient and value not in values)
            )
        if target is not None:
            for tensor, value in zip(results, found, strict=True):
                self._aliases[tensor].change(value)
            return result
        return self._bound(result, results, found, tensors, apply, name)

    def _has_gradients(self) -> bool:
        """torch turns them off inside an autograd function, which then has a backward pass of its own."""
        if torch.is_grad_enabled():
            return True
        running = {frame.f_code for frame in callers()}
        inside = {kind for code, kind in self._functions.items() if code in running}
        if inside - {CheckpointFunction}:
            self.refuse("it has an autograd function whose backward pass cannot be followed")
        return bool(inside)

    @cached_property
    def _functions(self) -> dict[object, type[Function]]:
        """All autograd functions, by the code of their forward pass."""
        return {
            getattr(inspect.unwrap(kind.forward), "__code__", None): kind for kind in _subclasses(Function)
        }

    def _lifted(self, with_gradient: bool, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self.value_of(item, with_gradient)
        if isinstance(item, Size | Ratio):
            return self.sizes.final(item.dim) if isinstance(item, Size) else item.quotient
        return item.item() if hasattr(item, "item") and getattr(item, "ndim", None) == 0 else plain(item)

    def _apply(
        self,
        rule: Rule | None,
        name: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        first: Value | None = None,
    ) -> Any:
        """`first` takes the place of the first argument."""
        named = {_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out"}
        args = [*([named.pop("input")] if "input" in named else []), *args]
        if rule is None or any(
            value.op == "untranslated" for value in values_in([args, list(named.values())])
        ):
            raise Untranslatable(f"the language has no `{name}`")
        args[:1] = [first] if first else args[:1]
        try:
            return rule(self.trace, *args, **named)
        except Untranslatable:
            raise
        except Exception as error:  # A rule knows only the usual forms of its function's arguments.
            raise Untranslatable(f"this use of `{name}` has no translation") from error

    def _checked(self, lifted: Any, results: Sequence[torch.Tensor], name: str) -> list[Value]:
        """Every formula is held against the shape that torch gave."""
        found = list(values_in(lifted))
        if len(found) != len(results) or any(
            value.op != "empty" and tuple(map(self.sizes.value, value.shape)) != tensor.shape
            for value, tensor in zip(found, results, strict=True)
        ):
            raise Untranslatable(f"this use of `{name}` has no translation")
        return [
            self.trace.add_typed("empty", [(tuple(x.shape), value.dtype)]).outputs[0]
            if value.op == "empty"
            else cast(value, x.dtype)
            for value, x in zip(found, results, strict=True)
        ]

    def _bound(
        self,
        result: Any,
        results: list[torch.Tensor],
        found: list[Value],
        tensors: list[torch.Tensor],
        apply: Any,
        name: str,
    ) -> Any:
        source = tensors[0] if tensors and not tensors[0].is_sparse else None
        base = self._aliases.get(source) if source is not None else None
        for at, (tensor, value) in enumerate(zip(results, found, strict=True)):
            if tensor is source:
                if value is self.value_of(source):
                    continue
                # As after dropout in eval mode, where torch gives the very same tensor.
                with torch.no_grad():
                    result = tensor = tensor.clone()
            if (
                base
                and not tensor.is_sparse
                and source is not None
                and tensor.untyped_storage() is source.untyped_storage()
            ):
                replay = partial(self._replayed, apply, at, value)
                self._aliases[tensor] = base.view(
                    value, replay, partial(self._written_back, base.value, value)
                )
            elif tensor.is_sparse:
                self._aliases[tensor] = Alias(value)
            else:
                self.bind(tensor, value)
        return result

    def _replayed(self, apply: Any, at: int, view: Value, base: Value) -> Value:
        return (
            base
            if base.op == "untranslated"
            else view
            if view.op == "untranslated"
            else list(values_in(apply(base)))[at]
        )

    def _written_back(self, source: Value, view: Value, base: Value, new: Value) -> Value:
        """`view` was made from `source`, which is now `base`. Undoes each step of that for its `new` value."""
        steps = []
        while view is not source and view.node and view.op in ("reshape", "permute", "[]", "detach"):
            steps.append(view.node)
            view = view.node.args[0]
        if blocked := next((value for value in (new, base) if value.op == "untranslated"), None):
            return blocked
        if view is not source:
            return self.trace.add_typed(
                "untranslated", [(base.shape, base.dtype)], "it changes a view in place"
            ).outputs[0]
        bases = [base]
        for step in steps[:0:-1]:
            bases.append(
                self.trace.add_typed(
                    step.op, [(step.outputs[0].shape, base.dtype)], bases[-1], *step.args[1:]
                ).outputs[0]
            )
        for step, whole in zip(steps, reversed(bases), strict=False):
            if step.op == "[]":
                new = setitem(self.trace, whole, step.args[1], new)
            elif step.op == "permute":
                new = permuted(new, [step.args[1:].index(axis) for axis in range(new.rank)])
            else:
                new = reshaped(new, whole.shape)
        return new

    def _crash(self, error: Exception, name: str, values: list[Value], apply: Callable[[], Any]) -> Crash:
        crash = Crash(error, self.trace.call, self.trace.span, name, values)
        try:
            apply()
        except Untranslatable as refusal:
            return crash._replace(refusal=refusal)
        except Restart as restart:
            return crash._replace(unmet=restart.unmet)
        return crash


def _subclasses(kind: type[Function]) -> list[type[Function]]:
    return [each for child in kind.__subclasses__() for each in (child, *_subclasses(child))]


def _run(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Without gradients, and without the work and the refusals that only training has."""
    if func is F.batch_norm and args[1] is not None:
        kwargs = kwargs | {"training": False}
    if any(tensor.is_meta for tensor in tensors_in([args, kwargs])):
        # A model without weights keeps its buffers, whose values the file needs.
        args, kwargs = mapped(lambda x: x.to("meta") if isinstance(x, torch.Tensor) else x, (args, kwargs))
    with torch.no_grad():
        return func(*args, **kwargs)
