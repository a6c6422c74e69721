"""Tensors of a given size without a batch, filled with one number or with noise."""

from typing import TypeVar

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Choice, Extents
from netdsl.operators.declaration import Memory
from netdsl.operators.lowering import Lowering, call, new, reference, unless
from netdsl.operators.pattern import DTYPE_CLASSES, DTYPES
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.operators.stepping import called_with, mentions
from netdsl.shapes.dims import Dim, Poly

from ._axes import Sizes, require_sizes
from ._base import declare
from ._dtypes import TORCH_DTYPES, Element, dtype_of, element
from .activation import Function
from .tensors import Batchless

_SIZE_HELP = "Sizes of its axes, which may depend on free dimensions."


class SizeArgs(Args):
    size = Extents.field((), _SIZE_HELP)


class FilledArgs(SizeArgs):
    _ = KEYWORD_ONLY
    dtype = Choice.field(
        None, "By default the model's, unless `full` is given an int or a bool.", ("compute", *DTYPES)
    )
    fill: float | Poly
    #: Whether its dtype changes with the model's.
    follows_model: bool


class FullArgs(FilledArgs):
    size = Sizes.field(REQUIRED, _SIZE_HELP)
    fill_value = Element.field(REQUIRED, "Every element.", alias="value")


SizeRecord = TypeVar("SizeRecord", bound=SizeArgs)


class Sized(Batchless[SizeRecord]):
    def solve(self, a: SizeRecord, rules: Rules) -> None:
        require_sizes(rules, a.size)
        a.out = a.size

    def memory(self, a: SizeRecord) -> Memory:
        return Memory("nothing", differentiable=False)


FilledRecord = TypeVar("FilledRecord", bound=FilledArgs)


class Filled(Sized[FilledRecord]):
    def fill(self, a: FilledRecord, rules: Rules, value: float | Poly | str, dtype: str) -> None:
        super().solve(a, rules)
        a.out_dtype = rules.dtype if dtype == "compute" else dtype
        a.fill = element(rules, "fill_value", value, a.out_dtype)
        a.follows_model = dtype == "compute"
        if a.out_dtype in DTYPE_CLASSES["index"] and not isinstance(a.fill, float):
            a.out_extremes = a.fill, a.fill

    def torch(self, a: FilledRecord) -> Lowering:
        dtype = None if a.follows_model else reference(TORCH_DTYPES[str(a.out_dtype)])
        return called_with(new("impl/constants.py:Filled"), a.size, a.fill, dtype=unless(dtype, None))

    def causal(self, a: FilledRecord, time: Dim) -> bool:
        return not mentions(a.fill, time)


class Full(Filled[FullArgs]):
    """A tensor in which every element is one number.

    It has no batch. As in torch, the sizes are one tuple: `full((T, T), "-inf")`.
    """

    identity = "full@1"
    examples = ("input: [B, T, 7]\nx + full((T, 7), 0.5)", "input: int64[B, T]\nx * full(T, 3)")

    def solve(self, a: FullArgs, rules: Rules) -> None:
        self.fill(a, rules, a.fill_value, a.dtype or dtype_of([a.fill_value], "compute"))


class Uniform(Filled[FilledArgs]):
    value: int

    def solve(self, a: FilledArgs, rules: Rules) -> None:
        self.fill(a, rules, self.value, a.dtype or "compute")


class Noise(Sized[SizeArgs]):
    ports = "-> out[*]:compute"
    function: str

    def torch(self, a: SizeArgs) -> Lowering:
        return call(self.function, called_with(new("impl/constants.py:Filled"), a.size, 0))


class NoiseLike(Function[Args]):
    reads_values = False
    mixes = None  # Generation could not repeat the draws of a whole pass.

    def memory(self, a: Args) -> Memory:
        return Memory("nothing", differentiable=False)


UNIFORM = [
    declare(
        __name__,
        Uniform,
        name,
        f"A tensor in which every element is {value}.\n\nIt has no batch.",
        value=value,
        examples=(f"input: [B, T, 7]\nx + cast({name}(T, 7))",),
    )
    for value, name in enumerate(("zeros", "ones"))
]
NOISE = [
    declare(
        __name__,
        base,
        name + suffix,
        f"{words}, {shape}.\n\nIt is drawn anew in each call, in eval mode too.",
        function=function,
        examples=(f"input: [B, T, 7]\nx + 0.001 * {name}{suffix}({example})",),
    )
    for name, function, words in (
        ("rand", "torch.rand_like", "Uniform noise from 0 up to 1"),
        ("randn", "torch.randn_like", "Standard normal noise"),
    )
    for base, suffix, shape, example in (
        (Noise, "", "of a given size and without a batch", "T, 7"),
        (NoiseLike, "_like", "with the shape and dtype of its input", "x"),
    )
]
