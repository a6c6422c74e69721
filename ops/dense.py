"""Fully connected layers."""

from netdsl.operators.arguments import INFERRED, KEYWORD_ONLY, Flag, Size
from netdsl.operators.declaration import Memory, Operator, Weights, linear_weights
from netdsl.operators.lowering import Lowering, new, unless
from netdsl.operators.record import Args
from netdsl.shapes.dims import Dim, product

from ._base import BuiltIn

SPECTRAL_NORM = Flag.field(
    False,
    "Divide the weight by its largest singular value, estimated by one power iteration per training pass.",
)
#: By `equalized` and `spectral_norm`.
_MODULES = {
    (False, False): "nn.Linear",
    (True, False): "impl/dense.py:EqualizedLinear",
    (False, True): "impl/dense.py:SpectralLinear",
    (True, True): "impl/dense.py:EqualizedSpectralLinear",
}


class LinearArgs(Args):
    out_features = Size.field(INFERRED, "Width of the result.", dim="D_out")
    _ = KEYWORD_ONLY
    in_features = Size.field(INFERRED, "Width of the input.", dim="D_in")
    bias = Flag.field(True, "Add a learned bias.")
    spectral_norm = SPECTRAL_NORM
    equalized = Flag.field(False, "Start from N(0, 1) weights and scale them by 1/sqrt(D_in) on use.")
    D_in: Dim
    D_out: Dim


class Linear(BuiltIn[LinearArgs]):
    """An affine map of the last axis.

    `out = x @ weight.T + bias`, at every position independently. With `spectral_norm` the state dict also
    holds `weight_u`, the running estimate of the weight's first singular vector.

    `linear(x, weight, bias)` uses tensors that the program computes, `[D_out, D_in]` and optionally
    `[D_out]`, and then has no parameters of its own.

    Parameters: `D_in * D_out`, plus `D_out` with a bias.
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

    @property
    def second_form(self) -> Operator:
        from ._computed import LINEAR

        return LINEAR

    def weights(self, a: LinearArgs) -> Weights:
        return linear_weights("", a.D_in, a.D_out, a.bias)

    def buffers(self, a: LinearArgs) -> Weights:
        return {"weight_u": (a.D_out,)} if a.spectral_norm else {}

    def macs(self, a: LinearArgs) -> Dim:
        return product((*a.x.shape, a.D_out))

    def memory(self, a: LinearArgs) -> Memory:
        rescaled = a.D_in * a.D_out if a.equalized or a.spectral_norm else 0
        return Memory("factors", saved=rescaled, scratch=rescaled)

    def torch(self, a: LinearArgs) -> Lowering:
        return new(_MODULES[a.equalized, a.spectral_norm], a.D_in, a.D_out, bias=unless(a.bias, True))
