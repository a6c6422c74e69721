"""Blocks that transform every position of a sequence."""

from netdsl.operators import (
    KEYWORD_ONLY,
    REQUIRED,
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
    reference,
)


class Gated(Operator):
    ports = "x[B, ..., D] -> out[B, ..., D]"
    arguments = (
        Size("hidden", REQUIRED, "Width of the gate and up projections."),
        KEYWORD_ONLY,
        Flag("bias", False, "Give all three projections a bias."),
    )
    works_on = "last"
    activation: str

    def weights(self, a: Args) -> Weights:
        return (
            linear_weights("gate", a.D, a.hidden, a.bias)
            | linear_weights("up", a.D, a.hidden, a.bias)
            | linear_weights("down", a.hidden, a.D, a.bias)
        )

    def macs(self, a: Args) -> Dim:
        return product((3, *a.x.shape, a.hidden))

    def torch(self, a: Args) -> Lowering:
        activation = reference(self.activation)
        return new("impl/feed_forward.py:GatedFeedForward", a.D, a.hidden, activation, bias=a.bias)


class SwiGLU(Gated):
    """A feed-forward block with a SiLU gate.

    `out = down(silu(gate(x)) * up(x))` on the last axis, at every position independently. It has no
    dropout, normalisation or state, and computes in the incoming dtype.

    Parameters: `3 * D * hidden`, plus `2 * hidden + D` with biases.
    """

    identity = "swiglu@1"
    activation = "F.silu"
    examples = ("input: [B, T, 24]\nswiglu(64)", "input: [B, 256]\nswiglu(glu_width(256), bias=True)")
