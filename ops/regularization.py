"""Layers that add noise while training."""

from netdsl.operators import KEYWORD_ONLY, Args, Flag, Float, Lowering, Operator, new, product
from netdsl.operators.declaration import Memory


class Dropout(Operator):
    """Zeroes random elements while training.

    Each element is zeroed with probability `p`, and the others are scaled by `1 / (1 - p)`. In eval mode
    the input passes unchanged.
    """

    identity = "dropout@1"
    ports = "x[B, ...] -> out[B, ...]"
    arguments = (Float("p", 0.1, "Probability of zeroing an element.", low=0, high=1, sample=(0.0, 1.0)),)
    examples = ("input: [B, T, 7]\nlinear(11)\ndropout(0.2)",)
    mixes = ()

    def memory(self, a: Args) -> Memory:
        mask = product(a.x.shape) if a.p else 0
        return Memory("nothing", saved=mask, view="in_inference" if a.p else True)

    def torch(self, a: Args) -> Lowering:
        return new("nn.Dropout", a.p)


class DropPath(Operator):
    """Zeroes whole examples while training: stochastic depth for a residual branch.

    Each example is zeroed with probability `drop_prob`. In eval mode the input passes unchanged.
    """

    identity = "drop_path@1"
    ports = "x[B, ...] -> out[B, ...]"
    arguments = (
        Float("drop_prob", 0.0, "Probability of zeroing an example.", low=0, high=1, sample=(0.0, 1.0)),
        KEYWORD_ONLY,
        Flag("scale_by_keep", True, "Scale the kept examples by `1 / (1 - drop_prob)`."),
    )
    examples = ("input: [B, T, 7]\nx + drop_path(linear(7), 0.1)",)
    mixes = ()

    def memory(self, a: Args) -> Memory:
        return Memory("nothing", view="in_inference" if a.drop_prob else True)

    def torch(self, a: Args) -> Lowering:
        return new("impl/regularization.py:DropPath", a.drop_prob, scale_by_keep=a.scale_by_keep)


class SampleNormal(Operator):
    """Draws from a diagonal Gaussian, with gradients for its mean and variance.

    `out = mean + exp(log_var / 2) * noise` with standard normal noise: the reparameterisation of a
    variational autoencoder. In eval mode the result is `mean`, unless `in_eval=True`.
    """

    identity = "sample_normal@1"
    ports = "mean[B, ...], log_var[B, ...] -> out[B, ...]"
    arguments = (KEYWORD_ONLY, Flag("in_eval", False, "Draw in eval mode too."))
    examples = ("input: [B, 13]\nsample_normal(linear(5), linear())",)
    mixes = ()

    def memory(self, a: Args) -> Memory:
        size = product(a.mean.shape)
        if a.in_eval:
            return Memory("nothing", saved=2 * size, scratch=2 * size)
        return Memory("nothing", saved=2 * size, view="in_inference")

    def torch(self, a: Args) -> Lowering:
        return new("impl/regularization.py:SampleNormal", in_eval=a.in_eval)
