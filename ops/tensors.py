"""Tensors without a batch axis: ranges, constants, and weights and buffers of the program's own."""

from functools import cached_property
from math import isfinite, nan
from typing import Any, TypeAlias

from netdsl import limits
from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Choice, Extents, Field
from netdsl.operators.declaration import OWN_KEY, Memory, Operator, Record, Weights
from netdsl.operators.lowering import Lowering, Port, call, new, reference
from netdsl.operators.pattern import DTYPES, FLOATS
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.operators.stepping import CACHE, called_with, mentions, uncalled
from netdsl.shapes.dims import Dim, Shape

from ._axes import require_sizes
from ._base import BuiltIn
from ._dtypes import RANGES, TORCH_DTYPES, dtype_of, scalar
from ._extremes import set_table

Nested: TypeAlias = float | tuple["Nested", ...]


class Batchless(BuiltIn[Record]):
    ports = "-> out[*]"
    reads_values = False

    def memory(self, a: Record) -> Memory:
        """The model holds it, so it adds nothing to the activations."""
        return Memory("nothing", stored=(0,))


class ArangeArgs(Args):
    bounds = Extents.field(REQUIRED, "`end`, or `start, end`, or `start, end, step`.", low=-limits.SIZE)
    start: Dim
    step: int


class Arange(Batchless[ArangeArgs]):
    """The int64 numbers from `start` up to `end`, which is left out.

    `arange(T)` is `[T]`, without a batch. `start` and `end` may depend on free dimensions, and the range
    must not be empty.
    """

    identity = "arange@1"
    ports = "-> out[*]:int64"
    examples = (
        "input: [B, T, 7]\nx + embedding(arange(T), 61, 7)",
        "input: [B, 4]\nx * cast(arange(9, 1, -2))",
    )

    def solve(self, a: ArangeArgs, rules: Rules) -> None:
        if not 1 <= len(a.bounds) <= 3:
            message = f"`arange` takes one to three numbers, not {len(a.bounds)}"
            rules.refuse(message, code="E_ARGUMENT", argument="bounds")
        a.start, end, step = ((0, *a.bounds, 1), (*a.bounds, 1), a.bounds)[len(a.bounds) - 1]
        a.step = rules.known(step, "the step")
        if a.step == 0:
            rules.refuse("the step must not be 0", code="E_ARGUMENT", argument="bounds")
        distance = end - a.start if a.step > 0 else a.start - end
        rules.at_least(distance, 1, f"the range from {a.start} to {end} is empty")
        a.out = ((distance + abs(a.step) - 1) // abs(a.step),)
        last = a.start + a.step * (a.out[0] - 1)
        a.out_extremes = (a.start, last) if a.step > 0 else (last, a.start)
        if isinstance(a.start, int) and isinstance(end, int):
            a.out_table = range(a.start, end, a.step)

    def memory(self, a: ArangeArgs) -> Memory:
        return Memory("nothing", differentiable=False)

    def torch(self, a: ArangeArgs) -> Lowering:
        return called_with(new("impl/constants.py:Arange"), *a.bounds)

    def causal(self, a: ArangeArgs, time: Dim) -> bool:
        return not mentions(a.start, time)

    def state_shapes(self, a: ArangeArgs) -> dict[str, Shape]:
        return {}

    def cached(self, a: ArangeArgs, time: Dim) -> Lowering:
        return call("impl/cache.py:rest_of_range", self.torch(a), CACHE, a.step)


def _levels(value: Any) -> tuple[Shape, list[Any]]:
    """The shape in which lists nest evenly, and what they hold at that depth."""
    shape, items = list[int](), [value]
    while len(shape) < limits.RANK and all(type(item) in (list, tuple) for item in items):
        sizes = set(map(len, items))
        if len(sizes) > 1 or sizes == {0}:
            break
        shape, items = [*shape, *sizes], [inner for item in items for inner in item]
    return tuple(shape), items


class Numbers(Field[Nested]):
    type = "number, or nested lists of numbers"

    @property
    def constraints(self) -> str:
        return "with equal lengths"

    def accepts(self, value: Any) -> bool:
        return all(type(item) in (bool, int, float) for item in _levels(value)[1])

    def normalize(self, value: Any) -> Any:
        return tuple(map(self.normalize, value)) if type(value) in (list, tuple) else value


class NumbersArgs(Args):
    value = Numbers.field(REQUIRED, "The elements.", alias="data")


def _dtype_keywords(a: Args) -> dict[str, Lowering]:
    """Narrower floats are made as float32, which the model then converts."""
    assert a.out_dtype is not None
    return {} if a.out_dtype in FLOATS[:3] else {"dtype": reference(TORCH_DTYPES[a.out_dtype])}


def _solve_literal(a: Args, rules: Rules, value: Nested) -> None:
    a.out, numbers = _levels(value)
    a.out_dtype = dtype_of(numbers, rules.dtype)
    finite = [number for number in numbers if type(number) is int or isfinite(number)]
    for number in (min(finite), max(finite)) if finite else ():
        if abs(number) > 2**1023:
            rules.refuse("a number here is too large for any dtype", code="E_ARGUMENT", argument="value")
        scalar(rules, "value", number, a.out_dtype)
    if a.out_dtype == "int64":
        set_table(a, value)


class Tensor(Batchless[NumbersArgs]):
    """A constant with these elements.

    It has no batch, and is not in the state dict. As in torch, it is bool or int64 unless an element is a
    float; it then has the model's dtype.
    """

    identity = "tensor@1"
    examples = (
        "input: [B, T, 3]\nx - tensor([0.4, 0.5, 0.6])",
        "input: [B, 2, 2, 5]\nx + embedding(tensor([[0, 2], [1, 0]]), 3, 5)",
    )

    def solve(self, a: NumbersArgs, rules: Rules) -> None:
        _solve_literal(a, rules, a.value)

    def torch(self, a: NumbersArgs) -> Lowering:
        return new("impl/constants.py:FixedTensor", a.value, **_dtype_keywords(a))


class Stored(Batchless[Record]):
    is_tensor = True

    def buffers(self, a: Record) -> Weights:
        return {OWN_KEY: a.out}

    def torch(self, a: Record) -> Lowering:
        return uncalled(new("nn.Buffer", call("torch.empty", a.out, **_dtype_keywords(a))))


class ComputedBufferArgs(Args):
    value: Port


class ComputedBuffer(Stored[ComputedBufferArgs]):
    """A buffer that starts as a tensor computed from constants."""

    ports = "value[*]:any -> out[*]"

    def __init__(self) -> None:
        self.identity = "buffer@1"

    def solve(self, a: ComputedBufferArgs, rules: Rules) -> None:
        rules.constant(a.value)
        if a.value.dtype in FLOATS and a.value.dtype != rules.dtype:
            message = f"a buffer of floats has the model's dtype, {rules.dtype}, not {a.value.dtype}"
            rules.refuse(message, code="E_DTYPE", advice="convert it with `cast()`")
        a.out, a.out_dtype = a.value.shape, a.value.dtype
        a.out_table, a.out_extremes = rules.table(a.value), rules.extremes(a.value)

    def initial_value(self, a: ComputedBufferArgs) -> Port:
        return a.value


class BufferArgs(Args):
    value = Numbers.field(None, "The elements.", alias="data")
    _ = KEYWORD_ONLY
    shape = Extents.field(None, "In place of `value`: the sizes of a buffer that only a checkpoint can fill.")
    dtype = Choice.field(
        "compute",
        "The dtype of such a buffer.",
        ("compute", *[dtype for dtype in DTYPES if dtype not in FLOATS]),
        needs=("`shape`", lambda a: a.shape is not None),
    )


class Buffer(Stored[BufferArgs]):
    """A tensor that is saved with the weights, but not learned.

    Its key in the state dict is exactly its `name`. It starts as `tensor(value)` would, and has no batch.
    `value` may also be a tensor that is computed from constants, as in `buffer(arange(512), name="ids")`.

    With `shape` in place of `value`, only a checkpoint has its values, and `build` needs `weights=`. In a
    generated file it holds NaN, the least int or False until one is loaded.
    """

    identity = "buffer@1"
    examples = (
        'input: [B, 3]\nx - buffer([0.4, 0.5, 0.6], name="center")',
        'input: [B, 4]\nx * buffer(1 / cast(arange(1, 5)), name="decay")',
    )
    second_form_with = "value"

    @cached_property
    def second_form(self) -> Operator:
        return ComputedBuffer()

    def solve(self, a: BufferArgs, rules: Rules) -> None:
        if (a.value is None) == (a.shape is None):
            rules.refuse("`buffer` takes either a `value` or a `shape`", code="E_ARGUMENT")
        if a.value is not None:
            _solve_literal(a, rules, a.value)
        else:
            a.out, a.out_dtype = a.shape or (), rules.dtype if a.dtype == "compute" else a.dtype
            require_sizes(rules, a.out)

    def needs_checkpoint(self, a: BufferArgs) -> bool:
        return a.value is None

    def initial_value(self, a: BufferArgs) -> Lowering:
        """Values that were never loaded should be as plainly wrong as their dtype allows."""
        unset = nan if a.dtype == "compute" else RANGES[a.dtype][0]
        return call("torch.tensor", unset if a.value is None else a.value, **_dtype_keywords(a))


class WeightArgs(Args):
    shape = Extents.field((), "Sizes of its axes. With none it is a scalar.")


class Weight(Batchless[WeightArgs]):
    """A learned tensor without a batch.

    Its key in the state dict is exactly its `name`. It starts at `normal(std=0.02)`, unless `init=` gives a
    number or a scheme. With `tie=` it is another layer's weight.

    Parameters: the product of `shape`.
    """

    identity = "weight@1"
    ports = "-> out[*]:compute"
    examples = (
        'input: [B, T, 3]\nx * weight(3, name="gain", init=1)',
        'input: [B, 4]\nlinear(x, weight(9, 4, name="book")) * weight(name="scale")',
    )
    is_tensor = True

    def solve(self, a: WeightArgs, rules: Rules) -> None:
        require_sizes(rules, a.shape)
        a.out = a.shape

    def weights(self, a: WeightArgs) -> Weights:
        return {OWN_KEY: a.shape}

    def torch(self, a: WeightArgs) -> Lowering:
        return uncalled(new("nn.Parameter", call("torch.empty", a.shape)))
