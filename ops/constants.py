"""Tensors that do not depend on the input's values."""

from netdsl.operators.arguments import KEYWORD_ONLY, REQUIRED, Extents, Float
from netdsl.operators.axes import batch_of, need_batch
from netdsl.operators.declaration import Memory, Record, Weights
from netdsl.operators.lowering import Lowering, method, new
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim

from ._axes import open_shape
from ._base import BuiltIn
from ._dtypes import scalar


class Source(BuiltIn[Record]):
    ports = "x[B, ...]:any -> out[*]:compute"
    reads_values = False

    def causal(self, a: Record, time: Dim) -> bool:
        return True


class ConstantArgs(Args):
    shape = Extents.field((), "Sizes of the axes after the batch.")
    _ = KEYWORD_ONLY
    value = Float.field(0.0, "The fill.", sample=(1.5,))


class Constant(Source[ConstantArgs]):
    """A tensor filled with one number.

    It reads its input only for the batch size and the device, and has the model's dtype. As in `reshape`,
    the listed axes are the leading ones if a later layer or the output requires a higher rank.
    """

    identity = "constant@1"
    examples = ("input: [B, 7]\nconcat(x, constant(3, value=1.0))", "input: int64[B, T]\nconstant(5, 7)")

    def solve(self, a: ConstantArgs, rules: Rules) -> None:
        need_batch(rules, a.x, self.name)
        scalar(rules, "value", a.value, rules.dtype)
        a.out, a.features = open_shape(rules, a.x, a.shape), None

    def memory(self, a: ConstantArgs) -> Memory:
        return Memory("nothing", differentiable=False)

    def torch(self, a: ConstantArgs) -> Lowering:
        # A constructor cannot take a free dimension, so those axes start at 1 and grow on each call.
        is_fixed = [isinstance(size, int) and not a.for_any_input for size in a.out[1:]]
        fixed = tuple(size if known else 1 for size, known in zip(a.out[1:], is_fixed, strict=True))
        counts = [1 if known else size for size, known in zip(a.out[1:], is_fixed, strict=True)]
        module = new("impl/constants.py:Constant", fixed, value=a.value)
        return module if all(is_fixed) else method(module, "repeat", 1, *counts)


class ParameterArgs(Args):
    shape = Extents.field(REQUIRED, "Sizes of the axes after the batch.")


class Parameter(Source[ParameterArgs]):
    """A learned tensor, the same for every example.

    It reads its input only for the batch size, and gives `[B, *shape]`. Its `weight` starts at
    `normal(std=0.02)`.

    Parameters: the product of `shape`.
    """

    identity = "parameter@1"
    examples = ("input: [B, T, 7]\nconcat(parameter(3, 7), x)",)

    def solve(self, a: ParameterArgs, rules: Rules) -> None:
        need_batch(rules, a.x, self.name)
        a.out, a.features = (*batch_of(a.x), *a.shape), None

    def weights(self, a: ParameterArgs) -> Weights:
        return {"weight": a.shape}

    def memory(self, a: ParameterArgs) -> Memory:
        return Memory("nothing", stored=(0,))

    def torch(self, a: ParameterArgs) -> Lowering:
        return new("impl/constants.py:LearnedTensor", *a.shape)
