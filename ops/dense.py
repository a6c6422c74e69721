"""Fully connected layers."""

from functools import cached_property

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, Flag, Size
from netdsl.operators.declaration import Memory, Operator, Weights, linear_weights
from netdsl.operators.lowering import Lowering, new, unless
from netdsl.operators.record import Args
from netdsl.operators.rules import Rules
from netdsl.shapes.dims import Dim, Shape, product

from ._base import BuiltIn

SPECTRAL_NORM = Flag.field(
    False,
    "Divide the weight by its largest singular value, estimated by one power iteration per training pass.",
)
WEIGHT_NORM = Flag.field(
    False, "Learn the weight's length and direction apart, as torch's `weight_norm` does."
)
#: By `equalized` and `spectral_norm`.
_MODULES = {
    (False, False): "nn.Linear",
    (True, False): "impl/dense.py:EqualizedLinear",
    (False, True): "impl/dense.py:SpectralLinear",
    (True, True): "impl/dense.py:EqualizedSpectralLinear",
}


def normed_weights(weights: Weights, dim: int = 0) -> Weights:
    """With a length and a direction in place of `weight`, under torch's keys."""
    direction: Shape = weights.pop("weight")
    length = tuple(size if axis == dim else 1 for axis, size in enumerate(direction))
    return weights | {
        "parametrizations.weight.original0": length,
        "parametrizations.weight.original1": direction,
    }


def refuse_with_weight_norm(rules: Rules, other: str) -> None:
    message = f"`weight_norm` and `{other}` both set the scale of the weight: choose one"
    rules.refuse(message, code="E_ARGUMENT", argument="weight_norm")


class LinearArgs(Args):
    out_features = Size.field(INFERRED, "Width of the result.", dim="D_out")
    _ = KEYWORD_ONLY
    in_features = Size.field(INFERRED, "Width of the input.", dim="D_in")
    bias = Flag.field(True, "Add a learned bias.")
    spectral_norm = SPECTRAL_NORM
    equalized = Flag.field(False, "Start from N(0, 1) weights and scale them by 1/sqrt(D_in) on use.")
    weight_norm = WEIGHT_NORM
    D_in: Dim
    D_out: Dim


class Linear(BuiltIn[LinearArgs]):
    """An affine map of the last axis.

    `out = x @ weight.T + bias`, at every position independently. With `spectral_norm` the state dict also
    holds `weight_u`, the running estimate of the weight's first singular vector. With `weight_norm`, each
    row of the weight is `g * v / norm(v)`, where `g` and `v` have torch's keys:
    `parametrizations.weight.original0` and `parametrizations.weight.original1`.

    `linear(x, weight, bias)` uses tensors that the program computes, `[D_out, D_in]` and optionally
    `[D_out]`, and then has no parameters of its own.

    Parameters: `D_in * D_out`, plus `D_out` with a bias and `D_out` with `weight_norm`.
    """

    identity = "linear@1"
    ignores_sizes = True
    ports = "x[B, ..., D_in] -> out[B, ..., D_out]"
    examples = (
        "input: [B, T, 7]\nlinear(11)",
        "input: [B, 5]\noutput: [B, 3]\nlinear(13, spectral_norm=True)\nlinear()",
    )
    works_on = "last"
    features = -1
    mixes = (-1,)
    second_form_with = "weight"

    @cached_property
    def second_form(self) -> Operator:
        from ._computed import ComputedLinear

        return ComputedLinear()

    def solve(self, a: LinearArgs, rules: Rules) -> None:
        if a.weight_norm and (a.spectral_norm or a.equalized):
            refuse_with_weight_norm(rules, "spectral_norm" if a.spectral_norm else "equalized")

    def weights(self, a: LinearArgs) -> Weights:
        weights = linear_weights("", a.D_in, a.D_out, a.bias)
        return normed_weights(weights) if a.weight_norm else weights

    def buffers(self, a: LinearArgs) -> Weights:
        return {"weight_u": (a.D_out,)} if a.spectral_norm else {}

    def macs(self, a: LinearArgs) -> Dim:
        return product((*a.x.shape, a.D_out))

    def memory(self, a: LinearArgs) -> Memory:
        rescaled = a.D_in * a.D_out if a.equalized or a.spectral_norm or a.weight_norm else 0
        return Memory("factors", saved=rescaled, scratch=rescaled)

    def torch(self, a: LinearArgs) -> Lowering:
        target = _MODULES[a.equalized, a.spectral_norm]
        if a.weight_norm:
            target = "impl/weight_norm.py:WeightNormLinear"
        return new(target, a.D_in, a.D_out, bias=unless(a.bias, True))
