"""Fully connected layers."""

from netdsl.operators import (
    INFERRED,
    KEYWORD_ONLY,
    Args,
    Dim,
    Flag,
    Lowering,
    Operator,
    Size,
    Weights,
    linear_weights,
    new,
    product,
    unless,
)
from netdsl.operators.declaration import Memory

SPECTRAL_NORM = Flag(
    "spectral_norm",
    False,
    "Divide the weight by its largest singular value, estimated by one power iteration per training pass.",
)


class Linear(Operator):
    """An affine map of the last axis.

    `out = x @ weight.T + bias`, at every position independently. With `spectral_norm` the state dict also
    holds `weight_u`, the running estimate of the weight's first singular vector.

    Parameters: `D_in * D_out`, plus `D_out` with a bias.
    """

    identity = "linear@1"
    ignores_sizes = True
    ports = "x[B, ..., D_in] -> out[B, ..., D_out]"
    arguments = (
        Size("out_features", INFERRED, "Width of the result.", dim="D_out"),
        KEYWORD_ONLY,
        Size("in_features", INFERRED, "Width of the input.", dim="D_in"),
        Flag("bias", True, "Add a learned bias."),
        SPECTRAL_NORM,
        Flag("equalized", False, "Start from N(0, 1) weights and scale them by 1/sqrt(D_in) on use."),
    )
    examples = (
        "input: [B, T, 7]\nlinear(11)",
        "input: [B, 5]\noutput: [B, 3]\nlinear(13, spectral_norm=True)\nlinear()",
    )
    works_on = "last"
    features = -1
    mixes = (-1,)

    def weights(self, a: Args) -> Weights:
        return linear_weights("", a.D_in, a.D_out, a.bias)

    def buffers(self, a: Args) -> Weights:
        return {"weight_u": (a.D_out,)} if a.spectral_norm else {}

    def macs(self, a: Args) -> Dim:
        return product((*a.x.shape, a.D_out))

    def memory(self, a: Args) -> Memory:
        rescaled = a.D_in * a.D_out if a.equalized or a.spectral_norm else 0
        return Memory("factors", saved=rescaled, scratch=rescaled)

    def torch(self, a: Args) -> Lowering:
        variant = "Equalized" * a.equalized + "Spectral" * a.spectral_norm
        target = f"impl/dense.py:{variant}Linear" if variant else "nn.Linear"
        return new(target, a.D_in, a.D_out, bias=unless(a.bias, True))
